"""All that a call needs, worked out by the first call with the same shapes, strides and dtypes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias, TypeVar

import torch
from torch import Tensor
from torch.nn import Parameter

from bngraph.backends.execution import Runner, WriteGuard
from bngraph.backends.libraries.pytorch import TORCH_CPU
from bngraph.errors import ArrayError, BackendError, OptionError
from bngraph.schedule.arrays import (
    FLOATS,
    VECTOR_BYTES,
    Call,
    Form,
    Storage,
    contiguous,
    storage_of,
)
from bngraph.schedule.sharding_setting import ShardedSetting
from bngraph.torch import composite
from bngraph.torch.collectives import Ranks, ShardedRunner
from bngraph.torch.modes import Mode
from bngraph.torch.runners import form_of, runner_for

PLAIN_TENSORS = (Tensor, Parameter)
_REMEMBERED_CALLS = 512
_Prepared = TypeVar("_Prepared")


# A call's values, less those that are `None`; its tensors' addresses; and a key, which is equal
# for calls that can share all that is prepared.
Described: TypeAlias = tuple[dict[str, Any], dict[str, int], tuple[Any, ...]]


def describe(arguments: Iterable[tuple[str, Any]]) -> Described | None:
    """`None` unless every tensor is an ordinary one, with memory of its own."""
    values, addresses = {}, {}
    key: list[Any] = []
    for name, value in arguments:
        kind = type(value)
        if kind is Parameter or kind is Tensor:
            try:
                addresses[name] = address = value.data_ptr()
                key += name, value.shape, value.stride(), value.dtype, value.device
            except RuntimeError:
                return None
            if value.is_neg() or (not address and value.numel()):
                return None
            key += address % VECTOR_BYTES, value.requires_grad
        elif kind is not float:
            if value is None:
                continue
            return None
        values[name] = value
    return values, addresses, tuple(key)


def remember(cache: dict[Any, _Prepared], key: Any, prepared: _Prepared) -> _Prepared:
    if len(cache) >= _REMEMBERED_CALLS:
        cache.clear()
    return cache.setdefault(key, prepared)


def forms_of(values: Mapping[str, Any]) -> dict[str, Form]:
    return {name: form_of(value) for name, value in values.items() if isinstance(value, Tensor)}


def checked_device(mode: Mode, values: Mapping[str, Any]) -> torch.device:
    """Makes the checks that forms cannot, and returns the device of all the tensors."""
    trace, first = mode.trace, mode.trace.signature.first.name
    for name in (first, *values):
        value = values.get(name)
        if not isinstance(value, Tensor):
            if name in trace.inputs:
                raise ArrayError(f"{name} is a {type(value).__name__}: pass a tensor")
            continue
        if value.device != values[first].device:
            raise ArrayError(
                f"{name} is on {value.device}, but {first} is on {values[first].device}: move "
                "them to one device"
            )
        if value.layout is not torch.strided or value.is_nested:
            raise ArrayError(f"{name} is a sparse or nested tensor: pass a dense one")
        if name in trace.floats and (value.dim() or form_of(value).dtype not in FLOATS):
            raise OptionError(f"{name} must be a number or a 0-d tensor of floats, not {value!r}")
        if value.requires_grad and torch.is_grad_enabled() and name not in trace.differentiable:
            raise ArrayError(
                f"{name} requires a gradient, but {trace.name} has none for it: detach it, or "
                "declare it with bg.param"
            )
    device: torch.device = values[first].device
    return device


def refuse_when_sharded(ranks: object, what: str) -> None:
    if ranks is not None:
        raise BackendError(
            f"a layer that is synchronised over ranks does not support {what}: use one that is not"
        )


class Case:
    """One mode at the forms of its inputs, which may be symbolic until a runner is asked for."""

    def __init__(
        self,
        mode: Mode,
        forms: Mapping[str, Form],
        lengths: Sequence[int],
        device: torch.device,
        ranks: Ranks | None,
    ) -> None:
        self.mode, self.device, self.ranks = mode, device, ranks
        self.setting = mode.setting(forms, lengths, ranks is not None)
        passes, trace = self.setting.passes, mode.trace
        self.outputs = tuple(passes.output_names.values())
        self.cotangents = tuple(node.attr for node in trace.cotangents.values())
        again = [] if ranks else composite.needed_again(passes)
        # The tensors that the backward is given, and the state among them, which is copied.
        self.kept = tuple(name for name in (*passes.saved, *again) if name not in trace.floats)
        self.copied = tuple(name for name in again if mode.names.index(name) in mode.state_slots)
        self.floats = tuple(trace.floats)
        self.backward_names = self.kept + self.floats + self.cotangents
        self._backwards: dict[Any, tuple[Runner, list[str]]] = {}

    def new_state(self, name: str) -> str:
        return f"#new_{name}"

    def forward_call(
        self, forms: Mapping[str, Form], addresses: Mapping[str, int], saving: bool, pure: bool
    ) -> Call:
        """A `pure` call overwrites nothing and packs no mask, so its forms need no plan."""
        call = self.setting.forward(forms, addresses, saving, pack=not pure)
        if not pure:
            return call
        results, storage, allocated = [], dict(call.storage), dict(call.forms)
        for result in call.program.results:
            if result.name in call.program.given:
                old, new = forms[result.name], self.new_state(result.name)
                allocated[new] = contiguous(old.shape, old.dtype)
                pattern = self.setting.patterns[result.name]
                storage[new] = storage_of(allocated[new], pattern, call.lengths)
                result = replace(result, name=new)
            results.append(result)
        program = replace(call.program, results=tuple(results))
        return replace(call, program=program, storage=storage, forms=allocated)

    def runner(self, call: Call, *, backward: bool) -> Runner:
        if self.ranks and isinstance(self.setting, ShardedSetting):
            return ShardedRunner(self.setting, call, self.device, self.ranks, backward=backward)
        return runner_for(call, self.device)

    def gradients(
        self, wrt: tuple[str, ...], given: Described, packed: Mapping[str, Storage]
    ) -> list[Tensor]:
        values, addresses, key = given
        runner, names = self._backwards.get((wrt, key)) or remember(
            self._backwards, (wrt, key), self._prepare_backward(wrt, given, packed)
        )
        results = runner(values, addresses)
        return [results[name] for name in names]

    def _prepare_backward(
        self, wrt: tuple[str, ...], given: Described, packed: Mapping[str, Storage]
    ) -> tuple[Runner, list[str]]:
        values, addresses, _ = given
        call = self.setting.backward(wrt, self.backward_forms(values), addresses, packed)
        names = [self.setting.passes.gradient_names[name] for name in wrt]
        return self.runner(call, backward=True), names

    def backward_forms(self, values: Mapping[str, Any]) -> dict[str, Form]:
        read = {*self.setting.passes.saved, *self.cotangents}
        return {name: form for name, form in forms_of(values).items() if name in read}


class Forward:
    """A forward that is ready to run. `wrt` names the inputs that need a gradient."""

    def __init__(
        self,
        mode: Mode,
        given: Described,
        lengths: Sequence[int],
        ranks: Ranks | None,
        *,
        saving: bool,
        pure: bool = False,
    ) -> None:
        values, addresses, _ = given
        forms = forms_of(values)
        self.case = case = Case(mode, forms, lengths, checked_device(mode, values), ranks)
        gradients = case.setting.passes.gradient_names
        self.wrt = tuple(name for name in gradients if saving and values[name].requires_grad)
        self.saving = saving if pure else bool(self.wrt)
        call = case.forward_call(forms, addresses, self.saving, pure)
        self.runner = case.runner(call, backward=False)
        written = () if pure else case.setting.passes.updates
        self.guard = WriteGuard({name: name for name in written}, forms) if written else None

    def __call__(self, values: dict[str, Any], addresses: Mapping[str, int]) -> dict[str, Any]:
        """Returns `values` with the results added."""
        if self.guard:
            self.guard.check(TORCH_CPU, values, addresses)
        if self.saving and self.case.copied:
            copies = {name: values[name].clone() for name in self.case.copied}
            return values | self.runner(values, addresses) | copies
        values |= self.runner(values, addresses)
        return values
