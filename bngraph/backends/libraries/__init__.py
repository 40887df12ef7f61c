"""The array libraries that bngraph takes arrays from. None is imported before the user has."""

import sys
from collections.abc import Callable
from functools import cache
from operator import attrgetter
from typing import Any

import numpy as np

from bngraph.backends.interface import Library
from bngraph.backends.libraries.host import NUMPY
from bngraph.backends.libraries.strided import numpy_dtype
from bngraph.errors import BackendError, OptionError

__all__ = ["BACKENDS", "gpu_available", "library_of", "named_library", "numpy_dtype"]

BACKENDS = ("cpu", "numpy", "cuda", "emulator")

_finders: dict[type, Callable[[Any], Library]] = {}


def library_of(array: object) -> Library | None:
    """The library and device that hold `array`, or `None` if it is no array that bngraph knows."""
    finder = _finders.get(type(array))
    if finder is None:
        finder = _finder_for(type(array))
        if finder is None:
            return None
        _finders[type(array)] = finder
    return finder(array)


def _finder_for(kind: type) -> Callable[[Any], Library] | None:
    def derives_from(module: str, name: str) -> bool:
        return issubclass(kind, getattr(sys.modules.get(module), name, ()))

    if issubclass(kind, np.ndarray):
        return lambda _: NUMPY
    if derives_from("torch", "Tensor"):
        from bngraph.backends.libraries.pytorch import library_of_tensor

        return library_of_tensor
    if derives_from("paddle", "Tensor"):
        from bngraph.backends.libraries.paddle import library_of_paddle_tensor

        return library_of_paddle_tensor
    if derives_from("cupy", "ndarray"):
        from bngraph.backends.libraries.cupy import cupy_library

        return lambda array: cupy_library(array.data.device_id)
    if derives_from("bngraph.backends.emulator.memory", "EmulatedArray"):
        return attrgetter("library")
    return None


def named_library(name: str) -> Library:
    if name in ("cpu", "numpy"):
        return NUMPY
    if name == "cuda":
        from bngraph.backends.cuda.card import cuda_errors, cupy_cuda

        runtime = cupy_cuda().runtime  # first, as it says how to install a missing CuPy
        from bngraph.backends.libraries.cupy import cupy_library

        with cuda_errors("find the current device"):
            return cupy_library(runtime.getDevice())
    if name == "emulator":
        return _emulated_h100()
    raise OptionError(f"no back end is named {name!r}: choose one of {', '.join(BACKENDS)}")


@cache
def _emulated_h100() -> Library:
    from bngraph.backends.cuda.planner.device import DEVICES
    from bngraph.backends.emulator import Emulator

    return Emulator(DEVICES["h100"])


@cache
def gpu_available() -> bool:
    """Whether CuPy is installed and sees a card."""
    from bngraph.backends.cuda.card import cupy_cuda
    from bngraph.backends.cuda.driver import cuda_driver

    try:
        cuda_driver()  # a missing driver shows at once, where importing CuPy takes a second
        cupy_cuda()
    except (OSError, BackendError):
        return False
    return True
