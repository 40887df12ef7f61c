"""The eager call path. After the first call it only looks up a prepared runner and launches it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from bngraph.errors import ArrayError
from bngraph.support.memo import remember
from bngraph.torch.collectives import ranks_of
from bngraph.torch.modes import Mode
from bngraph.torch.prepared import Described, PreparedForward, describe, refuse_when_sharded


def transformed() -> bool:
    """Whether `torch.func` or forward mode is at work, which kernels would be hidden from."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def call(
    mode: Mode,
    given: Described,
    lengths: tuple[int, ...],
    group: str | None,
    optional: bool = False,
) -> Sequence[Tensor]:
    values, addresses, described = given
    ranks, saving = None if group is None else ranks_of(group), torch.is_grad_enabled()
    key = (described, lengths, ranks, saving)
    forward: PreparedForward = mode.prepared.get(key) or remember(
        mode.prepared, key, PreparedForward(mode, given, lengths, ranks, saving=saving)
    )
    if optional and forward.lacks_kernels:
        raise ArrayError("its card runs no kernel for this call")
    if forward.wrt:
        return _apply((forward, values, addresses), *map(values.get, forward.wrt))
    values = forward(values, addresses)
    return [values[name] for name in forward.case.outputs]


class Bngraph(torch.autograd.Function):
    """It has no `setup_context`, which would double the cost of a call."""

    @staticmethod
    def forward(
        ctx: Any,
        call: tuple[PreparedForward, dict[str, Any], dict[str, int]],
        *differentiable: Tensor,
    ) -> tuple[Tensor, ...]:
        forward, values, addresses = call
        case, result = forward.case, forward(values, addresses).__getitem__
        ctx.save_for_backward(*map(result, case.kept))
        ctx.state = forward, tuple(map(result, case.floats))
        if len(case.outputs) > 1 and not case.ranks:
            ctx.set_materialize_grads(False)
        return tuple(map(result, case.outputs))

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        forward, floats = ctx.state
        case, packed = forward.case, forward.ready.runner.packed
        names, values = case.backward_names, ctx.saved_tensors + floats + cotangents
        if not (torch.is_grad_enabled() or transformed()) and (
            given := describe(zip(names, values, strict=True))
        ):
            return None, *case.gradients(forward.wrt, given, packed)
        if transformed() or not torch.is_grad_enabled():
            refuse_when_sharded(case.ranks, "batched derivatives")
        named = dict(zip(names, values, strict=True))
        return None, *case.differentiable_gradients(forward.wrt, named, packed)


# `Function.apply` first looks for what `torch.func` leaves behind, which `describe` has refused.
_apply: Callable[..., Sequence[Tensor]] = super(torch.autograd.Function, Bngraph).apply
