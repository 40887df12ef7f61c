"""The kernels of a call: a frozen value, made from shapes, strides, dtypes and a device."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from bngraph.backends.cuda.planner.cost import NEEDLESS_REREADING, load_of, microseconds
from bngraph.backends.cuda.planner.demands import demands_of
from bngraph.backends.cuda.planner.device import Device
from bngraph.backends.cuda.planner.geometry import Geometry, geometries
from bngraph.backends.cuda.planner.launch import PlannedLaunch, launches_of
from bngraph.backends.cuda.planner.tiling import tilings
from bngraph.schedule.arrays import Call, Storage, dense_storage, temporaries_of
from bngraph.schedule.fusion import Fusions, fuse
from bngraph.schedule.groups import Group, Schedule
from bngraph.schedule.precision import Precision


@dataclass(frozen=True, eq=False)
class Plan:
    call: Call
    device: Device
    schedule: Schedule
    launches: tuple[PlannedLaunch, ...]
    # The call's arrays and the temporaries, and the lengths of their axes.
    storage: Mapping[str, Storage]
    lengths: Mapping[str, tuple[int, ...]]
    # What the cost model expects. It serves to compare plans, and is no measurement.
    microseconds: float

    @property
    def packed(self) -> dict[str, Storage]:
        """The results that are stored as bits."""
        return {n: self.storage[n] for n in self.call.forms if self.storage[n].packing > 1}

    def nbytes(self, name: str) -> int:
        return self.storage[name].nbytes(self.lengths)

    def exchange_name(self, group: Group, level: int, what: str) -> str:
        """The array in which blocks leave their `partials` of a stage, or a merge its `totals`."""
        return f"#{what} {self.schedule.groups.index(group)} {level}"

    def workspace(self) -> dict[str, int]:
        """The bytes of each array that lives only for the call."""
        sizes = {name: self.nbytes(name) for name in self.schedule.temporaries}
        for launch in self.launches:
            for level, nbytes in enumerate(launch.demands.totals_bytes if launch.parts > 1 else ()):
                nbytes *= launch.geometry.cells
                sizes[self.exchange_name(launch.group, level, "partials")] = nbytes * launch.parts
                if launch.phase != "whole":
                    sizes[self.exchange_name(launch.group, level, "totals")] = nbytes
        return sizes


def plan_call(call: Call, device: Device) -> Plan:
    """The plan that the cost model expects to be fastest. There always is one."""
    return ranked_plans(call, device, 1)[0]


def ranked_plans(call: Call, device: Device, count: int) -> list[Plan]:
    """Up to `count` plans, best first. They differ in what is fused, and in their tilings."""
    filled = all(map(all, call.lengths.values()))
    schedules: dict[object, Schedule] = {}
    for nested in (filled, False):
        for columns in (filled, False):
            schedule = fuse(call.program, Fusions(nested, columns, narrower=filled))
            used = tuple((len(group.rounds), len(group.column_sums)) for group in schedule.groups)
            schedules.setdefault(used, schedule)
    plans = [
        plan
        for schedule in schedules.values()
        for rank in range(count)
        if (plan := _Planner(call, device, schedule).plan(rank))
    ]
    return sorted(plans, key=_handicapped_time)[:count]


def _handicapped_time(plan: Plan) -> float:
    """Each further full-size group reads the inputs again."""
    groups = sum(group.full_size for group in plan.schedule.groups)
    return plan.microseconds * NEEDLESS_REREADING**groups


class _Planner:
    def __init__(self, call: Call, device: Device, schedule: Schedule) -> None:
        self.call, self.device, self.schedule = call, device, schedule
        self.storage, self.lengths = dict(call.storage), dict(call.lengths)

    def plan(self, rank: int) -> Plan | None:
        """Takes the option of that rank in each full-size group, and the best in the others."""
        launches: list[PlannedLaunch] = []
        total, distinct = 0.0, rank == 0
        for group in self.schedule.groups:
            self.storage |= temporaries_of(group, self.schedule, self.storage, self.lengths)
            shapes = geometries(group, self.storage, self.lengths)
            if not shapes:
                continue
            options = [option for geometry in shapes for option in self.options(group, geometry)]
            if not options:
                return None
            options.sort(key=lambda option: option[0])
            varies = group.full_size and rank < len(options)
            distinct |= varies
            time, chosen = options[rank if varies else 0]
            self.settle(chosen[0])
            launches += chosen
            total += time
        arrays = self.storage, self.lengths
        plan = Plan(self.call, self.device, self.schedule, tuple(launches), *arrays, total)
        return plan if distinct else None

    def settle(self, launch: PlannedLaunch) -> None:
        """Fixes the arrays whose form depends on the tiling."""
        group, geometry = launch.group, launch.geometry
        for store in group.column_sums:
            self.lengths[group.share_axis] = (launch.tiling.blocks,)
            dtype = "float64" if launch.precision.double else "float32"
            dims = [(group.share_axis, 0), *geometry.walked_dims]
            self.storage[store.name] = dense_storage(dims, self.lengths, dtype)
        for store in group.element_stores:
            # Two ragged runs can share a vector, and so would share its byte.
            whole = geometry.access[store.name] == "vector" and not geometry.ragged
            if store.name in self.call.packable and whole:
                unpacked = self.storage[store.name]
                self.storage[store.name] = replace(unpacked, packing=geometry.vector)

    def options(
        self, group: Group, geometry: Geometry
    ) -> Iterator[tuple[float, list[PlannedLaunch]]]:
        precision = Precision(group, self.storage, self.call.dtype)
        demands = demands_of(group, geometry, precision, self.storage)
        sizes = {
            n: self.storage[n].nbytes(self.lengths) for n in geometry.access if n in self.storage
        }
        for tiling in dict.fromkeys(tilings(geometry, demands, self.device)):
            launches = list(launches_of(group, geometry, precision, demands, tiling))
            loads = (load_of(launch, sizes, self.device) for launch in launches)
            yield sum(microseconds(load, self.device) for load in loads), launches
