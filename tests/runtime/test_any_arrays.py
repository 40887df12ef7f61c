"""Batch norm at seeded random shapes, strides, dtypes, modes and subsets of gradients."""

from dataclasses import replace

import numpy as np
import pytest

import bngraph as bg
from bngraph.backends.emulator import TINY, Emulator
from bngraph.backends.libraries import named_library, numpy_dtype
from bngraph.rules import batch_norm
from tests import references
from tests.runtime.views import broadcast, read_only, rearranged

TOLERANCES = {"float16": 1e-3, "bfloat16": 8e-3, "float32": 2e-5, "float64": 1e-11}
LAYOUTS = {2: ("NC", "NC"), 3: ("NCL", "NLC"), 4: ("NCHW", "NHWC"), 5: ("NCDHW", "NDHWC")}


def check_random_call(seed, library):
    rng = np.random.default_rng(seed)
    rank, last = int(rng.integers(2, 6)), int(rng.integers(2))
    sides = {2: [1], 3: [1, 7, 64, 250, 1031], 4: [1, 3, 8, 14, 25], 5: [1, 2, 4, 7]}[rank]
    shape = (rng.choice([5, 8, 19]), rng.choice([1, 3, 8, 24]), *rng.choice(sides, rank - 2))
    dtype, training = rng.choice(list(TOLERANCES)), bool(rng.random() < 0.7)
    small = rng.choice([dtype, "float64" if dtype == "float64" else "float32"])
    case = references.sample("batch_norm", {"training": training}, shape=shape, seed=seed)

    def laid_out(array, dtype):
        array = array.astype(numpy_dtype(dtype))
        array = np.moveaxis(array, 1, -1).copy() if last and array.ndim > 1 else array
        return rearranged(array, rng) if rng.random() < 0.4 else array

    def logical(array):
        return np.moveaxis(array, -1, 1) if last and array.ndim > 1 else array

    inputs = {n: laid_out(a, dtype if n == "x" else small) for n, a in case.inputs.items()}
    dy = laid_out(case.dy, dtype)
    dy = broadcast(dy, rng) if rng.random() < 0.15 else dy
    rounded = {name: logical(array) for name, array in inputs.items()}
    wanted = references.expected(replace(case, inputs=rounded, cotangents=(logical(dy),)))
    wrt = [name for name in case.differentiable if rng.random() < 0.7]

    writable = set(wanted.state) if training else set()
    arrays = {
        n: library.from_numpy(a if n in writable else read_only(a)) for n, a in inputs.items()
    }
    op = bg.compile(batch_norm, training=training, layout=LAYOUTS[rank][last])
    y, saved = op.forward(**arrays, **case.floats)
    grads = op.backward(saved, library.from_numpy(read_only(dy)), wrt=wrt)
    assert list(grads) == wrt

    expected = {"y": wanted.outputs[0], **wanted.state, **wanted.grads}
    for name, array in {"y": y, **{n: arrays[n] for n in wanted.state}, **grads}.items():
        found = logical(library.to_numpy(array))
        assert found.dtype.name == (dtype if name in ("x", "y") else small)
        # A gradient can cancel to nothing, as under a constant dy, so its terms set the scale.
        terms = np.sqrt(dy.size / shape[1]) if name in ("scale", "bias") else 1
        scale = max(np.abs(expected[name]).max(), terms * (name in wrt))
        assert np.abs(found - expected[name]).max() <= TOLERANCES[found.dtype.name] * scale, name


def test_on_numpy(full):
    with bg.use_backend("numpy"):
        for seed in range(1000 if full else 150):
            check_random_call(seed, named_library("numpy"))


@pytest.mark.sample(60)
@pytest.mark.parametrize("seed", range(400))
def test_on_the_cpu(seed):
    check_random_call(seed, named_library("cpu"))


@pytest.mark.sample(20)
@pytest.mark.parametrize("seed", range(200))
def test_on_the_emulator(seed):
    check_random_call(seed, Emulator(TINY, seed=seed % 4))


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(60))
def test_on_the_card(seed):
    check_random_call(seed, named_library("cuda"))
