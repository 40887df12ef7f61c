"""PyTorch tensors: by address, and on the CPU as NumPy views too."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from bngraph.backends.interface import Form, Library
from bngraph.backends.libraries.host import NUMPY, HostLibrary
from bngraph.backends.libraries.on_card import CardLibrary
from bngraph.backends.libraries.strided import numpy_dtype, out_of_memory, repeats_elements
from bngraph.errors import ArrayError, BackendError

_NAMES = {
    dtype: str(dtype).removeprefix("torch.")
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype)
}
_DTYPES = {name: dtype for dtype, name in _NAMES.items()}
_NO_MEMORY = (
    "it has no memory of its own, like a fake, distributed, functorch-wrapped or freed tensor: "
    "pass a plain tensor"
)


class TensorLibrary:
    name: str
    device: torch.device

    def form(self, array: torch.Tensor) -> Form:
        if array.layout is not torch.strided or array.is_nested:
            kind = "nested" if array.is_nested else str(array.layout).removeprefix("torch.")
            raise ArrayError(f"it is a {kind} tensor: pass a dense one")
        if array.is_neg():
            raise ArrayError("its negation is pending: pass .resolve_neg()")
        return Form(tuple(array.shape), array.stride(), _NAMES[array.dtype])

    def address(self, array: torch.Tensor) -> int:
        try:
            address = array.data_ptr()
        except RuntimeError:
            raise ArrayError(_NO_MEMORY) from None
        if not address and array.numel():
            raise ArrayError(_NO_MEMORY)
        if address % array.itemsize:
            raise ArrayError("its address is not a multiple of its item size: pass a copy")
        return address

    def writable(self, array: torch.Tensor) -> bool:
        return not repeats_elements(array.shape, array.stride())

    def empty(self, form: Form) -> torch.Tensor:
        try:
            return torch.empty_strided(
                form.shape, form.strides, dtype=_DTYPES[form.dtype], device=self.device
            )
        except RuntimeError as error:
            # The CPU's allocator raises no type of its own.
            if isinstance(error, torch.OutOfMemoryError) or "allocate memory" in str(error):
                raise out_of_memory(self.name, form) from error
            raise


class TorchCpuLibrary(TensorLibrary, HostLibrary):
    name = "PyTorch on cpu"
    device = torch.device("cpu")

    def maker(self, form: Form) -> Callable[[], tuple[Any, int]]:
        shape, strides, dtype = form.shape, form.strides, _DTYPES[form.dtype]
        # Inductor's way, which takes a quarter of the time of `torch.empty_strided`.
        allocate = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]

        def make() -> tuple[torch.Tensor, int]:
            try:
                tensor = allocate(shape, strides, dtype)
            except RuntimeError:
                tensor = self.empty(form)  # which names the cause
            return tensor, tensor.data_ptr()

        return make

    def to_numpy(self, array: torch.Tensor) -> NDArray[Any]:
        self.address(array)
        if array.dtype is torch.bfloat16:
            return array.detach().view(torch.int16).numpy().view(numpy_dtype("bfloat16"))
        return array.detach().numpy()

    def from_numpy(self, array: NDArray[Any]) -> torch.Tensor:
        """Copies only what a tensor cannot be: read-only, or with a negative stride."""
        if not array.flags.writeable or min(array.strides, default=0) < 0:
            array = array.copy(order="K")
        if NUMPY.form(array).dtype == "bfloat16":
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(array)


class TorchCudaLibrary(TensorLibrary, CardLibrary):
    """Allocates through PyTorch, whose allocator knows its streams and its graphs' pools."""

    def __init__(self, index: int) -> None:
        super().__init__("PyTorch", index)
        self.device = torch.device("cuda", index)

    def maker(self, form: Form) -> Callable[[], tuple[Any, int]]:
        shape, strides, dtype, index = form.shape, form.strides, _DTYPES[form.dtype], self.index
        allocate = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]

        def make() -> tuple[torch.Tensor, int]:
            try:
                # Inductor's way allocates on the current device.
                is_current = torch._C._cuda_getDevice() == index
                tensor = allocate(shape, strides, dtype) if is_current else self.empty(form)
            except RuntimeError:
                tensor = self.empty(form)  # which names the cause
            return tensor, tensor.data_ptr()

        return make

    def stream(self) -> int:
        # Inductor's and Triton's way: `torch.cuda.current_stream` builds an object on each call.
        return torch._C._cuda_getCurrentRawStream(self.index)

    def view(self, buffer: torch.Tensor, offset: int, form: Form) -> torch.Tensor:
        dtype = _DTYPES[form.dtype]
        return buffer.view(dtype).as_strided(form.shape, form.strides, offset // dtype.itemsize)

    def from_numpy(self, array: NDArray[Any]) -> Any:
        """A tensor cannot have a negative stride, so only a stride's size is kept."""
        form = NUMPY.form(array)
        return self._upload(array, form._replace(strides=tuple(map(abs, form.strides))))


TORCH_CPU = TorchCpuLibrary()


@cache
def torch_cuda_library(index: int) -> TorchCudaLibrary:
    if torch.version.hip:
        raise ArrayError("it is on an AMD GPU, and bngraph's kernels are CUDA: move it to the CPU")
    return TorchCudaLibrary(index)


def library_of_tensor(tensor: torch.Tensor) -> Library:
    if tensor.is_cuda:
        return torch_cuda_library(tensor.get_device())
    if tensor.is_cpu:
        return TORCH_CPU
    raise ArrayError(f"it is on the device {tensor.device}: move it to the CPU or a CUDA device")


class _LayerAllocator(TorchCudaLibrary):
    """Lets `torch.OutOfMemoryError` through, which training loops catch to shrink their batch."""

    def empty(self, form: Form) -> torch.Tensor:
        shape, strides, dtype = form
        return torch.empty_strided(shape, strides, dtype=_DTYPES[dtype], device=self.device)

    def address(self, array: torch.Tensor) -> int:
        return array.data_ptr()

    def from_numpy(self, array: NDArray[Any]) -> Any:
        try:
            return super().from_numpy(array)
        except BackendError:  # PyTorch's operations need no CuPy
            return TORCH_CPU.from_numpy(array).to(self.device)


class _OtherDevice(TensorLibrary):
    gpu = None

    def __init__(self, device: torch.device) -> None:
        self.name, self.device = f"PyTorch on {device}", device

    def from_numpy(self, array: NDArray[Any]) -> torch.Tensor:
        return torch.from_numpy(array).to(self.device)

    def address(self, array: torch.Tensor) -> int:
        return array.data_ptr()


@cache
def layer_library(device: torch.device) -> Any:
    """The library of a layer's tensors, which may be on any device."""
    # AMD's GPUs call themselves "cuda" too.
    if device.type == "cuda" and not torch.version.hip:
        return _LayerAllocator(device.index)
    return TORCH_CPU if device.type == "cpu" else _OtherDevice(device)
