"""From a call to kernels that are ready to run: planned, perhaps tuned, and checked."""

import os
import sys
from dataclasses import replace

from bngraph.backends.cuda.planner.device import Device
from bngraph.backends.cuda.runner import KernelRunner
from bngraph.backends.cuda.trial import check_new_kernels
from bngraph.backends.cuda.tuning import tuned_plan
from bngraph.backends.interface import Library, Runner
from bngraph.backends.libraries.on_card import CardLibrary
from bngraph.backends.supplying import on_slices
from bngraph.schedule.arrays import Call

# NCCL's kernels take up to this many SMs. A grid that needs them too would wait for a collective.
_SMS_FOR_COLLECTIVES = 32


def usable(device: Device) -> Device:
    """The device, less what grid barriers must leave alone."""
    if os.environ.get("BNGRAPH_BARRIERS") == "0":
        return replace(device, cooperative=False)
    ranks = sys.modules.get("torch.distributed")
    if ranks and ranks.is_available() and ranks.is_initialized() and ranks.get_world_size() > 1:
        return replace(device, reserved_sms=_SMS_FOR_COLLECTIVES)
    return device


def cuda_runner(call: Call, library: Library, barriers: bool = True) -> Runner:
    gpu = library.gpu
    assert gpu is not None
    device = usable(gpu.device) if barriers else replace(gpu.device, cooperative=False)

    def make(each: Call) -> Runner:
        if not isinstance(library, CardLibrary):
            return KernelRunner(each, library, gpu, device)
        runner = KernelRunner(each, library, gpu, device, tuned_plan(each, library, device))
        check_new_kernels(runner, library)
        return runner

    return on_slices(make, call, library)


def barrier_free_runner(call: Call, library: Library) -> Runner:
    return cuda_runner(call, library, barriers=False)
