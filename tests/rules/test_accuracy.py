"""float32 stays within 2e-5 of float64 on data that breaks the textbook formulas."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from bngraph import rules
from bngraph.backends.emulator import TINY, Emulator
from tests.references import NORMS, sample
from tests.rules.calls import channels_last_in_memory, check, in_dtype


def large_mean(noise):
    return noise + 1e4


def constant_channel(noise):
    """Whole channels, rows and samples are constant, so that every rule meets one."""
    noise[:, :2] = noise[0] = 100.1
    return noise


def outlier_first(noise):
    noise[0, :, 0, 0] = noise[:, 0, 0, 0] = 1e4
    return noise


def check_hard_data(name, library, shape, **keywords):
    case = replace(sample(name, shape=shape), floats={})
    for data in (large_mean, constant_channel, outlier_first):
        x = data(np.random.default_rng(1).normal(size=shape))
        check(in_dtype(case.with_inputs(x=x), np.float32), library, 2e-5, **keywords)


@pytest.mark.parametrize("name", NORMS)
def test_hard_data_in_float32(name, library):
    check_hard_data(name, library, (8, 4, 6, 48))


@pytest.mark.sample(3)
@pytest.mark.parametrize("name", NORMS)
def test_hard_data_with_channels_last_on_a_chip_too_small_for_it(name):
    small = Emulator(TINY)
    check_hard_data(name, small, (4, 16, 9, 104), arrange=partial(channels_last_in_memory, small))


@pytest.mark.sample(6)
@pytest.mark.parametrize("name", NORMS)
def test_half_precision_data_under_float32_parameters(name, library):
    case = in_dtype(sample(name, shape=(6, 4, 3, 16)), np.float32)
    half = in_dtype(case, np.float16)
    declared = getattr(rules, name).signature.inputs
    kept = {n: a for n, a in case.inputs.items() if declared[n].role != "data"}
    assert check(half.with_inputs(**kept), library, 1e-3).grads["x"].dtype == np.float16
