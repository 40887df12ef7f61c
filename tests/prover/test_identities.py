from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from bngraph.graph.node import INFINITY, ONE, ZERO, apply, const, input_node, max_over, size
from bngraph.graph.node import mean_over as mean
from bngraph.graph.node import sum_over as total
from bngraph.prover import Outcome, Prover, equal

sqrt, rsqrt, exp, log, relu, where, gt, ge, eq, maximum, clip, sigmoid, tanh, absolute = (
    partial(apply, name)
    for name in (
        "sqrt", "rsqrt", "exp", "log", "relu", "where", "gt", "ge", "eq", "maximum", "clip",
        "sigmoid", "tanh", "abs",
    )
)  # fmt: skip
x, dy = input_node("x", "nch"), input_node("dy", "nch")
scale, bias, eps = input_node("scale", "c"), input_node("bias", "c"), input_node("eps")
mask = input_node("mask", "nh", boolean=True)


def normalised(value, axes="nh"):
    centred = value - mean(value, axes)
    return centred * rsqrt(mean(centred**2, axes) + eps)


centred = x - mean(x, "nh")
var = mean(centred**2, "nh")
std, xhat = sqrt(var + eps), normalised(x)
z = xhat * scale + bias
top = max_over(x, "h")
tie = eq(x, top)
count = total(mask, "nh")

TRUE = {
    "centred values sum to zero": (total(centred, "nh"), ZERO),
    "raw moments": (var, mean(x * x, "nh") - mean(x, "nh") ** 2),
    "one root": (1 / std**3, rsqrt(var + eps) / (var + eps)),
    "root of a reciprocal": (sqrt(1 / (var + eps)), 1 / apply("norm_root", var + eps)),
    "root under a sum": (total(dy * xhat**2 * (var + eps), "nch"), total(dy * centred**2, "nch")),
    "order of sums": (total(scale * total(dy, "h"), "nc"), total(total(dy * scale, "c"), "nh")),
    "sizes multiply": (size("nh"), size("n") * size("h")),
    "constants under a root": (sqrt(8 * x), 2 * sqrt(const(2)) * sqrt(x)),
    "mask from the output": (gt(relu(z), 0), gt(z, 0)),
    "relu both ways": (relu(z) - relu(-z), z),
    "relu as a maximum": (total(maximum(0, z), "nh"), total(where(gt(z, 0), z, 0), "nh")),
    "maximum commutes": (maximum(x, dy), maximum(dy, x)),
    "ge is gt or eq": (ge(x, dy), apply("or", gt(x, dy), eq(dy, x))),
    "not": (apply("not", gt(x, dy)), ge(dy, x)),
    "clip": (clip(x, 0, 6), relu(x) - relu(x - 6)),
    "open clip": (clip(x, 0, INFINITY), relu(x)),
    "nothing exceeds infinity": (gt(x, INFINITY), ZERO),
    "ties share": (total(tie / total(tie, "h"), "h"), ONE),
    "nothing exceeds the maximum": (ge(x, top), tie),
    "maximum shifts": (max_over(x + 1, "h"), top + 1),
    "softmax shifts": (exp(x - top) / total(exp(x - top), "h"), exp(x) / total(exp(x), "h")),
    "log-sum-exp": (top + log(total(exp(x - top), "h")), log(total(exp(x), "h"))),
    "sigmoid's slope": (
        total(dy * sigmoid(z) * (1 - sigmoid(z)), "nh"),
        total(dy * exp(-z) / (1 + exp(-z)) ** 2, "nh"),
    ),
    "tanh": (tanh(x), (exp(x) - exp(-x)) / (exp(x) + exp(-x))),
    "erf is odd": (apply("erf", -x), -apply("erf", x)),
    "masks are idempotent": (mask * mask, mask),
    "masked centring": (total(mask * (x - total(mask * x, "nh") / count), "nh"), ZERO),
    "guarded division": (x / where(eq(scale, 0), 1, scale), where(eq(scale, 0), x, x / scale)),
}

FALSE = {
    "root of a square": (sqrt(x * x), x),
    "root of a power": (sqrt(x**2), x),
    "tie": (gt(x, 0), ge(x, 0)),
    "floats may be negative": (absolute(eps), eps),
    "axes of equal rank": (total(x, "n") / size("h"), mean(x, "n")),
    "nested sums": (total(x * total(dy, "n"), "n"), size("n") * total(x * dy, "n")),
    "empty mask": (total(where(mask, 1 / count, 0), "nh"), ONE),
    "value at a guard": (where(eq(x, 0), 1, 1 / x), where(eq(x, 0), 2, 1 / x)),
    "guard against one": (where(eq(x, 0), 0, x / x), ONE),
    "far clip": (clip(x, -1e6, 1e6), x),
    "rounded third": (x * (1 / 3), x / 3),
    "sign of a factor": (gt(x * scale, 0), gt(x, 0)),
    "negative factor of a maximum": (max_over(-x, "h"), -top),
}


@pytest.mark.parametrize("name", TRUE)
def test_proves(name):
    assert equal(*TRUE[name])
    assert equal(*reversed(TRUE[name]))


@pytest.mark.parametrize("name", FALSE)
def test_does_not_prove(name):
    assert not equal(*FALSE[name])


def test_assumed_signs():
    assert Prover(positive=[eps]).equal(absolute(eps), eps)


def test_opaque_nodes_are_not_opened():
    assert not equal(total(centred, "nh"), ZERO, opaque=[centred])
    assert equal(total(2 * centred, "nh"), 2 * total(centred, "nh"), opaque=[centred])


def test_budget_ends_a_proof():
    deep = normalised(normalised(normalised(x) * dy, "c") * dy + x, "h")
    prover = Prover(budget=2000)
    assert prover.decide(deep**3, x) is Outcome.OVER_BUDGET
    assert prover.equal((deep + 1) ** 2, deep**2 + 2 * deep + 1)


def test_one_prover_serves_many_threads():
    prover, cases = Prover(), [*TRUE.values(), *FALSE.values()]
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda pair: prover.equal(*pair), cases))
    assert answers == [True] * len(TRUE) + [False] * len(FALSE)
