"""`convert` and `revert`: a whole model's norm layers, swapped in place."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.lazy import LazyModuleMixin

from bngraph.errors import OptionError
from bngraph.torch import fusion
from bngraph.torch.layers import DROP_INS, BatchNorm, SyncBatchNorm
from bngraph.torch.replacement import Replacement, swap
from bngraph.torch.steps import Unrecordable
from bngraph.torch.subclassing import ORIGINALS, Converted, blend, class_of, restore, set_class
from bngraph.torch.timm_layers import timm_forward

Factory: TypeAlias = Callable[[Any], nn.Module]

_NAMES_SHOWN = 3


class ConversionWarning(UserWarning):
    """A part of a model that `convert` left as it was."""


class _Report:
    """One warning for each cause, however many layers it applies to."""

    def __init__(self) -> None:
        self.causes: dict[str, list[str]] = defaultdict(list)

    def add(self, name: str, module: nn.Module, cause: str) -> None:
        self.causes[f"{type(module).__name__} {cause}"].append(name or "the model itself")

    def warn(self, depth: int = 0) -> None:
        for cause, names in self.causes.items():
            more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
            shown = ", ".join(names[:_NAMES_SHOWN])
            warnings.warn(f"{cause} ({shown}{more})", ConversionWarning, stacklevel=3 + depth)


def convert(
    model: nn.Module, *, fuse: bool = False, extra: Mapping[type, Factory] | None = None
) -> nn.Module:
    """Makes the model's norm layers run bngraph's rules. It works in place, and returns the model.

    Parameters, buffers, hooks and training flags stay as they are. `fuse` also joins each batch
    norm to the ReLU, or the addition and ReLU, that follows it. A layer with a forward of its own
    is left alone with a `ConversionWarning`, unless `extra` maps its class to a function that
    makes its replacement.
    """
    _check_model(model)
    report = _Report()
    model = _replace_extras(model, extra or {}, report)
    for name, module in model.named_modules():
        if cause := _convert_layer(module, fuse):
            report.add(name, module, cause)
    # Children first, because a parent's guards name their classes.
    for name, module in reversed(list(model.named_modules())) if fuse else ():
        if _may_fuse(module):
            try:
                fusion.fuse(module)
            except Unrecordable as error:
                cause = f"cannot be traced, as {error}, so its own forward runs without fusion"
                report.add(name, module, cause)
    report.warn()
    return model


def revert(model: nn.Module) -> nn.Module:
    """Undoes `convert`, in place, and returns the model. Trained values are kept."""
    _check_model(model)
    replacements = {module: Replacement.of(module) for module in model.modules()}
    originals = {module: each.undo(module) for module, each in replacements.items() if each}
    model = swap(model, originals)
    for module in model.modules():
        restore(module)
        if vars(module).get("cls_to_become") in ORIGINALS:
            del module.cls_to_become
    return model


def synchronize(model: nn.Module, process_group: Any) -> nn.Module:
    _check_model(model)
    report = _Report()
    for name, module in model.named_modules():
        if isinstance(module, _BatchNorm):
            if "forward" in vars(module) or _owner(module) not in (
                _BatchNorm,
                BatchNorm,
                nn.SyncBatchNorm,
            ):
                report.add(name, module, "has its own forward, so it is not synchronised")
            else:
                set_class(module, SyncBatchNorm)
                module.process_group = process_group
    for module in model.modules():
        if isinstance(module, fusion.Fused):
            fusion.fuse(module)
    report.warn(depth=1)
    return model


def _check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise OptionError(f"expected a torch.nn.Module, not a {type(model).__name__}")


def _owner(module: nn.Module) -> type:
    """The class whose forward the module runs."""
    return next(each for each in class_of(module).__mro__ if "forward" in vars(each))


def _replace_extras(model: nn.Module, extra: Mapping[type, Factory], report: _Report) -> nn.Module:
    if not isinstance(extra, Mapping) or not all(
        isinstance(kind, type) and callable(factory) for kind, factory in extra.items()
    ):
        raise OptionError("extra must be a dict from classes to functions that take such a layer")
    made: dict[nn.Module, nn.Module] = {}
    for name, module in model.named_modules():
        kinds = class_of(module).__mro__
        # A factory for a base class knows nothing of a forward that a subclass adds.
        known = [kind for kind in kinds[: kinds.index(_owner(module)) + 1] if kind in extra]
        if not known or isinstance(module, Converted) or Replacement.of(module):
            continue
        new = made[module] = extra[known[0]](module)
        if not isinstance(new, nn.Module):
            raise OptionError(f"the factory for {known[0].__name__} returned {new!r}, not a module")
        if not set(module.parameters()) <= set(new.parameters()):
            cause = "has new parameters from its factory, which an earlier optimiser will not see"
            report.add(name, module, cause)
    for old, new in made.items():
        if new is not old:
            Replacement.attach(old, new)
    return swap(model, made)


def _convert_layer(module: nn.Module, fuse: bool) -> str | None:
    """Returns why a norm layer was left alone, if it was."""
    if isinstance(module, LazyModuleMixin) and module.cls_to_become in DROP_INS:
        module.cls_to_become = DROP_INS[module.cls_to_become]
        return None
    if not isinstance(module, tuple(DROP_INS)):
        return None
    if fuse:
        restore(module)
    kind, owner = class_of(module), _owner(module)
    if issubclass(kind, Converted):
        return None
    if "forward" in vars(module):
        return "has a forward set on the instance, so it was left alone"
    if forward := timm_forward(module, owner, fuse):
        set_class(module, blend(forward, kind))
    elif owner in DROP_INS:
        drop_in = next(DROP_INS[each] for each in kind.__mro__ if each in DROP_INS)
        set_class(module, drop_in if kind in DROP_INS else blend(kind, drop_in))
    elif not Replacement.of(module):
        return f"has its own forward, so it was left alone: pass extra={{{kind.__name__}: factory}}"
    return None


def _may_fuse(module: nn.Module) -> bool:
    inside = (each for each in module.modules() if each is not module)
    callable_itself = _owner(module) is not nn.Module
    return callable_itself and any(map(fusion.is_fusable, inside))
