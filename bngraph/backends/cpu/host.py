"""The processor that kernels are compiled for and tiled to."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import llvmlite.binding as llvm

_CACHES = Path("/sys/devices/system/cpu/cpu0/cache")
# For systems that do not list their caches.
_USUAL_CACHE_BYTES = {2: 1 << 20, 3: 16 << 20}


@dataclass(frozen=True)
class Host:
    triple: str
    cpu: str
    features: frozenset[str]
    core_cache_bytes: int = _USUAL_CACHE_BYTES[2]
    shared_cache_bytes: int = _USUAL_CACHE_BYTES[3]

    @property
    def vector_bytes(self) -> int:
        return 64 if "+avx512f" in self.features else 32 if "+avx2" in self.features else 16

    @property
    def lanes(self) -> int:
        """The floats in one step of a sweep: two registers, to hide latency, or a cache line."""
        return min(2 * self.vector_bytes, 64) // 4

    @property
    def converts_float16(self) -> bool:
        return "+f16c" in self.features or self.triple.startswith(("aarch64", "arm64"))


@cache
def this_host() -> Host:
    sizes = dict(_USUAL_CACHE_BYTES)
    for folder in _CACHES.glob("index*"):
        with suppress(OSError, ValueError):
            kibibytes = int((folder / "size").read_text().strip().removesuffix("K"))
            sizes[int((folder / "level").read_text())] = max(kibibytes, 64) << 10
    features = frozenset(llvm.get_host_cpu_features().flatten().split(","))
    return Host(llvm.get_process_triple(), llvm.get_host_cpu_name(), features, sizes[2], sizes[3])
