"""Recognises a call that is like a recent one, in a fifth of the time that describing it takes."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from types import NoneType
from typing import Any, TypeAlias, TypeVar

import torch
from torch import Tensor

from bngraph.runtime.guard import WriteGuard
from bngraph.schedule.arrays import VECTOR_BYTES

_Prepared = TypeVar("_Prepared")
_MOST_RECENT = 4
# What `torch.compile` checks its inputs with: their types, forms, devices and dispatch keys.
_TensorGuards: Any = torch._C._dynamo.guards.TensorGuards

# From a call's arguments to their values and their addresses by name, or `None` if it is unlike.
Recogniser: TypeAlias = Callable[[Sequence[Any]], tuple[dict[str, Any], dict[str, int]] | None]


def with_newest(
    others: Sequence[tuple[Recogniser, _Prepared]],
    names: tuple[str, ...],
    arguments: Sequence[Any],
    guard: WriteGuard,
    prepared: _Prepared,
) -> Sequence[tuple[Recogniser, _Prepared]]:
    """Some calls are never recognised: with a tensor that is empty, misaligned or given twice."""
    tensors = [each for each in arguments if isinstance(each, Tensor)]
    alike = _TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    kinds: tuple[type, ...] = tuple(
        [Tensor if isinstance(each, Tensor) else type(each) for each in arguments]
    )
    pairs = tuple([pair[:2] for pair in guard.pairs])
    bounds = [bound for pair in guard.pairs for bound in pair[2:]]
    recognise = _recogniser_maker(names, kinds, pairs)(alike, *bounds)
    return ((recognise, prepared), *others[: _MOST_RECENT - 1]) if recognise(arguments) else others


@lru_cache(maxsize=256)
def _recogniser_maker(
    names: tuple[str, ...], kinds: tuple[type, ...], pairs: tuple[tuple[str, str], ...]
) -> Callable[..., Recogniser]:
    """Written out for these arguments, since loops over so few take several times as long."""
    values = {name: f"value{at}" for at, name in enumerate(names)}
    addresses = {name: f"at{at}" for at, name in enumerate(names) if kinds[at] is Tensor}
    present = {name: values[name] for at, name in enumerate(names) if kinds[at] is not NoneType}
    tensors = [values[name] for name in addresses]
    # The guards abort the process on a tensor that has no strides.
    faults = [f"{each}.is_nested" for each in tensors]
    faults += [f"not alike({', '.join(tensors)})"]
    faults += [f"({' | '.join(addresses.values())}) % {VECTOR_BYTES}"]
    faults += [f"not {each}" for each in addresses.values()]
    faults += [
        f"type({each}) is not float" if kind is float else f"{each} is not None"
        for each, kind in zip(values.values(), kinds, strict=True)
        if kind is not Tensor
    ]
    faults += [
        f"low{at} < {addresses[other]} - {addresses[name]} < high{at}"
        for at, (name, other) in enumerate(pairs)
    ]
    source = f"""
def make(alike, {"".join(f"low{at}, high{at}, " for at in range(len(pairs)))}):
    def recognise(arguments):
        {", ".join(values.values())}, = arguments
        try:
            {"; ".join(f"{each} = {values[name]}.data_ptr()" for name, each in addresses.items())}
        except (AttributeError, RuntimeError):
            return None
        if {" or ".join(faults)}:
            return None
        return {_dictionary(present)}, {_dictionary(addresses)}
    return recognise
"""
    scope: dict[str, Any] = {"__name__": __name__}
    exec(compile(source, "<a recent call, by bngraph>", "exec"), scope)
    make: Callable[..., Recogniser] = scope["make"]
    return make


def _dictionary(variables: dict[str, str]) -> str:
    return "{" + ", ".join(f"{name!r}: {each}" for name, each in variables.items()) + "}"
