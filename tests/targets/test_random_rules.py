"""Pairs of random rules as the two modes of one, so that their names and values get mixed up."""

import functools
import random
import re
import textwrap

import pytest

import bngraph as bg
from tests.autodiff.random_rules import ON_BNGRAPH, PATTERNS, random_case
from tests.targets.emitted import TARGETS, assert_close, run
from tests.targets.own_rules import Call
from tests.targets.paddle.compiled import ROUTES, check_operator, compile_all

SIZES = {"n": 3, "c": 4, "h": 5}
SEEDS = range(24)


@functools.cache
def calls_of(seed):
    """Inputs have their axes in any order, and some of them are left out."""
    source = random.Random(seed)
    bodies = [random_case(2 * seed + mode).rule.partition("\n")[2] for mode in (0, 1)]
    # A difference that is 0 but for rounding would fall on either side of the cut of atan2.
    bodies = [body.replace("atan2(", "atan2(0.37 + ") for body in bodies]
    first, second = (re.sub(r"(return \w+).*", r"\1", body) for body in bodies)
    text = f"def layer({', '.join(PATTERNS)}, *, first=True, eps=0.25):\n    if first:\n"
    exec(text + textwrap.indent(first, "    ") + second, scope := dict(ON_BNGRAPH))
    axes = {name: pattern.split() for name, pattern in PATTERNS.items()}
    if seed % 2:
        axes = {name: source.sample(own, len(own)) for name, own in axes.items()}
    kinds = {
        "mask": bg.mask,
        "scale": lambda pattern: bg.param(pattern, init=1.5),
        "gain": bg.param,
    }
    rule = bg.rule(**{name: kinds.get(name, str)(" ".join(own)) for name, own in axes.items()})(
        scope["layer"]
    )
    shapes = {name: [SIZES[axis] for axis in own] for name, own in axes.items()}
    shapes["scale"] = shapes["scale"] if seed % 3 else None
    return [Call(rule, list(shapes.values()), {"first": first}) for first in (True, False)]


@pytest.mark.sample(6)
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("seed", SEEDS)
def test_python_targets(seed, target):
    for call in calls_of(seed):
        outputs, cotangents, grads, _ = call.expected()
        found = run(call.rule, target, call.arrays(), cotangents, **call.options)
        assert_close(found[:2], (outputs, grads), 1e-9)


@pytest.mark.sample(0)
def test_paddle(tmp_path):
    compiled = compile_all({seed: (calls_of(seed)[0].rule, {}) for seed in SEEDS}, tmp_path)
    for seed, operator in compiled.items():
        for call in calls_of(seed):
            for route in ROUTES:
                check_operator(operator, call, route, 1e-9)
