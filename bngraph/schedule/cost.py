"""Predicts a launch's time from its bytes, its waves of tiles, and the device's properties.

The constants are fitted to timings of a prototype of this kernel, with the same tilings, on an
H200. `tests/schedule/test_cost.py` holds that data and repeats the fit's check.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from bngraph.schedule.device import Device
from bngraph.schedule.launch import Launch
from bngraph.schedule.tiling import blocks_per_sm, folded_rows

_SECTOR_BYTES = 32


class Constants(NamedTuple):
    """Times are in microseconds."""

    launch: float = 1.5
    # The share of the datasheet's bandwidth that a stream reaches.
    streaming: float = 0.85
    # One SM's most, as a multiple of an even share of the bandwidth.
    sm_peak: float = 1.5
    # Bytes that each separate piece of memory costs beyond its length, linearly and squared.
    piece: float = 4.0
    short_piece: float = 800.0
    # The share of L2 that keeps data for a second read, and such a read's cost against DRAM's.
    cache_share: float = 0.4
    cache_cost: float = 0.4
    tile: float = 1.0
    fold: float = 0.1
    barrier: float = 1.0
    exchange: float = 0.05
    batch: float = 0.1
    # How well blocks on one SM hide each other's waits: the exponent of their number.
    overlap: float = 0.7


FITTED = Constants()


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
    stages: int
    # The totals that a thread merges within its block, and among the blocks at a barrier.
    folded: float
    exchanged: float
    # The round trips to memory that a thread waits out, one after another, in each tile.
    batches: int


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
        transfer += count * max(tiles, busiest) * moved / load.tiles / rate

    wait = k.tile + load.stages * k.fold * load.folded + k.batch * load.batches
    if load.exchanged:
        wait += load.stages * (k.barrier + k.exchange * load.exchanged)
    waiting = wait * (1 + (waves - 1) / float(sharing**k.overlap))
    # However much overlaps, a thread cannot beat the latency of its own loads.
    return k.launch + max(transfer + waiting, waves * (load.batches + 1) * _LATENCY)


_LATENCY = 0.5


def load_of(launch: Launch, sizes: Mapping[str, int], device: Device) -> Load:
    """`sizes` has the bytes of each array."""
    group, geometry, tiling, demands = launch.group, launch.geometry, launch.tiling, launch.demands
    shape, sweeps = tiling.shape, launch.sweeps
    first = sum(sizes[store.name] for store in group.element_stores if store.level in sweeps)
    again = 0.0
    for name, levels in group.readers.items():
        first += sizes[name] * (levels[0] in sweeps)
        again += sizes[name] * (launch.passes_over(name) - (levels[0] in sweeps))
    # The launch that reads the shares of column sums counts them again.
    columns = len(group.column_sums) * geometry.walk * geometry.vector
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
    batches = -(-streamed // demands.batch) * len(sweeps)
    return Load(
        first_bytes=first,
        again_bytes=again,
        piece_bytes=piece * geometry.item_bytes,
        tiles=tiling.tiles,
        blocks=tiling.blocks,
        blocks_per_sm=blocks_per_sm(shape.threads, tiling.shared_bytes, demands, device),
        stages=sum(level < len(group.stages) for level in sweeps),
        folded=entries / shape.threads + geometry.lanes - 1,
        exchanged=gathered if tiling.barrier else 0,
        batches=math.ceil(gathered / 4) if launch.phase == "merge" else batches,
    )
