"""CuPy arrays."""

from functools import cache
from typing import Any

import cupy

from bngraph.backends.interface import Form
from bngraph.backends.libraries.on_card import CardLibrary
from bngraph.backends.libraries.strided import (
    byte_strides,
    extent,
    form_from_bytes,
    numpy_dtype,
    out_of_memory,
    repeats_elements,
)


class CuPyLibrary(CardLibrary):
    def form(self, array: Any) -> Form:
        return form_from_bytes(array, array.data.ptr)

    def address(self, array: Any) -> int:
        return int(array.data.ptr)

    def writable(self, array: Any) -> bool:
        return not repeats_elements(array.shape, array.strides)

    def empty(self, form: Form) -> Any:
        try:
            with self.activate():
                memory = cupy.cuda.alloc(extent(form)[1])
        except MemoryError:
            raise out_of_memory(self.name, form) from None
        return cupy.ndarray(form.shape, numpy_dtype(form.dtype), memory, byte_strides(form))

    def view(self, buffer: Any, offset: int, form: Form) -> Any:
        first = buffer.data + offset if offset else buffer.data
        return cupy.ndarray(form.shape, numpy_dtype(form.dtype), first, byte_strides(form))

    def stream(self) -> int:
        return int(cupy.cuda.get_current_stream(self.index).ptr)


@cache
def cupy_library(index: int) -> CuPyLibrary:
    return CuPyLibrary("CuPy", index)
