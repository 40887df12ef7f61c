"""The calls into the CUDA driver that CuPy does not bind, or that must work without CuPy.

It imports only the standard library, because the Makefile runs it before anything is installed.
It then prints the release of CUDA whose CuPy suits this machine, or nothing.
"""

import ctypes
import os
from contextlib import suppress
from functools import cache
from typing import NamedTuple

_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76
OLDEST_FOR_CUDA_13 = 75


class FoundCard(NamedTuple):
    name: str
    arch: int


@cache
def cuda_driver() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")


def call_driver(function: str, *arguments: object) -> None:
    if status := getattr(cuda_driver(), function)(*arguments):
        raise RuntimeError(f"{function} returned error {status}")


def _integer(function: str, *arguments: object) -> int:
    value = ctypes.c_int()
    call_driver(function, ctypes.byref(value), *arguments)
    return value.value


def driver_version() -> int:
    """The newest CUDA that the driver runs: 12090 for 12.9."""
    return _integer("cuDriverGetVersion")


def found_cards() -> list[FoundCard]:
    call_driver("cuInit", 0)
    cards = []
    for index in range(_integer("cuDeviceGetCount")):
        device, name = _integer("cuDeviceGet", index), ctypes.create_string_buffer(256)
        call_driver("cuDeviceGetName", name, len(name), device)
        major, minor = (
            _integer("cuDeviceGetAttribute", each, device)
            for each in (_CAPABILITY_MAJOR, _CAPABILITY_MINOR)
        )
        cards.append(FoundCard(name.value.decode(errors="replace"), 10 * major + minor))
    return cards


def suitable_release() -> int | None:
    """13 or 12: the newest that both the driver and every card support."""
    with suppress(OSError, RuntimeError):
        major, cards = driver_version() // 1000, found_cards()
        if cards and major >= 12:
            recent = all(card.arch >= OLDEST_FOR_CUDA_13 for card in cards)
            return 13 if major >= 13 and recent else 12
    return None


if __name__ == "__main__":
    print(suitable_release() or "")
