"""The two ways to lay a group over a GPU's threads, and how each array is then reached.

A thread has a *fixed* index, which stays the same for a whole tile, and a *walk* index.

- In *runs*, the fixed index is a cell, and a team of threads walks along it in vectors. This suits
  cells whose elements lie together in memory: NCHW channels, or rows.
- In *columns*, the fixed index is a vector of neighbouring elements, which may belong to several
  cells, and the thread walks down the rows. This suits NHWC, and runs too short or odd for vectors.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from bngraph.schedule.arrays import VECTOR_BYTES, Dim, Lengths, Storage, dims_of
from bngraph.schedule.groups import Group

# One load for a vector; one element that serves the whole vector; one load for each element.
Access: TypeAlias = Literal["vector", "uniform", "scattered"]

# Leaves room for a tile that reaches past the end.
_INT32_LIMIT = 2**31 - 2**24


@dataclass(frozen=True)
class Extent:
    """Neighbouring dims that every array steps through evenly, as one."""

    length: int
    strides: Mapping[str, int]


@dataclass(frozen=True)
class Geometry:
    columns: bool
    vector: int
    fixed: tuple[Extent, ...]
    walked: tuple[Extent, ...]
    walked_dims: tuple[Dim, ...]
    cells: int
    # How many consecutive cells a small reduction joins.
    nested: int
    access: Mapping[str, Access]
    item_bytes: int
    # How many consecutive elements of the largest array lie together in memory.
    run: int

    @property
    def width(self) -> int:
        """Fixed indices per cell."""
        return math.prod(extent.length for extent in self.fixed) // self.cells

    @property
    def walk(self) -> int:
        """The steps that one thread alone would take."""
        elements = math.prod(extent.length for extent in self.walked)
        return elements if self.columns else elements // self.vector

    @property
    def lanes(self) -> int:
        """The cells that a thread keeps apart."""
        return self.vector if self.columns else 1

    @property
    def wide_index(self) -> bool:
        extents = self.fixed + self.walked
        reach = (
            sum(abs(extent.strides[name]) * extent.length for extent in extents)
            - sum(abs(extent.strides[name]) for extent in extents)
            for name in self.access
        )
        return max(math.prod(max(e.length, 1) for e in extents), *reach) >= _INT32_LIMIT


def repeat_marker(name: str) -> str:
    """A made-up array, whose offset is 0 in one of the cells that share an element of `name`."""
    return f"#repeat {name}"


def geometries(group: Group, storage: Mapping[str, Storage], lengths: Lengths) -> list[Geometry]:
    """None, if the group has no cells."""
    dims = [d for d in dims_of(sorted(group.domain), lengths) if _length([d], lengths) != 1]
    names = [*group.loads.values(), *(s.name for s in group.element_stores + group.cell_stores)]
    arrays = {name: storage[name] for name in names if name in storage}
    lead = max(arrays.values(), key=lambda array: (array.elements(lengths), array.dtype != "bool"))
    for store in group.cell_stores:
        if lacking := [dim for dim in dims if dim[0] in group.kept - store.axes]:
            steps = [_length(lacking[at + 1 :], lengths) for at in range(len(lacking))]
            arrays[repeat_marker(store.name)] = Storage(
                "bool", dict(zip(lacking, steps, strict=True))
            )

    dims.sort(key=lambda dim: -abs(lead.strides.get(dim) or math.inf))
    kept = sorted((d for d in dims if d[0] in group.kept), key=lambda d: d[0] in group.nested)
    reduced = [dim for dim in dims if dim not in kept]
    if not _length(kept, lengths):
        return []
    inner = dims[max(map(dims.index, kept), default=-1) + 1 :]
    choices = [(False, kept, reduced)]
    if kept and _length(dims, lengths) and not group.column_sums:
        choices.append((True, kept + inner, [dim for dim in reduced if dim not in inner]))

    found = []
    for columns, fixed, walked in choices:
        along = fixed if columns else walked
        vector = VECTOR_BYTES // lead.item_bytes if _length(dims, lengths) else 1
        while vector > 1 and _access(lead, along, dims, vector, lengths) != "vector":
            vector //= 2
        found.append(
            Geometry(
                columns=columns,
                vector=vector,
                fixed=_merge(fixed, arrays, lengths),
                walked=_merge(walked, arrays, lengths),
                walked_dims=tuple(walked),
                cells=_length(kept, lengths),
                nested=_length([dim for dim in kept if dim[0] in group.nested], lengths),
                access={n: _access(a, along, dims, vector, lengths) for n, a in arrays.items()},
                item_bytes=lead.item_bytes,
                run=_run(along, dims, lengths),
            )
        )
    return found


def _length(dims: Sequence[Dim], lengths: Lengths) -> int:
    return math.prod(lengths[axis][i] for axis, i in dims)


def _merge(
    dims: Sequence[Dim], arrays: Mapping[str, Storage], lengths: Lengths
) -> tuple[Extent, ...]:
    extents: list[Extent] = []
    for dim in dims:
        length = _length([dim], lengths)
        strides = {name: array.strides.get(dim, 0) for name, array in arrays.items()}
        if extents and all(extents[-1].strides[n] == step * length for n, step in strides.items()):
            length *= extents.pop().length
        extents.append(Extent(length, strides))
    return tuple(extents)


def _access(
    array: Storage, along: Sequence[Dim], dims: Sequence[Dim], vector: int, lengths: Lengths
) -> Access:
    spanned: list[Dim] = []
    dense = True
    for dim in reversed(along):
        if _length(spanned, lengths) % vector == 0:
            break
        dense &= array.strides.get(dim, 0) == _length(spanned, lengths)
        spanned.append(dim)
    if _length(spanned, lengths) % vector:
        return "scattered"
    if spanned and not any(array.strides.get(dim) for dim in spanned):
        return "uniform"
    unit = min(vector, VECTOR_BYTES // array.item_bytes)
    aligned = array.alignment % (unit * array.item_bytes) == 0 and all(
        array.strides.get(dim, 0) % unit == 0 for dim in dims if dim not in spanned
    )
    return "vector" if dense and aligned and array.packing in (1, vector) else "scattered"


def _run(along: Sequence[Dim], dims: Sequence[Dim], lengths: Lengths) -> int:
    """Counts the dims that are innermost both in memory and in the threads' order."""
    shared = 0
    while shared < len(along) and along[-1 - shared] == dims[-1 - shared]:
        shared += 1
    return max(_length(along[len(along) - shared :], lengths), 1)
