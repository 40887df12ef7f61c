"""Emitted rules, built against the wheel, beside the kernels of Paddle's own operators."""

import itertools
from pathlib import Path

import numpy as np
import paddle
import pytest
from paddle import _C_ops

import bngraph as bg
from bngraph import rules
from tests import references
from tests.targets.emitted import assert_close
from tests.targets.paddle.compiled import ROUTES, compile_all

ENTRIES = Path(__file__).with_name("entries.yaml")
SHAPES = [(6, 4), (3, 4, 5), (2, 6, 3, 4), (2, 4, 3, 5, 6)]
FLAGS = ("is_test", "use_global_stats", "trainable_statistics")
GRADIENTS = ("x_grad", "scale_grad", "bias_grad")
EPSILON = 0.25


@bg.rule(x="... d")
def log_softmax(x):
    largest = x.max("d")
    log_total = largest + bg.log(bg.exp(x - largest).sum("d"))
    return x - log_total


@bg.rule(x="... d")
def logsumexp(x):
    largest = x.max("d")
    return largest + bg.log(bg.exp(x - largest).sum("d"))


@bg.rule(x="n (c groups) ...")
def maxout(x):
    return x.max("groups")


@bg.rule(x="...")
def hardsigmoid(x, *, slope=0.2, offset=0.5):
    return bg.clip(slope * x + offset, 0, 1)


@bg.rule(x="...")
def relu(x):
    return bg.relu(x)


@bg.rule(x="...")
def relu6(x):
    return bg.minimum(bg.maximum(x, 0), 6)


@bg.rule(x="...")
def reciprocal(x):
    return 1 / x


@bg.rule(x="...")
def selu(x, *, scale=1.05, alpha=1.67):
    return scale * bg.where(x > 0, x, alpha * (bg.exp(x) - 1))


@bg.rule(x="...", target="...")
def huber_loss(x, target, *, delta=1.0):
    residual = target - x
    return bg.where(abs(residual) <= delta, residual**2 / 2, delta * (abs(residual) - delta / 2))


BUILT_IN = ("batch_norm", "layer_norm", "group_norm", "instance_norm", "softmax")
PASTED = (log_softmax, logsumexp, maxout, hardsigmoid, relu, relu6, reciprocal, selu, huber_loss)


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    emissions = {rule.name: (rule, {"signature": ENTRIES}) for rule in PASTED}
    emissions["rms_norm"] = rules.rms_norm, {"signature": ENTRIES, "bind": {"inv_var": "inv_std"}}
    for name in BUILT_IN:
        emissions[name] = getattr(rules, name), {}
        emissions[name, "prim"] = getattr(rules, name), {"paddle_api": "prim"}
    return compile_all(emissions, tmp_path_factory.mktemp("paddle"))


def draw(shapes, dtype=np.float64):
    rng = np.random.default_rng(0)
    return {
        name: shape and rng.normal(0.5, 2, shape).astype(dtype) for name, shape in shapes.items()
    }


def kernel(operator, inputs, attributes, results):
    """All that Paddle's operator takes and gives, by name, and its kernel's gradients."""
    tensors = {
        name: None
        if array is None
        else paddle.to_tensor(array, stop_gradient=name in ("mean", "variance"))
        for name, array in inputs.items()
    }
    returned = getattr(_C_ops, operator)(*tensors.values(), *attributes.values())
    returned = returned if isinstance(returned, tuple | list) else [returned]
    values = {name: returned[position].numpy() for position, name in enumerate(results)}
    cotangent = (
        np.random.default_rng(1).normal(size=returned[0].shape).astype(values[results[0]].dtype)
    )
    returned[0].backward(paddle.to_tensor(cotangent))
    grads = {
        f"{n}_grad": t.grad.numpy()
        for n, t in tensors.items()
        if t is not None and not t.stop_gradient
    }
    return {**inputs, **attributes, **values, f"{results[0]}_grad": cotangent}, grads


def check(compiled, name, values, grads, routes=ROUTES, tolerance=1e-11):
    """Each route with all gradients; eagerly also each subset, and the older form."""
    for route in routes:
        assert_close(compiled[name].grad(values, route), grads, tolerance)
    subsets = [each for size in range(len(grads)) for each in itertools.combinations(grads, size)]
    for rule in filter(None, (compiled[name], compiled.get((name, "prim")))):
        for subset in (*subsets, tuple(grads)):
            assert_close(rule.grad(values, wanted=subset), {k: grads[k] for k in subset}, tolerance)


def batch_norm(shape, layout, flags, dtype=np.float64, **replaced):
    channels = (shape[1 if layout == "NCHW" else -1],)
    shapes = {"x": shape} | dict.fromkeys(["mean", "variance", "scale", "bias"], channels)
    inputs = draw(shapes, dtype) | replaced
    inputs["variance"] = np.abs(inputs["variance"])
    attributes = {"is_test": flags[0], "momentum": 0.75, "epsilon": EPSILON, "data_format": layout}
    attributes |= dict(zip(FLAGS[1:], flags[1:], strict=True))
    is_frozen = flags[1] or (flags[0] and not flags[2])
    saved = ("saved_mean", "saved_variance")
    results = ("out", "mean_out", "variance_out", *saved * (not is_frozen))
    values, grads = kernel("batch_norm", inputs, attributes, results)
    # With running statistics the saved pair is uninitialised.
    unset = dict.fromkeys(saved, np.full(channels, np.nan, dtype))
    return {"reserve_space": None, **unset, **values}, grads


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("flags", list(itertools.product([False, True], repeat=3)), ids=str)
def test_batch_norm(compiled, flags, shape, layout):
    values, grads = batch_norm(shape, layout, flags)
    if flags == (True, False, True):
        # The forward uses batch statistics here, and Paddle's backward kernel the running ones.
        right = batch_norm(shape, layout, (False, False, False))[1]
        assert references.error(grads["x_grad"], right["x_grad"]) > 0.1
        grads = right
    check(compiled, "batch_norm", values, grads)


@pytest.mark.parametrize("absent", [("scale",), ("bias",), ("scale", "bias")], ids=str)
@pytest.mark.parametrize("is_test", [False, True])
def test_batch_norm_without_scale_or_bias(compiled, is_test, absent):
    neutral = {name: np.full(4, float(name == "scale")) for name in absent}
    values, grads = batch_norm(SHAPES[2], "NHWC", (is_test, False, False), **neutral)
    grads = {name: grad for name, grad in grads.items() if name[:-5] not in absent}
    check(compiled, "batch_norm", values | dict.fromkeys(absent), grads)


@pytest.mark.parametrize("route", ROUTES)
def test_parameter_gradients_do_not_depend_on_x_grad(compiled, route):
    values, grads = batch_norm(SHAPES[2], "NHWC", (False, False, False))
    del grads["x_grad"]
    assert_close(compiled["batch_norm"].grad(values, route, wanted=grads), grads)


def test_one_value_per_channel_follows_the_formula(compiled):
    values, _ = batch_norm((1, 4), "NCHW", (False, False, False))
    values |= {"saved_mean": values["x"][0], "saved_variance": np.full(4, EPSILON**-0.5)}
    wanted = dict(
        zip(GRADIENTS, (np.zeros((1, 4)), np.zeros(4), values["out_grad"][0]), strict=True)
    )
    check(compiled, "batch_norm", values, wanted)


@pytest.mark.parametrize(
    ("key", "route"), [*(("batch_norm", r) for r in ROUTES), (("batch_norm", "prim"), "eager")]
)
def test_half_inputs_are_computed_in_float32(compiled, key, route):
    values, grads = batch_norm((20, 4, 30, 7), "NCHW", (False, False, False), np.float32)
    assert_close(compiled[key].grad(values, route), grads, 1e-5)
    halves = {name: values[name].astype(np.float16) for name in ("x", "out_grad")}
    found = compiled[key].grad(values | halves, route)
    assert [found[name].dtype for name in GRADIENTS] == [np.float16, np.float32, np.float32]
    assert_close(found, grads, 2e-3)


@pytest.mark.parametrize("is_affine", [True, False])
@pytest.mark.parametrize(
    ("shape", "begin"), [(s, b) for s in SHAPES for b in range(1, len(s))], ids=str
)
def test_layer_norm(compiled, shape, begin, is_affine):
    flat = (int(np.prod(shape[begin:])),) if is_affine else None
    inputs = draw({"x": shape, "scale": flat, "bias": flat})
    attributes = {"epsilon": 2**-10, "begin_norm_axis": begin}
    values, grads = kernel("layer_norm", inputs, attributes, ("out",))
    # Eager mode does not return what the operator saves.
    axes = tuple(range(begin, len(shape)))
    values |= {"mean": inputs["x"].mean(axes), "variance": inputs["x"].var(axes)}
    check(compiled, "layer_norm", values, grads)
    check(compiled, "layer_norm", values | {"begin_norm_axis": begin - len(shape)}, grads, ())


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize(("groups", "is_affine"), [(1, True), (2, True), (2, False)])
@pytest.mark.parametrize("shape", [SHAPES[0], (3, 4, 6), *SHAPES[2:]], ids=str)
def test_group_norm(compiled, shape, groups, is_affine, layout):
    channels = (shape[1 if layout == "NCHW" else -1],) if is_affine else None
    inputs = draw({"x": shape, "scale": channels, "bias": channels})
    attributes = {"epsilon": EPSILON, "groups": groups, "data_format": layout}
    values, grads = kernel("group_norm", inputs, attributes, ("y",))
    if not is_affine:
        # With no scale Paddle's CPU kernel gives a wrong x_grad, so it is given a scale of ones.
        ones = np.ones(shape[1 if layout == "NCHW" else -1])
        neutral = inputs | {"scale": ones, "bias": 0 * ones}
        grads = {"x_grad": kernel("group_norm", neutral, attributes, ("y",))[1]["x_grad"]}
    rows = np.moveaxis(inputs["x"], 1 if layout == "NCHW" else -1, 1).reshape(shape[0], groups, -1)
    check(compiled, "group_norm", values | {"mean": rows.mean(2), "variance": rows.var(2)}, grads)


@pytest.mark.parametrize("is_affine", [True, False])
@pytest.mark.parametrize("shape", SHAPES[1:], ids=str)
def test_instance_norm(compiled, shape, is_affine):
    channels = shape[1:2] if is_affine else None
    inputs = draw({"x": shape, "scale": channels, "bias": channels})
    values, grads = kernel("instance_norm", inputs, {"epsilon": EPSILON}, ("y",))
    rows = inputs["x"].reshape(shape[0] * shape[1], -1)
    values |= {"saved_mean": rows.mean(1), "saved_variance": (rows.var(1) + EPSILON) ** -0.5}
    check(compiled, "instance_norm", values, grads)


def test_instance_norm_of_rank_two_reduces_no_axis(compiled):
    values = draw({"x": (3, 4), "scale": (4,), "bias": (4,), "y_grad": (3, 4)}) | {
        "epsilon": EPSILON
    }
    values |= {"saved_mean": values["x"].ravel(), "saved_variance": np.full(12, EPSILON**-0.5)}
    wanted = dict(
        zip(GRADIENTS, (np.zeros((3, 4)), np.zeros(4), values["y_grad"].sum(0)), strict=True)
    )
    check(compiled, "instance_norm", values, wanted)


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
@pytest.mark.parametrize("shape", [(5,), *SHAPES], ids=str)
def test_softmax_and_log_softmax_on_every_axis(compiled, name, shape):
    for axis in range(-len(shape), len(shape)):
        values, grads = kernel(name, draw({"x": shape}), {"axis": axis}, ("out",))
        check(compiled, name, values, grads, ROUTES if axis >= 0 else ())


@pytest.mark.parametrize("shape", [(), (0, 3), (3, 0)], ids=str)
def test_softmax_of_rank_zero_or_of_nothing(compiled, shape):
    values, grads = kernel("softmax", {"x": np.ones(shape)}, {"axis": -1}, ("out",))
    for key, route in [*(("softmax", each) for each in ROUTES), (("softmax", "prim"), "eager")]:
        found = compiled[key].grad(values, route)["x_grad"]
        np.testing.assert_array_equal(found, grads["x_grad"], strict=True)


@pytest.mark.parametrize(
    ("name", "attributes"),
    [
        ("logsumexp", {"axis": (0, -1), "keepdim": False, "reduce_all": False}),
        ("logsumexp", {"axis": (1,), "keepdim": True, "reduce_all": False}),
        ("logsumexp", {"axis": (), "keepdim": False, "reduce_all": True}),
        ("maxout", {"groups": 3, "axis": 1}),
        ("maxout", {"groups": 2, "axis": -1}),
        ("hardsigmoid", {"slope": 0.25, "offset": 0.5}),
        ("selu", {"scale": 1.25, "alpha": 1.5}),
        *((name, {}) for name in ("relu", "relu6", "reciprocal")),
    ],
    ids=str,
)
def test_other_operators(compiled, name, attributes):
    x = 2 * draw({"x": SHAPES[2]})["x"]
    check(compiled, name, *kernel(name, {"x": x}, attributes, ("out",)))


def test_an_entry_that_saves_a_named_value_and_no_input(compiled):
    inputs = draw({"input": (9, 1), "label": (9, 1)})
    values, grads = kernel("huber_loss", inputs, {"delta": 1.5}, ("out",))
    check(compiled, "huber_loss", values | {"residual": inputs["label"] - inputs["input"]}, grads)


def test_an_entry_with_inputs_that_the_rule_lacks(compiled):
    case = references.sample("rms_norm", trailing=2)
    x, grads = case.inputs["x"], references.expected(case).grads
    values = dict.fromkeys(["bias", "residual", "norm_bias"]) | {
        **{"x": x, "norm_weight": case.inputs["scale"].ravel(), "out_grad": case.dy},
        **{"inv_var": ((x * x).mean((2, 3)).ravel() + 0.3) ** -0.5},
        **{"epsilon": 0.3, "begin_norm_axis": 2, "quant_scale": -1},
    }
    check(
        compiled,
        "rms_norm",
        values,
        {"x_grad": grads["x"], "norm_weight_grad": grads["scale"].ravel()},
    )
    with pytest.raises(ValueError, match="does not support residual"):
        compiled["rms_norm"].grad(values | {"residual": x})
