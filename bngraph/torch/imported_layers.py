"""A norm with a forward of its own, which is imported as a rule when it is first called."""

import warnings
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, wraps
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from bngraph.errors import ArrayError, OptionError, ShapeError
from bngraph.frontends.traces import Untraceable
from bngraph.graph.formulas import formula
from bngraph.graph.node import Node
from bngraph.support.memo import remember
from bngraph.torch import functional
from bngraph.torch.activations import followed_by
from bngraph.torch.dispatch import is_plainly_eager, run
from bngraph.torch.example import Example
from bngraph.torch.guards import is_quiet
from bngraph.torch.importing import import_call
from bngraph.torch.modes import Mode, mode_of
from bngraph.torch.prepared import PLAIN_TENSORS
from bngraph.torch.recognition import STOCK_NORMS, is_named_a_norm, names_in_forward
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


def _memory_order(tensor: Tensor) -> tuple[int, ...]:
    strides = tensor.stride()
    return tuple(sorted(range(len(strides)), key=lambda at: -strides[at]))


def _kind_of(value: Any, is_argument: bool) -> Any:
    """All that may change the rule. An attribute that is a float is looked at later."""
    if isinstance(value, Tensor):
        if type(value) not in PLAIN_TENSORS or value.is_nested or value.layout is not torch.strided:
            raise TypeError
        lengths = tuple(min(n, 2) for n in value.shape) if is_argument else value.shape
        return lengths, value.dtype, value.device, is_argument and _memory_order(value)
    if type(value) in (list, tuple):
        return tuple(_kind_of(item, True) for item in value)
    return float if type(value) is float and not is_argument else (type(value), value)


_plans: dict[Hashable, list[_Plan]] = {}
_MOST_PLANS = 8


def _plan_for(layer: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> _Plan | None:
    """`None` for a call that is too unusual to look at, as with a hook on a child."""
    children = [each for each in layer.modules() if each is not layer] if layer._modules else []
    autocasts = _autocasts() if torch._C._is_any_autocast_enabled() else {}
    try:
        key: Any = (
            type(layer), *map(type, children), *kwargs,
            *(_kind_of(value, True) for value in (*args, *kwargs.values())),
            *((path, _kind_of(value, False)) for path, value in attributes(layer)),
            *autocasts.items(),
        )  # fmt: skip
        plans = _plans.get(key) or remember(_plans, key, [])
    except TypeError:
        return None
    if not all(is_quiet(child, type(child)) for child in children):
        return None
    plan = next((p for p in plans if all(get(layer) == value for get, value in p.constants)), None)
    if plan is None and len(plans) < _MOST_PLANS:
        plans.append(plan := apart(partial(_new_plan, layer, args, kwargs, autocasts)))
        if plan.notes.left and is_named_a_norm(layer):
            warnings.warn(
                f"{type(layer).__name__} {plan.notes.left}", ConversionWarning, stacklevel=2
            )
    if plan:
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
    order = _memory_order(outputs[0]) if outputs[0].shape == x.shape else ()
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
    )


def _small_call(
    example: Example, shapes: Mapping[str, list[int]], autocasts: Mapping[str, torch.dtype]
) -> tuple[Tensor, list[Tensor]]:
    """The module itself shows the dtypes and the strides that its callers count on."""
    tensors = {}
    for name, slot in example.tensors.items():
        like = {"dtype": slot.value.dtype, "device": slot.value.device}
        empty = torch.empty_permuted(shapes[name], _memory_order(slot.value), **like)
        tensors[name] = empty.fill_(1)
    device = tensors["x"].device.type
    with torch.autocast(device, autocasts.get(device), device in autocasts):
        return tensors["x"], example.call(tensors, None)


def _run(
    layer: nn.Module, plan: _Plan, args: Sequence[Any], kwargs: Mapping[str, Any], then: Node | None
) -> Any:
    if plan.mode is None:
        return None
    x, *others = (
        each(layer) if callable(each) else args[each] if type(each) is int else kwargs[each]
        for each in plan.sources
    )
    if plan.order:
        x = x.permute(plan.order).contiguous().permute([*map(plan.order.index, range(x.dim()))])
    counter = plan.counter(layer) if plan.counter else None
    try:
        outputs = run(followed_by(plan.mode, then), (x, *others), (), None, counter)
    except (ArrayError, OptionError, ShapeError):
        return None
    cast = [
        y if y.dtype is dtype else y.to(dtype)
        for y, dtype in zip(outputs, plan.dtypes, strict=True)
    ]
    return tuple(cast) if len(cast) > 1 else cast[0]
