"""Labels, slices, broadcasting and declared results, through every way of running a rule."""

import json

import ml_dtypes
import numpy as np
import pytest
import torch

import bngraph as bg
import bngraph.torch
from bngraph import rules
from bngraph.cli import main
from tests.graph import layers
from tests.graph.layers import LAYERS
from tests.targets import emitted
from tests.targets.emitted import assert_close
from tests.targets.paddle.compiled import check_operator, compile_all

every_layer = pytest.mark.parametrize("layer", LAYERS, ids=str)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@every_layer
def test_on_each_back_end(layer, dtype, library):
    outputs, cotangents, grads, _ = layer.expected()

    def given(array):
        return library.from_numpy(array.astype(dtype) if array.dtype == float else array)

    op, tolerance = bg.compile(layer.rule, **layer.options), 1e-11 if dtype is np.float64 else 1e-5
    result, saved = op.forward(*map(given, layer.inputs))
    assert_close(tuple(map(library.to_numpy, emitted.as_tuple(result))), outputs, tolerance)
    dy = tuple(map(given, cotangents)) if len(outputs) > 1 else given(cotangents[0])
    totals = {name: given(np.ones(grad.shape)) for name, grad in grads.items()}
    for added, found in enumerate([op.backward(saved, dy), op.backward(saved, dy, add_to=totals)]):
        found = {name: library.to_numpy(grad) - added for name, grad in found.items()}
        assert_close(found, grads, tolerance)


@pytest.mark.parametrize("target", emitted.TARGETS)
@every_layer
def test_emitted_python(layer, target):
    outputs, cotangents, grads, _ = layer.expected()
    rule, sizes = layer.rule, {k: v for k, v in layer.options.items() if k == "parts"}
    found = emitted.run(rule, target, layer.inputs, cotangents, sizes, **layer.options)
    assert_close(found[:2], (outputs, grads))


@pytest.fixture(scope="module")
def in_paddle(tmp_path_factory):
    sizes = {layer: {k: v for k, v in layer.options.items() if k == "parts"} for layer in LAYERS}
    emissions = {
        layer: (layer.rule, sizes[layer])
        for layer in LAYERS
        if layer.rule is not layers.with_statistic
    }
    return compile_all(emissions, tmp_path_factory.mktemp("paddle"))


@pytest.mark.parametrize("route", ["eager", "dynamic"])
@pytest.mark.parametrize(
    "layer", [e for e in LAYERS if e.rule is not layers.with_statistic], ids=str
)
def test_emitted_paddle(layer, route, in_paddle):
    check_operator(in_paddle[layer], layer, route)


@pytest.mark.parametrize("backend", ["cpu", "operations"])
@every_layer
def test_under_autograd_to_second_order(layer, backend):
    outputs, cotangents, grads, _ = layer.expected()
    function = bngraph.torch.function(layer.rule, **layer.options)

    def derivatives(forward):
        tensors = emitted.tensors_of(layer.rule, layer.inputs)
        leaves = [each for each in tensors if each.requires_grad]
        results, dy = emitted.as_tuple(forward(*tensors)), list(map(torch.tensor, cotangents))
        first = torch.autograd.grad(results, leaves, dy, retain_graph=True)
        again = torch.autograd.grad(results, leaves, dy, create_graph=True)
        second = torch.autograd.grad(sum(map(torch.sum, again)), leaves, materialize_grads=True)
        return tuple(each.detach() for each in results), first, second

    with bg.use_backend(backend):
        found = derivatives(function)
    assert_close(found, (outputs, tuple(grads.values()), derivatives(layer.reference)[2]))


def test_declared_dtypes(library):
    x, scale = np.ones((2, 3), ml_dtypes.bfloat16), np.ones(3, np.float32)
    op = bg.compile(layers.with_statistic)
    for given, dtype in [(scale, "float32"), (None, "bfloat16"), (np.ones(3, "f2"), "float32")]:
        arrays = [library.from_numpy(each) for each in (x, given) if each is not None]
        assert [y.dtype.name for y in op.forward(*arrays)[0]] == [dtype, "bfloat16"]
    labels = library.from_numpy(np.zeros(2, np.int64))
    loss, _ = bg.compile(rules.cross_entropy).forward(library.from_numpy(x), labels)
    assert library.to_numpy(loss) == np.float32(np.log(3))


@pytest.mark.parametrize("target", emitted.TARGETS)
def test_declared_dtypes_when_emitted(target):
    make = {"numpy": np.asarray, "torch": torch.tensor, "jax": emitted.jax.numpy.asarray}[target]
    x, scale = make(np.ones((2, 3), np.float16)), make(np.ones(3, np.float32))
    y, inv_std = emitted.function_of(layers.with_statistic, target)(x, scale)
    assert (y.dtype, inv_std.dtype) == (scale.dtype, x.dtype)


def test_masked_logits_and_large_arguments_stay_finite(library):
    x = np.array([[0, -np.inf, 1e4], [-1e30, 3, -np.inf]], np.float32)
    op = bg.compile(rules.cross_entropy, reduction="none")
    loss, saved = op.forward(library.from_numpy(x), library.from_numpy(np.array([0, 1])))
    assert library.to_numpy(loss).tolist() == [1e4, 0]
    dx = op.backward(saved, library.from_numpy(np.ones(2, np.float32)))["x"]
    assert library.to_numpy(dx).tolist() == [[-1, 0, 1], [0, 0, 0]]


def planned(capsys, line):
    with pytest.raises(SystemExit, match="0"):
        main(["plan", *line.split(), "--json"])
    report = json.loads(capsys.readouterr().out)
    return report["forward"], report["backward"]


@pytest.mark.parametrize("backend", ["cuda", "cpu"])
def test_logits_are_read_once_and_a_gated_unit_is_one_kernel(capsys, backend):
    for each in planned(
        capsys, f"cross_entropy --shape 4096,32000 --dtype bf16 --backend {backend}"
    ):
        assert each["times_read"]["x"] == 1
        assert each["bytes"] < 1.01 * each["floor"]
    for rule in ("swiglu", f"{layers.__file__}:packed_swiglu"):
        for each in planned(capsys, f"{rule} --shape 4096,8192 --backend {backend}"):
            assert (len(each["kernels"]), each["bytes"]) == (1, each["floor"])


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("bg.sine(x)", r"norm.py:3: .*no attribute 'sine': the nearest names are bg.sin"),
        ("bg.logsumexp(x)", r"x.logsumexp\(...\)"),
        ("x.unbind('c')[0]", "give the size of the axis 'c' as an option"),
        ("x.position('...')", "one single axis"),
        ("x.take(x, 'c')", "cannot have that axis itself"),
        ("bg.stack([x, x], 'c')", "which a part has already"),
        ("bg.result(x, dtype='int8')", "must be one of float16"),
        ("bg.gelu(x, 'fast')", "approximate must be"),
    ],
)
def test_mistakes_are_named(body, message):
    scope = {"bg": bg}
    exec(compile(f"@bg.rule(x='n c ...')\ndef f(x):\n  return {body}", "norm.py", "exec"), scope)
    with pytest.raises(bg.RuleError, match=message):
        bg.compile(scope["f"])


def test_bad_arrays_are_named():
    with pytest.raises(bg.ArrayError, match="target has dtype float64: convert it to int32 or"):
        bg.compile(rules.cross_entropy).forward(np.ones((2, 3)), np.ones(2))
    with pytest.raises(bg.ShapeError, match=r"x \(shape \(2, 3\)\) and y .* do not broadcast"):
        bg.compile(layers.quotient).forward(np.ones((2, 3)), np.ones(2))
