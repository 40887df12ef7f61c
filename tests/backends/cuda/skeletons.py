"""Small calls that between them take every path through the kernels' skeleton.

They are planned for a tiny device, whichever device runs them, and each takes the best plan that
has the traits it is there for. So a change to the cost model loses none of them.
"""

from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from unittest import mock

import numpy as np

import bngraph as bg
from bngraph import rules
from bngraph.backends.cuda import runner
from bngraph.backends.cuda.planner import plan as planner
from bngraph.backends.cuda.planner.cost import load_of, microseconds
from bngraph.backends.emulator import TINY, Emulator
from bngraph.backends.libraries import numpy_dtype
from bngraph.schedule.dry_run import input_forms

MANY_SMS = replace(TINY, sm_count=48)
ROOMY = replace(TINY, shared_per_sm=100 << 10, shared_per_block=99 << 10)
# Plans with these have further launches that lack them.
OF_ONE_LAUNCH = {"column sums", "two levels"}
TOLERANCES = {"float16": 2e-3, "bfloat16": 2e-2, "float32": 2e-5, "float64": 1e-12}


def traits_of(launches):
    found = set()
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
            "two levels": group.rounds,
            "chain": len(group.stages) > 1,
            "scattered": "scattered" in geometry.access.values(),
            "elementwise": group.full_size and not group.stages,
        }
        found |= {trait for trait, held in holds.items() if held}
    return found


@bg.rule(x="n d", scale=bg.param("d", init=1))
def deviation_norm(x, scale, *, eps=1e-5):
    centred = x - x.mean("d")
    return centred / (bg.abs(centred).mean("d") + eps) * scale


@dataclass(frozen=True)
class Skeleton:
    rule: bg.Rule
    shape: tuple
    dtype: str
    traits: str
    options: dict = field(default_factory=dict)
    device: object = TINY
    transposed_dy: bool = False

    def __str__(self):
        return f"{self.rule.name} {self.dtype}: {self.traits}"

    def arrays(self, op):
        """The inputs, and one cotangent."""
        random = np.random.default_rng(0)
        forms = input_forms(op.trace, op.options, {"x": self.shape}, self.dtype)
        inputs = []
        for name, (shape, _, dtype) in forms.items():
            values = random.normal(1, 2, shape) if name == "x" else random.uniform(0.5, 2, shape)
            inputs.append((values > 1 if dtype == "bool" else values).astype(numpy_dtype(dtype)))
        dy = random.normal(1, 1, self.shape).astype(numpy_dtype(self.dtype))
        return inputs, np.asfortranarray(dy) if self.transposed_dy else dy

    @contextmanager
    def planned(self):
        """Yields the list of the plans that are made inside it."""
        wanted, plans = set(self.traits.split(", ")), []

        def biased(launch, *others):
            has = wanted & traits_of([launch])
            bias = 1e4 * len(wanted - has) - 1e6 * len(has & OF_ONE_LAUNCH)
            return microseconds(load_of(launch, *others), self.device) + bias

        def plan_call(call, _):
            plans.append(planner.plan_call(call, self.device))
            return plans[-1]

        with (
            mock.patch.object(runner, "plan_call", plan_call),
            mock.patch.multiple(planner, load_of=biased, microseconds=lambda time, _: time),
        ):
            yield plans
        missing = wanted - traits_of([launch for plan in plans for launch in plan.launches])
        missing -= {"bits" for plan in plans if plan.packed}
        assert not (plans and missing), f"no plan has {missing}: choose another shape for {self}"

    def prepared(self, library):
        """A function that runs both passes from the same state, and returns all that they wrote."""
        op = bg.compile(self.rule, **self.options)
        inputs, dy = self.arrays(op)
        given = dict(zip(op.trace.inputs, inputs, strict=True))
        arrays = {name: library.from_numpy(each) for name, each in given.items()}
        dy = library.from_numpy(dy)

        def run():
            state = {name: library.from_numpy(given[name].copy()) for name in op.trace.updates}
            y, saved = op.forward(**arrays | state)
            gradients = op.backward(saved, dy)
            return {"y": y, **state, **{f"d{name}": each for name, each in gradients.items()}}

        return run

    def results(self, library):
        with self.planned():
            return {name: library.to_numpy(each) for name, each in self.prepared(library)().items()}

    def plans(self):
        """Of both passes, with nothing compiled or launched."""
        emulator = Emulator(self.device)
        idle = mock.Mock(**{"resident_blocks.return_value": 1 << 20})
        emulator.load = lambda sources: [idle] * len(sources)
        with self.planned() as plans:
            self.prepared(emulator)()
        return plans

    def check(self, found, expected):
        for name, values in expected.items():
            wide = values.astype(np.float64)
            error = np.abs(found[name].astype(np.float64) - wide).max() / np.abs(wide).max()
            assert error < TOLERANCES[self.dtype], f"{name} of {self} is off by {error:.1e}"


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
    Skeleton(rules.group_norm, (5, 12, 10, 12), "float32", "two levels", {"groups": 3}),
    Skeleton(rules.group_norm, (5, 10, 12, 48), "float16", "two levels", {"groups": 6, **NHWC}),
    Skeleton(deviation_norm, (70, 520), "float32", "chain, parks"),
]
