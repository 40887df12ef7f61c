"""Small calls that between them take every path through the kernels' skeleton.

They are planned for a tiny device, whichever device runs them, and each takes the best plan that
has the traits it is there for. So a change to the cost model loses none of them.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import bngraph as bg
from bngraph import rules
from bngraph.backends.cuda.planner.device import Device
from bngraph.backends.cuda.planner.launch import PlannedLaunch
from bngraph.backends.cuda.planner.plan import Plan, plan_call
from bngraph.backends.emulator import TINY
from bngraph.graph.definition import Rule
from bngraph.schedule.arrays import Call, dense_storage
from bngraph.schedule.dry_run import input_forms, plan_passes
from bngraph.schedule.setting import Setting

MANY_SMS = replace(TINY, sm_count=48)
ROOMY = replace(TINY, shared_per_sm=100 << 10, shared_per_block=99 << 10)
# Plans with these have further launches that lack them.
_OF_ONE_LAUNCH = {"column sums", "held", "bands", "long rows", "sums across cells", "two levels"}


def traits_of(launches: Iterable[PlannedLaunch]) -> set[str]:
    found: set[str] = set()
    for launch in launches:
        geometry, tiling, group = launch.geometry, launch.tiling, launch.group
        partials = tiling.parts * tiling.shape.slab_cells * max([0, *launch.demands.totals_bytes])
        holds = {
            "columns" if geometry.columns else "runs": group.full_size,
            "barrier": tiling.barrier,
            "two barriers": tiling.barrier and partials > 256 * tiling.shape.threads,
            "merge launch": launch.phase != "whole",
            "parks": launch.parked and tiling.keep,
            "reads again": launch.parked and tiling.keep < tiling.steps,
            "refills": launch.parked and tiling.keep and tiling.tiles > tiling.blocks,
            "two buffers": tiling.buffers > 1 and tiling.tiles > tiling.blocks,
            "ragged": geometry.ragged,
            "interleaved": geometry.interleaved,
            "narrow": launch.parked and geometry.vector * geometry.item_bytes < 16,
            "wide cells": geometry.columns and geometry.width > 1,
            "column sums": group.column_sums,
            "held": geometry.held,
            "bands": geometry.bands > 1,
            "long rows": launch.demands.rows and tiling.shape.rows > 32,
            "sums across cells": group.column_sums and geometry.columns,
            "two levels": group.rounds,
            "chain": len(group.stages) > 1,
            "scattered": "scattered" in geometry.access.values(),
            "elementwise": group.full_size and not group.stages,
        }
        found |= {trait for trait, held in holds.items() if held}
    return found


@bg.rule(x="n d", scale=bg.param("d", init=1))
def deviation_norm(x: bg.Tensor, scale: bg.Tensor, *, eps: float = 1e-5) -> bg.Tensor:
    centred = x - x.mean("d")
    return centred / (bg.abs(centred).mean("d") + eps) * scale


@bg.rule(x="n c ...", scale=bg.param("c", init=1), bias=bg.param("c", init=0))
def channels_first_layer_norm(
    x: bg.Tensor, scale: bg.Tensor, bias: bg.Tensor, *, eps: float = 1e-5
) -> bg.Tensor:
    centred = x - x.mean("c")
    return centred * bg.rsqrt((centred**2).mean("c") + eps) * scale + bias


@dataclass(frozen=True)
class Skeleton:
    rule: Rule
    shape: tuple[int, ...]
    dtype: str
    traits: str
    options: Mapping[str, Any] = field(default_factory=dict)
    device: Device = TINY
    transposed_dy: bool = False

    def __str__(self) -> str:
        return f"{self.rule.name} {self.dtype}: {self.traits}"

    def plan(self, call: Call) -> Plan:
        wanted = set(self.traits.split(", "))

        def bias(launches: Sequence[PlannedLaunch]) -> float:
            has = wanted & traits_of(launches)
            return 1e4 * len(wanted - has) - 1e6 * len(has & _OF_ONE_LAUNCH)

        return plan_call(call, self.device, bias)

    def plans(self) -> tuple[Plan, Plan]:
        """Of both passes, with nothing compiled or launched."""

        def plan(call: Call) -> Plan:
            if self.transposed_dy and "dy" in call.storage:
                dy = dense_storage([*call.storage["dy"].strides][::-1], call.lengths, self.dtype)
                call = replace(call, storage={**call.storage, "dy": dy})
            return self.plan(call)

        trace, options = self.rule.trace(self.options), self.rule.options(self.options)
        forms = input_forms(trace, options, {"x": self.shape}, self.dtype)
        return plan_passes(Setting(trace, options, forms), plan)


NHWC = {"layout": "NHWC"}
SKELETONS = [
    Skeleton(rules.batch_norm, (7, 9, 48, 50), "float16", "runs, barrier, parks, refills"),
    Skeleton(rules.batch_norm, (9, 2, 100, 101), "float32", "runs, barrier, reads again"),
    Skeleton(rules.batch_norm, (9, 2, 100, 101), "float32", "runs, merge launch"),
    Skeleton(rules.batch_norm, (5, 21, 23, 136), "bfloat16", "columns, barrier, parks", NHWC),
    Skeleton(rules.batch_norm, (5, 21, 23, 40), "float32", "columns, merge launch", NHWC),
    Skeleton(rules.batch_norm, (2, 23, 25, 128), "float16", "two barriers", NHWC, MANY_SMS),
    Skeleton(rules.batch_norm, (33, 72, 7, 7), "float16", "wide cells, parks"),
    Skeleton(rules.batch_norm, (8, 5, 33, 33), "float16", "ragged, parks"),
    Skeleton(rules.batch_norm, (8, 5, 33, 34), "float16", "runs, narrow, parks"),
    Skeleton(rules.batch_norm, (4, 24, 24, 3), "float32", "interleaved, barrier", NHWC),
    Skeleton(rules.batch_norm, (6, 5, 8, 12), "float64", "scattered", transposed_dy=True),
    Skeleton(rules.batch_norm, (6, 5, 8, 12), "float32", "elementwise", {"training": False}),
    Skeleton(rules.batch_norm_add_relu, (5, 12, 14, 48), "float16", "bits", NHWC),
    Skeleton(rules.masked_batch_norm, (9, 6, 200), "float32", "runs, parks"),
    Skeleton(rules.layer_norm, (377, 264), "bfloat16", "column sums, two buffers", {}, ROOMY),
    Skeleton(rules.adaptive_layer_norm, (3, 22, 2040), "float16", "bands, long rows", {}, ROOMY),
    Skeleton(rules.layer_norm, (44, 2048), "bfloat16", "held, long rows", {}, ROOMY),
    Skeleton(channels_first_layer_norm, (5, 70, 104), "float16", "sums across cells", {}, ROOMY),
    Skeleton(rules.group_norm, (5, 12, 10, 12), "float32", "two levels", {"groups": 3}),
    Skeleton(rules.group_norm, (5, 10, 12, 48), "float16", "two levels", {"groups": 6, **NHWC}),
    Skeleton(deviation_norm, (70, 520), "float32", "chain, parks"),
]
