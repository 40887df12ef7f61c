"""A module's own forward as a rule: right at other sizes and in both modes, or refused."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import bngraph as bg
import bngraph.torch as bt
from tests.torch.comparing import assert_same_steps, backward_nodes, pair, rand, randomized, step


class OwnNorm(nn.Module):
    def __init__(self, body, width=6):
        super().__init__()
        self.body, self.eps, self.momentum = body, 0.3, 0.2
        self.weight = nn.Parameter(torch.ones(width))
        self.register_buffer("running_var", torch.ones(width))

    def forward(self, x):
        return self.body(self, x)


def rms(self, x):
    return self.weight * x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps)


def divides_by_a_size(self, x):
    return (x - x.sum(1, keepdim=True) / x.shape[1]) * self.weight


def unbiased(self, x):
    return x / (x.var((0, 1), keepdim=True) + self.eps).sqrt() * self.weight


def detaches(self, x):
    return (x - x.mean(-1, keepdim=True).detach()) * self.weight


def without_gradient(self, x):
    with torch.no_grad():
        mean = x.mean(-1, keepdim=True)
    return (x - mean) * self.weight


def reads_data(self, x):
    return (x - x.data.mean(-1, keepdim=True)) * self.weight


def keeps_a_variance(self, x):
    var = x.var((0, 1)) if self.training else self.running_var
    if self.training:
        self.running_var.mul_(1 - self.momentum).add_(self.momentum * var.detach())
    return x / (var + self.eps).sqrt() * self.weight


def stock_rms(self, x):
    return F.rms_norm(x, self.weight.shape, 1 + self.weight, self.eps)


def counts_elements(self, x):
    return x / (x.square().sum() / x.numel() + self.eps).sqrt() * self.weight


def in_groups(self, x):
    groups = x.unflatten(-1, (2, -1))
    return (groups - groups.mean(-1, keepdim=True)).flatten(-2) * self.weight


def branches_on_a_size(self, x):
    return rms(self, x) if x.shape[1] < 5 else (x - x.mean(1, keepdim=True)) * self.weight


def third_dimension(self, x):
    return (x - x.mean(2, keepdim=True)) * self.weight


class HalfSlope(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.clone())
    backward = staticmethod(lambda _, dy: dy / 2)


def own_backward(self, x):
    return rms(self, HalfSlope.apply(x))


def branches_on_data(self, x):
    return rms(self, x) if x.mean() > 0 else x


def sorts(self, x):
    return x - x.sort(-1).values.mean(-1, keepdim=True) * self.weight


IMPORTED = [
    rms, divides_by_a_size, unbiased, detaches, keeps_a_variance, stock_rms, counts_elements,
    in_groups, without_gradient, reads_data,
]  # fmt: skip
TRICKY = [branches_on_a_size, third_dimension, own_backward, branches_on_data, sorts]


@pytest.mark.parametrize("body", IMPORTED)
def test_a_rule_holds_at_other_sizes_and_in_both_modes(body):
    stock = randomized(OwnNorm(body)).double()
    rule = bt.to_rule(stock, rand(1, 6, 6))
    if body is in_groups:
        function = bt.function(rule)
        x = rand(3, 7, 6)
        assert_close(function(x, stock.weight), stock(x))
        return
    ours = bt.module(rule, **{str(rule).split('bg.param("')[1].split('"')[0]: 6}).double()
    ours.load_state_dict(stock.state_dict(), strict=False)
    for training in (True, True, False):
        x = rand(3, 7, 6)
        found, wanted = step(ours.train(training), x), step(stock.train(training), x)
        wanted["state"] = {name: wanted["state"][name] for name in found["state"]}
        assert_close(found, wanted)
    assert ("running_var" in found["state"]) == (body is keeps_a_variance)


@pytest.mark.filterwarnings("ignore::bngraph.torch.ConversionWarning")
@pytest.mark.parametrize("body", [*IMPORTED, *TRICKY])
def test_a_converted_layer_is_never_wrong(body):
    stock, ours = pair(OwnNorm(body))
    other_rank = [] if body is keeps_a_variance else [(2, 3, 4, 6)]
    for shape in [(2, 3, 6), (1, 9, 6), *other_rank]:
        assert_same_steps(stock, ours, rand(*shape))
    stock.eps = ours.eps = stock.momentum = ours.momentum = 0.7
    assert_same_steps(stock, ours, rand(2, 3, 6))
    if body in IMPORTED:
        assert "BngraphBackward" in backward_nodes(ours(rand(2, 3, 6)))


@pytest.mark.parametrize("body", [own_backward, branches_on_data, sorts])
def test_what_is_no_rule_is_refused_and_reported(body):
    with pytest.raises(bg.RuleError, match=r"OwnNorm cannot be imported: .* line \d+"):
        bt.to_rule(OwnNorm(body), torch.randn(2, 3, 6))
    layer = bt.convert(OwnNorm(body))
    with pytest.warns(bt.ConversionWarning, match="OwnNorm runs its own forward, as "):
        layer(torch.randn(2, 3, 6))
    assert bt.report(layer)[0].left.startswith("runs its own forward")


def test_a_stock_norm_with_no_weight_keeps_its_width():
    layer, x = OwnNorm(lambda self, x: F.layer_norm(x, (6,), eps=0.3)), rand(4, 5, 6)
    assert_close(bt.function(bt.to_rule(layer, rand(2, 3, 6)))(x), layer(x))


def test_a_refusal_names_the_operation_and_the_line():
    with pytest.raises(bg.RuleError, match=r"test_importing.py line .*x.sort.*it uses `sort`"):
        bt.to_rule(OwnNorm(sorts), torch.randn(2, 3, 6))


def test_a_rule_is_shared_printed_stored_and_emitted():
    layer, x = randomized(OwnNorm(rms)), torch.randn(2, 3, 6)
    rule = bt.to_rule(layer, x)
    assert bt.to_rule(OwnNorm(rms, width=9), torch.randn(5, 2, 9)) is rule
    assert pickle.loads(pickle.dumps(rule)) is rule
    exec(str(rule), scope := {"__name__": "kept"})
    y, _ = bg.compile(scope[rule.name]).forward(x.numpy(), layer.weight.detach().numpy())
    np.testing.assert_allclose(y, layer(x).detach(), rtol=1e-5)
    assert "weight" in bg.emit(rule, to="numpy")[f"{rule.name}.py"]


@pytest.mark.parametrize("casts_back", [False, True])
def test_the_result_has_the_modules_dtype(casts_back):
    layer = OwnNorm(lambda self, x: rms(self, x).type_as(x) if casts_back else rms(self, x))
    x = torch.randn(2, 3, 6).bfloat16()
    found = bt.function(bt.to_rule(layer, x))(x, layer.weight)
    assert found.dtype is layer(x).dtype is bt.convert(copy.deepcopy(layer))(x).dtype


def test_a_layer_with_an_imported_rule_is_saved_whole():
    stock, ours = pair(nn.Sequential(OwnNorm(rms), nn.SiLU()), fuse=True)
    x = rand(2, 3, 6)
    ours(x)
    torch.save(ours, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert_same_steps(stock, loaded, x)
    assert "SiluBackward0" not in backward_nodes(loaded(x))
