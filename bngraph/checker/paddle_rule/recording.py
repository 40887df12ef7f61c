"""Builds a rule against recorder.h, runs it, and answers its requests."""

import json
import re
import signal
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from bngraph.checker.paddle_rule.cases import PaddleCase
from bngraph.checker.paddle_rule.library import AttributeValue, compiler_errors
from bngraph.checker.paddle_rule.scalars import CallPath, Quantity
from bngraph.checker.paddle_rule.source import CppFunction, code_only
from bngraph.checker.paddle_rule.tensors import (
    DTYPES,
    ELEMENTWISE,
    Primitives,
    Recorded,
    UnknownError,
)
from bngraph.frontends.axes import flat
from bngraph.graph.node import Node
from bngraph.graph.primitives import PRIMITIVES
from bngraph.support.cache import DiskCache, cache_key
from bngraph.support.cpp import cpp_compiler

_SECONDS_PER_CALL = 30
HANGS = f"does not finish in {_SECONDS_PER_CALL} s"
_HERE = Path(__file__).parent


def build_recorder(functions: Sequence[CppFunction], folder: Path) -> Path:
    """One program, whose argument is the number of the function to serve."""
    compiler, program = cpp_compiler("checking a Paddle rule"), folder / "recorder"
    arities = {name: PRIMITIVES[op].arity for name, op in ELEMENTWISE.items()}
    listed = " ".join(f"{'UNARY' if n == 1 else 'BINARY'}({name})" for name, n in arities.items())
    helpers = _with_arms((_HERE / "helpers.h").read_text())
    lines, calls = [f"#define ELEMENTWISE {listed}", '#include "recorder.h"', helpers], []
    for number, function in enumerate(functions):
        lines += [f"namespace rules::pir::own{number} {{", _with_arms(function.text), "}"]
        rule = f"rules::pir::own{number}::{function.name}<rules::LazyTensor>"
        calls.append(f"if (atoi(words[1]) == {number}) Serve(&{rule}, {_SECONDS_PER_CALL});")
    text = "\n".join(
        [*lines, "int main(int, char** words) { using recorder::Serve;", *calls, "}\n"]
    )
    headers = [(_HERE / name).read_bytes() for name in ("recorder.h", "numbers.h")]
    cache, key = DiskCache("paddle"), cache_key(text, headers, compiler)
    if cached := cache.read(key):
        program.write_bytes(cached)
        program.chmod(0o700)
        return program
    flags = ("-std=c++17", "-w", "-Wno-narrowing", "-D_GLIBCXX_ASSERTIONS", f"-I{_HERE}")
    command = [*compiler, *flags, "-o", str(program), "-xc++", "-"]
    built = subprocess.run(command, input=text.encode(), capture_output=True, check=False)
    if built.returncode:
        error = compiler_errors(built.stderr.decode(errors="replace"))[0]
        raise UnknownError(f"this code ({error})")
    cache.write(key, program.read_bytes())
    return program


def _with_arms(text: str) -> str:
    """Puts `Arm() =` before both results of each conditional expression."""
    places, unclosed = [], 0
    for mark in re.finditer(r"::|[?:]", code_only(text)):
        if mark[0] == "?" or (mark[0] == ":" and unclosed):
            unclosed += 1 if mark[0] == "?" else -1
            places.append(mark.end())
    parts = (text[start:end] for start, end in zip([0, *places], [*places, None], strict=True))
    return " recorder::Arm() =".join(parts)


class RuleRecording:
    """The tensors and numbers of the calls that share one case's arguments."""

    def __init__(self, case: PaddleCase) -> None:
        setting = case.setting
        self.path = CallPath(setting.sizes, {a: n for a, n in setting.pinned.items() if n > 1})
        order = tuple(dict.fromkeys([*flat(setting.dims), *setting.sizes]))
        self.primitives = Primitives(self.path, case.dtype, order)
        self._held: list[Recorded | Node | None] = [None]
        self.arguments = [self._argument(case, name) for name in setting.order]

    def _argument(self, case: PaddleCase, name: str) -> str:
        setting = case.setting
        if name in setting.floats:
            return f"{case.attributes[name]!r}@{self._hold(setting.floats[name])}"
        if name in case.attributes:
            return _attribute_text(case.attributes[name])
        array, value = case.tensors[name], setting.tensors[name]
        if array is None or value is None:
            return "0 0 0"
        return self._tensor_text(Recorded(array, case.dtype_of(name), case.static(name), value))

    def _hold(self, item: Recorded | Node) -> int:
        self._held.append(item)
        return len(self._held) - 1

    def _tensor_text(self, tensor: Recorded) -> str:
        words = [self._hold(tensor), DTYPES.index(tensor.dtype), tensor.array.ndim]
        extents = []
        for length, known, dim in zip(
            tensor.array.shape, tensor.static, tensor.value.dims, strict=True
        ):
            node = self.path.extent(frozenset(dim))
            # A vector of extents has a fixed length, and no axis of the rule.
            is_followed = node.op == "size" and "?" not in dim
            extents.append(f"{length}@{self._hold(node) * is_followed}" if known else "-1")
        return " ".join([*map(str, words), *extents])

    def _read(self, item: Any) -> Any:
        if isinstance(item, list):
            return list(map(self._read, item))
        if not isinstance(item, dict):
            return item if isinstance(item, str) else self.path.literal(item)
        if (held := self._held[item["id"]]) is None:
            raise ValueError("an operation reads a tensor that was never set")
        return Quantity(item["value"], held) if isinstance(held, Node) else held

    def answer(self, operation: str, arguments: list[Any]) -> str:
        operands = self._read(arguments)
        if operation in ("arithmetic", "compare", "escape"):
            result = getattr(self.path, operation)(*operands)
            return str(self._hold(result)) if result else ""
        with np.errstate(all="ignore"):
            return self._tensor_text(self.primitives.named(operation)(*operands))

    def results(self, ids: Sequence[int]) -> list[Recorded | None]:
        return [
            each if isinstance(each, Recorded) else None
            for each in map(self._held.__getitem__, ids)
        ]


def _attribute_text(value: AttributeValue) -> str:
    if isinstance(value, str | tuple):
        items = value.encode() if isinstance(value, str) else value
        return " ".join(map(str, [len(items), *items]))
    return repr(float(value))


class Recorder:
    """The built program. It is started again after a crash."""

    def __init__(self, program: Path, number: int = 0) -> None:
        self._command = [str(program), str(number)]
        self._process: Any = None

    def close(self) -> None:
        if self._process:
            self._process.kill()
            with suppress(BrokenPipeError):
                self._process.communicate()
            self._process = None

    def calls(
        self, recording: RuleRecording, requests: Sequence[Sequence[bool]]
    ) -> Iterator[list[Recorded | None] | str]:
        """For each choice of gradients, the results, or what went wrong."""
        for index, wanted in enumerate(requests):
            self._process = self._process or subprocess.Popen(
                self._command, stdin=subprocess.PIPE, stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL, text=True,
            )  # fmt: skip
            is_new, *flags = (str(int(each)) for each in (index == 0, *wanted))
            yield self._converse(recording, " ".join([is_new, *recording.arguments, *flags]))

    def _converse(self, recording: RuleRecording, reply: str) -> list[Recorded | None] | str:
        failure = ""
        while line := self._exchange(reply):
            operation, *arguments = json.loads(line)
            if operation == "returned":
                return failure or recording.results(arguments[0])
            if operation == "raised":
                message = bytes(arguments[0]).decode(errors="replace").partition("\n")[0]
                return failure or f"raises {message[:200]}"
            if operation == "stopped":
                return failure
            try:
                reply = recording.answer(operation, arguments)
            except ValueError as error:
                # NumPy's own messages have the shapes, which would tell each case apart.
                has_shapes = re.search(r"\d\W*[,)]|\bunknown", str(error))
                cause = "the shapes do not fit" if has_shapes else str(error)
                reply, failure = "stop", f"fails in {operation} ({cause})"
            except UnknownError:
                self.close()
                raise
        status = self._process.wait()
        self.close()
        if status == -signal.SIGALRM:
            return HANGS
        return (
            f"crashes ({signal.Signals(-status).name if status < 0 else f'exit status {status}'})"
        )

    def _exchange(self, text: str) -> str:
        with suppress(BrokenPipeError):
            print(text, file=self._process.stdin, flush=True)
        return str(self._process.stdout.readline())
