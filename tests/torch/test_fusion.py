import copy
import inspect
import pickle
import random
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import bngraph.torch as bt
from tests.torch import models
from tests.torch.comparing import assert_same_steps, backward_nodes, pair, rand

pytestmark = pytest.mark.filterwarnings("error::bngraph.torch.ConversionWarning")

SETTINGS = {"gain": 2.0}


def model_with(forward):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.bn, self.other = nn.Conv2d(4, 4, 1), *(nn.BatchNorm2d(4) for _ in "ab")
            self.branch = nn.Sequential(nn.Conv2d(4, 4, 1), nn.Sequential(nn.BatchNorm2d(4)))
            self.config = SimpleNamespace(clip=False)
            self.shift = nn.Parameter(torch.ones(4, 1, 1))
            self.relu_, self.act, self.gain, self.log = nn.ReLU(inplace=True), F.relu, 1.5, []

    Model.forward = forward
    return Model()


def relus_left(model, *inputs):
    return backward_nodes(model(*inputs)).count("ReluBackward0")


def reuses_the_norms_output(self, x):
    y = self.bn(x)
    return F.relu(y) * y


def adds_into_the_residual(self, x):
    kept = residual = x * 2
    residual += self.bn(x)
    return F.relu(residual) + kept


def changes_the_input_before_the_addition(self, x):
    hidden = x * 2
    y = self.bn(hidden)
    return F.relu(y + self.relu_(hidden))


def shares_the_norm(self, x):
    first = self.bn(self.conv(x))
    return F.relu(first + self.bn(x * 3).tanh())


def keeps_an_alias(self, x):
    y = self.bn(x)
    self.relu_(y)
    return y


def changes_a_view_in_place(self, x):
    y = F.relu(self.bn(x)) * 1
    part = y[:, :2]
    part *= self.gain
    y[:, 3] = 0.5
    return y


def logs(self, x):
    self.log.append(x.shape[0])
    return F.relu(self.bn(x))


@pytest.mark.parametrize(
    ("forward", "left"),
    [
        (lambda self, x: F.relu(self.bn(x), inplace=True), 0),
        (lambda self, x: self.act(self.bn(x)), 0),
        (lambda self, x: self.bn(x).relu_() * self.gain, 0),
        (lambda self, x: torch.relu(x + self.bn(self.conv(x))), 0),
        (lambda self, x: torch.add(self.bn(x), x).relu(), 0),
        (lambda self, x: F.relu(self.branch(x) + x), 0),
        (lambda self, x: F.relu(self.bn(self.conv(x)) + self.other(x)), 0),
        (lambda self, x: torch.cat([F.relu(each(x)) for each in (self.bn, self.other)], dim=1), 0),
        (lambda self, x: F.dropout(F.relu(self.bn(x)), 0.5, self.training), 0),
        (lambda self, x: F.relu(self.bn(x)) + torch.rand(1), 0),
        (lambda self, x: F.relu(self.bn(x)) if self.training else self.bn(x).tanh(), 0),
        (lambda self, x, mask=None: F.relu(self.bn(x)) if mask is None else x, 0),
        (changes_a_view_in_place, 0),
        (lambda self, x: F.relu(self.bn(x) + self.shift), 1),
        (lambda self, x: F.relu(self.bn(x) + 0.5), 1),
        (lambda self, x: F.relu(torch.add(self.bn(x), x, alpha=2)), 1),
        (lambda self, x: F.relu(self.bn(x) - x), 1),
        (lambda self, x: F.leaky_relu(self.bn(x)) + F.relu6(self.other(x)), 0),
        (reuses_the_norms_output, 1),
        (adds_into_the_residual, 1),
        (shares_the_norm, 1),
        (keeps_an_alias, 1),
    ],
)
def test_fusion_keeps_results(forward, left):
    stock, ours = pair(model_with(forward), fuse=True)
    x = rand(3, 4, 2, 5)
    assert_same_steps(stock, ours, x)
    assert relus_left(ours.train(), x) == left


def test_a_norm_does_not_wait_while_its_input_changes():
    stock, ours = pair(model_with(changes_the_input_before_the_addition), fuse=True)
    x = rand(3, 4, 2, 5)
    assert_close(ours(x), stock(x))


def branches_on_data(self, x):
    return F.relu(self.bn(x)) if x.sum() > 0 else self.other(x)


def skips_at_random(self, x):
    return F.relu(self.bn(x)) if torch.rand(()) < 0.9 or random.random() > 2 else self.other(x)


def has_a_context(self, x):
    with torch.no_grad():
        frozen = self.other(x)
    return F.relu(self.bn(x)) * frozen


def counts_calls(self, x):
    self.gain += 1
    return F.relu(self.bn(x)) * self.gain


def fills_a_list(self, x):
    found = [x]
    list.append(found, self.other(x))
    return F.relu(self.bn(found[-1]))


@pytest.mark.parametrize(
    "forward", [branches_on_data, skips_at_random, has_a_context, counts_calls, fills_a_list]
)
def test_an_untraceable_forward_is_fused_where_its_source_has_a_pair(forward):
    stock, ours = pair(model_with(forward), fuse=True)
    x = rand(3, 4, 2, 5).abs()
    assert_same_steps(stock, ours, x)
    assert relus_left(ours, x) == 0


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: F.relu(self.bn(x)) * SETTINGS["gain"],
        lambda self, x: F.relu(self.bn(x)) if isinstance(x, torch.Tensor) else x,
        lambda self, x: F.relu(self.bn(x)) if torch.is_grad_enabled() else x,
        lambda self, x: F.relu(self.bn(x)) if x.grad is None else x,
        lambda self, x: F.relu(self.bn(x)) * len(f"{x.shape}"),
        lambda self, x: F.relu(self.bn(x)).clip(0, 1) if self.config.clip else self.bn(x),
        lambda self, *inputs: F.relu(self.bn(inputs[0])),
    ],
)
def test_an_untraceable_forward_is_converted_without_fusion_and_says_so(forward):
    with pytest.warns(bt.ConversionWarning, match="Model cannot be traced, as it.* without fusion"):
        stock, ours = pair(model_with(forward), fuse=True)
    assert type(ours) is type(stock)
    assert type(ours.bn) is bt.BatchNorm2d
    assert_same_steps(stock, ours, rand(3, 4, 2, 5))


class Remembering(nn.Module):
    last = 1.0

    def forward(self, x):
        self.last = x.mean().item()
        return x


def reads_what_a_child_set(self, x):
    return F.relu(self.bn(self.conv(x))) * self.conv.last


def reads_what_a_hook_set(self, x):
    return F.relu(self.bn(self.conv(x))) * self.gain


@pytest.mark.parametrize("forward", [reads_what_a_child_set, reads_what_a_hook_set])
def test_an_attribute_that_changes_during_the_forward(forward):
    def build():
        model = model_with(forward).double()
        model.conv = Remembering()
        if forward is reads_what_a_hook_set:
            model.conv.register_forward_hook(lambda child, *_: setattr(model, "gain", child.last))
        return model

    with pytest.warns(bt.ConversionWarning, match="after a call that may have set it"):
        ours = bt.convert(build(), fuse=True)
    x = rand(3, 4, 2, 5)
    assert_close(ours(x), build()(x))


def test_tracing_runs_no_parametrization():
    model = model_with(lambda self, x: F.relu(self.bn(F.conv2d(x, self.conv.weight))))
    nn.utils.parametrizations.spectral_norm(model.conv)
    model.conv.parametrizations.weight[0]._u.normal_()
    before = copy.deepcopy(model.state_dict())
    with pytest.warns(bt.ConversionWarning, match="weight, which is computed"):
        bt.convert(model, fuse=True)
    assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_scripted_and_fx_parts():
    traced = torch.fx.symbolic_trace(models.TorchvisionBlock())
    scripted = torch.jit.script(nn.Tanh())
    with pytest.warns(bt.ConversionWarning, match="GraphModule"):
        stock, ours = pair(nn.Sequential(scripted, traced, nn.BatchNorm2d(4), nn.ReLU()), fuse=True)
    x = rand(3, 4, 2, 5)
    assert_same_steps(stock, ours, x)
    assert relus_left(ours, x) == 2
    assert_close(pickle.loads(pickle.dumps(ours[1]))(x), copy.deepcopy(ours[1])(x))


def test_side_effects_happen_on_each_call_and_not_while_tracing():
    model, x = bt.convert(model_with(logs), fuse=True), torch.randn(3, 4, 2, 5)
    assert (relus_left(model, x), relus_left(model, x[:2])) == (0, 0)
    assert model.log == [3, 2]


def doubled(module, inputs, output):
    return output * 2


@pytest.mark.parametrize(
    "change",
    [
        lambda block: block.bn1.register_forward_hook(doubled),
        lambda block: block.act2.register_forward_hook(doubled),
        lambda block: block.drop_block.register_forward_pre_hook(lambda _, args: args[0] + 1),
        lambda block: block.downsample.register_forward_hook(doubled),
        lambda block: block.conv1.register_forward_hook(doubled),
        lambda block: block.register_forward_hook(doubled),
        lambda block: setattr(block, "relu", nn.GELU()),
        lambda block: setattr(block, "bn2", nn.Identity()),
        lambda block: setattr(block, "drop_path", nn.Dropout()),
        lambda block: setattr(block, "drop_block", nn.Dropout()),
        lambda block: setattr(block.act2, "forward", torch.tanh),
        lambda block: setattr(block.bn1, "momentum", 0.7),
        lambda block: block.downsample.append(nn.Tanh()),
        lambda block: block.bn2.requires_grad_(False),
    ],
)
def test_a_change_after_conversion_is_honoured(change):
    stock, ours = pair(models.TimmBlock(3, 4), fuse=True)
    x = rand(3, 3, 2, 5)
    assert relus_left(copy.deepcopy(ours), x) == 0
    change(stock)
    change(ours)
    assert_same_steps(stock, ours, x)


def test_other_arguments_run_the_forward_as_written():
    stock, ours = pair(model_with(lambda self, x, gain=1: F.relu(self.bn(x)) * gain), fuse=True)
    x = rand(3, 4, 2, 5)
    assert inspect.signature(ours.forward) == inspect.signature(stock.forward)
    assert_close([ours(x, 2), ours(x=x, gain=3)], [stock(x, 2), stock(x=x, gain=3)])


def test_a_slice_of_a_fused_sequential():
    stock, ours = pair(nn.Sequential(nn.BatchNorm1d(4), nn.ReLU(), nn.Tanh()), fuse=True)
    x = rand(5, 4)
    assert_close([ours[:1](x), ours[1:](x)], [stock[:1](x), stock[1:](x)])


def test_a_wider_residual_keeps_the_dtype_that_the_addition_gave():
    stock, ours = pair(models.TorchvisionBlock(), dtype=torch.float32, fuse=True)
    x = torch.randn(3, 4, 2, 5)
    with torch.autocast("cpu"):
        assert_close(ours(x), stock(x), rtol=0.05, atol=0.05)


def test_a_zero_scale_and_exact_zeros_at_the_relu(any_device):
    stock, ours = pair(models.TorchvisionBlock(), any_device, fuse=True)
    for block in (stock, ours):
        nn.init.zeros_(block.bn2.weight)
        nn.init.zeros_(block.bn2.bias)
    x = rand(3, 4, 2, 5, device=any_device).relu().contiguous(memory_format=torch.channels_last)
    assert_same_steps(stock, ours, x, modes=[True])
    assert ours(x).stride() == x.stride()


@pytest.mark.parametrize(
    ("library", "name"),
    [
        ("torchvision", "resnet18"),
        ("torchvision", "resnet50"),
        ("torchvision", "regnet_x_400mf"),
        ("timm", "resnet18"),
        ("timm", "resnet26d"),
        ("timm", "mobilenetv2_050"),
        ("timm", "convnext_atto"),
    ],
)
def test_real_libraries(library, name):
    try:
        found = __import__(library)
    except (ImportError, RuntimeError):
        pytest.skip(f"{library} does not import")
    build = found.create_model if library == "timm" else found.models.get_model
    stock = build(name, num_classes=7).double()
    for parameter in stock.parameters():
        if parameter.dim() == 1:
            nn.init.uniform_(parameter, 0.2, 1)
    ours, x = bt.convert(copy.deepcopy(stock), fuse=True), rand(3, 3, 64, 64)
    assert_same_steps(stock, ours, x, modes=(True, False), rtol=1e-6, atol=1e-7)
    assert not [node for node in backward_nodes(ours(x)) if "Norm" in node]
    assert relus_left(ours, x) == 0
