"""The eager call path. After the first call it only looks up a prepared runner and launches it."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from bngraph.torch import composite
from bngraph.torch.collectives import ranks_of
from bngraph.torch.modes import Mode
from bngraph.torch.prepared import Described, Forward, describe, refuse_when_sharded, remember


def transformed() -> bool:
    """Whether `torch.func` or forward mode is at work, which kernels would be hidden from."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def call(
    mode: Mode, given: Described, lengths: tuple[int, ...], group: str | None
) -> Sequence[Tensor]:
    values, addresses, described = given
    ranks, saving = ranks_of(group), torch.is_grad_enabled()
    key = (described, lengths, ranks, saving)
    forward: Forward = mode.prepared.get(key) or remember(
        mode.prepared, key, partial(Forward, mode, given, lengths, ranks, saving=saving)
    )
    if forward.wrt:
        outputs: Sequence[Tensor] = Bngraph.apply(  # type: ignore[no-untyped-call]
            forward, values, addresses, *[values[name] for name in forward.wrt]
        )
        return outputs
    values = forward(values, addresses)
    return [values[name] for name in forward.case.outputs]


class Bngraph(torch.autograd.Function):
    """It has no `setup_context`, which would double the cost of a call."""

    @staticmethod
    def forward(
        ctx: Any,
        forward: Forward,
        values: dict[str, Any],
        addresses: Mapping[str, int],
        *differentiable: Tensor,
    ) -> tuple[Tensor, ...]:
        case = forward.case
        values = forward(values, addresses)
        ctx.save_for_backward(*[values[name] for name in case.kept])
        ctx.state = forward, {name: values[name] for name in case.mode.trace.floats}
        if len(case.outputs) > 1 and not case.ranks:
            ctx.set_materialize_grads(False)
        return tuple([values[name] for name in case.outputs])

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        forward, floats = ctx.state
        case, packed = forward.case, forward.runner.packed
        values = dict(
            zip(case.kept + case.cotangents, ctx.saved_tensors + cotangents, strict=True), **floats
        )
        given = None if torch.is_grad_enabled() or transformed() else describe(values.items())
        if given:
            return None, None, None, *case.gradients(forward.wrt, given, packed)
        refuse_when_sharded(case.ranks, "higher or batched derivatives")
        return None, None, None, *composite.backward(case.setting, forward.wrt, values, packed)
