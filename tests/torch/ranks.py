"""What each rank of `test_sharding.py` does. `python -m` this with a folder and a backend."""

import sys
from datetime import timedelta
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import torch.multiprocessing
from torch import nn
from torch.utils.checkpoint import checkpoint

import bngraph as bg
import bngraph.torch as bt
from bngraph import rules
from tests.torch.comparing import randomized
from tests.torch.emulated import emulated_kernels

SHARDS = (0, 1, 5)


@bg.rule(x="n c ...", gain=bg.param("c", init=1), peak=bg.state("c", init=0))
def skew_norm(x, gain, peak):
    """A maximum, an odd moment, a statistic that waits for others, and a replicated output."""
    mean = x.mean("n ...")
    skew = ((mean - x) ** 3).mean("n ...")
    spread = bg.abs(x - mean).mean("n ...") + 0.5
    largest = (x * gain).max("n ...")
    peak.update(bg.maximum(peak, largest))
    return (x - mean) / spread * gain + skew * largest, skew * gain


def sync_block(**options):
    block = nn.Sequential(nn.BatchNorm1d(4, **options), nn.ReLU())
    return bt.SyncBatchNorm.convert_sync_batchnorm(bt.convert(block, fuse=True))


def synced(rule, **sizes):
    return lambda: bt.module(rule, **sizes, sync=True)


# Each scenario's layer, the length of each rank's shard, and how the layer is called.
SCENARIOS = {
    "batch_norm": (lambda: bt.SyncBatchNorm(4, eps=0.3), SHARDS, "eager"),
    "masked_batch_norm": (synced(rules.masked_batch_norm, c=4), SHARDS, "eager"),
    "batch_renorm": (synced(rules.batch_renorm, c=4), SHARDS, "checkpoint"),
    "darknet": (synced(rules.darknet_batch_norm, c=4), (2, 1, 3), "eager"),
    "ghosts": (synced(rules.ghost_batch_norm, c=4, ghost_size=2), (2, 0, 4), "eager"),
    "layer_norm": (synced(rules.layer_norm, d=3), SHARDS, "eager"),
    "custom": (synced(skew_norm, c=4), SHARDS, "eager"),
    "fused": (lambda: sync_block(momentum=None, affine=False), SHARDS, "eager"),
    "eval": (lambda: bt.SyncBatchNorm(4).eval(), SHARDS, "eager"),
    "all_empty": (lambda: bt.SyncBatchNorm(4), (0, 0, 0), "eager"),
    "large_mean": (lambda: bt.SyncBatchNorm(4), SHARDS, "eager"),
    "compiled": (sync_block, SHARDS, "compile"),
    "batch_norm_kernels": (sync_block, SHARDS, "kernels"),
    "masked_kernels": (synced(rules.masked_batch_norm, c=4), SHARDS, "kernels"),
}


def whole_batch(name):
    """The layer, its inputs, and the cotangent of its first output."""
    torch.manual_seed(0)
    make, shards, _ = SCENARIOS[name]
    layer = randomized(make()).double()
    x, dy = torch.randn(2, sum(shards), 4, 3, dtype=torch.float64)
    if name == "large_mean":
        return layer.float(), [(x + 1e6).float()], dy.float()
    if name.startswith("masked"):
        mask = torch.rand(len(x), 3) < 0.6
        mask[0] = False
        return layer, [x.where(mask[:, None], torch.nan), mask], dy
    return layer, [x], dy


def step(layer, call, inputs, dy, ranks=1):
    """A replicated output counts once in the loss of each of `ranks`."""
    x = inputs[0].clone().requires_grad_()
    outputs = call(x, *inputs[1:])
    y, *replicated = outputs if isinstance(outputs, tuple) else [outputs]
    ((y * dy).sum() + ranks * sum(each.sin().sum() for each in replicated)).backward()
    grads = {name: parameter.grad for name, parameter in layer.named_parameters()}
    return {"y": y.detach(), "dx": x.grad, "grads": grads, "state": dict(layer.named_buffers())}


def run_scenario(name, rank, device):
    _, shards, how = SCENARIOS[name]
    layer, inputs, dy = whole_batch(name)
    *inputs, dy = (each.split(shards)[rank].to(device) for each in (*inputs, dy))
    call = layer.to(device)
    if how == "compile":
        call = torch.compile(layer, fullgraph=True, backend="aot_eager")
    if how == "checkpoint":
        call = lambda x: checkpoint(layer, x, use_reentrant=False)  # noqa: E731
    if how == "kernels" and device == "cpu":
        with emulated_kernels() as launches:
            return step(layer, call, inputs, dy) | {"launches": len(launches)}
    return step(layer, call, inputs, dy)


def refusal(layer, call):
    before = {name: each.clone() for name, each in layer.state_dict().items()}
    try:
        call(layer)
    except bg.Error as error:
        return str(error), all(map(torch.equal, before.values(), layer.state_dict().values()))
    return None


def penalty_gradient(layer, x, dy):
    x = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(layer(x), x, dy, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), x)[0]


def other_checks(rank):
    pair = dist.new_group([0, 2])
    results = {}
    if rank != 1:
        layer = bt.SyncBatchNorm(1, momentum=1.0, process_group=pair)
        layer(torch.full((1, 1), float(rank)))
        results["subgroup"] = layer.running_mean.item(), layer.running_var.item()
    wide = bt.SyncBatchNorm(1, momentum=1.0)
    wide(torch.full((1, 1, rank + 1), float(rank)))
    _, (x,), dy = whole_batch("batch_norm")
    x, dy = x.split(SHARDS)[rank], dy.split(SHARDS)[rank]
    return results | {
        "unequal_widths": wide.running_mean.item(),
        "one_value": refusal(bt.SyncBatchNorm(4), lambda layer: layer(torch.ones(rank % 2, 4))),
        "second_order": penalty_gradient(bt.SyncBatchNorm(4, eps=0.3).double(), x, dy),
    }


def run_rank(rank, folder, backend):
    device = f"cuda:{rank}" if backend == "nccl" else "cuda" if backend == "gloo+cuda" else "cpu"
    dist.init_process_group(
        backend.removesuffix("+cuda"),
        init_method=f"file://{folder}/store",
        rank=rank,
        world_size=len(SHARDS),
        timeout=timedelta(seconds=300),
    )
    gather = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
    results = {}
    with mock.patch.object(dist, gather, wraps=getattr(dist, gather)) as collectives:
        for name in SCENARIOS:
            collectives.reset_mock()
            results[name] = run_scenario(name, rank, device)
            results[name]["collectives"] = collectives.call_count
    if device == "cpu":
        results |= other_checks(rank)
    torch.save(results, Path(folder, f"{rank}.pt"))
    dist.destroy_process_group()


if __name__ == "__main__":
    # Forked ranks share these imports, but CUDA does not survive a fork.
    method = "fork" if sys.argv[2] == "gloo" else "spawn"
    torch.multiprocessing.start_processes(
        run_rank, tuple(sys.argv[1:]), len(SHARDS), start_method=method
    )
