"""The strides of a symbolic array, which only code that launches kernels may ask for."""

from typing import Any

import sympy

from bngraph.frontends.axes import dims_text, flat
from bngraph.frontends.tracing.array import Symbolic, is_packed_on_card
from bngraph.frontends.tracing.session import ACTIVE, stop
from bngraph.frontends.tracing.sizes import as_number, extent


class Stride(sympy.Symbol):  # type: ignore[misc]
    pass


def axis_strides(array: Symbolic) -> dict[str, Any]:
    """Where the layout is not known, each dimension has a stride of its own."""
    own, buffer = flat(array.dims), array.buffer
    order = array.packing or ()
    if not set(own) <= set(order) and own == buffer.order and array.is_dense():
        order = own
    if set(own) <= set(order):
        return {axis: extent(order[order.index(axis) + 1 :]) for axis in own}
    return {
        axis: _unknown(f"the stride of {buffer.name} along {dims_text((dim,))}")
        * extent(dim[n + 1 :])
        for dim in array.dims
        for n, axis in enumerate(dim)
    }


def _unknown(name: str) -> Any:
    return Stride(name, integer=True, nonnegative=True)


def stride(array: Symbolic, axis: int | None = None) -> Any:
    if not ACTIVE.get().on_card:
        stop("`.stride` is not among the operations that can be traced")
    strides = axis_strides(array)
    # PyTorch promises nothing about the stride of a dimension of length 1.
    found = tuple(
        as_number(
            strides[dim[-1]]
            if dim
            else _unknown(f"the stride of {array.buffer.name} along dimension {n}")
        )
        for n, dim in enumerate(array.dims)
    )
    return found if axis is None else found[axis]


def has_dense_likeness(array: Symbolic) -> bool:
    """Whether `empty_like` gives a contiguous array, as it does for a matrix with dense rows."""
    session = ACTIVE.get()
    if is_packed_on_card(array) or not session.on_card:
        return session.on_card
    is_plain = not array.picks and flat(array.dims) == array.buffer.order
    if not (is_plain and array.ndim == 2 and array.dims[-1]):
        return False
    return bool(session.with_known_values(axis_strides(array)[array.dims[-1][-1]]) == 1)
