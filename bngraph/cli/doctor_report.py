"""What is installed, whether the kernels are right on it, and how fast they are."""

import platform
from collections.abc import Callable, Iterator
from functools import partial
from importlib import metadata
from typing import Any

from bngraph import rules
from bngraph.backends.cuda import driver
from bngraph.backends.cuda.card import cupy_cuda
from bngraph.backends.cuda.nvrtc import find_nvrtc
from bngraph.backends.cuda.trial import planned_runner, wrong_result
from bngraph.backends.fallback import strictly
from bngraph.backends.libraries import gpu_available, named_library
from bngraph.backends.libraries.on_card import CardLibrary
from bngraph.backends.table import prepare, use_backend
from bngraph.bench.cases import Case
from bngraph.bench.skeletons import SKELETONS, Skeleton
from bngraph.cli.run_check import RunResults
from bngraph.cli.run_inputs import random_inputs
from bngraph.cli.run_timing import timing
from bngraph.op import Op

_TIMED = (
    Case(rules.batch_norm, (64, 256, 28, 28), "float32", {"layout": "NCHW"}),
    Case(rules.batch_norm, (64, 28, 28, 256), "float32", {"layout": "NHWC"}),
    Case(rules.layer_norm, (4096, 4096), "float32"),
)
_TIMED_QUICKLY = (Case(rules.batch_norm, (8, 16, 8, 8), "float32", {"layout": "NCHW"}),)
_QUICK_SKELETONS = 3


def examine(quick: bool) -> dict[str, Any]:
    backend = "cuda" if gpu_available() else "cpu"
    found = _installed(backend)
    skeletons = SKELETONS[: _QUICK_SKELETONS if quick else None]
    with strictly(), use_backend(backend):
        checks = {
            f"{each} at {each.shape}": _attempt(partial(_check, each, backend), "FAILED")
            for each in skeletons
        }
        times = {
            str(each): _attempt(partial(_time, each, backend), "FAILED")
            for each in (_TIMED_QUICKLY if quick else _TIMED)
        }
    passed = not any(text.startswith("FAILED") for text in (*checks.values(), *times.values()))
    return {"found": found, "backend": backend, "checks": checks, "times": times, "passed": passed}


def lines(report: dict[str, Any]) -> Iterator[str]:
    kernels = {"cuda": "CUDA kernels", "cpu": "CPU kernels, as no card can be used,"}
    yield from (f"{name:9}{text}" for name, text in report["found"].items())
    yield f"\nThe {kernels[report['backend']]} against float64"
    yield from (f"    {name}: {text}" for name, text in report["checks"].items())
    yield "\nForward and backward, with the host's time"
    yield from (f"    {name}: {text}" for name, text in report["times"].items())
    yield "\nAll is well." if report["passed"] else "\nSomething failed: please report all of this."


def _attempt(find: Callable[[], object], otherwise: str) -> str:
    """A broken installation raises anything, and the report is for just that case."""
    try:
        return str(find())
    except Exception as error:
        return " ".join(f"{otherwise} ({error or type(error).__name__})".split())


def _installed(backend: str) -> dict[str, str]:
    def cards() -> str:
        return ", ".join(f"{each.name} (sm_{each.arch})" for each in driver.found_cards())

    def cupy() -> str:
        release = _release(cupy_cuda().runtime.runtimeGetVersion())
        return f"{__import__('cupy').__version__}, for {release}"

    def nvrtc() -> object:
        library = named_library(backend)
        return library.gpu.compiler() if isinstance(library, CardLibrary) else find_nvrtc()

    finders: dict[str, Callable[[], object]] = {
        "bngraph": partial(metadata.version, "bngraph"),
        "Python": lambda: f"{platform.python_version()} on {platform.platform()}",
        "Cards": cards,
        "Driver": lambda: f"for {_release(driver.driver_version())}",
        "CuPy": cupy,
        "NVRTC": nvrtc,
        "PyTorch": partial(metadata.version, "torch"),
        "llvmlite": partial(metadata.version, "llvmlite"),
    }
    return {name: _attempt(find, "none") for name, find in finders.items()}


def _release(version: int) -> str:
    return f"CUDA {version // 1000}.{version % 1000 // 10}"


def _check(skeleton: Skeleton, backend: str) -> str:
    library = named_library(backend)
    for plan in skeleton.plans():
        if library.gpu:
            wrong = wrong_result(plan.call, partial(planned_runner, plan), library)
        else:
            wrong = wrong_result(plan.call.unpacked(), partial(prepare, chosen=backend), library)
        if wrong:
            return f"FAILED ({wrong})"
    return "ok"


def _time(case: Case, backend: str) -> str:
    op = Op(case.rule, case.options)
    inputs = random_inputs(op, case.shape, case.dtype, seed=0)
    timed = timing(RunResults(op, inputs, named_library(backend)))
    return f"{timed['ms']:.3g} ms, where the memory floor is {timed['floor_ms']:.3g} ms"
