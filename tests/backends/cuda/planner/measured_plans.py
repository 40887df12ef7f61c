"""Timings of a prototype batch norm kernel under about 25 tilings per case, on one H200.

`python -m tests.backends.cuda.planner.measured_plans` fits the cost model's constants to them.
"""

import csv
from collections import defaultdict
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

import bngraph as bg
from bngraph.backends.cuda.planner.cost import Constants, Load, load_of, microseconds
from bngraph.backends.cuda.planner.demands import needs_of
from bngraph.backends.cuda.planner.device import DEVICES
from bngraph.backends.cuda.planner.geometry import geometries
from bngraph.backends.cuda.planner.launch import PlannedLaunch
from bngraph.backends.cuda.planner.plan import plan_call
from bngraph.backends.cuda.planner.tiling import BlockShape, Tiling, blocks_per_sm, shared_layout
from bngraph.rules import batch_norm
from bngraph.schedule.dry_run import input_forms, plan_passes
from bngraph.schedule.setting import Setting

H200 = DEVICES["h200"]


class Timed(NamedTuple):
    microseconds: float
    # None for a tiling with more threads to an SM than the generated kernel has registers for.
    load: Load | None
    tiling: Tiling


@cache
def planned(shape, layout, dtype):
    n, c, *space = map(int, shape.split("x"))
    op = bg.compile(batch_norm, layout=layout)
    lengths = (n, *space, c) if layout == "NHWC" else (n, c, *space)
    forms = input_forms(op.trace, op.options, {"x": lengths}, dtype)
    plans = plan_passes(Setting(op.trace, op.options, forms), partial(plan_call, device=H200))
    return dict(zip(("forward", "backward"), plans, strict=True))


def timed(plan, words, time):
    given = {key: int(value) for key, value in (word.split("=") for word in words.split())}
    cells, threads, parts = given["CH"], given["THREADS"], given["G"]
    group, precision = plan.launches[0].group, plan.launches[0].precision
    shapes = geometries(group, plan.storage, plan.lengths)
    geometry = next(each for each in shapes if each.columns == (cells > 1))
    demands = needs_of(group, geometry, plan.storage, plan.call.dtype)[1]
    slots = cells * geometry.width // geometry.lanes
    shape = BlockShape(cells, slots, threads // slots)
    slabs, resident = geometry.cells // cells, given["BLOCKS_PER_SM"] * H200.sm_count
    layout = shared_layout(shape, geometry, demands)
    tiling = Tiling(
        shape,
        slabs,
        parts,
        steps=-(-geometry.walk // (parts * shape.rows)),
        keep=given["KEEP"],
        blocks=min(slabs, resident // parts) * parts,
        barrier=parts > 1,
        layout=layout,
        shared_bytes=H200.shared_per_sm // given["BLOCKS_PER_SM"] - 2048,
    )
    if blocks_per_sm(shape.threads, 0, demands, H200) < given["BLOCKS_PER_SM"]:
        return Timed(time, None, tiling)
    launch = PlannedLaunch(group, geometry, precision, demands, tiling, "whole", 0, parts)
    return Timed(time, load_of(launch, {n: plan.nbytes(n) for n in plan.storage}, H200), tiling)


@cache
def measured():
    """For each shape, layout, dtype and pass: every tiling that was timed."""
    cases = defaultdict(list)
    with Path(__file__).with_name("h200_plans.csv").open() as file:
        for shape, layout, dtype, way, words, time in list(csv.reader(file))[1:]:
            if words != "floor":
                plan = planned(shape, layout, dtype)[way]
                cases[shape, layout, dtype, way].append(timed(plan, words, float(time)))
    return dict(cases)


def picked_over_best(cases, constants):
    """The summed times of the model's picks, over those of the best tilings."""
    picks = [
        min((t for t in each if t.load), key=lambda t: microseconds(t.load, H200, constants))
        for each in cases
    ]
    best = sum(min(t.microseconds for t in each) for each in cases)
    return sum(pick.microseconds for pick in picks) / best


def fit(cases):
    from scipy.optimize import least_squares

    rows = [(t, min(o.microseconds for o in each)) for each in cases for t in each if t.load]
    start = np.log(Constants(0.85, 1.5, 4, 800, 0.4, 0.4, 2, 0.1, 1, 0.05, 0.1, 0.7))

    def residuals(logarithms):
        constants = Constants(*np.exp(logarithms))
        # Good tilings count for more, since those are the ones to tell apart.
        errors = [
            np.log(microseconds(t.load, H200, constants) / t.microseconds) * best / t.microseconds
            for t, best in rows
        ]
        return np.concatenate([errors, 0.05 * (logarithms - start)])

    return Constants(*np.exp(least_squares(residuals, start, loss="soft_l1", f_scale=0.05).x))


if __name__ == "__main__":
    everything = measured()
    constants = fit(list(everything.values()))
    print(", ".join(f"{name}={value:.3g}" for name, value in constants._asdict().items()))
    print(f"picks over best: {picked_over_best(everything.values(), constants):.3f}")
    shapes = list(dict.fromkeys(key[0] for key in everything))
    for half in (shapes[::2], shapes[1::2]):
        seen = [each for key, each in everything.items() if key[0] in half]
        unseen = [each for key, each in everything.items() if key[0] not in half]
        print(f"on shapes left out of the fit: {picked_over_best(unseen, fit(seen)):.3f}")
