"""Writes `<rule>_backward`."""

from collections.abc import Mapping, Sequence

from bngraph.codegen.blocks import Block, Branch
from bngraph.codegen.names import listing
from bngraph.codegen.program import filled
from bngraph.graph.node import Node
from bngraph.targets.python.body import Body, Saving
from bngraph.targets.python.module import Module
from bngraph.targets.python.printer import ArrayArgument
from bngraph.targets.python.syntax import (
    bare_tuple,
    conditional,
    docstring,
    function,
    guarded,
    render,
    sections,
    tuple_text,
)


class Linear(Body):
    """A function of what the forward saved, and of cotangents or tangents."""

    def __init__(self, module: Module, saving: Saving) -> None:
        super().__init__(module)
        self.saving = saving

    def saved_arguments(self, mode: int) -> dict[str, tuple[Node, ArrayArgument]]:
        inputs = self.input_arguments(mode)
        return {name: inputs[name] for name in self.saving.inputs} | {
            self.namer[name]: (node, ArrayArgument(self.pattern(node.axes)))
            for name, node in self.saving.values[mode].items()
        }

    def parameters(self, first: Sequence[str]) -> list[str]:
        saving = self.saving
        return [*first, *saving.inputs, *saving.statistics, *self.module.keywords(saving.options)]


class Backward(Linear):
    def __init__(
        self, module: Module, saving: Saving, gradients: Sequence[Mapping[str, Node]]
    ) -> None:
        self.inputs = module.own("inputs")
        super().__init__(module, saving)
        layer, namer = self.layer, self.namer
        self.goals = {name: namer[layer.backwards[0].names[name]] for name in layer.differentiable}
        self.cotangents = [namer[name] for name in layer.cotangents]
        # Of several cotangents, any may be left out.
        absent = 0 if len(self.cotangents) > 1 else None
        for mode, (trace, own) in enumerate(zip(layer.traces, gradients, strict=True)):
            results = {self.goals[k]: filled(own[k], trace.inputs[k].axes) for k in self.goals}
            cotangents = {
                namer[name]: (node, ArrayArgument(self.pattern(node.axes), absent))
                for name, node in layer.cotangent_nodes(mode).items()
            }
            self.add_mode(results, cotangents | self.saved_arguments(mode), layer.backwards[mode])

    def write(self, selector: str | None = None) -> list[str]:
        """`selector` names a parameter that says which gradients are wanted."""
        arrays = [self.namer[name] for name in self.goals]
        summary = f"The gradient{'s' * (len(arrays) > 1)} of {listing(arrays)}, as a tuple."
        usage = f"Call it as {self.module.backward_name}({', '.join(self.cotangents)}, **saved)."
        if any(map(self.layer.is_optional, self.goals)):
            usage += " An input that is None has the gradient None."
        parameters = self.parameters(self.cotangents)
        if selector:
            usage += f" {selector} says which gradients to compute; the others are None."
            parameters.append(f"{selector}={tuple_text(['True'] * len(arrays))}")
        computation = (
            self._selective(selector) if selector else render(self.arranger.by_mode(self.merge()))
        )
        gradients = tuple_text(map(self._gradient, self.goals))
        keeping, stretching = [f"{self.inputs} = {bare_tuple(arrays)}"], self.broadcasting()
        head = [*keeping, *stretching] if stretching else []
        lines = [*keeping * (not stretching), *self._shortcut(), *computation]
        lines.append(f"return _like_inputs({gradients}, {self.inputs})")
        description = docstring(summary, usage, self.formulas())
        return function(
            self.module.backward_name, parameters, description, head, self.prologue(lines), lines
        )

    @property
    def _has_shortcut(self) -> bool:
        statistics = set(self.saving.statistics) - set(self.layer.outputs)
        return len(self.cotangents) == 1 and bool(statistics)

    def _shortcut(self) -> list[str]:
        if not self._has_shortcut:
            return []
        zeros = f"{self.module.printer_type.module}.zeros_like(each)"
        return guarded(
            self.module.is_empty(self.cotangents[0]),
            [
                "# The statistics of no elements are NaN, and the gradients are zero.",
                f"return tuple(None if each is None else {zeros} for each in {self.inputs})",
            ],
        )

    def _selective(self, selector: str) -> list[str]:
        wanted = {goal: self.namer.fresh(f"needs_{goal}") for goal in self.goals.values()}
        full_size = frozenset(self.layer.signature.first.pattern.axes)
        shared, own = self.arranger.by_goal(self.merge(results_are_read=False), wanted, full_size)
        branches: Block = [Branch([(wanted[goal], body)]) for goal, body in own.items()]
        unpacking = f"{bare_tuple(list(wanted.values()))} = {selector}"
        return sections(
            [unpacking, *render(shared)], [f"{' = '.join(wanted)} = None", *render(branches)]
        )

    def _gradient(self, name: str) -> str:
        goal = self.goals[name]
        declared = self.layer.signature.inputs[name]
        value: str = self.printer.ordered(self.array(goal), declared.pattern)
        if declared.broadcasts:
            whole = self.printer.shaped(self.array(goal), declared.pattern)
            value = self.module.summed_to(whole, f"{self.inputs}[{list(self.goals).index(name)}]")
        if self._has_shortcut and declared.pattern != self.layer.signature.first.pattern:
            value = self.module.unless_empty(value, self.cotangents[0])
        return goal if value == goal else conditional(f"{goal} is None", "None", value)
