"""`bg.compile` on Paddle's tensors."""

import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import bngraph as bg
from bngraph import rules
from bngraph.backends.libraries import library_of, numpy_dtype
from bngraph.backends.table import backends_for
from bngraph.errors import ArrayError, BackendError
from bngraph.schedule.arrays import Form
from tests import references

paddle = pytest.importorskip("paddle")


def values(tensor):
    return tensor.astype("float64").numpy()


def tensor_of(array, dtype="float64"):
    tensor = paddle.to_tensor(np.array(array))
    return tensor.astype(dtype) if paddle.is_floating_point(tensor) else tensor


@pytest.mark.sample(5)
@pytest.mark.parametrize(("rule", "switches"), references.MODES, ids=references.MODE_IDS)
def test_shipped_rules_match_autograd(rule, switches, host):
    case = references.sample(rule, switches)
    wanted, op = references.expected(case), bg.compile(getattr(rules, case.rule), **case.options)
    given = {name: tensor_of(a) for name, a in case.inputs.items() if a is not None}
    outputs, saved = op.forward(**given, **case.floats)
    several, dy = isinstance(outputs, tuple), tuple(map(tensor_of, case.cotangents))
    grads = op.backward(saved, dy if several else dy[0])
    pairs = [*zip(outputs if several else [outputs], wanted.outputs, strict=True)]
    pairs += [(grads[name], grad) for name, grad in wanted.grads.items()]
    pairs += [(given[name], state) for name, state in wanted.state.items()]
    for found, expected in pairs:
        assert isinstance(found, paddle.Tensor) and found.stop_gradient
        np.testing.assert_allclose(found.numpy(), expected, 1e-9, 1e-9, strict=True)


VIEWS = {
    "dense": lambda x: x,
    "transposed": lambda x: x.transpose([2, 0, 1]),
    "sliced": lambda x: x[1:, :, ::2],
    "reversed": lambda x: x[:, ::-1],
}


@pytest.mark.sample(8)
@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_each_dtype_and_stride(dtype, view, host):
    rng, op = np.random.default_rng(0), bg.compile(rules.batch_norm, eps=0.3)
    x, dy = (VIEWS[view](tensor_of(a, dtype)) for a in rng.normal(size=(2, 4, 3, 6)))
    others = [tensor_of(a, dtype) for a in rng.uniform(1, 2, (4, x.shape[1]))]
    plain, address = [values(each) for each in (x, *others)], others[2].data_ptr()
    x.stop_gradient = view == "dense"
    y, saved = op.forward(x, *others)
    expected, plain_saved = op.forward(*plain)
    grads, wanted = op.backward(saved, dy), op.backward(plain_saved, values(dy))
    assert saved.values["x"] is x and others[2].data_ptr() == address
    assert np.argsort(y.strides).tolist() == np.argsort(np.abs(x.strides)).tolist()
    pairs = [(y, expected), (others[2], plain[3]), *((grads[k], wanted[k]) for k in wanted)]
    tolerance = {"float64": 1e-12, "float32": 1e-5}.get(dtype, 3e-2)
    for found, true in pairs:
        assert found.dtype == x.dtype
        np.testing.assert_allclose(values(found), true, *[tolerance] * 2)


@bg.rule(x="n c", label=bg.label("n"), keep=bg.mask("n"))
def picked(x, label, keep, *, weight=1.0):
    return weight * bg.where(keep & (x.position("c") == label), x, 0).sum("n c")


@pytest.mark.parametrize("integers", ["int32", "int64"])
def test_labels_masks_and_rank_0(integers, host):
    op, x = bg.compile(picked), tensor_of([[1.0, 2], [3, 4], [5, 6]])
    label, keep = paddle.to_tensor([1, 0, 1], integers), tensor_of([True, False, True])
    y, saved = op.forward(x, label, keep, weight=tensor_of(2.0))
    total = paddle.ones_like(x)
    assert op.backward(saved, tensor_of(3.0), add_to={"x": total})["x"] is total
    assert (y.shape, y.item(), total.tolist()) == ([], 16, [[1, 7], [1, 1], [1, 7]])


def test_an_empty_batch(host):
    op, x = bg.compile(rules.layer_norm), paddle.zeros([0, 3])
    y, saved = op.forward(x, paddle.ones([3]), paddle.ones([3]))
    grads = op.backward(saved, x)
    assert (y.shape, grads["x"].shape, grads["scale"].tolist()) == ([0, 3], [0, 3], [0, 0, 0])


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_numpy_shares_memory_both_ways(dtype):
    library, array = library_of(paddle.ones([1])), np.zeros((2, 3), numpy_dtype(dtype)).T
    tensor = library.from_numpy(array)
    library.to_numpy(tensor)[2, 1] = 5
    assert library.form(tensor) == ((3, 2), (1, 3), dtype)
    assert array[2, 1] == values(tensor)[2, 1] == 5


def test_a_view_starts_so_many_bytes_into_a_buffer():
    library, buffer = library_of(paddle.ones([1])), paddle.zeros([64], "uint8")
    view = library.view(buffer, 8, form := Form((2, 3), (1, 2), "float32"))
    assert (library.form(view), view.data_ptr() - buffer.data_ptr()) == (form, 8)


def test_what_is_refused():
    op, x = bg.compile(rules.rms_norm), paddle.ones([2, 3])
    with pytest.raises(ArrayError, match="x: it is a sparse"):
        op.forward(x.to_sparse_coo(2))
    with pytest.raises(ArrayError, match=r"scale is an array of NumPy.*Paddle on cpu"):
        op.forward(x, np.ones(3))
    with paddle.LazyGuard():
        lazy = paddle.nn.Linear(3, 2).weight
    with pytest.raises(ArrayError, match="x: it has no memory"):
        op.forward(lazy)
    with pytest.raises(BackendError, match="Paddle on cpu is out of memory"):
        library_of(x).empty(Form((2**58,), (1,), "float32"))


def test_the_place_chooses_the_back_end(monkeypatch):
    from bngraph.backends.libraries import paddle as module

    def on(is_gpu):
        tests = {"is_cpu_place": lambda: False, "is_gpu_place": lambda: is_gpu}
        return SimpleNamespace(place=SimpleNamespace(**tests, gpu_device_id=lambda: 1))

    monkeypatch.setattr(paddle, "CUDAPlace", str)
    monkeypatch.setattr(module, "_cuda_library", module.PaddleCudaLibrary)
    library = module.library_of_paddle_tensor(on(True))
    assert (library.name, backends_for(library, None)) == ("Paddle on cuda:1", ["cuda"])
    with pytest.raises(ArrayError, match="move it to the CPU or a CUDA device"):
        module.library_of_paddle_tensor(on(False))


def test_neither_framework_is_imported_for_the_other():
    script = """
import sys, numpy, bngraph as bg
op, x = bg.compile(bg.rules.rms_norm), numpy.ones((1024, 1024), "float32")
op.forward(x)
assert bg.verify(lambda dy: dy.sum(0), bg.rules.layer_norm, returns="dbias").verdict == "proved"
assert "paddle" not in sys.modules
import paddle
assert abs(op.forward(paddle.to_tensor(x))[0].numpy() - 1).max() < 1e-4
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", "import bngraph.rules" + script], check=True)
