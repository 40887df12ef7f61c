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

_COUNTER_STRIDE = 32  # as in fold.cuh
_WORKSPACE_ALIGNMENT = 128


class _Step:
    """One launch, with all that does not change from call to call worked out."""

    def __init__(self, launch: PlannedLaunch, source: KernelSource, kernel: Kernel) -> None:
        tiling = launch.tiling
        self.kernel, self.packing, self.barrier = kernel, source.packing, tiling.barrier
        self.grid = tiling.blocks, tiling.shape.threads, tiling.shared_bytes
        self.name = source.name
        self.pack = source.packing.head.pack
        self.counters = tiling.blocks // tiling.parts * _COUNTER_STRIDE if tiling.barrier else 0

    def fits(self) -> bool:
        blocks, threads, shared_bytes = self.grid
        return not self.barrier or self.kernel.resident_blocks(threads, shared_bytes) >= blocks

    def launch(self, addresses: Mapping[str, int], given: Mapping[str, Any], stream: int) -> None:
        packing = self.packing
        head = self.pack(
            *[addresses[name] for name in packing.pointers],
            *[given[name] for name in packing.numbers],
        )
        self.kernel.launch(*self.grid, head + packing.constant, stream, self.barrier)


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
        self.forms = {**call.forms, **bits}
        self.counters = max((step.counters for step in self.steps), default=0)
        self.offsets, end = {}, 0
        for name, nbytes in (self.plan.workspace() | {COUNTERS: 4 * self.counters}).items():
            self.offsets[name], end = end, ceil_to(end + nbytes, _WORKSPACE_ALIGNMENT)
        self.workspace = contiguous([end], "uint8") if end else None
        # A kernel takes pointers that only other tilings of it use.
        self.unused = {name: 0 for step in self.steps for name in step.packing.pointers}

    def _load(self, plan: Plan, gpu: Gpu) -> None:
        sources = [kernel_source(plan, launch) for launch in plan.launches]
        kernels = gpu.load([each.source for each in sources])
        self.plan = plan
        self.steps = list(map(_Step, plan.launches, sources, kernels))

    def __call__(self, given: Mapping[str, Any], addresses: Mapping[str, int]) -> dict[str, Any]:
        library = self.library
        with library.activate():
            results = {name: library.empty(form) for name, form in self.forms.items()}
            located = {**self.unused, **addresses}
            for name, array in results.items():
                located[name] = library.address(array)
            if self.workspace:
                # The allocator orders its reuse after the work queued on this stream.
                workspace = library.empty(self.workspace)
                start = library.address(workspace)
                for name, offset in self.offsets.items():
                    located[name] = start + offset
            if self.counters:
                located[COUNTERS] = library.counters(self.counters, located[COUNTERS])
            stream = library.stream()
            try:
                for step in self.steps:
                    step.launch(located, given, stream)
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
