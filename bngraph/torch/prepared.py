"""All that a call needs, worked out by the first call with the same shapes, strides and dtypes."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nn import Parameter

from bngraph.backends.fallback import Stepwise
from bngraph.backends.interface import Library, Runner
from bngraph.backends.libraries.pytorch import TORCH_CPU, layer_library
from bngraph.backends.operations.runner import form_of
from bngraph.backends.table import use_backend
from bngraph.errors import ArrayError, BackendError, OptionError
from bngraph.graph.node import walk
from bngraph.runtime.specialization import Specialization
from bngraph.schedule.arrays import (
    FLOATS,
    VECTOR_BYTES,
    Call,
    Form,
    Storage,
)
from bngraph.schedule.sharding_setting import ShardedSetting
from bngraph.schedule.thrift import Thrift
from bngraph.support.memo import picker, remember
from bngraph.torch import composite
from bngraph.torch.collectives import Ranks, ShardedRunner, ShardedSpace
from bngraph.torch.modes import Mode
from bngraph.torch.recent import Recogniser

PLAIN_TENSORS = (Tensor, Parameter)


# A call's values, less those that are `None`; its tensors' addresses; and a key, which is equal
# for calls that can share all that is prepared.
Described: TypeAlias = tuple[dict[str, Any], dict[str, int], tuple[Any, ...]]


def describe(arguments: Iterable[tuple[str, Any]]) -> Described | None:
    """`None` unless every tensor is an ordinary one, with memory of its own."""
    values, addresses = {}, {}
    key: list[Any] = [use_backend.chosen]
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


class PreparedCase(Specialization):
    """Adds what autograd needs: the tensors to keep, and the ranks to meet."""

    def __init__(
        self,
        mode: Mode,
        forms: Mapping[str, Form],
        lengths: Sequence[int],
        device: torch.device,
        ranks: Ranks | None,
        thrift: Thrift | None = None,
    ) -> None:
        self.mode, self.device, self.ranks = mode, device, ranks
        super().__init__(mode.setting(forms, lengths, ranks is not None, thrift))
        passes, trace = self.setting.passes, mode.trace
        self.outputs = tuple(passes.output_names.values())
        self.cotangents = tuple(node.attr for node in trace.cotangents.values())
        read = (node.attr for node in walk(trace.outputs.values()) if node.op == "input")
        whole = [name for name in read if name in forms and name not in passes.saved]
        again = [n for n in whole if n in trace.inputs] if ranks else composite.needed_again(passes)
        # The tensors that the backward is given, and the state among them, which is copied.
        self.kept = tuple(name for name in (*passes.saved, *again) if name not in trace.floats)
        self.copied = tuple(name for name in again if mode.names.index(name) in mode.state_slots)
        self.floats = tuple(trace.floats)
        self.backward_names = self.kept + self.floats + self.cotangents
        self.pick_outputs, self.pick_kept, self.pick_floats = map(
            picker, (self.outputs, self.kept, self.floats)
        )

    def runner(self, call: Call, library: Library, *, backward: bool) -> Runner:
        make = partial(super().runner, library=library, backward=backward)
        if self.ranks and isinstance(self.setting, ShardedSetting):
            return ShardedRunner(self.setting, call, make, self.ranks, backward=backward)
        return make(call)

    def gradients(
        self, wrt: tuple[str, ...], given: Described, packed: Mapping[str, Storage]
    ) -> list[Tensor]:
        values, addresses, key = given
        ready = self.backwards.get((wrt, key))
        if ready is None:
            forms, library = self.backward_forms(values), layer_library(self.device)
            ready = self.backward(library, wrt, forms, addresses, packed)
            remember(self.backwards, (wrt, key), ready)
        results, names = ready(values, addresses), self.setting.passes.gradient_names
        return [results[names[name]] for name in wrt]

    def differentiable_gradients(
        self, wrt: tuple[str, ...], values: Mapping[str, Any], packed: Mapping[str, Storage]
    ) -> Sequence[Tensor]:
        """Over several ranks, autograd differentiates the forward again, collectives included."""
        if not (self.ranks and self.mode.batch_axis):
            return composite.backward(self.setting, wrt, values, packed)
        lengths, dtype = self.setting.binding.lengths, self.setting.dtype
        space = ShardedSpace(
            lengths, dtype, self.device, axis=self.mode.batch_axis, ranks=self.ranks
        )
        # A view of each, since one tensor may be given as two inputs.
        leaves = {name: values[name].view_as(values[name]) for name in wrt}
        outputs = composite.forward(self.setting, {**values, **leaves}, space)[0]
        cotangents = [values[name] for name in self.cotangents]
        return torch.autograd.grad(
            outputs, list(leaves.values()), cotangents, create_graph=True, materialize_grads=True
        )

    def backward_forms(self, values: Mapping[str, Any]) -> dict[str, Form]:
        read = {*self.setting.passes.saved, *self.cotangents}
        return {name: form for name, form in forms_of(values).items() if name in read}


class PreparedForward:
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
        drop_in: bool = False,
    ) -> None:
        values, addresses, _ = given
        forms = forms_of(values)
        device = checked_device(mode, values)
        library = layer_library(device)
        # A card is short of instructions, and has a bit for each gate. A tracer plans for itself.
        thrift = Thrift(True, drop_in) if library is TORCH_CPU and not pure else None
        self.case = case = PreparedCase(mode, forms, lengths, device, ranks, thrift)
        gradients = case.setting.passes.gradient_names
        self.wrt = tuple(name for name in gradients if saving and values[name].requires_grad)
        self.differentiable = picker(self.wrt)
        self.pick_gradients = picker([gradients[name] for name in self.wrt])
        self.recent_backwards: Sequence[tuple[Recogniser, Runner]] = ()
        self.saving = saving if pure else bool(self.wrt)
        self.ready = case.forward(library, forms, addresses, saving=self.saving, pure=pure)
        # Settled here, so that a checkpoint's second forward saves what its first one did.
        runner = self.ready.runner
        self.lacks_kernels = (
            isinstance(runner, Stepwise) and len(runner.ways) > 1 and runner.way == "operations"
        )

    def run(self, values: dict[str, Any], addresses: Mapping[str, int]) -> dict[str, Any]:
        """Returns `values` with the results added. The caller has checked what it overwrites."""
        if self.saving and self.case.copied:
            copies = {name: values[name].clone() for name in self.case.copied}
            return values | self.ready.runner(values, addresses) | copies
        values |= self.ready.runner(values, addresses)
        return values
