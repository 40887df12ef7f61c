"""Three real processes, against one process on the whole batch."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import bngraph.torch as bt
from bngraph import rules
from bngraph.schedule.arrays import contiguous
from bngraph.schedule.fusion import Fusions, fuse
from bngraph.schedule.sharding_setting import ShardedSetting
from tests.torch import ranks

ON_CARDS = [pytest.param(name, marks=pytest.mark.gpu) for name in ("gloo+cuda", "nccl")]


def run_ranks(folder, backend):
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", ranks.__name__, str(folder), backend]
    root = Path(__file__).parents[2]
    subprocess.run(command, cwd=root, env=os.environ | loopback, check=True, timeout=600)
    return [torch.load(folder / f"{rank}.pt", map_location="cpu") for rank in range(3)]


@pytest.fixture(scope="module")
def on_cpu(tmp_path_factory):
    return run_ranks(tmp_path_factory.mktemp("ranks"), "gloo")


@pytest.fixture(scope="module", params=["gloo", *ON_CARDS])
def results(request, tmp_path_factory):
    if request.param == "gloo":
        return request.getfixturevalue("on_cpu")
    if torch.cuda.device_count() < (3 if request.param == "nccl" else 1):
        pytest.skip("needs more cards")
    return run_ranks(tmp_path_factory.mktemp("ranks"), request.param)


@pytest.mark.parametrize("name", ranks.SCENARIOS)
def test_ranks_match_one_process(results, name):
    layer, inputs, dy = ranks.whole_batch(name)
    tolerances = {"rtol": 1e-9, "atol": 1e-9}
    if name == "large_mean":
        inputs, dy, tolerances = [inputs[0].double()], dy.double(), {"rtol": 1e-5, "atol": 1e-5}
    # PyTorch's own layer wherever it has one.
    layer = bt.revert(layer).double()
    wanted = ranks.step(layer, layer, inputs, dy, ranks=3)
    parts = [each[name] for each in results]
    found = {key: torch.cat([part[key] for part in parts]) for key in ("y", "dx")}
    found["grads"] = {key: sum(part["grads"][key] for part in parts) for key in wanted["grads"]}
    for part in parts:
        assert_close(found | {"state": part["state"]}, wanted, check_dtype=False, **tolerances)
        assert_close(part["state"], parts[0]["state"], rtol=0, atol=0)


def test_parameter_gradients_stay_local(results):
    _, _, dy = ranks.whole_batch("batch_norm")
    for each, own in zip(results, dy.split(ranks.SHARDS), strict=True):
        assert_close(each["batch_norm"]["grads"]["bias"], own.sum((0, 2)))


@pytest.mark.parametrize(
    ("name", "count"),
    [("batch_norm", 2), ("masked_batch_norm", 2), ("fused", 2), ("layer_norm", 0), ("eval", 0)],
)
def test_one_collective_each_way(results, name, count):
    assert [each[name]["collectives"] for each in results] == [count] * 3


@pytest.mark.parametrize("rule", [rules.batch_norm, rules.masked_batch_norm])
def test_a_shard_is_read_once_before_the_collective(rule):
    forms = {"x": contiguous((5, 4, 3), "float32"), "mask": contiguous((5, 3), "bool")}
    forms = {name: form for name, form in forms.items() if name in rule.signature.inputs}
    setting = ShardedSetting(rule.trace(), rule.options({}), forms, "n")
    (exchange,) = setting.split(setting.forward(forms, {}), 8, backward=False).exchanges
    groups = fuse(exchange.shares.program, Fusions()).groups
    assert sum(group.sweeps for group in groups if "x" in group.loads.values()) == 1


def test_kernels_ran_on_every_rank(on_cpu):
    assert all(each["batch_norm_kernels"]["launches"] for each in on_cpu)


def test_a_subgroup_and_unequal_widths(on_cpu):
    assert [each.get("subgroup") for each in on_cpu] == [(1, 2), None, (1, 2)]
    assert [each["unequal_widths"] for each in on_cpu] == pytest.approx([8 / 6] * 3)


def test_all_ranks_refuse_together(on_cpu):
    for each in on_cpu:
        message, unchanged = each["one_value"]
        assert "more than one value per channel, over all ranks" in message
        assert unchanged


def test_second_derivatives_are_those_of_the_whole_batch(on_cpu):
    def plain(x):
        centred = x - x.mean((0, 2), keepdim=True)
        return centred / (centred.square().mean((0, 2), keepdim=True) + 0.3).sqrt()

    _, (x,), dy = ranks.whole_batch("batch_norm")
    found = torch.cat([each["second_order"] for each in on_cpu])
    assert_close(found, ranks.penalty_gradient(plain, x, dy))
