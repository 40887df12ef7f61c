"""The benchmark's reference and its peers compute the rule, and its check can fail."""

import numpy as np
import pytest
import torch

import bngraph as bg
from bngraph import rules
from bngraph.bench import contenders, measuring
from bngraph.bench.cases import Case, default_shape
from bngraph.bench.clocks import Clock
from bngraph.bench.problem import Problem
from bngraph.graph.binding import bind
from tests import references
from tests.references import NORMS

CPU = torch.device("cpu")


@bg.rule(x="n 1 (g k) ...", gain=bg.param("", init=1), other="k n", keep=bg.mask("n"))
def every_primitive(x, gain, other, keep, *, g=2, limit=0.7):
    smooth = bg.tanh(x) + bg.erf(x) * bg.sigmoid(other) - bg.log(1 + bg.exp(x)) / bg.sqrt(2 + x * x)
    kinked = bg.abs(x) + bg.maximum(x, other) + bg.minimum(limit, x) + bg.clip(x, -limit, 1)
    chosen = bg.where((x > other) & ~keep | (x >= 2), 2**x, keep * bg.relu(-x))
    size = bg.norm(x, "k ...") + bg.stop_gradient(x.max("n")) * bg.where(x.size("k") > 1, 1, 2)
    return (smooth + kinked + chosen) * gain / bg.rsqrt(1 + size**2), other.max("k") + x.mean()


def statuses(case, *peers):
    entries = measuring.measure(case, peers, Clock(repeats=1), lambda _: None).entries
    return {name: entry.note or entry.status for name, entry in entries.items()}


@pytest.mark.sample(12)
@pytest.mark.parametrize(("name", "switches"), references.MODES, ids=references.MODE_IDS)
def test_the_composite_is_the_plain_forward(name, switches):
    sample = references.sample(name, switches)
    inputs = [torch.tensor(each) for each in sample.inputs.values()]
    options = {**sample.options, **sample.floats}
    problem = Problem(Case(getattr(rules, name), inputs[0].shape, "float64", options), CPU)
    shapes = {key: each.shape for key, each in sample.inputs.items()}
    checked = problem.case.rule.options(options)
    problem.binding = bind(problem.trace, checked.layout, shapes, checked.sizes)
    outputs = contenders.composite_forward(problem)(*inputs)
    expected = references.expected(sample)
    for found, wanted in zip(outputs, expected.outputs, strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-12)
    for key, wanted in expected.state.items():
        np.testing.assert_allclose(inputs[list(sample.inputs).index(key)], wanted, atol=1e-12)


@pytest.mark.sample(10)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("name", NORMS)
def test_every_shipped_rule_passes_the_check_beside_pytorch(name, dtype):
    rule = getattr(rules, name)
    last = str(rule.signature.first.pattern).split()[0] in ("n", "(ghosts") and "layer" not in name
    case = Case(rule, (32, 3, 5, 64), dtype, {"layout": "NHWC"} if last else {})
    # On a CPU, ATen sums some gradients in half precision, and rightly fails the check.
    peers = ["eager", "aten"] if dtype == "float32" else ["eager"]
    assert set(statuses(case, *peers).values()) == {"timed"}


@pytest.mark.usefixtures("quick_compiler")
@pytest.mark.parametrize(
    "case",
    [
        Case(every_primitive, (5, 3, 1, 6), "float32", {"layout": "... n 1 (g k)"}),
        Case(rules.batch_norm, (6, 3, 5, 4), "bfloat16", {"layout": "NHWC", "momentum": 0.3}),
        Case(rules.batch_renorm, (6, 4), "float32"),
    ],
    ids=str,
)
def test_the_compilers_take_the_same_forward(case):
    found = statuses(case, "eager", "torch.compile", "xla")
    assert found == dict.fromkeys(["bngraph", "eager", "torch.compile", "xla"], "timed")


def test_tensors_lie_in_the_layouts_order():
    problem = Problem(Case(rules.masked_batch_norm, (2, 5, 3), "float16", {"layout": "NLC"}), CPU)
    problem.fill(copies=2)
    for inputs, (dy,) in problem.samples:
        assert (inputs["x"].shape, inputs["x"].stride()) == ((2, 3, 5), (15, 1, 3))
        assert (dy.stride(), dy.dtype) == ((15, 1, 3), torch.float16)
        assert (inputs["scale"].dtype, inputs["mask"].dtype) == (torch.float32, torch.bool)


@pytest.mark.parametrize(
    ("name", "forward", "backward"),
    [("batch_norm", 2, 3), ("batch_norm_add_relu", 3, 4), ("add_rms_norm", 4, 5)],
)
def test_the_floor_counts_each_full_size_array_once(name, forward, backward):
    problem = Problem(Case(getattr(rules, name), (4, 3, 5), "float32"), CPU)
    assert problem.floor_units() == {"forward": forward, "backward": backward}


def frozen_statistics(x, scale, bias, running_mean, running_var, *settings):
    y, mean, inv_std = torch.native_batch_norm(x, scale, bias, running_mean, running_var, *settings)
    wrong = (x - mean.detach()) * inv_std.detach() * scale + bias
    return ((y.detach() + (wrong - wrong.detach())).to(x.dtype),)


def stateless(x, scale, bias, running_mean, running_var, *settings):
    return torch.native_batch_norm(x, scale, bias, None, None, *settings)


def with_last(value):
    def batch_norm(*arguments):
        y = torch.native_batch_norm(*arguments)[0].clone()
        y[-1, -1] = value
        return (y,)

    return batch_norm


@pytest.mark.parametrize(
    ("batch_norm", "named"),
    [
        (frozen_statistics, "dx"),
        (stateless, "running_"),
        (with_last(torch.nan), "y"),
        (with_last(9), "y"),
    ],
)
def test_a_wrong_peer_is_named_and_never_timed(monkeypatch, batch_norm, named):
    monkeypatch.setitem(measuring.MAKERS, "aten", lambda p: contenders._native(batch_norm, p))
    case = Case(rules.batch_norm, (50_000, 3), "bfloat16", {"momentum": 0.5})
    measured = measuring.measure(case, ["aten"], Clock(repeats=1), lambda _: None)
    entry = measured.entries["aten"]
    assert (entry.status, entry.times) == ("wrong", {})
    assert entry.note.startswith(named)
    assert measured.best_peer("forward") is None


def test_a_rule_that_needs_positive_data_gets_it():
    @bg.rule(x="n d", bias=bg.param("d"))
    def log_norm(x, bias):
        shifted = bg.log(x) + bias
        return shifted - shifted.mean("n")  # so the gradient of bias is exactly zero

    assert set(statuses(Case(log_norm, (40, 3), "float32"), "eager").values()) == {"timed"}


@pytest.mark.parametrize("on_card", [False, True])
@pytest.mark.parametrize(
    ("rule", "options"),
    [
        *((getattr(rules, name), {}) for name in NORMS),
        (rules.group_norm, {"groups": 48, "layout": "NDHWC"}),
        (rules.batch_norm, {"layout": "NC"}),
        (rules.layer_norm, {"d": (6, 50)}),
        (rules.layer_norm, {"layout": "NCL"}),
        (every_primitive, {}),
    ],
)
def test_any_rule_has_a_default_shape(rule, options, on_card):
    problem = Problem(Case(rule, default_shape(rule, options, on_card), "float16", options), CPU)
    assert 0.5 < problem.elements / (1 << 25 if on_card else 1 << 20) < 8
