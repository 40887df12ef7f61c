"""One call of a module, with each tensor under the name that a rule gives it."""

import inspect
import keyword
import re
from collections.abc import Mapping, Sequence
from copy import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bngraph.frontends.traces import Untraceable
from bngraph.graph.signature import RESERVED, Role
from bngraph.graph.trace import unused_name
from bngraph.torch.twins import attributes, changed_attribute, contents, twin

_TAKEN = {"bg", "math", "training", "y", *RESERVED, *keyword.kwlist}


class Slot(NamedTuple):
    """`place` is an argument's position or keyword, or else an attribute's path."""

    place: int | str
    is_argument: bool
    role: Role
    value: Any


class Example:
    def __init__(self, module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.module, self.args, self.kwargs = module, list(args), dict(kwargs)
        self.tensors: dict[str, Slot] = {}
        self.floats: dict[str, Slot] = {}
        parameters = inspect.signature(twin(module, {}).forward).parameters
        given: list[tuple[int | str, Any]] = [*enumerate(args), *kwargs.items()]
        for place, value in given:
            if isinstance(value, Tensor):
                wish = place if isinstance(place, str) else [*parameters, *["other"] * place][place]
                role: Role = "data" if value.is_floating_point() else "label"
                role = "mask" if value.dtype is torch.bool else role
                self._add(
                    self.tensors, wish if self.tensors else "x", Slot(place, True, role, value)
                )
        if not self.tensors or self.tensors["x"].role != "data":
            raise Untraceable("its first tensor is not one of floats")
        buffers = dict(module.named_buffers(remove_duplicate=False))
        for path, value in attributes(module):
            if isinstance(value, Tensor):
                role = "state" if path in buffers else "param"
                role = "mask" if value.dtype is torch.bool else role
                self._add(self.tensors, path, Slot(path, False, role, value))
            elif type(value) is float and ("." not in path or "eps" in path):
                self._add(self.floats, path, Slot(path, False, "data", value))

    def _add(self, slots: dict[str, Slot], wish: str, slot: Slot) -> None:
        name = re.sub(r"\W", "_", wish, flags=re.ASCII).strip("_")
        name = name if name[:1].isalpha() else f"m{name}"
        slots[unused_name(name, {*_TAKEN, *self.tensors, *self.floats})] = slot

    def call(self, values: Mapping[str, Any], training: bool | None) -> list[Tensor]:
        """The forward as it was written, on these tensors and floats, in this mode or its own."""
        slots = {**self.tensors, **self.floats}
        held = {str(slots[n].place): v for n, v in values.items() if not slots[n].is_argument}
        given = {slots[n].place: v for n, v in values.items() if slots[n].is_argument}
        lists = {p: copy(v) for p, v in attributes(self.module) if contents(v) is not None}
        # The forward gets copies of the buffers, so that it may as well assign new ones.
        buffers = {str(slots[n].place): v for n, v in values.items() if slots[n].role == "state"}
        layer = twin(self.module, lists | held | {p: v.clone() for p, v in buffers.items()})
        if training is not None:
            layer.train(training)
        before = {p: copy(v) if p in lists else v for p, v in attributes(layer)}
        args = [given.get(at, value) for at, value in enumerate(self.args)]
        returned = layer.forward(*args, **{k: given.get(k, v) for k, v in self.kwargs.items()})
        for path, new in attributes(layer):
            if path in buffers and (new is before[path] or _can_replace(new, buffers[path])):
                buffers[path].copy_(new)
                before[path] = new
        if changed := changed_attribute(before, layer):
            raise Untraceable(f"its forward sets the attribute {changed}")
        outputs = list(returned) if type(returned) is tuple and len(returned) > 1 else [returned]
        if not all(isinstance(each, Tensor) and each.is_floating_point() for each in outputs):
            raise Untraceable("it returns something other than tensors of floats")
        return outputs


def _can_replace(new: Any, buffer: Tensor) -> bool:
    is_alike = isinstance(new, Tensor) and (new.shape, new.dtype) == (buffer.shape, buffer.dtype)
    return is_alike and not new.requires_grad
