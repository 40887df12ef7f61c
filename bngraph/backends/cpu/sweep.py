"""One sweep over a part of a slab's elements.

A sweep that has totals keeps them in registers, and so finishes one cell's piece, or that of one
vector of cells, before the next. One that only stores follows the order of memory.
"""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import NamedTuple

from bngraph.backends.cpu.elements import ElementArithmetic, low_part, wide_terms
from bngraph.backends.cpu.function import Register
from bngraph.backends.cpu.layout import element_arrays
from bngraph.backends.cpu.memory import LINE_BYTES, STREAM_ALIGNMENT, Address
from bngraph.backends.cpu.slab import CELL_LANES, Slab, Variant, combined, identity
from bngraph.backends.cpu.values import DOUBLE, FLOAT, TRUTH, Type, Vector
from bngraph.graph.node import ONE, Node
from bngraph.schedule.precision import Part
from bngraph.schedule.stages import Accumulator

_PAGE_BYTES = 4096


class Place(NamedTuple):
    """Where each array's element lies, and the index of its cell in the slab."""

    arrays: Mapping[str, Address]
    cell: Vector


class SweepPiece(NamedTuple):
    start: Place
    rows: Vector
    run: Vector


def _holds_nan(slot: Address) -> Vector:
    return slot.stored().is_nan()


class Sweep:
    def __init__(self, slab: Slab, variant: Variant, level: int, first_slab: Vector) -> None:
        self.slab, self.variant, self.level, self.first_slab = slab, variant, level, first_slab
        self.function, self.group = slab.function, slab.group
        group, self.access = slab.group, dict(variant.access)
        self.accumulators = group.stages[level].accumulators if level < len(group.stages) else ()
        self.stores = [store for store in group.element_stores if store.level == level]
        self.columns = [store for store in group.column_sums if store.level == level]
        self.loads = {node: group.loads[node] for node in group.element_loads(level)}
        self.coefficients = set(group.coefficients(level))
        self.wide = wide_terms(group, level) | variant.precision.wide[level]
        self.fields: dict[tuple[Node, Part], Address] = {}
        used = {*self.loads.values(), *(store.name for store in self.stores)}
        self.names = [name for name in element_arrays(group) if name in used]
        strided = any(self.access[name] == "strided" for name in self.names)
        self.widths = (4, 1) if strided else (variant.lanes, 4, 1)
        self.vector_loop = "inner" if variant.across else "run"

    def write(self, part: Vector) -> None:
        function = self.function
        publishing = function.gap()
        if self.accumulators:
            self.slab.reset(self.accumulators)
        lacking = Register(function, function.constant(1, TRUTH))
        for piece in self._pieces(part):
            if self.group.pivots[self.level]:
                with function.when(lacking.get()):
                    self._find_pivots(piece, lacking)
            if self.columns:
                with function.when(self.first_slab):
                    self._clear_columns(piece)
            if self.accumulators or self.columns:
                self._accumulate(piece)
            else:
                self._only_store(piece)
        self._settle_pivots()
        with publishing():
            self._publish()

    def _moved(self, place: Place, loop: str, steps: Vector) -> Place:
        arrays = dict(place.arrays)
        for name in arrays:
            # A column's sums are the same for all cells; across them, a vector has one to a lane.
            access = self.access.get(name, "dense")
            if name not in self.access and loop == "inner":
                continue
            if loop != self.vector_loop or access == "strided":
                arrays[name] += steps * self.function.word("stride", loop, name)
            elif access == "dense":
                arrays[name] += steps
        return Place(arrays, place.cell + steps if loop == "inner" else place.cell)

    def _pieces(self, part: Vector) -> Iterator[SweepPiece]:
        function, word = self.function, self.function.word
        names = [*self.names, *(store.name for store in self.columns)]
        line = Place({name: self.slab.arrays[name] for name in names}, function.constant(0))
        origin = Place(self._moved(line, "inner", self.slab.start).arrays, line.cell)
        first, last = (divmod(word("pieces") * p, word("parts"))[0] for p in (part, part + 1))
        with function.loop(first, last) as index:
            place, extents = origin, []
            for loop in ("run", "rows"):
                index, position = divmod(index, word("pieces", loop))
                start = position * word("piece", loop)
                extents.append((word("length", loop) - start).at_most(word("piece", loop)))
                place = self._moved(place, loop, start)
            for loop in (f"plane{k}" for k in reversed(range(self.variant.plane_loops))):
                index, position = divmod(index, word("length", loop))
                place = self._moved(place, loop, position)
            yield SweepPiece(place, extents[1], extents[0])

    def _steps(self, place: Place, loop: str, count: Vector) -> Iterator[Place]:
        with self.function.loop(0, count) as index:
            yield self._moved(place, loop, index)

    def _vectors(self, place: Place, start: Vector, stop: Vector) -> Iterator[tuple[Place, int]]:
        for index, width in self.function.vectors(start, stop, self.widths):
            yield self._moved(place, self.vector_loop, index), width

    def _per_cell(self, values: Address, place: Place, width: int) -> Vector:
        at = values + place.cell
        return at.load(width) if self.variant.across else at.load(1).spread(width)

    def _field(self, node: Node, part: Part, place: Place, width: int) -> Vector:
        if (node, part) not in self.fields:
            self.fields[node, part] = self.slab.scratch("float64" if part == "whole" else "float32")
        return self._per_cell(self.fields[node, part], place, width)

    def _publish(self) -> None:
        """Works out, for every cell, the values that the sweep turned out to read."""
        if self.fields:
            for at, values in self.slab.cells([node for node, _ in self.fields]):
                for ((_, part), field), value in zip(self.fields.items(), values, strict=True):
                    (field + at).store(low_part(value.to(DOUBLE)) if part == "low" else value)

    def _lane_offsets(self, name: str, width: int) -> list[Vector]:
        stride = self.function.word("stride", self.vector_loop, name)
        return [stride * lane for lane in range(width)]

    def _arithmetic(self, place: Place, width: int) -> ElementArithmetic:
        def given(node: Node, element: Type) -> Vector:
            if node in self.coefficients:
                return self._field(node, "whole" if element is DOUBLE else "high", place, width)
            if node not in self.loads:
                return self._per_cell(self.slab.totals[node], place, width)
            name = self.loads[node]
            at, access = place.arrays[name], self.access[name]
            if access == "strided":
                return at.gather(self._lane_offsets(name, width))
            return at.load(width) if access == "dense" else at.load(1).spread(width)

        def low(node: Node) -> Vector | None:
            return self._field(node, "low", place, width) if node in self.coefficients else None

        leaves = {*self.coefficients, *self.loads, *self.group.pivots[self.level]}
        return ElementArithmetic(
            self.function, width, leaves, given, low, self.variant, self.level, self.wide
        )

    def _find_pivots(self, piece: SweepPiece, lacking: Register) -> None:
        """A cell's pivot is its first value where the gate holds."""
        function = self.function
        lacking.set(function.constant(0, TRUTH))
        for each in (each for each in self.accumulators if each.op == "pivot"):
            for cell in self._steps(piece.start, "inner", self.slab.count):
                slot = self.slab.totals[each.total] + cell.cell
                missing = partial(_holds_nan, slot)
                with (
                    function.when(missing()),
                    function.loop(0, piece.rows, going=missing) as row,
                    function.loop(0, piece.run, going=missing) as step,
                ):
                    place = self._moved(self._moved(cell, "rows", row), "run", step)
                    arithmetic = self._arithmetic(place, 1)
                    (value,) = arithmetic.values([each.term])
                    gate = arithmetic.value(each.gate, TRUTH)
                    slot.store(gate.select(value.to(DOUBLE), identity(each)))
                lacking.set(lacking.get() | missing())

    def _settle_pivots(self) -> None:
        for each in self.accumulators:
            if each.op == "pivot" and each.gate is not ONE:
                with self.function.loop(0, self.slab.count, CELL_LANES) as at:
                    slot = self.slab.totals[each.total] + at
                    found = slot.load(CELL_LANES)
                    slot.store(found.is_nan().select(0, found))

    def _clear_columns(self, piece: SweepPiece) -> None:
        count = piece.run * self.variant.lanes if self.variant.across else piece.run
        for row in self._steps(piece.start, "rows", piece.rows):
            for index, width in self.function.vectors(
                count.like(0), count, (self.variant.lanes, 1)
            ):
                for store in self.columns:
                    share = row.arrays[store.name] + index
                    share.store(self.function.constant(0, share.element, width))

    def _accumulate(self, piece: SweepPiece) -> None:
        zero = self.function.constant(0)
        if self.variant.across:
            for cells, width in self._vectors(piece.start, zero, self.slab.count):
                running = self._running(width)
                for row in self._steps(cells, "rows", piece.rows):
                    for place in self._steps(row, "run", piece.run):
                        self._visit(place, width, running)
                self._add_up(running, piece, cells, width)
        else:
            for cell in self._steps(piece.start, "inner", self.slab.count):
                running = self._running(self.widths[0])
                for row in self._steps(cell, "rows", piece.rows):
                    for place, width in self._vectors(row, zero, piece.run):
                        self._visit(place, width, running)
                self._add_up(running, piece, cell, 1)

    def _running(self, width: int) -> dict[Accumulator, Register]:
        running = {}
        for each in self.accumulators:
            if each.op != "pivot" and not (each.op == "sum" and each.term is ONE):
                narrow = each.op in ("sum", "max") and each.term not in self.wide
                element = FLOAT if narrow and not self.variant.precision.double else DOUBLE
                empty = self.function.constant(identity(each), element, width)
                running[each] = Register(self.function, empty)
        return running

    def _add_up(
        self, running: Mapping[Accumulator, Register], piece: SweepPiece, place: Place, width: int
    ) -> None:
        for each in (each for each in self.accumulators if each.op != "pivot"):
            if each in running:
                value = running[each].get().to(DOUBLE)
            else:
                value = (piece.rows * piece.run).to(DOUBLE).spread(width)
            while value.width > width:
                half = value.width // 2
                value = combined(each, value.lanes(range(half)), value.lanes(range(half, 2 * half)))
            total = self.slab.totals[each.total] + place.cell
            total.store(combined(each, total.load(width), value))

    def _only_store(self, piece: SweepPiece) -> None:
        across, count = self.variant.across, self.slab.count
        for row in self._steps(piece.start, "rows", piece.rows):
            for line in self._steps(row, *(("run", piece.run) if across else ("inner", count))):
                length = count if across else piece.run
                (head, lead), streams = self._alignment(line, length)
                with self.function.loop(
                    lead.compare("==", 0).select(2, head.like(0)), 3
                ) as stretch:
                    start = (stretch > 1).select(lead, (stretch > 0).select(head, 0))
                    stop = (stretch > 1).select(length, (stretch > 0).select(lead, head))
                    for place, width in self._vectors(line, start, stop):
                        self._visit(place, width, {}, streams)

    def _streamed(self) -> list[str]:
        """The results that may bypass the cache: those as wide as the widest."""
        sizes = {s.name: self.slab.arrays[s.name].item_bytes for s in self.stores}
        dense = all(self.access[name] == "dense" for name in sizes) and len(self.widths) > 2
        return [name for name in sizes if dense and sizes[name] == max(sizes.values())]

    def _alignment(self, place: Place, length: Vector) -> tuple[list[Vector], Vector]:
        """The elements before the first aligned vector and cache line, and whether to stream.

        A streamed line that two steps share may be sent to memory half filled, which is slow.
        """
        arrays = [place.arrays[name] for name in self._streamed()]
        if not arrays:
            return [length.like(0)] * 2, self.function.constant(0, TRUTH)
        size, first = arrays[0].item_bytes, arrays[0].number()
        mask, streams = STREAM_ALIGNMENT - 1, self.function.word("streams").to(TRUTH)
        for other in arrays[1:]:
            streams &= (other.number() - first & mask).compare("==", 0)
        # A load waits for a recent streamed store to the same place in any page, for longer if a
        # step fills only part of a line. Arrays that were allocated in a row often lie just so.
        shadow = 2 * LINE_BYTES if size * self.variant.lanes >= LINE_BYTES else 16 * LINE_BYTES
        for name in self._dense_loads():
            if place.arrays[name].item_bytes == size:
                for each in arrays:
                    behind = each.number() - place.arrays[name].number() - 1 & _PAGE_BYTES - 1
                    streams &= behind.compare(">=", shadow)
        heads = ((-first & each) >> size.bit_length() - 1 for each in (mask, LINE_BYTES - 1))
        return [streams.select(head.at_most(length), 0) for head in heads], streams

    def _visit(
        self,
        place: Place,
        width: int,
        running: Mapping[Accumulator, Register],
        streams: Vector | None = None,
    ) -> None:
        function, arithmetic = self.function, self._arithmetic(place, width)
        if width == self.variant.lanes:
            self._prefetch(place)
        for each, variable in running.items():
            total = variable.get()
            if each.op == "sum" and total.width == width:
                variable.set(arithmetic.plus(total, each.term))
            else:
                term = arithmetic.value(each.term, total.element)
                variable.set(combined(each, total, term.padded(total.width, identity(each))))
        for store in self.columns:
            share = place.arrays[store.name]
            share.store(arithmetic.plus(share.load(width), store.node))
        values = arithmetic.values(store.node for store in self.stores)
        for store, value in zip(self.stores, values, strict=True):
            at = place.arrays[store.name]
            if self.access[store.name] != "dense":
                at.scatter(value, self._lane_offsets(store.name, width))
            elif streams and store.name in self._streamed():
                with function.builder.if_else(streams.raw) as (streaming, caching):
                    with streaming:
                        at.stream(value)
                    with caching:
                        at.store(value)
            else:
                at.store(value)

    def _prefetch(self, place: Place) -> None:
        # Along runs it may be a slab ahead, and would push this one out of the first cache.
        cache = 1 if self.variant.across else 2
        for name in self._dense_loads():
            (place.arrays[name] + self.function.word("ahead", self.level, name)).prefetch(cache)

    def _dense_loads(self) -> list[str]:
        large = (name for node, name in self.loads.items() if node.axes == self.group.domain)
        return [name for name in large if self.access[name] == "dense"]
