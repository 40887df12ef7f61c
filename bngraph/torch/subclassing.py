"""Conversion changes a module's class and nothing else, so all that the module holds is kept."""

import copy
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.nn.utils import parametrize

from bngraph.graph.node import Node

# Each class that conversion gives to modules, and the class that they had.
ORIGINALS: dict[type, type[nn.Module]] = {}
# The attribute that `convert` sets on each norm. It holds the layer's `Notes`.
CONVERTED = "_bngraph_notes"
_blends: dict[tuple[type, type], type] = {}


@dataclass
class Notes:
    """What has become of one norm, for the report."""

    rule: str = ""
    left: str = ""
    # The model has code of its own, which may count on the strides of the stock layer's result.
    keeps_stock_strides: bool = False


class Converted(nn.Module):
    """A module that runs bngraph's rules in place of its original class's forward."""

    def activated(self, x: Tensor, activation: Node) -> Tensor | None:
        """The forward and an activation as one rule, or `None` if that cannot be done."""
        return None

    def __prepare_scriptable__(self) -> nn.Module:
        """TorchScript cannot call the kernels, so it gets the original, with the same tensors."""
        original = copy.copy(self)
        restore(original)
        return original

    def __reduce_ex__(self, protocol: Any) -> Any:
        reduced: Any = super().__reduce_ex__(protocol)
        if "_blended" not in vars(type(self)) or type(self).__reduce__ is not object.__reduce__:
            return reduced
        # A blend has no name to be imported by.
        return _blank, type(self).__bases__, *reduced[2:]


def blend(first: type[nn.Module], second: type[nn.Module]) -> Any:
    """A class with the name of the one that is not `Converted`."""
    if (first, second) in _blends:
        return _blends[first, second]
    original = second if issubclass(first, Converted) else first
    names = {name: getattr(original, name) for name in ("__module__", "__qualname__", "__doc__")}
    blended = type(original.__name__, (first, second), {**names, "_blended": True})
    ORIGINALS[blended] = original
    return _blends.setdefault((first, second), blended)


def _blank(first: type[nn.Module], second: type[nn.Module]) -> Any:
    return object.__new__(blend(first, second))


def class_of(module: nn.Module) -> type[nn.Module]:
    """Looks through the class that a parametrization puts on top."""
    return type(module).__bases__[0] if parametrize.is_parametrized(module) else type(module)


def set_class(module: nn.Module, new: type[nn.Module]) -> None:
    if parametrize.is_parametrized(module):
        # Removing a parametrization expects its class on top, with one base.
        new = type(type(module).__name__, (new,), dict(vars(type(module))))
    module.__class__ = new


def restore(module: nn.Module) -> None:
    if original := ORIGINALS.get(class_of(module)):
        set_class(module, original)
        vars(module).pop("_fused_forwards", None)
    vars(module).pop(CONVERTED, None)
