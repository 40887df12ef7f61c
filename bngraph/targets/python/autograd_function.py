"""Writes the `torch.autograd.Function` round an emitted forward and backward."""

from collections.abc import Mapping, Sequence

from bngraph.autodiff import Derivative
from bngraph.codegen.names import camel_case
from bngraph.codegen.program import filled
from bngraph.codegen.wrapping import indented
from bngraph.graph.node import Node
from bngraph.targets.python.backward import Backward, Linear
from bngraph.targets.python.body import Saving, tuple_or_one
from bngraph.targets.python.module import Module
from bngraph.targets.python.printer import ArrayArgument
from bngraph.targets.python.syntax import (
    bare_tuple,
    dict_text,
    docstring,
    function,
    render,
    sections,
    tuple_text,
)


class Jvp(Linear):
    def __init__(
        self,
        module: Module,
        saving: Saving,
        derivatives: Sequence[Derivative],
        results: Sequence[Mapping[str, Node]],
    ) -> None:
        super().__init__(module, saving)
        first = derivatives[0]
        self.tangents = {name: self.namer[node.attr] for name, node in first.tangents.items()}
        self.goals = [self.namer[name] for name in first.names.values()]
        for mode, derivative in enumerate(derivatives):
            outputs = self.layer.traces[mode].outputs
            values = [filled(results[mode][name], node.axes) for name, node in outputs.items()]
            tangents = {
                self.tangents[name]: (node, self._tangent_argument(name))
                for name, node in derivative.tangents.items()
            }
            arguments = tangents | self.saved_arguments(mode)
            self.add_mode(dict(zip(self.goals, values, strict=True)), arguments, derivative)

    def _tangent_argument(self, name: str) -> ArrayArgument:
        absent = 0 if self.layer.is_optional(name) else None
        return ArrayArgument(self.layer.signature.inputs[name].pattern, absent)

    def write(self) -> list[str]:
        dtypes, definitions = self.result_dtypes()
        block = self.arranger.by_mode(self.merge())
        for goal, output in zip(self.goals, self.layer.outputs, strict=True):
            block += self.finished(goal, output, dtypes[output])
        head = self.broadcasting([self.tangents[n] for n in self.layer.signature.broadcasting])
        result = tuple_or_one(self.goals, self.layer.returns_tuple)
        lines = [*definitions, *render(block), f"return {result}"]
        description = docstring("The tangent of the result.", self.formulas())
        parameters = self.parameters(list(self.tangents.values()))
        return function("_jvp", parameters, description, head, self.prologue(lines), lines)


class AutogradFunction:
    def __init__(self, module: Module) -> None:
        self.module, self.layer = module, module.layer
        self.name = f"_{camel_case(module.name)}Function"
        self.ctx, self.options, self.selector = map(module.own, ("ctx", "options", "needs_grad"))
        self.inputs, self.tensors, self.saved = map(module.own, ("inputs", "tensors", "saved"))
        states = [module.namer[name] for name in self.layer.with_role("state")]
        self._copies = [f"_copy({name})" if name in states else name for name in module.inputs]

    def entry_point(self, description: Sequence[str]) -> list[str]:
        module, arguments = self.module, f"*{self.inputs}, {self.options}"
        body = [
            f"{self.inputs} = {bare_tuple(module.inputs)}",
            f"{self.options} = {dict_text((name, name) for name in module.defaults)}",
            "if torch._C._are_functorch_transforms_active():",
            "    # Nested torch.func.jvp through a Function would silently give zero.",
            f"    return {self._call_forward([f'*{self.inputs}'])}[0]",
            "if torch.compiler.is_compiling():",
            f"    return {self.name}.apply({arguments})",
            f"return {self.name}WithJvp.apply({arguments})",
        ]
        return function(module.name, module.parameters(), description, body)

    def definitions(self, backward: Backward, jvp: Jvp) -> list[list[str]]:
        methods = sections(self._forward(backward.saving), self._backward(backward))
        twin = docstring("A twin, because torch.compile rejects a Function that defines jvp.")
        return [
            [f"class {self.name}(torch.autograd.Function):", *indented(methods)],
            [f"class {self.name}WithJvp({self.name}):", *indented(sections(twin, self._jvp(jvp)))],
            self._saved(backward.saving),
        ]

    def _call_forward(self, inputs: Sequence[str]) -> str:
        return f"{self.module.forward_name}({', '.join(inputs)}, **{self.options})"

    def _method(self, name: str, parameters: Sequence[str], body: Sequence[str]) -> list[str]:
        return ["@staticmethod", *function(name, [self.ctx, *parameters], body)]

    def _forward(self, saving: Saving) -> list[str]:
        ctx, tensors, is_tuple = self.ctx, self.tensors, self.layer.returns_tuple
        outputs = [self.module.namer[name] for name in self.layer.outputs]
        results = f"{tuple_or_one(outputs, is_tuple)}, {self.saved if saving.statistics else '_'}"
        statistics = [f'{self.saved}["{name}"]' for name in saving.statistics]
        body = [
            f"{tensors} = {bare_tuple(self._copies)}",
            f"{results} = {self._call_forward(self.module.inputs)}",
            *[f"{tensors} += {tuple_text(statistics)}"] * bool(statistics),
            f"{ctx}.save_for_backward(*{tensors})",
            "if not torch.compiler.is_compiling():",
            f"    {ctx}.save_for_forward(*{tensors})",
            f"{ctx}.options, {ctx}.has_tangents = {self.options}, False",
            "# A view made in here could not be changed in place later.",
            f"return {tuple_or_one([f'{name}.detach()' for name in outputs], is_tuple)}",
        ]
        return self._method("forward", [*self.module.inputs, self.options], body)

    def _backward(self, backward: Backward) -> list[str]:
        names = list(self.layer.signature.inputs)
        positions = [names.index(name) for name in backward.goals]
        needs = tuple_text(f"{self.ctx}.needs_input_grad[{each}]" for each in positions)
        if positions == list(range(len(positions))):
            needs = f"{self.ctx}.needs_input_grad[:{len(positions)}]"
        passed = [*backward.cotangents, f"**_saved({self.ctx})", f"{self.selector}={needs}"]
        gradients = bare_tuple(list(backward.goals.values()))
        body = [
            f"{gradients} = {self.module.backward_name}({', '.join(passed)})",
            f"return {', '.join(backward.goals.get(name, 'None') for name in names)}, None",
        ]
        return self._method("backward", backward.cotangents, body)

    def _jvp(self, jvp: Jvp) -> list[str]:
        names, namer = self.layer.signature.inputs, self.module.namer
        parameters = [jvp.tangents.get(name, f"_{namer[name]}_dot") for name in names]
        body = [
            f"{self.ctx}.has_tangents = True",
            f"return _jvp({', '.join(jvp.tangents.values())}, **_saved({self.ctx}))",
        ]
        return self._method("jvp", [*parameters, "_"], body)

    def _saved(self, saving: Saving) -> list[str]:
        ctx, tensors = self.ctx, [*self.module.inputs, *saving.statistics]
        entries = [(name, name) for name in (*saving.inputs, *saving.statistics)]
        entries += [(name, f'{self.options}["{name}"]') for name in saving.options]
        again = [
            f"if torch.is_grad_enabled() or {ctx}.has_tangents:",
            "    # What was saved is constant, and a second derivative needs it as a function.",
            f"    return {self._call_forward(self._copies)}[1]",
        ]
        used = [name if saving.statistics or name in saving.inputs else "_" for name in tensors]
        return function(
            "_saved",
            [ctx],
            [f"{bare_tuple(used)} = {ctx}.saved_tensors", f"{self.options} = {ctx}.options"],
            again * bool(saving.statistics),
            [f"return {dict_text(entries)}"],
        )
