"""Barrier counters, kept apart for every sequence of launches that may overlap another.

Launches on one stream run in turn, so they share their words. A captured graph may be replayed
on any stream, beside eager work or another graph, so each stream of each capture has words of its
own, zeroed by one node at the start of the graph.

The words come straight from the runtime and are never freed: nothing says when a graph dies, and
a framework's allocator would put them in a graph's private pool, or hand them out again.
"""

import ctypes
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from bngraph.errors import BackendError

_PER_THREAD_STREAM = 2  # one handle, which names a different stream on each thread
_RELAXED_CAPTURE = 2
_FEWEST_WORDS = 1 << 12


class Counters:
    def __init__(self, runtime: Any) -> None:
        self._runtime = runtime
        self._words: dict[tuple[int, int | None], tuple[int, int]] = {}
        self._of_thread = threading.local()

    def address(self, count: int, stream: int) -> int:
        """The device's context must be current."""
        try:
            # The default stream cannot be captured, and to ask about it would end a capture.
            capturing = stream > 1 and self._runtime.streamIsCapturing(stream)
            key = (stream, _capture_id(stream) if capturing else None)
            words = self._words
            if stream == _PER_THREAD_STREAM:
                words = vars(self._of_thread).setdefault("words", {})
            address, capacity = words.get(key, (0, -1))
            if capacity < count:
                capacity = max(count, 2 * capacity, _FEWEST_WORDS)
                with _allocation_allowed():
                    address = self._runtime.malloc(4 * capacity)
                self._runtime.memsetAsync(address, 0, 4 * capacity, stream)
                words[key] = address, capacity
        except RuntimeError as error:
            raise BackendError(f"CUDA failed to allocate barrier counters: {error}") from None
        return address


@cache
def cuda_driver() -> ctypes.CDLL:
    """For the two calls that CuPy does not bind."""
    return ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")


def _call(function: str, *arguments: object) -> None:
    if status := getattr(cuda_driver(), function)(*arguments):
        raise RuntimeError(f"{function} returned error {status}")


def _capture_id(stream: int) -> int:
    status, identity = ctypes.c_int(), ctypes.c_uint64()
    results = (ctypes.byref(status), ctypes.byref(identity), None, None, None)
    _call("cuStreamGetCaptureInfo_v2", ctypes.c_void_p(stream), *results)
    return identity.value


@contextmanager
def _allocation_allowed() -> Iterator[None]:
    """A capture, even another thread's, forbids `cudaMalloc` to a thread that is not relaxed."""
    mode = ctypes.c_int(_RELAXED_CAPTURE)
    _call("cuThreadExchangeStreamCaptureMode", ctypes.byref(mode))
    try:
        yield
    finally:
        _call("cuThreadExchangeStreamCaptureMode", ctypes.byref(mode))
