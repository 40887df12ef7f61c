"""Predicts a launch's time from its bytes, its waves of tiles, and the device's properties.

The constants are fitted to timings of a prototype with the same tilings, on an H200.
`python -m tests.backends.cuda.planner.measured_plans` repeats the fit.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from bngraph.backends.cuda.planner.device import Device
from bngraph.backends.cuda.planner.launch import PlannedLaunch
from bngraph.backends.cuda.planner.tiling import blocks_per_sm, folded_rows
from bngraph.schedule.arrays import VECTOR_BYTES

_SECTOR_BYTES = 32
# Not fitted. An SM can issue 128 threads' instructions a cycle, at about 1.7 GHz, and with so few
# warps is taken to reach three quarters of that.
_INSTRUCTIONS_PER_MICROSECOND = 128 * 1700 * 0.75
_LATENCY = 0.5
# Where arithmetic takes about as long as memory, neither hides all of the other.
_UNHIDDEN = 0.6
# A second read counts on L2, which other work may take, so it must win by more than noise; and
# by more than the model's error, unless reading once would take more barriers.
_REREADING, NEEDLESS_REREADING = 1.03, 1.12


class Constants(NamedTuple):
    # The share of the datasheet's bandwidth that a stream reaches.
    streaming: float
    # One SM's most, as a multiple of an even share of the bandwidth.
    sm_peak: float
    # What each separate piece of memory costs beyond its length, in bytes and in bytes squared.
    piece: float
    short_piece: float
    # The share of L2 that keeps data for a second read, and such a read's cost against DRAM's.
    cache_share: float
    cache_cost: float
    # Microseconds of waiting: for each tile, which covers the launch, and for each of its stages.
    tile: float
    fold: float
    barrier: float
    exchange: float
    # Blocks that do not wait for each other hide each other's waits. These are the exponents of
    # how many such there are on the device, and on one SM.
    drift: float
    overlap: float


FITTED = Constants(
    streaming=0.836,
    sm_peak=3.27,
    piece=10.3,
    short_piece=594,
    cache_share=0.581,
    cache_cost=0.702,
    tile=3.45,
    fold=0.115,
    barrier=1.29,
    exchange=0.0442,
    drift=0.14,
    overlap=0.088,
)


@dataclass(frozen=True)
class Load:
    """One launch, as the model sees it."""

    # What crosses DRAM at the least, and what is read again because it did not stay on chip.
    first_bytes: float
    again_bytes: float
    piece_bytes: float
    tiles: int
    blocks: int
    blocks_per_sm: int
    # The blocks that wait for each other.
    together: int
    stages: int
    # The totals that a thread merges within its block, and among the blocks at a barrier.
    folded: float
    exchanged: float
    # The round trips to memory that a thread waits out, one after another, in each tile.
    batches: int
    # Those that park a tile: vectors under 16 bytes took about four to a trip in the prototype.
    opening_batches: int
    # Over all the threads of one tile.
    instructions: int
    # Whether a tile arrives while the one before it is at work.
    fetches_ahead: bool


def microseconds(load: Load, device: Device, k: Constants = FITTED) -> float:
    at_once = min(load.blocks, load.blocks_per_sm * device.sm_count)
    waves = -(-load.tiles // at_once)
    sharing = -(-at_once // device.sm_count)

    pending = load.again_bytes * at_once / load.tiles
    missed = max(1 - k.cache_share * device.l2_bytes / pending, 0) if pending else 0
    moved = load.first_bytes + load.again_bytes * (k.cache_cost + (1 - k.cache_cost) * missed)
    piece = max(load.piece_bytes, _SECTOR_BYTES)
    moved *= (1 + k.piece / piece + k.short_piece / piece**2) * piece / load.piece_bytes
    rate = device.bandwidth * k.streaming / 1e6
    # The last wave may leave SMs idle, and the busy ones cannot take up all of their bandwidth.
    last = load.tiles - (waves - 1) * at_once
    transfer = 0.0
    for count, tiles in ((waves - 1, at_once), (1, last)):
        busiest = -(-tiles // device.sm_count) * device.sm_count / k.sm_peak
        issuing = -(-tiles // device.sm_count) * load.instructions / _INSTRUCTIONS_PER_MICROSECOND
        moving = max(tiles, busiest) * moved / load.tiles / rate
        transfer += count * max(moving, issuing, _UNHIDDEN * (moving + issuing))

    wait = k.tile + load.stages * k.fold * load.folded + load.opening_batches * _LATENCY
    if load.exchanged:
        wait += load.stages * (k.barrier + k.exchange * load.exchanged)
    apart = max(at_once // load.together, 1)
    hiding = float(min(sharing, apart) ** k.overlap * min(apart, device.sm_count) ** k.drift)
    later = wait - (k.tile - _LATENCY if load.fetches_ahead else 0)
    waiting = wait + later * (waves - 1) / hiding
    # However much overlaps, a thread cannot beat the latency of its own loads.
    time = max(transfer + waiting, waves * (load.batches + 1) * _LATENCY)
    if load.again_bytes:
        time *= _REREADING if load.exchanged else NEEDLESS_REREADING
    return time


def load_of(launch: PlannedLaunch, sizes: Mapping[str, int], device: Device) -> Load:
    """`sizes` has the bytes of each array."""
    group, geometry, tiling, demands = launch.group, launch.geometry, launch.tiling, launch.demands
    shape, sweeps = tiling.shape, launch.sweeps
    first = sum(sizes[store.name] for store in group.element_stores if store.level in sweeps)
    again = 0.0
    for name, levels in group.readers.items():
        first += sizes[name] * (levels[0] in sweeps)
        # What ragged runs load beyond their ends lies in sectors that are fetched anyway.
        passes = launch.passes_over(name) / geometry.overread
        again += sizes[name] * round(passes - (levels[0] in sweeps), 9)
    # The launch that reads the shares of column sums counts them again.
    columns = len(group.column_sums) * geometry.walk * geometry.columns_per_step
    first += columns * tiling.blocks * demands.real_bytes

    if geometry.columns:
        whole_rows = tiling.slabs == 1 and geometry.run >= geometry.cells * geometry.width
        together = shape.slots * geometry.vector
        piece = together * shape.rows if whole_rows else min(together, geometry.run)
    else:
        piece = min(shape.rows * geometry.vector, geometry.run)
    entries = folded_rows(shape, geometry.columns) * shape.slots * geometry.lanes
    gathered = launch.parts * shape.slab_cells / shape.threads
    streamed = tiling.steps - (tiling.keep if launch.parked else 0)
    batches = sum(-(-streamed // demands.batches[level]) for level in sweeps)
    narrow = geometry.vector * geometry.item_bytes < VECTOR_BYTES
    return Load(
        first_bytes=first,
        again_bytes=again,
        piece_bytes=piece * geometry.item_bytes,
        tiles=tiling.tiles,
        blocks=tiling.blocks,
        blocks_per_sm=blocks_per_sm(shape.threads, tiling.shared_bytes, demands, device),
        together=tiling.parts if tiling.barrier else 1,
        stages=sum(level < len(group.stages) for level in sweeps),
        folded=entries / shape.threads + geometry.lanes - 1,
        exchanged=gathered if tiling.barrier else 0,
        instructions=tiling.steps * shape.threads * sum(demands.instructions[at] for at in sweeps),
        fetches_ahead=tiling.buffers > 1,
        opening_batches=-(-tiling.keep // 4) if narrow and launch.parked else 0,
        batches=math.ceil(gathered / 4) if launch.phase == "merge" else batches,
    )
