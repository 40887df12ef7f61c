"""NumPy's functions and methods, on symbolic arrays."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from bngraph.frontends.axes import flat
from bngraph.frontends.tracing import indexing, reductions, shapes
from bngraph.frontends.tracing.array import Creation, Symbolic, lift, primitive
from bngraph.frontends.tracing.common_functions import COMMON, Table
from bngraph.frontends.tracing.observables import observed_dtype
from bngraph.frontends.tracing.reductions import max_over, mean_over, sum_over
from bngraph.frontends.tracing.session import stop
from bngraph.frontends.tracing.sizes import Size


def _summing(reducer: reductions.Reducer) -> Callable[..., Symbolic]:
    def function(
        a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, where: Any = True
    ) -> Symbolic:
        if where is True:
            return shapes.cast(reductions.reduced(reducer, a, axis, keepdims), dtype)
        total = reductions.reduced(sum_over, primitive("where")(where, a, 0), axis, keepdims)
        count = reductions.reduced(sum_over, shapes.broadcast_together(where, a)[0], axis, keepdims)
        return shapes.cast(total if reducer is sum_over else total / count, dtype)

    return function


def _extreme(reducer: reductions.Reducer) -> Callable[..., Symbolic]:
    return lambda a, axis=None, *, keepdims=False: reductions.reduced(reducer, a, axis, keepdims)


def _spread(reducer: Callable[[Any], reductions.Reducer]) -> Callable[..., Symbolic]:
    def function(
        a: Any, axis: Any = None, dtype: Any = None, *, ddof: Any = 0, keepdims: bool = False,
        correction: Any = None,
    ) -> Symbolic:  # fmt: skip
        chosen = reducer(ddof if correction is None else correction)
        return shapes.cast(reductions.reduced(chosen, a, axis, keepdims), dtype)

    return function


def _norm(x: Symbolic, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Symbolic:
    if ord == 2 and len(shapes.listed([axis]) if axis is not None else x.dims) > 1:
        stop("it takes the spectral norm of a matrix")
    return reductions.reduced(reductions.norm(ord), x, axis, keepdims)


def as_array(kind: type[Symbolic], value: Any, dtype: Any = None, order: Any = None) -> Any:
    """Shares memory with `value` where it can. Sizes become an array of objects."""
    if isinstance(value, list | tuple):
        if all(isinstance(item, Size | int) for item in value):
            sizes = [n.astype(dtype or "int64") if isinstance(n, Size) else n for n in value]
            return np.array([*sizes, None], object)[:-1]
        value = shapes.gather(value)
    array = lift(value)
    if type(array) is not kind:
        array = kind(array.buffer, array.dims, array.key, array.picks)
    if order not in (None, "C", "K"):
        stop(f"an array has the order {order!r}")
    return shapes.contiguous(array, dtype) if order == "C" else shapes.cast(array, dtype)


def new_array(
    kind: type[Symbolic], value: Any, dtype: Any = None, *, copy: Any = True, order: Any = None
) -> Any:
    array = as_array(kind, value, dtype, order)
    if copy and isinstance(array, Symbolic):
        return _copy_as(array, dtype, None if order == "C" else array.order)
    return array


def _copy_as(array: Symbolic, dtype: Any, order: Any) -> Symbolic:
    copy = array.copied(order)
    copy.buffer.dtype = shapes.read_dtype(dtype) or copy.buffer.dtype
    return copy


def astype(array: Symbolic, dtype: Any, *, copy: bool = True) -> Symbolic:
    # What is cast after a copy shares nothing with `array`, in any dtype.
    converted = shapes.cast(array.copied(array.order) if copy else array, dtype)
    return _copy_as(converted, dtype, converted.order) if copy else converted


def _dtype(array: Any) -> Any:
    if isinstance(array, Symbolic):
        return observed_dtype(array.float_dtype, np.dtype)
    return int if isinstance(array, Size) else array


def _take_along(arr: Symbolic, indices: Symbolic, axis: int) -> Symbolic:
    indexing.assume_not_negative(indices)
    return indexing.take_along(arr, indices, axis)


def _put_along(arr: Symbolic, indices: Symbolic, values: Any, axis: int) -> None:
    _take_along(arr, indices, axis)
    arr.assign(indexing.put_along(arr, indices, values, axis))


def _copy(array: Symbolic, order: str = "C") -> Symbolic:
    return array.copied({"C": None, "F": flat(array.dims[::-1])}.get(order, array.order))


def _take(a: Any, indices: Any, axis: int | None = None) -> Any:
    if not isinstance(a, Symbolic):
        return np.take(as_array(NumpyArray, a), indices)
    return (shapes.flatten(a) if axis is None else shapes.moveaxis(a, axis, 0))[indices].copied()


def _over_axes(function: Callable[..., Symbolic], a: Symbolic, axes: Any) -> Symbolic:
    for axis in shapes.listed([axes]):
        reduced = function(a, axis)
        a = reduced if reduced.ndim == a.ndim else shapes.expand_dims(reduced, axis)
    return a


def _at_least(rank: int) -> Callable[..., Symbolic]:
    return lambda array: lift(array).viewed(((),) * (rank - lift(array).ndim) + lift(array).dims)


_FUNCTIONS: Table = {
    **COMMON,
    "power": COMMON["pow"],
    "fabs": COMMON["abs"],
    "equal": COMMON["equal_elements"],
    "invert": COMMON["bitwise_not"],
    "sum": _summing(sum_over),
    "mean": _summing(mean_over),
    "average": lambda a, axis=None, *, keepdims=False: _summing(mean_over)(
        a, axis, keepdims=keepdims
    ),
    "count_nonzero": lambda a, axis=None, *, keepdims=False: _summing(sum_over)(
        shapes.cast(a, bool), axis, keepdims=keepdims
    ),
    **dict.fromkeys(("max", "amax"), _extreme(max_over)),
    **dict.fromkeys(("min", "amin"), _extreme(reductions.min_over)),
    "var": _spread(reductions.variance),
    "std": _spread(reductions.deviation),
    "norm": _norm,
    "softmax": lambda x, axis: reductions.softmax(x, axis),
    **dict.fromkeys(("transpose", "permute_dims"), shapes.permute),
    "rollaxis": lambda a, axis, start=0: shapes.permute(
        a, np.rollaxis(np.empty(range(a.ndim)), axis, start).shape
    ),
    "split": shapes.split,
    "take": _take,
    "take_along_axis": _take_along,
    "put_along_axis": _put_along,
    "apply_over_axes": _over_axes,
    "expand_dims": shapes.expand_dims,
    "repeat": shapes.repeat,
    "broadcast_arrays": shapes.broadcast_together,
    "vstack": lambda rows: shapes.gather([_at_least(2)(row) for row in rows], stacked=False),
    "column_stack": lambda columns: shapes.gather(columns, 1, stacked=columns[0].ndim == 1),
    "atleast_1d": _at_least(1),
    "atleast_2d": _at_least(2),
    **dict.fromkeys(("asarray", "asanyarray"), Creation(as_array)),
    "array": Creation(new_array),
    "ascontiguousarray": shapes.contiguous,
    "astype": astype,
    "copy": lambda a, order="K": _copy(a, order),
    "copyto": lambda target, source, where=True: target.assign(
        primitive("where")(where, source, target)
    ),
    "shape": lambda a: lift(a).shape,
    "ndim": lambda a: lift(a).ndim,
    "size": lambda a, axis=None: math.prod(a.shape) if axis is None else a.shape[axis],
    "isscalar": lambda a: not lift(a).dims,
    "result_type": lambda *items: np.result_type(*map(_dtype, items)),
}
_SHARED_METHODS = (
    "any all take sum prod mean max min var std reshape ravel transpose swapaxes squeeze repeat "
    "clip dot astype"
)


def ufunc_method(name: str, method: str) -> Callable[..., Any] | None:
    """`np.add.reduce` and `np.maximum.reduce`, whose default axis is the first."""
    reduction = {"add": "sum", "maximum": "max", "minimum": "min"}.get(name)
    if method != "reduce" or reduction is None:
        return None
    return lambda array, axis=0, **options: _FUNCTIONS[reduction](array, axis, **options)


class NumpyArray(Symbolic):
    rank = 1
    functions = _FUNCTIONS
    methods: ClassVar[Table] = {
        **{name: _FUNCTIONS[name] for name in _SHARED_METHODS.split()},
        "copy": _copy,
        "flatten": lambda array: shapes.flatten(array).copied(),
        "fill": lambda array, value: array.assign(value),
        "item": lambda array: array.viewed(()).copied(),
        "view": lambda array: array.viewed(array.dims),
    }
    properties: ClassVar[Table] = {
        "T": shapes.permute,
        "mT": lambda array: shapes.swapaxes(array, -1, -2),
        "size": _FUNCTIONS["size"],
        "dtype": _dtype,
    }

    def __array_function__(self, function: Any, _: Any, args: Any, kwargs: Any) -> Any:
        return self.call(function.__name__, args, kwargs)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        if method == "__call__":
            return NumpyArray.call(ufunc.__name__, args, kwargs)
        function = ufunc_method(ufunc.__name__, method)
        if function is None:
            stop(f"`{ufunc.__name__}.{method}` is not among the operations that can be traced")
        return function(*args, **kwargs)
