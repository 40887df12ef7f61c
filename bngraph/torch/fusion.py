"""Finds batch norm + ReLU and batch norm + add + ReLU in a module's forward, and fuses them."""

import operator
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as stock
from torch.nn.modules.conv import _ConvNd

from bngraph.torch.guards import Guard, is_quiet, look_up
from bngraph.torch.layers import BatchNorm, normalize
from bngraph.torch.recording import ForwardRecording
from bngraph.torch.steps import AttributeRead, RecordedStep, Unrecordable, as_function, leaves
from bngraph.torch.subclassing import ORIGINALS, Converted, blend, class_of, set_class

_RELUS = (stock.relu, torch.relu, torch.relu_, "relu", "relu_")
_ADDS = (operator.add, torch.add, "add")
_ADDS_IN_PLACE = (operator.iadd, "add_")


class FusedForward(NamedTuple):
    arity: int
    guards: tuple[Guard, ...]
    function: Callable[..., Any]

    def holds(self, module: nn.Module) -> bool:
        return all(test(look_up(module, path), expected) for path, test, expected in self.guards)


class _Forwards:
    """Generated functions cannot be pickled, so a copy is empty, and its module traces again."""

    def __init__(self, *each: FusedForward) -> None:
        self.each = each

    def __reduce__(self) -> tuple[Any, ...]:
        return _Forwards, ()


class Fused(Converted):
    """Runs a fused forward whose guards hold, and otherwise the forward that was written."""

    _fused_forwards = _Forwards()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        written = cls.forward

        # Trainers and exporters read a forward's signature.
        @wraps(written)
        def forward(self: Fused, *args: Any, **kwargs: Any) -> Any:
            if not kwargs and all(type(each) is Tensor for each in args):
                for fused in self._fused_forwards.each:
                    if fused.arity == len(args) and fused.holds(self):
                        return fused.function(self, *args)
            return written(self, *args, **kwargs)

        if "_blended" in vars(cls):
            cls.forward = forward

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        with suppress(Unrecordable):
            self._fused_forwards = _Forwards(*_fused_forwards(self))


def is_fusable(layer: object) -> bool:
    kind: Any = type(layer)
    plain = isinstance(layer, BatchNorm) and kind.forward is BatchNorm.forward
    return plain and kind.__call__ is nn.Module.__call__


def fuse(module: nn.Module) -> None:
    """Fuses what the module's own forward calls, or raises `Untraceable` and changes nothing."""
    if "forward" in vars(module):
        raise Unrecordable("the instance has a forward of its own")
    if type(module).__new__ is not object.__new__:
        raise Unrecordable("it makes its own class, as a torch.fx.GraphModule does")
    if found := _fused_forwards(module):
        if not isinstance(module, Fused):
            set_class(module, blend(Fused, class_of(module)))
        vars(module)["_fused_forwards"] = _Forwards(*found)


def _fused_forwards(module: nn.Module) -> tuple[FusedForward, ...]:
    """One for training and one for evaluation, if the forward tells them apart."""
    forward, found = ORIGINALS.get(class_of(module), class_of(module)).forward, []
    for training in (True, False):
        try:
            recording = ForwardRecording(module, forward, training)
        except Unrecordable:
            raise
        except Exception as error:
            raise Unrecordable(f"it raised {type(error).__name__} on stand-ins") from error
        if sum(_Matcher(recording).fuse_at(step) for step in list(recording.steps)):
            function = as_function(recording.steps, recording.returned)
            found.append(FusedForward(recording.arity, tuple(recording.guards), function))
        if not any(guard.path[-1:] == ("training",) for guard in recording.guards):
            break
    return tuple(found)


def _norm_relu(layer: BatchNorm, x: Tensor) -> Any:
    return normalize(layer, x, "relu")


def _norm_add_relu(layer: BatchNorm, x: Tensor, residual: Any, add: Callable[..., Tensor]) -> Any:
    if type(residual) is Tensor and residual.shape == x.shape and residual.dtype == x.dtype:
        return normalize(layer, x, "add_relu", residual)
    return torch.relu(add(normalize(layer, x), residual))


class _Matcher:
    def __init__(self, recording: ForwardRecording) -> None:
        self.recording, self.steps = recording, recording.steps

    def module_called(self, step: RecordedStep) -> Any:
        if isinstance(step.function, AttributeRead) and len(step.args) == 1 and not step.kwargs:
            return look_up(self.recording.module, step.function.path)
        return None

    def only_user(self, step: RecordedStep) -> RecordedStep | None:
        users = [other for other in self.steps for each in other.operands() if each is step]
        returned = any(each is step for each in leaves(self.recording.returned))
        return users[0] if len(users) == 1 and not returned else None

    def extend(self, chain: list[RecordedStep]) -> RecordedStep | None:
        """Takes the identities that follow `chain` into it, and returns the step after them."""
        while (user := self.only_user(chain[-1])) and type(self.module_called(user)) is nn.Identity:
            chain.append(user)
        return user

    def fuse_at(self, norm: RecordedStep) -> bool:
        if not is_fusable(self.module_called(norm)):
            return False
        chain, place = [norm], norm
        fused = RecordedStep(_norm_relu, (norm.function, *norm.args))
        user = self.extend(chain)
        if user and (added := self.residual(user, chain[-1])):
            if not self.can_wait(norm, chain, user):
                return False
            place, fused = user, RecordedStep(_norm_add_relu, (*fused.args, *added))
            chain.append(user)
            user = self.extend(chain)
        if not (user and self.is_relu(user, chain[-1])):
            return False
        for step in (*chain, user):
            if (module := self.module_called(step)) is not None:
                self.recording.guard(step.function.path, is_quiet, type(module))
        # The ReLU's step becomes the fused one, so that its users need not change.
        user.function, user.args, user.kwargs = fused.function, fused.args, {}
        self.steps.remove(user)
        self.steps.insert(self.steps.index(place), user)
        self.steps[:] = [step for step in self.steps if step not in chain]
        return True

    def is_relu(self, step: RecordedStep, operand: RecordedStep) -> bool:
        relu = step.function in _RELUS or type(self.module_called(step)) is nn.ReLU
        return relu and step.args[:1] == (operand,) and "out" not in step.kwargs

    def residual(self, step: RecordedStep, normalized: RecordedStep) -> tuple[Any, Any] | None:
        """What an addition adds, and how. Adding into the residual is no case for fusion."""
        if len(step.args) != 2 or step.kwargs or normalized not in step.args:
            return None
        first, second = step.args
        if step.function in _ADDS_IN_PLACE:
            return (second, operator.iadd) if first is normalized else None
        if step.function in _ADDS:
            return second if first is normalized else first, operator.add
        return None

    def can_wait(self, norm: RecordedStep, chain: list[RecordedStep], add: RecordedStep) -> bool:
        """Whether the norm can run at the addition: nothing before that touches it or its input."""
        steps = self.steps[self.steps.index(norm) : self.steps.index(add)]
        between = [step for step in steps if step not in chain]
        if not between:
            return True
        (source,), layer = norm.args, self.module_called(norm)
        fresh = isinstance(source, RecordedStep) and isinstance(
            self.module_called(source), _ConvNd | nn.Linear
        )
        touched = (
            look_up(self.recording.module, each.path)
            for step in between
            for each in step.operands()
            if isinstance(each, AttributeRead)
        )
        shared = any(layer in module.modules() for module in touched)
        return fresh and self.only_user(source) is norm and not shared
