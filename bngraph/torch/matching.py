"""Finds the norms in a recorded forward that an activation follows, and runs such a pair."""

import operator
from collections import defaultdict
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

from bngraph.torch import timm_layers
from bngraph.torch.activations import activation_of
from bngraph.torch.guards import is_quiet, look_up
from bngraph.torch.imported_layers import ImportedLayer
from bngraph.torch.layers import BatchNorm, normalize
from bngraph.torch.recording import ForwardRecording
from bngraph.torch.steps import AttributeRead, RecordedStep, is_constant, leaves
from bngraph.torch.subclassing import Converted

_ADDS = (operator.add, torch.add, "add")
_ADDS_IN_PLACE = (operator.iadd, "add_")
_MOVES = ("transpose", "permute", "movedim", "contiguous", "flatten", "squeeze", "unsqueeze")


def is_fusable(layer: object) -> bool:
    """Whether `activated` stands for the forward that the layer really has."""
    kind: Any = type(layer)
    return isinstance(layer, Converted) and _has_its_own_forward(kind)


@cache
def _has_its_own_forward(kind: Any) -> bool:
    owner = next(each for each in kind.__mro__ if "activated" in vars(each))
    written = next(each for each in kind.__mro__ if "forward" in vars(each))
    # timm's layer and group norms only call ours, and an imported forward is set on each blend.
    is_same = (
        written in (owner, timm_layers.LayerNorm, timm_layers.GroupNorm) or owner is ImportedLayer
    )
    return owner is not Converted and is_same and kind.__call__ is nn.Module.__call__


def name_of(callee: Any) -> str:
    return callee if isinstance(callee, str) else getattr(callee, "__name__", type(callee).__name__)


def _apply(callee: Any, value: Tensor, *args: Any, **kwargs: Any) -> Any:
    function = getattr(Tensor, callee) if isinstance(callee, str) else callee
    return function(value, *args, **kwargs)


def norm_then(callee: Any, norm: Any, x: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`callee(norm(x), ...)`, as one rule if both are what they seem."""
    is_plain = type(x) is Tensor and is_fusable(norm) and is_quiet(norm, type(norm))
    activation = activation_of(callee, args, kwargs) if is_plain else None
    output = norm.activated(x, activation) if activation else None
    return _apply(callee, norm(x), *args, **kwargs) if output is None else output


def _norm_add_then(
    residual: Any, add: Callable[..., Tensor], callee: Any, norm: BatchNorm, x: Tensor, /,
    *args: Any, **kwargs: Any,
) -> Any:  # fmt: skip
    is_alike = type(residual) is Tensor and residual.shape == x.shape and residual.dtype == x.dtype
    activation = activation_of(callee, args, kwargs) if is_alike else None
    output = normalize(norm, x, activation, residual) if activation else None
    return _apply(callee, add(norm(x), residual), *args, **kwargs) if output is None else output


class Matcher:
    """`steps` are the recording's, once fused. `fused` says with what, by each norm's path."""

    def __init__(self, recording: ForwardRecording) -> None:
        self.recording, self.fused = recording, dict[tuple[str, ...], str]()
        self._places = {step: at for at, step in enumerate(recording.steps)}
        self._slots: list[RecordedStep | None] = list(recording.steps)
        self._users: dict[RecordedStep, list[RecordedStep | None]] = defaultdict(list)
        uses = [(user, each) for user in recording.steps for each in user.operands()]
        for user, each in [*uses, *((None, each) for each in leaves(recording.returned))]:
            if isinstance(each, RecordedStep):
                self._users[each].append(user)
        for step in recording.steps:
            if self._slots[self._places[step]] is step and is_fusable(self._module_called(step)):
                self._fuse_at(step)
        self.steps = [step for step in self._slots if step]

    def _module_called(self, step: RecordedStep) -> Any:
        if isinstance(step.function, AttributeRead) and len(step.args) == 1 and not step.kwargs:
            return look_up(self.recording.module, step.function.path)
        return None

    def _only_user(self, step: RecordedStep) -> RecordedStep | None:
        return self._users[step][0] if len(self._users[step]) == 1 else None

    def _extend(self, chain: list[RecordedStep]) -> RecordedStep | None:
        """Takes the identities that follow `chain` into it, and returns the step after them."""
        while (user := self._only_user(chain[-1])) and type(
            self._module_called(user)
        ) is nn.Identity:
            chain.append(user)
        return user

    def _fuse_at(self, norm: RecordedStep) -> None:
        chain, place, added = [norm], norm, None
        user = self._extend(chain)
        if user and isinstance(self._module_called(norm), BatchNorm):
            added = _residual(user, chain[-1])
        if user and added:
            if not self._can_wait(norm, chain, user):
                return
            chain.append(place := user)
            user = self._extend(chain)
        last = chain[-1]
        while user and not added and _only_moves(user, last):
            last, user = user, self._only_user(user)
        if user is None or user.args[:1] != (last,):
            return
        module = self._module_called(user)
        callee = user.function if module is None else module
        if not activation_of(callee, user.args[1:], user.kwargs):
            return
        for step in (*chain, user):
            if (called := self._module_called(step)) is not None:
                self.recording.guard(step.function.path, is_quiet, type(called))
            self._slots[self._places[step]] = None
        self.fused[norm.function.path] = "add, " * bool(added) + name_of(callee)
        if last is not chain[-1]:
            # An activation can as well come before a transposition. Its own step is then idle.
            end = chain[-1]
            end.args, end.kwargs = (
                (user.function, norm.function, *norm.args, *user.args[1:]),
                user.kwargs,
            )
            end.function = norm_then
            user.function, user.args, user.kwargs = _unchanged, (last,), {}
            self._slots[self._places[norm]], self._slots[self._places[user]] = end, user
            return
        # The activation's step becomes the fused one, so that its users need not change.
        user.args = (*(added or ()), user.function, norm.function, *norm.args, *user.args[1:])
        user.function = _norm_add_then if added else norm_then
        self._places[user] = self._places[place]
        self._slots[self._places[place]] = user

    def _can_wait(self, norm: RecordedStep, chain: list[RecordedStep], add: RecordedStep) -> bool:
        """Whether the norm can run at the addition: nothing before that touches it or its input."""
        steps = self._slots[self._places[norm] : self._places[add]]
        between = [step for step in steps if step and step not in chain]
        if not between:
            return True
        (source,), layer = norm.args, self._module_called(norm)
        fresh = isinstance(source, RecordedStep) and isinstance(
            self._module_called(source), _ConvNd | nn.Linear
        )
        touched = (
            look_up(self.recording.module, each.path)
            for step in between
            for each in step.operands()
            if isinstance(each, AttributeRead)
        )
        shared = any(layer in module.modules() for module in touched)
        return fresh and self._only_user(source) is norm and not shared


def _only_moves(step: RecordedStep, value: RecordedStep) -> bool:
    is_move = step.function in _MOVES and step.args[:1] == (value,)
    return is_move and is_constant((*step.args[1:], *step.kwargs.values()))


def _unchanged(value: Any) -> Any:
    return value


def _residual(step: RecordedStep, normalized: RecordedStep) -> tuple[Any, Any] | None:
    """What an addition adds, and how. Adding into the residual is no case for fusion."""
    if len(step.args) != 2 or step.kwargs or normalized not in step.args:
        return None
    first, second = step.args
    if step.function in _ADDS_IN_PLACE:
        return (second, operator.iadd) if first is normalized else None
    if step.function in _ADDS:
        return second if first is normalized else first, operator.add
    return None
