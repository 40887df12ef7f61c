"""Compiles composite rules against the installed Paddle wheel, and calls them."""

import ctypes
import hashlib
import importlib.util
import re
import sysconfig
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeAlias

import numpy as np

from bngraph.errors import BackendError, OptionError
from bngraph.graph.evaluation import Array
from bngraph.support.cache import DiskCache, cache_key
from bngraph.support.cpp import build_library, cpp_compiler
from bngraph.targets.paddle import helpers

# A custom operator on eager tensors, or a PIR program with no, the first or all extents unknown.
Route: TypeAlias = Literal["eager", "static", "batch", "dynamic"]
AttributeValue: TypeAlias = bool | int | float | str | tuple[int, ...]

_SHOWN_ERRORS = 8


@dataclass(frozen=True)
class Unit:
    """C++ text with no includes or namespace, and the function templates to call in it."""

    text: str
    functions: tuple[str, ...]
    api: str = "pir"


def build(units: Sequence[Unit], folder: Path) -> Path:
    """One shared library for all units, in which the functions are numbered in order."""
    paddle = _paddle_folder()
    compiler = cpp_compiler("compiling a Paddle rule")
    text = _translation_unit(units)
    operator = f"bngraph_{hashlib.sha256(text.encode()).hexdigest()[:16]}"
    library = folder / f"{operator}.so"
    installed = (paddle / "base" / "libpaddle.so").stat()
    key = cache_key(text, own_headers(), compiler, paddle, installed.st_size, installed.st_mtime_ns)
    cache = DiskCache("paddle")
    if cached := cache.read(key):
        library.write_bytes(cached)
    else:
        _compile(compiler, paddle, text, library)
        cache.write(key, library.read_bytes())
    return library


def own_headers() -> list[bytes]:
    """All that a build may include, for its key in the cache."""
    folders = Path(__file__).parent, Path(helpers.__file__).parent
    return [path.read_bytes() for folder in folders for path in sorted(folder.glob("*.h"))]


def _compile(compiler: list[str], paddle: Path, text: str, library: Path) -> None:
    includes = (Path(__file__).parent, paddle / "include", sysconfig.get_paths()["include"])
    libraries = (paddle / "base", paddle / "libs")
    flags = [
        *("-O0", "-fvisibility=hidden"),
        f"-DBNGRAPH_OPERATOR={library.stem}",
        *(f"-I{include}" for include in includes),
        *(flag for path in libraries for flag in (f"-L{path}", f"-Wl,-rpath,{path}")),
        *("-l:libpaddle.so", "-lphi_core", "-lcommon"),
    ]
    if (log := build_library(compiler, text, library, *flags)) is not None:
        shown = "\n".join(compiler_errors(log))
        if "Python.h" in shown:
            raise BackendError("compiling a Paddle rule needs Python's C headers: install them")
        raise OptionError(f"the rule does not compile against Paddle's primitives:\n{shown}")


def compiler_errors(log: str) -> list[str]:
    lines = log.splitlines()
    errors = [line for line in lines if re.search(r"\berror\b", line)] or lines
    return list(dict.fromkeys(errors))[:_SHOWN_ERRORS]


def _paddle_folder() -> Path:
    spec = importlib.util.find_spec("paddle")
    if spec is None or spec.origin is None:
        raise BackendError("checking a C++ rule needs Paddle: pip install paddlepaddle==3.3.1")
    folder = Path(spec.origin).parent
    if not (folder / "base" / "libpaddle.so").is_file():
        raise BackendError("checking a C++ rule needs Paddle's wheel for Linux")
    return folder


def _translation_unit(units: Sequence[Unit]) -> str:
    lines, rows = ['#include "bridge.h"'], []
    for unit in units:
        # In a namespace of their own, the file's helpers hide the stand-ins.
        lines += [f"namespace rules::{unit.api}::own {{", unit.text, "}"]
        for name in unit.functions:
            eager, lazy = (
                f"Invoke<&rules::{unit.api}::own::{name}<rules::{tensor}>>"
                for tensor in ("Tensor", "LazyTensor")
            )
            rows.append(f"{{{eager}, {lazy if unit.api == 'pir' else 'nullptr'}}},")
    table = "static std::vector<Function> Functions() { return {"
    return "\n".join([*lines, "namespace bridge {", table, *rows, "}; }", "}", ""])


class CompiledRules:
    """A built library, loaded into this process."""

    def __init__(self, path: Path) -> None:
        self._paddle: Any = importlib.import_module("paddle")
        self._operator = path.stem
        self._trace = ctypes.PyDLL(str(path)).bngraph_trace
        self._trace.argtypes = [ctypes.c_int, ctypes.py_object, ctypes.py_object]
        self._trace.restype = ctypes.py_object
        self._paddle.utils.cpp_extension.load_op_meta_info_and_register_op(str(path))

    def call(
        self,
        function: int,
        tensors: Sequence[Array | None],
        attributes: Sequence[AttributeValue],
        route: Route,
    ) -> list[Array | None]:
        """Each output pointer takes one attribute too, in its turn: whether it is wanted.

        A result is `None` where the rule set nothing. The list may be padded with `None`.
        """
        texts = [_as_text(attribute) for attribute in attributes]
        if route == "eager":
            return self._run_eagerly(function, tensors, texts)
        self._paddle.enable_static()
        try:
            return self._run_program(function, tensors, texts, route)
        finally:
            self._paddle.disable_static()

    def _run_eagerly(
        self, function: int, arrays: Sequence[Array | None], attributes: list[str]
    ) -> list[Array | None]:
        paddle, absent = self._paddle, np.zeros(1, np.int8)
        tensors = [
            paddle.to_tensor(absent if array is None else array, place=paddle.CPUPlace())
            for array in arrays
        ]
        results = paddle._C_ops._run_custom_op(self._operator, tensors, function, attributes)
        return [None if result.dtype == paddle.int8 else result.numpy() for result in results]

    def _run_program(
        self, function: int, arrays: Sequence[Array | None], attributes: list[str], route: Route
    ) -> list[Array | None]:
        static = self._paddle.static
        feed = {f"input{i}": array for i, array in enumerate(arrays) if array is not None}
        program = static.Program()
        with static.program_guard(program):
            values = {
                name: static.data(name, _declared_shape(array, route), array.dtype)
                for name, array in feed.items()
            }
            given = [values.get(f"input{i}") for i in range(len(arrays))]
            results = self._trace(function, given, attributes)
        made = [result for result in results if result is not None]
        executor = static.Executor(self._paddle.CPUPlace())
        fetched = iter(executor.run(program, feed, made, scope=static.Scope()) if made else ())
        return [None if result is None else next(fetched) for result in results]


def _declared_shape(array: Array, route: Route) -> list[int]:
    unknown = {"batch": int(array.ndim > 1), "dynamic": array.ndim}.get(route, 0)
    return [*[-1] * unknown, *array.shape[unknown:]]


def _as_text(attribute: AttributeValue) -> str:
    if isinstance(attribute, tuple):
        return " ".join(map(str, attribute))
    return str(int(attribute) if isinstance(attribute, bool) else attribute)
