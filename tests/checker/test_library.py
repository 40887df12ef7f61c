"""`bg.verify` and `assert_backward`: warnings, side effects, and what a proof may rest on."""

import builtins
import cProfile
import math

import numpy as np
import pytest

import bngraph as bg
from bngraph import rules
from bngraph.testing import assert_backward
from tests.autodiff.random_rules import random_case
from tests.checker.backwards import numpy_batch_norms

BN = rules.batch_norm


def verdict_on_dbias(backward, **options):
    return bg.verify(backward, BN, layout="NC", returns="dbias", **options).outputs["dbias"]


def test_assert_backward_passes_fails_and_can_ask_for_a_proof():
    assert assert_backward(numpy_batch_norms.paper, BN, require_proof=True)["verdict"] == "proved"
    with pytest.raises(AssertionError, match="wrong sign"):
        assert_backward(numpy_batch_norms.wrong_sign, BN, layout="NC")
    assert assert_backward(numpy_batch_norms.jacobian, BN, layout="NC").verdict == "tested"
    with pytest.raises(AssertionError, match="not proved"):
        assert_backward(numpy_batch_norms.jacobian, BN, layout="NC", require_proof=True)


def test_raw_moments_get_a_warning_with_the_measured_error():
    raw, centred = (
        bg.verify(backward, BN, layout="NCHW")
        for backward in (numpy_batch_norms.raw_moments, numpy_batch_norms.moved_axis)
    )
    assert (raw.verdict, centred.warnings) == ("proved", [])
    assert 0.002 < float(raw.warnings[0].split("relative error is ")[1].split(",")[0]) < 1


def test_a_term_that_is_zero_is_shown():
    identities = bg.verify(numpy_batch_norms.paper, BN, layout="NC").outputs["dx"].identities
    assert 'sum(x - mean, "n") = 0' in identities[0]
    assert "a term = 0" in identities[1] and "dmu = " in identities[1]


def test_overwriting_an_input_warns_and_writing_state_refutes():
    def in_place(dy, scale, inv_std):
        dy *= scale * inv_std
        return dy

    def decays(dy, scale, inv_std, mean):
        mean *= 0.9
        return dy * scale * inv_std

    warned, refuted = (
        bg.verify(f, BN, training=False, layout="NC", returns="dx") for f in (in_place, decays)
    )
    assert warned.verdict == "proved" and "overwrites its input dy" in warned.warnings[0]
    assert (refuted.verdict, refuted.counterexample.output) == ("refuted", "mean")


def test_a_literal_is_taken_for_eps_only_if_none_is_given():
    def backward(dy, scale, running_var):
        return dy * scale / np.sqrt(running_var + 1e-3)

    options = {"training": False, "layout": "NC", "returns": "dx"}
    report = bg.verify(backward, BN, **options)
    assert report.outputs["dx"].conditions == ["eps == 0.001"]
    assert "default is 1e-05" in report.warnings[0]
    assert bg.verify(backward, BN, eps=1e-5, **options).verdict == "refuted"


def test_a_refused_size_is_a_condition():
    def backward(dy):
        assert len(dy) > 2
        return dy.sum(0)

    assert verdict_on_dbias(backward).conditions == ["n > 2"]


def test_an_exception_at_a_small_size_only_discards_that_size():
    def backward(dy):
        return dy.sum(0) + dy[2] * dy[0, 1]

    assert verdict_on_dbias(backward).counterexample.shape == (3, 2)


def skips_the_first_row(dy):
    return sum(dy[i] for i in range(1, len(dy))) + np.zeros(dy.shape[1])


def stops_early(dy):
    total, seen = 0, 0
    for row in dy:
        seen = seen + 1
        total = total + row * (seen < 50)
    return total


def decays_old_rows(dy):
    total = np.zeros(dy.shape[1])
    for row in dy:
        total *= 1 - 1e-9
        total += row
    return total


def adds_neighbours(dy):
    previous = 0
    for row in dy:
        total, previous = previous + row, row
    return total


def counts_in_a_list(dy):
    total, seen = 0, []
    for row in dy:
        seen.append(1)
        total = total + row * (len(seen) < 50)
    return total


def takes_a_block(dy):
    return dy[:1024].sum(0)


def clips(dy):
    return np.clip(dy.sum(0), -1e6, 1e6)


def mixes_up_equal_sizes(dy):
    return dy.sum(1 if dy.shape[0] == dy.shape[1] else 0)


def special_cases_one_channel(dy):
    return dy.sum(0) * (2 if dy.shape[1] == 1 else 1)


def looks_up_its_size(dy):
    return dy.sum(0) * {64: 2}.get(len(dy), 1)


def swallows_everything(dy):
    try:
        odd = math.isqrt(len(dy)) == 10
    except BaseException:
        odd = False
    return dy.sum(0) * (1 + odd)


def is_slightly_off(dy):
    return dy.sum(0) * (1 + 1e-9)


def adds_noise(dy):
    return dy.sum(0) + np.random.default_rng(0).normal() * 1e-12


def rounds_to_integers(dy):
    return dy.sum(0) + np.zeros(dy.shape[1], int) * 0 + dy.astype(int).sum(0) * 1e-12


def is_wrong_when_huge(dy):
    return dy.sum(0) * (dy.size < 2**31)


@pytest.mark.parametrize(
    ("backward", "verdict"),
    [
        (skips_the_first_row, "refuted"),
        (stops_early, "refuted"),
        (decays_old_rows, "tested"),
        (adds_neighbours, "refuted"),
        (counts_in_a_list, "refuted"),
        (takes_a_block, "refuted"),
        (clips, "refuted"),
        (mixes_up_equal_sizes, "refuted"),
        (special_cases_one_channel, "refuted"),
        (looks_up_its_size, "tested"),
        (swallows_everything, "tested"),
        (is_slightly_off, "tested"),
        (adds_noise, "refuted"),
        (rounds_to_integers, "tested"),
        (is_wrong_when_huge, "tested"),
    ],
)
def test_a_function_that_is_only_nearly_right_is_never_proved(backward, verdict):
    assert verdict_on_dbias(backward).verdict == verdict


def test_tracing_leaves_the_module_as_it_was():
    before, importer = dict(globals()), builtins.__import__
    verdict_on_dbias(swallows_everything)
    assert globals() == before and builtins.__import__ is importer


def test_verify_runs_under_a_profiler():
    with cProfile.Profile():
        assert bg.verify(numpy_batch_norms.paper, BN, layout="NC").verdict == "proved"


def emitted_backward(rule, **sizes):
    exec(
        bg.emit(rule, to="numpy", **sizes)[f"{rule.name}.py"], namespace := {"__name__": "emitted"}
    )
    return namespace[f"{rule.name}_backward"]


@pytest.mark.sample(6)
@pytest.mark.parametrize("name", rules.__all__)
@pytest.mark.parametrize("layout", [None, "NHWC"])
def test_the_emitted_numpy_backward_is_proved(name, layout):
    rule = getattr(rules, name)
    if layout and name in ("geglu", "swiglu"):
        pytest.skip("an elementwise rule has no layout")
    backward = emitted_backward(rule)
    for switches in rule.settings():
        report = bg.verify(backward, rule, layout=layout, **switches)
        assert (report.verdict, report.warnings) == ("proved", []), report


@pytest.mark.sample(12)
@pytest.mark.parametrize("seed", range(120))
def test_so_is_that_of_a_random_rule(seed):
    case = random_case(seed)
    report = bg.verify(emitted_backward(case.definition), case.definition)
    # These two have ties at a maximum that the prover cannot reduce within its budget.
    assert report.verdict == ("tested" if seed in (94, 105) else "proved"), f"{case.rule}\n{report}"


@pytest.mark.parametrize("test", ["library is np", "type(eps) is float", "np.sum is total"])
def test_a_choice_by_the_identity_of_a_stand_in_is_not_proved(test):
    held = {"library": "np", "np.sum": "np.sum"}.get(test.split()[0])
    source = f"""
def backward(dy, eps, library={held}, total={held}):
    return [dy.sum(0), dy.sum(0).clip(-1e12, 1e12)][bool({test})]
"""
    exec(source, scope := {"np": np})
    assert verdict_on_dbias(scope["backward"]).verdict != "proved"
