"""PyTorch's functions and methods, on symbolic arrays. Nothing here imports PyTorch."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

from bngraph.frontends.tracing import indexing, iteration, reductions, shapes
from bngraph.frontends.tracing.array import Creation, Symbolic, is_packed_on_card, lift, primitive
from bngraph.frontends.tracing.common_functions import COMMON, CONSTANTS, Table, clip
from bngraph.frontends.tracing.layout import stride
from bngraph.frontends.tracing.numpy_functions import NumpyArray, as_array, astype, new_array
from bngraph.frontends.tracing.observables import (
    DEVICE,
    is_undecided,
    observed_device,
    observed_dtype,
    observed_flag,
)
from bngraph.frontends.tracing.reductions import max_over, mean_over, sum_over
from bngraph.frontends.tracing.session import ACTIVE, stop
from bngraph.frontends.tracing.torch_layers import LAYERS


def _reduce(
    reducer: reductions.Reducer, array: Any, axis: Any = None, keepdims: bool = False, *,
    dtype: Any = None,
) -> Symbolic:  # fmt: skip
    # An empty list of dimensions means all of them.
    chosen = None if isinstance(axis, list | tuple) and not axis else axis
    return shapes.cast(reductions.reduced(reducer, array, chosen, keepdims), dtype)


def _spread(
    reducer: Callable[[Any], reductions.Reducer], array: Symbolic, axis: Any = None,
    unbiased: bool = True, keepdims: bool = False, *, correction: Any = None,
) -> Symbolic:  # fmt: skip
    if isinstance(axis, bool):
        axis, unbiased = None, axis
    chosen = reducer(int(unbiased) if correction is None else correction)
    return _reduce(chosen, array, axis, keepdims)


def _with_mean(spread: Callable[[Any], reductions.Reducer]) -> Callable[..., Any]:
    return lambda *args, **options: (
        _spread(spread, *args, **options),
        _spread(lambda _: mean_over, *args, **options),
    )


class _Extremes(tuple[Any, None]):
    """What `max` gives along a dimension, without the indices."""

    @property
    def values(self) -> Any:
        return self[0]


def _extreme(
    op: str, reducer: reductions.Reducer, array: Symbolic, axis: Any = None, keepdims: bool = False
) -> Any:
    if axis is None:
        return _reduce(reducer, array)
    if isinstance(axis, int):
        return _Extremes((_reduce(reducer, array, axis, keepdims), None))
    return primitive(op)(array, axis)


def _norm(
    array: Symbolic, p: Any = 2, axis: Any = None, keepdims: bool = False, *, ord: Any = None
) -> Symbolic:
    return _reduce(reductions.norm(p if ord is None else ord), array, axis, keepdims)


def _to(array: Symbolic, *targets: Any, dtype: Any = None, copy: bool = False, **_: Any) -> Any:
    torch = sys.modules["torch"]
    for target in targets:
        if isinstance(target, Symbolic):
            own = target.float_dtype
            dtype = f"torch.{own}" if isinstance(own, str) else own
        elif isinstance(target, torch.Tensor | torch.dtype):
            dtype = target if isinstance(target, torch.dtype) else target.dtype
        elif not is_undecided(target):
            array = _on_cpu(array) if str(target) == "cpu" else stop(f"it moves to {target}")
    return astype(array, dtype, copy=copy)


def _on_cpu(array: Symbolic) -> Symbolic:
    return array.shared_or_copied(partial(DEVICE.is_named, "cpu"), lambda: _clone(array))


def _clone(array: Symbolic, *, memory_format: Any = None) -> Symbolic:
    return array.copied(
        None if "contiguous" in str(memory_format) or is_packed_on_card(array) else array.order
    )


def _is_contiguous(array: Symbolic, memory_format: Any = None) -> bool:
    if "channels_last" not in str(memory_format):
        return array.is_dense()
    return shapes.moveaxis(array, 1, -1).is_dense()


def _contiguous(array: Symbolic, memory_format: Any = None) -> Symbolic:
    if "channels_last" not in str(memory_format):
        return shapes.contiguous(array)
    return shapes.moveaxis(shapes.contiguous(shapes.moveaxis(array, 1, -1)), -1, 1)


def _requires_grad(array: Symbolic) -> bool:
    session, name = ACTIVE.get(), array.buffer.name
    if array.buffer.integral:
        return False
    if name in session.freezing:
        return not session.ask(session.freezing[name])
    return observed_flag(f"{name}.requires_grad", False)


def _scatter(
    array: Symbolic, axis: int, index: Symbolic, src: Any = None, *, value: Any = None
) -> Symbolic:
    return indexing.put_along(array, index, value if src is None else src, axis)


def _scatter_add(array: Symbolic, axis: int, index: Symbolic, src: Symbolic) -> Symbolic:
    return _scatter(array, axis, index, indexing.take_along(array, index, axis) + src)


def _sum_to_size(array: Symbolic, *lengths: Any) -> Symbolic:
    wanted = shapes.listed(lengths)
    padded = [1] * (array.ndim - len(wanted)) + wanted
    summed = [i for i, length in enumerate(padded) if isinstance(length, int) and length == 1]
    if not any(array.dims[position] for position in summed):
        return shapes.reshape(array, wanted)
    return shapes.reshape(reductions.reduced(sum_over, array, summed, True), wanted)


def _alias(array: Symbolic, *_: Any) -> Symbolic:
    return array.viewed(array.dims)


def _in_place(function: Callable[..., Any]) -> Callable[..., Symbolic]:
    return lambda array, *args, **options: array.assign(function(array, *args, **options))


def _reshaping_in_place(function: Callable[..., Symbolic]) -> Callable[..., Symbolic]:
    def method(array: Symbolic, *args: Any, **options: Any) -> Symbolic:
        array.dims = function(array, *args, **options).dims
        return array

    return method


def _relu(array: Symbolic, inplace: bool = False) -> Symbolic:
    result = primitive("relu")(array)
    return array.assign(result) if inplace else result


_SYNONYMS = {
    "sub": "subtract", "mul": "multiply", "div": "divide", "neg": "negative", "sigmoid": "expit",
    "gt": "greater", "ge": "greater_equal", "lt": "less", "le": "less_equal", "sgn": "sign",
    "eq": "equal_elements", "ne": "not_equal", "clamp": "clip", "movedim": "moveaxis",
    "transpose": "swapaxes", "cat": "concatenate", "mm": "matmul", "bmm": "matmul", "mv": "matmul",
    "expand": "broadcast_to", "repeat": "tile",
}  # fmt: skip
_FUNCTIONS: Table = {
    **COMMON,
    **{name: COMMON[meaning] for name, meaning in _SYNONYMS.items()},
    "relu": _relu,
    **LAYERS,
    "view": partial(shapes.reshape, may_copy=False),
    "prod": lambda array, axis=None, keepdims=False: COMMON["prod"](array, axis, keepdims=keepdims),
    "gather": lambda array, axis, index: indexing.take_along(array, index, axis),
    "scatter": _scatter,
    "scatter_add": _scatter_add,
    "one_hot": indexing.one_hot,
    "chunk": shapes.split,
    "split": iteration.blocks,
    "unbind": lambda array, axis=0: shapes.moveaxis(array, axis, 0),
    "clamp_min": clip,
    "clamp_max": lambda array, max: clip(array, None, max),
    "rsub": lambda array, other: other - array,
    "addcmul": lambda array, first, second, *, value=1: array + value * first * second,
    "addcdiv": lambda array, first, second, *, value=1: array + value * first / second,
    "lerp": lambda start, end, weight: start + weight * (end - start),
    "masked_fill": lambda array, mask, value: primitive("where")(mask, value, array),
    "threshold_backward": lambda grad, array, threshold: primitive("where")(
        array > threshold, grad, 0
    ),
    "sum": partial(_reduce, sum_over),
    "mean": partial(_reduce, mean_over),
    "amax": partial(_reduce, max_over),
    "amin": partial(_reduce, reductions.min_over),
    "max": partial(_extreme, "maximum", max_over),
    "min": partial(_extreme, "minimum", reductions.min_over),
    "var": partial(_spread, reductions.variance),
    "std": partial(_spread, reductions.deviation),
    "var_mean": _with_mean(reductions.variance),
    "std_mean": _with_mean(reductions.deviation),
    **dict.fromkeys(("norm", "vector_norm"), _norm),
    "softmax": lambda array, axis, dtype=None: shapes.cast(reductions.softmax(array, axis), dtype),
    "log_softmax": lambda array, axis: array - reductions.logsumexp(array, axis, True),
    "permute": shapes.permute,
    "t": shapes.permute,
    "flatten": shapes.flatten,
    "unflatten": shapes.unflatten,
    "unsqueeze": shapes.expand_dims,
    "repeat_interleave": shapes.repeat,
    "broadcast_tensors": shapes.broadcast_together,
    "select": lambda array, axis, index: shapes.moveaxis(array, axis, 0)[index],
    "clone": _clone,
    **dict.fromkeys(("conj", "conj_physical"), _alias),
    "detach": Symbolic.detached,
    **dict.fromkeys(("as_tensor", "from_numpy", "scalar_tensor"), Creation(as_array)),
    "tensor": Creation(new_array),
    "numel": lambda array: array.shape.numel(),
    "is_tensor": lambda value: isinstance(value, TorchArray),
    "is_floating_point": lambda array: not array.buffer.integral,
}
_CASTS = {
    "float": "float32", "double": "float64", "half": "float16", "bfloat16": "bfloat16",
    "bool": "bool", "int": "int32", "long": "int64",
}  # fmt: skip


def _cast_method(name: str) -> Callable[..., Symbolic]:
    return lambda array: shapes.cast(array, f"torch.{name}")


def _new_method(name: str) -> Callable[..., Any]:
    def method(array: Symbolic, *args: Any, dtype: Any = None, **options: Any) -> Any:
        own = array.buffer.dtype
        own = f"torch.{own}" if isinstance(own, str) else own or array.float_dtype
        return array.call(name, args, options | {"dtype": own if dtype is None else dtype})

    return method


_METHODS: Table = {
    **_FUNCTIONS,
    **{f"{name}_": _in_place(function) for name, function in _FUNCTIONS.items()},
    **{
        f"{name}_": _reshaping_in_place(_FUNCTIONS[name])
        for name in ("squeeze", "unsqueeze", "transpose", "t", "detach")
    },
    **{method: _cast_method(name) for method, name in _CASTS.items()},
    **{f"new_{name}": _new_method(name) for name in (*CONSTANTS, "full", "tensor")},
    **dict.fromkeys(("to", "type", "type_as"), _to),
    "stride": stride,
    "element_size": lambda array: observed_dtype(array.float_dtype, _real_dtype).itemsize,
    "cpu": _on_cpu,
    "requires_grad_": _alias,
    "view_as": lambda array, other: shapes.reshape(array, other.shape, may_copy=False),
    "reshape_as": lambda array, other: shapes.reshape(array, other.shape),
    **dict.fromkeys(("copy_", "fill_"), Symbolic.assign),
    **dict.fromkeys(("dim", "ndimension"), lambda array: array.ndim),
    "zero_": lambda array: array.assign(0),
    "where": lambda array, condition, other: primitive("where")(condition, array, other),
    "expand_as": lambda array, other: shapes.broadcast_together(array, other)[0],
    "sum_to_size": _sum_to_size,
    "contiguous": _contiguous,
    "is_contiguous": _is_contiguous,
    "size": lambda array, axis=None: array.shape if axis is None else array.shape[axis],
    "nelement": _FUNCTIONS["numel"],
    "item": lambda array: as_array(NumpyArray, array.viewed(()).copied()),
    "numpy": lambda array: as_array(NumpyArray, array),
}


def _real_dtype(name: str) -> Any:
    return getattr(sys.modules["torch"], "int64" if name == "int" else name)


class TorchArray(Symbolic):
    rank = 2
    functions = _FUNCTIONS
    methods = _METHODS
    properties: ClassVar[Table] = {
        "T": shapes.permute,
        "mT": NumpyArray.properties["mT"],
        "data": Symbolic.detached,
        "dtype": lambda array: observed_dtype(array.float_dtype, _real_dtype),
        "device": lambda _: observed_device(),
        "requires_grad": _requires_grad,
        "is_cuda": lambda _: ACTIVE.get().on_card or DEVICE.is_named("cuda"),
        "is_cpu": lambda _: not ACTIVE.get().on_card and DEVICE.is_named("cpu"),
    }
    __array_ufunc__ = NumpyArray.__array_ufunc__

    @property
    def mutable(self) -> bool:
        return True

    def really_has(self, name: str) -> bool:
        return hasattr(sys.modules["torch"].Tensor, name)

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Reached from code whose globals were left alone, and from operators of real tensors."""
        name = function.__name__.partition(".")[0]
        if name.startswith("__") and hasattr(Symbolic, name):
            return getattr(as_array(cls, lift(args[0])), name)(*args[1:])
        if name.endswith("_") and not isinstance(args[0], Symbolic):
            stop("a result is written to an array whose size is fixed")
        return cls.call(name.removeprefix("linalg_").removeprefix("special_"), args, kwargs or {})
