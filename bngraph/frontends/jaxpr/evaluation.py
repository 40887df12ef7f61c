"""Evaluates a jaxpr on the tracer's symbolic arrays."""

import itertools
import math
import operator
import string
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any

import jax
import numpy as np
from jax.extend import core

from bngraph.frontends.axes import Dim
from bngraph.frontends.jaxpr.dimensions import JaxDimensions
from bngraph.frontends.traces import Site, Untraceable
from bngraph.frontends.tracing import iteration, reductions, shapes
from bngraph.frontends.tracing.array import Symbolic, lift
from bngraph.frontends.tracing.numpy_functions import NumpyArray, as_array
from bngraph.frontends.tracing.session import ACTIVE, stop
from bngraph.frontends.tracing.sizes import Size, assume_room_in_32_bits
from bngraph.graph.primitives import PRIMITIVES

_FUNCTIONS = NumpyArray.functions
_RENAMED = {
    "add_any": "add", "sub": "subtract", "mul": "multiply", "div": "divide", "neg": "negative",
    "max": "maximum", "min": "minimum", "logistic": "expit", "gt": "greater", "lt": "less",
    "ge": "greater_equal", "le": "less_equal", "eq": "equal", "ne": "not_equal",
    "and": "bitwise_and", "or": "bitwise_or", "not": "bitwise_not", "is_finite": "isfinite",
    **{name: f"arc{name[1:]}" for name in ("asin", "acos", "atan", "atan2")},
}  # fmt: skip
# `round` has a parameter that says where halves go.
_ELEMENTWISE = {
    name: _FUNCTIONS[ours]
    for name in (*PRIMITIVES, *_RENAMED, "square")
    if (ours := _RENAMED.get(name, name)) in _FUNCTIONS and name != "round"
}
# What is computed from sizes alone stays a size, so that a test of it is a branch on sizes.
_ON_SIZES = {
    "div": operator.truediv,
    **{
        name: getattr(operator, name)
        for name in ("add", "sub", "mul", "gt", "ge", "lt", "le", "eq")
    },
}
_REDUCTIONS = {
    "reduce_sum": "sum", "reduce_max": "max", "reduce_min": "min", "reduce_prod": "prod",
    "reduce_or": "any", "reduce_and": "all",
}  # fmt: skip
_UNCHANGED = ("stop_gradient", "copy", "name", "optimization_barrier", "sharding_constraint")
_CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2", "checkpoint")


@dataclass(frozen=True)
class _Uniform:
    """One number in every place: a slice's start, or the NaN that `jnp.var` chooses against."""

    value: Any
    shape: Any


def _is_lowest(value: Any) -> bool:
    number = value.value if isinstance(value, _Uniform) else value
    return isinstance(number, float) and number == -math.inf


def _array(value: Any) -> Symbolic:
    if isinstance(value, _Uniform):
        return shapes.broadcast_to(_array(value.value), value.shape)
    array: Symbolic = as_array(NumpyArray, value)
    return array


def _broadcast(value: Any, *, shape: Any, broadcast_dimensions: Any, **_: Any) -> Any:
    if isinstance(value, int | Size) or (isinstance(value, float) and not math.isfinite(value)):
        return _Uniform(value, shape)
    source = _array(value)
    kept: dict[int, Dim] = dict(zip(broadcast_dimensions, source.dims, strict=True))
    return shapes.broadcast_to(
        source.viewed(tuple(kept.get(i, ()) for i in range(len(shape)))), shape
    )


def _converted(value: Any, *, new_dtype: Any, **_: Any) -> Any:
    if not jax.numpy.issubdtype(new_dtype, np.floating):
        if type(value) is int and new_dtype.kind == "i":
            return value
        return (
            value.astype(new_dtype)
            if isinstance(value, Size)
            else shapes.cast(_array(value), new_dtype)
        )
    ACTIVE.get().uses_half |= new_dtype.itemsize < 4
    if isinstance(value, Symbolic):
        return value.holding(value.node, value.dims, dtype=new_dtype.name)
    return value * 1


def _select(which: Any, *cases: Any) -> Any:
    if isinstance(known := which.value if isinstance(which, _Uniform) else which, int):
        return cases[known]
    if len(cases) != 2:
        stop("`select_n` has more than two cases")
    return _FUNCTIONS["where"](*map(_array, (which, cases[1], cases[0])))


def _reshape(value: Any, *, new_sizes: Any, dimensions: Any, **_: Any) -> Symbolic:
    source = _array(value) if dimensions is None else shapes.permute(value, dimensions)
    return shapes.reshape(source, new_sizes, may_copy=False)


def _contracted(left: Any, right: Any, *, dimension_numbers: Any, **_: Any) -> Any:
    left, right = _array(left), _array(right)
    summed, shared = dimension_numbers
    first, second = string.ascii_lowercase[: left.ndim], list(string.ascii_uppercase[: right.ndim])
    for pair in (summed, shared):
        for ours, theirs in zip(*pair, strict=True):
            second[theirs] = first[ours]
    own = [letter for letter in (*first, *second) if (letter in first) != (letter in second)]
    result = "".join([*(first[position] for position in shared[0]), *own])
    return reductions.einsum(f"{first},{''.join(second)}->{result}", left, right)


def _iota(*, shape: Any, dimension: int, dtype: Any, **_: Any) -> Any:
    if dtype.itemsize < 4:
        stop(f"it counts in {dtype}, which may wrap around or round")
    counting = iteration.arange(NumpyArray, shape[dimension])
    return _broadcast(counting, shape=shape, broadcast_dimensions=[dimension])


def _sliced(value: Symbolic, *, start_indices: Any, limit_indices: Any, strides: Any) -> Any:
    for axis, (start, limit) in enumerate(zip(start_indices, limit_indices, strict=True)):
        step = strides[axis] if strides else 1
        if not (start == 0 and limit == value.shape[axis] and step == 1):
            value = value[
                (slice(None),) * axis + (slice(start, limit, None if step == 1 else step),)
            ]
    return value


def _gathered(
    value: Any, starts: Any, *, dimension_numbers: Any, slice_sizes: Any, **_: Any
) -> Any:
    """JAX takes a slice of symbolic length in this way."""
    if not isinstance(starts, _Uniform) or len(starts.shape) != 1 or dimension_numbers[1]:
        stop("`gather` picks elements by their values")
    first = [starts.value * (axis in dimension_numbers[2]) for axis in range(len(slice_sizes))]
    last = list(map(operator.add, first, slice_sizes))
    if not all(
        start >= 0 and end <= n for start, end, n in zip(first, last, value.shape, strict=True)
    ):
        stop("`gather` reaches past its array")
    return _sliced(_array(value), start_indices=first, limit_indices=last, strides=None)


def _split(value: Symbolic, *, sizes: Any, axis: int) -> list[Any]:
    starts = [sum(sizes[:position]) for position in range(len(sizes) + 1)]
    return [value[(slice(None),) * axis + (slice(*ends),)] for ends in itertools.pairwise(starts)]


def _padded(value: Symbolic, filler: Any, *, padding_config: Any) -> Symbolic:
    for axis, (low, high, between) in enumerate(padding_config):
        if between:
            stop("`pad` spreads an array out")
        if low or high:
            length, other = value.shape[axis], _FUNCTIONS["full_like"](value, filler)
            parts = [*[other] * (low // length), value, *[other] * (high // length)]
            value = shapes.gather(parts, axis, stacked=False)
    return value


_OPERATIONS: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": _broadcast,
    "convert_element_type": _converted,
    "select_n": _select,
    "reshape": _reshape,
    "dot_general": _contracted,
    "iota": _iota,
    "slice": _sliced,
    "gather": _gathered,
    "split": _split,
    "pad": _padded,
    "concatenate": lambda *parts, dimension: shapes.gather(parts, dimension, stacked=False),
    "squeeze": lambda value, *, dimensions: shapes.squeeze(value, dimensions),
    "transpose": lambda value, *, permutation: shapes.permute(value, permutation),
    "dim_as_value": lambda *, dim: dim,
    "integer_pow": lambda value, *, y: _array(value) ** y,
    "erfc": lambda value: 1 - _FUNCTIONS["erf"](value),
    "clamp": lambda low, value, high: _FUNCTIONS["clip"](value, low, high),
}


def _reduced(name: str, value: Any, *, axes: Sequence[int], **_: Any) -> Any:
    return _FUNCTIONS[name](_array(value), tuple(axes)) if axes else value


_OPERATIONS |= {theirs: partial(_reduced, ours) for theirs, ours in _REDUCTIONS.items()}


class JaxTracer:
    """It keeps the numbers met in float64, which a jaxpr for another dtype has only rounded."""

    def __init__(self) -> None:
        self._numbers: dict[float, None] = {}

    def call(self, function: Callable[..., Any], values: Mapping[str, Any], dtype: str) -> Any:
        """`function(**values)`, for symbolic arrays that stand for JAX's of this dtype."""
        dimensions = JaxDimensions()
        arrays = {name: value for name, value in values.items() if isinstance(value, Symbolic)}
        others = {
            name: tuple(map(dimensions.theirs, value))
            if isinstance(value, tuple)
            else dimensions.theirs(value)
            for name, value in values.items()
            if name not in arrays
        }
        abstract = [_abstract(array, dimensions, dtype) for array in arrays.values()]

        def flat(*tracers: Any) -> Any:
            return function(**others, **dict(zip(arrays, tracers, strict=True)))

        with jax.enable_x64(True), dimensions.guarding():
            closed, results = jax.make_jaxpr(flat, return_shape=True)(*abstract)
        found = self._evaluate(closed, list(arrays.values()), dimensions)
        return jax.tree.unflatten(jax.tree.structure(results), map(_array, found))

    def _evaluate(
        self, closed: Any, arguments: Sequence[Any], dimensions: JaxDimensions
    ) -> list[Any]:
        jaxpr, constants = getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())
        values = dict(zip(jaxpr.invars, arguments, strict=True))
        values |= zip(jaxpr.constvars, map(self._literal, constants), strict=True)

        def read(variable: Any) -> Any:
            return (
                self._literal(variable.val)
                if isinstance(variable, core.Literal)
                else values[variable]
            )

        for equation in jaxpr.eqns:
            try:
                found = self._apply(equation, list(map(read, equation.invars)), dimensions)
            except Untraceable as stopped:
                raise _located(stopped, equation) from None
            results = found if equation.primitive.multiple_results else [found]
            values |= zip(equation.outvars, results, strict=True)
            for result in results:
                if isinstance(result, Symbolic) and (site := _site_of(equation)):
                    ACTIVE.get().sites.setdefault(result.node, site)
        return list(map(read, jaxpr.outvars))

    def _apply(self, equation: Any, operands: list[Any], dimensions: JaxDimensions) -> Any:
        name, parameters = equation.primitive.name, equation.params
        if name in _CALLS:
            body = parameters.get("jaxpr") or parameters["call_jaxpr"]
            return self._evaluate(body, operands, dimensions)
        if name in _UNCHANGED:
            return operands if equation.primitive.multiple_results else operands[0]
        if (
            name == "max"
            and (others := [e for e in operands if not _is_lowest(e)])[1:] == []
            and others
        ):
            return _array(others[0])
        if name not in ("select_n", "gather"):
            operands = [_array(each) if isinstance(each, _Uniform) else each for each in operands]
        if name in _OPERATIONS:
            return _OPERATIONS[name](*operands, **jax.tree.map(dimensions.ours, parameters))
        if name not in _ELEMENTWISE:
            stop(f"`{name}` is not among the operations that can be traced")
        if name == "div" and equation.outvars[0].aval.dtype.kind in "iu":
            stop("a division of integers rounds")
        on_sizes = all(isinstance(each, Size | Real) and each == each for each in operands)
        if name in _ON_SIZES and on_sizes and any(isinstance(each, Size) for each in operands):
            found = _ON_SIZES[name](*operands)
            if isinstance(found, Size) and equation.outvars[0].aval.dtype.kind in "iu":
                assume_room_in_32_bits(found.expression)
            return found
        return _ELEMENTWISE[name](*map(_array, operands))

    def _literal(self, value: Any) -> Any:
        array = np.asarray(value, getattr(value, "dtype", None))
        if array.ndim or array.dtype.kind in "biu":
            return lift(array) if array.ndim else array.item()
        number = float(array)
        if array.dtype == np.float64:
            self._numbers[number] = None
        decimals = (float(f"{number:.{digits}g}") for digits in range(1, 18))
        written = [*self._numbers, *decimals] if math.isfinite(number) else []
        with np.errstate(over="ignore"):
            return next((each for each in written if array.dtype.type(each) == array), number)


def _abstract(array: Symbolic, dimensions: JaxDimensions, dtype: str) -> Any:
    shape = tuple(map(dimensions.theirs, array.shape))
    struct: Any = jax.ShapeDtypeStruct
    if array.buffer.argument is None and not array.dims:
        # As a Python float has it, which takes the dtype of whatever it meets.
        return struct((), "float64", weak_type=True)
    own = array.buffer.dtype
    return struct(shape, own if array.buffer.integral else jax.numpy.dtype(dtype))


def _site_of(equation: Any) -> Site | None:
    frames = equation.source_info.traceback.frames if equation.source_info.traceback else ()
    files = {code.co_filename for code in ACTIVE.get().codes}
    return next((Site(f.file_name, f.line_num) for f in frames if f.file_name in files), None)


def _located(stopped: Untraceable, equation: Any) -> Untraceable:
    session = ACTIVE.get()
    if stopped.site is None and (site := _site_of(equation)):
        session.stopped = stopped = Untraceable(str(stopped), site, suspect=stopped.suspect)
    return stopped
