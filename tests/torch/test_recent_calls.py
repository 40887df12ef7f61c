"""A call that follows many alike must still be told apart from them."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import bngraph as bg
import bngraph.torch as bt
from bngraph import rules
from bngraph.errors import ArrayError
from bngraph.torch import eager
from tests.torch.comparing import pair, rand

SHAPE = 3, 4, 6
KINDS = [nn.BatchNorm1d(4, 0.1), nn.LayerNorm(6, 0.1), nn.GroupNorm(2, 4, 0.1), nn.RMSNorm(6, 0.1)]


def gradients(layer, x, dy):
    y = layer(x)
    leaves = [each for each in (x, *layer.parameters()) if each.requires_grad]
    return y, torch.autograd.grad(y, leaves, dy), layer.state_dict()


@pytest.fixture(params=KINDS, ids=lambda kind: type(kind).__name__)
def warm(request):
    layers = pair(copy.deepcopy(request.param))
    for _ in range(3):
        x, dy = rand(*SHAPE).requires_grad_(), rand(*SHAPE)
        assert_close(*(gradients(layer, x, dy) for layer in layers))
    return layers


def test_a_third_call_is_not_described(warm, monkeypatch):
    monkeypatch.setattr(eager, "describe", None)
    x, dy = rand(*SHAPE).requires_grad_(), rand(*SHAPE)
    assert_close(*(gradients(layer, x, dy) for layer in warm))


UNLIKE = {
    "transposed": lambda: rand(6, 4, 3).permute(2, 1, 0),
    "with gaps": lambda: rand(3, 4, 12)[..., ::2],
    "broadcast": lambda: rand(1, 4, 6).expand(SHAPE),
    "misaligned": lambda: rand(73)[1:].view(SHAPE),
    "negated lazily": lambda: torch._neg_view(rand(*SHAPE)),
}


@pytest.mark.parametrize("make", UNLIKE.values(), ids=UNLIKE)
def test_another_input_or_cotangent_of_the_same_shape(warm, make):
    for _ in range(3):
        for x, dy in (make(), rand(*SHAPE)), (rand(*SHAPE), make()):
            x = x.detach().requires_grad_()
            assert_close(*(gradients(layer, x, dy) for layer in warm))


def test_the_input_as_its_own_cotangent(warm):
    for _ in range(3):
        x = rand(*SHAPE).requires_grad_()
        assert_close(*(gradients(layer, x, x) for layer in warm))


CHANGES = {
    "eps": lambda layer: setattr(layer, "eps", 0.7),
    "a whole eps": lambda layer: setattr(layer, "eps", 1),
    "no momentum": lambda layer: setattr(layer, "momentum", None),
    "frozen": lambda layer: layer.weight.requires_grad_(False),
    "eval": nn.Module.eval,
    "no bias": lambda layer: setattr(layer, "bias", None),
    "new strides": lambda layer: setattr(
        layer.weight, "data", layer.weight.detach().repeat_interleave(2)[::2]
    ),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_layer_that_changes(warm, change):
    x, dy = rand(*SHAPE).requires_grad_(), rand(*SHAPE)
    for layer in warm:
        change(layer)
    assert_close(*(gradients(layer, x, dy) for layer in warm))


def _tangent(layer, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(layer(forward_ad.make_dual(x, x.cos()))).tangent


def _recomputed(layer, x):
    return torch.autograd.grad(checkpoint(layer, x, use_reentrant=False).sin().sum(), x)


def _saved_trace(layer, x):
    file = io.BytesIO()
    torch.jit.save(torch.jit.trace(layer, x, check_trace=False), file)
    return torch.jit.load(io.BytesIO(file.getvalue()))(x.cos())


WATCHERS = {
    "forward mode": _tangent,
    "checkpoint": _recomputed,
    "jit": _saved_trace,
    "make_fx": lambda layer, x: make_fx(layer)(x)(x.cos()),
    "export": lambda layer, x: torch.export.export(layer, (x,)).module()(x.cos()),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("watch", WATCHERS.values(), ids=WATCHERS)
def test_tracers_and_transforms_still_see_the_call(warm, watch):
    x = rand(*SHAPE).requires_grad_()
    assert_close(*(watch(layer, x) for layer in warm))


@pytest.mark.filterwarnings("ignore")
def test_tensors_without_plain_memory_are_refused():
    function = bt.function(rules.layer_norm)
    x, scale = rand(3, 4), rand(4)
    for _ in range(3):
        function(x, scale, None)
    freed = rand(4)
    freed.untyped_storage().resize_(0)
    for odd in scale.to_sparse(), torch.nested.nested_tensor([scale[0], scale[1]]), [1.0] * 4:
        with pytest.raises(ArrayError, match="scale"):
            function(x, odd, None)
    recognisers = [each for found in function._mode.recent.values() for each, _ in found]
    assert any(each((x, scale, None, 0.1)) for each in recognisers)
    assert not any(each((x, freed, None, 0.1)) for each in recognisers)


def test_state_that_comes_to_overlap_is_refused():
    function, x, memory = bt.function(rules.batch_norm), rand(*SHAPE), rand(8).abs()
    for _ in range(3):
        function(x, None, None, memory[:4], memory[4:])
    before = memory.clone()
    with pytest.raises(ArrayError, match="shares memory"):
        function(x, None, None, memory[:4], memory[2:6])
    assert torch.equal(memory, before)


def test_another_back_end_is_obeyed(warm, monkeypatch):
    monkeypatch.setattr("bngraph.backends.cpu.runner.CpuRunner.__call__", None)
    x, dy = rand(*SHAPE).requires_grad_(), rand(*SHAPE)
    with bg.use_backend("numpy"):
        assert_close(*(gradients(layer, x, dy) for layer in warm))
