"""Cheap tests that a module is still as it was when its forward was recorded."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn
from torch.nn.modules import module as global_hooks

from bngraph.torch.steps import Path

MISSING = object()


def is_quiet(module: Any, expected: type[nn.Module]) -> bool:
    """Whether calling `module` does what the forward of `expected` does, and nothing more."""
    return type(module) is expected and not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or global_hooks._global_forward_hooks
        or global_hooks._global_forward_pre_hooks
        or global_hooks._global_backward_hooks
        or global_hooks._global_backward_pre_hooks
        or "forward" in module.__dict__
    )


def is_equal(value: Any, expected: Any) -> bool:
    return type(value) is type(expected) and bool(value == expected)


def is_instance(value: Any, expected: type) -> bool:
    return isinstance(value, expected)


def has_children(module: Any, expected: tuple[str, ...]) -> bool:
    return tuple(module._modules) == expected


def lacks_own(module: Any, name: str) -> bool:
    return name not in module.__dict__


def look_up(value: Any, path: Path) -> Any:
    """Like `getattr`, but it runs no property."""
    for name in path:
        for held in (value._modules, value.__dict__, value._parameters, value._buffers):
            if name in held:
                value = held[name]
                break
        else:
            value = getattr(type(value), name, MISSING)
    return value


class Guard(NamedTuple):
    path: Path
    test: Callable[[Any, Any], bool]
    expected: Any
