"""Operations that make arrays or rearrange them, and compute nothing."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import sympy
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from bngraph.frontends.axes import Dim, Dims, dims_text, flat, rename_axes
from bngraph.frontends.traces import Circumstance
from bngraph.frontends.tracing.array import (
    Symbolic,
    broadcast,
    cast_integers,
    is_packed_on_card,
    lift,
    primitive,
)
from bngraph.frontends.tracing.observables import OpenChoice, is_undecided
from bngraph.frontends.tracing.picking import along_short_axis
from bngraph.frontends.tracing.session import ACTIVE, stop
from bngraph.frontends.tracing.sizes import Size, axes_spanning, expression_of, extent
from bngraph.graph.node import Node

_DEPENDENT = "a list's items depend on each other"
_FLOATS = ("float16", "bfloat16", "float32", "float64", "float128")


def listed(items: Sequence[Any]) -> list[Any]:
    """`f(2, 3)` and `f((2, 3))` mean the same."""
    packed = len(items) == 1 and isinstance(items[0], tuple | list | range | np.ndarray)
    return list(items[0] if packed else items)


def reshape(
    array: Symbolic, *lengths: Any, shape: Any = None, order: str = "C", may_copy: bool = True
) -> Symbolic:
    if order != "C":
        stop(f"a reshape has the order {order!r}")
    wanted = [expression_of(length) for length in listed(lengths if shape is None else [shape])]
    axes = flat(array.dims)
    if -1 in wanted:
        wanted[wanted.index(-1)] = -extent(axes) / sympy.Mul(*wanted)
    dims, position = [], 0
    for length in wanted:
        ends = [
            end for end in range(position, len(axes) + 1) if extent(axes[position:end]) == length
        ]
        if not ends:
            return _scrambled(array, wanted)
        dims.append(axes[position : ends[-1]])
        position = ends[-1]
    merged = {axis for dim in dims if len(dim) > 1 for axis in dim}
    stored = array.buffer.order
    adjacent = merged <= set(stored) and all(
        stored[(first := stored.index(dim[0])) : first + len(dim)] == dim
        for dim in dims
        if len(dim) > 1
    )
    new = {dim for dim in dims if len(dim) > 1} - set(array.dims)
    if (
        not may_copy
        or not new
        or (adjacent and (array.buffer.is_order_certain or is_packed_on_card(array)))
    ):
        return array.viewed(tuple(dims))

    def is_view() -> bool:
        words = ACTIVE.get().describe("reshape")
        view, copy = f"{words} gives a view", f"{words} gives a copy"
        other = Circumstance(*((copy, view) if adjacent else (view, copy)), strides=True)
        return array.is_dense() or adjacent != ACTIVE.get().ask(other)

    return array.shared_or_copied(is_view, array.copied).viewed(tuple(dims))


def contiguous(array: Symbolic, dtype: Any = None) -> Symbolic:
    return cast(array.shared_or_copied(array.is_dense, array.copied).packed(), dtype)


def _scrambled(array: Symbolic, wanted: list[Any]) -> Symbolic:
    names = [{symbol.name for symbol in length.free_symbols} for length in wanted]
    if any(extent(own) != length for own, length in zip(names, wanted, strict=True)):
        stop(
            f"a reshape of {dims_text(array.dims)} to {tuple(wanted)} splits an axis; if that is "
            "meant, declare its parts, as in '(groups k)'"
        )
    dims = tuple(map(axes_spanning, map(Size, wanted)))
    if array.node.axes.isdisjoint(flat(dims)):
        return array.holding(array.node, dims)
    stop(
        f"wrong axes: the reshape of {dims_text(array.dims)} to {dims_text(dims)} mixes elements "
        "of different axes, because a reshape does not move an axis; transpose first",
        suspect=True,
    )


def flatten(array: Symbolic, start_dim: int = 0, end_dim: int = -1) -> Symbolic:
    dims = array.dims or ((),)
    start, end = (normalize_axis_index(each, len(dims)) for each in (start_dim, end_dim))
    return reshape(array, *array.shape[:start], -1, *array.shape[end + 1 :])


def unflatten(array: Symbolic, axis: int, sizes: Sequence[Any]) -> Symbolic:
    axis = normalize_axis_index(axis, array.ndim)
    return reshape(array, *array.shape[:axis], *sizes, *array.shape[axis + 1 :])


def permute(array: Symbolic, *order: Any, axes: Any = None, axis: Any = None) -> Symbolic:
    given = next((each for each in (axes, axis) if each is not None), listed(order))
    positions = range(array.ndim)[::-1] if list(given) in ([], [None]) else given
    return array.viewed(tuple(array.dims[position] for position in positions))


def swapaxes(array: Symbolic, dim0: int, dim1: int) -> Symbolic:
    dims = list(array.dims)
    dims[dim0], dims[dim1] = dims[dim1], dims[dim0]
    return array.viewed(tuple(dims))


def moveaxis(array: Symbolic, source: Any, destination: Any) -> Symbolic:
    # A stand-in whose lengths are its positions lets NumPy do the bookkeeping.
    return permute(array, np.moveaxis(np.empty(range(array.ndim)), source, destination).shape)


def expand_dims(array: Any, axis: Any) -> Symbolic:
    source = lift(array)
    rank, old = source.ndim + len(listed([axis])), iter(source.dims)
    new = normalize_axis_tuple(axis, rank)
    return source.viewed(tuple(() if position in new else next(old) for position in range(rank)))


def squeeze(array: Symbolic, *positions: Any, axis: Any = None) -> Symbolic:
    given = listed(positions if axis is None else [axis])
    chosen = normalize_axis_tuple(given or range(array.ndim), array.ndim)
    # A real axis goes too where its length is 1, which the comparison makes a branch on sizes.
    kept = (d for i, d in enumerate(array.dims) if i not in chosen or array.shape[i] != 1)
    return array.viewed(tuple(kept))


def _padded(array: Symbolic, rank: int) -> Dims:
    return ((),) * (rank - array.ndim) + array.dims


def broadcast_to(array: Any, *lengths: Any, shape: Any = None) -> Symbolic:
    source, wanted = lift(array), listed(lengths if shape is None else [shape])
    dims = [
        dim if expression_of(length) in (-1, extent(dim)) else _new_dim(dim, length)
        for dim, length in zip(_padded(source, len(wanted)), wanted, strict=True)
    ]
    return source.viewed(tuple(dims))


def _new_dim(old: Dim, length: Any) -> Dim:
    if old:
        stop(f"wrong axes: {' '.join(old)} is broadcast to a length of {length}", suspect=True)
    return axes_spanning(length)


def broadcast_together(*operands: Any) -> tuple[Symbolic, ...]:
    arrays = [lift(operand) for operand in operands]
    return tuple(array.viewed(broadcast(arrays)) for array in arrays)


def tile(array: Symbolic, *counts: Any, reps: Any = None) -> Symbolic:
    repeats = listed(counts if reps is None else [reps])
    repeats = [1] * (array.ndim - len(repeats)) + repeats
    pairs = zip(repeats, _padded(array, len(repeats)), strict=True)
    return array.viewed(tuple(axes_spanning(count) + dim for count, dim in pairs)).copied()


def repeat(array: Symbolic, repeats: Any, axis: int | None = None) -> Symbolic:
    dims = list(array.dims) if axis is not None else [flat(array.dims)]
    dims[axis or 0] += axes_spanning(repeats)
    return array.viewed(tuple(dims)).copied()


def split(array: Symbolic, count: Any, axis: int = 0) -> Symbolic:
    """The parts as one array, whose first dimension a loop can go over."""
    position = normalize_axis_index(axis, array.ndim)
    return moveaxis(unflatten(array, position, (count, -1)), position, 0)


def cast(array: Symbolic, dtype: Any) -> Symbolic:
    """A change of precision changes nothing over the reals. It copies unless it is a no-op."""
    wanted, own = read_dtype(dtype), array.buffer.dtype
    if wanted is None or wanted == own:
        return array
    if wanted == "bool":
        return primitive("ne")(array, 0)

    def copy() -> Symbolic:
        result = array.holding(array.node, array.dims, array.order, dtype=wanted)
        result.buffer.is_order_certain = is_packed_on_card(array)
        return result

    def is_same() -> bool:
        first, second = sorted([array.float_dtype, wanted], key=lambda each: isinstance(each, str))
        if isinstance(first, str):
            return first == second
        return first.is_named(second) if isinstance(second, str) else first.equals(second)

    if isinstance(wanted, str) and "float" not in wanted:
        cast_integers(array, wanted)
        return copy()
    ACTIVE.get().uses_half |= wanted in ("float16", "bfloat16")
    if array.buffer.integral and array.node.op in ("position", "input") and not array.node.boolean:
        _assume_exact(array.node, wanted)
    return copy() if array.buffer.integral else array.shared_or_copied(is_same, copy)


def _assume_exact(index: Node, dtype: OpenChoice | str) -> None:
    """Rounding an index gives another index, and no nearby result."""
    for half in ("bfloat16", "float16"):
        if dtype == half or (isinstance(dtype, OpenChoice) and dtype.is_named(half)):
            ACTIVE.get().assume(f"{index.attr} <= 256 in a half type")


def read_dtype(dtype: Any) -> OpenChoice | str | None:
    if is_undecided(dtype):
        choice: OpenChoice = dtype.choice
        return choice
    if dtype is None or isinstance(dtype, OpenChoice):
        return dtype
    library, _, name = str(dtype).partition(".")
    name = name if library in ("torch", "paddle") else np.dtype(dtype).name
    if name not in _FLOATS and name != "bool" and "int" not in name:
        stop(f"it uses the dtype {name}")
    return name


def filled(kind: type[Symbolic], dims: Dims, value: Any, dtype: Any, order: Dim | None) -> Symbolic:
    own = read_dtype(dtype)
    if isinstance(own, str) and own != "bool" and "float" not in own:
        stop(f"an array of {own} rounds what is stored in it")
    ACTIVE.get().uses_half |= own in ("float16", "bfloat16")
    if not isinstance(value, Node) and own is None and lift(value).buffer.integral:
        own = "bool" if lift(value).buffer.boolean else "int64"
    node = value if isinstance(value, Node) else lift(value).node
    array = kind.holding(node, dims, order, dtype=own)
    array.buffer.is_order_certain = order is None
    return array


def gather(items: Any, axis: int = 0, *, stacked: bool = True) -> Symbolic:
    """The array that a list makes: of a loop's rounds, or of the parts along a short axis."""
    if isinstance(items, Symbolic):
        items = list(iter(items))
    arrays = [gather(item) if isinstance(item, list | tuple) else lift(item) for item in items]
    dims, (new, node) = list(arrays[0].dims), _joined(arrays)
    block = next((each for each in flat(dims) if each.startswith("?block")), None)
    if block and (stacked or dims[axis] != (block,)):
        stop("the blocks of a loop are joined along another axis")
    if stacked:
        dims.insert(normalize_axis_index(axis, len(dims) + 1), new)
    else:
        dims[axis] = new + tuple(each for each in dims[axis] if each != block)
    whole = all(array.buffer.integral for array in arrays)
    return arrays[0].holding(node, tuple(dims), dtype="int64" if whole else None)


def _joined(arrays: list[Symbolic]) -> tuple[Dim, Node]:
    nodes, alike = [array.node for array in arrays], len({array.dims for array in arrays}) == 1
    is_plain = not any("#" in axis for node in nodes for axis in node.axes ^ nodes[0].axes)
    if alike and is_plain and (found := along_short_axis(nodes, flat(arrays[0].dims))):
        return (found[0],), found[1]
    new = _loop_axes(arrays)
    return tuple(new.values()), rename_axes(nodes[0], new) or stop(_DEPENDENT)


def _loop_axes(arrays: list[Symbolic]) -> dict[str, str]:
    """The first item's names for the axes of the loop, with their own names."""
    if len(arrays) == 1:
        return {}
    first = arrays[0].node
    own = first.axes - arrays[-1].node.axes
    loop = next((each for each in ACTIVE.get().finished if own & {*each.names(0).values()}), None)
    if loop is None or len(arrays) != 2:
        stop("arrays are joined that are not the iterations of one loop")
    blocks = [loop.block_dim(round) if loop.block else None for round in range(2)]
    shapes = [[d != b and d for d in a.dims] for a, b in zip(arrays, blocks, strict=True)]
    if shapes[0] != shapes[1] or (loop.block and blocks[0] not in arrays[0].dims):
        stop("arrays are joined that are not the iterations of one loop")
    if loop.restored(first, 0) is not loop.restored(arrays[1].node, 1):
        stop(_DEPENDENT)
    ACTIVE.get().has_joined_rounds = True
    return {loop.names(0)[axis]: axis for axis in loop.order or loop.axes}
