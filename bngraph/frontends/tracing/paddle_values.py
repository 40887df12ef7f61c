"""What Paddle code handles besides tensors: shapes, counts, dtypes and places."""

import math
import sys
from collections.abc import Iterable
from typing import Any, NoReturn, SupportsIndex

import numpy as np

from bngraph.frontends.tracing.array import Symbolic
from bngraph.frontends.tracing.observables import DEVICE, OpenChoice, is_undecided
from bngraph.frontends.tracing.session import ACTIVE, stop
from bngraph.frontends.tracing.shapes import listed, read_dtype
from bngraph.frontends.tracing.sizes import Size, as_number, expression_of, extent
from bngraph.graph.node import Node

_DTYPES = ("float16", "bfloat16", "float32", "float64", "bool", "int32", "int64")


class ListShape(list[Any]):
    """A `paddle.Size`: a list, which also equals a tuple and can be joined to one."""

    def __getitem__(self, index: SupportsIndex | slice) -> Any:
        if not isinstance(index, slice):
            return super().__getitem__(index)
        ACTIVE.get().account_for_operation()
        return ListShape(super().__getitem__(index))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | tuple) and list(self) == list(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __add__(self, other: Iterable[Any]) -> "ListShape":
        return ListShape([*self, *other])

    def __radd__(self, other: Iterable[Any]) -> "ListShape":
        return ListShape([*other, *self])

    def __mul__(self, times: SupportsIndex) -> "ListShape":
        return ListShape(list(self) * times)

    # Neither changes the shape in place, as it would a list.
    __iadd__, __imul__, __rmul__ = __add__, __mul__, __mul__

    def numel(self) -> Any:
        return math.prod(self)


class ElementCount(Size):
    """`x.size` is the number of elements, and `x.size(0)` a length."""

    def __init__(self, shape: ListShape) -> None:
        super().__init__(expression_of(shape.numel()))
        self._shape = shape

    def __call__(self, dim: int | None = None) -> Any:
        return self._shape if dim is None else self._shape[dim]


class ShapeOperand:
    """What `paddle.shape` gives. It can be indexed, unpacked or passed on as a shape."""

    def __init__(self, lengths: list[Symbolic]) -> None:
        self._lengths = lengths

    def __getitem__(self, index: int | slice) -> Any:
        chosen = self._lengths[index]
        return ShapeOperand(chosen) if isinstance(chosen, list) else chosen.copied()

    def _refuse(self, *_: object) -> NoReturn:
        stop("it computes with the whole of `paddle.shape`")

    __eq__ = __ne__ = __bool__ = __hash__ = _refuse


class OpenPlace:
    """A tensor's `place`, which is decided only when the code asks what it is."""

    def is_cpu_place(self) -> bool:
        return DEVICE.is_named("cpu")

    def is_gpu_place(self) -> bool:
        return DEVICE.is_named("cuda")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, OpenPlace) or self._refuse()

    def _refuse(self, *_: object) -> NoReturn:
        stop("it reads a place otherwise than by `is_cpu_place` or `is_gpu_place`")

    __repr__ = __hash__ = _refuse


def real_dtype(name: str) -> Any:
    return getattr(sys.modules["paddle"], name)


def paddle_dtype(dtype: Any) -> Any:
    """As `read_dtype` takes it. Other names are left out: `uint16`, for one, can mean bfloat16."""
    if dtype is None or is_undecided(dtype) or isinstance(dtype, OpenChoice):
        return read_dtype(dtype)
    is_numpys = isinstance(dtype, np.dtype) or np.generic in getattr(dtype, "__mro__", ())
    name = np.dtype(dtype).name if is_numpys else str(dtype).removeprefix("paddle.")
    if name not in _DTYPES:
        stop(f"it uses the dtype {name}")
    return f"paddle.{name}"


def length_of(value: Any) -> Any:
    """A length may be given as a tensor, as `paddle.shape(x)[0]` is."""
    if not isinstance(value, Symbolic):
        return value
    if value.dims or not value.buffer.integral:
        stop("a length is read from a tensor's values")
    return as_number(_counted(value.node))


def _counted(node: Node) -> Any:
    if node.op == "mul":
        return math.prod(map(_counted, node.args))
    if node.op not in ("size", "const"):
        stop("a length is read from a tensor's values")
    return extent(node.attr) if node.op == "size" else expression_of(int(node.attr))


def lengths_of(given: Iterable[Any], shape: Any = None) -> list[Any]:
    """From `f(2, 3)`, `f([2, 3])` or `f(shape=[2, 3])`."""
    items = [*given, *([] if shape is None else [shape])]
    unpacked = [list(each) if isinstance(each, ShapeOperand) else each for each in items]  # type: ignore[call-overload]
    return list(map(length_of, listed(unpacked)))
