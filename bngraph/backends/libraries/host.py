"""Arrays in host memory, which the `cpu` and `numpy` back ends take."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bngraph.backends.interface import Form
from bngraph.backends.libraries.strided import (
    byte_strides,
    form_from_bytes,
    numpy_dtype,
    out_of_memory,
    repeats_elements,
)
from bngraph.errors import ArrayError, BackendError

_NO_DEVICE = nullcontext()


class HostLibrary(ABC):
    name: str
    gpu = None

    @abstractmethod
    def maker(self, form: Form) -> Callable[[], tuple[Any, int]]:
        """A quick way to allocate such arrays. It returns each with its address."""

    def activate(self) -> AbstractContextManager[object]:
        return _NO_DEVICE

    def stream(self) -> int:
        return 0

    def counters(self, count: int, spare: int) -> int:
        raise BackendError("host arrays run no kernels, so they have no barrier counters")


class NumPyLibrary(HostLibrary):
    name = "NumPy"

    def form(self, array: NDArray[Any]) -> Form:
        if type(array) is not np.ndarray and isinstance(array, np.ma.MaskedArray):
            raise ArrayError(
                "it is a masked array, whose mask would be ignored: pass .filled(), and give the "
                "mask to a rule that takes one"
            )
        return form_from_bytes(array, 0 if array.flags.aligned else self.address(array))

    def address(self, array: NDArray[Any]) -> int:
        return array.ctypes.data

    def writable(self, array: NDArray[Any]) -> bool:
        return not repeats_elements(array.shape, array.strides) and array.flags.writeable

    def empty(self, form: Form) -> NDArray[Any]:
        strides = None if 0 in form.shape else byte_strides(form)
        try:
            return np.ndarray(form.shape, numpy_dtype(form.dtype), strides=strides)
        except MemoryError:
            raise out_of_memory(self.name, form) from None

    def maker(self, form: Form) -> Callable[[], tuple[Any, int]]:
        return lambda: (array := self.empty(form), array.ctypes.data)

    def to_numpy(self, array: NDArray[Any]) -> NDArray[Any]:
        return np.asarray(array)

    def from_numpy(self, array: NDArray[Any]) -> NDArray[Any]:
        return array


NUMPY = NumPyLibrary()
