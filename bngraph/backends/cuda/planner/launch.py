"""One kernel launch: a group, or a phase of it, with its threads' layout and its tiles."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal

from bngraph.backends.cuda.planner.demands import Demands
from bngraph.backends.cuda.planner.geometry import Geometry
from bngraph.backends.cuda.planner.tiling import Tiling, merge_tiling
from bngraph.schedule.groups import Group, Store
from bngraph.schedule.precision import Precision


@dataclass(frozen=True, eq=False)
class PlannedLaunch:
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
    def cell_stores(self) -> tuple[Store, ...]:
        last = self.phase == "merge" and self.level == len(self.group.stages) - 1
        return self.group.cell_stores if last or self.phase == "whole" else ()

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

    def passes_over(self, name: str) -> float:
        """How many times this launch's sweeps read an array from memory."""
        count = sum(level in self.sweeps for level in self.group.readers.get(name, ()))
        times = 1 + (count - 1) * (1 - self.parked_share()) if name in self.parked else count
        return times * self.geometry.overread


def launches_of(
    group: Group, geometry: Geometry, precision: Precision, demands: Demands, tiling: Tiling
) -> Iterator[PlannedLaunch]:
    whole = PlannedLaunch(group, geometry, precision, demands, tiling, "whole", 0, tiling.parts)
    if tiling.barrier or tiling.parts == 1 or not group.stages:
        yield whole
        return
    for level in range(group.sweeps):
        yield replace(whole, phase="sweep", level=level)
        if level < len(group.stages):
            yield replace(whole, phase="merge", level=level, tiling=merge_tiling(geometry, demands))
