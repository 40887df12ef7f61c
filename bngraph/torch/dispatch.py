"""Chooses how a call runs: eagerly, as a tracer's operator, or as differentiable operations."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import TransformType, get_interpreter_stack
from torch._subclasses.fake_tensor import is_fake

from bngraph.errors import OptionError
from bngraph.torch import composite, eager, operators
from bngraph.torch.checkpointing import may_be_checkpointed, recomputed_state
from bngraph.torch.modes import MODES, Mode
from bngraph.torch.prepared import checked_device, describe, forms_of, refuse_when_sharded

# Adding a number would first make a tensor of it.
ONE = torch.ones((), dtype=torch.int64, device="cpu")


def run(
    mode: Mode,
    arguments: Sequence[Any],
    lengths: tuple[int, ...] = (),
    group: str | None = None,
    counter: Tensor | None = None,
    optional: bool = False,
) -> Sequence[Tensor]:
    """Returns the outputs. State is updated in place, and `counter` advances with it.

    An `optional` call has a layer of PyTorch's to turn to, and is refused if kernels have failed.
    """
    if torch.compiler.is_dynamo_compiling():
        outputs: Sequence[Tensor] = _run_in_graph(mode.key, arguments, lengths, group, counter)
        return outputs
    return _run(mode, arguments, lengths, group, counter, optional)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _run_in_graph(key: str, *call: Any) -> Sequence[Tensor]:
    """Dynamo does not look inside. The tracers that follow it do, with tensors of their own."""
    arguments, lengths, group, counter = call
    return tuple(_run(MODES[key], arguments, tuple(lengths), group, counter))


def _run(
    mode: Mode,
    arguments: Sequence[Any],
    lengths: tuple[int, ...],
    group: str | None,
    counter: Tensor | None,
    optional: bool = False,
) -> Sequence[Tensor]:
    if mode.state_slots and may_be_checkpointed():
        arguments, counter = _under_checkpoint(mode, list(arguments), counter)
    watched = eager.transformed() or eager.traced()
    if not watched and (outputs := eager.call(mode, arguments, lengths, group, optional)):
        if counter is not None:
            counter.add_(ONE)
        return outputs
    values = {
        name: _as_float(name, value) if name in mode.trace.floats else value
        for name, value in zip(mode.names, arguments, strict=True)
        if value is not None or name in mode.trace.floats
    }
    outputs, new_state = _run_unusual(mode, values, lengths, group)
    for name, value in new_state.items():
        _overwrite(values[name], value)
    if counter is not None:
        _overwrite(counter, counter + 1)
    return outputs


def _under_checkpoint(
    mode: Mode, arguments: list[Any], counter: Tensor | None
) -> tuple[list[Any], Tensor | None]:
    state = [*(arguments[slot] for slot in mode.state_slots), counter]
    tensors = [each for each in state if isinstance(each, Tensor)]
    if not tensors or any(map(is_fake, tensors)):
        return arguments, counter
    earlier = recomputed_state(mode.key, state)
    if earlier is None:
        return arguments, counter
    for slot, tensor in zip(mode.state_slots, earlier, strict=False):
        arguments[slot] = tensor
    return arguments, earlier[-1]


def _as_float(name: str, value: Any) -> Any:
    if isinstance(value, Tensor | torch.SymFloat):
        return value
    if isinstance(value, bool) or not isinstance(value, Real | torch.SymInt):
        raise OptionError(f"{name} must be a number or a 0-d tensor of floats, not {value!r}")
    return float(value)


def _run_unusual(
    mode: Mode, values: Mapping[str, Any], lengths: tuple[int, ...], group: str | None
) -> tuple[Sequence[Tensor], Mapping[str, Tensor]]:
    checked_device(mode, values)
    if eager.transformed():
        refuse_when_sharded(group, "torch.func or forward mode")
    elif not eager.traced() and (
        outputs := eager.call(mode, list(map(values.get, mode.names)), lengths, group)
    ):
        return outputs, {}
    elif group is not None or _wants_operator(values):
        return operators.call(mode, values, lengths, group)
    return composite.forward(mode.setting(forms_of(values), lengths, sharded=False), values)


def exporting() -> bool:
    """An exported program gets PyTorch's own operators, which the tools that follow expect."""
    if torch.compiler.is_dynamo_compiling():
        return torch.compiler.is_exporting()
    if torch._C._are_functorch_transforms_active():
        transforms = (each.key() for each in get_interpreter_stack() or ())
        if TransformType.Functionalize in transforms:
            return True
    return torch.compiler.is_exporting() or torch._C._is_tracing()


def is_plainly_eager() -> bool:
    """Whether no tracer, compiler or transform is looking."""
    return not (torch.compiler.is_compiling() or eager.transformed() or eager.traced())


def _wants_operator(values: Mapping[str, Any]) -> bool:
    ordinary_or_fake = any(map(is_fake, values.values())) or describe(values.items()) is not None
    return ordinary_or_fake and not exporting()


class _Overwrite(torch.autograd.Function):
    """`torch.func.grad` and `jvp` forbid writing to a captured tensor, but let a function do it."""

    generate_vmap_rule = True

    @staticmethod
    def forward(target: Tensor, value: Tensor) -> Tensor:
        return target.copy_(value).clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass


def _overwrite(target: Tensor, value: Tensor) -> None:
    transforms = {each.key() for each in get_interpreter_stack() or ()}
    if transforms & {TransformType.Grad, TransformType.Jvp}:
        _Overwrite.apply(target.detach(), value.detach())
    else:
        target.copy_(value.detach())
