"""The CPU kernels of a call: a value made from shapes, strides, dtypes and a host."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from bngraph.backends.cpu.host import Host
from bngraph.backends.cpu.layout import LoopNest, NestLevel, element_arrays, layout_of
from bngraph.backends.cpu.memory import STREAM_ALIGNMENT
from bngraph.backends.cpu.slab import CELL_LANES, PARTIALS, Variant, slab_capacity
from bngraph.backends.cpu.stashing import stashing_in, storing_last
from bngraph.backends.cpu.tiling import CpuTiling, ceil_div, tiling_of
from bngraph.graph.node import walk
from bngraph.schedule.arrays import Call, dense_storage, temporaries_of
from bngraph.schedule.fusion import Fusions, fuse
from bngraph.schedule.groups import Group, Schedule
from bngraph.schedule.traffic import ByteCounts

Words: TypeAlias = dict[Any, float]

# Best first. The last suits any order in memory.
_FUSIONS = (
    Fusions(nested=True, columns=True, partial_columns=True),
    Fusions(nested=True, columns=True),
    Fusions(columns=True),
    Fusions(),
)
# How far the prefetches of all large inputs together run ahead of a sweep.
_PREFETCH_BYTES = 4 << 10
# Results go past the cache once the next layer could not find them there.
_STREAM_BYTES, _SHORTEST_STREAM_BYTES = 8 << 20, 512


class CpuLaunch(NamedTuple):
    tasks: int
    # About how many bytes it moves, which decides whether threads are worth waking.
    nbytes: int
    # A word that is missing is zero.
    words: Words


@dataclass(frozen=True, eq=False)
class CpuKernel:
    variant: Variant
    layout: LoopNest
    tiling: CpuTiling
    launches: tuple[CpuLaunch, ...]
    # An array counts again in each sweep that cannot find it in a cache.
    traffic: ByteCounts

    @property
    def kind(self) -> str:
        return "across cells" if self.layout.across else "along runs"


@dataclass(frozen=True, eq=False)
class CpuPlan:
    call: Call
    host: Host
    schedule: Schedule
    kernels: tuple[CpuKernel, ...]
    # The bytes of each array that lives only for the call.
    workspace: Mapping[str, int]


def plan_cpu(call: Call, host: Host) -> CpuPlan:
    if not all(map(all, call.lengths.values())):
        return CpuPlan(call, host, Schedule((), {}), (), {})
    plans = (_Planner(call, host, fuse(call.program, fusions)).plan() for fusions in _FUSIONS)
    return next(plan for plan in plans if plan)


class _Planner:
    def __init__(self, call: Call, host: Host, schedule: Schedule) -> None:
        self.call, self.host, self.schedule = call, host, schedule
        self.storage, self.lengths = dict(call.storage), dict(call.lengths)
        self.partials = 0

    def plan(self) -> CpuPlan | None:
        kernels = []
        for fused in self.schedule.groups:
            self.storage |= temporaries_of(fused, self.schedule, self.storage, self.lengths)
            group = self.rearranged(storing_last(fused))
            layout = layout_of(group, self.storage, self.lengths)
            period = layout.inner.length if layout and (group.rounds or layout.folded) else 1
            if layout is None or period > slab_capacity(group):
                return None
            kernels.append(self.kernel(group, layout, period))
        workspace = {name: self.nbytes(name) for name in self.schedule.temporaries}
        workspace[PARTIALS] = 8 * self.partials
        return CpuPlan(self.call, self.host, self.schedule, tuple(kernels), workspace)

    def rearranged(self, group: Group) -> Group:
        """Only a result as wide as the arithmetic can hold a value without rounding it."""
        real = "float64" if self.call.dtype == "float64" or not group.full_size else "float32"
        for store in group.element_stores:
            if store.name not in self.call.program.given and self.storage[store.name].dtype == real:
                return stashing_in(group, store.name)
        return group

    def nbytes(self, name: str) -> int:
        return self.storage[name].nbytes(self.lengths)

    def kernel(self, group: Group, layout: LoopNest, period: int) -> CpuKernel:
        large = [n for node, n in group.loads.items() if node.axes == group.domain]
        large = [n for n in large if n in group.readers] or element_arrays(group)
        element_bytes = sum(self.storage[name].item_bytes for name in large) or 1
        columns = bool(group.column_sums)
        tiling = tiling_of(layout, self.host, element_bytes, slab_capacity(group), period, columns)
        words = self.loop_words(layout, tiling) | self.place_shares(group, layout, tiling)
        words |= self.hints(group, layout, tiling, element_bytes)
        roots = [node for level in range(group.sweeps) for node in group.coefficients(level)]
        roots += [each.term for step in group.rounds for each in step.accumulators]
        for node in walk([*roots, *(store.node for store in group.cell_stores)]):
            if node.op == "size":
                words["size", node] = float(
                    math.prod(math.prod(self.lengths[a]) for a in node.attr)
                )
        names = [*layout.run.strides, *(store.name for store in group.column_sums)]
        variant = Variant(
            group,
            self.call.dtype,
            self.host.lanes,
            layout.across,
            layout.folded,
            len(layout.lines),
            len(layout.planes),
            dtypes=tuple((name, self.storage[name].dtype) for name in names),
            access=tuple((name, layout.access(name)) for name in element_arrays(group)),
        )
        nbytes = layout.line_count * layout.cells * layout.cell_elements * element_bytes
        launches = tuple(self.launches(group, layout, tiling, nbytes, words))
        slab_bytes = nbytes * tiling.slab // (layout.line_count * layout.cells)
        stays = tiling.parts == 1 and slab_bytes <= self.host.shared_cache_bytes // 4
        sweeps = {n: len(group.readers[n]) for n in large if n in group.readers and not stays}
        stashes = {store.name for store in group.element_stores} - self.call.program.given.keys()
        traffic = ByteCounts(
            {
                n: self.nbytes(n) * sweeps.get(n, 1)
                for n in group.loads.values()
                if n in self.storage and not (stays and n in stashes)
            },
            {store.name: self.nbytes(store.name) for store in group.stores},
        )
        return CpuKernel(variant, layout, tiling, launches, traffic)

    def loop_words(self, layout: LoopNest, tiling: CpuTiling) -> Words:
        loops = {"outer": layout.outer, "inner": layout.inner, **_element_loops(layout)}
        loops |= {f"line{k}": loop for k, loop in enumerate(layout.lines)}
        chunks = ceil_div(layout.cells, tiling.chunk)
        words: Words = {
            ("cells",): layout.cells,
            ("slab",): tiling.slab,
            ("slabs",): ceil_div(layout.cells, tiling.slab),
            ("chunk",): tiling.chunk,
            ("chunks",): chunks,
            ("owners",): chunks * layout.line_count,
            ("parts",): tiling.parts,
            ("pieces",): tiling.pieces,
        }
        for key, loop in loops.items():
            words["length", key] = loop.length
            words |= {("stride", key, name): stride for name, stride in loop.strides.items()}
        for key, extent in (("rows", tiling.piece_rows), ("run", tiling.piece_run)):
            words["piece", key], words["pieces", key] = extent, ceil_div(loops[key].length, extent)
        return words

    def place_shares(self, group: Group, layout: LoopNest, tiling: CpuTiling) -> Words:
        """Each chunk has a dense array of column sums; across cells, one for each lane."""
        if not group.column_sums:
            return {}
        axis, elements = group.share_axis, _element_loops(layout)
        shares = [ceil_div(layout.cells, tiling.chunk), self.host.lanes if layout.across else 1]
        dims = []
        for loop in layout.lines:
            if loop.dims and loop.dims[0][0] in group.column_axes:
                dims.append((axis, len(shares)))
                shares.append(loop.length)
            else:
                dims += loop.dims
        dims += [(axis, 0), *(dim for loop in elements.values() for dim in loop.dims), (axis, 1)]
        self.lengths[axis] = tuple(shares)
        dtype = "float64" if self.call.dtype == "float64" or not group.full_size else "float32"
        storage = dense_storage(dims, self.lengths, dtype)
        words: Words = {("share",): storage.strides[axis, 0]}
        for store in group.column_sums:
            self.storage[store.name] = storage
            for key, loop in elements.items():
                words["stride", key, store.name] = storage.strides[(loop.dims or [(axis, 1)])[-1]]
        return words

    def hints(self, group: Group, layout: LoopNest, tiling: CpuTiling, element_bytes: int) -> Words:
        """How far ahead each sweep prefetches, and whether results bypass the cache."""
        words: Words = {}
        near = _PREFETCH_BYTES // element_bytes
        for name, levels in group.readers.items():
            piece = tiling.piece_run * layout.run.strides[name] if layout.across else 0
            words |= {("ahead", level, name): max(piece, near) for level in levels}
            if tiling.resident and len(levels) > 1 and not layout.across:
                # The last sweep finds its slab in the cache, and fetches the next as it writes.
                # Short rows with column sums spend most of their time before it.
                fetching = levels if group.column_sums and tiling.slab > 1 else [max(levels)]
                slab = tiling.slab * layout.inner.strides[name]
                words |= {("ahead", level, name): max(slab, near) for level in fetching}
        kept = {*self.call.program.given, *self.schedule.temporaries, *group.readers}
        new = [store.name for store in group.element_stores if store.name not in kept]
        if new and len(new) == len(group.element_stores):
            large = sum(map(self.nbytes, new)) > min(
                self.host.shared_cache_bytes // 2, _STREAM_BYTES
            )
            words["streams",] = large and all(
                self.has_long_stretches(n, layout, tiling) for n in new
            )
        return words

    def has_long_stretches(self, name: str, layout: LoopNest, tiling: CpuTiling) -> bool:
        """Whether a result is written in whole cache lines, with few scalar steps between."""
        slab, item = min(tiling.slab, layout.cells), self.storage[name].item_bytes
        if layout.across:
            length, following, count = slab, layout.run, tiling.piece_run
        else:
            length, following, count = layout.run.length, layout.inner, slab
        stretch = length * (count if following.strides[name] == length else 1)
        even = length * item % STREAM_ALIGNMENT == 0 or length >= 8 * self.host.lanes
        return even and stretch * item >= _SHORTEST_STREAM_BYTES

    def launches(
        self,
        group: Group,
        layout: LoopNest,
        tiling: CpuTiling,
        nbytes: int,
        words: Words,
    ) -> Iterator[CpuLaunch]:
        owners, levels, stages = int(words["owners",]), range(group.sweeps), len(group.stages)
        if tiling.parts == 1 or not stages:
            steps = {(step, level): 1 for level in levels for step in ("sweeps", "settles")}
            yield CpuLaunch(owners * tiling.parts, nbytes, {**words, **steps, ("finishes",): 1})
            return
        pitch = words["pitch",] = ceil_div(tiling.slab, CELL_LANES) * CELL_LANES
        slots, end = layout.line_count * int(words["slabs",]) * tiling.parts, 0
        for level, stage in enumerate(group.stages):
            words["partials", level], end = end, end + slots * pitch * len(stage.accumulators)
        self.partials = max(self.partials, end)
        for level in levels:
            known = words | {
                (s, early): 1 for early in range(level) for s in ("gathers", "settles")
            }
            known["leaves", level] = 1
            # Going back over the parts begins with those that are still in the cache.
            sweep = {("sweeps", level): 1, ("backwards",): level % 2}
            yield CpuLaunch(owners * tiling.parts, nbytes, {**known, **sweep})
            if level < stages:
                merge = {("gathers", level): tiling.parts, ("settles", level): 1}
                yield CpuLaunch(
                    owners, 8 * end, {**known, **merge, ("finishes",): level == stages - 1}
                )


def _element_loops(layout: LoopNest) -> dict[str, NestLevel]:
    planes = {f"plane{k}": loop for k, loop in enumerate(layout.planes)}
    return {**planes, "rows": layout.rows, "run": layout.run}
