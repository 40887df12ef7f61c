"""The two ways to lay a group over a GPU's threads, and how each array is then reached.

A thread has a *fixed* index, which stays the same for a whole tile, and a *walk* index.

- In *runs*, the fixed index is a cell, and a team of threads walks along it in vectors. This suits
  cells whose elements lie together in memory: NCHW channels, or rows.
- In *columns*, the fixed index is a vector of neighbouring elements, which may belong to several
  cells, and the thread walks down the rows. This suits NHWC, and very short runs.

Each has a variant that keeps 16-byte loads at odd sizes. *Ragged* runs load the aligned vectors
that cover each run, and skip the lanes outside it. *Interleaved* columns take several rows as one.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, TypeAlias

from bngraph.graph.node import Axes
from bngraph.schedule.arrays import VECTOR_BYTES, Lengths, Storage, StridedDim, dims_of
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
class Ragged:
    """Runs that start anywhere within a vector. The array `lead` says where."""

    run: Extent
    vectors: int
    lead: str


@dataclass(frozen=True)
class Geometry:
    columns: bool
    vector: int
    fixed: tuple[Extent, ...]
    # For ragged runs, the extents that count the runs.
    walked: tuple[Extent, ...]
    walked_dims: tuple[StridedDim, ...]
    cells: int
    # How many consecutive cells a small reduction joins.
    nested: int
    access: Mapping[str, Access]
    item_bytes: int
    # How many consecutive elements of the largest array lie together in memory.
    run: int
    ragged: Ragged | None = None
    # If not 0, this many cells take turns along the fixed index, and make one slab.
    interleaved: int = 0
    # Column sums are kept apart for each index of these dims, which are the outermost fixed ones.
    band_dims: tuple[StridedDim, ...] = ()
    bands: int = 1
    # If not 0, a row stays in registers, and each of its threads has exactly this many vectors.
    held: int = 0
    # For a small trial of a kernel that has 64-bit offsets.
    always_wide: bool = False

    @cached_property
    def width(self) -> int:
        """Fixed indices per cell."""
        return math.prod(extent.length for extent in self.fixed) // self.cells

    @cached_property
    def walk(self) -> int:
        """The steps that one thread alone would take."""
        count = math.prod(extent.length for extent in self.walked)
        if self.ragged:
            return count * self.ragged.vectors
        return count if self.columns else count // self.vector

    @property
    def lanes(self) -> int:
        """The cells that a thread keeps apart."""
        return self.vector if self.columns else 1

    @property
    def columns_per_step(self) -> int:
        """The column sums that a thread keeps apart, for each of its steps."""
        return self.vector // self.lanes

    @cached_property
    def extents(self) -> tuple[Extent, ...]:
        return (*self.fixed, *self.walked, *([self.ragged.run] if self.ragged else []))

    @property
    def overread(self) -> float:
        """The lanes that are loaded, over those that are used."""
        return self.ragged.vectors * self.vector / self.ragged.run.length if self.ragged else 1

    @cached_property
    def wide_index(self) -> bool:
        reaches = (
            sum(abs(extent.strides[name]) * (extent.length - 1) for extent in self.extents)
            for name in self.access
        )
        elements = math.prod(max(extent.length, 1) for extent in self.extents) * self.overread
        return self.always_wide or max(elements, *reaches) >= _INT32_LIMIT

    @property
    def family(self) -> tuple[bool, bool, bool, int]:
        """Tells apart the geometries of one group."""
        return self.columns, bool(self.ragged), bool(self.interleaved), self.held

    def in_whole_vectors(self, name: str) -> bool:
        """Whether an array can be stored as bits. Two ragged runs would share a vector's byte."""
        return self.access[name] == "vector" and not self.ragged


def repeat_marker(name: str) -> str:
    """A made-up array, whose offset is 0 in one of the cells that share an element of `name`."""
    return f"#repeat {name}"


# In vectors. Shorter runs are mostly edges.
_SHORTEST_RAGGED_RUN = 8
_HELD_STEPS = (3, 4)
_JOINED_ROWS: StridedDim = ("#joined", 0)


def geometries(
    group: Group, storage: Mapping[str, Storage], lengths: Lengths, like: Geometry | None = None
) -> list[Geometry]:
    """None, if the group has no cells. Some that are not of the family of `like` are left out."""
    space = _space_of(group, storage, lengths)
    kept, dims = space.kept, space.dims
    reduced = [dim for dim in dims if dim not in kept]
    if not space.length(kept):
        return []
    if group.column_sums:
        return _for_column_sums(space, reduced, group.column_axes)
    if not space.length(dims):
        return [space.geometry(False, kept, reduced)]
    found = [] if kept and like and like.columns else [space.geometry(False, kept, reduced)]
    if found and found[0].vector < space.widest:
        found += _ragged(space, reduced, found[0])
    if kept and (not like or like.columns):
        inner = dims[max(map(dims.index, kept)) + 1 :]
        found.append(space.geometry(True, kept + inner, [d for d in reduced if d not in inner]))
        if found[-1].vector < space.widest and not inner:
            found += _interleaved(space, reduced)
    return found


@dataclass(frozen=True)
class _Space:
    """A group's dims, outermost first in its largest array, `lead`. None has length 1."""

    dims: list[StridedDim]
    kept: list[StridedDim]
    nested: list[StridedDim]
    lengths: Mapping[StridedDim, int]
    arrays: Mapping[str, Storage]
    lead: str

    def length(self, dims: Sequence[StridedDim]) -> int:
        return math.prod(map(self.lengths.__getitem__, dims))

    @property
    def widest(self) -> int:
        return VECTOR_BYTES // self.arrays[self.lead].item_bytes

    def geometry(
        self, columns: bool, fixed: Sequence[StridedDim], walked: Sequence[StridedDim]
    ) -> Geometry:
        """With the widest vector that the lead allows."""
        along, lead = fixed if columns else walked, self.arrays[self.lead]
        vector = self.widest if self.length(self.dims) else 1
        while vector > 1 and self.access(lead, along, vector) != "vector":
            vector //= 2
        shared = 0
        while shared < len(along) and along[-1 - shared] == self.dims[-1 - shared]:
            shared += 1
        return Geometry(
            columns=columns,
            vector=vector,
            fixed=self.merged(fixed),
            walked=self.merged(walked),
            walked_dims=tuple(walked),
            cells=self.length(self.kept),
            nested=self.length(self.nested),
            access={name: self.access(array, along, vector) for name, array in self.arrays.items()},
            item_bytes=lead.item_bytes,
            run=max(self.length(along[len(along) - shared :]), 1),
        )

    def merged(self, dims: Sequence[StridedDim]) -> tuple[Extent, ...]:
        extents: list[Extent] = []
        for dim in dims:
            length = self.lengths[dim]
            strides = {name: array.strides.get(dim, 0) for name, array in self.arrays.items()}
            if extents and all(extents[-1].strides[n] == s * length for n, s in strides.items()):
                length *= extents.pop().length
            extents.append(Extent(length, strides))
        return tuple(extents)

    def access(self, array: Storage, along: Sequence[StridedDim], vector: int) -> Access:
        spanned: list[StridedDim] = []
        dense, covered = True, 1
        for dim in reversed(along):
            if covered % vector == 0:
                break
            dense &= array.strides.get(dim, 0) == covered
            covered *= self.lengths[dim]
            spanned.append(dim)
        if covered % vector:
            return "scattered"
        if spanned and not any(map(array.strides.get, spanned)):
            return "uniform"
        unit = min(vector, VECTOR_BYTES // array.item_bytes)
        aligned = array.alignment % (unit * array.item_bytes) == 0 and all(
            array.strides.get(dim, 0) % unit == 0 for dim in self.dims if dim not in spanned
        )
        return "vector" if dense and aligned and array.packing in (1, vector) else "scattered"


def _space_of(group: Group, storage: Mapping[str, Storage], lengths: Lengths) -> _Space:
    sizes = {(axis, i): lengths[axis][i] for axis, i in dims_of(sorted(group.domain), lengths)}
    dims = [dim for dim, size in sizes.items() if size != 1]
    names = [*group.loads.values(), *(s.name for s in group.element_stores + group.cell_stores)]
    arrays = {name: storage[name] for name in names if name in storage}
    lead = max(arrays, key=lambda n: (arrays[n].elements(lengths), arrays[n].dtype != "bool"))
    for store in group.cell_stores:
        if lacking := [dim for dim in dims if dim[0] in group.kept - store.axes]:
            arrays[repeat_marker(store.name)] = Storage("bool", dict.fromkeys(lacking, 1))
    dims.sort(key=lambda dim: -abs(arrays[lead].strides.get(dim) or math.inf))
    nested = [dim for dim in dims if dim[0] in group.nested]
    kept = [dim for dim in dims if dim[0] in group.kept - group.nested] + nested
    return _Space(dims, kept, nested, sizes, arrays, lead)


def _for_column_sums(space: _Space, reduced: list[StridedDim], summed: Axes) -> list[Geometry]:
    apart = tuple(dim for dim in space.kept if dim[0] not in summed)
    fixed = [*apart, *(dim for dim in space.kept if dim not in apart)]
    side_by_side = bool(fixed) and fixed[-1] == space.dims[-1]
    found = [
        replace(space.geometry(columns, fixed, reduced), band_dims=apart, bands=space.length(apart))
        for columns in (False, True)[: 1 + side_by_side]
    ]
    runs = found[0]
    if runs.vector == space.widest and "scattered" not in runs.access.values():
        shares = {steps: runs.walk // steps for steps in _HELD_STEPS if runs.walk % steps == 0}
        found += [
            replace(runs, held=n) for n, threads in shares.items() if threads.bit_count() == 1
        ]
    return found


def _ragged(space: _Space, reduced: Sequence[StridedDim], runs: Geometry) -> Iterator[Geometry]:
    if not reduced:
        return
    *outer, run = runs.walked
    vector, others = space.widest, [*runs.fixed, *outer]

    def access(name: str) -> Access:
        array = space.arrays[name]
        last = sum(extent.strides[name] * (extent.length - 1) for extent in (*others, run))
        # An aligned vector must start where the lead's does, and never reach outside the array.
        like_lead = all(
            each.strides[name] >= 0
            and (each.strides[name] - each.strides[space.lead]) % vector == 0
            for each in others
        )
        aligned = array.alignment == VECTOR_BYTES and (last + 1) % vector == 0
        if run.strides[name] == 1 and like_lead and aligned and array.packing in (1, vector):
            return "vector"
        return "scattered" if run.strides[name] else "uniform"

    if run.length >= _SHORTEST_RAGGED_RUN * vector and access(space.lead) == "vector":
        latest_start = vector - math.gcd(vector, *(each.strides[space.lead] for each in others))
        yield replace(
            runs,
            vector=vector,
            walked=tuple(outer),
            access={name: access(name) for name in space.arrays},
            ragged=Ragged(run, -(-(latest_start + run.length) // vector), space.lead),
        )


def _interleaved(space: _Space, reduced: Sequence[StridedDim]) -> Iterator[Geometry]:
    """Joins rows, from the dims just outside the cells, until they make whole vectors."""
    after = max(map(space.dims.index, reduced), default=len(space.dims)) + 1
    inner = space.dims[after:]
    before = max((space.dims.index(dim) for dim in space.kept if dim not in inner), default=-1)
    rows = space.dims[before + 1 : after]
    count = space.widest // math.gcd(space.widest, space.length(inner))
    if not inner or space.kept[-len(inner) :] != inner or not set(space.nested) <= set(inner):
        return
    if count == 1 or len(space.merged(rows)) > 1 or space.length(rows) % count:
        return

    def with_rows_joined(array: Storage) -> Storage:
        step = array.strides.get(rows[-1], 0)
        return replace(array, strides={**array.strides, rows[-1]: step * count, _JOINED_ROWS: step})

    joined = replace(
        space,
        dims=[*space.dims[: before + 1], rows[-1], _JOINED_ROWS, *inner],
        lengths={**space.lengths, rows[-1]: space.length(rows) // count, _JOINED_ROWS: count},
        arrays={name: with_rows_joined(array) for name, array in space.arrays.items()},
    )
    fixed = [*space.kept[: -len(inner)], _JOINED_ROWS, *inner]
    geometry = joined.geometry(True, fixed, [dim for dim in reduced if dim not in rows[:-1]])
    if geometry.vector == space.widest:
        yield replace(geometry, interleaved=space.length(inner))
