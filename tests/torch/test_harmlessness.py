"""What other tools see of a converted model, and what it does with infinities, is as before."""

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import bngraph.torch as bt
from bngraph.torch import matching
from tests.torch.comparing import pair, rand, step


def block():
    return nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.ReLU())


def test_a_compiled_model_saves_no_more():
    def saved_bytes(model):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes), id):
            torch.compile(model, backend="aot_eager_decomp_partition")(x)
        return sum(sizes)

    x = rand(3, 6, 5, 7).requires_grad_()
    stock, ours = pair(nn.Sequential(nn.GroupNorm(2, 6), nn.SiLU()), fuse=True)
    assert 0 < saved_bytes(ours) <= saved_bytes(stock)


@pytest.mark.parametrize("strict", [False, True])
def test_export_gives_the_stock_graph(strict):
    def operators(model):
        program = torch.export.export(model.eval(), (rand(2, 3, 4, 5),), strict=strict)
        return [node.target for node in program.graph.nodes if node.op == "call_function"]

    stock, ours = pair(block(), fuse=True)
    assert operators(ours) == operators(stock)


def test_a_training_model_can_be_functionalised():
    stock, ours = pair(block(), fuse=True)
    x = rand(2, 3, 4, 5)
    assert_close(make_fx(torch.func.functionalize(ours))(x)(x), stock(x))


def test_a_fused_relu_passes_the_gradient_at_nan():
    stock, ours = pair(nn.Sequential(nn.BatchNorm1d(2), nn.ReLU()), fuse=True)
    x = rand(5, 2)
    x[1, 0] = torch.nan
    assert_close(step(ours, x), step(stock, x), equal_nan=True)


def test_a_running_variance_that_overflowed_stays_infinite():
    layer, x = bt.BatchNorm1d(3).half(), torch.randn(9, 3)
    layer((3000 * x).half())
    layer(x.half())
    assert layer.running_var.isposinf().all()
    assert not layer.eval()(x.half()).any()


def test_a_lazy_layer_can_be_synchronised():
    ours = bt.SyncBatchNorm.convert_sync_batchnorm(nn.Sequential(nn.LazyBatchNorm1d()))
    x = torch.randn(5, 3)
    assert_close(ours(x), nn.BatchNorm1d(3)(x))
    assert type(ours[0]) is bt.SyncBatchNorm


def test_the_work_of_converting_grows_linearly(monkeypatch):
    def looks(blocks):
        seen = []
        monkeypatch.setattr(matching, "leaves", lambda *a: seen.append(1) or leaves(*a))
        layers = (each for _ in range(blocks) for each in (nn.BatchNorm1d(4), nn.ReLU()))
        bt.convert(nn.Sequential(*layers), fuse=True)
        return len(seen)

    leaves = matching.leaves
    assert 0 < looks(80) <= 11 * looks(8)
