"""Optional autotuning: times the best plan of each family on the card, and remembers the winner.

It runs on scratch arrays, so the caller's state is never touched, and never during a capture.
"""

import os
import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from bngraph.backends.cuda.card import cuda_errors
from bngraph.backends.cuda.kernel_source import kernel_source
from bngraph.backends.cuda.planner.device import Device
from bngraph.backends.cuda.planner.plan import Plan, family_plans
from bngraph.backends.cuda.planner.tiling import ceil_to
from bngraph.backends.cuda.runner import KernelRunner
from bngraph.backends.libraries.on_card import CardLibrary
from bngraph.errors import BackendError
from bngraph.schedule.arrays import VECTOR_BYTES, Call, contiguous
from bngraph.support.cache import DiskCache, cache_key

_REPEATS = 5
# Another plan must win by more than the noise of such a short measurement.
_MARGIN = 0.97
# Repeated, this byte is an ordinary number in every float format, and true as a mask.
_FILLER = 0x3C
_FLUSHES = 8


def tuned_plan(call: Call, library: CardLibrary, device: Device) -> Plan | None:
    """`None` leaves the choice to the cost model."""
    if os.environ.get("BNGRAPH_AUTOTUNE", "0") in ("", "0"):
        return None
    plans, disk = family_plans(call, device), DiskCache("tuning")
    key = cache_key(device, [_identity(plan) for plan in plans])
    if remembered := disk.read(key):
        return plans[remembered[0]]
    with library.activate(), cuda_errors("tune a kernel"):
        if len(plans) == 1 or library.capturing():
            return plans[0]
        try:
            times = _milliseconds(call, plans, library)
        except BackendError:  # no memory for the scratch arrays, which the call itself may not need
            return plans[0]
    times[0] *= _MARGIN
    best = times.index(min(times))
    disk.write(key, bytes([best]))
    return plans[best]


def _identity(plan: Plan) -> list[object]:
    sources = [kernel_source(plan, launch) for launch in plan.launches]
    grids = [launch.tiling for launch in plan.launches]
    return [grids, [(each.source, each.packing.constant) for each in sources]]


def _milliseconds(call: Call, plans: list[Plan], library: CardLibrary) -> list[float]:
    runtime, stream = library.gpu.runtime, library.stream()
    runners = [KernelRunner(call, library, library.gpu, plan.device, plan) for plan in plans]
    held, addresses = _scratch(call, library)
    flushed = 2 * library.gpu.device.l2_bytes
    held.append(library.empty(contiguous([flushed], "uint8")))
    numbers = dict.fromkeys(call.program.given, 0.5)

    def once(runner: KernelRunner) -> float:
        # This empties L2, and keeps the card busy while the host queues the launches.
        for _ in range(_FLUSHES):
            runtime.memsetAsync(library.address(held[-1]), 0, flushed, stream)
        runtime.eventRecord(start, stream)
        runner(numbers, addresses)
        runtime.eventRecord(end, stream)
        runtime.eventSynchronize(end)
        return float(runtime.eventElapsedTime(start, end))

    with _event(runtime) as start, _event(runtime) as end:
        return [statistics.median(once(runner) for _ in range(_REPEATS)) for runner in runners]


def _scratch(call: Call, library: CardLibrary) -> tuple[list[Any], dict[str, int]]:
    """An array with the strides and alignment of each that the call is given."""
    held, addresses = [], {}
    for name, storage in call.storage.items():
        if name not in call.forms:
            reaches = [
                max(call.lengths[axis][i] - 1, 0) * stride * storage.item_bytes
                for (axis, i), stride in storage.strides.items()
            ]
            before = ceil_to(-sum(min(each, 0) for each in reaches), VECTOR_BYTES)
            size = before + sum(max(each, 0) for each in reaches) + 2 * VECTOR_BYTES
            held.append(library.empty(contiguous([size], "uint8")))
            start = library.address(held[-1])
            library.gpu.runtime.memsetAsync(start, _FILLER, size, library.stream())
            addresses[name] = start + before + storage.alignment % VECTOR_BYTES
    return held, addresses


@contextmanager
def _event(runtime: Any) -> Iterator[int]:
    event = runtime.eventCreate()
    try:
        yield event
    finally:
        runtime.eventDestroy(event)
