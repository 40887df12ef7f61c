"""An emulated GPU, which is its own array library."""

import ctypes
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bngraph.backends.cuda.planner.device import KB, Device
from bngraph.backends.emulator.compiler import entry, prewarm, runtime
from bngraph.backends.emulator.memory import Allocation, EmulatedArray, Traffic
from bngraph.backends.interface import Form, Kernel, Source
from bngraph.backends.libraries.host import NUMPY
from bngraph.backends.libraries.strided import ALIGNMENT, extent, laid_over, out_of_memory
from bngraph.errors import BackendError

# So small that modest arrays take the plans that large ones take on a card.
TINY = Device("tiny", 90, 4, 24 * KB, 23 * KB, 256 * KB, 1e11)

_BLOCKS_PER_SM = 32
_THREADS_AT_MOST_REGISTERS = 256  # an SM has 65,536 registers, and a thread at most 255
_MOST_BLOCKS = 2**31 - 1


class KernelFault(BackendError):
    """A kernel or a launch that would fail, hang or corrupt memory on a card."""


class Launch(NamedTuple):
    name: str
    blocks: int
    threads: int
    shared_bytes: int
    cooperative: bool
    loaded: int
    stored: int


class _Request(ctypes.Structure):
    """The runtime's `Launch`."""

    _fields_ = (
        ("entry", ctypes.c_void_p),
        ("arguments", ctypes.c_char_p),
        *((name, ctypes.c_uint64) for name in ("blocks", "threads", "shared_bytes", "cooperative")),
        *((name, ctypes.c_uint64) for name in ("seed", "loaded", "stored")),
        ("fault", ctypes.c_char * 400),
    )


class Emulator:
    """`seed` orders threads and blocks: 0 ascending, 1 descending, any other shuffled.

    `memory` limits the bytes of live arrays. A launch has finished when it returns.
    """

    def __init__(self, device: Device = TINY, seed: int = 0, memory: int | None = None) -> None:
        self.device, self.seed, self.memory = device, seed, memory
        self.name = f"the emulator ({device.name})"
        self.launches: list[Launch] = []
        self._allocations: weakref.WeakSet[Allocation] = weakref.WeakSet()
        self._counters: list[Allocation] = []

    @property
    def gpu(self) -> "Emulator":
        return self

    def load(self, sources: Sequence[Source]) -> list[Kernel]:
        prewarm(sources)
        return [EmulatedKernel(self, source) for source in sources]

    def form(self, array: EmulatedArray) -> Form:
        return NUMPY.form(array.host)

    def address(self, array: EmulatedArray) -> int:
        return NUMPY.address(array.host)

    def writable(self, array: EmulatedArray) -> bool:
        return NUMPY.writable(array.host)

    def empty(self, form: Form, misalign: int = 0) -> EmulatedArray:
        """Filled with NaNs, with any strides. Its first element is `misalign` past a 16th byte."""
        before, span = extent(form)
        if self.memory is not None and self.used_memory() + span > self.memory:
            raise out_of_memory(self.name, form)
        try:
            allocation = Allocation(span, (misalign - before) % ALIGNMENT)
        except MemoryError:
            raise out_of_memory(self.name, form) from None
        self._allocations.add(allocation)
        return EmulatedArray(self, allocation, laid_over(np.asarray(allocation), form))

    def from_numpy(self, array: NDArray[Any], misalign: int | None = None) -> EmulatedArray:
        """A kernel that stores to the copy of a read-only array faults."""
        misalign = NUMPY.address(array) % ALIGNMENT if misalign is None else misalign
        copy = self.empty(NUMPY.form(array), misalign)
        copy.host[...] = array
        copy.host.flags.writeable = copy.allocation.record.writable = NUMPY.writable(array)
        return copy

    def to_numpy(self, array: EmulatedArray) -> NDArray[Any]:
        form = self.form(array)
        copy = laid_over(np.zeros(extent(form)[1], np.uint8), form)
        copy[...] = array.host
        return copy

    def maker(self, form: Form) -> Callable[[], tuple[Any, int]]:
        return lambda: (array := self.empty(form), self.address(array))

    def activate(self) -> AbstractContextManager[object]:
        return nullcontext()

    def stream(self) -> int:
        return 0

    def counters(self, count: int, spare: int) -> int:
        if not self._counters or self._counters[-1].size < 4 * count:
            self._counters.append(Allocation(4 * count, 0))
            np.asarray(self._counters[-1]).fill(0)
        return int(self._counters[-1].record.start)

    def used_memory(self) -> int:
        return sum(allocation.size for allocation in self._allocations)

    def traffic(self, array: EmulatedArray | None = None) -> Traffic:
        """Since the last reset: of the memory that `array` is a view of, or of all launches."""
        counts: Sequence[Any] = self.launches if array is None else [array.allocation.record]
        return Traffic(sum(each.loaded for each in counts), sum(each.stored for each in counts))

    def reset_traffic(self) -> None:
        self.launches.clear()
        for allocation in self._allocations:
            allocation.record.loaded = allocation.record.stored = 0

    def recover(self) -> None:
        """A launch that faulted may have left arrivals in its counters."""
        for words in self._counters:
            np.asarray(words).fill(0)


class EmulatedKernel:
    def __init__(self, emulator: Emulator, source: Source) -> None:
        self._emulator, self._name, self._entry = emulator, source.name, entry(source)

    def resident_blocks(self, threads: int, shared_bytes: int) -> int:
        """What a card guarantees: the compiler may use all registers that the bounds allow."""
        device = self._emulator.device
        if not 0 < threads <= self._entry.most_threads or shared_bytes > device.shared_per_block:
            return 0
        reserved = min(KB, device.shared_per_sm - device.shared_per_block)
        taken = -(-(shared_bytes + reserved) // 128) * 128
        promised = self._entry.most_threads * max(self._entry.blocks_per_sm, 1)
        room = min(max(promised, _THREADS_AT_MOST_REGISTERS), device.threads_per_sm)
        return device.sm_count * min(
            room // (-(-threads // 32) * 32),
            device.shared_per_sm // max(taken, 1),
            _BLOCKS_PER_SM,
        )

    def launch(
        self,
        blocks: int,
        threads: int,
        shared_bytes: int,
        arguments: bytes,
        stream: int,
        cooperative: bool,
    ) -> None:
        if refusal := self._refusal(blocks, threads, shared_bytes, arguments, cooperative):
            raise KernelFault(f"{self._name} cannot be launched: {refusal}")
        emulator, grid = self._emulator, (blocks, threads, shared_bytes, cooperative)
        request = _Request(ctypes.addressof(self._entry), arguments, *grid, emulator.seed)
        runtime().run_grid(ctypes.byref(request))
        if request.fault:
            emulator.recover()
            raise KernelFault(f"{self._name}: {request.fault.decode()}")
        emulator.launches.append(Launch(self._name, *grid, request.loaded, request.stored))

    def _refusal(
        self, blocks: int, threads: int, shared_bytes: int, arguments: bytes, cooperative: bool
    ) -> str | None:
        device, most_threads = self._emulator.device, min(self._entry.most_threads, 1024)
        if len(arguments) != self._entry.argument_bytes:
            return f"it takes {self._entry.argument_bytes} bytes of arguments, not {len(arguments)}"
        if len(arguments) > 4 * KB:
            return "its arguments exceed 4 kB"
        if not 0 < blocks <= _MOST_BLOCKS:
            return f"a grid cannot have {blocks} blocks"
        if not 0 < threads <= most_threads:
            return f"its blocks have 1 to {most_threads} threads, not {threads}"
        if not 0 <= shared_bytes <= device.shared_per_block:
            return (
                f"a block has {device.shared_per_block} bytes of shared memory, not {shared_bytes}"
            )
        if cooperative and not device.cooperative:
            return "this device has no cooperative launch"
        resident = self.resident_blocks(threads, shared_bytes)
        if resident < (blocks if cooperative else 1):
            return f"only {resident} of its {blocks} blocks can be resident"
        return None
