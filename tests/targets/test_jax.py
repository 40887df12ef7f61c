"""The emitted `jax.custom_vjp`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from bngraph import rules
from tests import references
from tests.targets import own_rules
from tests.targets.emitted import as_tuple, assert_close, function_of


def check_second_order(case):
    tangents = references.sample_tangents(case)
    layer = function_of(getattr(rules, case.rule), "jax")

    def loss(given):
        result = layer(**case.inputs | given, **case.options, **case.floats)
        outputs = as_tuple(result[0] if "running_mean" in case.inputs else result)
        return sum(jnp.vdot(y, dy) for y, dy in zip(outputs, case.cotangents, strict=True))

    def slope(given):
        return sum(jnp.vdot(grad, tangents[name]) for name, grad in jax.grad(loss)(given).items())

    found = jax.jit(jax.grad(slope))({name: case.inputs[name] for name in tangents})
    assert_close(found, references.expected_second_order(case, tangents)[0])


@pytest.mark.parametrize("rule", ["batch_norm", "batch_renorm", "softmax"])
def test_second_order_matches_autograd(rule):
    check_second_order(references.sample(rule))


@pytest.mark.sample(3)
@pytest.mark.parametrize(("rule", "switches"), references.MODES, ids=references.MODE_IDS)
def test_second_order_of_every_mode(rule, switches):
    check_second_order(references.sample(rule, switches))


def test_second_order_respects_stop_gradient():
    x = np.random.default_rng(0).normal(size=(3, 4))
    layer = function_of(own_rules.straight_through, "jax")
    found = jax.jit(jax.grad(lambda x: (jax.grad(lambda x: layer(x).sum())(x) ** 2).sum()))(x)
    leaf = torch.tensor(x, requires_grad=True)
    scale = leaf.abs().amax(1, keepdim=True).detach()
    y = torch.tanh(leaf / scale) * scale + leaf**2 * leaf.detach() - leaf * leaf.detach() ** 2
    (grad,) = torch.autograd.grad(y.sum(), leaf, create_graph=True)
    assert_close(found, torch.autograd.grad(grad.square().sum(), leaf)[0])


def test_vmap_and_traced_floats():
    cases = [references.sample("batch_norm", seed=seed) for seed in (0, 1)]
    layer = function_of(rules.batch_norm, "jax")

    def step(inputs, dy, eps, momentum):
        def loss(x):
            y, state = layer(**inputs | {"x": x}, eps=eps, momentum=momentum)
            return jnp.vdot(y, dy), state

        return jax.grad(loss, has_aux=True)(inputs["x"])

    stacked = jax.tree.map(lambda *each: np.stack(each), *((c.inputs, c.dy) for c in cases))
    dx, state = jax.jit(jax.vmap(step, in_axes=(0, 0, None, None)))(*stacked, 0.3, 0.25)
    for index, wanted in enumerate(map(references.expected, cases)):
        assert_close(dx[index], wanted.grads["x"])
        assert_close({name: each[index] for name, each in state.items()}, wanted.state)


def test_the_backward_is_the_derived_one_and_works_alone():
    case = references.sample("batch_norm")
    assert "custom_vjp" in str(
        jax.make_jaxpr(function_of(rules.batch_norm, "jax"))(case.inputs["x"])
    )
    _, _, saved = function_of(rules.batch_norm, "jax", "_forward")(**case.inputs, **case.floats)
    grads = function_of(rules.batch_norm, "jax", "_backward")(case.dy, **saved)
    assert_close(grads, tuple(references.expected(case).grads.values()))
