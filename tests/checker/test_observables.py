"""What a function can observe is symbolic, followed both ways, or named in a condition."""

import collections
import itertools
import random

import numpy as np
import pytest
import torch

import bngraph as bg
from bngraph import rules


@bg.rule(x="n d", bias=bg.param("d"))
def shifted(x, bias):
    return x + bias


@bg.rule(x="b t d", gain=bg.param("d", init=1))
def gained(x, gain):
    return (x - x.mean("d")) * gain


def dbias_of(backward, **options):
    return bg.verify(backward, shifted, returns="dbias", **options).outputs["dbias"]


def doubled_if(test):
    return lambda dy: torch.sum(dy, 0) * (2 if test(dy) else 1)


@pytest.mark.parametrize(
    ("test", "circumstance"),
    [
        (lambda dy: dy.dtype == torch.float32, "float32"),
        (lambda dy: dy.dtype is torch.bfloat16, "bfloat16"),
        (lambda dy: torch.finfo(dy.dtype).max < 1e5, "float16"),
        (lambda dy: not dy.is_contiguous(), "non-contiguous"),
        (lambda dy: not (dy * 2).is_contiguous(), "non-contiguous"),
    ],
)
def test_a_wrong_branch_that_can_be_run_is_refuted(test, circumstance):
    found = dbias_of(doubled_if(test))
    assert found.verdict == "refuted" and circumstance in found.counterexample.condition
    assert np.allclose(found.counterexample.actual, 2 * found.counterexample.expected)


@pytest.mark.parametrize(
    ("test", "condition"),
    [
        (lambda dy: dy.is_cuda, "the arrays are on the CPU"),
        (lambda dy: dy.device.type != "cpu", "the arrays are on the CPU"),
        (lambda dy: dy.requires_grad, "not dy.requires_grad"),
        (lambda dy: isinstance(dy, torch.nn.Parameter), "not isinstance(array, Parameter)"),
        (lambda dy: hasattr(dy, "main_grad"), "not hasattr(array, 'main_grad')"),
        (lambda dy: type(dy) is torch.nn.Parameter, "type(dy) is Tensor"),
        (lambda dy: torch.is_autocast_enabled(), "not torch.is_autocast_enabled()"),
    ],
)
def test_a_wrong_branch_that_cannot_be_run_is_a_condition(test, condition):
    found = dbias_of(doubled_if(test))
    assert (found.verdict, found.conditions) == ("proved", [condition])


def test_branches_that_are_all_right_need_no_condition():
    def backward(dy):
        assert dy.is_floating_point() and dy.dtype != torch.float16
        dy = dy if dy.is_contiguous() else dy.contiguous()
        total = dy.cpu().sum(0) if dy.is_cuda else dy.float().sum(0)
        return total.to(dy.device, dy.dtype)

    found = dbias_of(backward)
    assert (found.verdict, found.conditions) == ("proved", [])


def casts_by_torch(dy, x, gain):
    g = dy.float().mul_(gain)
    return g - g.mean(-1, True), torch.sum(dy * (x - x.mean(-1, True)), (0, 1))


def casts_by_numpy(dy, x, gain):
    g = np.asarray(dy, np.float32)
    g *= gain
    return g - g.mean(-1)[..., None], np.sum(dy * (x - x.mean(-1)[..., None]), (0, 1))


def writes_through_a_reshape(dy, x, gain):
    g = dy * gain
    rows = g.reshape(-1, len(gain))
    rows -= rows.mean(1)[:, None]
    return g, np.sum(dy * (x - x.mean(-1)[..., None]), (0, 1))


@pytest.mark.parametrize(
    ("backward", "wrong", "circumstance"),
    [
        (casts_by_torch, "dgain", "float32"),
        (casts_by_numpy, "dgain", "float32"),
        (writes_through_a_reshape, "dx", "non-contiguous"),
    ],
)
def test_what_is_a_view_only_sometimes_is_both(backward, wrong, circumstance):
    outputs = bg.verify(backward, gained).outputs
    assert [name for name in outputs if outputs[name].verdict != "proved"] == [wrong]
    assert circumstance in outputs[wrong].counterexample.condition


def test_a_bare_squeeze_is_a_branch_on_sizes():
    def backward(dy, gain):
        g = dy * gain
        return g - g.mean(-1, keepdims=True).squeeze()[..., None]

    assert bg.verify(backward, gained, returns="dx").outputs["dx"].conditions == ["t != 1"]


LIMIT = 3 * 10**6
CAPPED = [
    lambda dy: sum([row for row in dy][:LIMIT]),  # noqa: C416
    lambda dy: sum(itertools.islice(dy, 64 * 1024)),
    lambda dy: sum(collections.deque((row for row in dy), 300 * len("padding") ** 3)),
    lambda dy: sum(row for row, _ in zip((row for row in dy), range(LIMIT), strict=False)),
    lambda dy: sum(row * (at < LIMIT) for at, row in enumerate(row for row in dy)),
    lambda dy: sum(list(dy)[slice(len("padding") ** 6)]),
]


@pytest.mark.parametrize("backward", CAPPED)
def test_a_cap_too_large_to_run_stops_the_proof(backward):
    assert dbias_of(backward).verdict == "tested"


def test_sizes_past_the_codes_own_numbers_are_run():
    assert dbias_of(lambda dy: sum(list(dy)[:4096])).counterexample.shape == (4097, 1)


def test_integers_that_can_wrap():
    @bg.rule(x="n d", keep=bg.mask("n d"))
    def averaged(x, keep):
        return bg.where(keep, x, 0).sum("d") / bg.maximum(keep.sum("d"), 1)

    def counting_in(dtype):
        def backward(dy, keep):
            return keep * (dy / np.maximum(np.einsum("nd->n", keep.astype(dtype)), 1))[:, None]

        return bg.verify(backward, averaged).verdict

    assert (counting_in(np.int64), counting_in(np.uint8)) == ("proved", "refuted")

    def squares_a_size(dy):
        n = np.int32(len(dy))
        return dy.mean(0) * (n * n) / n

    assert "n**2 < 2**31" in dbias_of(squares_a_size).conditions


def swallows_the_tracers_error(dy):
    try:  # noqa: SIM105
        dy = np.nan_to_num(dy, copy=True).clip(-1e3, 1e3)
    except TypeError:
        pass
    return dy.sum(0)


def compares_modules(dy, xp=np):
    return (dy.clip(-1e3, 1e3) if xp is np else dy).sum(0)


def asks_for_the_type(dy):
    return (dy.clip(-1e3, 1e3) if type(dy) is np.ndarray else dy).sum(0)


def asks_for_an_attribute(dy):
    return (dy.clip(-1e3, 1e3) if getattr(dy, "__array_interface__", None) else dy).sum(0)


@pytest.mark.parametrize(
    "backward",
    [swallows_the_tracers_error, compares_modules, asks_for_the_type, asks_for_an_attribute],
)
def test_the_way_that_real_arrays_take_is_judged(backward):
    assert dbias_of(backward).verdict == "refuted"


def test_luck_and_memory_stop_a_proof():
    calls = []

    def tires(dy):
        calls.append(1)
        return dy.sum(0) * (len(calls) < 10**9)

    assert dbias_of(tires).verdict == "tested"
    assert dbias_of(lambda dy: dy.sum(0) * (random.random() > 1e-12)).verdict == "tested"


def test_what_a_branch_on_sizes_finds_is_kept():
    def from_the_result(dy, x, y, gain):
        centred = y / gain if len(dy) == 1 else x - x.mean(-1)[..., None]
        return (dy * centred).sum((0, 1))

    found = bg.verify(from_the_result, gained, returns="dgain").outputs["dgain"]
    assert found.conditions == ["gain != 0"]

    def resets_when_huge(dy, running_var):
        if len(dy) > 10**8:
            running_var[:] = 1
        return dy.sum(0)

    report = bg.verify(resets_when_huge, rules.batch_norm, layout="NC", returns="dbias")
    assert report.verdict == "tested" and "writes the state" in str(report)


def affine(*, flag_for_bias=2, skips_without_weight=False, offset=0):
    class Affine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight=None, bias=None):
            ctx.save_for_backward(x, weight)
            y = x * 1 if weight is None else x * (weight + offset)
            return y if bias is None else y + bias

        @staticmethod
        def backward(ctx, dy):
            (x, weight), needs = ctx.saved_tensors, ctx.needs_input_grad
            dx = dy * (not skips_without_weight) if weight is None else dy * weight
            dweight = (dy * x).sum(0) if needs[1] else None
            return dx, dweight, dy.sum(0) if needs[flag_for_bias] else None

    return Affine


@bg.rule(x="n d", weight=bg.param("d", init=1), bias=bg.param("d"))
def affine_rule(x, weight, bias):
    return x * weight + bias


@pytest.mark.parametrize(
    "truth", [{"rule": affine_rule}, {"inputs": {"x": "n d", "weight": "d", "bias": "d"}}]
)
def test_each_way_to_call_a_function(truth):
    right = bg.verify(affine(), **truth)
    assert right.verdict == "proved" and not any(o.conditions for o in right.outputs.values())
    misflagged = bg.verify(affine(flag_for_bias=0), **truth).outputs["dbias"]
    assert "returns None for dbias where x needs no gradient" in misflagged.diagnosis
    skipping = bg.verify(affine(skips_without_weight=True), **truth).outputs["dx"]
    assert skipping.counterexample.condition == "weight is None"


def test_a_backward_that_fails_on_a_call_that_its_forward_took():
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, bias):
            return x + bias

        @staticmethod
        def backward(ctx, dy):
            if ctx.needs_input_grad[1]:
                dbias = dy.sum(0)
            return dy, dbias

    assert bg.verify(Scale, shifted).outputs["dx"].conditions == ["bias needs a gradient"]


def test_the_forward_is_compared_with_the_rule():
    report = bg.verify(affine(offset=1), affine_rule)
    example = report.counterexample
    assert (report.verdict, example.output) == ("refuted", "y")
    assert np.allclose(example.actual - example.expected, example.inputs["x"])
    assert bg.verify(affine(offset=1e-9), affine_rule).verdict == "tested"


def test_nothing_is_positive_for_its_name_or_its_default():
    def forward(x, running_logvar):
        return x * np.abs(running_logvar), running_logvar

    inputs = {"x": "n d", "running_logvar": "d"}
    found = bg.verify(lambda dy, cache: dy * cache, forward=forward, inputs=inputs).outputs["dx"]
    assert found.conditions == ["running_logvar > 0"]

    @bg.rule(x="n")
    def sloped(x, *, slope=0.2):
        return x * bg.abs(slope)

    assert bg.verify("dx = dy * slope", sloped).outputs["dx"].conditions == ["slope > 0"]


def test_a_divisor_that_the_rule_guards_must_be_guarded_too():
    @bg.rule(x="n", w="n")
    def ratio(x, w):
        return bg.where(w > 0, x / w, 0)

    formulas = ["dx = (w > 0) * dy / w", "dx = where(w > 0, dy / w, 0)"]
    found = [bg.verify(each, ratio).outputs["dx"].conditions for each in formulas]
    assert found == [["w != 0"], []]


@pytest.mark.parametrize(
    "excess",
    [
        lambda dy: ((dy > 0) * 1 + (dy > 0) * 1 - 1.0 * (dy > 0).astype(float)).sum(0),
        lambda dy: (np.full(dy.shape, 2, bool) - 2.0).sum(0),
    ],
)
def test_folding_a_constant_does_not_change_a_type(excess):
    assert dbias_of(lambda dy: np.sum(dy, 0) + 1e-30 * excess(dy)).verdict == "tested"
