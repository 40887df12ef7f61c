"""Rules that are nothing like a norm, against their unscheduled graph in float64."""

import pytest

import bngraph as bg
from bngraph.backends.emulator import TINY, Emulator
from bngraph.backends.libraries import named_library
from bngraph.cli.run_check import RunResults
from bngraph.cli.run_inputs import random_inputs

SHAPES = [(5, 6, 7), (40, 8, 24), (2, 1, 1), (0, 3, 2), (4, 0, 2), (4, 3, 0)]


@bg.rule(x="n c ...")
def repeated_and_untouched(x):
    return x * 2, x * 2, x


@bg.rule(x="n c ...")
def no_gradient(x):
    return x.size("n") * 1.0, x > 0, x * 0


@bg.rule(x="n c ...", weight=bg.param(""))
def scalar_loss(x, weight):
    return (x**2).sum() * weight


@bg.rule(x="n c d", weight=bg.param("c d"))
def crossed_statistics(x, weight):
    return x.sum("n") * weight + bg.tanh(x.sum("c")) - bg.norm(x, "d")


@bg.rule(x="n c d", unused=bg.param("c"), seen=bg.state(""), echo=bg.state("n c d"))
def large_and_scalar_state(x, unused, seen, echo):
    seen.update(seen + x.size("n"))
    echo.update(echo / 2 + x)
    return x * seen + echo


@bg.rule(x="n c d", peak=bg.state("c", init=1))
def running_peak(x, peak):
    peak.update(bg.maximum(peak, x.max("n d")))
    return x / peak


@bg.rule(x="n c d", left=bg.param("c"), right=bg.param("n"))
def outer_product(x, left, right):
    return (left * right).sum("c") + x.sum("d"), left * right


@bg.rule(x="n c d", gain=bg.param("c", init=1))
def maxima_of_computed_values(x, gain):
    """Each maximum must equal its own operand in the backward too, to the last bit."""
    centred = (x - x.mean("n d")) * gain / 3 + gain
    return x * centred.max("n d") + x / (((x * x).mean("d") * gain).max("c") + 1)


@bg.rule(x="n c d")
def kurtosis(x, *, eps=0.1):
    centred = x - x.mean("d")
    return x * (centred**4).mean("d") / ((centred**2).mean("d") + eps) ** 2


@bg.rule(x="n c d")
def every_function(x, *, power=1.5):
    positive = bg.abs(x) ** power + 2**x + (x * x + 1) ** -2
    return bg.log(positive) * bg.erf(x) + bg.sigmoid(x) * bg.sqrt(positive) + bg.clip(x, -1, 0.5)


RULES = [value for value in list(globals().values()) if isinstance(value, bg.Rule)]


def failures(rule, shape, library):
    op = bg.compile(rule)
    checks = RunResults(op, random_inputs(op, shape, "float32", seed=0), library).checks()
    assert "dx" in checks
    return {name: check for name, check in checks.items() if not check.passed}


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.name)
def test_on_the_host(rule, host):
    for shape in SHAPES:
        assert not failures(rule, shape, host), shape


@pytest.mark.sample(8)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.name)
def test_on_the_emulator(rule, shape):
    assert not failures(rule, shape, Emulator(TINY, seed=2))


@pytest.mark.gpu
@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.name)
def test_on_the_card(rule):
    for shape in SHAPES[1::2]:
        assert not failures(rule, shape, named_library("cuda")), shape
