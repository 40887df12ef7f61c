import copy
import inspect
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as stock_functional
from torch.testing import assert_close

import bngraph.torch as bt
from tests.torch.comparing import assert_same_steps, backward_nodes, pair, rand, step

EPS = {"eps": 0.3}
LAYERS = [
    ("BatchNorm1d", (4,), EPS, (5, 4)),
    ("BatchNorm1d", (4,), {"momentum": None}, (5, 4, 3)),
    ("BatchNorm1d", (4,), {"momentum": 1}, (2, 4, 1)),
    ("BatchNorm2d", (4,), EPS, (2, 4, 3, 5)),
    ("BatchNorm2d", (4,), {"affine": False}, (2, 4, 3, 5)),
    ("BatchNorm2d", (4,), {"track_running_stats": False}, (2, 4, 3, 5)),
    ("BatchNorm2d", (4,), {"bias": False}, (2, 4, 3, 5)),
    ("BatchNorm3d", (4,), EPS, (2, 4, 3, 5, 2)),
    ("SyncBatchNorm", (4,), EPS, (2, 4, 3)),
    ("LayerNorm", (5,), EPS, (2, 4, 5)),
    ("LayerNorm", (5,), {"bias": False}, (5,)),
    ("LayerNorm", ((4, 5),), EPS, (2, 3, 4, 5)),
    ("LayerNorm", ((4, 5),), {"elementwise_affine": False}, (3, 4, 5)),
    ("LayerNorm", (np.int64(5),), {"eps": np.float64(0.3)}, (3, 5)),
    ("RMSNorm", (5,), {}, (2, 4, 5)),
    ("RMSNorm", ((4, 5),), {"elementwise_affine": False, **EPS}, (2, 4, 5)),
    ("GroupNorm", (2, 6), EPS, (3, 6, 4, 5)),
    ("GroupNorm", (3, 6), {"affine": False}, (3, 6)),
    ("GroupNorm", (6, 6), {"bias": False}, (3, 6, 4)),
    ("InstanceNorm1d", (4,), EPS, (4, 5)),
    ("InstanceNorm2d", (4,), {"affine": True, "track_running_stats": True}, (2, 4, 3, 5)),
    ("InstanceNorm2d", (4,), {"momentum": None, "track_running_stats": True}, (4, 3, 5)),
    ("InstanceNorm3d", (4,), {"affine": True}, (2, 4, 3, 5, 2)),
]
KINDS = [
    nn.BatchNorm2d(6),
    nn.GroupNorm(2, 6),
    nn.InstanceNorm2d(6, affine=True),
    nn.LayerNorm(5),
    nn.RMSNorm(5),
]
each_kind = pytest.mark.parametrize("kind", KINDS, ids=lambda layer: type(layer).__name__)


def built(name, args, options, device):
    if not options.keys() <= inspect.signature(getattr(nn, name)).parameters.keys():
        pytest.skip("this PyTorch lacks the option")
    stock, _ = pair(getattr(nn, name)(*args, **options), device)
    ours = getattr(bt, name)(*args, **options, device=device, dtype=torch.float64)
    ours.load_state_dict(stock.state_dict())
    return stock, ours


@pytest.mark.parametrize(("name", "args", "options", "shape"), LAYERS)
def test_every_option_matches_pytorch(name, args, options, shape, device):
    stock, ours = built(name, args, options, device)
    x = rand(*shape, device=device)
    assert isinstance(ours, type(stock))
    assert repr(ours) == repr(stock)
    assert_same_steps(stock, ours, x)
    assert "BngraphBackward" in backward_nodes(ours(x.requires_grad_()))
    stock.load_state_dict(ours.state_dict())


@pytest.mark.sample(2)
@pytest.mark.parametrize(("name", "args", "options", "shape"), LAYERS)
def test_every_option_on_kernels(name, args, options, shape, launches):
    assert_same_steps(*built(name, args, options, "cpu"), rand(*shape), modes=(True, False))
    assert launches


@pytest.mark.parametrize("name", bt.functional.__all__)
def test_functional_forms_have_pytorchs_arguments(name):
    ours, stock = (inspect.signature(getattr(m, name)) for m in (bt.functional, stock_functional))
    assert [(p.name, p.default) for p in ours.parameters.values()] == [
        (p.name, p.default) for p in stock.parameters.values()
    ]


@each_kind
@pytest.mark.parametrize("frozen", ["weight", "input", "parameters"])
def test_frozen_tensors(kind, frozen, device):
    results = []
    for layer in pair(copy.deepcopy(kind), device):
        for name, parameter in layer.named_parameters():
            parameter.requires_grad_(frozen not in (name, "parameters"))
        x = torch.arange(240.0, device=device).double().sin().view(2, 6, 4, 5)
        layer(x.requires_grad_(frozen != "input")).exp().sum().backward()
        results.append([x.grad, *(parameter.grad for parameter in layer.parameters())])
    assert_close(*results)


@each_kind
@pytest.mark.parametrize("dy_format", [torch.channels_last, torch.contiguous_format])
def test_channels_last_stays(kind, dy_format, device):
    stock, ours = pair(copy.deepcopy(kind), device)
    x = rand(2, 6, 4, 5, device=device).to(memory_format=torch.channels_last).requires_grad_()
    dy = rand(2, 6, 4, 5, device=device).contiguous(memory_format=dy_format)
    y = ours(x)
    (dx,) = torch.autograd.grad(y, x, dy)
    assert y.stride() == dx.stride() == x.stride()
    wanted = stock(x.contiguous())
    assert_close((y, dx), (wanted, *torch.autograd.grad(wanted, x, dy.contiguous())))


@each_kind
@pytest.mark.parametrize("view", [lambda x: x.transpose(0, 1), lambda x: x[:1].expand_as(x)])
def test_other_strides_give_an_output_that_can_be_viewed(kind, view, device):
    stock, ours = pair(copy.deepcopy(kind), device)
    x = view(rand(6, 6, 4, 5, device=device))
    assert_close(ours(x).view(-1), stock(x).reshape(-1))


@each_kind
def test_an_in_place_relu_may_follow(kind, device):
    stock, ours = pair(nn.Sequential(copy.deepcopy(kind), nn.ReLU(inplace=True)), device)
    assert_same_steps(stock, ours, rand(2, 6, 4, 5, device=device))


@each_kind
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast(kind, dtype, device):
    stock, ours = pair(
        nn.Sequential(nn.Conv2d(3, 6, 1), copy.deepcopy(kind)), device, torch.float32
    )
    x = rand(8, 3, 4, 5, device=device, dtype=torch.float32)
    with torch.autocast(device, dtype):
        hidden = stock[0](x).detach()
        assert ours[1](hidden).dtype == stock[1](hidden).dtype
        found = step(ours[1], hidden)
    wanted = step(stock[1].double(), hidden.double())
    assert {grad.dtype for grad in found["grads"].values()} == {torch.float32}
    assert_close(found, wanted, check_dtype=False, rtol=0.03, atol=0.06)


def test_autocast_widens_where_pytorchs_does(monkeypatch):
    from bngraph.torch import stock_calls

    assert "cuda" in stock_calls._CAST_TO_FLOAT32["layer_norm"]
    monkeypatch.setitem(stock_calls._CAST_TO_FLOAT32, "layer_norm", ("cpu",))
    layer, x = bt.LayerNorm(5), rand(3, 5, dtype=torch.bfloat16)
    with torch.autocast("cpu"):
        assert layer(x).dtype == torch.float32
    assert layer(x).dtype == torch.bfloat16


def test_a_large_mean_and_a_constant_channel(device):
    x = torch.tensor([[40000.0, 40001, 40002, 40004]], device=device)
    wanted = stock_functional.layer_norm(x.double(), (4,)).float()
    assert_close(bt.functional.layer_norm(x + 1e6, (4,)), wanted, rtol=0, atol=1e-6)
    constant = torch.full((7, 1, 3, 3), 100.1, device=device)
    assert not bt.BatchNorm2d(1, device=device)(constant).any()


def test_half_sums_do_not_overflow(device):
    layer = bt.BatchNorm2d(1, device=device)
    x = torch.rand(8, 1, 128, 128, device=device).half().requires_grad_()
    layer(x).backward(torch.ones_like(x))
    assert layer.bias.grad.item() == x.numel()
    assert x.grad.isfinite().all()


@each_kind
def test_an_empty_batch(kind, device):
    _, ours = pair(copy.deepcopy(kind), device)
    before = copy.deepcopy(ours.state_dict())
    found = step(ours, rand(0, 6, 4, 5, device=device))
    assert found["y"].shape == found["dx"][0].shape == (0, 6, 4, 5)
    assert not any(grad.any() for grad in found["grads"].values())
    for name, buffer in found["state"].items():
        assert_close(buffer, before[name] + (name == "num_batches_tracked"))


def test_cumulative_average(any_device):
    layer = bt.BatchNorm1d(1, momentum=None, device=any_device)
    for batch in torch.arange(1.0, 9, device=any_device).view(2, 4, 1):
        layer(batch)
    assert (layer.running_mean.item(), layer.running_var.item()) == pytest.approx((4.5, 5 / 3))


def test_two_forwards_before_one_backward(device):
    results = []
    for layer in pair(nn.BatchNorm1d(4), device):
        x = torch.arange(20.0, device=device).double().sin().view(5, 4).requires_grad_()
        (layer(x).exp().sum() + layer(x * x).sin().sum()).backward()
        results.append((x.grad, layer.weight.grad, layer.running_var))
    assert_close(*results)


def test_backward_in_eval_reads_the_statistics_of_its_forward(device):
    stock, ours = pair(nn.BatchNorm1d(4).eval(), device)
    x = rand(5, 4, device=device)
    y = ours(x)
    ours.train()(x * 7)
    y.exp().sum().backward()
    stock(x).exp().sum().backward()
    assert_close(ours.weight.grad, stock.weight.grad)


@pytest.mark.parametrize(
    ("options", "shape", "dtype"),
    [
        ({}, (1, 4), torch.float32),
        ({}, (3, 5), torch.float32),
        ({}, (4,), torch.float32),
        ({}, (3, 4), torch.float64),
        ({}, (3, 4), torch.int64),
        ({"eps": -1.0}, (3, 4), torch.float32),
    ],
)
def test_an_error_has_pytorchs_type_and_changes_nothing(options, shape, dtype):
    x, layer = torch.ones(shape, dtype=dtype), bt.BatchNorm1d(4, **options)
    with pytest.raises((ValueError, RuntimeError)) as wanted:
        nn.BatchNorm1d(4, **options)(x)
    with pytest.raises(wanted.type):
        layer(x)
    assert_close(layer.state_dict(), nn.BatchNorm1d(4).state_dict())


def test_statistics_that_require_a_gradient_are_refused():
    mean, var = torch.zeros(4, requires_grad=True), torch.ones(4)
    with pytest.raises(RuntimeError, match="running_mean"):
        bt.functional.batch_norm(torch.randn(3, 4), mean, var)


@each_kind
def test_copies_are_independent_and_alike(kind):
    stock, ours = pair(copy.deepcopy(kind))
    x = rand(2, 6, 4, 5)
    for twin in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert type(twin) is type(ours)
        assert_same_steps(copy.deepcopy(stock), twin, x)
    assert_close(ours.state_dict(), stock.state_dict())


@each_kind
@pytest.mark.parametrize("training", [True, False])
def test_inference_mode_and_then_training(kind, training, device):
    stock, ours = pair(copy.deepcopy(kind).train(training), device)
    x = rand(2, 6, 4, 5, device=device)
    with torch.inference_mode():
        assert_close(ours(x + 1), stock(x + 1))
    assert_same_steps(stock, ours, x)


@each_kind
def test_the_meta_device(kind):
    layer = bt.convert(copy.deepcopy(kind)).to("meta")
    x = torch.empty(2, 6, 4, 5, device="meta", requires_grad=True)
    layer(x).sum().backward()
    assert x.grad.shape == x.shape


def test_a_tensor_subclass_keeps_its_type():
    class Tagged(torch.Tensor):
        pass

    for layer in (bt.BatchNorm1d(4), bt.LayerNorm(4)):
        assert type(layer(torch.randn(3, 4).as_subclass(Tagged))) is Tagged


def test_a_default_device_does_not_turn_the_rules_off():
    with torch.device("cpu"):
        assert bt.LayerNorm(4)(torch.randn(3, 4)).grad_fn.name() == "BngraphBackward"
