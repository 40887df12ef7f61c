"""A module's tensors and settings, and a stand-alone copy that can be given others."""

import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from enum import Enum
from types import ModuleType
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.nn.utils import parametrize

from bngraph.torch.subclassing import CONVERTED, ORIGINALS

_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"} | {CONVERTED, "_fused_forwards"}
_Result = TypeVar("_Result")
# PyTorch's tracer patches `nn.Module` while it runs.
_one_at_a_time = threading.Lock()


def attributes(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Tensors and all else that the module and its children hold, by path."""
    for held in (module._parameters, module._buffers, vars(module)):
        for name, value in held.items():
            if name not in _BOOKKEEPING:
                yield prefix + name, value
    for name, child in module._modules.items():
        yield from attributes(child, f"{prefix}{name}.") if child is not None else ()


def twin(module: nn.Module, values: Mapping[str, Any], prefix: str = "") -> nn.Module:
    """Unconverted and without hooks. `values` take the place of attributes, by path."""
    kind = type(module)
    if parametrize.is_parametrized(module):
        kind = type(kind.__name__, (ORIGINALS.get(kind.__base__, kind.__base__),), dict(vars(kind)))  # type: ignore[arg-type]
    copy: nn.Module = object.__new__(ORIGINALS.get(kind, kind))
    nn.Module.__init__(copy)
    tables: list[tuple[dict[str, Any], dict[str, Any]]] = [
        (copy._parameters, module._parameters),
        (copy._buffers, module._buffers),
        (vars(copy), vars(module)),
    ]
    for own, held in tables:
        kept = (name for name in held if name not in _BOOKKEEPING)
        own.update({name: values.get(prefix + name, held[name]) for name in kept})
    for name, child in module._modules.items():
        copy._modules[name] = child if child is None else twin(child, values, f"{prefix}{name}.")
    return copy


def contents(value: Any) -> Any:
    """What a forward could write into: a container, or a plain object's attributes."""
    if isinstance(value, list | dict | set):
        return value
    is_plain = not (callable(value) or isinstance(value, Tensor | Enum | ModuleType))
    return getattr(value, "__dict__", None) if is_plain else None


def changed_attribute(before: Mapping[str, Any], module: nn.Module) -> str | None:
    """One that a forward has set, which a rule would not do again."""
    for path, value in attributes(module):
        old = before.get(path, before)
        if value is old:
            continue
        if isinstance(value, Tensor) or isinstance(old, Tensor):
            return path
        if value != old if contents(value) is None else contents(value) != contents(old):
            return path
    return None


def apart(work: Callable[[], _Result]) -> _Result:
    """On its own thread, out of reach of the caller's autocast, gradient mode or checkpoint."""
    with _one_at_a_time, ThreadPoolExecutor(1) as thread:
        return thread.submit(work).result()
