"""The eager call path. After the first call it only looks up a prepared runner and launches it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch._C import (
    _are_functorch_transforms_active,
    _is_any_autocast_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from bngraph.backends.table import use_backend
from bngraph.errors import ArrayError
from bngraph.support.memo import remember
from bngraph.torch.collectives import Ranks, ranks_of
from bngraph.torch.modes import Mode
from bngraph.torch.prepared import (
    PLAIN_TENSORS,
    Described,
    PreparedForward,
    describe,
    refuse_when_sharded,
)
from bngraph.torch.recent import with_newest


def transformed() -> bool:
    """Whether `torch.func` or forward mode is at work, which kernels would be hidden from."""
    return _are_functorch_transforms_active() or forward_ad._current_level >= 0


def traced() -> bool:
    return bool(_len_torch_dispatch_stack()) or _is_tracing()


def again(
    mode: Mode,
    arguments: Sequence[Any],
    lengths: tuple[int, ...] = (),
    ranks: Ranks | None = None,
    optional: bool = True,
) -> Sequence[Tensor] | None:
    """Runs a call that is like a recent one, and so has passed its caller's checks before."""
    if is_dynamo_compiling() or traced() or transformed():
        return None
    first = arguments[0]
    if type(first) not in PLAIN_TENSORS or first.is_nested:
        return None
    for recognise, forward in mode.recent.get(_outline(first, lengths, ranks, optional), ()):
        if found := recognise(arguments):
            values, addresses = found
            if forward.wrt:
                return _apply((forward, values, addresses), *forward.differentiable(values))
            return _without_autograd(forward, values, addresses)
    return None


def call(
    mode: Mode,
    arguments: Sequence[Any],
    lengths: tuple[int, ...],
    group: str | None,
    optional: bool = False,
) -> Sequence[Tensor] | None:
    """`None` unless the tensors are ordinary ones and the numbers are floats."""
    ranks, saving = None if group is None else ranks_of(group), is_grad_enabled()
    if outputs := again(mode, arguments, lengths, ranks, optional):
        return outputs
    if not (given := describe(zip(mode.names, arguments, strict=True))):
        return None
    values, addresses, described = given
    key = described, lengths, ranks, saving, optional
    known: PreparedForward | None = mode.prepared.get(key)
    forward = known or remember(
        mode.prepared,
        key,
        PreparedForward(mode, given, lengths, ranks, saving=saving, drop_in=optional),
    )
    if optional and forward.lacks_kernels:
        raise ArrayError("its card runs no kernel for this call")
    guard = forward.ready.guard
    guard.check(forward.ready.library, values, addresses)
    if known:
        outline = _outline(arguments[0], lengths, ranks, optional)
        others = mode.recent.pop(outline, ())
        remember(mode.recent, outline, with_newest(others, mode.names, arguments, guard, forward))
    if forward.wrt:
        return _apply((forward, values, addresses), *forward.differentiable(values))
    return _without_autograd(forward, values, addresses)


def _outline(first: Tensor, *call: Any) -> tuple[Any, ...]:
    return first.shape, call, is_grad_enabled(), _is_any_autocast_enabled(), use_backend.chosen


def _without_autograd(
    forward: PreparedForward, values: dict[str, Any], addresses: dict[str, int]
) -> Sequence[Tensor]:
    return forward.case.pick_outputs(forward.run(values, addresses))


class Bngraph(torch.autograd.Function):
    """It has no `setup_context`, which would double the cost of a call."""

    @staticmethod
    def forward(
        ctx: Any,
        call: tuple[PreparedForward, dict[str, Any], dict[str, int]],
        *differentiable: Tensor,
    ) -> tuple[Tensor, ...]:
        forward, values, addresses = call
        case, values = forward.case, forward.run(values, addresses)
        ctx.save_for_backward(*case.pick_kept(values))
        ctx.state = forward, case.pick_floats(values)
        if len(case.outputs) > 1 and not case.ranks:
            ctx.set_materialize_grads(False)
        return case.pick_outputs(values)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        forward, floats = ctx.state
        case, arguments = forward.case, ctx.saved_tensors + floats + cotangents
        plain = not (is_grad_enabled() or transformed())
        for recognise, runner in forward.recent_backwards if plain else ():
            if found := recognise(arguments):
                return None, *forward.pick_gradients(runner(*found))
        values = dict(zip(case.backward_names, arguments, strict=True))
        if plain and (given := describe(values.items())):
            return None, *_described_backward(forward, given, arguments)
        if transformed() or not is_grad_enabled():
            refuse_when_sharded(case.ranks, "batched derivatives")
        packed = forward.ready.runner.packed
        return None, *case.differentiable_gradients(forward.wrt, values, packed)


def _described_backward(
    forward: PreparedForward, given: Described, arguments: Sequence[Any]
) -> Sequence[Tensor]:
    case = forward.case
    if ready := case.backwards.get((forward.wrt, given[2])):
        forward.recent_backwards = with_newest(
            forward.recent_backwards, case.backward_names, arguments, ready.guard, ready.runner
        )
    return case.gradients(forward.wrt, given, forward.ready.runner.packed)


# `Function.apply` first looks for what `torch.func` leaves behind, which `describe` has refused.
_apply: Callable[..., Sequence[Tensor]] = super(torch.autograd.Function, Bngraph).apply
# The engine calls this, which would look up `backward` anew each time.
Bngraph._backward_cls.apply = Bngraph.backward  # type: ignore[attr-defined]
