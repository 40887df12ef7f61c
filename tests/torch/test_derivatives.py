"""Higher derivatives, forward mode and `torch.func`."""

import copy

import pytest
import torch
from torch import func, nn
from torch.testing import assert_close

import bngraph.torch as bt
from tests.torch import models
from tests.torch.comparing import pair, rand

LAYERS = [
    nn.BatchNorm1d(4, eps=0.3),
    nn.BatchNorm1d(4).eval(),
    nn.GroupNorm(2, 4),
    nn.InstanceNorm1d(4, track_running_stats=True),
    nn.LayerNorm(3, bias=False),
    nn.RMSNorm((4, 3)),
]
each_layer = pytest.mark.parametrize("kind", LAYERS, ids=lambda layer: type(layer).__name__)


@each_layer
def test_gradcheck(kind, device):
    _, layer = pair(copy.deepcopy(kind), device)
    parameters = dict(layer.named_parameters())

    def call(x, *values):
        return func.functional_call(layer, dict(zip(parameters, values, strict=True)), x)

    inputs = rand(2, 4, 3, device=device).requires_grad_(), *parameters.values()
    checks = {"check_batched_grad": True, "fast_mode": True}
    assert torch.autograd.gradcheck(call, inputs, check_forward_ad=True, **checks)
    assert torch.autograd.gradgradcheck(call, inputs, check_fwd_over_rev=True, **checks)


@each_layer
def test_a_vectorised_jacobian_in_float32(kind):
    x = torch.randn(2, 4, 3)
    layers = pair(copy.deepcopy(kind), dtype=torch.float32)
    assert_close(*(torch.autograd.functional.jacobian(each, x, vectorize=True) for each in layers))


def test_nested_forward_mode(device):
    """PyTorch's own batch norm gives -2.132438 (pytorch/pytorch issue 196699)."""
    index = torch.arange(8, dtype=torch.float64, device=device)
    scale = index.new_tensor([1.5, -0.5])

    def loss(t):
        x = ((index + 1) * t + (index % 3 - 1) * t**2 + index).view(2, 2, 2)
        y = bt.functional.batch_norm(x, None, None, scale, training=True, eps=0.25)
        return ((index + 1) * y.flatten()).sum()

    def derivative(function):
        return lambda t: func.jvp(function, (t,), (torch.ones_like(t),))[1]

    found = derivative(derivative(loss))(index.new_tensor(-6))
    assert found.item() == pytest.approx(-0.207030, abs=1e-6)


def test_a_third_derivative(any_device):
    """PyTorch's own batch norm gives 0.321984 (pytorch/pytorch issue 186256)."""
    x = torch.arange(1.0, 5, dtype=torch.float64, device=any_device)[:, None].requires_grad_()
    value = bt.BatchNorm1d(1, device=any_device, dtype=torch.float64)(x)
    for _ in range(3):
        (value,) = torch.autograd.grad(value[0, 0], x, create_graph=True)
    assert value[0, 0].item() == pytest.approx(0.241492, abs=1e-6)


@pytest.mark.parametrize("training", [True, False])
def test_a_gradient_penalty_through_a_fused_model(training, device):
    results, x = [], rand(3, 3, 4, 5, device=device).requires_grad_()
    for model in pair(models.TorchvisionBlock(3, 4).train(training), device, fuse=True):
        (dx,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        dx.square().sum().backward()
        results.append(([each.grad for each in model.parameters()], model.state_dict()))
    assert_close(*results)


TRANSFORMS = {
    "grad": lambda f, x: func.grad(lambda x: f(x).sin().sum())(x),
    "jacrev": lambda f, x: func.jacrev(f)(x),
    "jacfwd": lambda f, x: func.jacfwd(f)(x),
    "vmap": lambda f, x: func.vmap(f, in_dims=1)(torch.stack([x, x * x], 1)),
    "per-sample": lambda f, x: func.vmap(func.grad(lambda x: f(x).sin().sum()))(
        x.expand(2, *x.shape)
    ),
    "functionalize": lambda f, x: func.functionalize(f)(x),
    "linearize": lambda f, x: func.linearize(f, x)[1](x.cos()),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transforms(transform, device):
    norms = nn.BatchNorm1d(4, track_running_stats=False), nn.ReLU(), *LAYERS[1:3], LAYERS[4]
    layers = pair(copy.deepcopy(nn.Sequential(*norms)), device, fuse=True)
    x = rand(2, 4, 3, device=device)
    assert_close(*(TRANSFORMS[transform](each, x) for each in layers))


def test_a_hessian_is_that_of_the_plain_formula():
    x = rand(3, 2)

    def plain(x):
        return (x - x.mean(0)) / (x.var(0, correction=0) + 0.1).sqrt()

    layers = plain, bt.BatchNorm1d(2, eps=0.1, dtype=torch.float64)
    assert_close(*(func.hessian(lambda x, f=f: f(x).exp().sum())(x) for f in layers))


def test_an_ensemble_updates_each_members_statistics():
    results, x = [], rand(5, 4)
    for layer in pair(nn.BatchNorm1d(4)):
        parameters, buffers = func.stack_module_state([layer, layer])

        def loss(parameters, buffers, x, layer=layer):
            return func.functional_call(layer, (parameters, buffers), x).sin().sum()

        grads = func.vmap(func.grad(loss))(parameters, buffers, torch.stack([x, x * x]))
        results.append((grads, buffers))
    assert_close(*results)


def test_vmap_cannot_write_many_statistics_into_one():
    layer = bt.BatchNorm1d(4)
    with pytest.raises(RuntimeError, match="vmap"):
        func.vmap(layer)(torch.randn(2, 5, 4))
    assert_close(layer.state_dict(), nn.BatchNorm1d(4).state_dict())
