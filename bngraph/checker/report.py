"""What a check found, as data and as text."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass
from enum import StrEnum
from math import isfinite
from typing import Any

import numpy as np

_SHOWN_ELEMENTS = 24


class Verdict(StrEnum):
    PROVED = "proved"
    TESTED = "tested"
    REFUTED = "refuted"

    def __repr__(self) -> str:
        return repr(self.value)


_EXIT_CODES = {Verdict.PROVED: 0, Verdict.REFUTED: 1, Verdict.TESTED: 3}


class Record:
    """Fields can also be read by key, as in the JSON."""

    def __getitem__(self, key: str) -> Any:
        return self.to_json()[key]

    def to_json(self) -> dict[str, Any]:
        record: Any = self
        return {each.name: _plain(getattr(self, each.name)) for each in fields(record)}


@dataclass(frozen=True)
class Counterexample(Record):
    """Arguments on which the real function gave `actual` for `output`. Arrays are NumPy's."""

    output: str
    shape: tuple[int, ...]
    inputs: Mapping[str, Any]
    expected: Any
    actual: Any
    # The smallest circumstance that shows the fault, such as "dy is transposed".
    condition: str = ""
    # The forward's inputs that the function does not take, from which `inputs` were computed.
    forward_inputs: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class OutputReport(Record):
    """`diagnosis` says what is wrong with a refuted output, or what stopped its proof."""

    verdict: Verdict
    diagnosis: str = ""
    conditions: Sequence[str] = ()
    identities: Sequence[str] = ()
    # The right formula, for a refuted output.
    formula: str = ""
    counterexample: Counterexample | None = None


@dataclass(frozen=True)
class Report(Record):
    """`faults` refute the function whatever its outputs are, as a write to state does."""

    verdict: Verdict = field(init=False)
    outputs: Mapping[str, OutputReport]
    counterexample: Counterexample | None = None
    warnings: Sequence[str] = ()
    faults: Sequence[str] = ()
    # What was checked against what, such as "backward against batch_norm (training=True, NCHW)".
    subject: str = ""

    def __post_init__(self) -> None:
        found = {output.verdict for output in self.outputs.values()}
        found.update([Verdict.REFUTED] if self.faults else [])
        object.__setattr__(self, "verdict", max(found, key=list(Verdict).index))
        if self.counterexample is None:
            examples = (output.counterexample for output in self.outputs.values())
            object.__setattr__(self, "counterexample", next(filter(None, examples), None))

    @property
    def exit_code(self) -> int:
        return _EXIT_CODES[self.verdict]

    def __bool__(self) -> bool:
        raise TypeError("a report is not true or false: compare its .verdict")

    def __str__(self) -> str:
        lines = [f"{self.verdict}: {self.subject}" if self.subject else str(self.verdict)]
        lines += [f"fault: {fault}" for fault in self.faults]
        for name, output in self.outputs.items():
            lines += ["", f"{name}: {output.verdict}", *map(_indent, _details(output))]
        if self.counterexample is not None:
            lines += ["", *_counterexample(self.counterexample)]
        if self.warnings:
            lines += ["", *(f"warning: {warning}" for warning in self.warnings)]
        return "\n".join(lines)


def _indent(text: str) -> str:
    return textwrap.indent(text, "  ")


def _details(output: OutputReport) -> Iterator[str]:
    if output.diagnosis:
        yield output.diagnosis
    if output.conditions:
        yield f"provided that {' and '.join(output.conditions)}"
    for identity in output.identities:
        yield f"uses {identity}"
    if output.formula and output.verdict is Verdict.REFUTED:
        yield f"the right formula:\n{_indent(output.formula)}"


def _counterexample(example: Counterexample) -> Iterator[str]:
    circumstance = f", where {example.condition}" if example.condition else ""
    yield f"counterexample for {example.output}, at shape {example.shape}{circumstance}"
    rows = {**example.forward_inputs, **example.inputs}
    rows |= {"expected": example.expected, "actual": example.actual}
    width = max(map(len, rows))
    for name, value in rows.items():
        yield f"  {name:<{width}}  {_values(value)}"


def _values(value: Any) -> str:
    if not isinstance(value, np.ndarray):
        return f"{value:.10g}" if isinstance(value, float) else repr(value)
    flat = [f"{float(item):.8g}" for item in value.ravel()[:_SHOWN_ELEMENTS] + 0.0]
    return f"[{', '.join(flat)}{', ...' * (value.size > _SHOWN_ELEMENTS)}]"


def _plain(value: Any) -> Any:
    """JSON has no NaN or infinity, so those become text."""
    if isinstance(value, Record) and is_dataclass(value):
        return value.to_json()
    if isinstance(value, np.ndarray | np.generic):
        return _plain(value.tolist())
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, Verdict) or (isinstance(value, float) and not isfinite(value)):
        return str(value)
    return value
