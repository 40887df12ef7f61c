"""Sends CPU tensors down the path of CUDA tensors, with the kernels run by the emulator."""

from contextlib import contextmanager
from unittest import mock

import torch

from bngraph.backends.libraries import named_library
from bngraph.backends.libraries.pytorch import TORCH_CPU
from bngraph.backends.table import prepare
from bngraph.runtime import specialization
from bngraph.torch import modes, prepared


class EmulatedRunner:
    """The emulator checks every access against its own arrays, so tensors are copied in and out."""

    def __init__(self, call, library, chosen):
        self.call, self.emulator = call, named_library("emulator")
        self.kernels = prepare(call, self.emulator)
        self.packed = self.kernels.packed

    def __call__(self, given, addresses):
        emulator, program = self.emulator, self.call.program
        host = {
            name: TORCH_CPU.to_numpy(value)
            for name, value in given.items()
            if name in program.given and torch.is_tensor(value)
        }
        staged = {
            name: emulator.from_numpy(array, misalign=addresses[name] % 16)
            for name, array in host.items()
        }
        places = {name: emulator.address(array) for name, array in staged.items()}
        results = {}
        for name, array in self.kernels({**given, **staged}, places).items():
            results[name] = TORCH_CPU.empty(
                self.call.forms.get(name) if name not in self.packed else emulator.form(array)
            )
            TORCH_CPU.to_numpy(results[name])[...] = array.host
        for result in program.results:
            if result.name in staged:
                host[result.name][...] = staged[result.name].host
        return results


def forget_prepared_calls():
    for mode in modes.MODES.values():
        mode.prepared.clear()
        mode.recent.clear()


@contextmanager
def emulated_kernels():
    """Yields the list of launches."""
    emulator = named_library("emulator")
    emulator.reset_traffic()
    forget_prepared_calls()
    try:
        with (
            mock.patch.object(specialization, "prepare", EmulatedRunner),
            mock.patch.object(prepared, "TORCH_CPU"),
        ):
            yield emulator.launches
    finally:
        forget_prepared_calls()
