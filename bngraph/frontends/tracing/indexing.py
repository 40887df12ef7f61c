"""Subscripts: `None`, slices, a loop's index, boolean masks and integer labels."""

from typing import Any

import sympy

from bngraph.frontends.axes import Dim, Dims, flat
from bngraph.frontends.tracing.array import Symbolic, broadcast, lift, primitive
from bngraph.frontends.tracing.memory import LoopIndex
from bngraph.frontends.tracing.picking import Picks, is_at, pick, put
from bngraph.frontends.tracing.session import ACTIVE, stop
from bngraph.frontends.tracing.sizes import axes_spanning, expression_of, extent
from bngraph.graph.formulas import formula
from bngraph.graph.node import ZERO, Node, apply, position, size


def positions(kind: type[Symbolic], dim: Dim) -> Symbolic:
    """0, 1, 2, ... along a dimension."""
    return kind.holding(_counting(dim), (dim,), dtype="int64")


def _counting(dim: Dim) -> Node:
    node = ZERO
    for axis in dim:
        node = node * size([axis]) + position(axis)
    return node


def _counts(array: Symbolic, dim: Dim) -> bool:
    return array.buffer.integral and array.node is _counting(dim)


def getitem(array: Symbolic, subscript: Any) -> Any:
    if _is_mask(subscript):
        dims = _selected_dims(array, subscript)
        return array.holding(array.node, dims, dtype=array.buffer.dtype)
    if _has_labels(subscript):
        return _by_labels(array, subscript)[0]
    view = _view(array, subscript)
    if array.ndim == 1 and not view.dims and not array.key and _counts(array, array.dims[0]):
        return subscript if expression_of(subscript).is_nonnegative else view.copied()
    return view if view.mutable else view.copied()


def setitem(array: Symbolic, subscript: Any, value: object) -> None:
    if _has_labels(subscript):
        chosen, array, at = _by_labels(array, subscript)
        if not set(flat(chosen.dims)) <= set(flat(array.dims)):
            stop("a write by labels may reach one element several times")
        merged = put(array.node, at, chosen.assign(value).node)
    elif _is_mask(subscript):
        chosen = getitem(array, subscript).assign(value)
        merged = apply("where", subscript.node, chosen.node, array.node)
    else:
        _view(array, subscript).assign(value)
        return
    merged = apply("ne", merged, 0) if array.buffer.boolean else merged
    array.assign(array.holding(merged, array.dims, dtype=array.buffer.dtype))


def _is_mask(subscript: object) -> bool:
    return isinstance(subscript, Symbolic) and subscript.buffer.boolean


def _items(subscript: Any) -> list[Any]:
    items = list(subscript) if isinstance(subscript, tuple) else [subscript]
    return items if any(item is Ellipsis for item in items) else [*items, Ellipsis]


def _has_labels(subscript: object) -> bool:
    arrays = (item for item in _items(subscript) if hasattr(type(item), "as_array"))
    return any(not _is_mask(array) for array in arrays)


def _by_labels(
    array: Symbolic, subscript: Any
) -> tuple[Symbolic, Symbolic, list[tuple[str, Node]]]:
    """What integer arrays pick, the view that they pick from, and each axis with its index."""
    given = [e.as_array() if hasattr(type(e), "as_array") else e for e in _items(subscript)]
    view = _view(array, tuple(slice(None) if isinstance(e, Symbolic) else e for e in given))
    items = [item for item in given if expression_of(item) is None]
    at = [i for i, item in enumerate(items) if isinstance(item, Symbolic)]
    labels = [items[i] for i in at]
    if at[-1] - at[0] >= len(at) or (len(items) < len(given) and broadcast(labels)):
        stop("labels in a subscript are mixed with numbers, or are not side by side")
    dots = next(i for i, item in enumerate(items) if item is Ellipsis)
    first = at[0] if at[0] < dots else view.ndim - len(items) + at[0]
    node, indices = view.node, []
    for dim, label in zip(view.dims[first:], labels, strict=False):
        if not _counts(label, dim):
            assume_not_negative(label)
            axis = _picked_axis(dim, label, labels)
            node = pick(node, axis, label.node)
            indices.append((axis, label.node))
    dims = (*view.dims[:first], *broadcast(labels), *view.dims[first + len(at) :])
    return array.holding(node, dims, dtype=array.buffer.dtype), view, indices


def assume_not_negative(labels: Symbolic) -> None:
    """A negative subscript would count from the end."""
    ACTIVE.get().assume(f"{formula(labels.node, {})} >= 0")


def _picked_axis(dim: Dim, label: Symbolic, labels: list[Symbolic]) -> str:
    clashes = any(set(dim) & set(flat(each.dims)) for each in labels)
    if len(dim) != 1 or clashes or not label.buffer.integral or label.buffer.boolean:
        stop("a subscript is neither a mask nor labels for another axis")
    return dim[0]


def take_along(array: Symbolic, labels: Symbolic, axis: int) -> Symbolic:
    """For a label that is negative, PyTorch raises, and NumPy's caller states a condition."""
    dims = list(array.dims)
    along, dims[axis] = _picked_axis(array.dims[axis], labels, [labels]), ()
    if labels.dims != tuple(dims):
        stop("labels must have each other axis of their array, and length 1 along their own")
    return array.holding(
        pick(array.node, along, labels.node), labels.dims, dtype=array.buffer.dtype
    )


def put_along(array: Symbolic, labels: Symbolic, value: Any, axis: int) -> Symbolic:
    """A copy, with `value` where `take_along` would read."""
    chosen = take_along(array, labels, axis).assign(value)
    merged = put(array.node, [(array.dims[axis][0], labels.node)], chosen.node)
    return array.holding(merged, array.dims)


def one_hot(labels: Any, num_classes: Any) -> Symbolic:
    array, dim = lift(labels), axes_spanning(num_classes)
    test = is_at(_picked_axis(dim, array, [array]), array.node)
    return array.holding(test, (*array.dims, dim), dtype="int64")


class Identity:
    """What `eye` gives. Its rows can be picked, as in `np.eye(C)[labels]`."""

    def __init__(self, length: Any, **_: Any) -> None:
        self._length = length

    def __getitem__(self, labels: Any) -> Symbolic:
        assume_not_negative(lift(labels))
        return primitive("mul")(one_hot(labels, self._length), 1.0)


def _selected_dims(array: Symbolic, mask: Symbolic) -> Dims:
    if mask.dims != array.dims[: mask.ndim]:
        stop("wrong axes: a mask does not have the leading axes of its array", suspect=True)
    selections, selection = ACTIVE.get().selections, (mask.node, flat(mask.dims))
    name = next((n for n in selections if selections[n] == selection), f"?{len(selections)}")
    selections[name] = selection
    return ((*flat(mask.dims), name), *array.dims[mask.ndim :])


def _view(array: Symbolic, subscript: Any) -> Symbolic:
    items = _items(subscript)
    skipped = array.ndim - sum(item is not None and item is not Ellipsis for item in items)
    remaining, key, picks = list(array.dims), array.key, array.picks
    dims: list[Dim] = []
    for item in items:
        if item is None:
            dims.append(())
        elif item is Ellipsis:
            dims, remaining = dims + remaining[:skipped], remaining[skipped:]
        else:
            fixed, chosen, rest = _select(remaining.pop(0), item)
            key |= {pair for pair in fixed if pair[0] in array.buffer.order}
            picks += chosen
            dims += [rest] if isinstance(item, slice) else []
    view = array.viewed(tuple(dims))
    view.key, view.picks = key, picks
    return view


def _select(dim: Dim, item: Any) -> tuple[set[tuple[str, str]], Picks, Dim]:
    """The axes of `dim` that a loop's index fixes, those that a number does, and the others."""
    short, picks = ACTIVE.get().short_axes, ()
    if isinstance(item, slice):
        ACTIVE.get().account_for_operation()
        interleaves = dim and item.step and item.step == short.get(dim[-1]) and item.stop is None
        if interleaves and (item.start or 0) in range(item.step):
            return set(), ((dim[-1], item.start or 0),), dim[:-1]
        start = _from_start(0 if item.start is None else item.start, dim)
        end = extent(dim) if item.stop is None else _from_start(item.stop, dim)
        whole = start is not None and end is not None and item.step in (None, 1)
        length = sympy.expand(end - start) if whole else None
    else:
        start, length = _from_start(item, dim), 1
    if start is None or length is None:
        stop(
            "a subscript picks elements by a list, by a mask among other subscripts, or with a step"
        )
    offset, fixed = sympy.expand(start), set[tuple[str, str]]()
    if isinstance(offset, LoopIndex) and (loop := offset.loop).block:
        fits = set(dim) == set(loop.axes) and loop.order in (None, dim)
        if not fits or length not in (loop.block, loop.length):
            stop("a subscript is not the block of its loop")
        loop.order = dim
        return set(loop.key(offset.round)), picks, loop.block_dim(offset.round)
    while index := _leading_index(offset, dim):
        index.loop.order, dim = dim[: len(index.loop.axes)], dim[len(index.loop.axes) :]
        offset = sympy.expand(offset - index * extent(dim))
        fixed |= index.loop.key(index.round)
    if dim and dim[0] in short and length == extent(dim[1:]):
        number = sympy.cancel(offset / length)
        if number.is_Integer and 0 <= number < short[dim[0]]:
            return fixed, ((dim[0], int(number)),), dim[1:]
    if offset != 0 or length != extent(dim):
        stop("a subscript picks only some of the elements along an axis")
    return fixed, picks, dim


def _from_start(bound: Any, dim: Dim) -> Any:
    expression = None if isinstance(bound, bool) else expression_of(bound)
    is_negative = expression is not None and expression.is_negative
    return expression + extent(dim) if is_negative else expression


def _leading_index(offset: Any, dim: Dim) -> LoopIndex | None:
    for index in offset.atoms(LoopIndex):
        head, tail = dim[: len(index.loop.axes)], dim[len(index.loop.axes) :]
        fits = set(head) == set(index.loop.axes) and index.loop.order in (None, head)
        if fits and not index.loop.block and offset.coeff(index) == extent(tail):
            found: LoopIndex = index
            return found
    return None
