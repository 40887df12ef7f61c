"""The emitted `PyLayer`, eagerly and under `to_static`."""

import importlib.util

import numpy as np
import pytest

import bngraph as bg
from bngraph import rules
from bngraph.codegen.names import ascii_identifier
from tests import references
from tests.targets.emitted import as_tuple, assert_close
from tests.targets.own_rules import CALLS


def emitted(rule, folder):
    """From a file, since `to_static` reads the source."""
    ((name, text),) = bg.emit(rule, to="paddle-python").items()
    (folder / name).write_text(text)
    spec = importlib.util.spec_from_file_location(f"emitted_{rule.name}", folder / name)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return getattr(module, rule.name)


def run(rule, function, arrays, cotangents, options):
    import paddle

    declared = rule.signature.inputs
    tensors = {
        name: paddle.to_tensor(array, stop_gradient=not each.differentiable)
        for (name, each), array in zip(declared.items(), arrays, strict=True)
        if array is not None
    }
    options = {ascii_identifier(name): value for name, value in options.items()}
    outputs = function(*map(tensors.get, declared), **options)
    outputs = as_tuple(tuple(outputs) if isinstance(outputs, list) else outputs)
    paddle.autograd.backward(list(outputs), [paddle.to_tensor(np.array(e)) for e in cotangents])
    grads = {k: each.grad.numpy() for k, each in tensors.items() if declared[k].differentiable}
    state = {k: each.numpy() for k, each in tensors.items() if declared[k].role == "state"}
    return tuple(each.numpy() for each in outputs), grads, state


def check(rule, switches, function):
    case = references.sample(rule, switches)
    options, wanted = {**case.options, **case.floats}, references.expected(case)
    found = run(getattr(rules, case.rule), function, case.inputs.values(), case.cotangents, options)
    assert_close(found, (wanted.outputs, wanted.grads, wanted.state))


@pytest.mark.sample(6)
@pytest.mark.parametrize(("rule", "switches"), references.MODES, ids=references.MODE_IDS)
def test_shipped_rules_match_autograd(rule, switches, tmp_path):
    check(rule, switches, emitted(getattr(rules, rule), tmp_path))


@pytest.mark.sample(4)
@pytest.mark.parametrize("call", CALLS, ids=str)
def test_own_rules_match_the_numpy_back_end(call, tmp_path):
    outputs, cotangents, grads, state = call.expected()
    found = run(call.rule, emitted(call.rule, tmp_path), call.arrays(), cotangents, call.options)
    assert_close(found, (outputs, grads, state))


@pytest.mark.sample(1)
@pytest.mark.parametrize("full_graph", [True, False])
@pytest.mark.parametrize("rule", ["layer_norm", "batch_norm"])
def test_under_to_static(rule, full_graph, tmp_path):
    import paddle

    function = emitted(getattr(rules, rule), tmp_path)
    check(rule, {}, paddle.jit.to_static(function, full_graph=full_graph, backend=None))


def test_an_input_that_needs_no_gradient_gets_none(tmp_path):
    import paddle

    x, scale = paddle.randn([3, 4]), paddle.ones([4])
    scale.stop_gradient = False
    (y := emitted(rules.rms_norm, tmp_path)(x, scale)).sum().backward()
    assert x.grad is None
    np.testing.assert_allclose(scale.grad.numpy(), y.numpy().sum(0), 1e-5, 1e-5)


@pytest.mark.sample(0)
def test_a_dynamic_shape_is_refused(tmp_path):
    import paddle

    shapes = [paddle.static.InputSpec([None, 4])]
    function = paddle.jit.to_static(emitted(rules.rms_norm, tmp_path), shapes, full_graph=True)
    with pytest.raises(ValueError, match="static shapes"):
        function(paddle.ones([3, 4]))
