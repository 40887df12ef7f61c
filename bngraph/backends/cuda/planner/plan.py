"""The kernels of a call: a frozen value, made from shapes, strides, dtypes and a device."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeAlias

from bngraph.backends.cuda.planner.cost import NEEDLESS_REREADING, load_of, microseconds
from bngraph.backends.cuda.planner.demands import needs_of
from bngraph.backends.cuda.planner.device import Device
from bngraph.backends.cuda.planner.geometry import Geometry, geometries
from bngraph.backends.cuda.planner.launch import PlannedLaunch, launches_of
from bngraph.backends.cuda.planner.tiling import tilings
from bngraph.schedule.arrays import VECTOR_BYTES, Call, Storage, dense_storage, temporaries_of
from bngraph.schedule.fusion import Fusions, fuse
from bngraph.schedule.groups import Group, Schedule
from bngraph.schedule.resizing import resized
from bngraph.support.memo import remember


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


# What to add to the expected microseconds of one way to launch a group.
Bias: TypeAlias = Callable[[Sequence[PlannedLaunch]], float]
_UNWANTED = 1e9
_ROUND = 64

_models: dict[object, Plan] = {}


def plan_call(call: Call, device: Device, bias: Bias | None = None) -> Plan:
    """The plan that the cost model expects to be fastest. There always is one.

    Nearby sizes share the search for a schedule and for the shapes of blocks. It is made at one
    size that stands for them all, so a plan never depends on which calls came before.
    """
    if bias is None:
        typical = resized(call, _typical_length)
        arrays = [
            (n, a.dtype, a.alignment, a.packing, *a.strides.items())
            for n, a in typical.storage.items()
        ]
        key = call.program, device, call.dtype, call.packable, *typical.lengths.items(), *arrays
        model = _models.get(key) or remember(_models, key, _searched(typical, device, None))
        if plan := _Planner(call, device, model.schedule, None, shaped_like=model).plan():
            return plan
    return _searched(call, device, bias)


def _typical_length(length: int) -> int:
    """There are four for each doubling and each alignment. Round lengths stand for themselves."""
    step, alignment = 1 << max(length.bit_length() - 3, 0), math.gcd(length, VECTOR_BYTES)
    if length % min(step, _ROUND) == 0:
        return length
    return length // step * step + step // 2 | alignment


def _searched(call: Call, device: Device, bias: Bias | None) -> Plan:
    planners = [_Planner(call, device, schedule, bias) for schedule in _schedules(call)]
    plans = [(plan, each.added) for each in planners if (plan := each.plan())]
    return min(plans, key=lambda pair: _handicapped_time(pair[0]) + pair[1])[0]


def family_plans(call: Call, device: Device) -> list[Plan]:
    """The best plan of each family, best first. The model errs most between families."""
    plans: dict[object, Plan] = {}
    for schedule in _schedules(call):
        families: dict[object, None] = {}
        _Planner(call, device, schedule, partial(_note_family, families)).plan()
        for family in (None, *families):
            if plan := _Planner(call, device, schedule, partial(_outside, family)).plan():
                plans.setdefault((schedule, *map(_family, plan.launches)), plan)
    return sorted(plans.values(), key=_handicapped_time)


def _family(launch: PlannedLaunch) -> object:
    return launch.geometry.family, launch.tiling.barrier, launch.phase


def _note_family(families: dict[object, None], launches: Sequence[PlannedLaunch]) -> float:
    if launches[0].group.full_size:
        families[_family(launches[0])] = None
    return 0


def _outside(family: object, launches: Sequence[PlannedLaunch]) -> float:
    return _UNWANTED * (launches[0].group.full_size and _family(launches[0]) != family)


def plan_like(model: Plan, call: Call, device: Device) -> Plan | None:
    """Aims at the kernels of `model` for other sizes, with several parts and tiles if it can."""
    firsts = {launch.group: launch for launch in reversed(model.launches)}

    def bias(launches: Sequence[PlannedLaunch]) -> float:
        launch, wanted = launches[0], firsts[launches[0].group]
        tiling = launch.tiling
        plain = 2 * (tiling.parts == 1) + (tiling.tiles == tiling.blocks)
        return _UNWANTED * (4 * (_family(launch) != _family(wanted)) + plain)

    wide = {group for group, launch in firsts.items() if launch.geometry.wide_index}
    return _Planner(call, device, model.schedule, bias, wide).plan()


def _schedules(call: Call) -> list[Schedule]:
    filled = all(map(all, call.lengths.values()))
    schedules: dict[object, Schedule] = {}
    kinds = [
        Fusions(nested, sums, filled) for nested in (filled, False) for sums in (filled, False)
    ]
    for fusions in [*kinds, Fusions(False, filled, filled, partial_columns=filled)]:
        schedule = fuse(call.program, fusions)
        used = [
            (len(each.rounds), len(each.column_sums), each.column_axes) for each in schedule.groups
        ]
        schedules.setdefault(tuple(used), schedule)
    return list(schedules.values())


def _handicapped_time(plan: Plan) -> float:
    """Each further full-size group reads the inputs again."""
    groups = sum(group.full_size for group in plan.schedule.groups)
    return plan.microseconds * NEEDLESS_REREADING**groups


class _Planner:
    def __init__(
        self,
        call: Call,
        device: Device,
        schedule: Schedule,
        bias: Bias | None,
        wide: Collection[Group] = (),
        shaped_like: Plan | None = None,
    ) -> None:
        self.call, self.device, self.schedule = call, device, schedule
        self.bias, self.wide, self.added = bias or (lambda _: 0), wide, 0.0
        self.models = (
            {each.group: each for each in shaped_like.launches[::-1]} if shaped_like else {}
        )
        self.storage, self.lengths = dict(call.storage), dict(call.lengths)

    def plan(self) -> Plan | None:
        launches: list[PlannedLaunch] = []
        total = 0.0
        for group in self.schedule.groups:
            self.storage |= temporaries_of(group, self.schedule, self.storage, self.lengths)
            model = self.models.get(group)
            shapes = geometries(
                group, self.storage, self.lengths, model.geometry if model else None
            )
            if not shapes:
                continue
            if group in self.wide:
                shapes = [replace(each, always_wide=True) for each in shapes]
            bits = [s.name for s in group.element_stores if self.storage[s.name].packing > 1]
            shapes = [each for each in shapes if all(map(each.in_whole_vectors, bits))]
            options = [option for geometry in shapes for option in self.options(group, geometry)]
            if not options:
                return None
            # The model does not count what a row in registers saves.
            options = [option for option in options if option[1][0].geometry.held] or options
            time, chosen = min(options, key=lambda option: option[0] + self.bias(option[1]))
            self.settle(chosen[0])
            launches += chosen
            total += time
            self.added += self.bias(chosen)
        arrays = self.storage, self.lengths
        return Plan(self.call, self.device, self.schedule, tuple(launches), *arrays, total)

    def settle(self, launch: PlannedLaunch) -> None:
        """Fixes the arrays whose form depends on the tiling."""
        group, geometry = launch.group, launch.geometry
        for store in group.column_sums:
            self.lengths[group.share_axis] = (launch.tiling.blocks // geometry.bands,)
            dtype = "float64" if launch.precision.double else "float32"
            dims = [*geometry.band_dims, (group.share_axis, 0), *geometry.walked_dims]
            self.storage[store.name] = dense_storage(dims, self.lengths, dtype)
        for store in group.element_stores:
            if store.name in self.call.packable and geometry.in_whole_vectors(store.name):
                unpacked = self.storage[store.name]
                self.storage[store.name] = replace(unpacked, packing=geometry.vector)

    def options(
        self, group: Group, geometry: Geometry
    ) -> Iterator[tuple[float, list[PlannedLaunch]]]:
        model = self.models.get(group)
        if model and model.geometry.family != geometry.family:
            return
        precision, demands = needs_of(group, geometry, self.storage, self.call.dtype)
        if group.column_sums and not demands.column_steps:
            return
        sizes = {
            n: self.storage[n].nbytes(self.lengths) for n in geometry.access if n in self.storage
        }
        for tiling in dict.fromkeys(
            tilings(geometry, demands, self.device, model.tiling.shape if model else None)
        ):
            launches = list(launches_of(group, geometry, precision, demands, tiling))
            loads = (load_of(launch, sizes, self.device) for launch in launches)
            yield sum(microseconds(load, self.device) for load in loads), launches
