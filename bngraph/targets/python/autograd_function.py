"""Writes the `torch.autograd.Function` round an emitted forward and backward."""

from collections.abc import Sequence

from bngraph.autodiff import Derivative
from bngraph.targets.layer import differentiable_form
from bngraph.targets.program import filled
from bngraph.targets.python.backward import Backward, Linear
from bngraph.targets.python.body import Saving, tuple_or_one
from bngraph.targets.python.module import Module
from bngraph.targets.python.printer import Argument
from bngraph.targets.python.syntax import (
    bare_tuple,
    dict_text,
    docstring,
    function,
    indented,
    render,
    sections,
    tuple_text,
)


class Jvp(Linear):
    def __init__(self, module: Module, saving: Saving, derivatives: Sequence[Derivative]) -> None:
        super().__init__(module, saving)
        layer, namer, first = self.layer, self.namer, derivatives[0]
        self.tangents = {name: namer[node.attr] for name, node in first.tangents.items()}
        self.goals = [namer[name] for name in first.names.values()]
        for mode, derivative in enumerate(derivatives):
            values = zip(
                differentiable_form(derivative).values(),
                layer.output_nodes(mode).values(),
                strict=True,
            )
            results = dict(zip(self.goals, (filled(v, y.axes) for v, y in values), strict=True))
            tangents = {
                self.tangents[name]: (node, self._tangent_argument(name))
                for name, node in derivative.tangents.items()
            }
            self.add_mode(results, tangents | self.saved_arguments(mode), derivative)

    def _tangent_argument(self, name: str) -> Argument:
        absent = 0 if self.layer.is_optional(name) else None
        return Argument(self.layer.signature.inputs[name].pattern, absent)

    def write(self) -> list[str]:
        dtype = self.module.own("result_dtype")
        block = self.arranger.by_mode(self.merge())
        block += [item for goal in self.goals for item in self.finished(goal, dtype)]
        result = tuple_or_one(self.goals, self.layer.traces[0].returns_tuple)
        lines = [f"{dtype} = {self.leading}.dtype", *render(block), f"return {result}"]
        description = docstring("The tangent of the result.", self.formulas())
        parameters = self.parameters(list(self.tangents.values()))
        return function("_jvp", parameters, description, self.prologue(lines), lines)


def entry_point(module: Module, in_place: str) -> list[str]:
    options, inputs = module.own("options"), module.own("inputs")
    return function(
        module.name,
        module.parameters(),
        module.description(in_place),
        [
            f"{inputs} = {bare_tuple(module.inputs)}",
            f"{options} = {dict_text((name, name) for name in module.defaults)}",
            "if torch._C._are_functorch_transforms_active():",
            "    # Nested torch.func.jvp through a Function would silently give zero.",
            f"    return {module.forward_name}(*{inputs}, **{options})[0]",
            "if torch.compiler.is_compiling():",
            f"    return _Function.apply(*{inputs}, {options})",
            f"return _FunctionWithJvp.apply(*{inputs}, {options})",
        ],
    )


def _copies(module: Module) -> list[str]:
    states = module.layer.with_role("state")
    names = module.layer.signature.inputs
    return [f"_copy({module.namer[n]})" if n in states else module.namer[n] for n in names]


def function_class(module: Module, saving: Saving, backward: Backward) -> list[str]:
    ctx, options, saved, tensors, inputs = map(
        module.own, ("ctx", "options", "saved", "tensors", "inputs")
    )
    layer, outputs = module.layer, [module.namer[name] for name in module.layer.outputs]
    is_tuple = layer.traces[0].returns_tuple
    results = f"{tuple_or_one(outputs, is_tuple)}, {saved if saving.statistics else '_'}"
    kept = [f"*{inputs}", *(f'{saved}["{name}"]' for name in saving.statistics)]
    forward = function(
        "forward",
        [ctx, *module.inputs, options],
        [
            f"{inputs} = {bare_tuple(_copies(module))}",
            f"{results} = {module.forward_name}({', '.join(module.inputs)}, **{options})",
            f"{tensors} = {bare_tuple(kept) if saving.statistics else inputs}",
            f"{ctx}.save_for_backward(*{tensors})",
            "if not torch.compiler.is_compiling():",
            f"    {ctx}.save_for_forward(*{tensors})",
            f"{ctx}.options, {ctx}.has_tangents = {options}, False",
            "# A view made in here could not be changed in place later.",
            f"return {tuple_or_one([f'{name}.detach()' for name in outputs], is_tuple)}",
        ],
    )
    positions = [list(layer.signature.inputs).index(name) for name in backward.goals]
    needs = tuple_text(f"{ctx}.needs_input_grad[{position}]" for position in positions)
    if positions == list(range(len(positions))):
        needs = f"{ctx}.needs_input_grad[:{len(positions)}]"
    gradients = list(backward.goals.values())
    slots = [backward.goals.get(name, "None") for name in layer.signature.inputs]
    passed = [*backward.cotangents, f"**_saved({ctx})", f"{module.own('needs_grad')}={needs}"]
    unpacked = bare_tuple(gradients)
    body = [
        f"{unpacked} = {module.backward_name}({', '.join(passed)})",
        f"return {', '.join(slots)}, None",
    ]
    methods = [forward, function("backward", [ctx, *backward.cotangents], body)]
    return [
        "class _Function(torch.autograd.Function):",
        *indented(sections(*(["@staticmethod", *m] for m in methods))),
    ]


def class_with_jvp(module: Module, jvp: Jvp) -> list[str]:
    ctx, names = module.own("ctx"), module.layer.signature.inputs
    slots = [jvp.tangents.get(name, f"_{module.namer[name]}_dot") for name in names]
    body = [
        f"{ctx}.has_tangents = True",
        f"return _jvp({', '.join(jvp.tangents.values())}, **_saved({ctx}))",
    ]
    members = sections(
        docstring("A twin, because torch.compile rejects a Function that defines jvp."),
        ["@staticmethod", *function("jvp", [ctx, *slots, "_"], body)],
    )
    return ["class _FunctionWithJvp(_Function):", *indented(members)]


def saved_function(module: Module, saving: Saving) -> list[str]:
    ctx, options = module.own("ctx"), module.own("options")
    tensors = [*module.inputs, *saving.statistics]
    entries = [(name, name) for name in (*saving.inputs, *saving.statistics)]
    entries += [(name, f'{options}["{name}"]') for name in saving.options]
    again = [
        f"if torch.is_grad_enabled() or {ctx}.has_tangents:",
        "    # What was saved is constant, and a second derivative needs it as a function.",
        f"    return {module.forward_name}({', '.join(_copies(module))}, **{options})[1]",
    ]
    used = {*saving.inputs, *tensors * bool(saving.statistics)}
    unpacked = [name if name in used else "_" for name in tensors]
    return function(
        "_saved",
        [ctx],
        [f"{bare_tuple(unpacked)} = {ctx}.saved_tensors"],
        [f"{options} = {ctx}.options"],
        again * bool(saving.statistics),
        [f"return {dict_text(entries)}"],
    )
