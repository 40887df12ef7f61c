"""Right code is not refuted, and every verdict rests on a sample."""

import sys
import threading
import time
import warnings

import numpy as np
import pytest
import torch

import bngraph as bg
from bngraph import rules

MATRIX = {"x": "n d"}


@bg.rule(x="n d")
def logit(x):
    h = bg.log(x / (1 - x))
    return h - h.mean("d")


def test_a_counterexample_lies_where_the_forward_is_defined():
    def right(dy, h):
        return (dy - dy.mean(1)[:, None]) * np.array((2 + 2 * np.cosh(h)).tolist())

    assert bg.verify(right, logit).verdict == "tested"
    x = bg.verify("dx = dy / (x * (1 - x))", logit).counterexample.inputs["x"]
    assert ((x > 0) & (x < 1)).all()


def test_a_forward_that_is_defined_nowhere_gets_no_verdict():
    @bg.rule(x="n")
    def nowhere(x):
        return bg.sqrt(-1 - x * x)

    with pytest.raises(bg.Error, match="no sample"):
        bg.verify("dx = dy", nowhere)


def opaque(array, dtype=float):
    return np.array(array.tolist(), dtype)


def second_smallest(x):
    at = np.argsort(x, 1)[:, 1:2]
    return x * np.take_along_axis(x, at, 1), (x, at)


def second_smallest_backward(dy, cache):
    x, at = cache
    chosen = np.arange(x.shape[1]) == at
    return dy * np.take_along_axis(x, at, 1) + chosen * (dy * x).sum(1, keepdims=True)


def dropped(x):
    keep = np.random.random(x.shape) < 0.5
    return x * keep, keep


@pytest.mark.parametrize(
    ("forward", "backward"),
    [
        (lambda x: (np.exp(opaque(x, np.float32)), x), lambda dy, x: dy * np.exp(x)),
        (
            lambda x: (x + np.tanh(opaque(x, np.float16)), x),
            lambda dy, x: dy * (1 + np.cosh(x) ** -2),
        ),
        (lambda x: (np.tanh(500 * opaque(x)), x), lambda dy, x: 500 * dy / np.cosh(500 * x) ** 2),
        (second_smallest, second_smallest_backward),
        (dropped, lambda dy, keep: dy * keep),
    ],
)
def test_finite_differences_refute_nothing_right(forward, backward):
    assert bg.verify(backward, forward=forward, inputs=MATRIX).verdict == "tested"


def test_random_forwards():
    state = np.random.get_state()[1].copy()
    redraws = bg.verify(lambda dy, _: dropped(dy)[0], forward=dropped, inputs=MATRIX)
    assert redraws.verdict == "refuted" and (np.random.get_state()[1] == state).all()
    noise = np.random.default_rng(0)
    with pytest.raises(bg.OptionError, match="another result each time"):
        bg.verify(lambda dy, _: dy, forward=lambda x: (x + noise.random(), 0), inputs=MATRIX)


def test_rounding_in_untraced_code_refutes_nothing():
    def raw_moments(dy, x, eps):
        x = opaque(x, np.float32)
        return (dy * (x - x.mean(0)) / np.sqrt((x * x).mean(0) - x.mean(0) ** 2 + eps)).sum(0)

    report = bg.verify(raw_moments, rules.batch_norm, layout="NC", returns="dscale")
    assert report.verdict == "tested"


class SizedByItsFirstBatch:
    gain = None

    def forward(self, x):
        if self.gain is None:
            self.gain = 2 * np.ones(x.shape[1])
        return self.gain * (x - x.mean(0))

    def backward(self, dout):
        return self.gain * (dout - dout.mean(0))


class KeepsItsFirstBatch:
    x = None

    def forward(self, x):
        self.x = x if self.x is None else self.x
        return x * x

    def backward(self, dout):
        return 2 * self.x * dout


def test_layer_objects():
    layer = SizedByItsFirstBatch()
    conditions = bg.verify(layer, inputs=MATRIX).outputs["dx"].conditions
    assert conditions == ["each call has the shape of the first"] and layer.gain is None
    assert bg.verify(KeepsItsFirstBatch, inputs=MATRIX).verdict == "refuted"
    with pytest.raises(bg.OptionError, match="keeps its own parameters"):
        bg.verify(layer, rules.batch_norm, returns="dx")


def test_an_opaque_kernel_that_is_wrong_at_one_rank():
    def first_axis_only(dy):
        return torch.sum(dy, 0).reshape(-1, dy.shape[-1])[0]

    report = bg.verify(first_axis_only, rules.layer_norm, returns="dbias", dtype="float32")
    assert report.verdict == "refuted" and len(report.counterexample.shape) > 2


def test_a_test_of_a_relu_can_be_explained():
    @bg.rule(x="n", w="n")
    def switched(x, w):
        return w * (bg.relu(x) > 0)

    verdicts = [bg.verify(f"dw = dy * (x {sign} 0)", switched).verdict for sign in "><"]
    assert verdicts == ["proved", "refuted"]


def test_threads_leave_the_process_as_it_was():
    def slow(dy, y):
        time.sleep(0.001)
        return y * (dy - (dy * y).sum(-1, keepdims=True))

    verdicts, before = [], (sys.stdout, list(warnings.filters))

    def work():
        verdicts.append(bg.verify(slow, rules.softmax, layout="NC").verdict)

    threads = [threading.Thread(target=work) for _ in range(4)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert verdicts == ["proved"] * 4 and (sys.stdout, warnings.filters) == before


def test_one_mode_of_many_is_verified_alone():
    scope = {}
    switches = ", ".join(f"s{number}=True" for number in range(40))
    exec(f"def centred(x, *, {switches}): return x - x.mean('d') * s0", scope)
    rule = bg.rule(x="n d")(scope["centred"])
    assert "s0=False" in bg.verify("dx = dy", rule).outputs["dx"].diagnosis
    with pytest.raises(bg.OptionError, match="at most 256"):
        bg.derive(rule)


def by_a_frozen_scale(x):
    with torch.no_grad():
        scale = x.abs().sum()
    return x * scale, x


def relu(x):
    return np.maximum(x, 0), x


@pytest.mark.parametrize(
    ("forward", "backward", "expected"),
    [
        (lambda x: (x + (x.round() - x).detach(), x), lambda dy, x: dy, []),
        (lambda x: (x * x.data.clone(), x), lambda dy, x: dy * x, []),
        (lambda x: (x * x.detach(), x), lambda dy, x: 2 * dy * x, "refuted"),
        (lambda x: (x.detach() ** 2, x), lambda dy, x: 2 * dy * x, []),
        (by_a_frozen_scale, lambda dy, x: dy * x.abs().sum(), []),
        (relu, lambda dy, x: dy * (np.maximum(x, 0) > 0), ["x != 0"]),
        (relu, lambda dy, x: dy * (np.maximum(x, 0) >= 0), "refuted"),
        (lambda x: (np.clip(x, -1, 1), x), lambda dy, x: dy * (abs(x.clip(-1, 1)) <= 1), "refuted"),
        (
            lambda x: (np.where(np.round(x) > 127, 127, x), x),
            lambda dy, x: dy * (np.round(x) < 127),
            "tested",
        ),
        (lambda x: (np.prod(x, 1), x), lambda dy, x: (dy * x.prod(1))[:, None] / x, ["x != 0"]),
        (
            lambda x: (x * x, x),
            lambda dy, x: dy * x * (3 if dy.dtype == torch.float16 else 2),
            "refuted",
        ),
        (
            lambda x: (x.var(1), x),
            lambda dy, x: 2 * dy[:, None] * (x - x.mean(1)[:, None]) / x.shape[1],
            ["the arrays are numpy's"],
        ),
    ],
)
def test_what_a_forward_of_ones_own_means(forward, backward, expected):
    dx = bg.verify(backward, forward=forward, inputs=MATRIX).outputs["dx"]
    assert (dx.conditions if dx.verdict == "proved" else dx.verdict) == expected


def test_an_index_in_a_half_type_is_a_condition():
    def forward(x, labels):
        return x.gather(1, labels[:, None])[:, 0], (x, labels)

    def backward(dy, x, labels):
        return dy[:, None] * (torch.arange(x.size(1), dtype=x.dtype) == labels[:, None])

    report = bg.verify(backward, forward=forward, inputs={"x": "n c", "labels": "label: n"})
    assert report.outputs["dx"].conditions == ["c <= 256 in a half type"]
