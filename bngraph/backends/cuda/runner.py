"""Runs a call as generated kernels, on a card or on the emulator."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from bngraph.backends.cuda.arguments import COUNTERS
from bngraph.backends.cuda.kernel_source import KernelSource, kernel_source
from bngraph.backends.cuda.planner.device import Device
from bngraph.backends.cuda.planner.launch import PlannedLaunch
from bngraph.backends.cuda.planner.plan import Plan, plan_call
from bngraph.backends.cuda.planner.tiling import ceil_to
from bngraph.backends.interface import Gpu, Kernel, LaunchRefused, Library
from bngraph.errors import BackendError
from bngraph.schedule.arrays import Call, contiguous
from bngraph.support.memo import picker

_COUNTER_STRIDE = 32  # as in fold.cuh
_WORKSPACE_ALIGNMENT = 128


class _Step:
    """One launch, with all that does not change from call to call worked out."""

    def __init__(self, launch: PlannedLaunch, source: KernelSource, kernel: Kernel) -> None:
        tiling = launch.tiling
        self.kernel, self.barrier, packing = kernel, tiling.barrier, source.packing
        self.grid = tiling.blocks, tiling.shape.threads, tiling.shared_bytes
        self.name = source.name
        self.pointers, self.pack, self.constant = (
            packing.pointers,
            packing.head.pack,
            packing.constant,
        )
        self.arguments = picker(packing.pointers + packing.numbers)
        self.counters = tiling.blocks // tiling.parts * _COUNTER_STRIDE if tiling.barrier else 0

    def fits(self) -> bool:
        blocks, threads, shared_bytes = self.grid
        return not self.barrier or self.kernel.resident_blocks(threads, shared_bytes) >= blocks


class KernelRunner:
    """All kernels are compiled, and all memory is taken, before the first launch of a call."""

    def __init__(
        self, call: Call, library: Library, gpu: Gpu, device: Device, plan: Plan | None = None
    ) -> None:
        self.library = library
        with library.activate():
            self._load(plan or plan_call(call, device), gpu)
            if not all(step.fits() for step in self.steps):
                # The device holds fewer blocks than its description says.
                self._load(plan_call(call, replace(device, cooperative=False)), gpu)
        self.packed = self.plan.packed
        bits = {name: contiguous([self.plan.nbytes(name)], "uint8") for name in self.packed}
        self.makers = [(name, library.maker(form)) for name, form in {**call.forms, **bits}.items()]
        self.counters = max((step.counters for step in self.steps), default=0)
        self.offsets, end = {}, 0
        for name, nbytes in (self.plan.workspace() | {COUNTERS: 4 * self.counters}).items():
            self.offsets[name], end = end, ceil_to(end + nbytes, _WORKSPACE_ALIGNMENT)
        self.workspace = library.maker(contiguous([end], "uint8")) if end else None
        known = {*call.storage, *(self.offsets if end else ())}
        # A kernel takes pointers that only other tilings of it use.
        self.unused = {
            name: 0 for step in self.steps for name in step.pointers if name not in known
        }

    def _load(self, plan: Plan, gpu: Gpu) -> None:
        sources = [kernel_source(plan, launch) for launch in plan.launches]
        kernels = gpu.load([each.source for each in sources])
        self.plan = plan
        self.steps = list(map(_Step, plan.launches, sources, kernels))

    def __call__(self, given: Mapping[str, Any], addresses: Mapping[str, int]) -> dict[str, Any]:
        words, results = {**self.unused, **given, **addresses}, {}
        for name, make in self.makers:
            results[name], words[name] = make()
        if self.workspace:
            # The allocator orders its reuse after the work queued on this stream.
            _workspace, start = self.workspace()
            for name, offset in self.offsets.items():
                words[name] = start + offset
        if self.counters:
            words[COUNTERS] = self.library.counters(self.counters, words[COUNTERS])
        stream = self.library.stream()
        try:
            for step in self.steps:
                packed = step.pack(*step.arguments(words)) + step.constant
                blocks, threads, shared_bytes = step.grid
                step.kernel.launch(blocks, threads, shared_bytes, packed, stream, step.barrier)
        except LaunchRefused as refusal:
            if self._overwrites_before(step):
                raise BackendError(f"{refusal}, after an array was updated in place") from None
            raise
        return results

    def _overwrites_before(self, step: _Step) -> bool:
        """If so, a second try would update state twice."""
        return any(
            store.name in self.plan.call.program.given
            for launch in self.plan.launches[: self.steps.index(step)]
            for store in launch.cell_stores + launch.group.element_stores
            if store in launch.cell_stores or store.level in launch.sweeps
        )
