"""Runs a schedule on NumPy, in float64, one cache-sized block at a time."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.stride_tricks import as_strided

from bngraph.backends.interface import Library
from bngraph.graph.evaluation import Array, compute_numpy, reduce_numpy
from bngraph.graph.node import ONE, Node, walk
from bngraph.graph.tape import Tape
from bngraph.schedule.arrays import Call, Storage, StridedDim, dense_storage, dims_of
from bngraph.schedule.fusion import Fusions, fuse
from bngraph.schedule.groups import Group
from bngraph.schedule.stages import Accumulator, part_total

Chunk: TypeAlias = tuple[slice, ...]

# Blocks are a small share of the input, so that their float64 temporaries stay under its size.
_SMALLEST_BLOCK, _LARGEST_BLOCK, _BLOCKS_PER_INPUT = 1 << 12, 1 << 16, 16
# Merging costs as much per cell as a few elements do, so a block has this many per cell.
_ELEMENTS_PER_CELL = 32


class NumpyRunner:
    def __init__(self, call: Call, library: Library) -> None:
        self.call, self.library = call, library
        self.packed: dict[str, Storage] = {}
        sizes = {axis: math.prod(lengths) for axis, lengths in call.lengths.items()}
        self.schedule = fuse(call.program, Fusions(narrower=all(sizes.values())))
        self.storage = dict(call.storage)
        for name, axes in self.schedule.temporaries.items():
            dims = dims_of(sorted(axes), call.lengths)
            self.storage[name] = dense_storage(dims, call.lengths, "float64")
        self.loops = [_Loops(group, call, self.storage, sizes) for group in self.schedule.groups]

    def __call__(self, given: Mapping[str, Any], addresses: Mapping[str, int]) -> dict[str, Any]:
        results = {name: self.library.empty(form) for name, form in self.call.forms.items()}
        reads = {
            name: self.library.to_numpy(value) if name in self.storage else value
            for name, value in (*given.items(), *results.items())
            if name in self.call.program.given or name in results
        }
        for name in self.schedule.temporaries:
            reads[name] = np.empty(self.storage[name].elements(self.call.lengths))
        reads = {name: self._by_dim(name, value) for name, value in reads.items()}
        # Overwrites land in copies first, so that an interruption leaves nothing half done.
        copies = {
            result.name: np.empty_like(reads[result.name])
            for result in self.call.program.results
            if result.name not in results
        }
        with np.errstate(all="ignore"):
            for loops in self.loops:
                loops.run(reads, reads | copies)
        for name, copy in copies.items():
            reads[name][...] = copy
        return results

    def _by_dim(self, name: str, value: Any) -> Any:
        """A view with one dimension for each dim of the array's storage."""
        if name not in self.storage:
            return value
        strides = self.storage[name].strides
        shape = [self.call.lengths[axis][i] for axis, i in strides]
        return as_strided(value, shape, [stride * value.itemsize for stride in strides.values()])


class _Tape(Tape):
    def __init__(self, roots: Sequence[Node], known: set[Node], sizes: Mapping[str, int]) -> None:
        super().__init__(roots, known | {node for node in walk(roots) if node.op == "input"})
        self.compute = partial(compute_numpy, sizes)

    def __call__(self, known: Mapping[Node, Any]) -> list[Any]:
        return self.run(known, self.compute)


class _Sweep:
    def __init__(self, group: Group, level: int, sizes: Mapping[str, int]) -> None:
        stage = group.stages[level] if level < len(group.stages) else None
        self.accumulators = stage.accumulators if stage else ()
        self.pivots = [each for each in self.accumulators if each.op == "pivot"]
        self.stores = [store for store in group.element_stores if store.level == level]
        self.loads = group.element_loads(level)
        self.coefficients = _Tape(group.coefficients(level), set(), sizes)
        known = set(group.coefficients(level))
        first = [node for each in self.pivots for node in (each.term, each.gate)]
        self.pivot_terms = _Tape(first, known, sizes)
        rest = [each.term for each in self.accumulators] + [store.node for store in self.stores]
        self.terms = _Tape(rest, known | set(first), sizes)
        self.merge = _Tape(stage.merged if stage else (), set(), sizes)
        positions = range(len(self.accumulators))
        self.parts = [part_total("left", at) for at in positions]
        self.parts += [part_total("right", at) for at in positions]


class _Loops:
    """One group: for each slab of cells, each sweep in turn over the slab's blocks."""

    def __init__(
        self, group: Group, call: Call, storage: Mapping[str, Storage], sizes: Mapping[str, int]
    ) -> None:
        self.group, self.storage = group, storage
        names = [*group.loads.values(), *(store.name for store in group.stores)]
        arrays = [storage[name] for name in names if name in storage]
        largest = max(arrays, key=lambda array: array.elements(call.lengths))
        self.dims = sorted(
            dims_of(sorted(group.domain), call.lengths),
            key=lambda dim: -abs(largest.strides.get(dim) or math.inf),
        )
        self.shape = [call.lengths[axis][i] for axis, i in self.dims]
        self.reduced = tuple(at for at, (axis, _) in enumerate(self.dims) if axis not in group.kept)
        self.block = self._block_shape()
        self.sweeps = [_Sweep(group, level, sizes) for level in range(group.sweeps)]
        self.cell_values = _Tape([store.node for store in group.cell_stores], set(), sizes)

    def _block_shape(self) -> list[int]:
        room = math.prod(self.shape) // _BLOCKS_PER_INPUT
        room = min(max(room, _SMALLEST_BLOCK), _LARGEST_BLOCK)
        per_cell = math.prod(self.shape[at] for at in self.reduced)
        cells = room // max(min(per_cell, _ELEMENTS_PER_CELL), 1)
        block = [1] * len(self.shape)
        for at in reversed(range(len(block))):
            block[at] = max(min(self.shape[at], room, room if at in self.reduced else cells), 1)
            room //= block[at]
            cells //= 1 if at in self.reduced else block[at]
        return block

    def _blocks(self, around: Chunk, reduced: bool) -> Iterator[Chunk]:
        """Cuts `around` along its reduced, or its kept, dims. An empty reduction has one block."""
        return itertools.product(
            *(
                [slice(i, min(i + step, length)) for i in range(0, length or reduced, step)]
                if (at in self.reduced) == reduced
                else [around[at]]
                for at, (length, step) in enumerate(zip(self.shape, self.block, strict=True))
            )
        )

    def _aligned(self, name: str, array: Any) -> Any:
        """A view with this group's dims, of length 1 where the array lacks one."""
        if name not in self.storage:
            return array
        own: list[StridedDim] = list(self.storage[name].strides)
        ordered = array.transpose([own.index(dim) for dim in self.dims if dim in own])
        return ordered[(*(slice(None) if dim in own else None for dim in self.dims), ...)]

    def run(self, reads: Mapping[str, Any], writes: Mapping[str, Any]) -> None:
        group = self.group
        loads = {node: self._aligned(name, reads[name]) for node, name in group.loads.items()}
        targets = {s.name: self._aligned(s.name, writes[s.name]) for s in group.stores}
        for slab in self._blocks((slice(None),) * len(self.dims), reduced=False):
            cells = {n: _read(array, slab) for n, array in loads.items() if n.axes <= group.kept}
            for sweep in self.sweeps:
                totals = self._sweep(sweep, slab, cells, loads, targets)
                cells |= zip((each.total for each in sweep.accumulators), totals, strict=True)
            for store, value in zip(group.cell_stores, self.cell_values(cells), strict=True):
                _write(targets[store.name], slab, value)

    def _sweep(
        self,
        sweep: _Sweep,
        slab: Chunk,
        cells: Mapping[Node, Any],
        loads: Mapping[Node, Any],
        targets: Mapping[str, Array],
    ) -> list[Any]:
        coefficients = dict(zip(sweep.coefficients.roots, sweep.coefficients(cells), strict=True))
        totals: list[Any] = []
        for block in self._blocks(slab, reduced=True):
            shape = tuple(part.stop - part.start for part in block)
            known = coefficients | {node: _read(loads[node], block) for node in sweep.loads}
            known |= zip(sweep.pivot_terms.roots, sweep.pivot_terms(known), strict=True)
            for each in sweep.pivots:
                known[each.total] = self._pivot(each, known, shape)
            values = sweep.terms(known)
            own = [
                known[each.total] if each.op == "pivot" else self._reduce(each.op, value, shape)
                for each, value in zip(sweep.accumulators, values, strict=False)
            ]
            for store, value in zip(sweep.stores, values[len(own) :], strict=True):
                _write(targets[store.name], block, value)
            totals = (
                sweep.merge(dict(zip(sweep.parts, totals + own, strict=True))) if totals else own
            )
        return totals

    def _reduce(self, op: str, value: Any, shape: tuple[int, ...]) -> Any:
        if op == "sum" and not np.ndim(value):
            return value * float(math.prod(shape[at] for at in self.reduced))
        return reduce_numpy(op, np.broadcast_to(value, shape), self.reduced)

    def _pivot(self, pivot: Accumulator, known: Mapping[Node, Any], shape: tuple[int, ...]) -> Any:
        """Near the block's mean, and short enough in bits that whole numbers stay exact."""
        value, gate = known[pivot.term], known[pivot.gate]
        if not math.prod(shape):
            return 0.0
        if pivot.gate is ONE:
            first = tuple(slice(1 if at in self.reduced else None) for at in range(len(shape)))
            anchor = value[first]
            offsets = value - anchor
        else:
            anchor = self._reduce("max", np.where(gate, value, -np.inf), shape)
            offsets = np.where(gate, value - anchor, 0)
        count = self._reduce("sum", gate, shape)
        fraction, exponent = np.frexp(self._reduce("sum", offsets, shape) / count)
        return np.where(count > 0, anchor + np.ldexp(np.rint(fraction * 2**20), exponent - 20), 0)


def _part(array: Array, block: Chunk) -> Array:
    cuts = (slice(None) if n == 1 else cut for n, cut in zip(array.shape, block, strict=True))
    index: Any = (*cuts, ...)
    part: Array = array[index]
    return part


def _read(array: Any, block: Chunk) -> Any:
    if not isinstance(array, np.ndarray):
        return array
    part = _part(array, block)
    return part if part.dtype == np.bool_ else part.astype(np.float64, copy=False)


def _write(target: Array, block: Chunk, value: Any) -> None:
    part = _part(target, block)
    # A total is kept per cell even where it is the same in all of them.
    part[...] = value[tuple(map(slice, part.shape))] if np.ndim(value) else value
