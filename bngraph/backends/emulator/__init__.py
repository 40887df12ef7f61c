"""Runs the generated CUDA kernels on a CPU, and checks what a card would leave to chance."""

from bngraph.backends.emulator.compiler import prewarm
from bngraph.backends.emulator.gpu import TINY, Emulator, KernelFault, Launch
from bngraph.backends.emulator.memory import EmulatedArray, Traffic

__all__ = ["TINY", "EmulatedArray", "Emulator", "KernelFault", "Launch", "Traffic", "prewarm"]
