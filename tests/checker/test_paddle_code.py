"""`verify` on Paddle's Python API and on a `PyLayer`. The styles are model-written."""

import json

import numpy as np
import pytest

import bngraph as bg
from bngraph import rules
from bngraph.cli import main
from bngraph.testing import assert_backward

paddle = pytest.importorskip("paddle")
F = paddle.nn.functional


@bg.rule(x="n d", bias=bg.param("d"))
def shifted(x, bias):
    return x + bias


@bg.rule(x="n d", weight=bg.param("d", init=1), bias=bg.param("d"))
def affine_rule(x, weight, bias):
    return x * weight + bias


def conditions(report):
    return {each for output in report.outputs.values() for each in output.conditions}


def batch_norm_backward(dy, x, scale, eps, unbiased=False):
    axes, shape = [0, *range(2, x.ndim)], [1, -1] + [1] * (x.ndim - 2)
    count = x.size // x.shape[1]
    rstd = paddle.rsqrt(x.var(axes, unbiased, keepdim=True) + eps)
    x_hat = (x - x.mean(axis=axes, keepdim=True)) * rstd
    dbias, dscale = paddle.sum(dy, axis=axes), (dy * x_hat).sum(axes)
    dx = dy - (dbias.reshape(shape) + x_hat * dscale.reshape(shape)) / count
    dx *= scale.reshape(shape) * rstd
    return dx, dscale, dbias


def layer_norm_backward(dy, x, scale, mean, inv_std):
    dtype, width = x.dtype, paddle.shape(x)[-1]
    rows, g = (each.astype("float32").reshape([-1, width]) for each in (x, dy))
    x_hat = (rows - mean.reshape([-1, 1])) * inv_std.flatten().unsqueeze(-1)
    dx = paddle.multiply(g, scale)
    dx.subtract_(dx.mean(1, True) + x_hat * paddle.mean(dx * x_hat, axis=1, keepdim=True))
    dx = (dx * inv_std.reshape([-1, 1])).reshape(x.shape)
    return dx.cast(dtype), paddle.einsum("nd,nd->d", g, x_hat.astype(g.dtype)), g.sum(0)


@paddle.no_grad()
def softmax_backward(dy: paddle.Tensor, y: paddle.Tensor):
    return y * (dy - (dy * y).sum(-1, keepdim=True))


def row_by_row(dy, y):
    dx = paddle.empty_like(dy)
    for row in range(dy.shape[0]):
        total = paddle.zeros([], dy.dtype)
        for column in range(dy.shape[1]):
            total += dy[row, column] * y[row, column]
        dx[row] = dy[row] - total
        dx[row] *= y[row]
    return dx


def cross_entropy_backward(dy, x, labels):
    return (F.softmax(x) - F.one_hot(labels, x.shape[1]).astype(x.dtype)) * dy.unsqueeze(1)


@bg.rule(x="n c")
def plain_softmax(x):
    return bg.exp(x) / bg.exp(x).sum("c")


@bg.rule(x="n c", labels=bg.label("n"))
def cross_entropy(x, labels):
    return x.logsumexp("c") - x.take(labels, "c")


@pytest.mark.parametrize(
    ("backward", "rule"),
    [
        (batch_norm_backward, rules.batch_norm),
        (layer_norm_backward, rules.layer_norm),
        (softmax_backward, rules.softmax),
        (row_by_row, plain_softmax),
    ],
)
def test_ordinary_styles_are_proved(backward, rule):
    assert conditions(assert_backward(backward, rule, require_proof=True)) == set()


def test_softmax_has_a_floor_in_paddle():
    report = assert_backward(cross_entropy_backward, cross_entropy, require_proof=True)
    assert conditions(report) == {"no input of softmax is more than 64 below the largest"}
    logits = paddle.to_tensor([0.0, -63.0, -200.0], "float64")
    for logs in F.softmax(logits).log(), F.log_softmax(logits):
        np.testing.assert_allclose(logs.numpy(), [0, -63, -64], atol=1e-9)


def test_a_variance_is_unbiased_by_default():
    report = bg.verify(batch_norm_backward, rules.batch_norm, layout="NCL", unbiased=None)
    example = report.outputs["dscale"].counterexample
    given = {k: paddle.to_tensor(v) if np.ndim(v) else v for k, v in example.inputs.items()}
    np.testing.assert_allclose(batch_norm_backward(**given)[1].numpy(), example.actual)
    assert not np.allclose(example.actual, example.expected)
    assert report.outputs["dbias"].verdict == "proved"


def test_a_mistake_is_named():
    found = bg.verify(lambda dy: paddle.mean(dy, 0), shifted, returns="dbias").outputs["dbias"]
    expected = bg.verify(lambda dy: np.mean(dy, 0), shifted, returns="dbias").outputs["dbias"]
    assert (found.verdict, found.diagnosis) == ("refuted", expected.diagnosis)


def dbias_of(backward):
    return bg.verify(backward, shifted, returns="dbias").outputs["dbias"]


def nudged_if(test):
    """By too little for a sample to show, and with no branch for a real call to give away."""
    return lambda dy: paddle.sum(dy, 0) * (1 + 1e-9 * test(dy))


CPU, SINGLE = paddle.CPUPlace(), (paddle.float32,)


@pytest.mark.parametrize(
    ("test", "condition"),
    [
        (lambda dy: dy.dtype == paddle.float32, "dy is not float32"),
        (lambda dy: paddle.float32 == dy.dtype, "dy is not float32"),
        (lambda dy: not SINGLE[0] != dy.dtype, "dy is not float32"),  # noqa: SIM202
        (lambda dy: dy.dtype in SINGLE, "dy is not float32"),
        (lambda dy: dy.dtype is paddle.bfloat16, "dy is not bfloat16"),
        (lambda dy: dy.dtype.name == "FLOAT16", "dy is not float16"),
        (lambda dy: paddle.finfo(dy.dtype).max < 1e5, "dy is not float16"),
        (lambda dy: dy.place.is_gpu_place(), "the arrays are on the CPU"),
        (lambda dy: not dy.stop_gradient, "dy.stop_gradient"),
        (lambda dy: not paddle.in_dynamic_mode(), "paddle.in_dynamic_mode()"),
        (lambda dy: hasattr(dy, "main_grad"), "not hasattr(array, 'main_grad')"),
        (lambda dy: dy.size > 10**9, "d*n <= 1000000000"),
    ],
)
def test_what_code_can_ask_is_followed_both_ways(test, condition):
    found = dbias_of(nudged_if(test))
    assert found.verdict != "proved" or found.conditions == [condition]


COUNTER = paddle.zeros([])


@pytest.mark.parametrize(
    "test",
    [
        lambda dy: dy.place == CPU,
        lambda dy: CPU == dy.place,  # noqa: SIM300
        lambda dy: "cpu" in str(dy.place),
        lambda dy: isinstance(dy.place, paddle.base.core.Place),
        lambda dy: isinstance(dy.shape, paddle.Size),
        lambda dy: isinstance(dy.shape, list) and dy.shape == tuple(dy.shape),
        lambda dy: type(dy.size) is not int,
        lambda dy: type(dy.size) != int,  # noqa: E721
        lambda dy: isinstance(paddle.shape(dy), paddle.Tensor),
        lambda dy: paddle.is_tensor(paddle.shape(dy)),
        lambda dy: paddle.is_tensor(dy.numel()),
        lambda dy: dy.T.is_dense(),
        lambda dy: bool(dy.sum() * 0 == COUNTER * 0),
        lambda dy: bool(len(dy) == COUNTER * 0 + 12345),
        lambda dy: not dy.is_contiguous(),
        lambda dy: dy.place.is_gpu_place() and dy != None,  # noqa: E711
        lambda dy: dy.T.contiguous().is_contiguous(),
        lambda dy: dy.astype(dy.dtype) is dy,
        lambda dy: dy.contiguous() is dy,
        lambda dy: dy.cast(dy.dtype) is not dy,
        lambda dy: paddle.get_default_dtype() == "float16",
        lambda dy: paddle.rand([]).item() > 2 - 1e-9,
        lambda dy, draw=paddle.rand: draw([]).item() < 1e-9,
        lambda dy, is_tensor=paddle.is_tensor: is_tensor(dy),
        lambda dy: COUNTER.add_(COUNTER * 0 + 1).item() > 1e6,
        lambda dy: len(dy.strides) == 2,
        lambda dy: paddle.zeros([]).dtype == paddle.float32,
        lambda dy: paddle.full([], 1).dtype != paddle.int64,
        lambda dy: (dy > 0).sum().dtype == paddle.int64,
        lambda dy: ((dy > 0) * 1).dtype == paddle.int64,
        lambda dy: paddle.is_floating_point((dy > 0).astype("float32") * 1),
    ],
)
def test_what_cannot_be_followed_is_never_proved_outright(test):
    found = dbias_of(nudged_if(test))
    assert found.verdict != "proved" or found.conditions


def keeps_the_old_value(dy):
    total = alias = dy.sum(0) * 1e-9
    total -= alias
    return dy.sum(0) + alias


def loses_a_write(dy):
    extra = dy * 1e-9
    extra.T.contiguous().zero_()
    return (dy + extra).sum(0)


def writes_to_a_copy(dy):
    extra = dy * 1e-9
    extra.cast(extra.dtype).zero_()
    extra.expand(dy.shape).zero_()
    extra.numpy()[...] = 0
    np.asarray(extra)[...] = 0
    return (dy + extra).sum(0)


def replaces_the_data(dy):
    total = dy.sum(0)
    total.data = total * (1 + 1e-9)
    return total


SCRATCH = paddle.zeros([], "float64")


def goes_through_a_global(dy):
    paddle.assign(paddle.zeros([], "float64"), SCRATCH)
    paddle.assign(dy.sum().astype("float64"), SCRATCH)
    total = dy.sum(0) + 1e-9 * SCRATCH
    paddle.assign(paddle.zeros([], "float64"), SCRATCH)
    return total


def uses_autograd(dy):
    bias = paddle.zeros_like(dy.sum(0))
    bias.stop_gradient = False
    return paddle.grad(dy + bias, bias, dy)[0]


def fraction(mask, how):
    return how(mask).astype("float64") - mask.astype("float64").mean()


@pytest.mark.parametrize(
    "backward",
    [
        keeps_the_old_value,
        loses_a_write,
        writes_to_a_copy,
        replaces_the_data,
        goes_through_a_global,
        uses_autograd,
        lambda dy: paddle.sum(dy, 0) + 1e-9 * (dy.sum([]) - dy).sum(0),
        lambda dy: paddle.sum(dy, 0) + 1e-9 * fraction(dy > 0, paddle.mean),
        lambda dy: dy.sum(0) + 1e-9 * fraction(dy > 0, lambda m: m.sum().scale(1 / m.size)),
        lambda dy: dy.sum(0) + 1e-9 * fraction(dy > 0, lambda m: m.sum() * np.float32(1 / m.size)),
    ],
)
def test_where_paddle_differs_no_proof_is_borrowed(backward):
    def in_paddle(dy: paddle.Tensor):
        return backward(dy)

    assert dbias_of(in_paddle).verdict != "proved"


def test_a_wrong_branch_that_can_be_run_is_refuted():
    found = dbias_of(lambda dy: paddle.sum(dy, 0) * (2 if paddle.float32 == dy.dtype else 1))
    assert found.verdict == "refuted" and "float32" in found.counterexample.condition


def test_numpy_gets_the_bits_of_bfloat16():
    found = dbias_of(lambda dy: paddle.to_tensor(dy.numpy().astype("float64").sum(0)))
    assert found.verdict == "refuted" and "bfloat16" in found.counterexample.condition


def affine(*, careful=True, asks_for_bias=2, skips_absent=True, extra=()):
    class Affine(paddle.autograd.PyLayer):
        @staticmethod
        def forward(ctx, x, eps, weight=None, bias=None):
            ctx.save_for_backward(x, weight, bias)
            y = x * 1 if weight is None else x * weight
            return y if bias is None else y + bias

        @staticmethod
        def backward(ctx, dy):
            x, weight, _ = inputs = ctx.saved_tensor()
            grads = [dy if weight is None else dy * weight, (dy * x).sum(0), dy.sum(0)]
            results = []
            for grad, own, at in zip(grads, inputs, (0, 1, asks_for_bias), strict=True):
                if own is not None or not skips_absent:
                    is_frozen = own is None or (careful and inputs[at].stop_gradient)
                    results.append(None if is_frozen else grad)
            return (*results, *extra)

    return Affine


def verify_affine(layer, **truth):
    return bg.verify(layer, **(truth or {"rule": affine_rule}), eps=1)


@pytest.mark.parametrize("truth", [{}, {"inputs": {"x": "n d", "weight": "d", "bias": "d"}}])
def test_each_way_to_call_a_layer(truth):
    right = verify_affine(affine(), **truth)
    assert (right.verdict, conditions(right)) == ("proved", set())
    misflagged = verify_affine(affine(asks_for_bias=0), **truth).outputs["dbias"]
    assert "returns None for dbias where x needs no gradient" in misflagged.diagnosis


def runs_in_paddle(layer, frozen=(), absent=()):
    shapes = {"x": [2, 3], "weight": [3], "bias": [3]}
    given = {
        name: None
        if name in absent
        else paddle.to_tensor(np.ones(shape), stop_gradient=name in frozen)
        for name, shape in shapes.items()
    }
    try:
        layer.apply(given["x"], 1, given["weight"], given["bias"]).sum().backward()
    except ValueError:
        return False
    return True


def test_a_call_that_paddle_refuses_is_a_condition():
    assert runs_in_paddle(affine(), frozen=["x"], absent=["weight"])
    careless = affine(careful=False)
    assert runs_in_paddle(careless) and not runs_in_paddle(careless, frozen=["weight"])
    assert "weight needs a gradient" in verify_affine(careless).outputs["dx"].conditions
    padded = affine(skips_absent=False)
    assert runs_in_paddle(padded) and not runs_in_paddle(padded, absent=["bias"])
    assert "bias is not None" in verify_affine(padded).outputs["dx"].conditions


def test_a_result_for_what_is_no_tensor_is_an_error():
    layer = affine(extra=[None])
    assert not runs_in_paddle(layer)
    with pytest.raises(bg.Error, match="4 results, and Paddle takes one for each tensor"):
        verify_affine(layer)


def test_a_result_without_a_gradient_gets_zeros():
    class Centred(paddle.autograd.PyLayer):
        @staticmethod
        def forward(ctx, x):
            mean = x.mean(-1, keepdim=True)
            ctx.mark_non_differentiable(mean)
            return mean, 3, x - mean

        @staticmethod
        def backward(ctx, dmean, dy):
            return dy - dy.mean(-1, keepdim=True) + dmean

    assert bg.verify(Centred, inputs={"x": "n d"}).verdict == "proved"
    x = paddle.to_tensor([[1.0, 3.0]], stop_gradient=False)
    Centred.apply(x)[2].backward(paddle.to_tensor([[1.0, 0.0]]))
    assert x.grad.tolist() == [[0.5, -0.5]]


def by_detach(x):
    return x * paddle.exp(x).detach(), x


def by_flag(x):
    factor = paddle.exp(x)
    factor.stop_gradient = True
    return x * factor, x


def by_no_grad(x):
    with paddle.no_grad():
        factor = paddle.exp(x)
    return x * factor, x


@pytest.mark.parametrize("forward", [by_detach, by_flag, by_no_grad])
def test_a_forward_stops_gradients_as_autograd_does(forward):
    def verdict(backward):
        return bg.verify(backward, forward=forward, inputs={"x": "n"}).verdict

    x = paddle.to_tensor([0.5, 2.0], stop_gradient=False)
    np.testing.assert_allclose(paddle.grad(forward(x)[0], x)[0].numpy(), x.exp().numpy())
    assert verdict(lambda dy, cache: dy * cache.exp()) == "proved"
    assert verdict(lambda dy, cache: dy * cache.exp() * (1 + cache)) == "refuted"


def test_a_tie_is_the_rules_to_settle():
    @bg.rule(x="n")
    def rectified(x):
        return bg.relu(x)

    assert bg.verify(lambda dy, x: paddle.where(x > 0, dy, 0.0), rectified).verdict == "proved"
    assert bg.verify(lambda dy, x: paddle.where(x >= 0, dy, 0.0), rectified).verdict == "refuted"


def test_dropout_is_seeded_and_only_tested():
    class Dropout(paddle.autograd.PyLayer):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(kept := (paddle.rand(x.shape) > 0.5).astype(x.dtype))
            return x * kept

        @staticmethod
        def backward(ctx, dy):
            return dy * ctx.saved_tensor()[0]

    assert bg.verify(Dropout, inputs={"x": "n"}).verdict == "tested"


def test_an_opaque_kernel_is_given_paddles_tensors():
    report = bg.verify(softmax_backward, rules.softmax, dtype="float32", shape=(3, 5))
    assert report.verdict == "tested"


@pytest.mark.parametrize(("imports", "guess"), [("paddle", ""), ("torch, paddle", "torch's")])
def test_the_command_on_code_that_uses_only_methods(imports, guess, tmp_path, capsys):
    source = "def backward(dy, y): return y * (dy - (dy * y).sum(-1).unsqueeze(-1))"
    (path := tmp_path / "methods.py").write_text(f"import {imports}\n{source}")
    with pytest.raises(SystemExit) as stop:
        main(["verify", str(path), "--rule", "softmax", "--json"])
    found = json.loads(capsys.readouterr().out)["outputs"]["dx"]["conditions"]
    assert (stop.value.code, found) == (0, [f"the arrays are {guess}"] * bool(guess))
