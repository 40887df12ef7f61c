"""Training goes on whatever the card lacks, on a mock driver whose memory CPU tensors can use."""

import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import bngraph.torch as bt
from bngraph import rules
from bngraph.backends import fallback
from bngraph.backends.cuda import card
from bngraph.backends.libraries.pytorch import layer_library
from bngraph.torch import collectives, layers, prepared
from tests.backends.cuda import mock_cuda
from tests.torch.comparing import pair
from tests.torch.emulated import forget_prepared_calls


@pytest.fixture
def driver(monkeypatch):
    monkeypatch.setenv("BNGRAPH_STRICT", "0")
    monkeypatch.setattr(fallback, "_warned", set())
    forget_prepared_calls()
    yield from mock_cuda.install(monkeypatch)
    forget_prepared_calls()


@pytest.fixture
def on_card(driver, monkeypatch):
    """Copies a tensor to the card."""
    copier, empty = mock_cuda.torch_library(driver, monkeypatch), torch.empty_strided
    library = layer_library.__wrapped__(copier.device)
    library.device = torch.device("cpu")
    monkeypatch.setattr(
        torch,
        "empty_strided",
        lambda *form, dtype, device: empty(*form, dtype=dtype, device=copier.device),
    )
    monkeypatch.setattr(prepared, "layer_library", lambda _: library)
    return lambda tensor: copier.empty(copier.form(tensor)).copy_(tensor.detach()).detach()


@pytest.fixture(params=["no CuPy", "unknown architecture", "refused launch"])
def fault(request, driver, monkeypatch):
    if request.param == "no CuPy":
        monkeypatch.setitem(sys.modules, "cupy", None)
    driver.arch = 10 if request.param == "unknown architecture" else 90
    driver.refused = {True, False}
    card.cupy_cuda.cache_clear()
    return request.param


def compare_steps(stock, ours, call=None):
    torch.manual_seed(0)
    for _ in range(2):
        x, dy = torch.randn(5, 4, 3, requires_grad=True), torch.randn(5, 4, 3)
        y = (call or ours)(x)
        found = torch.autograd.grad(y, (x, ours.weight), dy)
        assert_close(found, torch.autograd.grad(stock(x), (x, stock.weight), dy))
    return y


def test_a_layer_goes_on(on_card, fault):
    stock, ours = pair(nn.BatchNorm1d(4), dtype=torch.float32)
    with pytest.warns(UserWarning, match="runs on operations") as caught:
        y = compare_steps(stock, ours)
    assert len(caught) == 1
    assert_close(ours.state_dict(), stock.state_dict())
    assert "NativeBatchNorm" in y.grad_fn.name() or fault == "refused launch"


@pytest.mark.filterwarnings("ignore:bngraph runs on")
def test_a_checkpointed_layer_goes_on(on_card, fault):
    stock, ours = pair(nn.BatchNorm1d(4), dtype=torch.float32)
    compare_steps(stock, ours, lambda x: checkpoint(ours, x, use_reentrant=False))


@pytest.mark.filterwarnings("ignore:bngraph runs on")
def test_a_rank_still_makes_its_collective_calls(on_card, fault, monkeypatch):
    gather = mock.Mock(side_effect=lambda rows, row, group: rows.copy_(row))
    monkeypatch.setattr(dist, "all_gather_single", gather, raising=False)
    monkeypatch.setattr(dist, "get_world_size", lambda _: 1)
    monkeypatch.setattr(layers, "group_to_sync", lambda _: collectives.WORLD)
    stock, ours = pair(nn.BatchNorm1d(4), dtype=torch.float32)
    compare_steps(stock, bt.SyncBatchNorm.convert_sync_batchnorm(ours))
    assert gather.call_count == 4


@pytest.mark.filterwarnings("ignore:bngraph runs on")
def test_operations_take_over_a_mask_that_kernels_stored_as_bits(on_card, driver):
    torch.manual_seed(0)
    x, residual, dy = (on_card(torch.randn(6, 4, 16)).requires_grad_() for _ in range(3))
    layer = bt.module(rules.batch_norm_add_relu, c=4)
    for tensor in layer.state_dict(keep_vars=True).values():
        tensor.data = on_card(tensor)
    before = layer(x, residual)
    assert any(each.dtype is torch.uint8 for each in before.grad_fn.saved_tensors)
    driver.refused = {True, False}
    plain = (nn.functional.batch_norm(x, None, None, training=True) + residual).relu()
    wanted = torch.autograd.grad(plain, (x, residual), dy)
    for y in (before, layer(x, residual)):
        assert_close(torch.autograd.grad(y, (x, residual), dy), wanted)
