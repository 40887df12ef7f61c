"""A backward with sums along two different axes reads its inputs once."""

import random
from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch

import bngraph as bg
from bngraph import rules
from bngraph.backends.cuda import runner
from bngraph.backends.cuda.planner.device import DEVICES
from bngraph.backends.cuda.planner.plan import plan_call
from bngraph.backends.cuda.planner.traffic import launch_traffic
from bngraph.backends.emulator import Emulator
from bngraph.bench.skeletons import ROOMY, channels_first_layer_norm
from bngraph.schedule.dry_run import model_forms, plan_passes
from bngraph.schedule.setting import Setting
from bngraph.schedule.traffic import floor_traffic
from tests import references


@bg.rule(x="... (groups k)", z="... (groups k)", scale=bg.param("(groups k)", init=1))
def gated_rms_norm(x, z, scale, *, groups=8, eps=1e-2):
    gated = x * z * bg.sigmoid(z)
    return gated * bg.rsqrt((gated**2).mean("k") + eps) * scale


def plain_gated(x, z, scale):
    gated = (x * torch.nn.functional.silu(z)).unflatten(-1, (8, -1))
    return (gated * (gated.square().mean(-1, True) + 1e-2).rsqrt()).flatten(-2) * scale


def standardized(x, axis):
    return (x - x.mean(axis, True)) * (x.var(axis, False, True) + 1e-5).rsqrt()


PLAIN = {
    rules.adaptive_layer_norm: lambda x, s, b: standardized(x, 2) * s[:, None] + b[:, None],
    channels_first_layer_norm: lambda x, s, b: standardized(x, 1) * s[:, None] + b[:, None],
    gated_rms_norm: plain_gated,
}


def forms_of(op, shape, dtype):
    return model_forms(op.trace, op.options, {"x": shape}, dtype)


@pytest.mark.parametrize("device", ["h100", "h200"])
@pytest.mark.parametrize(
    ("rule", "shape"),
    [
        (rules.adaptive_layer_norm, (4, 9216, 1152)),
        (rules.adaptive_layer_norm, (64, 256, 1152)),
        (channels_first_layer_norm, (96, 192, 28, 28)),
        (gated_rms_norm, (16384, 4096)),
    ],
    ids=["long", "many", "channels first", "gated"],
)
def test_the_plan_is_near_the_floor(rule, shape, device):
    op = bg.compile(rule)
    setting = Setting(op.trace, op.options, forms_of(op, shape, "bfloat16"))
    plan = plan_passes(setting, partial(plan_call, device=DEVICES[device]))[1]
    moved = sum(launch_traffic(plan, launch).total for launch in plan.launches)
    assert moved <= 1.15 * floor_traffic(plan.call).total


@pytest.mark.sample(4)
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    ("rule", "shape"),
    [
        (rules.adaptive_layer_norm, (3, 44, 520)),
        (rules.adaptive_layer_norm, (37, 3, 72)),
        (rules.adaptive_layer_norm, (3, 24, 384)),
        (rules.adaptive_layer_norm, (2, 14, 1024)),
        (channels_first_layer_norm, (5, 70, 196)),
        (channels_first_layer_norm, (3, 9, 51)),
        (gated_rms_norm, (5, 12, 8 * 36)),
    ],
    ids=["long", "many", "held in a warp", "held", "channels first", "odd", "gated"],
)
def test_any_such_tiling_is_right_and_moves_the_planned_bytes(rule, shape, seed):
    rng, plans, op = random.Random(seed), [], bg.compile(rule)
    emulator = Emulator(replace(ROOMY, sm_count=2 + seed), seed=seed)

    def with_column_sums(call, device):
        def bias(launches):
            return 1e3 * rng.random() - 1e6 * bool(launches[0].group.column_sums)

        plans.append(plan_call(call, device, bias))
        return plans[-1]

    shapes = [form.shape for form in forms_of(op, shape, "float32").values()]
    values = [np.random.default_rng(at).normal(1, 2, n) for at, n in enumerate([*shapes, shape])]
    *inputs, dy = (emulator.from_numpy(np.float32(each)) for each in values)
    with mock.patch.object(runner, "plan_call", with_column_sums):
        saved = op.forward(*inputs)[1]
        emulator.reset_traffic()
        found = op.backward(saved, dy)
    leaves = [torch.tensor(each, requires_grad=True) for each in values[:-1]]
    wanted = torch.autograd.grad(PLAIN[rule](*leaves), leaves, torch.tensor(values[-1]))
    for gradient, expected in zip(found.values(), wanted, strict=True):
        assert references.error(emulator.to_numpy(gradient), expected.numpy()) < 2e-5
    planned = [launch_traffic(plans[1], launch) for launch in plans[1].launches]
    assert emulator.traffic(inputs[0]).loaded == emulator.traffic(dy).loaded == dy.host.nbytes
    assert sum(each.reads.get("x", 0) for each in planned) == dy.host.nbytes
    assert emulator.traffic().stored == sum(sum(each.writes.values()) for each in planned)
