"""All that an imported rule may depend on, as a key: calls with equal keys share a rule."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bngraph.torch.prepared import PLAIN_TENSORS
from bngraph.torch.recognition import outside_settings
from bngraph.torch.twins import attributes, contents

_SCALARS = frozenset((bool, int, float, str, type(None)))


def kind_of_call(
    layer: nn.Module, children: Sequence[nn.Module], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Hashable:
    """Raises `TypeError` for a tensor that no kernel reads."""
    return (
        type(layer), *map(type, children), *kwargs,
        *[_kind_of(value, True) for value in (*args, *kwargs.values())],
        *[(path, _kind_of(value, False)) for path, value in attributes(layer)],
        *[_snapshot(v) for each in (layer, *children) for v in outside_settings(type(each))],
    )  # fmt: skip


def memory_order(tensor: Tensor) -> tuple[int, ...]:
    strides = tensor.stride()
    return tuple(sorted(range(len(strides)), key=lambda at: -strides[at]))


def _kind_of(value: Any, is_argument: bool) -> Any:
    """All that may change the rule. An attribute that is a float is looked at later."""
    if isinstance(value, Tensor):
        if type(value) not in PLAIN_TENSORS or value.is_nested or value.layout is not torch.strided:
            raise TypeError
        lengths = tuple(min(n, 2) for n in value.shape) if is_argument else value.shape
        return lengths, value.dtype, value.device, is_argument and memory_order(value)
    return float if type(value) is float and not is_argument else _snapshot(value)


def _snapshot(value: Any, depth: int = 4) -> Any:
    """A setting as it is now, such as a configuration that may be edited later."""
    kind = type(value)
    if kind in _SCALARS or callable(value):
        return kind, value
    if isinstance(value, Tensor):
        return _kind_of(value, True)
    if isinstance(value, np.ndarray):
        return value.shape, value.tobytes()
    if not depth:
        return id(value)
    if isinstance(value, list | tuple | set):
        return tuple(_snapshot(item, depth - 1) for item in value)
    held = value if isinstance(value, Mapping) else contents(value)
    if held is None:
        return kind, value
    return kind, *((name, _snapshot(item, depth - 1)) for name, item in held.items())
