"""Arrays on an emulated device."""

import ctypes
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bngraph.backends.emulator.compiler import runtime
from bngraph.backends.interface import Library

POISON = 0xFF
# Larger spans stay zeros that take no memory until touched, for views with huge strides.
LARGEST_POISONED = 256 << 20


class Traffic(NamedTuple):
    """Bytes moved between kernels and global memory."""

    loaded: int
    stored: int


class AccessRecord(ctypes.Structure):
    """The runtime's `Array`."""

    _fields_ = tuple(
        (name, ctypes.c_uint64) for name in ("start", "end", "loaded", "stored", "writable")
    )


class Allocation:
    """Guarded memory, which NumPy reads as bytes and keeps alive for as long as a view needs it."""

    def __init__(self, size: int, misalignment: int) -> None:
        allocate = runtime().allocate
        allocate.restype = ctypes.POINTER(AccessRecord)
        found = allocate(ctypes.c_size_t(min(size, 1 << 62)), ctypes.c_size_t(misalignment))
        if not found:
            raise MemoryError
        weakref.finalize(self, runtime().release, found).atexit = False
        self.size = size
        self.record: AccessRecord = found.contents
        self.__array_interface__ = {
            "version": 3,
            "shape": (size,),
            "typestr": "|u1",
            "data": (self.record.start, False),
        }
        if size <= LARGEST_POISONED:
            np.asarray(self).fill(POISON)


@dataclass(frozen=True, eq=False)
class EmulatedArray:
    """`host` is a live NumPy view of the same memory."""

    library: Library
    allocation: Allocation
    host: NDArray[Any]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.host.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.host.dtype

    def view(self, choose: Callable[[NDArray[Any]], NDArray[Any]]) -> "EmulatedArray":
        """Any NumPy view of this array, as in `array.view(np.transpose)`."""
        chosen = choose(self.host)
        if chosen.size and not np.may_share_memory(chosen, self.host):
            raise ValueError("a view must not copy: the copy would not be on the device")
        return EmulatedArray(self.library, self.allocation, chosen)

    def __getitem__(self, index: Any) -> "EmulatedArray":
        return self.view(lambda host: host[index])

    def __repr__(self) -> str:
        return f"EmulatedArray({self.host!r})"
