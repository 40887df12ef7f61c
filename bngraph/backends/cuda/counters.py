"""Barrier counters, kept apart for every sequence of launches that may overlap another.

Launches on one stream run in turn, so they share their words. A captured graph may be replayed
on any stream, beside eager work or another graph, so each stream of each capture has words of its
own, zeroed by one node at the start of the graph.

The words come from one pool, reserved when the card opens, and never return to it: nothing says
when a graph dies. Once the pool is used up, each call zeroes words in its own workspace.
"""

import ctypes
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from bngraph.backends.cuda.driver import call_driver
from bngraph.backends.interface import LaunchRefused

_LEGACY_STREAM, _PER_THREAD_STREAM = 1, 2
_RELAXED_CAPTURE = 2
_FEWEST_WORDS, _POOL_WORDS_PER_SM = 1 << 10, 1 << 13


class Counters:
    """The device's context must be current, here and in each call."""

    def __init__(self, runtime: Any, sm_count: int) -> None:
        self._runtime, self._lock = runtime, threading.Lock()
        self._words: dict[object, tuple[int, int]] = {}
        self._next = self._end = 0
        size = 4 * _POOL_WORDS_PER_SM * sm_count
        with suppress(RuntimeError), _allocation_allowed():
            self._next = runtime.malloc(size)
            self._end = self._next + size

    def address(self, count: int, stream: int, spare: int) -> int:
        try:
            key = self._sequence(stream)
            address, capacity = self._words.get(key, (0, -1))
            if capacity < count:
                capacity = max(count, 2 * capacity, _FEWEST_WORDS)
                if address := self._take(4 * capacity):
                    self._runtime.memsetAsync(address, 0, 4 * capacity, stream)
                    self._words[key] = address, capacity
                else:
                    self._runtime.memsetAsync(address := spare, 0, 4 * count, stream)
        except RuntimeError as error:
            raise LaunchRefused(f"CUDA failed to set up barrier counters: {error}") from None
        return address

    def _take(self, size: int) -> int:
        with self._lock:
            if self._next + size > self._end:
                return 0
            self._next += size
            return self._next - size

    def _sequence(self, stream: int) -> object:
        """Equal for launches that run in turn."""
        if stream <= _LEGACY_STREAM:
            return None
        handle, identity = ctypes.c_void_p(stream), ctypes.c_uint64()
        if not is_capturing(self._runtime, stream):
            # A handle may be given out again while the work of a destroyed stream still runs.
            call_driver("cuStreamGetId", handle, ctypes.byref(identity))
            return identity.value
        results = (ctypes.byref(ctypes.c_int()), ctypes.byref(identity), None, None, None)
        call_driver("cuStreamGetCaptureInfo_v2", handle, *results)
        return identity.value, stream, stream == _PER_THREAD_STREAM and threading.get_ident()


def is_capturing(runtime: Any, stream: int) -> bool:
    """The default stream cannot be captured, and to ask about it would end a capture."""
    return stream > _LEGACY_STREAM and bool(runtime.streamIsCapturing(stream))


@contextmanager
def _allocation_allowed() -> Iterator[None]:
    """A capture, even another thread's, forbids `cudaMalloc` to a thread that is not relaxed."""
    mode = ctypes.c_int(_RELAXED_CAPTURE)
    call_driver("cuThreadExchangeStreamCaptureMode", ctypes.byref(mode))
    try:
        yield
    finally:
        call_driver("cuThreadExchangeStreamCaptureMode", ctypes.byref(mode))
