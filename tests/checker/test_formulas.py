import sys

import pytest

import bngraph as bg
from bngraph import rules

BN = rules.batch_norm


@pytest.mark.parametrize(
    ("text", "rule", "options"),
    [
        ("dscale = sum((x - mean) * inv_std * dy)", BN, {}),
        ("dscale = sum((x - mean) * inv_std * dy)", BN, {"training": False, "layout": "NHWC"}),
        (
            "d_scale = np.sum((X - mu) / sqrt(var + epsilon) * dout, axis=(0, 2, 3))",
            BN,
            {"layout": "NCHW"},
        ),
        ("dx = gamma * rstd * (dy - mean(dy) - xhat * mean(dy * xhat))", BN, {}),
        (
            "dbeta = sum(dy); dgamma = sum(dy * x_hat)\n"
            "dx = scale / std * (dy - (dbeta + x_hat * dgamma) / M)",
            BN,
            {},
        ),
        (
            "dx = scale * (var + eps)^-0.5 * (N*H*W*dy - sum(dy) - xhat * sum(dy * xhat)) / NHW",
            BN,
            {"layout": "NCHW"},
        ),
        ("dscale = sum((x - mean) * inv_var * dy)", BN, {"bind": {"inv_var": "inv_std"}}),
        (
            "g = dy * scale; dx = inv_std * (g - mean(g) - x_hat * (g * x_hat).mean())",
            rules.layer_norm,
            {},
        ),
        ("dscale = sum(dy * x_hat)", rules.layer_norm, {}),
        ('dbias = sum(dy, "n ...")', rules.group_norm, {}),
        ("dx = y * (dy - sum(y * dy))", rules.softmax, {}),
        ("dbias = sum(where(y > 0, dy, 0))", rules.batch_norm_relu, {}),
    ],
)
def test_right_formulas_are_proved(text, rule, options):
    report = bg.verify(text, rule, **options)
    assert (report.verdict, report.warnings) == ("proved", [])


@pytest.mark.parametrize(
    ("text", "options", "words"),
    [
        ("dscale = sum((x - mean) / inv_std * dy)", {}, "divides by inv_std"),
        ("dbias = sum(dy) / N", {"layout": "NCL"}, "wrong count"),
        ("dx = dy * scale / sqrt(var)", {"training": False}, "eps is dropped"),
        ("dx = dy / 0", {}, "NaN or infinite"),
    ],
)
def test_wrong_formulas_are_refuted(text, options, words):
    (output,) = bg.verify(text, BN, **options).outputs.values()
    assert output.verdict == "refuted"
    assert words in output.diagnosis


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("dx = __import__('os').getcwd()", "cannot read|only arithmetic"),
        ("dx = [dy for _ in dy]", "only arithmetic"),
        ("import os", "expected NAME = EXPRESSION"),
        ("dx = (dy", "cannot read the formula"),
        ("total = sum(dy)", "assigns none"),
        ("dscale = dy", "sum over them"),
        ("dscale = sum(dy / inv_var)", "ambiguous"),
        ("dx = dy * sacle", "--bind sacle=scale"),
        ("dbias = sum(dy, 'q')", "names no axes"),
        ("dx = dy * 9**9**9**9", "too large"),
    ],
    ids=lambda text: text[:30],
)
def test_bad_formulas_are_refused(text, message):
    with pytest.raises(bg.OptionError, match=message):
        bg.verify(text, BN)


def test_a_formula_nested_past_the_recursion_limit_is_refused(request):
    # PyTorch's compiler raises the limit, and may have run in this process.
    limit = sys.getrecursionlimit()
    request.addfinalizer(lambda: sys.setrecursionlimit(limit))
    sys.setrecursionlimit(1000)
    with pytest.raises(bg.OptionError, match=r"too deeply|cannot read"):
        bg.verify("dx = " + "dy + " * 1500 + "dy", BN)


def test_a_proof_past_its_budget_is_only_tested():
    huge = "(x + dy + scale + bias + mean + var + inv_std + eps)"
    text = f"dbias = sum(dy) + sum({huge}**12 * (x - x))"
    output = bg.verify(text, BN, layout="NC").outputs["dbias"]
    assert output.verdict == "tested"
    assert "budget of 200000 terms" in output.diagnosis
