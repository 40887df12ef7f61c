"""Reads the arrays of a call."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

from bngraph.backends.interface import Library
from bngraph.backends.libraries import library_of
from bngraph.errors import ArrayError, OptionError
from bngraph.schedule.arrays import FLOATS, Form


def find_library(name: str, array: object) -> Library:
    try:
        library = library_of(array)
    except ArrayError as error:
        raise ArrayError(f"{name}: {error}") from None
    if library is None:
        raise ArrayError(
            f"{name} is a {type(array).__name__}: pass a NumPy array, a CuPy array or a PyTorch "
            "or Paddle tensor"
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
