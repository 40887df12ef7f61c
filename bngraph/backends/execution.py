"""Reads the arrays of a call, and picks the back end that they ask for."""

from collections.abc import Mapping
from numbers import Real
from types import SimpleNamespace
from typing import Any, Protocol

import numpy as np

from bngraph.backends.interface import Library
from bngraph.backends.libraries import library_of
from bngraph.errors import ArrayError, OptionError
from bngraph.schedule.arrays import FLOATS, ITEM_BYTES, Call, Form, Storage


class Runner(Protocol):
    """A call that is ready to run: planned, and compiled if need be."""

    @property
    def packed(self) -> Mapping[str, Storage]:
        """The results that it stores as bits."""

    def __call__(self, given: Mapping[str, Any], addresses: Mapping[str, int]) -> dict[str, Any]:
        """Returns the arrays that it allocated. If it raises, it has overwritten nothing."""


def prepare(call: Call, library: Library) -> Runner:
    if library.gpu is None:
        from bngraph.backends.numpy_backend import NumpyRunner

        return NumpyRunner(call, library)
    from bngraph.backends.cuda.runner import KernelRunner
    from bngraph.backends.cuda.tuning import tuned_plan

    return KernelRunner(call, library, library.gpu, tuned_plan(call, library))


def find_library(name: str, array: object) -> Library:
    try:
        library = library_of(array)
    except ArrayError as error:
        raise ArrayError(f"{name}: {error}") from None
    if library is None:
        raise ArrayError(
            f"{name} is a {type(array).__name__}: pass a NumPy array, a CuPy array or a PyTorch "
            "tensor"
        )
    return library


def describe(arrays: Mapping[str, Any], library: Library) -> tuple[dict[str, Form], dict[str, int]]:
    """The form and address of each array, all of which must belong to `library`."""
    forms, addresses = {}, {}
    for name, array in arrays.items():
        own = find_library(name, array)
        if own is not library:
            raise ArrayError(
                f"{name} is an array of {own.name}, but the first input is one of {library.name}: "
                "move them all to one library and device"
            )
        try:
            forms[name], addresses[name] = library.form(array), library.address(array)
        except ArrayError as error:
            raise ArrayError(f"{name}: {error}") from None
    return forms, addresses


def read_float(name: str, value: Any) -> Any:
    """A Python float; or a 0-d array on a GPU, which is left there so that nothing waits."""
    if isinstance(value, Real) and not isinstance(value, bool):
        return float(value)
    library = library_of(value)
    if library is not None and library.form(value).shape == ():
        if library.gpu is None and library.to_numpy(value).dtype.kind not in "bcOSU":
            return float(library.to_numpy(value))
        if library.form(value).dtype in FLOATS:
            return value
    raise OptionError(f"{name} must be a number or a 0-d array of floats, not {value!r}")


class WriteGuard:
    """Refuses to overwrite an array that is read-only, or that shares memory with another."""

    def __init__(self, written: Mapping[str, str], forms: Mapping[str, Form]) -> None:
        """`written` maps each array that will be overwritten to its name in messages."""
        self.written, self.forms = written, forms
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
            if not library.writable(arrays[name]):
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
