"""The emitted `PyLayer`: eagerly, under `to_static`, and before `verify`."""

import importlib.util

import numpy as np
import pytest

import bngraph as bg
from bngraph import rules
from bngraph.codegen.names import ascii_identifier
from tests import references
from tests.targets.emitted import as_tuple, assert_close
from tests.targets.own_rules import CALLS


def emitted_file(rule, folder):
    """From a file, since `to_static` reads the source."""
    ((name, text),) = bg.emit(rule, to="paddle-python").items()
    (folder / name).write_text(text)
    spec = importlib.util.spec_from_file_location(f"emitted_{rule.name}", folder / name)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def emitted(rule, folder):
    return getattr(emitted_file(rule, folder), rule.name)


def dynamic(function):
    """Under `to_static`, with no length known."""
    import paddle

    def call(*arrays, **options):
        given = [at for at, each in enumerate(arrays) if each is not None]

        def positional(tensors):
            by_place = dict(zip(given, tensors))  # noqa: B905
            return function(*[by_place.get(at) for at in range(len(arrays))], **options)

        tensors = [arrays[at] for at in given]
        specs = [
            paddle.static.InputSpec(
                [None] * each.ndim, each.dtype, stop_gradient=each.stop_gradient
            )
            for each in tensors
        ]
        return paddle.jit.to_static(positional, [specs], full_graph=True, backend=None)(tensors)

    return call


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


@pytest.mark.sample(2)
@pytest.mark.parametrize(("rule", "switches"), references.MODES, ids=references.MODE_IDS)
def test_shipped_rules_with_dynamic_lengths(rule, switches, tmp_path):
    check(rule, switches, dynamic(emitted(getattr(rules, rule), tmp_path)))


@pytest.mark.sample(2)
@pytest.mark.parametrize("call", CALLS, ids=str)
def test_own_rules_with_dynamic_lengths(call, tmp_path):
    outputs, cotangents, grads, state = call.expected()
    function = dynamic(emitted(call.rule, tmp_path))
    found = run(call.rule, function, call.arrays(), cotangents, call.options)
    assert_close(found, (outputs, grads, state))


def test_one_program_takes_each_batch_size(tmp_path):
    import paddle

    shapes = {"x": [None, 3], "scale": [3], "bias": [3], "running_mean": [3], "running_var": [3]}
    specs = [
        paddle.static.InputSpec(shape, "float64", stop_gradient="running" in name)
        for name, shape in shapes.items()
    ]
    eager = emitted(rules.batch_norm, tmp_path)
    static = paddle.jit.to_static(eager, specs, full_graph=True, backend=None)

    def result(function, count):
        rng = np.random.default_rng(count)
        arrays = [rng.normal(size=(count, 3)), *rng.uniform(1, 2, (4, 3))]
        return run(rules.batch_norm, function, arrays, [rng.normal(size=(count, 3))], {})

    for count in (4, 7):
        assert_close(result(static, count), result(eager, count))
    # Paddle's program gives an empty result the wrong shape, so only the rest is compared.
    assert_close(result(static, 0)[1:], result(eager, 0)[1:])
    assert static.get_traced_count() == 1
    with pytest.raises(ValueError, match="AssertOp"):
        result(static, 1)


@pytest.mark.sample(3)
@pytest.mark.parametrize("name", rules.__all__)
def test_the_emitted_backward_is_proved(name, tmp_path):
    rule = getattr(rules, name)
    backward = getattr(emitted_file(rule, tmp_path), f"{name}_backward")
    for switches in rule.settings():
        report = bg.verify(backward, rule, **switches)
        assert (report.verdict, report.warnings) == ("proved", []), report


@pytest.mark.sample(1)
@pytest.mark.parametrize("name", rules.__all__)
def test_so_is_the_layer(name, tmp_path):
    rule = getattr(rules, name)
    module = emitted_file(rule, tmp_path)
    (layer,) = (value for key, value in vars(module).items() if key.endswith("Layer"))
    report = bg.verify(layer, rule, layout=None if "glu" in name else "NCL")
    assert (report.verdict, report.warnings) == ("proved", []), report


@bg.rule(x=bg.broadcast("..."), y=bg.broadcast("..."))
def damped(x, y):
    return x * bg.exp(-y)


@pytest.mark.sample(3)
@pytest.mark.parametrize("wrap", [lambda function: function, dynamic], ids=["eager", "dynamic"])
@pytest.mark.parametrize(
    "shapes", [((2, 3), (3,)), ((2, 1), (1, 3)), ((2, 3), (2, 3)), ((), (2, 3)), ((), ())], ids=str
)
def test_inputs_that_broadcast(shapes, wrap, tmp_path):
    rng, op = np.random.default_rng(0), bg.compile(damped)
    arrays = [np.array(rng.normal(size=shape)) for shape in shapes]
    y, saved = op.forward(*arrays)
    dy = np.array(rng.normal(size=y.shape))
    found = run(damped, wrap(emitted(damped, tmp_path)), arrays, [dy], {})
    assert_close(found[:2], ((y,), op.backward(saved, dy)))


@pytest.mark.sample(0)
def test_a_layer_that_broadcasts_is_proved(tmp_path):
    assert bg.verify(emitted_file(damped, tmp_path)._DampedLayer, damped).verdict == "proved"
