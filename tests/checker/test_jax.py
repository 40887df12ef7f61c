"""`jax.custom_vjp` and `custom_jvp`, proved through their jaxprs."""

from functools import partial, wraps

import pytest

import bngraph as bg
from bngraph import rules
from bngraph.testing import assert_backward

jax = pytest.importorskip("jax")
jnp = jax.numpy


def layer_norm(adjust=lambda dx, x: dx, forward_shift=0.0):
    @partial(jax.custom_vjp, nondiff_argnums=(3,))
    def norm(x, scale, bias, eps):
        return parts(x, eps)[0] * scale + bias

    def parts(x, eps):
        inverse = jax.lax.rsqrt(x.var(-1, keepdims=True) + eps)
        return (x - x.mean(-1, keepdims=True)) * inverse, inverse

    def forward(x, scale, bias, eps):
        unit, inverse = parts(x, eps)
        return unit * scale + bias + forward_shift, (x, unit, inverse, scale)

    def backward(eps, saved, dy):
        x, unit, inverse, scale = saved
        pulled = dy * scale
        along = (pulled * unit).sum(-1, keepdims=True) / x.shape[-1]
        dx = inverse * (pulled - pulled.mean(-1, keepdims=True) - unit * along)
        rows = tuple(range(x.ndim - 1))
        return adjust(dx, x), (dy * unit).sum(rows), dy.sum(rows)

    norm.defvjp(forward, backward)
    return norm


def test_a_custom_vjp_is_proved_against_a_rule():
    assert assert_backward(layer_norm(), rules.layer_norm, require_proof=True).verdict == "proved"


@pytest.mark.sample(2)
@pytest.mark.parametrize(
    "adjust",
    [
        lambda dx, x: -dx,
        lambda dx, x: 2 * dx if x.shape[-1] == 37 else dx,
        lambda dx, x: jnp.where(x.shape[0] > 300, 0, dx),
        lambda dx, x: jnp.where(x > 50, 0, dx),
        lambda dx, x: 2 * dx if x.dtype == jnp.float32 else dx,
    ],
    ids=["sign", "one width", "many rows", "large values", "float32"],
)
def test_a_fault_is_found_wherever_it_hides(adjust):
    report = bg.verify(layer_norm(adjust), rules.layer_norm)
    assert report.outputs["dx"].verdict == "refuted"


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    "adjust",
    [
        lambda dx, x: dx if x.shape[-1] % 4096 else -dx,
        lambda dx, x: -dx if jax.default_backend() == "gpu" else dx,
        lambda dx, x: -dx if jnp.result_type(x) == jnp.bfloat16 else dx,
    ],
    ids=["truth of a size", "device", "result type"],
)
def test_what_the_code_can_observe_is_not_proved_past(adjust):
    assert bg.verify(layer_norm(adjust), rules.layer_norm).verdict != "proved"


def test_a_decorator_around_the_rule_is_refused():
    norm = layer_norm()
    with pytest.raises(bg.Error, match="has a decorator"):
        bg.verify(wraps(norm)(lambda *given: 2 * norm(*given)), rules.layer_norm)


def test_a_forward_rule_that_changes_the_result_is_refuted():
    assert bg.verify(layer_norm(forward_shift=0.5), rules.layer_norm).verdict == "refuted"


@pytest.mark.parametrize(("factor", "verdict"), [(1, "proved"), (2, "refuted")])
def test_a_custom_jvp_is_checked_against_its_own_forward(factor, verdict):
    @jax.custom_jvp
    def log_sum_exp(x):
        return jax.nn.logsumexp(x, -1)

    @log_sum_exp.defjvp
    def tangent(primals, tangents):
        result = log_sum_exp(*primals)
        weights = jnp.exp(primals[0] - result[:, None])
        return result, factor * (weights * tangents[0]).sum(-1)

    assert bg.verify(log_sum_exp, inputs={"x": "n d"}).verdict == verdict


@pytest.mark.parametrize(("order", "verdict"), [(1, "proved"), (-1, "refuted")])
def test_halves_are_split_and_joined(order, verdict):
    @jax.custom_vjp
    def gated(x):
        gate, value = jnp.split(x, 2, axis=-1)
        return jax.nn.sigmoid(gate) * value

    def backward(x, dy):
        half = x.shape[-1] // 2
        opened, value = jax.nn.sigmoid(x[:, :half]), x[:, half:]
        return (jnp.concatenate([dy * value * opened * (1 - opened), dy * opened][::order], -1),)

    gated.defvjp(lambda x: (gated(x), x), backward)
    report = bg.verify(gated, inputs={"x": "n (two d)"}, two=2)
    assert report.verdict == verdict, str(report)


def test_a_function_with_no_rule_yet_is_refused():
    with pytest.raises(bg.Error, match="has no rule yet"):
        bg.verify(jax.custom_vjp(lambda x: x), inputs={"x": "n"})
