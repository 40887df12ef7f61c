"""A rule's forward as plain operations of PyTorch or JAX, for their own autodiff and compilers."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from bngraph.graph.binding import Binding
from bngraph.graph.evaluation import evaluate
from bngraph.graph.node import Node
from bngraph.schedule.arrays import dims_of

# These take a Python number on either side.
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{op: getattr(operator, op) for op in ("add", "sub", "mul", "neg", "pow")},
    **{op: getattr(operator, op) for op in ("gt", "ge", "eq", "ne")},
    "div": operator.truediv,
}
_LOGIC: dict[str, Callable[..., Any]] = {
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
}


class ArrayFramework(Protocol):
    """`functions` has the other primitives, the reductions, and `permute` and `spread`."""

    @property
    def functions(self) -> Mapping[str, Callable[..., Any]]: ...

    def real(self, value: Any) -> Any:
        """An array, a list, or a number as a 0-d array, in the dtype of the arithmetic."""


class Values(NamedTuple):
    outputs: list[Any]
    updates: list[Any]
    statistics: list[Any]


class _Step(NamedTuple):
    op: str
    operands: tuple[int, ...]
    booleans: tuple[bool, ...]
    reduced: tuple[int, ...] | None


class Composite:
    """Takes and returns arrays in the rule's own order, and only ever views them.

    The graph is flattened into tuples of numbers here, so that `torch.compile` can follow a call.
    """

    def __init__(
        self, binding: Binding, floats: Mapping[str, float], framework: ArrayFramework
    ) -> None:
        trace = binding.trace
        self._framework = framework
        self._dims = dims_of(list(binding.lengths), binding.lengths)
        inputs = list(trace.inputs.values())
        positions = [node for node in trace.nodes if node.op == "position"]
        varying = {*inputs, *positions}
        for node in trace.nodes:
            if varying.intersection(node.args):
                varying.add(node)
        fixed = [node for node in trace.nodes if node not in varying]
        computed = [node for node in trace.nodes if node in varying and node.args]
        given = {trace.floats[name]: value for name, value in floats.items()}
        self._numbers = [value.item() for value in evaluate(fixed, given, binding.sizes)]
        for node in positions:
            shape = [-1 if axis == node.attr else 1 for axis, _ in self._dims]
            counted = framework.real([*range(binding.sizes[node.attr])])
            self._numbers.append(counted.reshape(shape))
        slots = {node: slot for slot, node in enumerate([*inputs, *fixed, *positions, *computed])}
        self._steps = [self._step(node, slots) for node in computed]
        declared = {name: each.pattern for name, each in trace.signature.inputs.items()}
        self._inputs = [binding.placement(pattern) for pattern in declared.values()]
        self._masks = [node.boolean for node in inputs]
        self._outputs = [
            (slots[node], binding.placement(trace.pattern_of(node)))
            for node in trace.outputs.values()
        ]
        self._updates = [
            (slots[node], binding.placement(declared[name])) for name, node in trace.updates.items()
        ]

    def _step(self, node: Node, slots: Mapping[Node, int]) -> _Step:
        reduced = None
        if node.is_reduction:
            reduced = tuple(at for at, (axis, _) in enumerate(self._dims) if axis in node.attr)
        operands = tuple(slots[arg] for arg in node.args)
        return _Step(node.op, operands, tuple(arg.boolean for arg in node.args), reduced)

    def __call__(
        self, arrays: Sequence[Any], pin: Callable[[int, Any], Any] | None = None
    ) -> Values:
        """`pin` may replace the value of each reduction, which it is given with its number."""
        real, functions = self._framework.real, self._framework.functions
        views = functions["permute"], functions["spread"]
        values = [at.enter(each, views[0]) for each, at in zip(arrays, self._inputs, strict=True)]
        values = [
            each if mask else real(each) for each, mask in zip(values, self._masks, strict=True)
        ]
        values += self._numbers
        statistics: list[Any] = []
        for step in self._steps:
            value = self._apply(step, [values[slot] for slot in step.operands])
            if step.reduced is not None:
                value = pin(len(statistics), value) if pin else value
                statistics.append(value)
            values.append(value)
        outputs = [place.leave(real(values[slot]), *views) for slot, place in self._outputs]
        updates = [place.leave(real(values[slot]), *views) for slot, place in self._updates]
        return Values(outputs, updates, statistics)

    def _apply(self, step: _Step, operands: list[Any]) -> Any:
        real, functions = self._framework.real, self._framework.functions
        if step.op in _LOGIC:
            return _LOGIC[step.op](*[real(each) != 0 for each in operands])
        if step.op in _ARITHMETIC:
            numbers = [each if isinstance(each, float | bool) else real(each) for each in operands]
            return _ARITHMETIC[step.op](*numbers)
        if step.op == "where":
            condition = operands[0] if step.booleans[0] else real(operands[0]) != 0
            if isinstance(condition, bool):
                return operands[1] if condition else operands[2]
            return functions["where"](condition, real(operands[1]), real(operands[2]))
        if step.reduced is None:
            return functions[step.op](*[real(each) for each in operands])
        operand = real(operands[0])
        return functions[step.op](operand, step.reduced) if step.reduced else operand
