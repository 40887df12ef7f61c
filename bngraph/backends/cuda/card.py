"""A real GPU, driven through CuPy's bindings to the CUDA driver and runtime."""

import ctypes
import hashlib
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

from bngraph.backends.cuda.counters import Counters
from bngraph.backends.cuda.driver import OLDEST_FOR_CUDA_13
from bngraph.backends.cuda.nvrtc import Nvrtc, find_nvrtc
from bngraph.backends.cuda.planner.device import Device
from bngraph.backends.interface import Kernel, LaunchRefused, Source
from bngraph.errors import BackendError

_ALREADY_CURRENT = nullcontext()


@cache
def cupy_cuda() -> Any:
    """`cupy.cuda`, once it is known to see a card."""
    try:
        import cupy
    except ImportError as error:
        raise BackendError(
            "GPU kernels are launched through CuPy, which does not import: "
            f"pip install 'bngraph[cuda13]', or 'bngraph[cuda12]' for CUDA 12 ({error})"
        ) from None
    try:
        count = cupy.cuda.runtime.getDeviceCount()
    except RuntimeError as error:
        raise BackendError(f"CuPy finds no usable GPU or driver ({error})") from None
    if count == 0:
        raise BackendError("CuPy finds no GPU")
    return cupy.cuda


@contextmanager
def cuda_errors(doing: str) -> Iterator[None]:
    """CuPy reports the driver's and the runtime's errors as subclasses of `RuntimeError`."""
    try:
        yield
    except BackendError:
        raise
    except RuntimeError as error:
        raise BackendError(f"CUDA failed to {doing}: {error}") from None


class Card:
    """One device's primary context, which CuPy and PyTorch share."""

    def __init__(self, index: int) -> None:
        cuda = cupy_cuda()
        self.driver, self.runtime = cuda.driver, cuda.runtime
        self._kernels: dict[Source, CardKernel] = {}
        self._loading = threading.Lock()
        with cuda_errors(f"open device {index}"):
            previous = self.driver.ctxGetCurrent()
            self.runtime.setDevice(index)
            self.context: int = self.driver.ctxGetCurrent()
            if previous:
                self.driver.ctxSetCurrent(previous)
            self.device = _describe(self.runtime, index)
            with self.activate():
                self.counters = Counters(self.runtime, self.device.sm_count)

    def activate(self) -> AbstractContextManager[object]:
        """A new thread, such as autograd's, has no context until it is given one."""
        previous = self.driver.ctxGetCurrent()
        return _ALREADY_CURRENT if previous == self.context else self._switched_from(previous)

    @contextmanager
    def _switched_from(self, previous: int) -> Iterator[None]:
        self.driver.ctxSetCurrent(self.context)
        try:
            yield
        finally:
            self.driver.ctxSetCurrent(previous)

    def compiler(self) -> Nvrtc:
        """The driver runs CuPy's release of CUDA, and so the cubins of that or an older one."""
        recent = self.device.arch >= OLDEST_FOR_CUDA_13
        return find_nvrtc(self.runtime.runtimeGetVersion() // 1000 if recent else 12)

    def load(self, sources: Sequence[Source]) -> list[Kernel]:
        with self._loading:
            missing = [source for source in dict.fromkeys(sources) if source not in self._kernels]
            if missing:
                images = self.compiler().cached_images(missing, self.device.arch)
                for source, image in zip(missing, images, strict=True):
                    self._kernels[source] = CardKernel(self, source.name, image)
            return [self._kernels[source] for source in sources]


class CardKernel:
    """Its module is never unloaded, because a captured graph may launch it at any later time."""

    def __init__(self, card: Card, name: str, image: bytes) -> None:
        self._card, self._name = card, name
        self.digest = hashlib.sha256(image).hexdigest()
        driver = self._driver = card.driver
        self._resident: dict[tuple[int, int], int] = {}
        with cuda_errors(f"load {name}"), card.activate():
            # What `RawModule(path=...)` does, less the file, which a read-only cache cannot give.
            self._function = driver.moduleGetFunction(driver.moduleLoadData(image), name)
            static = driver.funcGetAttribute(
                driver.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, self._function
            )
            self._shared_limit = card.device.shared_per_block - static
            # Only a permission, to pass 48 kB: occupancy follows what each launch asks for.
            driver.funcSetAttribute(
                self._function,
                driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                self._shared_limit,
            )

    def resident_blocks(self, threads: int, shared_bytes: int) -> int:
        if shared_bytes > self._shared_limit:
            return 0
        if (threads, shared_bytes) not in self._resident:
            with cuda_errors(f"size the grid of {self._name}"), self._card.activate():
                per_sm = self._driver.occupancyMaxActiveBlocksPerMultiprocessor(
                    self._function, threads, shared_bytes
                )
            self._resident[threads, shared_bytes] = per_sm * self._card.device.sm_count
        return self._resident[threads, shared_bytes]

    def launch(
        self,
        blocks: int,
        threads: int,
        shared_bytes: int,
        arguments: bytes,
        stream: int,
        cooperative: bool,
    ) -> None:
        """Calls the driver directly: `RawKernel` would shrink a cooperative grid to fit."""
        driver = self._driver
        if driver.ctxGetCurrent() != self._card.context:
            with self._card.activate():
                return self.launch(blocks, threads, shared_bytes, arguments, stream, cooperative)
        # The driver takes an array of pointers to parameters, and copies them before it returns.
        pointer = ctypes.c_char_p(arguments)
        table = ctypes.addressof(pointer)
        try:
            if cooperative:
                driver.launchCooperativeKernel(
                    self._function, blocks, 1, 1, threads, 1, 1, shared_bytes, stream, table
                )
            else:
                driver.launchKernel(
                    self._function, blocks, 1, 1, threads, 1, 1, shared_bytes, stream, table, 0
                )
        except (RuntimeError, OverflowError) as error:
            raise LaunchRefused(
                f"CUDA failed to launch {self._name} as {blocks} blocks of {threads} threads with "
                f"{shared_bytes} bytes of shared memory: {error}"
            ) from None


@cache
def card(index: int) -> Card:
    return Card(index)


def _describe(runtime: Any, index: int) -> Device:
    def attribute(name: str) -> int:
        return int(runtime.deviceGetAttribute(getattr(runtime, f"cudaDevAttr{name}"), index))

    # The memory clock is in kHz, with two transfers a cycle. Some integrated GPUs report none.
    bandwidth = 2e3 * attribute("MemoryClockRate") * attribute("GlobalMemoryBusWidth") / 8
    properties = runtime.getDeviceProperties(index)
    return Device(
        name=properties["name"].decode(errors="replace"),
        arch=10 * properties["major"] + properties["minor"],
        sm_count=attribute("MultiProcessorCount"),
        shared_per_sm=attribute("MaxSharedMemoryPerMultiprocessor"),
        shared_per_block=attribute("MaxSharedMemoryPerBlockOptin"),
        l2_bytes=attribute("L2CacheSize"),
        bandwidth=bandwidth or 0.2e12,
        threads_per_sm=attribute("MaxThreadsPerMultiProcessor"),
        cooperative=bool(attribute("CooperativeLaunch")),
    )
