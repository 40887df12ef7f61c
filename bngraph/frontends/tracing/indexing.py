"""Subscripts: `None`, whole slices, a loop's index, and boolean masks."""

from typing import Any

import sympy

from bngraph.frontends.axes import Dim, Dims, flat
from bngraph.frontends.tracing.array import Symbolic
from bngraph.frontends.tracing.memory import Index
from bngraph.frontends.tracing.session import ACTIVE, stop
from bngraph.frontends.tracing.sizes import expression_of, extent
from bngraph.graph.node import apply


def getitem(array: Symbolic, subscript: Any) -> Symbolic:
    if _is_mask(subscript):
        return array.holding(array.node, _selected_dims(array, subscript))
    view = _view(array, subscript)
    return view if view.mutable else view.copied()


def setitem(array: Symbolic, subscript: Any, value: object) -> None:
    if not _is_mask(subscript):
        _view(array, subscript).assign(value)
        return
    chosen = getitem(array, subscript).assign(value).node
    merged = apply("where", subscript.node, chosen, array.node)
    array.assign(array.holding(merged, array.dims))


def _is_mask(subscript: object) -> bool:
    return isinstance(subscript, Symbolic) and subscript.buffer.boolean


def _selected_dims(array: Symbolic, mask: Symbolic) -> Dims:
    if mask.dims != array.dims[: mask.ndim]:
        stop("wrong axes: a mask does not have the leading axes of its array", suspect=True)
    selections, selection = ACTIVE.get().selections, (mask.node, flat(mask.dims))
    name = next((n for n in selections if selections[n] == selection), f"?{len(selections)}")
    selections[name] = selection
    return ((*flat(mask.dims), name), *array.dims[mask.ndim :])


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
        stop(
            "a subscript picks elements by a list, by a mask among other subscripts, or with a step"
        )
    offset, fixed = sympy.expand(start), set[tuple[str, str]]()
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
