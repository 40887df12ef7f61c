"""Builds a rule against recorder.h, runs it, and answers its requests."""

import itertools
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
from bngraph.checker.paddle_rule.instrumenting import with_arms, with_numbers
from bngraph.checker.paddle_rule.library import AttributeValue, compiler_errors, own_headers
from bngraph.checker.paddle_rule.scalars import CallPath, Quantity
from bngraph.checker.paddle_rule.source import CppFunction
from bngraph.checker.paddle_rule.tensors import (
    DTYPES,
    ELEMENTWISE,
    Primitives,
    Recorded,
    UnknownError,
)
from bngraph.frontends.axes import Dim, flat
from bngraph.graph.node import Node
from bngraph.graph.primitives import PRIMITIVES
from bngraph.support.cache import DiskCache, cache_key
from bngraph.support.cpp import cpp_compiler

_SECONDS_PER_CALL = 30
HANGS = f"does not finish in {_SECONDS_PER_CALL} s"
# What the rule tells without waiting for an answer.
_TOLD = ("compare", "escape", "assume")
_HERE = Path(__file__).parent
# No id is used twice, so that what a rule keeps from an earlier call is known for that.
_IDS = itertools.count(1)


def build_recorder(functions: Sequence[CppFunction], folder: Path) -> Path:
    """One program, whose argument is the number of the function to serve."""
    texts = [with_arms(each.text.replace("std::int64_t", "int64_t")) for each in functions]
    try:
        return _build(functions, list(map(with_numbers, texts)), folder)
    except UnknownError:
        # Some code needs a real `int`. A size that reaches one stops the proof.
        return _build(functions, texts, folder)


def _build(functions: Sequence[CppFunction], texts: Sequence[str], folder: Path) -> Path:
    compiler, program = cpp_compiler("checking a Paddle rule"), folder / "recorder"
    arities = {name: PRIMITIVES[op].arity for name, op in ELEMENTWISE.items()}
    listed = " ".join(f"{'UNARY' if n == 1 else 'BINARY'}({name})" for name, n in arities.items())
    helpers = with_arms((_HERE / "helpers.h").read_text())
    lines, calls = [f"#define ELEMENTWISE {listed}", '#include "recorder.h"', helpers], []
    for number, function in enumerate(functions):
        lines += [f"namespace rules::pir::own{number} {{", texts[number], "}"]
        rule = f"rules::pir::own{number}::{function.name}<rules::LazyTensor>"
        calls.append(f"if (atoi(words[1]) == {number}) Serve(&{rule}, {_SECONDS_PER_CALL});")
    text = "\n".join(
        [*lines, "int main(int, char** words) { using recorder::Serve;", *calls, "}\n"]
    )
    cache, key = DiskCache("paddle"), cache_key(text, own_headers(), compiler)
    if cached := cache.read(key):
        program.write_bytes(cached)
        program.chmod(0o700)
        return program
    flags = ("-std=c++17", "-w", "-Wno-narrowing", "-D_GLIBCXX_ASSERTIONS", f"-I{_HERE}")
    # Before version 12, g++ cannot mark the variables that are never set.
    for marking in (["-ftrivial-auto-var-init=pattern"], []):
        command = [*compiler, *flags, *marking, "-o", str(program), "-xc++", "-"]
        built = subprocess.run(command, input=text.encode(), capture_output=True, check=False)
        if b"trivial-auto-var-init" not in built.stderr:
            break
    if built.returncode:
        error = compiler_errors(built.stderr.decode(errors="replace"))[0]
        raise UnknownError(f"this code ({error})")
    cache.write(key, program.read_bytes())
    return program


class RuleRecording:
    """The tensors and numbers of the calls that share one case's arguments."""

    def __init__(self, case: PaddleCase, is_pir: bool) -> None:
        setting = case.setting
        self.path = CallPath(setting.sizes, {a: n for a, n in setting.pinned.items() if n > 1})
        order = tuple(dict.fromkeys([*flat(setting.dims), *setting.sizes]))
        self.primitives = Primitives(self.path, case.dtype, order, is_pir)
        self._held: dict[int, Recorded | Node] = {}
        self._extents: dict[Dim, int] = {}
        self.arguments = [self._argument(case, name) for name in setting.order]

    def _argument(self, case: PaddleCase, name: str) -> str:
        setting = case.setting
        if name in setting.floats:
            return f"{case.attributes[name]!r}@{self._hold(setting.floats[name])}"
        if name == setting.shape_attribute:
            extents = zip(case.shape, setting.dims, strict=True)
            return " ".join([str(len(case.shape)), *itertools.starmap(self._extent_text, extents)])
        if name in case.attributes:
            return _attribute_text(case.attributes[name])
        array, value = case.tensors[name], setting.tensors[name]
        if array is None or value is None:
            return "0 0 0"
        return self._tensor_text(Recorded(array, case.dtype_of(name), case.static(name), value))

    def _hold(self, item: Recorded | Node) -> int:
        self._held[number := next(_IDS)] = item
        return number

    def _tensor_text(self, tensor: Recorded) -> str:
        words = [self._hold(tensor), DTYPES.index(tensor.dtype), tensor.array.ndim]
        extents = zip(tensor.array.shape, tensor.value.dims, tensor.static, strict=True)
        texts = [
            self._extent_text(length, dim) if known else "-1" for length, dim, known in extents
        ]
        return " ".join([*map(str, words), *texts])

    def _extent_text(self, length: int, dim: Dim) -> str:
        if dim not in self._extents:
            node = self.path.extent(frozenset(dim))
            # A vector of extents has a fixed length, and no axis of the rule.
            self._extents[dim] = self._hold(node) if node.op == "size" and "?" not in dim else 0
        return f"{length}@{self._extents[dim]}"

    def _read(self, item: Any) -> Any:
        if isinstance(item, list):
            return list(map(self._read, item))
        if not isinstance(item, dict):
            return item if isinstance(item, str) else self.path.literal(item)
        if item["id"] <= 0:
            kind = "number" if "value" in item else "tensor"
            raise ValueError(f"reads a {kind} that was never set")
        if (held := self._held.get(item["id"])) is None:
            if "value" not in item:
                raise UnknownError("a tensor that is kept from an earlier call")
            self.path.stop("it keeps a number from an earlier call")
            return self.path.literal(item["value"])
        return Quantity(item["value"], held) if isinstance(held, Node) else held

    def answer(self, operation: str, arguments: list[Any]) -> str:
        operands = self._read(arguments)
        if operation == "lacks":
            raise UnknownError(operands[0])
        if operation in ("arithmetic", *_TOLD):
            result = getattr(self.path, operation)(*operands)
            return str(self._hold(result)) if result else ""
        with np.errstate(all="ignore"):
            return self._tensor_text(self.primitives.named(operation)(*operands))

    def results(self, ids: Sequence[int]) -> list[Recorded | None]:
        return [self._read({"id": each}) if each else None for each in ids]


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
        try:
            return self._serve(recording, reply)
        except UnknownError:
            self.close()
            raise

    def _serve(self, recording: RuleRecording, reply: str | None) -> list[Recorded | None] | str:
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
                fault = cause if "never set" in cause else f"fails in {operation} ({cause})"
                reply, failure = "stop", failure or fault
            reply = None if operation in _TOLD else reply
        status = self._process.wait()
        self.close()
        if status == -signal.SIGALRM:
            return HANGS
        return (
            f"crashes ({signal.Signals(-status).name if status < 0 else f'exit status {status}'})"
        )

    def _exchange(self, text: str | None) -> str:
        if text is not None:
            with suppress(BrokenPipeError):
                self._process.stdin.write(f"{text}\n")
                self._process.stdin.flush()
        return str(self._process.stdout.readline())
