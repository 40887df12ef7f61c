"""A norm with a forward of its own, which is imported as a rule when it is first called."""

import warnings
from collections import deque
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial, wraps
from operator import attrgetter
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from bngraph.errors import ArrayError, OptionError, ShapeError
from bngraph.frontends.traces import Untraceable
from bngraph.graph.formulas import formula
from bngraph.graph.node import Node
from bngraph.schedule.setting import passes_of
from bngraph.support.memo import remember
from bngraph.torch import functional
from bngraph.torch.activations import followed_by
from bngraph.torch.call_kinds import kind_of_call, memory_order
from bngraph.torch.composite import needed_again
from bngraph.torch.dispatch import is_plainly_eager, run
from bngraph.torch.example import Example
from bngraph.torch.guards import is_quiet
from bngraph.torch.import_checks import Checks, DimensionGroups, regrouped
from bngraph.torch.importing import import_call
from bngraph.torch.modes import Mode, mode_of
from bngraph.torch.recognition import (
    STOCK_NORMS,
    is_named_a_norm,
    names_in_forward,
)
from bngraph.torch.subclassing import CONVERTED, Converted, Notes
from bngraph.torch.twins import apart, attributes

_OURS = {getattr(nn.functional, name): getattr(functional, name) for name in STOCK_NORMS}


class ConversionWarning(UserWarning):
    """A part of a model that `convert` left as it was."""


@dataclass(frozen=True)
class _Plan:
    """How one kind of call runs. Without a `mode`, the module's own forward does."""

    notes: Notes
    # The floats that the rule has as constants, with their values.
    constants: Sequence[tuple[Any, float]]
    mode: Mode | None = None
    # For each of the mode's arguments: a position or a keyword, or else a getter.
    sources: Sequence[Any] = ()
    counter: Any = None
    dtypes: Sequence[torch.dtype] = ()
    # The order in memory that the module gives its result, where that is not the input's.
    order: Sequence[int] = ()
    calls_stock_norms: bool = False
    # Whether the module's callers are free to overwrite its input before the backward.
    releases_input: bool = False
    regrouping: DimensionGroups = ()
    is_contiguous: bool = False


class _Redirecting(TorchFunctionMode):
    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _OURS.get(function, function)(*args, **(kwargs or {}))


class ImportedLayer(Converted):
    """Tracers, compilers and transforms get the forward as it was written."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        written = cls.forward

        @wraps(written)
        def forward(self: ImportedLayer, *args: Any, **kwargs: Any) -> Any:
            plan = _plan_for(self, args, kwargs) if is_plainly_eager() else None
            if plan and (output := _run(self, plan, args, kwargs, None)) is not None:
                return output
            if plan and plan.calls_stock_norms:
                with _Redirecting():
                    return written(self, *args, **kwargs)
            return written(self, *args, **kwargs)

        if "_blended" in vars(cls):
            cls.forward = forward

    def activated(self, x: Tensor, activation: Node) -> Any:
        plan = _plan_for(self, (x,), {})
        return _run(self, plan, (x,), {}, activation) if plan and len(plan.dtypes) == 1 else None


_plans: dict[Hashable, deque[_Plan]] = {}
_MOST_PLANS = 64
# An import takes as long as thousands of calls, so one layer may cause only so many.
_MOST_IMPORTS = 16
_imports: WeakKeyDictionary[nn.Module, int] = WeakKeyDictionary()
_UNUSUAL = Notes(left="runs its own forward, as it met a tensor subclass or an opaque setting")
_HOOKED = Notes(left="runs its own forward, as a module inside it has a hook")
_RESTLESS = Notes(left="runs its own forward, as its settings keep changing")


def _warn(layer: nn.Module, notes: Notes) -> None:
    if notes.left and is_named_a_norm(layer):
        warnings.warn(f"{type(layer).__name__} {notes.left}", ConversionWarning, stacklevel=3)


def _plan_for(layer: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> _Plan | None:
    """`None` for a call that is too unusual to look at, as with a hook on a child."""
    children = [each for each in layer.modules() if each is not layer] if layer._modules else []
    autocasts = _autocasts() if torch._C._is_any_autocast_enabled() else {}
    try:
        key = kind_of_call(layer, children, args, kwargs), *autocasts.items()
        plans = _plans.get(key) or remember(_plans, key, deque(maxlen=_MOST_PLANS))
    except TypeError:
        layer.__dict__[CONVERTED] = _UNUSUAL
        return None
    if not all(is_quiet(child, type(child)) for child in children):
        layer.__dict__[CONVERTED] = _HOOKED
        return None
    plan = next((p for p in plans if all(get(layer) == value for get, value in p.constants)), None)
    if plan is None:
        _imports[layer] = count = _imports.get(layer, 0) + 1
        if count > _MOST_IMPORTS:
            layer.__dict__[CONVERTED] = _RESTLESS
            if count == _MOST_IMPORTS + 1:
                _warn(layer, _RESTLESS)
            return None
        plans.appendleft(plan := apart(partial(_new_plan, layer, args, kwargs, autocasts)))
        _warn(layer, plan.notes)
    layer.__dict__[CONVERTED] = plan.notes
    return plan


def _autocasts() -> dict[str, torch.dtype]:
    enabled = filter(torch.is_autocast_enabled, ("cpu", "cuda"))
    return {device: torch.get_autocast_dtype(device) for device in enabled}


def _new_plan(
    layer: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any],
    autocasts: Mapping[str, torch.dtype],
) -> _Plan:  # fmt: skip
    floats = {path: value for path, value in attributes(layer) if type(value) is float}
    try:
        example = Example(layer, args, kwargs)
        imported = import_call(example, [None])
        x, outputs = _small_call(example, imported.checks.shapes, autocasts)
    except (Untraceable, Exception) as cause:
        constants = [(attrgetter(path), value) for path, value in floats.items()]
        if called := sorted(names_in_forward(layer).intersection(STOCK_NORMS)):
            return _Plan(
                Notes(f"{', '.join(called)}, inside its own forward"), (), calls_stock_norms=True
            )
        return _Plan(Notes(left=f"runs its own forward, as {cause}"), constants)
    mode, slots = mode_of(imported.rule, {}), {**example.tensors, **example.floats}
    symbols = {example.floats[name].place for name in mode.trace.floats}
    is_like_x = outputs[0].shape == x.shape and not imported.checks.regrouping
    order = memory_order(outputs[0]) if is_like_x else ()
    return _Plan(
        Notes(", ".join(formula(node, {}) for node in mode.trace.outputs.values())),
        [(attrgetter(path), value) for path, value in floats.items() if path not in symbols],
        mode,
        [
            s.place if s.is_argument else attrgetter(str(s.place))
            for s in map(slots.__getitem__, mode.names)
        ],
        imported.counter and attrgetter(str(slots[imported.counter].place)),
        [each.dtype for each in outputs],
        order if order and not x.permute(order).is_contiguous() else (),
        releases_input=not _saves_input(example, imported.checks),
        regrouping=imported.checks.regrouping,
        is_contiguous=outputs[0].is_contiguous(),
    )


def _saves_input(example: Example, checks: Checks) -> bool:
    """In float32, where no cast makes a copy, and where the model's code must work too."""
    tensors, saved = checks.tensors(checks.shapes, torch.float32, torch.float32), set()
    for name, slot in example.tensors.items():
        tensors[name].requires_grad_(slot.role in ("data", "param"))

    def note(tensor: Tensor) -> None:
        saved.add(tensor.untyped_storage().data_ptr())

    hooks = torch.autograd.graph.saved_tensors_hooks(note, lambda kept: kept)
    with suppress(Exception, Untraceable), hooks:
        example.call(tensors, None)
    return tensors["x"].untyped_storage().data_ptr() in saved


def _small_call(
    example: Example, shapes: Mapping[str, list[int]], autocasts: Mapping[str, torch.dtype]
) -> tuple[Tensor, list[Tensor]]:
    """The module itself shows the dtypes and the strides that its callers count on."""
    tensors = {}
    for name, slot in example.tensors.items():
        like = {"dtype": slot.value.dtype, "device": slot.value.device}
        empty = torch.empty_permuted(shapes[name], memory_order(slot.value), **like)
        tensors[name] = empty.fill_(1)
    device = tensors["x"].device.type
    with torch.autocast(device, autocasts.get(device), device in autocasts):
        return tensors["x"], example.call(tensors, None)


def _will_save_input(mode: Mode, arguments: Sequence[Any]) -> bool:
    wanted = torch.is_grad_enabled() and any(getattr(a, "requires_grad", False) for a in arguments)
    return wanted and _backward_reads_input(mode)


@cache
def _backward_reads_input(mode: Mode) -> bool:
    passes = passes_of(mode.trace, frozenset())
    return "x" in (*passes.saved, *needed_again(passes))


def _run(
    layer: nn.Module, plan: _Plan, args: Sequence[Any], kwargs: Mapping[str, Any], then: Node | None
) -> Any:
    if plan.mode is None:
        return None
    mode = followed_by(plan.mode, then)
    x, *others = (
        each(layer) if callable(each) else args[each] if type(each) is int else kwargs[each]
        for each in plan.sources
    )
    if plan.order:
        x = x.permute(plan.order).contiguous().permute([*map(plan.order.index, range(x.dim()))])
    elif (plan.releases_input or x.is_inference()) and _will_save_input(mode, (x, *others)):
        x = x.clone()
    counter = plan.counter(layer) if plan.counter else None
    try:
        outputs = run(mode, (x, *others), (), None, counter, optional=True)
    except (ArrayError, OptionError, ShapeError):
        return None
    if plan.regrouping:
        y = regrouped(outputs[0], plan.regrouping)
        outputs = [y.contiguous() if plan.is_contiguous else y]
    cast = [
        y if y.dtype is dtype else y.to(dtype)
        for y, dtype in zip(outputs, plan.dtypes, strict=True)
    ]
    return tuple(cast) if len(cast) > 1 else cast[0]
