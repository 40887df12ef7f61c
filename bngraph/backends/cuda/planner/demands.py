"""What a group's kernel needs of registers, shared memory and instructions, whatever its sizes.

Register counts are estimates, set from ptxas's reports on the shipped rules.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from bngraph.backends.cuda.planner.geometry import Access, Geometry
from bngraph.graph.node import Node, walk
from bngraph.graph.primitives import PRIMITIVES
from bngraph.schedule.arrays import VECTOR_BYTES, Storage
from bngraph.schedule.groups import Group
from bngraph.schedule.precision import PART_BYTES, Precision
from bngraph.support.memo import remember

# Indices, addresses and per-cell inputs; and what 64-bit offsets add to them.
_BASE_REGISTERS, _WIDE_REGISTERS = 32, 24
# A ragged vector is located whenever it is touched, and tests each lane that it adds or stores.
_RAGGED_REGISTERS, _RAGGED_INSTRUCTIONS, _RAGGED_LANE_INSTRUCTIONS = 4, 40, 3
# The float32 instructions of the primitives that take more than one.
# A batch is unrolled. Past this size the arithmetic hides the loads, and NVRTC takes seconds.
_LONGEST_BATCH_INSTRUCTIONS = 768
# One vector's arithmetic past this size has too many temporaries for 64 registers.
_LONGEST_LIGHT_VECTOR = 384
# For each cap on registers, those that a batch of loads should fill, and the fewest that will do.
_IN_FLIGHT = {64: (20, 12), 128: (36, 12), 255: (36, 0)}
# What the estimate of a row that stays in registers may come to.
_MOST_HELD = 216
# The registers of one step's column sums. With more, a kernel spills even at one step.
_MOST_PER_STEP = 64
_LARGEST_BATCH, _RAGGED_BATCH, _COLUMN_BATCH = 8, 4, 2


@dataclass(frozen=True, eq=False)
class Demands:
    # Arrays that are loaded a batch of vectors ahead, and those of them that wait on chip, each
    # with the bytes of one vector, widest first.
    batched: tuple[str, ...]
    parked: Mapping[str, int]
    registers: int
    # For each sweep: the vectors in a batch, and about how many instructions each takes.
    batches: tuple[int, ...]
    instructions: tuple[int, ...]
    totals_bytes: tuple[int, ...]
    coefficient_bytes: int
    round_terms: int
    # The steps whose column sums a thread can hold, or 0 if there are none.
    column_steps: int
    real_bytes: int
    # Whether every thread of a row finishes its totals, so that none waits for an owner.
    rows: bool

    @property
    def parked_bytes(self) -> int:
        return sum(self.parked.values())

    @property
    def most_threads(self) -> int:
        return 512 if self.registers <= 128 else 256


class _SweepNeeds(NamedTuple):
    # Registers for the whole sweep, and for each vector of a batch.
    held: int
    per_vector: int
    instructions: int
    coefficient_bytes: int
    largest_batch: int

    def batch(self, cap: int) -> int:
        """The most vectors that it can load at once under `cap`; 0 if too few."""
        wanted, fewest = _IN_FLIGHT[cap]
        room = min(cap - self.held, max(wanted, self.per_vector))
        largest = _power_of_two(
            _LONGEST_BATCH_INSTRUCTIONS // self.instructions, self.largest_batch
        )
        batch = _power_of_two(room // self.per_vector, largest)
        enough = batch * self.per_vector >= fewest or batch == largest
        return batch if not fewest or (enough and batch * self.per_vector <= room) else 0


_needs: dict[object, tuple[Precision, Demands]] = {}


def needs_of(
    group: Group, geometry: Geometry, storage: Mapping[str, Storage], dtype: str
) -> tuple[Precision, Demands]:
    """They do not depend on sizes, so they are worked out once for each way to reach the arrays."""
    arrays = [
        (name, access, storage[name].dtype, storage[name].packing)
        for name, access in geometry.access.items()
        if name in storage
    ]
    key = group, dtype, geometry.family, geometry.vector, geometry.wide_index, *arrays
    if found := _needs.get(key):
        return found
    large = [name for node, name in group.loads.items() if node.axes == group.domain]
    large += [store.name for store in group.element_stores]
    # A float32 result of 16-bit data, as under autocast, is as accurate as one of float32 data.
    if dtype != "float64" and any(storage[n].dtype == "float32" for n in large if n in storage):
        dtype = "float32"
    precision = Precision(group, storage, dtype)
    return remember(_needs, key, (precision, _demands_of(group, geometry, precision, storage)))


def _demands_of(
    group: Group, geometry: Geometry, precision: Precision, storage: Mapping[str, Storage]
) -> Demands:
    full = {name for node, name in group.loads.items() if node.axes == group.domain}
    sizes = {
        n: _vector_bytes(storage[n], geometry.access[n], geometry.vector) for n in group.readers
    }
    # A wide vector of a small array comes from L1, just before it is used.
    batched = tuple(name for name in sizes if name in full or sizes[name] <= 8)
    parked = {
        name: sizes[name]
        for name in sorted(batched, key=lambda name: -sizes[name])
        if name in full and len(group.readers[name]) > 1 and geometry.access[name] == "vector"
    }
    held = _BASE_REGISTERS + _WIDE_REGISTERS * geometry.wide_index
    sweeps = [
        _sweep_needs(group, geometry, precision, level, sizes, batched, held)
        for level in range(group.sweeps)
    ]
    if group.column_sums:
        per_step = len(group.column_sums) * geometry.columns_per_step * precision.real_bytes // 4
        registers, column_steps = _column_registers(sweeps, per_step)
        batches = (min(column_steps, _COLUMN_BATCH),) * len(sweeps)
        if geometry.held:
            carried = _carried_values(group) * geometry.vector * precision.real_bytes // 4
            needed = max(sweep.held for sweep in sweeps) + geometry.held * (per_step + carried)
            registers, batched = 255, tuple(sizes)
            column_steps = geometry.held if needed <= _MOST_HELD else 0
    else:
        registers, column_steps = _register_cap(sweeps, geometry, precision), 0
        batches = tuple(sweep.batch(registers) for sweep in sweeps)
    published = max(sweep.coefficient_bytes for sweep in sweeps)
    return Demands(
        batched=batched,
        parked=parked,
        registers=registers,
        batches=batches,
        instructions=tuple(sweep.instructions for sweep in sweeps),
        totals_bytes=tuple(
            _padded_count(len(stage.accumulators)) * precision.real_bytes for stage in group.stages
        ),
        coefficient_bytes=-(-published // VECTOR_BYTES) * VECTOR_BYTES,
        round_terms=max((len(step.accumulators) for step in group.rounds), default=0),
        column_steps=column_steps,
        real_bytes=precision.real_bytes,
        # Threads would merge pivots in different orders, and so disagree in the last bits.
        rows=bool(column_steps) and not (geometry.columns or group.rounds or any(group.pivots)),
    )


def _sweep_needs(
    group: Group,
    geometry: Geometry,
    precision: Precision,
    level: int,
    sizes: Mapping[str, int],
    batched: tuple[str, ...],
    held: int,
) -> _SweepNeeds:
    vector, words = geometry.vector, precision.real_bytes // 4
    read = [name for name, levels in group.readers.items() if level in levels]
    written = [store.name for store in group.element_stores if store.level == level]
    scattered = [name for name in read + written if geometry.access[name] == "scattered"]
    # Each element that is loaded alone also needs an address.
    registers = {name: -(-sizes[name] // 4) + 2 * vector * (name in scattered) for name in read}

    cells = set(group.coefficients(level))
    computed = [n for n in walk(group.sweep_roots(level), cells) if n.args and n not in cells]
    operations, costs = len(computed), [_instructions_of(node, words) for node in computed]
    # The temporaries of the longest operation.
    held += max(costs, default=0) // (1 if precision.double else 3)
    totals = len(group.stages[level].accumulators) if level < len(group.stages) else 0
    copies = 2 if group.pivots[level] or not geometry.columns else 1
    published = sum(PART_BYTES[part] for _, part in precision.fields[level])
    held += geometry.lanes * (copies * totals * words + -(-published // 4))
    held += sum(registers[name] for name in read if name not in batched) + operations * words // 2
    per_element = sum(costs) + totals + len(read + written) // 2 + 10 * len(scattered)
    lane_tests = _RAGGED_LANE_INSTRUCTIONS * vector * (1 + len(written))
    edges = _RAGGED_INSTRUCTIONS + lane_tests if geometry.ragged else 0
    return _SweepNeeds(
        held=held + _RAGGED_REGISTERS * bool(edges),
        per_vector=max(sum(registers[name] for name in read if name in batched), 1),
        instructions=10 + 4 * len(read + written) + vector * per_element + edges,
        coefficient_bytes=published,
        largest_batch=_RAGGED_BATCH if geometry.ragged else _LARGEST_BATCH,
    )


def _instructions_of(node: Node, words: int) -> int:
    """A double's long operations take about four times a float's instructions."""
    exponent = node.args[-1].attr if node.op == "pow" and node.args[-1].op == "const" else None
    cost = PRIMITIVES[node.op].cost if node.op in PRIMITIVES else 1
    return 1 if cost == 1 or (exponent and exponent.denominator == 1) else cost * words**2


def _carried_values(group: Group) -> int:
    """For each element: the values that one sweep computes, and a later one needs again."""
    earlier: set[Node] = set()
    carried: set[Node] = set()
    for level in range(group.sweeps):
        cells = set(group.coefficients(level))
        nodes = set(walk(group.sweep_roots(level), cells | earlier))
        carried |= nodes & earlier
        earlier |= {node for node in nodes - cells if not node.axes <= group.kept}
    return len(carried)


def _register_cap(sweeps: list[_SweepNeeds], geometry: Geometry, precision: Precision) -> int:
    """The smallest under which every sweep has a useful batch."""
    if precision.double and geometry.vector > 4:  # 16-bit data, each lane of it in two registers
        return max(_IN_FLIGHT)
    # Folding a vector's lanes takes more than 64 registers, however light the sweeps are.
    light = geometry.lanes == 1 and all(s.instructions <= _LONGEST_LIGHT_VECTOR for s in sweeps)
    caps = [cap for cap in _IN_FLIGHT if cap > 64 or light]
    return next(cap for cap in caps if all(sweep.batch(cap) for sweep in sweeps))


def _column_registers(sweeps: list[_SweepNeeds], per_step: int) -> tuple[int, int]:
    """The cap on registers, and the steps whose column sums then fit: perhaps none."""
    taken = max(sweep.held + _COLUMN_BATCH * sweep.per_vector for sweep in sweeps)
    cap = 128 if taken + 4 * per_step <= 128 else 255
    return cap, _power_of_two((cap - taken) // per_step, 8) * (per_step <= _MOST_PER_STEP)


def _vector_bytes(array: Storage, access: Access, vector: int) -> int:
    one_load = access == "uniform" or (access == "vector" and array.packing > 1)
    return array.item_bytes * (1 if one_load else vector)


def _padded_count(fields: int) -> int:
    """Totals travel in aligned pieces of up to four, as in `bn::Totals`."""
    return fields if fields <= 2 else -(-fields // 4) * 4


def _power_of_two(at_most: int, limit: int) -> int:
    return min(1 << max(at_most, 1).bit_length() - 1, limit)
