"""The kernels of a call: a frozen value, made from shapes, strides, dtypes and a device."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal

from bngraph.schedule.arrays import Call, Storage, dense_storage, dims_of
from bngraph.schedule.cost import Load, microseconds
from bngraph.schedule.demands import Demands, demands_of
from bngraph.schedule.device import Device
from bngraph.schedule.fusion import Fusions, fuse
from bngraph.schedule.geometry import Geometry, geometries
from bngraph.schedule.groups import Group, Schedule
from bngraph.schedule.precision import Precision
from bngraph.schedule.tiling import Tiling, blocks_per_sm, folded_rows, merge_tiling, tilings


@dataclass(frozen=True, eq=False)
class Launch:
    """A `whole` group; or, in a barrier-free plan, one `sweep` of it or one `merge` of totals."""

    group: Group
    geometry: Geometry
    precision: Precision
    demands: Demands
    tiling: Tiling
    phase: Literal["whole", "sweep", "merge"]
    level: int
    # The blocks that share each slab in this group's sweeps.
    parts: int

    @property
    def sweeps(self) -> range:
        if self.phase == "whole":
            return range(self.group.sweeps)
        return range(self.level, self.level + (self.phase == "sweep"))

    @property
    def stores_cells(self) -> bool:
        last = self.phase == "merge" and self.level == len(self.group.stages) - 1
        return last or self.phase == "whole"

    @property
    def parked(self) -> Mapping[str, int]:
        return self.demands.parked if self.phase == "whole" else {}

    @property
    def kind(self) -> str:
        group = self.group
        reduces = self.phase == "merge" or any(at < len(group.stages) for at in self.sweeps)
        writes = any(store.level in self.sweeps for store in group.element_stores)
        return "fused" if reduces and writes else "reduction" if reduces else "elementwise"

    def parked_share(self) -> float:
        """The share of a parked array that stays on chip between sweeps."""
        tiling, walk = self.tiling, self.geometry.walk
        span, held = (count * tiling.shape.rows for count in (tiling.steps, tiling.keep))
        return (walk // span * held + min(walk % span, held)) / walk if walk and span else 1.0


@dataclass(frozen=True, eq=False)
class Plan:
    call: Call
    device: Device
    schedule: Schedule
    launches: tuple[Launch, ...]
    # The call's arrays and the temporaries, and the lengths of their axes.
    storage: Mapping[str, Storage]
    lengths: Mapping[str, tuple[int, ...]]
    microseconds: float

    def workspace(self) -> dict[str, int]:
        """The bytes of each array that lives only for the call."""
        sizes = {n: self.storage[n].nbytes(self.lengths) for n in self.schedule.temporaries}
        for launch in self.launches:
            for level, nbytes in enumerate(launch.demands.totals_bytes if launch.parts > 1 else ()):
                nbytes *= launch.geometry.cells
                sizes[exchange_name(self, launch.group, level, "partials")] = nbytes * launch.parts
                if launch.phase != "whole":
                    sizes[exchange_name(self, launch.group, level, "totals")] = nbytes
        return sizes


def exchange_name(plan: Plan, group: Group, level: int, what: str) -> str:
    """The array in which blocks leave their `partials` of a stage, or a merge its `totals`."""
    return f"#{what} {plan.schedule.groups.index(group)} {level}"


def plan_call(call: Call, device: Device) -> Plan:
    """The plan that the cost model expects to be fastest. There always is one."""
    filled = all(map(all, call.lengths.values()))
    plans, tried = [], set()
    for optional in (True, False):
        for nested, columns in ((optional, True), (optional, False)):
            fusions = Fusions(nested and filled, columns and filled, narrower=filled)
            schedule = fuse(call.program, fusions)
            used = tuple((len(group.rounds), len(group.column_sums)) for group in schedule.groups)
            if used not in tried:
                tried.add(used)
                plans.append(_Planner(call, device, schedule).plan())
    return min((plan for plan in plans if plan), key=lambda plan: plan.microseconds)


class _Planner:
    def __init__(self, call: Call, device: Device, schedule: Schedule) -> None:
        self.call, self.device, self.schedule = call, device, schedule
        self.storage, self.lengths = dict(call.storage), dict(call.lengths)

    def plan(self) -> Plan | None:
        launches: list[Launch] = []
        total = 0.0
        for group in self.schedule.groups:
            self.place_temporaries(group)
            shapes = geometries(group, self.storage, self.lengths)
            if not shapes:
                continue
            options = [option for geometry in shapes for option in self.options(group, geometry)]
            if not options:
                return None
            time, chosen = min(options, key=lambda option: option[0])
            self.settle(chosen[0])
            launches += chosen
            total += time
        return Plan(
            self.call,
            self.device,
            self.schedule,
            tuple(launches),
            self.storage,
            self.lengths,
            total,
        )

    def place_temporaries(self, group: Group) -> None:
        """They lie in the order of the group's largest array."""
        arrays = [self.storage[name] for name in group.loads.values() if name in self.storage]
        lead = max(arrays, key=lambda a: a.elements(self.lengths), default=Storage("bool", {}))
        for store in group.element_stores + group.cell_stores:
            if store.name in self.schedule.temporaries:
                dims = dims_of(sorted(store.axes), self.lengths)
                dims.sort(key=lambda dim: -abs(lead.strides.get(dim, 0)))
                self.storage[store.name] = dense_storage(dims, self.lengths, "float64")

    def settle(self, launch: Launch) -> None:
        """Fixes the arrays whose form depends on the tiling."""
        group, geometry = launch.group, launch.geometry
        for store in group.column_sums:
            self.lengths[group.share_axis] = (launch.tiling.blocks,)
            dtype = "float64" if launch.precision.double else "float32"
            dims = [(group.share_axis, 0), *geometry.walked_dims]
            self.storage[store.name] = dense_storage(dims, self.lengths, dtype)
        for store in group.element_stores:
            if store.name in self.call.packable and geometry.access[store.name] == "vector":
                self.storage[store.name] = replace(
                    self.storage[store.name], packing=geometry.vector
                )

    def options(self, group: Group, geometry: Geometry) -> Iterator[tuple[float, list[Launch]]]:
        precision = Precision(group, self.storage, self.call.dtype)
        demands = demands_of(group, geometry, precision, self.storage)
        reads = [
            {group.loads[node] for node in group.element_loads(level)}
            for level in range(group.sweeps)
        ]
        sizes = {
            name: self.storage[name].nbytes(self.lengths)
            for name in geometry.access
            if name in self.storage
        }
        written = [
            sum(sizes[store.name] for store in group.element_stores if store.level == level)
            for level in range(group.sweeps)
        ]
        for tiling in tilings(geometry, demands, self.device):
            whole = Launch(group, geometry, precision, demands, tiling, "whole", 0, tiling.parts)
            launches = (
                [whole] if tiling.barrier or tiling.parts == 1 else list(_barrier_free(whole))
            )
            time = 0.0
            for launch in launches:
                first, again = 0.0, 0.0
                missed = 1 - launch.parked_share()
                for level in launch.sweeps:
                    first += written[level]
                    for name in reads[level]:
                        if any(name in earlier for earlier in reads[:level]):
                            again += sizes[name] * (missed if name in launch.parked else 1)
                        else:
                            first += sizes[name]
                time += microseconds(self.load(launch, first, again), self.device)
            yield time, launches

    def load(self, launch: Launch, first: float, again: float) -> Load:
        geometry, tiling, demands = launch.geometry, launch.tiling, launch.demands
        shape = tiling.shape
        if geometry.columns:
            whole_rows = tiling.slabs == 1 and geometry.run >= geometry.cells * geometry.width
            together = shape.slots * geometry.vector
            piece = together * shape.rows if whole_rows else min(together, geometry.run)
        else:
            piece = min(shape.rows * geometry.vector, geometry.run)
        # The shares of column sums are written here and read by the next launch, which counts that.
        shares = len(launch.group.column_sums) * tiling.blocks * geometry.walk * geometry.vector
        entries = folded_rows(shape, geometry.columns) * shape.slots * geometry.lanes
        gathered = launch.parts * shape.slab_cells / shape.threads
        streamed = tiling.steps - (tiling.keep if launch.parked else 0)
        batches = -(-streamed // demands.batch) * len(launch.sweeps)
        return Load(
            first_bytes=first + shares * demands.real_bytes,
            again_bytes=again,
            piece_bytes=piece * geometry.item_bytes,
            tiles=tiling.tiles,
            blocks=tiling.blocks,
            blocks_per_sm=blocks_per_sm(shape.threads, tiling.shared_bytes, demands, self.device),
            stages=sum(level < len(launch.group.stages) for level in launch.sweeps),
            folded=entries / shape.threads + geometry.lanes - 1,
            exchanged=gathered if tiling.barrier else 0,
            batches=math.ceil(gathered / 4) if launch.phase == "merge" else batches,
        )


def _barrier_free(whole: Launch) -> Iterator[Launch]:
    if not whole.group.stages:
        yield whole
        return
    merging = merge_tiling(whole.geometry, whole.demands)
    for level in range(whole.group.sweeps):
        yield replace(whole, phase="sweep", level=level)
        if level < len(whole.group.stages):
            yield replace(whole, phase="merge", level=level, tiling=merging)
