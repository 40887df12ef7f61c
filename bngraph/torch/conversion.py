"""`convert` and `revert`: a whole model's norm layers, swapped in place."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.lazy import LazyModuleMixin

from bngraph.errors import OptionError
from bngraph.torch import fusion
from bngraph.torch.imported_layers import ConversionWarning, ImportedLayer
from bngraph.torch.layers import DROP_INS, BatchNorm, SyncBatchNorm
from bngraph.torch.matching import is_fusable
from bngraph.torch.recognition import is_named_a_norm, may_be_a_norm, owner_of_forward
from bngraph.torch.replacement import Replacement, swap
from bngraph.torch.rule_module import RuleModule
from bngraph.torch.steps import Unrecordable
from bngraph.torch.subclassing import (
    CONVERTED,
    ORIGINALS,
    Converted,
    Notes,
    blend,
    class_of,
    restore,
    set_class,
)
from bngraph.torch.timm_layers import BatchNormAct, timm_forward

Factory: TypeAlias = Callable[[Any], nn.Module]

_NAMES_SHOWN = 3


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

    Parameters, buffers, hooks and training flags stay as they are. A norm with a forward of its
    own is imported as a rule at its first call. `fuse` also joins each norm to the activation that
    follows it. `extra` maps a class to a function that makes its replacement.
    """
    _check_model(model)
    report = _Report()
    model = _replace_extras(model, extra or {}, report)
    modules, holding, causes = list(model.named_modules()), set[nn.Module](), {}
    has_own_code = any(not class_of(m).__module__.startswith("torch.nn.") for _, m in modules)
    # Children first: only the innermost norm is taken, and a parent's guards name their classes.
    for _, module in reversed(modules):
        if any(child in holding for child in module.children()):
            holding.add(module)
        if isinstance(module, tuple(DROP_INS)) or (module not in holding and _is_own_norm(module)):
            causes[module] = _convert_layer(module, fuse, Notes(keeps_stock_strides=has_own_code))
            holding.add(module)
        elif fuse and module in holding:
            causes[module] = _fuse(module)
    for name, module in modules:
        if cause := causes.get(module):
            report.add(name, module, cause)
    report.warn()
    return model


def _is_own_norm(module: nn.Module) -> bool:
    is_ours = isinstance(module, RuleModule | torch.jit.ScriptModule) or Replacement.of(module)
    return not is_ours and may_be_a_norm(module)


def _fuse(module: nn.Module) -> str | None:
    """Returns why a batch norm was left unfused, which an activation nearly always follows."""
    inside = list(module.modules())[1:]
    if owner_of_forward(module) is nn.Module or not any(map(is_fusable, inside)):
        return None
    try:
        fusion.fuse(module)
    except Unrecordable as error:
        if any(isinstance(each, BatchNorm) and is_fusable(each) for each in inside):
            return f"cannot be traced, as {error}, so its own forward runs without fusion"
    return None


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
            if "forward" in vars(module) or owner_of_forward(module) not in (
                _BatchNorm,
                BatchNorm,
                nn.SyncBatchNorm,
            ):
                report.add(name, module, "has its own forward, so it is not synchronised")
                continue
            if isinstance(module, LazyModuleMixin):
                # Its first call runs the forward of the class that it has before it.
                set_class(module, blend(SyncBatchNorm, class_of(module)))
                module.cls_to_become = SyncBatchNorm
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


def _replace_extras(model: nn.Module, extra: Mapping[type, Factory], report: _Report) -> nn.Module:
    if not isinstance(extra, Mapping) or not all(
        isinstance(kind, type) and callable(factory) for kind, factory in extra.items()
    ):
        raise OptionError("extra must be a dict from classes to functions that take such a layer")
    made: dict[nn.Module, nn.Module] = {}
    for name, module in model.named_modules():
        kinds = class_of(module).__mro__
        # A factory for a base class knows nothing of a forward that a subclass adds.
        known = [
            kind for kind in kinds[: kinds.index(owner_of_forward(module)) + 1] if kind in extra
        ]
        if not known or isinstance(module, Converted) or Replacement.of(module):
            continue
        new = made[module] = extra[known[0]](module)
        if not isinstance(new, nn.Module):
            raise OptionError(f"the factory for {known[0].__name__} returned {new!r}, not a module")
        if not set(module.parameters()) <= set(new.parameters()):
            cause = "has new parameters from its factory, which an earlier optimiser will not see"
            report.add(name, module, cause)
        elif lost := module.state_dict().keys() - new.state_dict().keys():
            cause = (
                f"loses the key {min(lost)} to its factory, so earlier checkpoints will not load"
            )
            report.add(name, module, cause)
    for old, new in made.items():
        if new is not old:
            Replacement.attach(old, new)
    return swap(model, made)


def _convert_layer(module: nn.Module, fuse: bool, notes: Notes) -> str | None:
    """Returns why a norm was left alone, if it was."""
    if isinstance(module, LazyModuleMixin) and module.cls_to_become in DROP_INS:
        module.cls_to_become = DROP_INS[module.cls_to_become]
        vars(module)[CONVERTED] = notes
        return None
    if fuse and isinstance(module, BatchNormAct):
        restore(module)
    kind, owner = class_of(module), owner_of_forward(module)
    if issubclass(kind, Converted) or (Replacement.of(module) and owner not in DROP_INS):
        return None
    if "forward" in vars(module):
        notes.left = "has a forward set on the instance, so it was left alone"
    elif kind.__new__ is not object.__new__:
        notes.left = "makes its own class, so it was left alone"
    elif forward := timm_forward(module, owner, fuse):
        set_class(module, blend(forward, kind))
    elif owner in DROP_INS:
        drop_in = next(DROP_INS[each] for each in kind.__mro__ if each in DROP_INS)
        set_class(module, drop_in if kind in DROP_INS else blend(kind, drop_in))
    else:
        set_class(module, blend(ImportedLayer, kind))
    vars(module)[CONVERTED] = notes
    return notes.left if is_named_a_norm(module) else None
