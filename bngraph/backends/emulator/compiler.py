"""Builds the emulator's runtime and its kernels with the host's C++ compiler."""

import ctypes
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

from bngraph.backends.cuda.nvrtc import device_header
from bngraph.backends.interface import Source
from bngraph.errors import BackendError
from bngraph.support.cache import DiskCache, cache_key
from bngraph.support.cpp import build_library, cpp_compiler

_HERE = Path(__file__).parent
# A fortified long jump refuses to leave a fiber's stack, and a shadow stack to switch to one.
_RUNTIME_FLAGS = ("-O2", "-U_FORTIFY_SOURCE", "-fcf-protection=none")
_KERNEL_FLAGS = (
    *("-O1", "-fno-strict-aliasing", "-fno-exceptions", "-fno-math-errno"),
    *("-fvisibility-inlines-hidden", "-fno-asynchronous-unwind-tables"),
    *("-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"),
    *(("-nodefaultlibs", "-fno-gnu-unique") if sys.platform == "linux" else ()),
)
# A card fuses a product into the sum that follows it, which changes the rounding.
_FUSING_FLAGS = ("-mfma", "-ffp-contract=fast", "-fexpensive-optimizations")
_KERNELS_PER_COMPILE = 48


class EntryPoint(ctypes.Structure):
    _fields_ = (
        ("run", ctypes.c_void_p),
        ("argument_bytes", ctypes.c_uint),
        ("most_threads", ctypes.c_uint),
        ("blocks_per_sm", ctypes.c_uint),
    )


_entries: dict[Source, EntryPoint] = {}
_libraries: dict[str, ctypes.CDLL] = {}


@cache
def runtime() -> ctypes.CDLL:
    key = cache_key("runtime", _RUNTIME_FLAGS, _toolchain())
    return _cached(key) or _build(key, '#include "runtime.cpp"', _RUNTIME_FLAGS, "its runtime")


def prewarm(sources: Iterable[Source]) -> None:
    """Makes kernels ready for every emulator, in as few runs of the compiler as it can."""
    missing = [each for each in dict.fromkeys(sources) if each not in _entries]
    disk = DiskCache("emulator")
    unbuilt = []
    for source in missing:
        # A kernel's entry on disk names the library that it was built into.
        home = disk.read(_kernel_key(source))
        if library := home and _cached(home.decode()):
            _entries[source] = EntryPoint.in_dll(library, f"{source.name}_entry")
        else:
            unbuilt.append(source)
    for batch in _batches(unbuilt):
        key = cache_key(*map(_kernel_key, batch))
        text = "\n".join(['#include "cuda.h"', *map(_with_entry, batch)])
        library = _build(key, text, _kernel_flags(), ", ".join(each.name for each in batch))
        for source in batch:
            disk.write(_kernel_key(source), key.encode())
            _entries[source] = EntryPoint.in_dll(library, f"{source.name}_entry")


def entry(source: Source) -> EntryPoint:
    prewarm([source])
    return _entries[source]


def _batches(sources: list[Source]) -> Iterator[list[Source]]:
    """Two kernels of one name cannot share a library."""
    while sources:
        batch: dict[str, Source] = {}
        for source in sources:
            if len(batch) < _KERNELS_PER_COMPILE:
                batch.setdefault(source.name, source)
        yield list(batch.values())
        sources = [source for source in sources if batch.get(source.name) != source]


def _with_entry(source: Source) -> str:
    """Adds the kernel's `Entry` just before it, where its bounds and argument type have meaning."""
    name = re.escape(source.name)
    found = re.search(rf'extern\s+"C"\s+__global__([^{{;]*?)\b{name}\s*(\([^)]*\))', source.text)
    if found is None:
        raise BackendError(f'the source defines no extern "C" __global__ function {source.name}')
    bounds = re.search(r"__launch_bounds__\s*\((.*)\)", found[1], re.DOTALL)
    added = (
        f'extern "C" void {source.name}{found[2]}; '
        f'extern "C" const bn::emulator::Entry {source.name}_entry = '
        f"bn::emulator::entry<{source.name}>({bounds[1] if bounds else ''}); "
    ).replace("\n", " ")
    before, after = source.text[: found.start()], source.text[found.start() :]
    return f'#line 1 "{source.name}.cu"\n{before}{added}{after}'


@cache
def _kernel_flags() -> tuple[str, ...]:
    fuses = runtime().has_fused_multiply_add
    fuses.restype = ctypes.c_bool
    return _KERNEL_FLAGS + (_FUSING_FLAGS if fuses() else ())


def _kernel_key(source: Source) -> str:
    return cache_key(_toolchain(), _kernel_flags(), source)


@cache
def _compiler() -> list[str]:
    return cpp_compiler("the emulator")


@cache
def _toolchain() -> str:
    """All that compiled code depends on, besides its own text and flags."""
    version = subprocess.run([*_compiler(), "-v"], capture_output=True, check=False).stderr
    files = sorted([*_HERE.glob("*.h"), *_HERE.glob("*.cpp"), Path(__file__)])
    return cache_key(_compiler(), version, device_header(), [each.read_bytes() for each in files])


def _cached(key: str) -> ctypes.CDLL | None:
    if key not in _libraries and (image := DiskCache("emulator").read(key)):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, f"{key}.so")
            path.write_bytes(image)
            _open(key, path)
    return _libraries.get(key)


def _build(key: str, text: str, flags: tuple[str, ...], what: str) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"{key}.so")
        log = build_library(_compiler(), text, path, f"-I{_HERE}", *flags, "-lm")
        if log is not None:
            raise BackendError(f"the emulator cannot compile {what}:\n{log[:6000]}")
        DiskCache("emulator").write(key, path.read_bytes())
        return _open(key, path)


def _open(key: str, path: Path) -> ctypes.CDLL:
    try:
        # PyDLL keeps the interpreter's lock during a call, which the runtime relies on.
        return _libraries.setdefault(key, ctypes.PyDLL(str(path)))
    except OSError as error:
        raise BackendError(f"the emulator cannot load what it compiled: {error}") from None
