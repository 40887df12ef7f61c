"""Each primitive's first and second derivatives are PyTorch's, at its kinks too."""

import itertools

import numpy as np
import pytest

from bngraph.autodiff import backward_of, jvp_of
from tests.autodiff.graphs import Evaluator, check_all_orders
from tests.autodiff.random_rules import case_from

POINTS = [-2.0, -1.0, 0.0, 0.5, 1.0, 3.0]
X, Z = (
    np.reshape(values, (6, 3, 2)) for values in zip(*itertools.product(POINTS, POINTS), strict=True)
)


def case_of(expression, x=X, z=Z, axes="n c h", **more):
    inputs = {"x": x, "z": z, **more}
    text = f"def forward({', '.join(inputs)}):\n    return {expression}"
    return case_from(text, inputs, [axes.split()])


@pytest.mark.parametrize(
    "expression",
    [
        *(f"{name}(x) * z" for name in ("exp", "tanh", "erf", "sigmoid", "abs", "relu")),
        *(f"{name}(x + 2.5) * z" for name in ("log", "sqrt", "rsqrt")),
        *(f"{name}(x) * z" for name in ("sin", "cos", "tan", "atan", "expm1", "silu", "gelu")),
        *(f"{name}(x / 4) * z" for name in ("asin", "acos", "log1p")),
        *(f"{name}(x * z / 2) * x" for name in ("floor", "ceil", "round", "trunc", "sign")),
        "gelu(x, approximate='tanh') * softplus(9 * z) + softplus(x, 2, 3)",
        "atan2(x, z + 0.25)",
        "maximum(x, z) * x",
        "minimum(x, z) * x",
        "maximum(x, x) * z",
        "clip(x, -1, 1) * z",
        "clip(x, 0) * z",
        "clip(x, None, 0.5) * z",
        "where(x >= z, x * x, -z)",
        "where((x > 0) & ~(z == 1) | (x < -1), x * z, 2)",
        "x / (z - 0.25) - -x",
        "x**2 * z**3 + x**1 + z**0",
        "(x + 2.5) ** z",
        "(x + 2.5) ** -1.5 * 2**z",
        "stop_gradient(x * z) * x",
        "x * (z > 0)",
    ],
)
def test_elementwise(expression):
    case = case_of(expression)
    check_all_orders(case.definition, case)


@pytest.mark.parametrize(
    ("expression", "axes"),
    [
        ("largest(x * z, 'c h')", "n"),
        ("largest(relu(z), 'h') * x", "n c h"),
        ("norm(x * z, 'c h')", "n"),
        ("smallest(x * z, 'c h')", "n"),
        ("product(z, 'c h') + product(x * z, 'h')", "n c"),
        ("logsumexp(x * z, 'c h')", "n"),
        ("total(x, 'n') * mean(z, 'n c')", "c h"),
        ("total(x + mean(z, 'n c h'), 'n c h')", ""),
    ],
)
def test_reductions_with_ties_and_zero_norms(expression, axes):
    case = case_of(expression, axes=axes)
    check_all_orders(case.definition, case)


def derivatives(case):
    run = Evaluator(case.definition, case)
    run.give(jvp_of(run.trace).tangents, dict.fromkeys("xz", np.ones_like(X)))
    return run(backward_of(run.trace).results) | run(jvp_of(run.trace).results)


def test_the_branch_that_is_not_chosen_may_be_undefined():
    case = case_of("where(x > 0, log(x) + sqrt(x) / x, z)")
    with np.errstate(all="ignore"):
        slope = np.where(X > 0, 1 / X - 0.5 * X**-1.5, 0)
    found = derivatives(case)
    np.testing.assert_allclose(found["x"], case.dy * slope)
    np.testing.assert_allclose(found["y"], slope + (X <= 0))


def test_a_power_has_a_slope_at_zero():
    case = case_of("x**z", x=np.abs(X), z=np.abs(Z) + 1)
    found, at_zero = derivatives(case), X == 0
    np.testing.assert_array_equal(found["x"][at_zero], (case.dy * (Z == 0))[at_zero])
    np.testing.assert_array_equal(found["z"][at_zero], 0)
