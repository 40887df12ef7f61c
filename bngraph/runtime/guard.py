"""Checks the arrays that a call is about to overwrite."""

from collections.abc import Mapping
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import numpy as np

from bngraph.backends.interface import Library
from bngraph.errors import ArrayError
from bngraph.schedule.arrays import ITEM_BYTES, Form

_ANY_ADDRESS = 1 << 46


class WriteGuard:
    """Refuses to overwrite an array that is read-only, or that shares memory with another."""

    def __init__(self, written: Mapping[str, str], forms: Mapping[str, Form]) -> None:
        """`written` maps each array that will be overwritten to its name in messages."""
        self.written, self.forms = written, forms
        self.folded = {name for name in written if _overlaps_itself(forms[name])}
        spans = {name: _span(form) for name, form in forms.items() if all(form.shape)}
        # Two arrays can meet only if the distance between their addresses lies in this range.
        self.pairs = [
            (name, other, spans[name][0] - high, spans[name][1] - low)
            for name in written
            if name in spans
            for other, (low, high) in spans.items()
            if other != name
        ]

    def check(
        self, library: Library, arrays: Mapping[str, Any], addresses: Mapping[str, int]
    ) -> None:
        for name, shown in self.written.items():
            if name in self.folded or not library.writable(arrays[name]):
                raise ArrayError(
                    f"{shown} is read-only or overlaps itself, but it is updated in place: pass a "
                    "writable array"
                )
        for name, other, low, high in self.pairs:
            if low < addresses[other] - addresses[name] < high and np.shares_memory(
                *(_outline(self.forms[each], addresses[each]) for each in (name, other))
            ):
                raise ArrayError(
                    f"{self.written[name]} is updated in place, but shares memory with "
                    f"{self.written.get(other, other)}: give it an array of its own"
                )


@lru_cache(maxsize=256)
def _overlaps_itself(form: Form) -> bool:
    """Two elements that meet differ first along some dimension, where one can be taken as 0."""
    array = _outline(form, _ANY_ADDRESS)
    firsts = (array[(0,) * at] for at in range(array.ndim if all(form.shape) else 0))
    return any(np.shares_memory(part[:1], part[1:]) for part in firsts)


@lru_cache(maxsize=256)
def _span(form: Form) -> tuple[int, int]:
    """From an array's address to its first byte, and to just past its last."""
    item = ITEM_BYTES[form.dtype]
    reaches = [(n - 1) * stride * item for n, stride in zip(form.shape, form.strides, strict=True)]
    return sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0) + item


def _outline(form: Form, address: int) -> Any:
    """An array at that address, for NumPy's overlap test alone: it is never read."""
    item = ITEM_BYTES[form.dtype]
    interface = {
        "version": 3,
        "data": (address, True),
        "shape": form.shape,
        "strides": tuple(stride * item for stride in form.strides),
        "typestr": f"<u{item}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
