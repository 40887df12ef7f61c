"""Paddle tensors: by address, and on the CPU as NumPy views too."""

import math
from collections.abc import Callable
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray

from bngraph.backends.interface import Form, Library
from bngraph.backends.libraries.host import NUMPY, HostLibrary
from bngraph.backends.libraries.on_card import CardLibrary
from bngraph.backends.libraries.strided import extent, laid_over, out_of_memory, repeats_elements
from bngraph.errors import ArrayError
from bngraph.schedule.arrays import contiguous

_NO_MEMORY = "it has no memory, like a lazy or freed tensor: initialise it"


@cache
def _dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("paddle.")


class PaddleLibrary:
    name: str
    place: Any

    def form(self, array: Any) -> Form:
        if array.is_dist() or not array.is_dense():
            raise ArrayError("it is a sparse or a distributed tensor: pass a plain, dense one")
        return Form(tuple(array.shape), tuple(array.strides), _dtype_name(array.dtype))

    def address(self, array: Any) -> int:
        address: int = array.data_ptr()
        if not address and 0 not in array.shape:
            raise ArrayError(_NO_MEMORY)
        if address % array.element_size():
            raise ArrayError("its address is not a multiple of its item size: pass a copy")
        return address

    def writable(self, array: Any) -> bool:
        return not repeats_elements(tuple(array.shape), tuple(array.strides))

    def empty(self, form: Form) -> Any:
        dtype = getattr(paddle, form.dtype)
        try:
            tensor = paddle.empty(form.shape, dtype, device=self.place)
        except MemoryError:
            raise out_of_memory(self.name, form) from None
        is_plain = math.prod(form.shape) < 2 or form == contiguous(form.shape, form.dtype)
        return tensor if is_plain else tensor.as_strided(form.shape, form.strides)

    def view(self, buffer: Any, offset: int, form: Form) -> Any:
        # Paddle counts the offset in bytes, and the strides in elements.
        return buffer.view(getattr(paddle, form.dtype)).as_strided(form.shape, form.strides, offset)


class PaddleCpuLibrary(PaddleLibrary, HostLibrary):
    name = "Paddle on cpu"
    place = paddle.CPUPlace()

    def maker(self, form: Form) -> Callable[[], tuple[Any, int]]:
        return lambda: (tensor := self.empty(form), tensor.data_ptr())

    def to_numpy(self, array: Any) -> NDArray[Any]:
        """By its address, since `.numpy()` copies."""
        form, address = self.form(array), self.address(array)
        before, span = extent(form)
        if not span:
            return NUMPY.empty(form)
        memory = {"version": 3, "data": (address - before, False), "shape": (span,)}
        # An alias keeps this memory even if the tensor is given another.
        owner = SimpleNamespace(
            __array_interface__=memory | {"typestr": "|u1"}, tensor=array.detach()
        )
        return laid_over(np.asarray(owner), form)

    def from_numpy(self, array: NDArray[Any]) -> Any:
        """Copies only what is read-only or has a negative stride."""
        if not array.flags.writeable or min(array.strides, default=0) < 0:
            array = array.copy(order="K")
        if not array.size:
            return self.empty(NUMPY.form(array))
        if NUMPY.form(array).dtype == "bfloat16":
            return paddle.from_dlpack(array.view(np.int16)).view(paddle.bfloat16)
        return paddle.from_dlpack(array)


class PaddleCudaLibrary(PaddleLibrary, CardLibrary):
    """Allocates through Paddle, and launches on its current stream."""

    def __init__(self, index: int) -> None:
        super().__init__("Paddle", index)
        self.place = paddle.CUDAPlace(index)

    def stream(self) -> int:
        return int(paddle.device.current_stream(self.place).stream_base.cuda_stream)


PADDLE_CPU = PaddleCpuLibrary()


@cache
def _cuda_library(index: int) -> PaddleCudaLibrary:
    if paddle.is_compiled_with_rocm():
        raise ArrayError("it is on an AMD GPU, and bngraph's kernels are CUDA: move it to the CPU")
    return PaddleCudaLibrary(index)


def library_of_paddle_tensor(tensor: Any) -> Library:
    place = tensor.place
    if place.is_cpu_place():
        return PADDLE_CPU
    if place.is_gpu_place():
        return _cuda_library(place.gpu_device_id())
    if "undefined" in str(place):
        raise ArrayError(_NO_MEMORY)
    raise ArrayError(f"it is on {place}: move it to the CPU or a CUDA device")
