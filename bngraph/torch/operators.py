"""The forward and backward of any rule as PyTorch operators, for `torch.compile` and other tracers.

Both are pure, as `register_autograd` demands: the forward returns the new state, and its caller
copies that in. It returns the outputs, then the values that it made for the backward, then state.
Autograd does not look into a list with gaps, so `present` says which arguments `tensors` holds.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from itertools import compress, islice
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.autograd import forward_ad

from bngraph.backends.operations.runner import allocate
from bngraph.errors import ArrayError, BackendError
from bngraph.schedule.arrays import ITEM_BYTES, Form
from bngraph.support.memo import remember
from bngraph.torch.checkpointing import may_be_checkpointed, never_recomputed, recomputed_state
from bngraph.torch.collectives import ranks_of
from bngraph.torch.modes import MODES, Mode
from bngraph.torch.prepared import (
    Described,
    PreparedCase,
    PreparedForward,
    checked_device,
    describe,
    forms_of,
)

_DTYPES = list(ITEM_BYTES)
_ABSENT = -1


def call(
    mode: Mode, values: Mapping[str, Any], lengths: Sequence[int], group: str | None
) -> tuple[list[Tensor], dict[str, Tensor]]:
    """The outputs, and the new value of each state."""
    case = _case(mode, values, lengths, group)
    arguments = _flattened(mode, mode.names, values)
    saving = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in arguments[1])
    compiled = is_fake(arguments[1][0])
    with never_recomputed() if mode.reads_what_it_updates else nullcontext():
        results = torch.ops.bngraph.forward(*arguments, list(lengths), group, saving, compiled)
    updated = _updated(case)
    new_state = dict(zip(updated, results[len(results) - len(updated) :], strict=True))
    return results[: len(case.outputs)], new_state


def _case(
    mode: Mode, values: Mapping[str, Any], lengths: Sequence[int], group: str | None
) -> PreparedCase:
    forms, device, ranks = forms_of(values), checked_device(mode, values), ranks_of(group)
    if any(map(is_fake, values.values())):
        return PreparedCase(mode, forms, lengths, device, ranks)
    # An eager call under a dispatch mode, such as selective checkpointing, comes this way too.
    key = ("case", *forms.items(), tuple(lengths), device, ranks)
    case: PreparedCase = mode.prepared.get(key) or remember(
        mode.prepared, key, PreparedCase(mode, forms, lengths, device, ranks)
    )
    return case


def _flattened(mode: Mode, names: Sequence[str], values: Mapping[str, Any]) -> tuple[Any, ...]:
    """The first four arguments of either operator."""
    present = [isinstance(values.get(name), Tensor) for name in names]
    floats = (values[name] for name in mode.trace.floats)
    numbers = [0.0 if isinstance(value, Tensor) else value for value in floats]
    return mode.key, [values[name] for name in compress(names, present)], present, numbers


def _values(mode: Mode, names: Sequence[str], *flattened: Any) -> dict[str, Any]:
    tensors, present, numbers = flattened
    given = dict(zip(compress(names, present), tensors, strict=True))
    return dict(zip(mode.trace.floats, numbers, strict=True)) | given


def _described(values: Mapping[str, Any]) -> Described:
    if forward_ad._current_level >= 0:
        # PyTorch would give the results no tangent, and that reads as zero.
        raise BackendError("a traced bngraph layer has no forward mode: call the layer itself")
    given = describe(values.items())
    if given is None:
        raise ArrayError("a tensor has no memory of its own: pass ordinary dense tensors")
    return given


def _updated(case: PreparedCase) -> list[str]:
    setting = case.setting
    return [n for n in setting.passes.updates if case.ranks or n in setting.binding.live_updates]


def _result_names(case: PreparedCase, saving: bool) -> list[str]:
    made = [name for name in case.kept if name in case.copied or name not in case.mode.names]
    return [*case.outputs, *(made if saving else ()), *map(case.new_state, _updated(case))]


def _forward(key: str, *arguments: Any) -> list[Tensor]:
    *flattened, lengths, group, saving = arguments
    mode, ranks = MODES[key], ranks_of(group)
    given = values, addresses, described = _described(_values(mode, mode.names, *flattened))
    call = ("pure forward", described, tuple(lengths), ranks, saving)
    forward: PreparedForward = mode.prepared.get(call) or remember(
        mode.prepared, call, PreparedForward(mode, given, lengths, ranks, saving=saving, pure=True)
    )
    results = forward.run(values, addresses)
    return [results[name] for name in _result_names(forward.case, saving)]


def _checkpointed_forward(key: str, *arguments: Any) -> list[Tensor]:
    """A compiled graph may run inside an eager checkpoint, of which it knows nothing.

    A rule that reads the state that it updates would then get a wrong gradient.
    """
    tensors, present, *others, compiled = arguments
    mode = MODES[key]
    if not (compiled and mode.reads_what_it_updates and may_be_checkpointed()):
        return _forward(key, *arguments[:-1])
    given = dict(zip(compress(mode.names, present), tensors, strict=True))
    state = {name: given[name] for name in mode.trace.updates if name in given}
    earlier = recomputed_state(f"compiled {key}", list(state.values()))
    if earlier is None:
        return _forward(key, *arguments[:-1])
    replayed = given | dict(zip(state, earlier, strict=True))
    results = _forward(key, list(replayed.values()), present, *others)
    updated = _updated(_case(mode, given, *others[1:3]))
    for name, new in zip(reversed(updated), reversed(results), strict=False):
        new.copy_(state[name])
    return results


def _fake_forward(key: str, *arguments: Any) -> list[Tensor]:
    *flattened, lengths, group, saving, _ = arguments
    values = _values(MODES[key], MODES[key].names, *flattened)
    case = _case(MODES[key], values, lengths, group)
    forms = case.forward_call(forms_of(values), {}, saving, pure=True).forms
    return [
        values[name].clone() if name in case.copied else allocate(forms[name], case.device)
        for name in _result_names(case, saving)
    ]


def _encoded(case: PreparedCase) -> list[int]:
    """The forms of the forward's inputs, which need not be among the tensors that are kept."""
    code: list[int] = []
    for form in map(case.setting.forms.get, case.mode.trace.inputs):
        if form is None:
            code.append(_ABSENT)
        else:
            code += [_DTYPES.index(form.dtype), len(form.shape), *form.shape, *form.strides]
    return code


def _decoded_case(
    mode: Mode, code: Iterator[int], lengths: list[int], device: torch.device, group: str | None
) -> PreparedCase:
    forms = {}
    for name in mode.trace.inputs:
        if (dtype := next(code)) != _ABSENT:
            rank = next(code)
            forms[name] = Form(tuple(islice(code, rank)), tuple(islice(code, rank)), _DTYPES[dtype])
    return PreparedCase(mode, forms, lengths, device, ranks_of(group))


def _backward(key: str, *arguments: Any) -> list[Tensor]:
    *flattened, lengths, group, forms, wanted = arguments
    mode, device = MODES[key], flattened[0][0].device
    call = ("pure backward", tuple(forms), tuple(lengths), ranks_of(group), device)
    case: PreparedCase = mode.prepared.get(call) or remember(
        mode.prepared, call, _decoded_case(mode, iter(forms), lengths, device, group)
    )
    given = _described(_values(mode, case.backward_names, *flattened))
    return case.gradients(tuple(compress(mode.names, wanted)), given, {})


def _fake_backward(key: str, *arguments: Any) -> list[Tensor]:
    *flattened, lengths, group, forms, wanted = arguments
    mode, device = MODES[key], flattened[0][0].device
    case = _decoded_case(mode, iter(forms), lengths, device, group)
    given = case.backward_forms(_values(mode, case.backward_names, *flattened))
    wrt = tuple(compress(mode.names, wanted))
    results = case.setting.backward(wrt, given, {}, {}).forms
    return [allocate(results[case.setting.passes.gradient_names[name]], device) for name in wrt]


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    key, tensors, present, numbers, lengths, group, saving, _ = inputs
    mode = MODES[key]
    values = _values(mode, mode.names, tensors, present, numbers)
    case = _case(mode, values, lengths, group)
    wanted = [getattr(values.get(name), "requires_grad", False) for name in mode.names]
    if not saving:
        raise BackendError("this graph was traced without gradients: trace it again with them")
    values |= zip(_result_names(case, saving), output, strict=True)
    kept = [name for name in case.backward_names if isinstance(values.get(name), Tensor)]
    ctx.save_for_backward(*(values[name] for name in kept))
    ctx.mark_non_differentiable(*output[len(case.outputs) :])
    ctx.state = case, kept, wanted, present, numbers, lengths, group


def _differentiate(ctx: Any, cotangents: list[Tensor]) -> tuple[Any, ...]:
    case, kept, wanted, present, numbers, lengths, group = ctx.state
    mode, names = case.mode, (*case.floats, *kept, *case.cotangents)
    values = dict(zip(names, (*numbers, *ctx.saved_tensors, *cotangents), strict=False))
    if torch.is_grad_enabled():
        found = case.differentiable_gradients(tuple(compress(mode.names, wanted)), values, {})
    else:
        arguments = _flattened(mode, case.backward_names, values)
        found = torch.ops.bngraph.backward(*arguments, lengths, group, _encoded(case), wanted)
    remaining = iter(found)
    gradients = [next(remaining) if needed else None for needed in compress(wanted, present)]
    # PyTorch takes an empty list for one of tensors, and wants one back.
    return None, gradients, None, None if numbers else [], None if lengths else [], None, None, None


def _register(name: str, own_arguments: str, real: Any, fake: Any) -> Any:
    shared = "str mode, Tensor[] tensors, bool[] present, float[] numbers, SymInt[] lengths"
    schema = f"({shared}, str? group, {own_arguments}) -> Tensor[]"
    operator = torch.library.custom_op(f"bngraph::{name}", real, mutates_args=(), schema=schema)
    operator.register_fake(fake)
    return operator


_FORWARD = _register("forward", "bool saving, bool compiled", _checkpointed_forward, _fake_forward)
_FORWARD.register_autograd(_differentiate, setup_context=_setup_context)
_BACKWARD = _register("backward", "SymInt[] forms, bool[] wanted", _backward, _fake_backward)
