"""Strided memory, in the terms that all libraries share."""

import math
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bngraph.backends.interface import Form
from bngraph.errors import ArrayError, BackendError

ALIGNMENT = 16


@cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    if name == "bfloat16":
        import ml_dtypes

        scalar: type[np.generic] = ml_dtypes.bfloat16
        return np.dtype(scalar)
    try:
        return np.dtype(name)
    except TypeError:
        raise ArrayError(f"NumPy has no dtype {name}") from None


@cache
def _dtype_name(dtype: np.dtype[Any]) -> str:
    """Cached, because `dtype.name` takes microseconds."""
    if not dtype.isnative:
        raise ArrayError(
            f"its dtype {dtype.str} is byte-swapped: convert it with .astype({dtype.name!r})"
        )
    return dtype.name


def form_from_bytes(array: Any, address: int = 0) -> Form:
    """Describes an array whose strides count bytes, as NumPy's and CuPy's do."""
    shape, strides, size = array.shape, array.strides, array.itemsize or 1
    name = _dtype_name(array.dtype)
    if math.gcd(address, *strides) % size and array.dtype.kind in "fV" and 0 not in shape:
        used = [stride for stride, length in zip(strides, shape, strict=True) if length > 1]
        if math.gcd(address, *used) % size:
            raise ArrayError(
                f"its address or strides {strides} are not multiples of its item size, {size} "
                "bytes: pass a copy"
            )
    return Form(shape, tuple([stride // size for stride in strides]), name)


def byte_strides(form: Form) -> tuple[int, ...]:
    size = numpy_dtype(form.dtype).itemsize
    return tuple([stride * size for stride in form.strides])


def repeats_elements(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    """Whether the array is broadcast along an axis, so that writes to it would collide."""
    return (
        0 in strides
        and 0 not in shape
        and any(stride == 0 and length > 1 for length, stride in zip(shape, strides, strict=True))
    )


def extent(form: Form) -> tuple[int, int]:
    """The bytes that lie before the first element, and the bytes that the array spans."""
    if 0 in form.shape:
        return 0, 0
    reaches = [(n - 1) * stride for n, stride in zip(form.shape, byte_strides(form), strict=True)]
    before = -sum(reach for reach in reaches if reach < 0)
    return before, sum(map(abs, reaches)) + numpy_dtype(form.dtype).itemsize


def laid_over(buffer: Any, form: Form, skipped: int = 0) -> NDArray[Any]:
    """A NumPy array whose span starts `skipped` bytes into `buffer`."""
    offset = skipped + extent(form)[0]
    return np.ndarray(form.shape, numpy_dtype(form.dtype), buffer, offset, byte_strides(form))


def out_of_memory(library: str, form: Form) -> BackendError:
    return BackendError(
        f"{library} is out of memory: it cannot allocate {extent(form)[1]:,} bytes for a "
        f"{form.dtype} array of shape {form.shape}"
    )
