"""What device.cuh promises, on the emulator and on a card."""

import math

import numpy as np
import pytest

from bngraph.backends.interface import Form
from bngraph.backends.libraries import numpy_dtype
from tests.backends.cuda import kernels

HALVES = ["float16", "bfloat16"]


def mapped(library, source, values, dtype, width=1, **grid):
    y = library.empty(Form((values.size * width,), (1,), dtype))
    grid = {"blocks": values.size // 64, **grid}
    kernels.launch(library, source, library.from_numpy(values), y, **grid)
    return library.to_numpy(y)


def assert_same_floats(found, expected):
    """Bit for bit, except that any NaN will do for another."""
    with np.errstate(invalid="ignore"):
        numbers = ~np.isnan(expected)
        np.testing.assert_array_equal(~np.isnan(found), numbers)
    assert found[numbers].tobytes() == expected[numbers].tobytes()


def every_value(dtype):
    return np.arange(1 << 16, dtype=np.uint16).view(numpy_dtype(dtype))


@pytest.mark.parametrize("dtype", HALVES)
def test_every_half_widens_exactly(on_gpu, dtype):
    found = mapped(on_gpu, kernels.WIDEN[dtype], every_value(dtype), "float32")
    assert_same_floats(found, every_value(dtype).astype(np.float32))


@pytest.mark.parametrize("dtype", HALVES)
def test_narrowing_rounds_to_nearest_even(on_gpu, dtype):
    with np.errstate(all="ignore"):
        exact = every_value(dtype).astype(np.float32)
        ties = exact / 2 + np.roll(exact, 1) / 2
        near = [np.nextafter(ties, np.float32(way)) for way in (-np.inf, np.inf)]
        limits = np.resize(np.float32([65519.996, 65520, 3.39e38, 3.4e38, 1e-45]), 64)
        random = np.random.default_rng(0).integers(1 << 32, size=4096, dtype=np.uint32)
        values = np.concatenate([exact, ties, *near, limits, random.view(np.float32)])
        expected = values.astype(numpy_dtype(dtype))
    assert_same_floats(mapped(on_gpu, kernels.NARROW[dtype], values, dtype), expected)


@pytest.mark.parametrize("size", kernels.COPY)
def test_each_access_moves_a_pack_of_each_size(on_gpu, size):
    values = np.random.default_rng(size).integers(2 if size == 1 else 256, size=4 * 128 * size)
    values = values.astype(np.uint8)
    found = mapped(on_gpu, kernels.COPY[size], values, "uint8", blocks=2, shared=64 * size)
    np.testing.assert_array_equal(found, values)


def test_a_block_sums_through_shuffles_and_shared_memory(on_gpu):
    values = np.random.default_rng(0).integers(-9, 9, (3, 4 * 96)).astype(np.float32)
    grid = {"blocks": 3, "threads": 96, "shared": 16 * 96 + 12}
    found = mapped(on_gpu, kernels.CENTRE, values, "float32", **grid)
    np.testing.assert_array_equal(found, (values - values.sum(1, keepdims=True)).ravel())


def test_one_counter_serves_many_rounds_and_then_other_grids(on_gpu):
    for blocks in (8, 3, 1, 2, 5):
        start = np.arange(blocks, dtype=np.float32)
        grid = {"blocks": blocks, "n": 9, "cooperative": True}
        found = mapped(on_gpu, kernels.ROUNDS, start, "float32", width=9, **grid)
        np.testing.assert_array_equal(found, (start + start.mean() * np.c_[:9]).ravel())


def test_the_count_of_rounds_may_wrap(on_gpu):
    x, counter = on_gpu.from_numpy(np.float32([0, 1, 2])), np.uint32([0xFFFD0000])
    y, counter = on_gpu.empty(Form((6, 3), (3, 1), "float32")), on_gpu.from_numpy(counter)
    grid = {"blocks": 3, "n": 6, "cooperative": True}
    kernels.launch(on_gpu, kernels.ROUNDS, x, y, counters=on_gpu.address(counter), **grid)
    assert on_gpu.to_numpy(y)[-1].tolist() == [5, 6, 7]
    assert on_gpu.to_numpy(counter).tolist() == [0x00030000]


def test_maths_in_both_precisions_and_denormals_are_kept(on_gpu):
    values = np.linspace(0.25, 3, 64, dtype=np.float32)
    found = mapped(on_gpu, kernels.MATHS, values, "float32", width=25).reshape(64, 25)
    v = values.astype(np.float64)
    shared = [v**0.5, v**-0.5, np.exp(v), np.log(v), np.tanh(v), list(map(math.erf, v)), v**v, v]
    shared += [np.maximum(v, 1), np.minimum(v, 1), v * v + v]
    expected = np.stack([*shared, 1 / v, *shared, np.arange(64)], axis=1)
    np.testing.assert_allclose(found[:, :24], expected, rtol=1e-6)
    np.testing.assert_allclose(found[:, 24], v * 1e-40, rtol=1e-3)
