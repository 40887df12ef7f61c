"""Whatever the cost model picks is right, and moves the bytes that `bngraph plan` says."""

import random
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

import bngraph as bg
from bngraph import rules
from bngraph.backends.cuda import runner
from bngraph.backends.cuda.planner import plan as planner
from bngraph.backends.cuda.planner.traffic import launch_traffic
from bngraph.backends.emulator import TINY, Emulator
from bngraph.backends.libraries import numpy_dtype
from tests import references

# Rule, shape with the channels second, whether they go last, dtype, axis sizes.
CASES = [
    ("batch_norm", (9, 6, 40, 30), False, "float32", {}),
    ("batch_norm", (21, 24, 7, 7), False, "float16", {}),
    ("batch_norm", (6, 8, 33, 33), False, "bfloat16", {}),
    ("batch_norm", (3, 5, 31, 29), False, "float32", {}),
    ("batch_norm", (7, 88, 9, 11), True, "float16", {}),
    ("batch_norm", (8, 3, 25, 31), True, "float32", {}),
    ("batch_norm", (6, 58, 10, 14), True, "float16", {}),
    ("batch_norm_add_relu", (4, 18, 10, 11), True, "float32", {}),
    ("batch_norm_add_relu", (9, 12, 14, 14), False, "float32", {}),
    ("batch_norm_add_relu", (4, 6, 27, 27), False, "float32", {}),
    ("batch_norm_add_relu", (6, 40, 9, 10), True, "float32", {}),
    ("masked_batch_norm", (9, 8, 211), False, "float32", {}),
    ("masked_batch_norm", (9, 24, 50), True, "float64", {}),
    ("batch_renorm", (9, 12, 100), True, "float32", {}),
    ("ghost_batch_norm", (12, 8, 90), False, "float32", {"ghost_size": 4}),
    ("per_activation_norm", (40, 6, 22), False, "float32", {}),
    ("layer_norm", (9, 13, 328), False, "float16", {}),
    ("layer_norm", (4, 9, 1001), False, "float32", {}),
    ("add_rms_norm", (5, 31, 200), False, "float32", {}),
    ("adaptive_layer_norm", (3, 41, 96), False, "float32", {}),
    ("softmax", (4, 5, 3001), False, "float32", {}),
    ("group_norm", (3, 12, 20, 30), False, "float32", {"groups": 4}),
    ("group_norm", (4, 12, 25, 25), False, "float32", {"groups": 4}),
    ("group_norm", (3, 40, 12, 15), True, "float16", {"groups": 4}),
    ("group_norm", (3, 6, 20, 22), True, "float32", {"groups": 2}),
    ("instance_norm", (3, 5, 20, 18), True, "float32", {}),
    ("instance_norm", (3, 12, 17, 18), True, "float32", {}),
]
TOLERANCES = {"float16": 1e-3, "bfloat16": 8e-3, "float32": 2e-5, "float64": 1e-11}
DEVICES = [TINY, replace(TINY, sm_count=11, shared_per_sm=64 << 10, shared_per_block=63 << 10)]


def run_a_random_tiling(name, case, last, seed):
    """Returns the results, and for each pass its plan and the traffic of its arrays."""
    rng, plans, traffic = random.Random(seed), [], []
    emulator = Emulator(DEVICES[seed % 2], seed=seed % 3)

    def to_device(array):
        moved = last and array.shape == case.inputs["x"].shape
        return emulator.from_numpy(np.moveaxis(array, 1, -1).copy() if moved else array.copy())

    def to_host(array):
        found = emulator.to_numpy(array)
        return np.moveaxis(found, -1, 1) if last and found.ndim > 1 else found

    def note_traffic(arrays):
        traffic.append({name: emulator.traffic(array) for name, array in arrays.items()})
        emulator.reset_traffic()

    def plan_call(call, device):
        plans.append(planner.plan_call(call, device, lambda _: 1e9 * rng.random()))
        return plans[-1]

    layout = {"layout": ["NLC", "NHWC"][case.inputs["x"].ndim - 3]} if last else {}
    op = bg.compile(getattr(rules, name), **case.options, **layout)
    inputs, dys = (
        {n: to_device(a) for n, a in case.inputs.items()},
        [*map(to_device, case.cotangents)],
    )
    with mock.patch.object(runner, "plan_call", plan_call):
        y, saved = op.forward(**inputs, **case.floats)
        outputs = y if isinstance(y, tuple) else (y,)
        note_traffic({"x": inputs["x"], next(iter(op.trace.outputs)): outputs[0]})
        grads = op.backward(saved, tuple(dys) if len(dys) > 1 else dys[0])
        note_traffic({"x": inputs["x"], "dy": dys[0], "dx": grads["x"]})
    state = [array for n, array in inputs.items() if n.startswith("running")]
    results = [to_host(array) for array in (*outputs, *state, *grads.values())]
    return results, list(zip(plans, traffic, strict=True))


@pytest.mark.sample(8)
@pytest.mark.parametrize(("name", "shape", "last", "dtype", "sizes"), CASES)
def test_random_tilings(name, shape, last, dtype, sizes, full):
    case = references.sample(name, shape=shape, **sizes)
    inputs = {
        n: a if a.dtype == bool else a.astype(numpy_dtype(dtype)) for n, a in case.inputs.items()
    }
    cotangents = tuple(dy.astype(numpy_dtype(dtype)) for dy in case.cotangents)
    case = replace(case, inputs=inputs, cotangents=cotangents)
    wanted = references.expected(case)
    expected = [*wanted.outputs, *wanted.state.values(), *wanted.grads.values()]
    for seed in range(24 if full else 3):
        found, passes = run_a_random_tiling(name, case, last, seed)
        errors = [references.error(*pair) for pair in zip(found, expected, strict=True)]
        assert max(errors) < TOLERANCES[dtype], (seed, errors)
        for plan, counted in passes:
            planned = [launch_traffic(plan, launch) for launch in plan.launches]
            for array, (loaded, stored) in counted.items():
                assert loaded == sum(each.reads.get(array, 0) for each in planned), (seed, array)
                assert stored == sum(each.writes.get(array, 0) for each in planned), (seed, array)
