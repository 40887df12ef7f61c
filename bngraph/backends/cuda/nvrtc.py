"""CUDA source to machine code, with NVRTC 12 or 13. It needs no driver, card or CuPy."""

import ctypes
import importlib.util
import os
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from bngraph.backends.interface import Source
from bngraph.errors import BackendError
from bngraph.support.cache import DiskCache, cache_key

DEVICE_HEADER = Path(__file__).with_name("device.cuh")
MAJORS = (13, 12)
# CuPy's own compiler flushes denormals to zero, with no way to turn that off.
OPTIONS = ("--std=c++17", "--ftz=false", "--ptxas-options=-v")
_THRIFT, _THRIFTS = "BN_THRIFT", 3  # as in sweep.cuh


class Cubin(NamedTuple):
    image: bytes
    log: str
    registers: int
    spilled_bytes: int
    stack_bytes: int


@cache
def device_header() -> str:
    return DEVICE_HEADER.read_text(encoding="utf-8")


def full_text(source: Source) -> str:
    return f"{device_header()}\n{source.text}"


class Nvrtc:
    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library
        library.nvrtcGetErrorString.restype = ctypes.c_char_p
        major, minor = ctypes.c_int(), ctypes.c_int()
        self._call("nvrtcVersion", ctypes.byref(major), ctypes.byref(minor))
        self.version = (major.value, minor.value)

    def __str__(self) -> str:
        return "NVRTC {}.{}".format(*self.version)

    def compile(self, source: Source, arch: int) -> Cubin:
        """Each architecture needs other registers, so batches of loads shrink until none spills."""
        tries = []
        for thrift in range(_THRIFTS if _THRIFT in source.text else 1):
            tries.append(self._compile(source, arch, f"-D{_THRIFT}={thrift}"))
            if not tries[-1].spilled_bytes:
                break
        return min(tries, key=lambda cubin: cubin.spilled_bytes)

    def _compile(self, source: Source, arch: int, macro: str) -> Cubin:
        program = ctypes.c_void_p()
        text, file_name = full_text(source).encode(), f"{source.name}.cu".encode()
        self._call("nvrtcCreateProgram", ctypes.byref(program), text, file_name, 0, None, None)
        try:
            options = [
                option.encode() for option in (f"--gpu-architecture=sm_{arch}", macro, *OPTIONS)
            ]
            failed = self._library.nvrtcCompileProgram(
                program, len(options), (ctypes.c_char_p * len(options))(*options)
            )
            log = self._fetch(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
            if failed:
                raise BackendError(f"{self} cannot compile {source.name} for sm_{arch}:\n{log}")
            image = self._fetch(program, "CUBIN")
        finally:
            self._call("nvrtcDestroyProgram", ctypes.byref(program))

        def reported(what: str) -> int:
            return max(map(int, re.findall(rf"(\d+) {what}", log)), default=0)

        uses = ("registers", "bytes spill stores", "bytes stack frame")
        return Cubin(image, log, *map(reported, uses))

    def cached_images(self, sources: Sequence[Source], arch: int) -> list[bytes]:
        """Cubins from the disk cache. Those that it lacks are compiled side by side and kept."""
        disk = DiskCache("cubin")

        def image(source: Source) -> bytes:
            key = cache_key(self.version, arch, OPTIONS, full_text(source))
            found = disk.read(key)
            if found is None:
                found = self.compile(source, arch).image
                disk.write(key, found)
            return found

        if len(sources) < 2:
            return [image(source) for source in sources]
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            return list(pool.map(image, sources))

    def _fetch(self, program: ctypes.c_void_p, what: str) -> bytes:
        size = ctypes.c_size_t()
        self._call(f"nvrtcGet{what}Size", program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        self._call(f"nvrtcGet{what}", program, buffer)
        return buffer.raw

    def _call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._library, function)(*arguments):
            reason = self._library.nvrtcGetErrorString(status).decode()
            raise BackendError(f"{function} failed: {reason}")


@cache
def find_nvrtc(major: int | None = None) -> Nvrtc:
    """That release of NVRTC, or the newest that is installed."""
    majors = MAJORS if major is None else (major,)
    for wanted in majors:
        for path in _candidates(wanted):
            with suppress(OSError):
                found = Nvrtc(_open(path))
                if found.version[0] == wanted:
                    return found
    raise BackendError(
        f"NVRTC {' or '.join(map(str, majors))} is not installed: "
        f"pip install 'bngraph[cuda{majors[0]}]'"
    )


def _candidates(major: int) -> Iterator[Path]:
    """NVIDIA's wheels, then the loader's own search, then wherever CuPy would look."""
    name = f"nvrtc64_{major}0_0.dll" if os.name == "nt" else f"libnvrtc.so.{major}"
    wheels = importlib.util.find_spec("nvidia")
    for folder in (wheels and wheels.submodule_search_locations) or ():
        for package in (f"cu{major}", "cuda_nvrtc"):
            yield from Path(folder, package).glob(f"[lb]i[bn]/**/{name}")
    yield Path(name)
    with suppress(ImportError, RuntimeError):
        from cuda.pathfinder import load_nvidia_dynamic_lib

        yield Path(load_nvidia_dynamic_lib("nvrtc").abs_path or name)


def _open(path: Path) -> ctypes.CDLL:
    if path.is_absolute():
        # NVRTC opens its built-ins by their bare name, which the loader does not find in a wheel.
        for builtins in path.parent.glob("*nvrtc-builtins*"):
            if ".alt" not in builtins.name and "static" not in builtins.name:
                ctypes.CDLL(str(builtins))
    return ctypes.CDLL(str(path))
