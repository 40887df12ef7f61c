"""Counts the instructions that full-size plans issue, from their real sm_90 code.

python -m tests.backends.cuda.machine.gauge            # prints each count beside the recorded one
python -m tests.backends.cuda.machine.gauge --record
"""

import json
import sys
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bngraph import rules
from bngraph.backends.cuda.arguments import COUNTERS
from bngraph.backends.cuda.kernel_source import kernel_source
from bngraph.backends.cuda.nvrtc import find_nvrtc
from bngraph.backends.cuda.planner.device import DEVICES
from bngraph.backends.cuda.planner.plan import plan_call
from bngraph.backends.libraries import numpy_dtype
from bngraph.bench.cases import Case, suite_cases
from bngraph.schedule.dry_run import model_forms, plan_passes
from bngraph.schedule.setting import Setting
from tests.backends.cuda.machine.grid import Grid
from tests.backends.cuda.machine.listing import instructions

RECORD = Path(__file__).with_name("counts.json")
CASES = [
    *suite_cases("resnet50", ("float16",), on_card=True),
    Case(rules.layer_norm, (16384, 4096), "bfloat16"),
    Case(rules.rms_norm, (16384, 4096), "bfloat16"),
    Case(rules.group_norm, (32, 320, 64, 64), "bfloat16", {"layout": "NCHW"}),
]
_SPACING, _PERIOD = 1 << 40, 1 << 15


class Count(NamedTuple):
    # By each warp, for each 16 bytes that each of its threads stores.
    instructions: float
    barriers_per_tile: float


class EndlessArrays:
    """Each array repeats some random numbers. At a grid barrier the other blocks are waiting."""

    def __init__(self, plan, names):
        random = np.random.default_rng(0).normal(0, 1, _PERIOD)
        self.contents = np.empty((len(names), _PERIOD), np.uint8)
        self.stored = np.zeros(len(names), int)
        for row, name in zip(self.contents, names, strict=True):
            array = plan.storage.get(name)
            full = array and array.elements(plan.lengths) > _PERIOD * 8
            values = random if full else 1 + np.abs(random)
            row[:] = values.astype(numpy_dtype(array.dtype if array else "float32")).view("u1")[
                :_PERIOD
            ]
        self.counters, self.rounds = names.index(COUNTERS) if COUNTERS in names else -1, 0

    def load(self, places):
        if places[0, 0] // _SPACING == self.counters:
            self.rounds += 1
            return np.full((len(places), 1), self.rounds << 16, "u4").view("u1")
        return self.contents[places // _SPACING, places % _PERIOD]

    def store(self, places, values):
        self.stored[places[0, 0] // _SPACING] += values.size


def issued_by_first_block(plan, launch):
    """The instructions by name, and the bytes stored to each array."""
    source, tiling = kernel_source(plan, launch), launch.tiling
    names, packing = source.packing.pointers, source.packing
    head = packing.head.pack(
        *range(0, len(names) * _SPACING, _SPACING), *[0.1] * len(packing.numbers)
    )
    [image] = find_nvrtc(13).cached_images([source.source], 90)
    memory, grid = (
        EndlessArrays(plan, names),
        (tiling.blocks, tiling.shape.threads, tiling.shared_bytes),
    )
    issued = Grid(instructions(image), *grid, head + packing.constant, memory, only=1).run()
    return issued, dict(zip(names, memory.stored, strict=True))


def count_of(plan):
    """Of the launches that sweep the full-size arrays."""
    total = barriers = 0
    for launch in plan.launches:
        if launch.group.full_size and launch.sweeps:
            issued, stored = issued_by_first_block(plan, launch)
            tiling = launch.tiling
            total += issued.total()
            tiles = -(-tiling.tiles // tiling.blocks)
            barriers += issued["BAR"] * 32 / tiling.shape.threads / tiles
            written = max(stored.values())
    return Count(round(total * 32 * 16 / int(written), 1), round(barriers, 1))


def plans_of(case):
    trace, options = case.rule.trace(case.options), case.rule.options(case.options)
    forms = model_forms(trace, options, {"x": case.shape}, case.dtype)
    return plan_passes(Setting(trace, options, forms), partial(plan_call, device=DEVICES["h200"]))


def main(record):
    recorded, counts = json.loads(RECORD.read_text()), {}
    for case in CASES:
        both = [count_of(plan) for plan in plans_of(case)]
        counts[str(case)] = [each.instructions for each in both]
        barriers = [each.barriers_per_tile for each in both]
        print(
            f"{case}: {counts[str(case)]}, recorded {recorded.get(str(case))}; barriers {barriers}",
            flush=True,
        )
    for layout in ("NCHW", "NHWC"):
        layers = [case for case in CASES if case.suite and case.layout == layout]
        weights = [case.layers * np.prod(case.shape) for case in layers]
        mean = np.average([counts[str(case)] for case in layers], 0, weights)
        print(f"ResNet-50, {layout}: {mean[0]:.0f} forward, {mean[1]:.0f} backward")
    if record:
        rows = ",\n".join(f'  "{name}": {both}' for name, both in counts.items())
        RECORD.write_text(f"{{\n{rows}\n}}\n")


if __name__ == "__main__":
    main("--record" in sys.argv)
