"""The work that a kernel does once for each cell of a slab, all of it in float64."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from bngraph.backends.cpu.arithmetic import INSTRUCTIONS, Arithmetic
from bngraph.backends.cpu.function import LlvmFunction, Register
from bngraph.backends.cpu.layout import Addressing
from bngraph.backends.cpu.memory import Address
from bngraph.backends.cpu.values import DOUBLE, Type, Vector
from bngraph.graph.node import Node, walk
from bngraph.graph.primitives import REDUCTIONS
from bngraph.schedule.arrays import Storage
from bngraph.schedule.groups import Group, Round
from bngraph.schedule.precision import Precision
from bngraph.schedule.stages import Accumulator, Stage, part_total

CELL_LANES = 4
PARTIALS = "#partials"
# A slab's values lie on the stack, and some systems give a thread only half a megabyte of it.
_STACK_BYTES, _MOST_CELLS = 128 << 10, 1024


@dataclass(frozen=True)
class Variant:
    """All that a kernel is compiled for. Lengths and strides are not among it."""

    group: Group
    dtype: str
    lanes: int
    across: bool
    folded: bool
    line_loops: int
    plane_loops: int
    # Of every array. A load that has none is a Python number.
    dtypes: tuple[tuple[str, str], ...]
    access: tuple[tuple[str, Addressing], ...]

    @cached_property
    def precision(self) -> Precision:
        storage = {name: Storage(dtype, {}) for name, dtype in self.dtypes}
        return Precision(self.group, storage, self.dtype)


def slab_capacity(group: Group) -> int:
    values = len(group.accumulators)
    values += sum(len(group.coefficients(level)) for level in range(group.sweeps))
    return min(max(_STACK_BYTES // (8 * values + 16) // 16, 1) * 16, _MOST_CELLS)


def identity(accumulator: Accumulator) -> float:
    """A pivot is NaN until a value has been found for it."""
    return float("nan") if accumulator.op == "pivot" else REDUCTIONS[accumulator.op].identity


def combined(accumulator: Accumulator, left: Vector, right: Vector) -> Vector:
    return INSTRUCTIONS[REDUCTIONS[accumulator.op].combine](left, right)


class Slab:
    """`count` cells, from the cell `start` of a line whose arrays begin at `arrays`."""

    def __init__(
        self,
        function: LlvmFunction,
        group: Group,
        arrays: Mapping[str, Address],
        start: Vector,
        count: Vector,
    ) -> None:
        self.function, self.group, self.arrays = function, group, arrays
        self.start, self.count = start, count
        self.capacity = slab_capacity(group)
        self.totals = {each.total: self.scratch("float64") for each in group.accumulators}
        self._outer, self._inner = self.scratch("int64"), self.scratch("int64")
        self._number_cells()

    def scratch(self, dtype: str) -> Address:
        """One value for each cell. The padding keeps two of these out of one set of the cache."""
        return self.function.scratch(dtype, self.capacity + 16)

    def _number_cells(self) -> None:
        """The lanes past the last cell repeat it, so that they read no further."""
        function, period = self.function, self.function.word("length", "inner")
        outer, inner = (Register(function, each) for each in divmod(self.start, period))
        with function.loop(0, self.count + (CELL_LANES - 1)) as cell:
            (self._outer + cell).store(outer.get())
            (self._inner + cell).store(inner.get())
            following = inner.get() + (cell + 1 < self.count).to(cell.element)
            wraps = following.compare("==", period)
            outer.set(outer.get() + wraps.to(cell.element))
            inner.set(wraps.select(0, following))

    def cells(self, roots: Sequence[Node]) -> Iterator[tuple[Vector, list[Vector]]]:
        """A loop over vectors of cells, with the values of `roots` in each."""
        function = self.function
        with function.loop(0, self.count, CELL_LANES) as at:
            self._indices = [
                ((self._outer + at + lane).stored(), (self._inner + at + lane).stored())
                for lane in range(CELL_LANES)
            ]

            def given(node: Node, _: Type) -> Vector:
                if node in self.totals:
                    return (self.totals[node] + at).load(CELL_LANES)
                if node.op == "size":
                    return function.number("size", node).spread(CELL_LANES)
                name = self.group.loads[node]
                if name in self.arrays:
                    return self.arrays[name].gather(self._offsets(name))
                return function.number("given", name).spread(CELL_LANES)

            leaves = {node for node in walk(roots) if node.op in ("input", "size")}
            yield at, Arithmetic(function, CELL_LANES, leaves, given).values(roots)

    def _offsets(self, name: str) -> list[Vector]:
        coarse, fine = (self.function.word("stride", loop, name) for loop in ("outer", "inner"))
        return [outer * coarse + inner * fine for outer, inner in self._indices]

    def store_results(self) -> None:
        stores = self.group.cell_stores
        for _, values in self.cells([store.node for store in stores]):
            for store, value in zip(stores, values, strict=True):
                self.arrays[store.name].scatter(value, self._offsets(store.name))

    def reset(self, accumulators: Sequence[Accumulator]) -> None:
        with self.function.loop(0, self.count, CELL_LANES) as at:
            for each in accumulators:
                empty = self.function.constant(identity(each), DOUBLE, CELL_LANES)
                (self.totals[each.total] + at).store(empty)

    def exchange(self, level: int, slot: Callable[[Vector], Address], part: Vector) -> None:
        """Merges the parts' totals that the launch asks for, and leaves its own if it is to."""
        function, stage = self.function, self.group.stages[level]
        own = [self.totals[each.total] for each in stage.accumulators]
        pitch = function.word("pitch")
        with (
            function.loop(0, function.word("gathers", level)) as other,
            function.loop(0, self.count, CELL_LANES) as at,
        ):
            left = [(total + at).load(CELL_LANES) for total in own]
            right = [(slot(other) + pitch * k + at).load(CELL_LANES) for k in range(len(own))]
            for total, first, both in zip(
                own, right, self._merged(stage, left, right), strict=True
            ):
                (total + at).store((other > 0).select(both, first))
        with (
            function.when(function.word("leaves", level)),
            function.loop(0, self.count, CELL_LANES) as at,
        ):
            for k, total in enumerate(own):
                (slot(part) + pitch * k + at).store((total + at).load(CELL_LANES))

    def _merged(self, step: Stage | Round, left: list[Vector], right: list[Vector]) -> list[Vector]:
        if isinstance(step, Round):
            return list(map(combined, step.accumulators, left, right))
        parts = {part_total("left", at): value for at, value in enumerate(left)}
        parts |= {part_total("right", at): value for at, value in enumerate(right)}
        arithmetic = Arithmetic(self.function, left[0].width, parts, lambda node, _: parts[node])
        return arithmetic.values(step.merged)

    def run_round(self, step: Round) -> None:
        for at, values in self.cells([each.term for each in step.accumulators]):
            for each, value in zip(step.accumulators, values, strict=True):
                (self.totals[each.total] + at).store(value)
        self.merge_neighbours(step)

    def merge_neighbours(self, step: Stage | Round) -> None:
        """Gives all the cells of one step of the outer loop their common totals."""
        function, period = self.function, self.function.word("length", "inner")
        own = [self.totals[each.total] for each in step.accumulators]
        with function.loop(0, self.count, period) as first:
            running = [Register(function, (total + first).load(1)) for total in own]
            with function.loop(first + 1, first + period) as cell:
                left, right = [each.get() for each in running], [(t + cell).load(1) for t in own]
                for variable, both in zip(running, self._merged(step, left, right), strict=True):
                    variable.set(both)
            with function.loop(first, first + period) as cell:
                for total, variable in zip(own, running, strict=True):
                    (total + cell).store(variable.get())
