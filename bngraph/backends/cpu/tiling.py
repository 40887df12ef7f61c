"""Cuts a layout into tasks. The cut depends on shapes and caches, and never on the threads.

A task is a *chunk* of a line's slabs, and a *part* of their elements. A part is a range of
*pieces*, each so small that float32 adds it up well enough.
"""

from dataclasses import dataclass

from bngraph.backends.cpu.host import Host
from bngraph.backends.cpu.layout import LoopNest

# The most terms that one float32 lane adds before float64 takes over.
_TERMS = 64
# Across cells, the rows that are read side by side. More would outrun the hardware's prefetcher.
_ROWS_AT_ONCE = 16
# Along runs, a slab fits in the first cache, unless it would then be read in short bits.
_SLAB_BYTES, _BURST_BYTES = 16 << 10, 4 << 10
# Across cells, a slab narrower than this is not worth keeping in the cache.
_NARROWEST_SLAB = 128
_SMALL_TASK_BYTES, _TASK_BYTES, _ENOUGH_TASKS = 256 << 10, 1 << 20, 16
# A part's totals cost as much to start and merge as some tens of its elements.
_FEWEST_PER_PART = 128


def ceil_div(count: int, by: int) -> int:
    return -(-count // by)


def _evenly(count: int, most: int, multiple: int = 1) -> int:
    """The size of near-equal shares of `count`: a multiple, and at most `most` if one is."""
    units, limit = ceil_div(count, multiple), max(most // multiple, 1)
    return ceil_div(units, ceil_div(units, limit)) * multiple


@dataclass(frozen=True)
class CpuTiling:
    # In cells.
    slab: int
    chunk: int
    # A piece's extent.
    piece_rows: int
    piece_run: int
    pieces: int
    parts: int
    # Whether a slab stays in the core's cache from its first sweep to its last.
    resident: bool


def tiling_of(
    layout: LoopNest, host: Host, element_bytes: int, capacity: int, period: int, columns: bool
) -> CpuTiling:
    """A slab holds at most `capacity` cells, and a multiple of `period`."""
    cell_bytes = layout.cell_elements * element_bytes
    cells = layout.cells * layout.line_count
    fitting = host.core_cache_bytes // 2 // cell_bytes
    run = layout.run.length
    if layout.across:
        slab = min(fitting, max(cells // _ENOUGH_TASKS, 2 * _NARROWEST_SLAB))
        slab = slab if slab >= _NARROWEST_SLAB else capacity
        piece_run = min(run, _ROWS_AT_ONCE)
        piece_rows = _ROWS_AT_ONCE // piece_run
        multiple = period if period > 1 else host.lanes
    else:
        burst = ceil_div(_BURST_BYTES, run * element_bytes)
        slab = max(_SLAB_BYTES // cell_bytes, min(burst, fitting // 2, cells // _ENOUGH_TASKS))
        piece_run = _evenly(run, _TERMS * host.lanes, host.lanes)
        piece_rows = max(_TERMS // (piece_run // host.lanes + 2), 1)
        multiple = period
    chunk = slab = _evenly(layout.cells, min(slab, capacity), multiple)
    if columns:
        # Each chunk has sums of its own, which another kernel must add up.
        terms = min(max(cells // _ENOUGH_TASKS, _TERMS // 4), 2 * _TERMS)
        chunk = _evenly(layout.cells, terms * (host.lanes if layout.across else 1), slab)
    rows = layout.rows.length
    pieces = ceil_div(run, piece_run) * ceil_div(rows, piece_rows)
    pieces *= layout.cell_elements // (run * rows)
    resident = min(slab, layout.cells) <= fitting
    tasks = layout.line_count * ceil_div(layout.cells, chunk)
    parts = 1
    if (tasks < _ENOUGH_TASKS // 2 and cells * cell_bytes > 2 * _SMALL_TASK_BYTES) or (
        layout.across and not resident
    ):
        nbytes = min(chunk, layout.cells) * cell_bytes
        wanted = min(ceil_div(_ENOUGH_TASKS, tasks), ceil_div(nbytes, _SMALL_TASK_BYTES))
        wanted = max(wanted, nbytes // _TASK_BYTES)
        parts = max(min(wanted + wanted % 2, layout.cell_elements // _FEWEST_PER_PART, pieces), 1)
    return CpuTiling(slab, chunk, piece_rows, piece_run, pieces, parts, resident and parts == 1)
