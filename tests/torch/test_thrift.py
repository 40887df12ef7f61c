"""On a CPU a converted layer keeps no more for its backward than the stock one."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import bngraph.torch as bt
from bngraph import rules
from tests.torch import models
from tests.torch.comparing import assert_same_steps, pair, rand, step


def kept_bytes(model, x):
    storages = {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model(x.clone().requires_grad_())
    return sum(storages.values())


SHORT_ROWS = {
    "layer norm": lambda: nn.LayerNorm(21, 0.1),
    "with GELU": lambda: nn.Sequential(nn.LayerNorm(21, 0.1), nn.GELU()),
    "group norm": lambda: nn.GroupNorm(3, 6, 0.1),
    "instance norm": lambda: nn.InstanceNorm1d(6, 0.1),
}


@pytest.mark.parametrize("make", SHORT_ROWS.values(), ids=SHORT_ROWS)
def test_short_rows_keep_no_more(make):
    x = rand(90, 6, 21)
    assert_same_steps(*pair(make(), fuse=True), x)
    stock, ours = pair(make(), dtype=torch.float32, fuse=True)
    assert kept_bytes(ours, x.float()) <= kept_bytes(stock, x.float())


def test_a_mean_that_is_found_again_is_as_accurate():
    stock, ours = pair(nn.LayerNorm(37), dtype=torch.float32)
    x = (rand(300, 37) + 1e4).float()
    x[0], x[1, 0] = 5, 1e6
    found, wanted = step(ours, x), step(stock.double(), x.double())
    for name in ("weight", "bias"):
        assert_close(found["grads"][name].double(), wanted["grads"][name], rtol=2e-5, atol=2e-5)
    largest = wanted["dx"][0].abs().amax(1, keepdim=True)
    assert ((found["dx"][0] - wanted["dx"][0]).abs() <= 2e-6 * largest).all()


def test_a_residual_block_keeps_no_mask():
    stock, ours = pair(models.TorchvisionBlock(3, 4), dtype=torch.float32, fuse=True)
    x, statistics = rand(5, 3, 20, 21).float(), 3 * 2 * 4 * 8
    assert kept_bytes(ours, x) <= kept_bytes(stock, x) + statistics


@pytest.mark.parametrize(
    ("model", "shape"),
    [(models.TorchvisionBlock(3, 4), (2, 3, 4, 5)), (nn.LayerNorm(5, 0.1), (300, 5))],
    ids=["block", "rows"],
)
def test_second_derivatives(model, shape):
    x, results = rand(*shape).requires_grad_(), []
    for each in pair(model, fuse=True):
        (slope,) = torch.autograd.grad(each(x).sin().sum(), x, create_graph=True)
        results.append(torch.autograd.grad(slope.square().sum(), x))
    assert_close(*results)


def test_the_output_of_a_rule_may_still_be_changed_in_place():
    x, layer = rand(3, 4, 5).requires_grad_(), bt.module(rules.batch_norm_add_relu, c=4).double()
    (doubled,) = torch.autograd.grad(layer(x, x.cos()).mul_(2).sum(), x)
    assert_close(doubled, 2 * torch.autograd.grad(layer(x, x.cos()).sum(), x)[0])


def test_an_imported_norm_keeps_no_mask_for_its_relu():
    frozen = pytest.importorskip("torchvision.ops").FrozenBatchNorm2d(3)
    model = nn.Sequential(frozen, nn.ReLU(), nn.Conv2d(3, 2, 1))
    x, statistics = rand(5, 3, 20, 21), 4 * 3 * 8
    stock, ours = pair(model, fuse=True)
    assert_same_steps(stock, ours, x)
    assert kept_bytes(ours, x) <= kept_bytes(stock, x) + statistics
