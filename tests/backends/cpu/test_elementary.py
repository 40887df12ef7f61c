"""The vectorised functions are within a few units of float32's last place."""

import numpy as np
import pytest
import torch

import bngraph as bg

SPECIAL = [0.0, -0.0, 1, -1, 1e-42, 88.7, 89.3, -103, 3e38, np.inf, -np.inf, np.nan]
UNARY = "exp expm1 log log1p tanh sinh cosh erf sin cos tan asin acos atan sigmoid"


def values(seed):
    random = np.random.default_rng(seed)
    wide = random.choice([-1, 1], 20_000) * 10 ** random.uniform(-30, 8, 20_000)
    parts = [wide, random.uniform(-1, 1, 10_000), random.uniform(-90, 90, 10_000), SPECIAL]
    return random.permutation(np.concatenate(parts)).astype(np.float32)


def assert_within_ulps(found, wanted):
    with np.errstate(over="ignore"):
        wanted = wanted.numpy().astype(np.float32)
    np.testing.assert_allclose(found, wanted, rtol=6 * 2.0**-23, atol=1e-38)


@pytest.mark.parametrize("name", UNARY.split())
def test_one_operand(name):
    x, rule = values(0), bg.rule(x="n")(lambda x: getattr(bg, name)(x))
    with bg.use_backend("cpu"):
        found, _ = bg.compile(rule).forward(x)
    assert_within_ulps(found, getattr(torch, name)(torch.tensor(x).double()))


@pytest.mark.parametrize(("ours", "theirs"), [(bg.atan2, torch.atan2), (pow, torch.pow)])
def test_two_operands(ours, theirs):
    x, y, rule = values(0), values(1), bg.rule(x="n", y="n")(lambda x, y: ours(x, y))
    with bg.use_backend("cpu"):
        found, _ = bg.compile(rule).forward(x, y)
    assert_within_ulps(found, theirs(torch.tensor(x).double(), torch.tensor(y).double()))
