"""What callers of `forward` and `backward` can count on."""

import pickle
import subprocess
import sys
import tracemalloc
from unittest import mock

import numpy as np
import pytest
import torch

import bngraph as bg
from bngraph.backends.emulator import TINY, Emulator
from bngraph.backends.emulator.gpu import EmulatedKernel
from bngraph.rules import add_rms_norm, batch_norm, layer_norm
from tests import references
from tests.references import error


def forward(op, case, library):
    arrays = [library.from_numpy(array.copy()) for array in case.inputs.values()]
    return op.forward(*arrays, **case.floats)


def test_gradients_accumulate_in_place(library):
    case, op = references.sample("batch_norm"), bg.compile(batch_norm)
    totals = {name: library.from_numpy(np.ones_like(case.inputs[name])) for name in ("x", "scale")}
    _, saved = forward(op, case, library)
    for _ in range(2):
        grads = op.backward(saved, library.from_numpy(case.dy), add_to=totals)
    wanted = references.expected(case).grads
    assert all(grads[name] is totals[name] for name in totals)
    for name, grad in grads.items():
        expected = 1 + 2 * wanted[name] if name in totals else wanted[name]
        assert error(library.to_numpy(grad), expected) < 1e-12


def test_none_among_several_cotangents_stands_for_zeros(library):
    case, op = references.sample("add_rms_norm"), bg.compile(add_rms_norm)
    _, saved = forward(op, case, library)
    dy, zeros = (library.from_numpy(a) for a in (case.cotangents[0], 0 * case.cotangents[1]))
    sparse, dense = op.backward(saved, (dy, None)), op.backward(saved, (dy, zeros))
    for name in dense:
        assert error(library.to_numpy(sparse[name]), library.to_numpy(dense[name])) < 1e-14


def test_results_keep_the_order_in_memory_of_x(library):
    case, op = references.sample("batch_norm"), bg.compile(batch_norm)
    x = case.inputs["x"].transpose(0, 2, 3, 1).copy().transpose(0, 3, 1, 2)
    y, saved = op.forward(library.from_numpy(x))
    dx = op.backward(saved, library.from_numpy(case.dy))["x"]
    assert library.to_numpy(y).strides == library.to_numpy(dx).strides == x.strides


def test_cpu_tensors_come_back_as_tensors():
    case = references.sample("batch_norm")
    tensors = [torch.tensor(array) for array in case.inputs.values()]
    y, _ = bg.compile(batch_norm).forward(*tensors, **case.floats)
    wanted = references.expected(case)
    assert error(y.numpy(), wanted.outputs[0]) < 1e-12
    assert error(tensors[-1].numpy(), wanted.state["running_var"]) < 1e-12


def test_an_op_pickles_with_its_options():
    x = np.arange(6.0).reshape(1, 3, 2)
    op = pickle.loads(pickle.dumps(bg.compile(batch_norm, layout="NLC", eps=4 / 3)))
    assert np.allclose(op.forward(x)[0][0, :, 0], [-1, 0, 1])


def test_a_device_that_holds_fewer_blocks_than_expected_gets_no_barrier():
    case, op = references.sample("batch_norm", shape=(40, 1, 30, 50)), bg.compile(batch_norm)
    free, crowded = Emulator(TINY), Emulator(TINY)
    forward(op, case, free)
    with mock.patch.object(EmulatedKernel, "resident_blocks", return_value=1):
        y, _ = forward(op, case, crowded)
    assert any(launch.cooperative for launch in free.launches)
    assert not any(launch.cooperative for launch in crowded.launches)
    assert error(crowded.to_numpy(y), references.expected(case).outputs[0]) < 1e-12


def test_users_names_stay_out_of_the_kernels_code(library):
    @bg.rule(float="lane é", args=bg.param("é"))
    def __global__(float, args, *, at=2.0):
        total = (float * args).sum("lane")
        cell = größe = total * at
        return float - cell * größe

    x, args = np.arange(6.0).reshape(2, 3), np.array([1.0, -2, 3])
    y, _ = bg.compile(__global__).forward(library.from_numpy(x), library.from_numpy(args))
    assert np.allclose(library.to_numpy(y), x - (2 * (x * args).sum(0)) ** 2)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize(
    ("rule", "shape", "layout"),
    [
        (batch_norm, (16, 8, 40, 50), None),
        (batch_norm, (16, 40, 50, 8), "NHWC"),
        (batch_norm, (100_000, 3), None),
        (layer_norm, (500, 512), None),
    ],
)
def test_numpy_needs_under_four_times_x_beyond_its_results(rule, shape, layout, dtype):
    x, op = (
        np.random.default_rng(0).normal(size=shape).astype(dtype),
        bg.compile(rule, layout=layout),
    )
    op.backward(op.forward(x)[1], x)
    tracemalloc.start()
    y, saved = op.forward(x)
    dx = op.backward(saved, x)["x"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak - y.nbytes - dx.nbytes < 4 * x.nbytes


def test_running_on_numpy_imports_no_framework_and_the_compiler_no_rule():
    script = """
import sys, numpy, bngraph as bg
op = bg.compile(bg.rule(x="n")(lambda x: x - x.mean()))
op.backward(op.forward(numpy.ones(3))[1], numpy.ones(3))
print(sorted({"cupy", "torch", "jax", "paddle", "bngraph.rules"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"


def test_every_public_name_loads():
    assert all(getattr(bg, name).__name__ == name for name in bg.__all__)
    assert not hasattr(bg, "elementwise")
