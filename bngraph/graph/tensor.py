"""The symbolic value that a rule computes with."""

from __future__ import annotations

import math
from numbers import Real
from typing import Any, NoReturn, TypeAlias

from bngraph.errors import RuleError
from bngraph.graph import compositions
from bngraph.graph.node import (
    Axes,
    Node,
    apply,
    const,
    max_over,
    mean_over,
    position,
    reduce_over,
    size,
    sum_over,
)
from bngraph.graph.patterns import parse_pattern
from bngraph.graph.recording import current_recording
from bngraph.graph.signature import ResultForm

TensorLike: TypeAlias = "Tensor | float"

_PRIMITIVE_ADVICE = "use bngraph's primitives, such as bg.sqrt(x) and x.mean('n ...')"


def node_of(value: object) -> Node:
    if isinstance(value, Tensor):
        return value.node
    if not isinstance(value, Real):
        raise RuleError(
            f"a rule computes with its inputs and with numbers, not with {type(value).__name__}: "
            "make arrays inputs of the rule"
        )
    number: Any = value
    if math.isnan(number):
        raise RuleError("NaN cannot be a constant in a rule")
    return const(number)


def elementwise(op: str, *operands: object) -> Tensor:
    return Tensor(apply(op, *map(node_of, operands)))


def condition_of(value: object, use: str) -> Node:
    node = node_of(value)
    if not (node.boolean or node.is_const(0) or node.is_const(1)):
        raise RuleError(f"{use} needs a mask or a comparison, such as `x > 0`")
    return node


def _logical(op: str, symbol: str, *operands: object) -> Tensor:
    return Tensor(apply(op, *(condition_of(operand, f"`{symbol}`") for operand in operands)))


class Tensor:
    """A value with named axes of symbolic size. Operands broadcast by axis name."""

    def __init__(self, node: Node) -> None:
        self.node = node
        current_recording().keep_frames()

    def sum(self, axes: str | None = None, *extra: Any, **numpy_style: Any) -> Tensor:
        """The sum over `axes`, such as `"n ..."`; over all axes when none are named."""
        return Tensor(sum_over(self.node, self._select(axes, extra, numpy_style)))

    def mean(self, axes: str | None = None, *extra: Any, **numpy_style: Any) -> Tensor:
        return Tensor(mean_over(self.node, self._select(axes, extra, numpy_style)))

    def max(self, axes: str | None = None, *extra: Any, **numpy_style: Any) -> Tensor:
        """The largest value over `axes`. Ties share the gradient evenly."""
        return Tensor(max_over(self.node, self._select(axes, extra, numpy_style)))

    def min(self, axes: str | None = None, *extra: Any, **numpy_style: Any) -> Tensor:
        return Tensor(compositions.min_over(self.node, self._select(axes, extra, numpy_style)))

    def prod(self, axes: str | None = None, *extra: Any, **numpy_style: Any) -> Tensor:
        return Tensor(reduce_over("prod", self.node, self._select(axes, extra, numpy_style)))

    def logsumexp(self, axes: str | None = None, *extra: Any, **numpy_style: Any) -> Tensor:
        """log(sum(exp(x))), which does not overflow."""
        return Tensor(compositions.logsumexp(self.node, self._select(axes, extra, numpy_style)))

    def position(self, axis: str) -> Tensor:
        """0, 1, 2, ... along one axis."""
        return Tensor(position(self._one_axis(axis)))

    def take(self, index: TensorLike, axis: str) -> Tensor:
        """The element at `index` along one axis; 0 where the index is out of range."""
        own, chosen = self._one_axis(axis), node_of(index)
        if own in chosen.axes:
            raise RuleError(f"an index along the axis {axis!r} cannot have that axis itself")
        return Tensor(compositions.take(self.node, chosen, own))

    def unbind(self, axis: str) -> tuple[Tensor, ...]:
        """The slices along a short axis, whose size is an option."""
        own = self._one_axis(axis)
        indices = range(current_recording().take_apart(own))
        return tuple(Tensor(compositions.take(self.node, index, own)) for index in indices)

    def _one_axis(self, name: str) -> str:
        (axis,) = self._select(current_recording().plain_axis(name), (), {})
        return axis

    def size(self, axes: str | None = None) -> Tensor:
        """The number of elements that `axes` span."""
        return Tensor(size(self._select(axes, (), {})))

    def update(self, value: TensorLike) -> None:
        raise RuleError("only an input declared with bg.state(...) can be updated")

    def _select(self, text: object, extra: tuple[Any, ...], numpy_style: dict[str, Any]) -> Axes:
        if extra or numpy_style or not isinstance(text, str | None):
            raise RuleError(
                "a reduction takes one string of axis names, as in x.mean('n ...'); NumPy's and "
                "PyTorch's functions and arguments do not apply to a rule's values"
            )
        if text is None:
            return self.node.axes
        signature = current_recording().signature
        selected = set()
        for name in parse_pattern(text).axes:
            axis = signature.axis_named(name)
            if axis is None:
                known = " ".join(signature.axes)
                raise RuleError(f"unknown axis {name!r}: this rule's axes are {known!r}")
            if axis not in self.node.axes:
                own = " ".join(other for other in signature.axes if other in self.node.axes)
                raise RuleError(f"this value has no axis {name!r}: its axes are {own!r}")
            selected.add(axis)
        return frozenset(selected)

    def __add__(self, other: TensorLike) -> Tensor:
        return elementwise("add", self, other)

    def __radd__(self, other: TensorLike) -> Tensor:
        return elementwise("add", other, self)

    def __sub__(self, other: TensorLike) -> Tensor:
        return elementwise("sub", self, other)

    def __rsub__(self, other: TensorLike) -> Tensor:
        return elementwise("sub", other, self)

    def __mul__(self, other: TensorLike) -> Tensor:
        return elementwise("mul", self, other)

    def __rmul__(self, other: TensorLike) -> Tensor:
        return elementwise("mul", other, self)

    def __truediv__(self, other: TensorLike) -> Tensor:
        return elementwise("div", self, other)

    def __rtruediv__(self, other: TensorLike) -> Tensor:
        return elementwise("div", other, self)

    def __pow__(self, other: TensorLike) -> Tensor:
        return elementwise("pow", self, other)

    def __rpow__(self, other: TensorLike) -> Tensor:
        return elementwise("pow", other, self)

    def __neg__(self) -> Tensor:
        return elementwise("neg", self)

    def __pos__(self) -> Tensor:
        return self

    def __abs__(self) -> Tensor:
        return elementwise("abs", self)

    def __gt__(self, other: TensorLike) -> Tensor:
        return elementwise("gt", self, other)

    def __ge__(self, other: TensorLike) -> Tensor:
        return elementwise("ge", self, other)

    def __lt__(self, other: TensorLike) -> Tensor:
        return elementwise("gt", other, self)

    def __le__(self, other: TensorLike) -> Tensor:
        return elementwise("ge", other, self)

    def __eq__(self, other: object) -> Tensor:  # type: ignore[override]
        return elementwise("eq", self, other)

    def __ne__(self, other: object) -> Tensor:  # type: ignore[override]
        return elementwise("ne", self, other)

    def __and__(self, other: TensorLike) -> Tensor:
        return _logical("and", "&", self, other)

    def __or__(self, other: TensorLike) -> Tensor:
        return _logical("or", "|", self, other)

    def __invert__(self) -> Tensor:
        return _logical("not", "~", self)

    __rand__, __ror__ = __and__, __or__
    __hash__ = object.__hash__

    def __bool__(self) -> NoReturn:
        raise RuleError(
            "Python's `if`, `and`, `or`, `min` and `max` cannot look at a symbolic value: use "
            "bg.where for values, bg.require for sizes, or a bool option for modes"
        )

    def __float__(self) -> NoReturn:
        raise RuleError(f"a symbolic value is not a Python number: {_PRIMITIVE_ADVICE}")

    __int__ = __index__ = __float__

    def __getitem__(self, index: object) -> NoReturn:
        raise RuleError("a rule's values are not indexed or iterated: they broadcast by axis name")

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        raise RuleError(f"NumPy cannot work on a rule's values: {_PRIMITIVE_ADVICE}")

    __array_function__ = __array__

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: object, **more: object) -> Tensor:
        # `np.float32(2) * x` arrives here, and is ordinary arithmetic with a number.
        reflected = _REFLECTED.get(ufunc.__name__)
        if reflected and method == "__call__" and not more and isinstance(operands[0], Real):
            result: Tensor = getattr(self, reflected)(operands[0])
            return result
        raise RuleError(f"NumPy's {ufunc.__name__} cannot be used in a rule: {_PRIMITIVE_ADVICE}")

    def __repr__(self) -> str:
        return f"Tensor({' '.join(sorted(self.node.axes))!r})"


_REFLECTED = {
    "add": "__radd__",
    "subtract": "__rsub__",
    "multiply": "__rmul__",
    "divide": "__rtruediv__",
    "power": "__rpow__",
}


class DeclaredResult(Tensor):
    """What `bg.result` gives. The form counts only if the rule returns this very value."""

    def __init__(self, node: Node, form: ResultForm) -> None:
        super().__init__(node)
        self.form = form


class State(Tensor):
    """A state input. Reading it always gives the value from before the update."""

    def update(self, value: TensorLike) -> None:
        recording, name, new = current_recording(), self.node.attr, node_of(value)
        if name in recording.updates:
            raise RuleError(f"state {name!r} is updated twice: a forward writes it once")
        if extra := new.axes - self.node.axes:
            raise RuleError(
                f"the update of {name!r} has axes {' '.join(sorted(extra))!r} that the state "
                "lacks: reduce over them first"
            )
        recording.updates[name] = new

    def __iadd__(self, other: TensorLike) -> NoReturn:
        raise RuleError(f"write state with {self.node.attr}.update(new_value), not in place")

    __isub__ = __imul__ = __itruediv__ = __iadd__
