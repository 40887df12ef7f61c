"""Norms and their neighbours, written in the odd ways that people write them."""

import functools
import sys
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import bngraph as bg
import bngraph.torch as bt
from tests.torch.comparing import assert_same_steps, backward_nodes, pair, rand, step
from tests.torch.test_importing import OwnNorm, rms

pytestmark = pytest.mark.filterwarnings("error::bngraph.torch.ConversionWarning")

EPS, SEEN = 0.3, []


def runs_a_rule(layer, x):
    return "BngraphBackward" in backward_nodes(layer(x.clone().requires_grad_()))


class NormThen(nn.Module):
    def __init__(self, after):
        super().__init__()
        self.norm, self.after = nn.LayerNorm(5, 0.1), after

    def forward(self, x):
        return self.after(self.norm(x))


def flat_relu(x):
    return x.flatten(1).relu()


def by_rank(x):
    return x.relu() if x.dim() == 2 else x.tanh()


def squeezed_tanh(x):
    return x.squeeze().tanh()


@pytest.mark.parametrize(
    "after", [nn.Flatten(), nn.Dropout(0), flat_relu, by_rank, squeezed_tanh, torch.detach]
)
def test_what_only_looks_elementwise_on_a_matrix_is_not_fused(after):
    (stock, ours), x = pair(NormThen(after), fuse=True), rand(3, 1, 4, 5)
    assert_close(ours(x), stock(x))
    assert ours(x).requires_grad == stock(x).requires_grad
    assert not bt.report(ours)[0].fused


class ChannelNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.skip = nn.LayerNorm(4, 0.1), nn.Identity()

    def forward(self, x):
        y = self.skip(self.norm(x.movedim(1, -1))).movedim(-1, 1).contiguous()
        return F.leaky_relu(y, negative_slope=0.3)


class ConvNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.bn = nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4, 0.1)

    def forward(self, x):
        return self.bn(self.conv(x))


APART = {
    "by a transposition": ChannelNorm,
    "by a wrapper": lambda: nn.Sequential(ConvNorm(), nn.Hardswish()),
    "by a sequence": lambda: nn.Sequential(nn.Sequential(nn.GroupNorm(2, 4)), nn.SiLU()),
}


@pytest.mark.parametrize("make", APART.values(), ids=APART)
def test_an_activation_that_stands_apart_is_fused(make):
    (stock, ours), x = pair(make(), fuse=True), rand(3, 4, 5)
    assert_same_steps(stock, ours, x)
    assert ours(x).stride() == stock(x).stride()
    assert not any(name.startswith(("Leaky", "Hard", "Silu")) for name in backward_nodes(ours(x)))
    assert sum(bt.report(ours)[0].fused.values()) == 1
    for model in stock, ours:
        next(model.children()).register_forward_hook(lambda _, __, y: 1 - y)
    assert_same_steps(stock, ours, x)


class Viewing(nn.Sequential):
    def forward(self, x):
        return super().forward(x).view(len(x), -1)


@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.parametrize("norm", [nn.LayerNorm([4, 2, 5]), nn.InstanceNorm2d(4)], ids=str)
def test_a_result_that_can_be_viewed_stays_so(norm, fuse):
    stock, ours = pair(Viewing(nn.Sequential(norm, nn.SiLU())), fuse=fuse)
    x = rand(3, 4, 2, 5).contiguous(memory_format=torch.channels_last)
    assert_close(ours(x), stock(x))


class ConfiguredNorm(nn.Module):
    shift = 0.5

    def __init__(self):
        super().__init__()
        self.config, self.options = SimpleNamespace(inner=SimpleNamespace(gain=2.0)), {"power": 2}

    def forward(self, x):
        spread = x.pow(self.options["power"]).mean(-1, keepdim=True) + EPS
        return self.config.inner.gain * x * spread.rsqrt() + self.shift


def test_settings_are_followed_wherever_they_are_kept(monkeypatch):
    (stock, ours), x = pair(ConfiguredNorm()), rand(3, 5)
    changes = [
        lambda layer: None,
        lambda layer: setattr(layer.config.inner, "gain", 3.0),
        lambda layer: layer.options.update(power=4),
        lambda layer: monkeypatch.setattr(ConfiguredNorm, "shift", 0.9),
        lambda layer: monkeypatch.setattr(sys.modules[__name__], "EPS", 0.7),
    ]
    for change in changes:
        change(stock), change(ours)
        assert_close(step(ours, x), step(stock, x))
        assert runs_a_rule(ours, x)


def test_a_setting_that_keeps_changing_ends_the_imports(monkeypatch):
    monkeypatch.setattr("bngraph.torch.imported_layers._MOST_IMPORTS", 1)
    (stock, ours), x = pair(OwnNorm(rms)), rand(3, 6)
    ours.step = "first"
    assert runs_a_rule(ours, x)
    ours.step = "second"
    with pytest.warns(bt.ConversionWarning, match="settings keep changing"):
        assert not runs_a_rule(ours, x)
    ours.step = "third"
    assert_close(ours(x), stock(x))
    assert "settings keep changing" in bt.report(ours)[0].left


class AskingNorm(nn.Module):
    def forward(self, x):
        return x - x.mean(0 if torch.is_grad_enabled() else 1, keepdim=True)


class LoggingNorm(nn.Module):
    def forward(self, x):
        SEEN.append(x.mean())
        return x - x.mean()


def notes_a_statistic(self, x):
    self.notes.shape = x.dim()
    return rms(self, x)


def test_what_a_trace_cannot_see_is_refused(monkeypatch):
    monkeypatch.setattr(sys.modules[__name__], "SEEN", [])
    noting, x = OwnNorm(notes_a_statistic), torch.randn(3, 6)
    noting.notes = SimpleNamespace()
    for layer, cause in (AskingNorm(), "is_grad"), (LoggingNorm(), "append"), (noting, "notes"):
        with torch.no_grad(), pytest.warns(bt.ConversionWarning, match=cause):
            assert_close(bt.convert(layer)(x), bt.revert(layer)(x))
    assert_close(SEEN, [x.mean()] * 2)


def assigns(self, x):
    y = x / (self.running_var + x.var(0)).sqrt() / self.running_var
    if self.training:
        self.running_var = 0.8 * self.running_var + self.momentum * x.var(0).detach()
    return y * self.weight


def writes_data(self, x):
    if self.training:
        self.running_var.data.mul_(0.8).add_(self.momentum * x.data.var(0))
    return rms(self, x)


def spans_the_range(self, x):
    return (x - x.min()) / (x.max() - x.min()) * self.weight


def repeats(self, x):
    return (x - x.mean(0, keepdim=True).repeat(x.shape[0], 1)) * self.weight


def halves_a_size(self, x):
    return rms(self, x) / (x.shape[0] // 2)


def merges_heads(self, x):
    return rms(self, x).transpose(0, 1).reshape(-1)


def transposes(self, x):
    return rms(self, x).t().contiguous()


@pytest.mark.parametrize(
    "body",
    [assigns, writes_data, spans_the_range, repeats, halves_a_size, merges_heads, transposes],
)
def test_other_styles_are_imported(body):
    stock, ours = pair(OwnNorm(body))
    for x in rand(4, 6), rand(7, 6).round():
        assert_same_steps(stock, ours, x, modes=(True, False))
        assert runs_a_rule(ours, x)
        assert ours(x).stride() == stock(x).stride()


def test_a_branch_on_a_single_sample_becomes_a_requirement():
    layer = OwnNorm(lambda self, x: rms(self, x - x.mean(0) if x.shape[0] > 1 else x)).double()
    function, x = bt.function(bt.to_rule(layer, rand(3, 6))), rand(5, 6)
    assert_close(function(x, layer.weight), layer(x))
    with pytest.raises(bg.ShapeError):
        function(x[:1], layer.weight)


def test_an_assertion_on_a_size_still_raises():
    def body(self, x):
        torch._assert(x.shape[0] < 9, "too long")
        return rms(self, x)

    layer = bt.convert(OwnNorm(body))
    assert runs_a_rule(layer, torch.randn(4, 6))
    with pytest.raises(AssertionError, match="too long"):
        layer(torch.randn(9, 6))


def centres_first(self, x):
    return rms(self, x - x.mean(-1, keepdim=True))


def test_an_input_that_the_module_does_not_keep_may_be_overwritten():
    def residual(layer, x):
        h = x * 2
        h += layer(h)
        return h

    (stock, ours), x = pair(OwnNorm(centres_first)), rand(3, 6)
    assert_close(*(step(m, x, call=lambda x, m=m: residual(m, x)) for m in (ours, stock)))


def test_features_made_in_inference_mode_can_be_trained_on():
    with torch.inference_mode():
        x = rand(3, 6)
    layers = pair(OwnNorm(lambda self, x: F.normalize(x, dim=-1) * self.weight))
    assert_close(*(torch.autograd.grad(layer(x).sum(), layer.weight) for layer in layers))


class Conditioned(ChannelNorm):
    def forward(self, x, shift=None, *, flip=False):
        y = self.norm(x.transpose(1, 2)).transpose(1, 2)
        return F.silu(y if shift is None else y + shift) * (-1 if flip else 1)


def test_arguments_that_have_their_defaults_do_not_undo_a_fusion():
    (stock, ours), x = pair(Conditioned(), fuse=True), rand(3, 4, 5)
    usual = [((x, None), {}), ((), {"flip": False, "x": x})]
    for at, (args, kwargs) in enumerate([*usual, ((x, x), {}), ((x,), {"flip": True})]):
        y = ours(*args, **kwargs)
        assert_close(y, stock(*args, **kwargs))
        assert ("SiluBackward0" in backward_nodes(y)) == (at >= len(usual))
    with pytest.raises(TypeError, match="forward"):
        ours(x, scale=2)


@pytest.mark.parametrize("name", ["silu", "gelu_pytorch_tanh"])
def test_the_activations_of_transformers_are_fused(name):
    activation = pytest.importorskip("transformers.activations").ACT2FN[name]
    (stock, ours), x = pair(NormThen(activation), fuse=True), rand(3, 5)
    assert_same_steps(stock, ours, x)
    assert ours(x).grad_fn.name() == "BngraphBackward"


def doubling(forward):
    @functools.wraps(forward)
    def wrapper(*args, **kwargs):
        return 2 * forward(*args, **kwargs)

    return wrapper


class Decorated(NormThen):
    @doubling
    @doubling
    def forward(self, x):
        return F.silu(self.norm(x))


def test_a_decorated_forward_is_fused_and_keeps_its_decorators():
    (stock, ours), x = pair(Decorated(None), fuse=True), rand(3, 5)
    assert_same_steps(stock, ours, x)
    assert "SiluBackward0" not in backward_nodes(ours(x))
