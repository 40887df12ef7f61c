"""Runs a sharded call, with one `torch.distributed` collective for each of its exchanges."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from bngraph.backends.interface import Runner
from bngraph.backends.operations.evaluation import Space
from bngraph.graph.node import Node
from bngraph.schedule.arrays import Call
from bngraph.schedule.sharding import spans
from bngraph.schedule.sharding_setting import ShardedSetting

# Operators take a process group by its name; this one stands for the default group.
WORLD = "world"


class Ranks(NamedTuple):
    group: str
    size: int


def group_to_sync(group: Any) -> str | None:
    """The name of a process group, or `None` where there is no other rank to meet."""
    if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size(group) < 2:
        return None
    return WORLD if group is None else str(group.group_name)


def _resolve(name: Any) -> Any:
    return None if name == WORLD else torch._C._distributed_c10d._resolve_process_group(name)


def ranks_of(group: str | None) -> Ranks | None:
    return None if group is None else Ranks(group, dist.get_world_size(_resolve(group)))


class ShardedRunner:
    def __init__(
        self,
        setting: ShardedSetting,
        call: Call,
        prepare: Callable[[Call], Runner],
        ranks: Ranks,
        *,
        backward: bool,
    ) -> None:
        self.setting, self.ranks = setting, ranks
        sharded = setting.split(call, ranks.size, backward=backward)
        self.exchanges = [
            (each, prepare(each.shares), prepare(each.merge)) for each in sharded.exchanges
        ]
        self.finish = prepare(sharded.finish)
        self.packed = self.finish.packed
        self.counts = sharded.counts
        # PyTorch 2.13 renamed it.
        self.gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor

    def __call__(self, given: Mapping[str, Any], addresses: Mapping[str, int]) -> dict[str, Any]:
        values, places = dict(given), dict(addresses)

        def keep(tensors: Mapping[str, torch.Tensor]) -> None:
            values.update(tensors)
            places.update({name: tensor.data_ptr() for name, tensor in tensors.items()})

        for exchange, shares, merge in self.exchanges:
            keep(shares(values, places))
            row = torch.cat([values[name] for name in exchange.shares.forms])
            rows = row.new_empty(self.ranks.size * len(row))
            self.gather(rows, row, group=_resolve(self.ranks.group))
            keep({name: rows[offset:] for name, offset in exchange.columns.items()})
            keep(merge(values, places))
        # Reading a count on any other device would make the host wait for it.
        if self.counts and all(values[name].is_cpu for name in self.counts.values()):
            self.setting.check_counts({n: float(values[name]) for n, name in self.counts.items()})
        return self.finish(values, places)


class _AllReduce(torch.autograd.Function):
    """Each rank's loss depends on the sum, so its gradient is a sum over ranks too."""

    @staticmethod
    def forward(ctx: Any, value: torch.Tensor, group: str) -> torch.Tensor:
        ctx.group, total = group, value.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=_resolve(group))
        return total

    @staticmethod
    def backward(ctx: Any, cotangent: torch.Tensor) -> Any:
        return _AllReduce.apply(cotangent, ctx.group), None


class ShardedSpace(Space):
    """For PyTorch operations on one rank's part of `axis`, differentiable to any order."""

    def __init__(self, *space: Any, axis: str, ranks: Ranks) -> None:
        super().__init__(*space)
        self.axis, self.ranks = axis, ranks

    def completed(self, node: Node, value: Any) -> Any:
        if not spans(node, self.axis):
            return value
        own, rank = self.tensor(value, self.wide), dist.get_rank(_resolve(self.ranks.group))
        rows = torch.stack(
            [own if at == rank else torch.zeros_like(own) for at in range(self.ranks.size)]
        )
        gathered = _AllReduce.apply(rows, self.ranks.group)
        return getattr(gathered, {"size": "sum", "max": "amax"}.get(node.op, node.op))(0)
