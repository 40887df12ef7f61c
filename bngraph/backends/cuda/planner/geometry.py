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
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, TypeAlias

from bngraph.schedule.arrays import Dim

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
    walked_dims: tuple[Dim, ...]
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

    @property
    def width(self) -> int:
        """Fixed indices per cell."""
        return math.prod(extent.length for extent in self.fixed) // self.cells

    @property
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
    def extents(self) -> tuple[Extent, ...]:
        return (*self.fixed, *self.walked, *([self.ragged.run] if self.ragged else []))

    @property
    def overread(self) -> float:
        """The lanes that are loaded, over those that are used."""
        return self.ragged.vectors * self.vector / self.ragged.run.length if self.ragged else 1

    @property
    def wide_index(self) -> bool:
        reaches = (
            sum(abs(extent.strides[name]) * (extent.length - 1) for extent in self.extents)
            for name in self.access
        )
        elements = math.prod(max(extent.length, 1) for extent in self.extents) * self.overread
        return max(elements, *reaches) >= _INT32_LIMIT


def repeat_marker(name: str) -> str:
    """A made-up array, whose offset is 0 in one of the cells that share an element of `name`."""
    return f"#repeat {name}"
