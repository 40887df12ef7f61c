"""The ways to cut a group's cells and elements into tiles, one for each block at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from bngraph.backends.cuda.planner.demands import Demands
from bngraph.backends.cuda.planner.device import Device
from bngraph.backends.cuda.planner.geometry import Geometry
from bngraph.schedule.arrays import VECTOR_BYTES

WARP = 32
_REGISTERS_PER_SM = 65536
_RESERVED_SHARED = 1024  # what the driver keeps of each block's shared memory
# A float32 total takes at most about this many additions, which bounds its rounding error.
_LONGEST_WALK = 2048
_MOST_BLOCKS = 1 << 20
# No tiling with fewer has been timed, and latency is hard to hide with them.
_FEWEST_THREADS_PER_SM = 480
# Threads that read neighbouring vectors. On an H200, two took nearly twice as long as eight.
_FEWEST_SIDE_BY_SIDE = 4


class SharedLayout(NamedTuple):
    """Byte offsets into a block's shared memory. Parked vectors come last."""

    totals: int
    totals_stride: int
    coefficients: int
    terms: int
    parked: int


class BlockShape(NamedTuple):
    """A *slab* is `slab_cells` cells. Its threads are `slots` across and `rows` along the walk."""

    slab_cells: int
    slots: int
    rows: int

    @property
    def threads(self) -> int:
        return ceil_to(max(self.slots * self.rows, self.slab_cells), WARP)


@dataclass(frozen=True)
class Tiling:
    """`parts` blocks share a slab. Each thread takes `steps` vectors and parks the first `keep`.

    With `barrier`, the parts meet inside one cooperative launch. Otherwise, if there are several,
    each sweep and each merge of their totals is a launch of its own.
    """

    shape: BlockShape
    slabs: int
    parts: int
    steps: int
    keep: int
    blocks: int
    barrier: bool
    layout: SharedLayout
    shared_bytes: int
    buffers: int = 1

    @property
    def tiles(self) -> int:
        return self.slabs * self.parts


def ceil_to(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def folded_rows(shape: BlockShape, columns: bool) -> int:
    """The totals left for each slot, once shuffles have merged those within a warp."""
    if not columns:
        return -(-shape.rows // WARP)
    return shape.threads // WARP if WARP % shape.slots == 0 else shape.rows


def parked_threads(shape: BlockShape) -> int:
    """The slots in each step of parked vectors, rounded up so that every piece stays aligned."""
    return ceil_to(shape.slots * shape.rows, VECTOR_BYTES)


def shared_layout(
    shape: BlockShape, geometry: Geometry, demands: Demands, sweeps: bool = True
) -> SharedLayout:
    totals = max(demands.totals_bytes, default=0)
    entries = (folded_rows(shape, geometry.columns) * shape.slots + 1) * geometry.lanes
    scratch = entries * totals * sweeps
    if demands.column_steps:
        sums = shape.threads * geometry.columns_per_step * demands.real_bytes
        scratch = max(2 * ceil_to(scratch, VECTOR_BYTES) if demands.rows else scratch, sums)
    start = ceil_to(scratch, VECTOR_BYTES)
    stride = ceil_to(shape.slab_cells * totals, VECTOR_BYTES)
    coefficients = start + stride * len(demands.totals_bytes)
    terms = coefficients + (shape.slab_cells + shape.slab_cells // 8) * demands.coefficient_bytes
    parked = ceil_to(terms + shape.slab_cells * demands.round_terms * 8, VECTOR_BYTES)
    return SharedLayout(start, stride, coefficients, terms, parked)


def merge_tiling(geometry: Geometry, demands: Demands) -> Tiling:
    """For the launch that merges the parts' totals: a warp for each cell, where it can be."""
    cells = geometry.interleaved or ceil_to(4, geometry.nested)
    rows = min(WARP, 1 << (demands.most_threads // cells).bit_length() - 1)
    shape = BlockShape(cells, cells, rows)
    layout = shared_layout(shape, geometry, demands, sweeps=False)
    slabs = -(-geometry.cells // cells)
    return Tiling(shape, slabs, 1, 0, 0, min(slabs, _MOST_BLOCKS), False, layout, layout.parked)


def blocks_per_sm(threads: int, shared_bytes: int, demands: Demands, device: Device) -> int:
    room = min(_REGISTERS_PER_SM // ceil_to(demands.registers, 8), device.threads_per_sm)
    shared = ceil_to(shared_bytes + _RESERVED_SHARED, 128)
    return min(room // threads, device.shared_per_sm // shared, 8)


def _block_shapes(geometry: Geometry, threads: int) -> Iterator[BlockShape]:
    if not geometry.columns:
        for rows in (1 << power for power in range(threads.bit_length())):
            cells = min(threads // rows // geometry.nested * geometry.nested, geometry.cells)
            while geometry.bands > 1 and geometry.cells // geometry.bands % cells:
                cells -= 1
            if cells and rows < 2 * max(geometry.walk, 1):
                yield BlockShape(cells, cells, rows)
        return
    whole_vectors = geometry.vector // math.gcd(geometry.vector, geometry.width)
    cells = geometry.interleaved or math.lcm(whole_vectors, geometry.nested)
    while cells <= threads and (slots := cells * geometry.width // geometry.vector) <= threads:
        yield BlockShape(cells, slots, min(threads // slots, geometry.walk))
        # A warp across is the widest that was timed. Wider slabs only serve to fill a block.
        wide = slots >= WARP and slots * geometry.walk >= threads
        if wide or cells >= geometry.cells or geometry.interleaved:
            return
        cells = min(2 * cells, geometry.cells)


def tilings(
    geometry: Geometry, demands: Demands, device: Device, only: BlockShape | None = None
) -> Iterator[Tiling]:
    """Every tiling worth comparing. There are none if a small reduction outgrows a block."""
    sizes = [threads for threads in (512, 256, 128) if threads <= demands.most_threads]
    shapes = dict.fromkeys(s for threads in sizes for s in _block_shapes(geometry, threads))
    side_by_side = {shape: shape.slots if geometry.columns else shape.rows for shape in shapes}
    fewest = min(max(side_by_side.values(), default=0), _FEWEST_SIDE_BY_SIDE)
    wanted = [shape for shape in shapes if side_by_side[shape] >= fewest]
    for shape in [only] if only and only in wanted else wanted:
        layout = shared_layout(shape, geometry, demands)
        most = blocks_per_sm(shape.threads, layout.parked, demands, device)
        for per_sm in dict.fromkeys((most, most * 3 // 4, most // 2)):
            if per_sm and (per_sm == most or per_sm * shape.threads >= _FEWEST_THREADS_PER_SM):
                share = (device.shared_per_sm // per_sm - _RESERVED_SHARED) // 128 * 128
                room = min(share, device.shared_per_block) - layout.parked
                if room >= 0:
                    yield from _divisions(geometry, demands, device, shape, layout, room, per_sm)


def _divisions(
    geometry: Geometry,
    demands: Demands,
    device: Device,
    shape: BlockShape,
    layout: SharedLayout,
    room: int,
    per_sm: int,
) -> Iterator[Tiling]:
    resident, meeting = per_sm * device.sm_count, per_sm * (device.sm_count - device.reserved_sms)
    slabs = -(-geometry.cells // shape.slab_cells)
    alone = -(-geometry.walk // shape.rows)
    step_bytes = parked_threads(shape) * demands.parked_bytes
    fits = room // step_bytes if step_bytes else 0

    def tiling(wanted: int, barrier: bool) -> Tiling:
        steps = -(-alone // wanted)
        parts = -(-alone // steps) if steps else 1
        barrier &= parts > 1
        keep = min(fits, steps) if barrier or parts == 1 else 0
        if barrier:
            blocks = min(slabs, meeting // parts) * parts
        else:
            blocks = min(slabs, resident if keep else max(_MOST_BLOCKS // parts, 1)) * parts
        shared = layout.parked + keep * step_bytes
        return Tiling(shape, slabs, parts, steps, keep, blocks, barrier, layout, shared)

    if geometry.held:
        whole = (
            shape.rows * geometry.held == geometry.walk and geometry.cells % shape.slab_cells == 0
        )
        busy = shape.threads == shape.slots * shape.rows
        if not (demands.rows and whole and busy and 2 * alone <= fits):
            return
    if demands.column_steps:
        bands = geometry.bands
        within_bands = bands == 1 or geometry.cells // bands % shape.slab_cells == 0
        if within_bands and alone <= demands.column_steps and (alone <= fits or not step_bytes):
            in_band = slabs // bands
            fewest = -(-in_band * geometry.lanes // _LONGEST_WALK)
            blocks = bands * min(in_band, max(resident // bands, fewest))
            # Registers keep these tiles small, which often leaves room to fetch the next one early.
            buffers = 2 if 2 * alone <= fits else 1
            shared = layout.parked + buffers * alone * step_bytes
            yield Tiling(shape, slabs, 1, alone, alone, blocks, False, layout, shared, buffers)
        return
    fewest = max(-(-alone // _LONGEST_WALK), 1)
    if not geometry.columns and shape.slab_cells >= 2 * geometry.nested:
        # Blocks need not share these cells: a slab of half as many would do as well.
        if fewest == 1:
            yield tiling(1, barrier=False)
        return
    filling = max(resident // slabs, fewest)
    for parts in dict.fromkeys((fewest, filling, max(2 * resident // slabs, fewest))):
        yield tiling(parts, barrier=False)
    if demands.totals_bytes and device.cooperative and meeting > 1:
        # Just enough parts to hold a slab on chip; as many waves, with every SM at work; and half
        # as many waves, with the rest read again.
        holding = -(-alone // fits) if fits else max(meeting // slabs, fewest)
        waves = -(-slabs // max(meeting // max(holding, 1), 1))
        even, halved = (meeting // -(-slabs // count) for count in (waves, max(waves // 2, 1)))
        for parts in dict.fromkeys((holding, even, halved)):
            if max(fewest, 2) <= parts <= meeting:
                yield tiling(parts, barrier=True)
