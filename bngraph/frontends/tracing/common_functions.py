"""The functions that mean the same in NumPy and in PyTorch."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from bngraph.frontends.tracing import indexing, reductions, shapes
from bngraph.frontends.tracing.array import (
    Creation,
    Symbolic,
    combine,
    lift,
    primitive,
)
from bngraph.frontends.tracing.layout import has_dense_likeness
from bngraph.frontends.tracing.memory import UNINITIALISED
from bngraph.frontends.tracing.session import stop
from bngraph.frontends.tracing.sizes import Size, axes_spanning
from bngraph.graph.node import ONE, ZERO, Node, apply
from bngraph.graph.primitives import STANDARD

Table = dict[str, Callable[..., Any]]


def _formula(build: Callable[..., Node]) -> Callable[..., Symbolic]:
    def function(*operands: Any, dtype: Any = None) -> Symbolic:
        return shapes.cast(combine(build, *operands), dtype)

    return function


def _truth(node: Node) -> Node:
    return node if node.boolean else apply("ne", node, 0)


def _add(left: Any, right: Any, *, alpha: Any = 1, dtype: Any = None) -> Symbolic:
    left, right = lift(left), lift(right)
    if left.buffer.boolean and right.buffer.boolean:
        return primitive("or")(left, right)
    # `a + a * 0` turns an infinity into NaN, and over the reals does nothing.
    if right.node.op == "mul" and right.node.args == (left.node, ZERO):
        right = right.holding(ZERO, right.dims)
    return shapes.cast(primitive("add")(left, _weighted(right, alpha)), dtype)


def _subtract(left: Any, right: Any, *, alpha: Any = 1, dtype: Any = None) -> Symbolic:
    return shapes.cast(primitive("sub")(left, _weighted(right, alpha)), dtype)


def _weighted(value: Any, alpha: Any) -> Any:
    return value if type(alpha) is int and alpha == 1 else primitive("mul")(alpha, value)


def _multiply(left: Any, right: Any, *, dtype: Any = None) -> Symbolic:
    left, right = lift(left), lift(right)
    both = left.buffer.boolean and right.buffer.boolean
    return shapes.cast(primitive("and" if both else "mul")(left, right), dtype)


def _divide(left: Any, right: Any, *, where: Any = True, dtype: Any = None) -> Symbolic:
    if where is not True:
        stop("a division has the keyword `where`")
    return shapes.cast(primitive("div")(left, right), dtype)


def _bitwise(op: str) -> Callable[..., Symbolic]:
    def function(*operands: Any) -> Symbolic:
        if not all(lift(operand).buffer.boolean for operand in operands):
            stop("a bitwise operation is applied to numbers")
        return primitive(op)(*operands)

    return function


def clip(array: Any, min: Any = None, max: Any = None, **named: Any) -> Symbolic:
    low, high = named.pop("a_min", min), named.pop("a_max", max)
    bounds = -math.inf if low is None else low, math.inf if high is None else high
    return primitive("clip")(array, *bounds, **named)


def product(
    values: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, start: Any = 1
) -> Any:
    if isinstance(values, Symbolic):
        whole = reductions.reduced(reductions.prod_over, values, axis, keepdims)
        return shapes.cast(whole, dtype)
    total = values if isinstance(values, Size) else math.prod(values, start=start)
    return total.astype(dtype or "int64") if isinstance(total, Size) else total


def _finiteness(answer: bool, array: Any) -> Symbolic:
    return lift(array).holding(ONE if answer else ZERO, lift(array).dims, dtype="bool")


def _any(array: Symbolic, axis: Any = None, keepdims: bool = False) -> Symbolic:
    largest = reductions.reduced(reductions.max_over, shapes.cast(array, bool), axis, keepdims)
    return primitive("gt")(largest, 0)


def _full(
    kind: type[Symbolic], shape: Any, fill_value: Any, dtype: Any = None, order: str = "C"
) -> Symbolic:
    dims = tuple(map(axes_spanning, shapes.listed([shape])))
    return shapes.filled(kind, dims, fill_value, dtype, None)


def _full_like(
    array: Symbolic, fill_value: Any, dtype: Any = None, *, memory_format: Any = None
) -> Symbolic:
    own = array.buffer.dtype
    own = f"torch.{own}" if isinstance(own, str) else own
    order = None if "contiguous" in str(memory_format) or has_dense_likeness(array) else array.order
    node = fill_value if isinstance(fill_value, Node) else lift(fill_value).node
    return shapes.filled(type(array), array.dims, node, own if dtype is None else dtype, order)


def _constant(value: Node) -> Creation:
    def make(kind: type[Symbolic], *lengths: Any, **options: Any) -> Symbolic:
        given = [options.pop(name) for name in ("shape", "size") if name in options] or [*lengths]
        if not isinstance(given[-1], Size | int | tuple | list):
            options["dtype"] = given.pop()
        return _full(kind, shapes.listed(given), value, **options)

    return Creation(make)


def _constant_like(value: Node) -> Callable[..., Symbolic]:
    return lambda array, *args, **options: _full_like(array, value, *args, **options)


CONSTANTS = {"zeros": ZERO, "ones": ONE, "empty": UNINITIALISED}
_PRIMITIVES = {
    "negative": "neg", "pow": "pow", "float_power": "pow", **{op: op for op in STANDARD},
    "rsqrt": "rsqrt", "erf": "erf", "expit": "sigmoid", "abs": "abs",
    "absolute": "abs", "maximum": "maximum", "minimum": "minimum", "fmax": "maximum",
    "fmin": "minimum", "greater": "gt", "greater_equal": "ge", "equal_elements": "eq",
    "not_equal": "ne", "rint": "round", "fix": "trunc",
    **{f"arc{op[1:]}": op for op in ("asin", "acos", "atan", "atan2")},
}  # fmt: skip
_FORMULAS: dict[str, Callable[..., Node]] = {
    "square": lambda a: a**2,
    "reciprocal": lambda a: 1 / a,
    "logaddexp": lambda a, b: apply("log", apply("exp", a) + apply("exp", b)),
    "hypot": lambda a, b: apply("sqrt", a**2 + b**2),
    "heaviside": lambda a, tie: apply("where", apply("eq", a, 0), tie, apply("gt", a, 0)),
    "less": lambda a, b: apply("gt", b, a),
    "less_equal": lambda a, b: apply("ge", b, a),
    "logical_and": lambda a, b: apply("and", _truth(a), _truth(b)),
    "logical_or": lambda a, b: apply("or", _truth(a), _truth(b)),
    "logical_not": lambda a: apply("not", _truth(a)),
    # A proof is over the reals, where every value is finite.
    "nan_to_num": lambda a: a,
    "where": lambda test, a, b: apply("where", _truth(test), a, b),
}

COMMON: Table = {
    **{name: _formula(partial(apply, op)) for name, op in _PRIMITIVES.items()},
    **{name: _formula(build) for name, build in _FORMULAS.items()},
    **{name: _constant(value) for name, value in CONSTANTS.items()},
    **{f"{name}_like": _constant_like(value) for name, value in CONSTANTS.items()},
    **{name: partial(_finiteness, name == "isfinite") for name in ("isfinite", "isnan", "isinf")},
    "any": _any,
    # NumPy copies, and PyTorch does not.
    "positive": lambda a: a if lift(a).rank > 1 else lift(a).copied(lift(a).order),
    "eye": indexing.Identity,
    "all": lambda array, *args, **options: ~_any(~shapes.cast(array, bool), *args, **options),
    "hstack": lambda parts: shapes.gather(
        parts, min(lift(parts[0]).ndim - 1, 1), stacked=not lift(parts[0]).dims
    ),
    "full": Creation(_full),
    "full_like": _full_like,
    "add": _add,
    "subtract": _subtract,
    "multiply": _multiply,
    "divide": _divide,
    "true_divide": _divide,
    "bitwise_and": _bitwise("and"),
    "bitwise_or": _bitwise("or"),
    "bitwise_not": _bitwise("not"),
    "clip": clip,
    "prod": product,
    "getitem": indexing.getitem,
    "setitem": indexing.setitem,
    "reshape": shapes.reshape,
    "ravel": lambda array: shapes.flatten(shapes.contiguous(array)),
    "swapaxes": shapes.swapaxes,
    "moveaxis": shapes.moveaxis,
    "squeeze": shapes.squeeze,
    "broadcast_to": shapes.broadcast_to,
    "tile": shapes.tile,
    "stack": shapes.gather,
    "concatenate": partial(shapes.gather, stacked=False),
    "concat": partial(shapes.gather, stacked=False),
    "einsum": reductions.einsum,
    "matmul": reductions.matmul,
    "dot": reductions.dot,
    "tensordot": reductions.tensordot,
    "inner": lambda left, right: reductions.tensordot(left, right, (-1, -1)),
    "outer": reductions.outer,
    "vdot": lambda left, right: reductions.dot(shapes.flatten(left), shapes.flatten(right)),
    "vecdot": reductions.vecdot,
    "logsumexp": reductions.logsumexp,
}
