"""The forward and backward of any rule as PyTorch operators, for `torch.compile` and other tracers.

Both are pure, as `register_autograd` demands: the forward returns the new state, and its caller
copies that in. It returns the outputs, then the values that it made for the backward, then state.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from bngraph.errors import ArrayError
from bngraph.schedule.arrays import ITEM_BYTES, Form
from bngraph.torch import composite
from bngraph.torch.collectives import ranks_of
from bngraph.torch.modes import MODES, Mode
from bngraph.torch.prepared import (
    Case,
    Described,
    Forward,
    checked_device,
    describe,
    forms_of,
    refuse_when_sharded,
    remember,
)
from bngraph.torch.runners import allocate

_DTYPES = list(ITEM_BYTES)
_ABSENT = -1


def call(
    mode: Mode, values: Mapping[str, Any], lengths: Sequence[int], group: str | None
) -> tuple[list[Tensor], dict[str, Tensor]]:
    """The outputs, and the new value of each state."""
    case = _case(mode, values, lengths, group)
    tensors = [each if isinstance(each, Tensor) else None for each in map(values.get, mode.names)]
    saving = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)
    results = forward(mode.key, tensors, _numbers(mode, values), lengths, group, saving)
    updated = _updated(case)
    new_state = dict(zip(updated, results[len(results) - len(updated) :], strict=True))
    return results[: len(case.outputs)], new_state


def _case(mode: Mode, values: Mapping[str, Any], lengths: Sequence[int], group: str | None) -> Case:
    return Case(mode, forms_of(values), lengths, checked_device(mode, values), ranks_of(group))


def _numbers(mode: Mode, values: Mapping[str, Any]) -> list[float]:
    """One for each float. It is not read where a tensor is given for that float."""
    floats = (values[name] for name in mode.trace.floats)
    return [0.0 if isinstance(value, Tensor) else value for value in floats]


def _values(
    mode: Mode, names: Sequence[str], tensors: Sequence[Tensor | None], numbers: Sequence[float]
) -> dict[str, Any]:
    present = {name: each for name, each in zip(names, tensors, strict=True) if each is not None}
    return dict(zip(mode.trace.floats, numbers, strict=True)) | present


def _updated(case: Case) -> list[str]:
    setting = case.setting
    return [n for n in setting.passes.updates if case.ranks or n in setting.binding.live_updates]


def _made(case: Case) -> list[str]:
    return [name for name in case.kept if name in case.copied or name not in case.mode.names]


def _result_names(case: Case, saving: bool) -> list[str]:
    return [*case.outputs, *(_made(case) if saving else ()), *map(case.new_state, _updated(case))]


def _described(values: Mapping[str, Any]) -> Described:
    given = describe(values.items())
    if given is None:
        raise ArrayError("a tensor has no memory of its own: pass ordinary dense tensors")
    return given


@torch.library.custom_op("bngraph::forward", mutates_args=())
def forward(
    mode: str,
    tensors: list[Tensor | None],
    numbers: list[float],
    lengths: list[int],
    group: str | None,
    saving: bool,
) -> list[Tensor]:
    found, ranks = MODES[mode], ranks_of(group)
    given = _described(_values(found, found.names, tensors, numbers))
    key = ("pure forward", given.key, tuple(lengths), ranks, saving)
    prepared = found.prepared.get(key) or remember(
        found.prepared,
        key,
        partial(Forward, found, given, lengths, ranks, saving=saving, pure=True),
    )
    values = prepared(given.values, given.addresses)
    return [values[name] for name in _result_names(prepared.case, saving)]


@forward.register_fake
def _(
    mode: str,
    tensors: list[Tensor | None],
    numbers: list[float],
    lengths: list[int],
    group: str | None,
    saving: bool,
) -> list[Tensor]:
    values = _values(MODES[mode], MODES[mode].names, tensors, numbers)
    case = _case(MODES[mode], values, lengths, group)
    forms = case.forward_call(forms_of(values), {}, saving, pure=True).forms
    return [
        values[name].clone() if name in case.copied else allocate(forms[name], case.device)
        for name in _result_names(case, saving)
    ]


def _encoded(case: Case) -> list[int]:
    """The forms of the forward's inputs, which need not be among the tensors that are kept."""
    code: list[int] = []
    for form in map(case.setting.forms.get, case.mode.trace.inputs):
        if form is None:
            code.append(_ABSENT)
        else:
            code += [_DTYPES.index(form.dtype), len(form.shape), *form.shape, *form.strides]
    return code


def _decoded(mode: Mode, code: Iterator[int]) -> dict[str, Form]:
    forms = {}
    for name in mode.trace.inputs:
        if (dtype := next(code)) != _ABSENT:
            rank = next(code)
            forms[name] = Form(tuple(islice(code, rank)), tuple(islice(code, rank)), _DTYPES[dtype])
    return forms


def _backward_names(case: Case) -> tuple[str, ...]:
    return (*case.kept, *case.mode.trace.floats, *case.cotangents)


def _backward_case(
    mode: Mode, tensors: list[Any], forms: list[int], lengths: list[int], group: str | None
) -> Case:
    return Case(mode, _decoded(mode, iter(forms)), lengths, tensors[-1].device, ranks_of(group))


@torch.library.custom_op("bngraph::backward", mutates_args=())
def backward(
    mode: str,
    tensors: list[Tensor | None],
    numbers: list[float],
    forms: list[int],
    lengths: list[int],
    group: str | None,
    wanted: list[bool],
) -> list[Tensor]:
    found, device = MODES[mode], getattr(tensors[-1], "device", None)
    key = ("pure backward", tuple(forms), tuple(lengths), ranks_of(group), device)
    case: Case = found.prepared.get(key) or remember(
        found.prepared, key, partial(_backward_case, found, tensors, forms, lengths, group)
    )
    given = _described(_values(found, _backward_names(case), tensors, numbers))
    return case.gradients(_wrt(found, wanted), given, {})


@backward.register_fake
def _(
    mode: str,
    tensors: list[Tensor | None],
    numbers: list[float],
    forms: list[int],
    lengths: list[int],
    group: str | None,
    wanted: list[bool],
) -> list[Tensor]:
    case = _backward_case(MODES[mode], tensors, forms, lengths, group)
    values, wrt = (
        _values(case.mode, _backward_names(case), tensors, numbers),
        _wrt(case.mode, wanted),
    )
    results = case.setting.backward(wrt, case.backward_forms(values), {}, {}).forms
    names = case.setting.passes.gradient_names
    return [allocate(results[names[name]], case.device) for name in wrt]


def _wrt(mode: Mode, wanted: Sequence[bool]) -> tuple[str, ...]:
    return tuple(name for name, needed in zip(mode.names, wanted, strict=True) if needed)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    key, tensors, numbers, lengths, group, saving = inputs
    mode = MODES[key]
    values = _values(mode, mode.names, tensors, numbers)
    case = _case(mode, values, lengths, group)
    floats = tensors[len(mode.trace.inputs) :]
    values |= zip(_result_names(case, saving), output, strict=True)
    ctx.save_for_backward(*(values.get(name) for name in case.kept), *floats)
    ctx.mark_non_differentiable(*output[len(case.outputs) :])
    wanted = [each is not None and each.requires_grad for each in tensors]
    ctx.state = case, numbers, lengths, group, wanted


def _differentiate(ctx: Any, cotangents: list[Tensor]) -> tuple[Any, ...]:
    case, numbers, lengths, group, wanted = ctx.state
    mode, tensors = case.mode, [*ctx.saved_tensors, *cotangents[: len(case.outputs)]]
    if torch.is_grad_enabled():
        refuse_when_sharded(group, "higher derivatives")
        values = _values(mode, _backward_names(case), tensors, numbers)
        gradients = composite.backward(case.setting, _wrt(mode, wanted), values, {})
    else:
        gradients = backward(mode.key, tensors, numbers, _encoded(case), lengths, group, wanted)
    remaining = iter(gradients)
    return None, [next(remaining) if needed else None for needed in wanted], None, None, None, None


forward.register_autograd(_differentiate, setup_context=_setup_context)
