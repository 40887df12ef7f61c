"""What the back ends need from an array library and from a GPU, real or emulated."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from bngraph.backends.cuda.planner.device import Device
from bngraph.errors import BackendError
from bngraph.schedule.arrays import Form, Storage

__all__ = ["Form", "Gpu", "Kernel", "Library", "Source"]


class LaunchRefused(BackendError):
    """The device would not start a kernel. The call has overwritten nothing, and may be retried."""


class Runner(Protocol):
    """A call that is ready to run: planned, and compiled if need be."""

    @property
    def packed(self) -> Mapping[str, Storage]:
        """The results that it stores as bits."""

    def __call__(self, given: Mapping[str, Any], addresses: Mapping[str, int]) -> dict[str, Any]:
        """Returns the arrays that it allocated. If it raises, it has overwritten nothing."""


class Source(NamedTuple):
    """One kernel: `extern "C" __global__ void <name>(const Arguments args)`.

    `Arguments` is a struct of 8-byte words. `text` is compiled after `device.cuh`, and keeps all
    else that it defines in a namespace of its own, so that many kernels can share one compile.
    """

    name: str
    text: str


class Kernel(Protocol):
    def resident_blocks(self, threads: int, shared_bytes: int) -> int:
        """How many blocks the whole device can hold at once, by the occupancy query."""

    def launch(
        self,
        blocks: int,
        threads: int,
        shared_bytes: int,
        arguments: bytes,
        stream: int,
        cooperative: bool,
    ) -> None:
        """Queues exactly `blocks` blocks, or raises. It never synchronises the host."""


class Gpu(Protocol):
    @property
    def device(self) -> Device: ...

    def load(self, sources: Sequence[Source]) -> list[Kernel]:
        """Compiles what neither memory nor the disk cache holds."""


class Library(Protocol):
    """One array library on one device. There is one such object per library and device."""

    @property
    def name(self) -> str:
        """For messages: `NumPy`, `PyTorch on cuda:0`."""

    @property
    def gpu(self) -> Gpu | None:
        """Where CUDA kernels run on its arrays, if anywhere."""

    def form(self, array: Any) -> Form: ...

    def address(self, array: Any) -> int:
        """Of the element whose indices are all zero."""

    def writable(self, array: Any) -> bool: ...

    def empty(self, form: Form) -> Any:
        """A dense array, aligned to 16 bytes. Lack of memory raises `BackendError`."""

    def maker(self, form: Form) -> Callable[[], tuple[Any, int]]:
        """A quick way to allocate such arrays, on any thread. It gives each with its address."""

    def activate(self) -> AbstractContextManager[object]:
        """Makes this device current, on any thread."""

    def stream(self) -> int:
        """The caller's current stream."""

    def counters(self, count: int, spare: int) -> int:
        """The address of at least `count` 32-bit words for barriers, for the next launch.

        No launch on another stream, or in another CUDA graph, shares them. They start as zeros.
        A kernel leaves the low 16 bits of each word zero again, whatever its grid, so the words
        need no reset between launches. `spare` is room for them, if the library has no more.
        """

    def to_numpy(self, array: Any) -> NDArray[Any]:
        """A view of a host array; a copy of a device array, with its strides, after a wait."""

    def from_numpy(self, array: NDArray[Any]) -> Any:
        """A view on the host; on a device, a copy with the same strides and misalignment."""
