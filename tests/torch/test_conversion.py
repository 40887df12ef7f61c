import copy
import pickle
import warnings

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.testing import assert_close

import bngraph as bg
import bngraph.torch as bt
from bngraph import rules
from tests.torch import models
from tests.torch.comparing import assert_same_steps, backward_nodes, pair, rand

pytestmark = pytest.mark.filterwarnings("error::bngraph.torch.ConversionWarning")


class Doubled(nn.BatchNorm2d):
    def forward(self, x):
        return 2 * super().forward(x)


class SmallEps(nn.LayerNorm):
    def __init__(self, width):
        super().__init__(width, eps=1e-3)

    def width(self):
        return self.normalized_shape[0]


class ScaledRms(nn.Module):
    """Written out, as in many language models."""

    def __init__(self, width):
        super().__init__()
        self.gamma = nn.Parameter(torch.ones(width))

    def forward(self, x):
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-5) * self.gamma


def as_rule_module(old):
    new = bt.module(rules.rms_norm, d=len(old.gamma))
    new.scale = old.gamma
    return new


@pytest.mark.parametrize("fuse", [False, True])
def test_convert_and_revert_keep_everything(fuse):
    model = models.Network()
    model.blocks[0].bn1.eval()
    seen = []
    handle = model.head[0].register_forward_hook(lambda *_: seen.append(1))

    def contents():
        tensors = {name: id(each) for name, each in model.state_dict(keep_vars=True).items()}
        return tensors, [(id(each), each.training) for each in model.modules()], repr(model)

    before, classes = contents(), [type(each) for each in model.modules()]
    assert bt.convert(model, fuse=fuse) is model
    assert contents() == before
    assert backward_nodes(model(torch.randn(2, 3, 4, 5))).count("BngraphBackward") == 10
    handle.remove()
    assert bt.revert(model) is model
    assert (contents(), [type(each) for each in model.modules()]) == (before, classes)
    assert "BngraphBackward" not in backward_nodes(model(torch.randn(2, 3, 4, 5)))
    assert seen == [1]


@pytest.mark.parametrize("fuse", [False, True])
def test_a_converted_model_trains_alike_and_can_be_copied(fuse, device):
    stock, ours = pair(models.Network(), device, fuse=fuse)
    x = rand(3, 3, 4, 5, device=device)
    for twin in (
        copy.deepcopy(ours),
        pickle.loads(pickle.dumps(ours)),
        bt.convert(ours, fuse=fuse),
    ):
        assert_same_steps(copy.deepcopy(stock), twin, x)
        assert backward_nodes(twin(x)).count("ReluBackward0") == (0 if fuse else 5)


def test_a_forward_set_on_the_instance_is_reported_and_left():
    patched = nn.LayerNorm(5)
    patched.forward = torch.tanh
    with pytest.warns(bt.ConversionWarning) as caught:
        stock, ours = pair(nn.Sequential(Doubled(4), nn.ReLU(), Doubled(4), patched), fuse=True)
    assert [str(each.message) for each in caught] == [
        "LayerNorm has a forward set on the instance, so it was left alone (3)",
    ]
    assert {each.filename for each in caught} == {pair.__code__.co_filename}
    assert type(ours[3]) is nn.LayerNorm
    assert_same_steps(stock, ours, rand(2, 4, 3, 5))
    assert backward_nodes(ours(rand(2, 4, 3, 5))).count("BngraphBackward") == 2


def test_a_subclass_that_only_sets_defaults_is_converted():
    stock, ours = pair(SmallEps(5))
    ours = pickle.loads(pickle.dumps(ours))
    assert isinstance(ours, SmallEps)
    assert isinstance(ours, bt.LayerNorm)
    assert ours.width() == 5
    assert_same_steps(stock, ours, rand(3, 5))
    assert type(bt.revert(ours)) is SmallEps


def test_extra_replaces_a_layer_everywhere_and_reverts():
    shared, seen = ScaledRms(5), []
    model = nn.Sequential(shared, nn.Linear(5, 5), shared).eval()
    handle = shared.register_forward_hook(lambda *_: seen.append(1))
    x = torch.randn(3, 5)
    wanted = model(x)
    with pytest.warns(bt.ConversionWarning, match="loses the key gamma"):
        bt.convert(model, extra={ScaledRms: as_rule_module})
    assert model[0] is model[2] is not shared
    assert model[0].scale is shared.gamma
    assert not model[0].training
    assert_close(model(x), wanted)
    handle.remove()
    model(x)
    assert len(seen) == 4
    assert bt.revert(model.double())[2] is shared
    assert_close(model(x.double()).float(), wanted)


def test_extra_may_replace_the_model_or_wrap_a_layer():
    old = ScaledRms(5)
    with pytest.warns(bt.ConversionWarning, match="loses the key"):
        assert bt.revert(bt.convert(old, extra={ScaledRms: as_rule_module})) is old
    wrapping = {ScaledRms: lambda layer: nn.Sequential(layer, nn.Tanh())}
    with pytest.warns(bt.ConversionWarning, match="loses the key"):
        model = bt.convert(nn.Sequential(old), extra=wrapping)
    assert model[0][0] is old
    assert bt.revert(model)[0] is old


def test_extra_does_not_reach_a_subclass_with_another_forward():
    model = bt.convert(nn.Sequential(Doubled(4)), extra={nn.BatchNorm2d: lambda _: nn.Tanh()})
    assert isinstance(model[0], Doubled)


def test_a_factory_that_drops_parameters_is_reported():
    with pytest.warns(bt.ConversionWarning, match="new parameters"):
        model = bt.convert(nn.Sequential(ScaledRms(5)), extra={ScaledRms: lambda _: nn.RMSNorm(5)})
    with pytest.raises(bg.OptionError, match="no tensor for gamma"):
        bt.revert(model)


@pytest.mark.parametrize(
    "extra", [{ScaledRms: lambda _: None}, {"ScaledRms": nn.Tanh}, [ScaledRms]]
)
def test_bad_extras_change_nothing(extra):
    model = nn.Sequential(nn.LayerNorm(5), ScaledRms(5))
    with pytest.raises(bg.OptionError):
        bt.convert(model, extra=extra)
    assert [type(each) for each in model] == [nn.LayerNorm, ScaledRms]
    with pytest.raises(bg.OptionError, match="not a dict"):
        bt.convert({})


@pytest.mark.parametrize("fuse", [False, True])
def test_timms_layers(fuse):
    norm_act, norm_2d = map(models.as_timms, (models.BatchNormAct2d, models.LayerNorm2d))
    layers = norm_act(4), norm_act(4, nn.SiLU), norm_act(4, drop=nn.Dropout), norm_2d(4)
    stock, ours = pair(nn.Sequential(*layers), fuse=fuse)
    x = rand(2, 4, 3, 5)
    assert_same_steps(stock, ours, x)
    nodes = backward_nodes(ours(x))
    assert (nodes.count("BngraphBackward"), nodes.count("ReluBackward0")) == (4, 1 if fuse else 2)
    assert [type(each) for each in bt.revert(ours)] == [type(each) for each in stock]


def test_a_namesake_of_timms_layer_is_not_trusted():
    class LayerNorm2d(nn.LayerNorm):
        def forward(self, x):
            return -super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)

    assert_same_steps(*pair(LayerNorm2d(4)), rand(2, 4, 3, 5))


def test_lazy_layers_become_drop_ins():
    converted, reverted = (bt.convert(nn.LazyBatchNorm1d()) for _ in range(2))
    converted(torch.randn(3, 4))
    bt.revert(reverted)(torch.randn(3, 4))
    assert (type(converted), type(reverted)) == (bt.BatchNorm1d, nn.BatchNorm1d)


def test_parametrized_and_pruned_layers():
    from torch.nn.utils import prune

    def build():
        torch.manual_seed(0)
        model = nn.Sequential(nn.BatchNorm1d(4), nn.ReLU(), nn.BatchNorm1d(4), nn.ReLU()).double()
        parametrize.register_parametrization(model[0], "weight", nn.Softplus())
        prune.random_unstructured(model[2], "weight", 0.5)
        return model

    stock, ours, x = build(), bt.convert(build(), fuse=True), rand(5, 4)
    assert_same_steps(stock, ours, x)
    assert backward_nodes(ours(x)).count("BngraphBackward") == 2
    parametrize.remove_parametrizations(ours[0], "weight")
    assert type(ours[0]) is bt.BatchNorm1d


def test_a_transformer_with_its_fast_path_and_padding():
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
    stock, ours = pair(nn.TransformerEncoder(layer, 2, nn.LayerNorm(8)))
    x, padding = rand(2, 5, 8), torch.arange(5) >= torch.tensor([[5], [3]])
    assert_same_steps(stock, ours, x)
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        assert_close(*(each(x, src_key_padding_mask=padding) for each in (ours, stock)))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.parametrize("exporter", ["fx", "script", "trace", "export", "strict"])
def test_pytorchs_exporters_take_a_converted_model(exporter, fuse):
    stock, ours = pair(models.Network().eval(), fuse=fuse)
    x, other = rand(2, 3, 4, 5), rand(4, 3, 4, 5)
    batch = {"x": {0: torch.export.Dim.AUTO}}
    exported = {
        "fx": lambda: torch.fx.symbolic_trace(ours),
        "script": lambda: torch.jit.script(ours),
        "trace": lambda: torch.jit.trace(ours, x),
        "export": lambda: torch.export.export(ours, (x,), dynamic_shapes=batch).module(),
        "strict": lambda: torch.export.export(ours, (other,), strict=True).module(),
    }[exporter]()
    assert_close(exported(other), stock(other))
    assert "bngraph.forward" not in exported.code


@pytest.mark.filterwarnings("ignore")
def test_pytorchs_exporters_take_a_rule_module():
    model = nn.Sequential(bt.module(rules.batch_renorm, c=4), bt.module(rules.softmax))
    x, other, batch = torch.randn(2, 4), torch.randn(5, 4), ({0: torch.export.Dim.AUTO},)
    for export in (
        torch.fx.symbolic_trace,
        lambda each: torch.jit.trace(each, x, check_trace=False),
        lambda each: torch.export.export(each, (x,), dynamic_shapes=batch).module(),
    ):
        exported, eager = export(copy.deepcopy(model)), copy.deepcopy(model)
        eager.load_state_dict(exported.state_dict())
        assert_close(exported(other), eager(other))
        assert_close(exported.state_dict(), eager.state_dict())
