"""Subscripts: `None`, whole slices, a loop's index, and assignment under a mask."""

from typing import Any

import sympy

from bngraph.checker.axes import Dim
from bngraph.checker.tracing.array import Symbolic, lift, primitive
from bngraph.checker.tracing.memory import Index
from bngraph.checker.tracing.session import stop
from bngraph.checker.tracing.sizes import expression_of, extent


def getitem(array: Symbolic, subscript: Any) -> Symbolic:
    view = _view(array, subscript)
    return view if view.mutable else view.copied()


def setitem(array: Symbolic, subscript: Any, value: object) -> None:
    if isinstance(subscript, Symbolic) and subscript.buffer.boolean and not any(lift(value).dims):
        mask = subscript.viewed(subscript.dims + ((),) * (array.ndim - subscript.ndim))
        array.assign(primitive("where")(mask, value, array))
    else:
        _view(array, subscript).assign(value)


def _view(array: Symbolic, subscript: Any) -> Symbolic:
    items = list(subscript) if isinstance(subscript, tuple) else [subscript]
    if not any(item is Ellipsis for item in items):
        items.append(Ellipsis)
    skipped = array.ndim - sum(item is not None and item is not Ellipsis for item in items)
    remaining, key = list(array.dims), array.key
    dims: list[Dim] = []
    for item in items:
        if item is None:
            dims.append(())
        elif item is Ellipsis:
            dims, remaining = dims + remaining[:skipped], remaining[skipped:]
        else:
            fixed, rest = _select(remaining.pop(0), item)
            key |= {pair for pair in fixed if pair[0] in array.buffer.order}
            dims += [rest] if isinstance(item, slice) else []
    return type(array)(array.buffer, tuple(dims), key)


def _select(dim: Dim, item: Any) -> tuple[set[tuple[str, str]], Dim]:
    """The leading axes of `dim` that a subscript fixes, and those that it runs over."""
    if isinstance(item, slice):
        start = expression_of(0 if item.start is None else item.start)
        end = extent(dim) if item.stop is None else expression_of(item.stop)
        whole = start is not None and end is not None and item.step in (None, 1)
        length = sympy.expand(end - start) if whole else None
    else:
        start, length = expression_of(item), 1
        start = sympy.S.Zero if start == -1 and not dim else start
    if start is None or length is None:
        stop("a subscript picks elements by a mask, by a list or with a step")
    offset, fixed = sympy.expand(start), set()
    while index := _leading_index(offset, dim):
        index.loop.order, dim = dim[: len(index.loop.axes)], dim[len(index.loop.axes) :]
        offset = sympy.expand(offset - index * extent(dim))
        fixed |= index.loop.key(index.round)
    if offset != 0 or length != extent(dim):
        stop("a subscript picks only some of the elements along an axis")
    return fixed, dim


def _leading_index(offset: Any, dim: Dim) -> Index | None:
    for index in offset.atoms(Index):
        head, tail = dim[: len(index.loop.axes)], dim[len(index.loop.axes) :]
        fits = set(head) == set(index.loop.axes) and index.loop.order in (None, head)
        if fits and offset.coeff(index) == extent(tail):
            found: Index = index
            return found
    return None
