"""Runs a call as compiled kernels on the host."""

import ctypes
import mmap
import struct
from collections.abc import Mapping
from functools import lru_cache
from operator import itemgetter
from typing import Any

from bngraph.backends.cpu import jit
from bngraph.backends.cpu.host import Host, this_host
from bngraph.backends.cpu.kernel import kernel_text
from bngraph.backends.cpu.memory import LINE_BYTES
from bngraph.backends.cpu.plan import CpuKernel, CpuLaunch, CpuPlan, plan_cpu
from bngraph.backends.cpu.slab import Variant
from bngraph.backends.cpu.threads import launcher
from bngraph.backends.interface import Library, Runner
from bngraph.backends.libraries.host import NumPyLibrary
from bngraph.backends.numpy_backend import NumpyRunner
from bngraph.backends.supplying import on_slices
from bngraph.errors import BackendError
from bngraph.schedule.arrays import Call, Storage, contiguous

_HUGE_PAGE_BYTES = 2 << 20


def cpu_runner(call: Call, library: Library, host: Host | None = None) -> Runner:
    if not all(map(all, call.lengths.values())):
        return NumpyRunner(call, library)  # with no elements there is nothing to compile
    host = host or this_host()
    if not host.converts_float16 and any(s.dtype == "float16" for s in call.storage.values()):
        raise BackendError("this processor has no instructions for float16")
    return on_slices(lambda each: CpuRunner(plan_cpu(each, host), library), call, library)


@lru_cache(maxsize=1024)
def _compiled(variant: Variant, host: Host) -> int:
    return jit.load(kernel_text(variant).text, host)


class _Step:
    def __init__(self, kernel: CpuKernel, launch: CpuLaunch, host: Host, tensors: bool) -> None:
        text, address = kernel_text(kernel.variant), _compiled(kernel.variant, host)
        self.run = launcher(address, launch.tasks, launch.nbytes, tensors)
        self.pack = struct.Struct("Q" * len(text.arrays) + "d" * len(text.numbers)).pack
        self.arguments = itemgetter(*text.arrays, *text.numbers)
        fixed = [launch.words.get(key, 0) for key in text.fixed]
        kinds = "".join("d" if isinstance(word, float) else "q" for word in fixed)
        self.fixed = struct.pack(kinds, *fixed)


class CpuRunner:
    """All kernels are compiled, and all memory is taken, before the first one runs."""

    def __init__(self, plan: CpuPlan, library: Library) -> None:
        self.plan, self.library = plan, library
        self.packed: dict[str, Storage] = {}
        call, tensors = plan.call, not isinstance(library, NumPyLibrary)
        self.steps = [
            _Step(kernel, launch, plan.host, library.name.startswith("PyTorch"))
            for kernel in plan.kernels
            for launch in kernel.launches
        ]
        self.makers = [(name, library.maker(form)) for name, form in call.forms.items()]
        self.offsets, end = {}, 0
        for name, nbytes in plan.workspace.items():
            self.offsets[name], end = end, end + nbytes + -nbytes % LINE_BYTES
        self.workspace = library.maker(contiguous([end + LINE_BYTES], "uint8")) if end else None
        sizes = {name: call.storage[name].nbytes(call.lengths) for name in call.forms}
        # NumPy asks for huge pages itself.
        self.huge = {
            n: size for n, size in sizes.items() if tensors and size >= 2 * _HUGE_PAGE_BYTES
        }

    def __call__(self, given: Mapping[str, Any], addresses: Mapping[str, int]) -> dict[str, Any]:
        words, results = {**given, **addresses, **self.offsets}, {}
        for name, make in self.makers:
            results[name], words[name] = make()
        if self.workspace:
            _workspace, start = self.workspace()
            for name, offset in self.offsets.items():
                words[name] = start + -start % LINE_BYTES + offset
        for name, nbytes in self.huge.items():
            _ask_for_huge_pages(words[name], nbytes)
        for step in self.steps:
            step.run(step.pack(*step.arguments(words)) + step.fixed)
        return results


def _ask_for_huge_pages(address: int, nbytes: int) -> None:
    """Faulting in a fresh result a small page at a time takes as long as computing it."""
    if hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -address % mmap.PAGESIZE
        start, length = address + skipped, (nbytes - skipped) // mmap.PAGESIZE * mmap.PAGESIZE
        _libc().madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)


@lru_cache(maxsize=1)
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
