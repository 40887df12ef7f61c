"""Compiles a C function, and calls it in a process of its own with guard pages around arrays."""

import os
import signal
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bngraph.errors import OptionError
from bngraph.frontends.c.parsing import CSource
from bngraph.graph.evaluation import Array

_DRIVER = Path(__file__).with_name("driver.c")
_STRAYED = 100
_C_NAMES = {"float32": "float", "float64": "double", "bool": "_Bool"}


class Executable:
    def __init__(self, program: CSource, name: str, compiler: list[str], folder: Path) -> None:
        self._parameters, self._file = program.parameters(name), folder / "driver"
        arguments = (
            f"{'(void *)' if type.pointers else f'*({_c_name(type.kind)} *)'}bngraph_given[{n}]"
            for n, type in enumerate(self._parameters.values())
        )
        command = [
            *compiler, "-xc", "-w", "-D_DEFAULT_SOURCE", "-Dmain=bngraph_own_main",
            f"-DBNGRAPH_COUNT={len(self._parameters)}",
            f"-DBNGRAPH_CALL={name}({', '.join(arguments)})",
            # Other functions of the file may call some that are defined elsewhere.
            "-ffunction-sections", "-Wl,--gc-sections", "-fgnu89-inline",
            "-include", str(program.path.resolve()), str(_DRIVER), "-o", str(self._file), "-lm",
        ]  # fmt: skip
        result = subprocess.run(
            command, capture_output=True, text=True, errors="replace", check=False
        )
        if result.returncode:
            raise OptionError(f"{program.path} does not compile:\n{result.stderr.strip()}")

    def call(self, values: Sequence[Any]) -> tuple[list[Array], str]:
        """The arguments as the call leaves them, and the fault that it has shown, if any."""
        kinds = (each.kind for each in self._parameters.values())
        given = [
            np.array(() if v is None else v, kind) for v, kind in zip(values, kinds, strict=True)
        ]
        request = b"".join(np.int64(each.nbytes).tobytes() + each.tobytes() for each in given)
        # Fresh memory then holds large numbers, rather than zeros by luck.
        environment = os.environ | {"MALLOC_PERTURB_": "177"}
        result = subprocess.run(
            [self._file], input=request, capture_output=True, env=environment, check=False
        )
        if (stray := result.returncode - _STRAYED) in range(len(given)):
            name = list(self._parameters)[stray]
            return (
                given,
                f"it goes out of the bounds of {name}, which has {given[stray].size} elements",
            )
        if result.returncode == -signal.SIGSEGV:
            return given, "it touches memory that is not its own"
        half = len(result.stdout) // 2
        if result.returncode or half != sum(each.nbytes for each in given):
            words = result.stderr.decode(errors="replace").strip()
            raise RuntimeError(f"it ends with status {result.returncode}: {words}")
        starts = np.cumsum([0, *(each.nbytes for each in given)])
        after = [
            np.frombuffer(result.stdout, each.dtype, each.size, start).reshape(each.shape)
            for each, start in zip(given, starts, strict=False)
        ]
        repeats = result.stdout[:half] == result.stdout[half:]
        return after, "" if repeats else "a second call on the same values gives other results"


def _c_name(kind: str) -> str:
    return _C_NAMES.get(kind, f"__{kind.upper()}_TYPE__")
