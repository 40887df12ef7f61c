"""What an eager call does once it is warm, and where it may be made from."""

import copy
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import bngraph.torch as bt
from bngraph.backends.libraries.pytorch import layer_library
from bngraph.support import memo
from bngraph.torch import collectives, layers, prepared, stock_calls
from tests.backends.cuda import mock_cuda
from tests.torch import models
from tests.torch.comparing import assert_same_steps, pair, rand, step
from tests.torch.emulated import forget_prepared_calls

CARD = torch.device("cuda", 0)


def test_a_warm_call_plans_nothing(any_device):
    layer, x = bt.BatchNorm2d(4, device=any_device), rand(2, 4, 3, 5, device=any_device).float()
    step(layer, x)
    entered = set()

    def note(frame, event, argument):
        entered.add(f"{frame.f_globals['__name__']}.{getattr(argument, '__name__', '')}")

    sys.setprofile(note)
    try:
        step(layer, x)
    finally:
        sys.setprofile(None)
    unwanted = ("sympy", "networkx", "dlpack", "bngraph.schedule", "bngraph.autodiff", "prover")
    assert any(name.startswith("bngraph.torch.eager") for name in entered)
    assert not [name for name in entered if any(part in name for part in unwanted)]


def test_a_full_cache_drops_only_its_oldest_shape(monkeypatch):
    monkeypatch.setattr(memo, "_MOST_ENTRIES", 3)
    forget_prepared_calls()
    layer, kept = bt.BatchNorm1d(4), stock_calls.BATCH_NORM[True].prepared
    for count in range(2, 6):
        layer(torch.randn(count, 4))
    assert [each.case.setting.forms["x"].shape[0] for each in kept.values()] == [3, 4, 5]


def test_a_fused_block_launches_one_kernel_each_way(launches):
    stock, ours = pair(models.TorchvisionBlock(), dtype=torch.float32, fuse=True)
    x = rand(3, 4, 2, 5, dtype=torch.float32)
    assert_same_steps(stock, ours, x, modes=[True], rtol=1e-4, atol=1e-4)
    assert len(launches) == 4


def test_half_data_with_float32_parameters(any_device):
    stock, ours = pair(nn.BatchNorm2d(8), any_device, torch.float32)
    x = rand(3, 8, 2, 5, device=any_device).bfloat16().contiguous(memory_format=torch.channels_last)
    found, wanted = step(ours, x), step(stock, x.float())
    assert (found["y"].dtype, found["y"].stride()) == (x.dtype, x.stride())
    assert_close(found, wanted, check_dtype=False, rtol=0.02, atol=0.03)


@pytest.mark.parametrize(
    "kind", [nn.LayerNorm(8), nn.GroupNorm(2, 4), nn.RMSNorm(8, 1e-3)], ids=str
)
def test_under_autocast_16_bit_input_is_read_as_it_is(kind, launches, monkeypatch):
    for name in stock_calls._CAST_TO_FLOAT32:
        monkeypatch.setitem(stock_calls._CAST_TO_FLOAT32, name, ("cpu",))
    stock, ours = pair(copy.deepcopy(kind), dtype=torch.float32)
    x = (rand(3, 4, 8) + 500).half().requires_grad_()
    with torch.autocast("cpu"):
        y = ours(x)
    assert y.dtype is torch.float32
    assert any(each.data_ptr() == x.data_ptr() for each in y.grad_fn.saved_tensors)
    wanted, dy = stock.double()(x.double()), rand(3, 4, 8)
    assert_close(y, wanted.float(), rtol=2e-6, atol=2e-6)
    found = torch.autograd.grad(y, (x, ours.weight), dy.float())
    assert_close(
        found,
        torch.autograd.grad(wanted, (x, stock.weight), dy),
        check_dtype=False,
        rtol=2e-3,
        atol=1e-5,
    )


@pytest.fixture
def mock_card(monkeypatch):
    """The real CUDA path, from CuPy down to a mock driver whose memory CPU tensors can use."""
    pytest.importorskip("cupy")
    monkeypatch.setattr(prepared, "layer_library", lambda _: layer_library.__wrapped__(CARD))
    forget_prepared_calls()
    yield from mock_cuda.install(monkeypatch)
    forget_prepared_calls()


def test_launches_go_to_the_callers_stream(mock_card, monkeypatch):
    library = mock_cuda.torch_library(mock_card, monkeypatch)
    stock, ours = pair(nn.BatchNorm1d(4), dtype=torch.float32)
    for tensor in ours.state_dict(keep_vars=True).values():
        if tensor.is_floating_point():
            tensor.data = library.from_numpy(tensor.detach().numpy())
    x, dy = (library.from_numpy(torch.randn(5, 4).numpy()).detach().requires_grad_() for _ in "ab")
    with mock_card.on_stream(7):
        found = torch.autograd.grad(ours(x), (x, ours.weight), dy)
    assert_close(found, torch.autograd.grad(stock(x), (x, stock.weight), dy))
    assert mock_card.launches == [7, 7]

    monkeypatch.setattr(torch, "empty_strided", mock.Mock(side_effect=torch.OutOfMemoryError))
    with pytest.raises(torch.OutOfMemoryError):
        ours(x)
    assert_close(ours.state_dict(), stock.state_dict())


def test_several_threads(device):
    stock, ours = pair(models.Network().eval(), device, fuse=True)
    inputs = [rand(2 + index % 3, 3, 4, 7, device=device).requires_grad_() for index in range(12)]

    def gradient(model, x):
        return torch.autograd.grad(model(x).sin().sum(), x)

    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(gradient, [ours] * len(inputs), inputs))
    assert_close(found, [gradient(stock, x) for x in inputs])


@pytest.fixture
def one_rank(tmp_path, monkeypatch, device):
    backend = "nccl" if device == "cuda" else "gloo"
    monkeypatch.setenv(f"{backend.upper()}_SOCKET_IFNAME", "lo")
    dist.init_process_group(backend, f"file://{tmp_path}/store", rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def test_distributed_data_parallel(one_rank, device):
    stock, ours = pair(models.Network(), device, fuse=True)
    wrapped = nn.parallel.DistributedDataParallel(ours)
    assert_same_steps(stock, ours, rand(3, 3, 4, 5, device=device), call=wrapped)


def test_the_sharded_path_on_a_single_rank(one_rank, device, monkeypatch):
    """NCCL takes one rank per card, so this is all of it that one card can run."""
    monkeypatch.setattr(layers, "group_to_sync", lambda _: collectives.WORLD)
    stock, ours = pair(nn.BatchNorm1d(4), device)
    bt.SyncBatchNorm.convert_sync_batchnorm(ours)
    x = rand(5, 4, 3, device=device)
    assert_same_steps(stock, ours, x, modes=[True])
    if device == "cuda":
        assert_never_waits(ours, x)


def assert_never_waits(layer, x):
    torch.cuda.set_sync_debug_mode("error")
    try:
        layer(x).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
def test_side_streams(card):
    stock, ours = pair(models.Network(), card, fuse=True)
    x, twins = rand(3, 3, 4, 5, device=card), [ours, copy.deepcopy(ours)]
    wanted, found = step(stock, x), []
    torch.cuda.synchronize()
    for twin in twins:
        with torch.cuda.stream(torch.cuda.Stream()):
            # A launch on any other stream would overtake this wait, and read x too early.
            torch.cuda._sleep(50_000_000)
            found.append(step(twin, x + 0))
    torch.cuda.synchronize()
    assert_close(found, [wanted] * 2)


@pytest.mark.gpu
def test_cuda_graphs(card):
    stock, ours = pair(models.Network(), card, fuse=True)
    x = rand(64, 3, 32, 32, device=card)
    graphed = torch.cuda.make_graphed_callables(ours, (x.clone().requires_grad_(),))
    ours.load_state_dict(stock.state_dict())
    for scale in (1, 3):
        assert_same_steps(stock, ours, x * scale, call=graphed, modes=[True], rtol=1e-7, atol=1e-7)


@pytest.mark.gpu
def test_a_warm_step_never_waits_for_the_card(card):
    layer, x = bt.BatchNorm2d(4, momentum=None, device=card), torch.randn(8, 4, 3, 5, device=card)
    layer(x).sum().backward()
    assert_never_waits(layer, x)
    assert layer.num_batches_tracked.item() == 2
