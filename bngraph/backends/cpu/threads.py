"""Runs a kernel's tasks on several threads, without the GIL."""

import ctypes
import os
import sys
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cache, partial
from itertools import pairwise
from typing import Any

_KERNEL = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_char_p)
# Less work than this is done before another thread would have woken. PyTorch's threads spin.
_WORTH_POOL_BYTES, _WORTH_PYTORCH_BYTES = 1 << 20, 128 << 10

_forked = False


def _after_fork() -> None:
    global _forked
    _forked = True
    _pool.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def thread_count() -> int:
    """The threads for NumPy arrays: the cores that this process may use, or `OMP_NUM_THREADS`."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return max(min(cores or 1, int(asked) if asked.isdecimal() else sys.maxsize), 1)


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), "bngraph")


@cache
def _pytorch_parallel_for() -> Any:
    """From PyTorch's stable C interface. It honours `torch.set_num_threads`."""
    function = getattr(ctypes.CDLL(sys.modules["torch._C"].__file__), "torch_parallel_for", None)
    if function is not None:
        function.argtypes = *[ctypes.c_int64] * 3, ctypes.c_void_p, ctypes.c_char_p
    return function


def _on_pool(kernel: Callable[..., None], tasks: int, threads: int, words: bytes) -> None:
    threads = min(threads, tasks)
    ends = [tasks * thread // threads for thread in range(threads + 1)]
    others: list[Future[None]] = []
    try:
        for begin, end in pairwise(ends[1:]):
            try:
                others.append(_pool().submit(kernel, begin, end, words))
            except RuntimeError:  # the interpreter is shutting down, and starts no thread
                kernel(begin, end, words)
        kernel(0, ends[1], words)
        wait(others)
    except BaseException:
        wait(others)  # even an interrupt must not free arrays that a thread still writes
        raise


def launcher(address: int, tasks: int, nbytes: int, tensors: bool) -> Callable[[bytes], None]:
    """What runs all of a kernel's tasks, given its words."""
    kernel = _KERNEL(address)
    if tasks == 1 or nbytes < (_WORTH_PYTORCH_BYTES if tensors else _WORTH_POOL_BYTES):
        return partial(kernel, 0, tasks)
    if not tensors:
        return lambda words: _on_pool(kernel, tasks, thread_count(), words)
    parallel_for = _pytorch_parallel_for()

    def launch(words: bytes) -> None:
        # OpenMP's threads do not survive a fork, and a child that waits for them hangs.
        if _forked or parallel_for is None:
            _on_pool(kernel, tasks, sys.modules["torch"].get_num_threads(), words)
        else:
            parallel_for(0, tasks, 1, address, words)

    return launch
