"""Tells from a module's class alone whether it may be a normalisation."""

import re
from collections.abc import Mapping
from functools import cache
from logging import Logger
from types import FunctionType, ModuleType
from typing import Any

from torch import nn

from bngraph.frontends.tracing.surroundings import codes_in
from bngraph.torch.subclassing import ORIGINALS, class_of

STOCK_NORMS = ("batch_norm", "group_norm", "instance_norm", "layer_norm", "rms_norm")
_SPREADS = {"var", "std", "var_mean", "std_mean", "norm", "vector_norm", "normalize", "rsqrt"}
_NAME = re.compile("Norm(?!al)|Normali[sz](?!ing)")


def owner_of_forward(module: nn.Module) -> type:
    """The class whose forward the module runs."""
    return next(each for each in class_of(module).__mro__ if "forward" in vars(each))


def names_in_forward(module: nn.Module) -> frozenset[str]:
    written: Any = ORIGINALS.get(class_of(module), class_of(module))
    return _named(written)[0]


def outside_settings(kind: type[nn.Module]) -> list[Any]:
    """The present values of the class attributes and global variables that its forward names."""
    written: Any = ORIGINALS.get(kind, kind)
    return [scope.get(name) for scope, name in _named(written)[1]]


@cache
def _named(kind: type[nn.Module]) -> tuple[frozenset[str], list[tuple[Mapping[str, Any], str]]]:
    """In the forward, and in the methods and functions that it calls."""
    functions, names = [kind.forward], set[str]()
    places: list[tuple[Mapping[str, Any], str]] = []
    for function in functions:
        codes = codes_in(function.__code__) if isinstance(function, FunctionType) else ()
        own = {name for code in codes for name in code.co_names}
        scope = getattr(function, "__globals__", {})
        found = [getattr(function, "__wrapped__", None), *(scope.get(name) for name in own)]
        found += [vars(each).get(name) for each in kind.__mro__ for name in own]
        helpers = (each for each in found if isinstance(each, FunctionType))
        functions += [
            f for f in helpers if f not in functions and not f.__module__.startswith("torch.")
        ]
        names |= own
        scopes = [scope, *(vars(each) for each in kind.__mro__ if each not in nn.Module.__mro__)]
        places += [(s, name) for s in scopes for name in own if _is_setting(s.get(name, type))]
    return frozenset(names), places


def _is_setting(value: object) -> bool:
    is_code = callable(value) or isinstance(value, ModuleType) or hasattr(value, "__get__")
    return not (is_code or isinstance(value, Logger))


def is_named_a_norm(module: nn.Module) -> bool:
    return any(_NAME.search(kind.__name__) for kind in type(module).__mro__)


def may_be_a_norm(module: nn.Module) -> bool:
    """Its first call will tell. One that holds other weighted layers must call a norm itself."""
    owner = owner_of_forward(module)
    if owner is nn.Module or owner.__module__.startswith("torch.nn.utils"):
        return False
    names = names_in_forward(module) - module._modules.keys()
    if not names.isdisjoint(STOCK_NORMS):
        return True
    if any(each.dim() > 1 for child in module.children() for each in child.parameters()):
        return False
    averages = "mean" in names or {"sum", "sqrt"} <= names
    is_stock = owner.__module__.startswith("torch.")
    return is_named_a_norm(module) or (not is_stock and bool(averages or names & _SPREADS))
