"""A report as text."""

import textwrap
from collections.abc import Iterator
from typing import Any

import numpy as np

from bngraph.checker.report import Counterexample, OutputReport, Report, Verdict

_SHOWN_ELEMENTS = 24


def describe(report: Report) -> str:
    lines = [f"{report.verdict}: {report.subject}" if report.subject else str(report.verdict)]
    lines += [f"fault: {fault}" for fault in report.faults]
    for name, output in report.outputs.items():
        lines += ["", f"{name}: {output.verdict}", *map(_indent, _details(output))]
    if report.counterexample is not None:
        lines += ["", *_counterexample(report.counterexample)]
    if report.warnings:
        lines += ["", *(f"warning: {warning}" for warning in report.warnings)]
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
