"""float32 stays within 2e-5 of float64 on data that breaks the textbook formulas."""

from dataclasses import replace

import numpy as np
import pytest

from bngraph import rules
from tests.library.calls import check, in_dtype
from tests.references import sample

SHAPE = (8, 4, 6, 48)


def large_mean(noise):
    return noise + 1e4


def constant_channel(noise):
    """Whole channels, rows and samples are constant, so that every rule meets one."""
    noise[:, :2] = noise[0] = 100.1
    return noise


def outlier_first(noise):
    noise[0, :, 0, 0] = noise[:, 0, 0, 0] = 1e4
    return noise


def magnitudes_from_tiny_to_huge(noise):
    return noise * np.array([1e-6, 1, 1e6, 1e12]).reshape(4, 1, 1)


@pytest.mark.parametrize("name", rules.__all__)
def test_hard_data_in_float32(name, library):
    case = replace(sample(name, shape=SHAPE), floats={})
    for data in (large_mean, constant_channel, outlier_first):
        x = data(np.random.default_rng(1).normal(size=SHAPE))
        check(in_dtype(case.with_inputs(x=x), np.float32), library, 2e-5)
