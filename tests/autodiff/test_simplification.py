"""The shape of simplified derivatives, and the proof that stands between them and a user."""

import numpy as np
import pytest

import bngraph as bg
from bngraph import rules
from bngraph.autodiff import assembly, backward_of, identities, jvp_of, second_order_of
from bngraph.autodiff.cost import cost_of
from bngraph.autodiff.simplification import Status
from bngraph.graph.formulas import definition
from bngraph.graph.node import ZERO, apply, input_node, mean_over, sum_over, walk
from tests import references
from tests.autodiff.graphs import Evaluator, check_all_orders
from tests.autodiff.random_rules import case_from
from tests.rules.calls import GRAPH_IDS, GRAPHS

X = np.random.default_rng(0).normal(size=(4, 3, 5))


def case_of(*lines, **inputs):
    inputs = {"x": X, "scale": X[0, :, 0], **inputs}
    body = "\n    ".join(lines)
    text = f"def forward({', '.join(inputs)}, *, eps=0.3):\n    {body}"
    return case_from(text, inputs, [["n", "c", "h"]])


def sums_and_passes(trace, derivative=backward_of):
    return cost_of(derivative(trace).results.values(), trace)[:2]


def test_batch_norm_takes_two_independent_sums_of_the_forwards_own_centred_value():
    trace = rules.batch_norm.trace()
    dy, centred = trace.cotangents["y"], trace.inputs["x"] - trace.named["mean"]
    nodes = walk(backward_of(trace).results.values(), stop=trace.nodes)
    sums = {node for node in nodes if node.is_reduction}
    assert centred in trace.nodes
    assert sums == {sum_over(dy, ["n", "..."]), sum_over(dy * centred, ["n", "..."])}


def test_frozen_batch_norm_scales_dy():
    trace = rules.batch_norm.trace({"training": False})
    dy, scale, inv_std = trace.cotangents["y"], trace.inputs["scale"], trace.named["inv_std"]
    assert backward_of(trace).results["x"] is dy * (scale * inv_std)


@pytest.mark.parametrize(("name", "switches"), GRAPHS, ids=GRAPH_IDS)
def test_shipped_backwards_take_one_pass_and_the_fewest_sums(name, switches):
    trace = getattr(rules, name).trace(switches)
    wanted = {"layer_norm": 4, "adaptive_layer_norm": 4, "softmax": 1}.get(name, 2)
    if switches.get("fix_gamma") and not trace.updates:
        wanted = 1
    assert sums_and_passes(trace) == (wanted, 1)


@pytest.mark.parametrize("derivative", [backward_of, jvp_of, second_order_of])
@pytest.mark.parametrize(("name", "switches"), GRAPHS, ids=GRAPH_IDS)
def test_shipped_derivatives_are_proved_and_never_costlier(name, switches, derivative):
    trace = getattr(rules, name).trace(switches)
    found = derivative(trace)
    simplified, plain = (cost_of(each.values(), trace) for each in (found.results, found.plain))
    assert found.proved
    assert simplified.weight <= plain.weight


def test_a_sum_over_more_axes_shares_the_read_of_one_over_fewer():
    case = case_of("return x * rsqrt(mean(x * x, 'h') + eps) + scale")
    trace = case.definition.trace()
    assert cost_of(backward_of(trace).plain.values(), trace).directions == 2
    assert cost_of(backward_of(trace).results.values(), trace).directions == 1
    check_all_orders(case.definition, case)


def test_the_double_backward_of_batch_norm_takes_one_pass():
    assert sums_and_passes(rules.batch_norm.trace(), second_order_of) == (5, 1)


@pytest.mark.parametrize(
    "y",
    [
        "scale * (x - m) / sqrt(mean(x * x, 'n h') - m * m + eps)",
        "(x - m) * (mean((m - x) * (m - x), 'n h') + eps) ** -0.5 * scale",
        "(x - m) / (sqrt(mean((x - m) ** 2, 'n h')) + eps) * (1 + scale)",
        "x * (a := scale * rsqrt(mean((x - m) ** 2, 'n h') + eps)) - m * a",
    ],
)
def test_however_a_norm_is_spelled_its_backward_takes_two_sums(y):
    case = case_of("m = mean(x, 'n h')", f"return {y}")
    assert sums_and_passes(case.definition.trace()) == (2, 1)
    check_all_orders(case.definition, case)


@pytest.mark.parametrize("count", ["total(mask, 'n h')", "clip(total(mask, 'n h'), 1)"])
def test_a_masked_norm_takes_two_sums_and_an_empty_mask_gives_zeros(count):
    case = case_of(
        f"centred = x - total(where(mask, x, 0), 'n h') / {count}",
        f"var = total(where(mask, centred**2, 0), 'n h') / {count}",
        "return where(mask, centred * rsqrt(var + eps) * scale, 0)",
        mask=X[:, 0] > 0,
    )
    assert sums_and_passes(case.definition.trace()) == (2, 1)
    check_all_orders(case.definition, case)
    run = Evaluator(case.definition, case.with_inputs(x=X * np.nan, mask=np.zeros((4, 5), bool)))
    run.give(jvp_of(run.trace).tangents, references.sample_tangents(case))
    run.give(second_order_of(run.trace).tangents, references.sample_tangents(case))
    for derivative in (backward_of, jvp_of, second_order_of):
        assert not any(each.any() for each in run(derivative(run.trace).results).values())


def test_a_count_is_not_cancelled_where_it_is_zero():
    case = case_of(
        "return x + total(where(mask, (x + scale) / total(mask, 'h'), 0), 'h')",
        mask=(X[:, 0] > 0) & (np.arange(4) > 0)[:, None],
    )
    run = Evaluator(case.definition, case)
    found = run(backward_of(run.trace).results)["scale"]
    np.testing.assert_allclose(found, case.dy[case.inputs["mask"].any(1)].sum((0, 2)))


def test_an_identity_that_fails_only_for_an_empty_slice_is_not_accepted():
    x, mask = input_node("x", "nh"), input_node("mask", "nh", boolean=True)
    count = sum_over(mask, "h")
    filled = mean_over(count / apply("maximum", count, 1), "n")
    total = sum_over(apply("where", mask, x - x * filled, ZERO), "h")
    assert identities.Oracle(walk([total.args[0]])).value_of(total) is None


def test_second_derivatives_start_from_the_plain_graph():
    """With the mean stopped, the simplified gradient has the right value and the wrong slope."""
    case = case_of(
        "centred = x - stop_gradient(mean(x, 'n h'))",
        "return (x - mean(x, 'n h')) * rsqrt(mean(centred**2, 'n h') + eps) * scale",
    )
    assert backward_of(case.definition.trace()).status is Status.SIMPLIFIED
    check_all_orders(case.definition, case)


def test_three_stacked_norms_are_simplified_and_proved():
    norm = "x = (x - mean(x, {0})) * rsqrt(mean((x - mean(x, {0})) ** 2, {0}) + eps) * scale + x"
    case = case_of(*(norm.format(axes) for axes in ("'n h'", "'c h'", "'h'")), "return x")
    run = Evaluator(case.definition, case)
    assert backward_of(run.trace).proved
    for name, found in run(backward_of(run.trace).results).items():
        assert references.error(found, references.expected(case).grads[name]) < 1e-11


def test_a_rule_too_large_to_expand_keeps_the_chain_rules_result():
    case = case_of(*["x = tanh(x * scale) + x / 9"] * 30, "return x")
    run = Evaluator(case.definition, case)
    derivative = backward_of(run.trace)
    assert (derivative.status, derivative.proved) == (Status.TOO_LARGE, False)
    assert (
        references.error(run(derivative.results)["x"], references.expected(case).grads["x"]) < 1e-9
    )


def fresh_layer_norm():
    return bg.rule(x="... *d", scale="*d", bias="*d")(rules.layer_norm.function).trace()


def test_a_faulty_simplification_is_never_used(monkeypatch):
    whole = assembly.total_of
    monkeypatch.setattr(assembly, "total_of", lambda parts: whole(parts[:2]))
    derivative = backward_of(fresh_layer_norm())
    assert (derivative.status, derivative.proved) == (Status.UNPROVED, False)
    assert derivative.results == derivative.plain


def test_agreement_on_a_sample_is_not_enough_for_an_identity(monkeypatch):
    monkeypatch.setattr(identities.Oracle, "_agree", lambda *_: True)
    x = input_node("x", "n")
    oracle = identities.Oracle([x])
    assert oracle.value_of(sum_over(x - mean_over(x, "n"), "n")) is ZERO
    assert oracle.value_of(sum_over(x - mean_over(x * x, "n"), "n")) is None


def test_a_relu_stays_a_select():
    trace = rules.batch_norm_add_relu.trace()
    gradient = backward_of(trace).results["residual"]
    assert definition(gradient, trace.labels) == "where(total > 0, dy, 0)"
