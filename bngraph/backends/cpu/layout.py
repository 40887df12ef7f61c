"""A group's domain as a nest of loops, in the order in which its largest array lies in memory.

Cells lie in *lines*, and a kernel takes a *slab* of neighbouring cells at a time. A cell's elements
lie in *planes* of *rows* of *runs*. Vectors go along the runs, or *across* the cells if those are
the neighbours in memory.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from bngraph.schedule.arrays import Lengths, Storage, StridedDim, dims_of
from bngraph.schedule.groups import Group

# How an array's values lie along a vector: side by side, all at one place, or apart.
Addressing: TypeAlias = Literal["dense", "same", "strided"]

# Loops that every kernel has, so that few stride patterns need a kernel of their own.
_LINE_LOOPS, _PLANE_LOOPS = 2, 1


class NestLevel(NamedTuple):
    """Dims that every array steps through evenly, outermost first."""

    dims: tuple[StridedDim, ...]
    length: int
    strides: Mapping[str, int]

    def continues(self, inner: "NestLevel", names: Sequence[str]) -> bool:
        return all(self.strides[n] == inner.strides[n] * inner.length for n in names)


@dataclass(frozen=True)
class LoopNest:
    across: bool
    lines: tuple[NestLevel, ...]
    # A line's two loops. They are one for the elements, but a per-cell array may tell them apart.
    outer: NestLevel
    inner: NestLevel
    # Whether `inner` is really reduced: each of its steps is a cell, until the totals are merged.
    folded: bool
    planes: tuple[NestLevel, ...]
    rows: NestLevel
    run: NestLevel

    @property
    def cells(self) -> int:
        """In one line."""
        return self.outer.length * self.inner.length

    @property
    def line_count(self) -> int:
        return math.prod(loop.length for loop in self.lines)

    @property
    def cell_elements(self) -> int:
        return math.prod(loop.length for loop in (*self.planes, self.rows, self.run))

    def access(self, name: str) -> Addressing:
        stride = (self.inner if self.across else self.run).strides[name]
        return "dense" if stride == 1 else "strided" if stride else "same"


def element_arrays(group: Group) -> list[str]:
    return list(dict.fromkeys([*group.readers, *(store.name for store in group.element_stores)]))


def layout_of(group: Group, storage: Mapping[str, Storage], lengths: Lengths) -> LoopNest | None:
    """`None` if the group's rounds or column sums do not suit this order in memory."""
    stores = group.element_stores + group.cell_stores
    names = [n for n in (*group.loads.values(), *(s.name for s in stores)) if n in storage]
    elements = element_arrays(group)
    lead = storage[max(elements or names, key=lambda name: storage[name].elements(lengths))]
    dims = [dim for dim in dims_of(sorted(group.domain), lengths) if lengths[dim[0]][dim[1]] > 1]
    dims.sort(key=lambda dim: -abs(lead.strides.get(dim) or math.inf))
    summed = group.column_axes

    def loops(kept: bool) -> list[NestLevel]:
        found: list[NestLevel] = []
        for axis, i in (dim for dim in dims if (dim[0] in group.kept) == kept):
            strides = {name: storage[name].strides.get((axis, i), 0) for name in names}
            loop = NestLevel(((axis, i),), lengths[axis][i], strides)
            if found and found[-1].continues(loop, names):
                earlier = found[-1].dims[0][0]
                if all((axis in axes) == (earlier in axes) for axes in (group.nested, summed)):
                    joined = found.pop()
                    loop = NestLevel(joined.dims + loop.dims, joined.length * loop.length, strides)
            found.append(loop)
        return found

    kept, reduced = loops(kept=True), loops(kept=False)
    across = bool(dims) and dims[-1][0] in group.kept
    folded = not across and _folds(group, kept, reduced, elements)
    if folded:
        kept.append(reduced.pop())
    once = NestLevel((), 1, dict.fromkeys(names, 0))
    nested = {dim for dim in dims if dim[0] in group.nested}
    if not kept or (group.rounds and not nested):
        kept.append(NestLevel((), 1, (kept[-1] if kept else once).strides))
    inner, outer = kept.pop(), once
    if kept and kept[-1].continues(inner, elements) and _within(kept[-1], summed or group.kept):
        outer = kept.pop()
    if (group.rounds and set(inner.dims) != nested) or (summed and not _within(inner, summed)):
        return None
    lines = [once] * (_LINE_LOOPS - len(kept)) + kept
    *planes, rows, run = [once] * (_PLANE_LOOPS + 2 - len(reduced)) + reduced
    return LoopNest(across or folded, tuple(lines), outer, inner, folded, tuple(planes), rows, run)


def _within(loop: NestLevel, axes: frozenset[str]) -> bool:
    return all(axis in axes for axis, _ in loop.dims)


def _folds(
    group: Group, kept: list[NestLevel], reduced: list[NestLevel], elements: list[str]
) -> bool:
    """Whether vectors should span several cells' runs, as in a channels-last group norm."""
    if not kept or len(reduced) < 2 or group.rounds or group.column_sums:
        return False
    # Every step of a folded run would update its cell's state.
    overwrites = any(store.name in group.loads.values() for store in group.cell_stores)
    rows_outnumber = reduced[-2].length >= 64 > reduced[-1].length
    return rows_outnumber and not overwrites and kept[-1].continues(reduced[-1], elements)
