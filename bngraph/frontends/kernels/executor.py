"""Runs a kernel on numbers, in float64, and watches every cell that it touches.

All programs run in lockstep, along the first dimension of each value. Where they disagree on a
branch, their writes are undone and each group starts again by itself. So of those that wait for
locks, the ones that get theirs run first.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray

from bngraph.errors import Error
from bngraph.frontends.kernels.machine import KernelError, LoopBody, Machine, Tile, TileShape
from bngraph.frontends.traces import Site
from bngraph.graph.evaluation import apply_numpy
from bngraph.graph.primitives import REDUCTIONS

Programs = NDArray[np.int64]

_NOBODY, _MANY = -1, -2
_MOST_ELEMENTS = 1 << 21
# A few seconds' worth. A sample that needs more is left out.
_MOST_OPERATIONS = 60_000
# What it costs to start programs again.
_PROGRAMS_PER_OPERATION = 4
_ON_INTEGERS: dict[str, Callable[..., Any]] = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative,
    "gt": np.greater, "ge": np.greater_equal, "eq": np.equal, "ne": np.not_equal,
    "and": np.logical_and, "or": np.logical_or, "not": np.logical_not,
    # Both round towards zero, as in C.
    "remainder": np.fmod, "quotient": lambda a, b: (a - np.fmod(a, b)) // b,
}  # fmt: skip
# On a card these pass over a NaN.
_ON_FLOATS: dict[str, Any] = {"maximum": np.fmax, "minimum": np.fmin, "remainder": np.fmod}
_FOLDS: dict[str, Any] = {"add": np.add, "mul": np.multiply, **_ON_FLOATS}


@dataclass(eq=False)
class Cells:
    """One allocation. `writers` and `readers` hold the program that touched each cell."""

    name: str
    values: NDArray[Any]
    kind: str
    stored_at: set[Site] = field(default_factory=set)

    @functools.cached_property
    def writers(self) -> Programs:
        return np.full(len(self.values), _NOBODY)

    @functools.cached_property
    def readers(self) -> Programs:
        return np.full(len(self.values), _NOBODY)


class Race(NamedTuple):
    program: int
    text: str


@dataclass
class Sightings:
    faults: dict[Site | None, str] = field(default_factory=dict)
    # By the number of the launch. A race is a fault only if the order changes a result.
    races: dict[int, Race] = field(default_factory=dict)
    # The loads that met a NaN, and those that left lanes undefined.
    met_nan: list[str] = field(default_factory=list)
    undefined: dict[Site | None, None] = field(default_factory=dict)
    lengths: set[int] = field(default_factory=set)
    operations: int = 0


class _Divergence(BaseException):
    def __init__(self, groups: Any) -> None:
        self.groups = groups


def _register(kind: str) -> Any:
    return np.float64 if "float" in kind else np.dtype(kind)


class Executor(Machine):
    """`undefined` is what a masked lane gets if the load names no other value."""

    def __init__(
        self, grid: Sequence[int], findings: Sightings, launch: int, undefined: float
    ) -> None:
        self._grid, self._findings, self._launch = (*grid, 1, 1)[:3], findings, launch
        self._undefined = undefined
        self._programs: Programs = np.arange(1)
        self._journal: list[tuple[Cells, Any, Any]] = []

    def run(self, program: Callable[[], object], groups: Sequence[Programs]) -> None:
        pending = [group for group in reversed(groups) if len(group)]
        while pending:
            self._programs, self._journal = pending.pop(), []
            try:
                program()
            except _Divergence as split:
                self._spend(len(self._programs) // _PROGRAMS_PER_OPERATION)
                for cells, indices, values in reversed(self._journal):
                    cells.values[indices] = values
                pending += [
                    self._programs[split.groups == n] for n in np.unique(split.groups)[::-1]
                ]

    def pointer(self, cells: Cells, offset: int) -> Tile:
        return Tile(self, np.array([offset]), (), "int64", cells)

    def refuse(self, reason: str) -> NoReturn:
        raise Error(f"{self.site} cannot be run without a card: {reason}")

    def _spend(self, operations: int, *, ahead: int = 0) -> None:
        self._findings.operations += operations
        if self._findings.operations + ahead > _MOST_OPERATIONS:
            raise KernelError(f"it takes more than {_MOST_OPERATIONS:,} steps on the CPU")

    def _constant(self, value: Any, kind: str) -> Any:
        return np.array([value], _register(kind))

    def _compute(self, op: str, operands: Sequence[Tile], shape: TileShape, kind: str) -> Any:
        self._spend(1)
        if (count := len(self._programs)) > 1 and count * math.prod(shape) > _MOST_ELEMENTS:
            raise _Divergence(np.arange(count) // max(_MOST_ELEMENTS // math.prod(shape), 1))
        arrays = [_padded(each, len(shape)) for each in operands]
        if op == "where":
            found = np.where(*arrays)
        elif "float" in kind or any(each.is_float for each in operands):
            found = _ON_FLOATS[op](*arrays) if op in _ON_FLOATS else apply_numpy(op, arrays)
        else:
            arrays = arrays if kind == "bool" else [each.astype(kind) for each in arrays]
            found = (_ON_INTEGERS.get(op) or getattr(np, op))(*arrays)
        return np.asarray(found).astype(_register(kind), copy=False)

    def _moved(self, block: Tile, order: Sequence[int | None]) -> Any:
        moved = block.data.transpose(0, *(axis + 1 for axis in order if axis is not None))
        return moved[(slice(None), *(None if axis is None else slice(None) for axis in order))]

    def cast(self, block: Tile, kind: str) -> Tile:
        return replace(block, data=block.data.astype(_register(kind), copy=False), kind=kind)

    def lanes(self, length: Any) -> Tile:
        self._findings.lengths.add(length)
        return Tile(self, np.arange(length, dtype=np.int32)[None], (length,), "int32")

    def program(self, axis: int) -> Tile:
        index = np.unravel_index(self._programs, self._grid, order="F")[axis]
        return Tile(self, index.astype(np.int32), (), "int32")

    def programs(self, axis: int) -> Tile:
        return self.block(self._grid[axis])

    def reduce(self, op: str, block: Tile, axis: int) -> Tile:
        fold = _FOLDS[REDUCTIONS[op].combine].reduce
        kind = "int32" if block.kind == "bool" else block.kind
        data = fold(_whole(block, len(block.data)), axis + 1).astype(_register(kind))
        return Tile(self, data, data.shape[1:], kind)

    def on_numbers(self, name: str, function: Callable[..., Any], *blocks: Tile) -> Tile:
        count = max(len(each.data) for each in blocks)
        data = function(*(_whole(each, count) for each in blocks))
        is_float = data.dtype.kind not in "biu"
        kind = (
            (blocks[0].kind if blocks[0].is_float else "float32") if is_float else data.dtype.name
        )
        return Tile(self, data.astype(_register(kind)), data.shape[1:], kind, blocks[0].memory)

    def _reach(self, verb: str, pointer: Tile, mask: Tile) -> tuple[Any, Any, Programs]:
        """The lanes that are live and inside their array, with their cells and their programs."""
        count, cells = len(self._programs), pointer.memory
        indices, live = _whole(pointer, count), _whole(mask, count).astype(bool)
        programs = np.broadcast_to(self._programs.reshape(-1, *[1] * len(mask.shape)), live.shape)
        if (outside := live & ((indices < 0) | (indices >= len(cells.values)))).any():
            self._findings.faults.setdefault(
                self.site,
                f"{self.site} {verb} out of bounds: program {programs[outside][0]} {verb} element "
                f"{indices[outside][0]} of {cells.name}, which has {len(cells.values)}",
            )
            live = live & ~outside
        return live, indices[live], programs[live]

    def _note_race(self, verb: str, cells: Cells, indices: Any, programs: Any, clash: Any) -> None:
        if clash.any() and self._launch not in self._findings.races:
            program, cell = int(programs[clash][0]), indices[clash][0]
            self._findings.races[self._launch] = Race(
                program,
                f"programs race in {self.site}: program {program} {verb} element {cell} of "
                f"{cells.name}, which another program uses too, and their order changes the result",
            )

    def _note_reading(self, verb: str, cells: Cells, indices: Any, programs: Programs) -> None:
        if math.prod(self._grid) > 1:
            writers, before = cells.writers[indices], cells.readers[indices]
            self._note_race(verb, cells, indices, programs, _others(writers, programs))
            cells.readers[indices] = programs
            shared = _others(before, programs) | (cells.readers[indices] != programs)
            cells.readers[indices[shared]] = _MANY

    def load(self, pointer: Tile, mask: Tile, other: Tile | None) -> Tile:
        cells = pointer.memory
        live, indices, programs = self._reach("reads", pointer, mask)
        self._note_reading("reads", cells, indices, programs)
        found = np.empty(live.shape, _register(cells.kind))
        if other is not None:
            found[...] = other.data
        elif not live.all():
            self._findings.undefined[self.site] = None
            found[...] = self._undefined
        found[live] = values = cells.values[indices]
        if "float" in cells.kind and not self._findings.met_nan and np.isnan(values).any():
            self._findings.met_nan.append(f"{self.site} reads cells of {cells.name}")
        return Tile(self, found, pointer.shape, cells.kind)

    def _write(self, cells: Cells, indices: Any) -> None:
        self._journal.append((cells, indices, cells.values[indices]))
        cells.stored_at.update([self.site] if self.site else [])

    def store(self, pointer: Tile, value: Tile, mask: Tile) -> None:
        cells = pointer.memory
        live, indices, programs = self._reach("writes", pointer, mask)
        values = _whole(value, len(live))[live].astype(cells.values.dtype)
        changes = cells.values[indices] != values
        others = _others(cells.writers[indices], programs) | _others(
            cells.readers[indices], programs
        )
        self._write(cells, indices)
        cells.values[indices], cells.writers[indices] = values, programs
        lost = (cells.writers[indices] != programs) & (cells.values[indices] != values)
        self._note_race("writes", cells, indices, programs, (others & changes) | lost)

    def atomic(self, op: str, pointer: Tile, mask: Tile, *operands: Tile) -> Tile:
        cells = pointer.memory
        live, indices, programs = self._reach("writes", pointer, mask)
        self._note_reading("updates", cells, indices, programs)
        self._write(cells, indices)
        values = [_whole(each, len(live))[live].astype(cells.values.dtype) for each in operands]
        before, found = np.empty(len(indices)), np.zeros(live.shape, _register(cells.kind))
        for turn in _turns(indices):
            before[turn] = old = cells.values[indices[turn]]
            new = values[-1][turn]
            if op == "compare and swap":
                new = np.where(old == values[0][turn], new, old)
            elif op != "swap":
                new = (_FOLDS.get(op) or getattr(np, op))(old, new)
            cells.values[indices[turn]] = new
        found[live] = before
        return Tile(self, found, pointer.shape, cells.kind)

    def _agreed(self, values: Any) -> Any:
        flat = values.reshape(len(values))
        if flat.min() != flat.max():
            raise _Divergence(flat)
        return flat[0]

    def truth(self, condition: Tile) -> bool:
        return bool(self._agreed(condition.data))

    def loop(
        self, start: Tile, stop: Tile, step: Tile, body: LoopBody, carried: list[Tile]
    ) -> list[Tile]:
        rounds = np.maximum(-((start.data.astype(int) - stop.data) // step.data), 0)
        index = self.cast(start, (start + stop + step).kind)
        for left in reversed(range(self._agreed(rounds))):
            before = self._findings.operations
            carried, index = body(index, carried), index + step
            self._spend(0, ahead=left * (self._findings.operations - before))
        return carried


def _padded(block: Tile, rank: int) -> Any:
    return block.data[(slice(None), *[None] * (rank - len(block.shape)))]


def _whole(block: Tile, programs: int) -> Any:
    return np.broadcast_to(block.data, (programs, *block.shape))


def _others(found: Programs, programs: Programs) -> Any:
    return (found != _NOBODY) & (found != programs)


def _turns(indices: Any) -> list[Any]:
    """Positions in `indices`, in groups within which no cell comes twice."""
    order = np.argsort(indices, kind="stable")
    ranks = np.arange(len(order)) - np.searchsorted(indices[order], indices[order])
    by_rank = order[np.argsort(ranks, kind="stable")]
    return np.split(by_rank, np.cumsum(np.bincount(ranks))[:-1])
