"""Gathers an audit's failed checks into findings, each with a script that reproduces it."""

import inspect
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from bngraph.checker.audit import probes
from bngraph.checker.audit.frameworks import AuditProbe
from bngraph.checker.report import Record
from bngraph.support.clauses import shortest_clauses


@dataclass(frozen=True, eq=False)
class Check:
    """One call of a probe. `facts` describe it, and tell apart the calls that fail."""

    probe: AuditProbe
    arguments: Mapping[str, Any]

    @property
    def facts(self) -> dict[str, str]:
        given = {name: v for name, v in self.arguments.items() if name not in ("engine", "seed")}
        wrt, method = given.pop("wrt", None), given.pop("method", "")
        facts = {name: f"{name}={value}" for name, value in given.items()}
        for place, way in zip(
            ("outer", "inner"), method.split(" over ") * bool(method), strict=False
        ):
            facts[place] = f"the {place} derivative is by {way} mode"
        for name in ("x", "scale", "bias") if wrt is not None else ():
            facts[name] = f"{name} {'needs a gradient' if name in wrt else 'needs no gradient'}"
        return facts


@dataclass(frozen=True)
class Fault:
    """`expected` is the right value of the element at `index` of the probe's result `name`."""

    check: Check
    name: str
    problem: str
    index: int
    expected: float


@dataclass(frozen=True)
class Finding(Record):
    summary: str
    engines: Sequence[str]
    # What tells the failing calls from those that pass.
    condition: str
    calls: Sequence[Mapping[str, Any]]
    script: str


@dataclass(frozen=True)
class Audit(Record):
    framework: str
    version: str
    checks: int
    findings: Sequence[Finding]
    # Calls that raised, which is no silent mistake, and so no finding.
    not_checked: Sequence[str]
    subject: str = "batch norm"

    def __str__(self) -> str:
        count = f"{len(self.findings)} finding{'s' * (len(self.findings) != 1)}"
        lines = [
            f"{self.framework} {self.version}: {count} in {self.checks} calls of {self.subject}"
        ]
        for number, finding in enumerate(self.findings, 1):
            lines += ["", f"{number}. {finding.summary}", f"   when {finding.condition}"]
            lines += [f"   in: {', '.join(finding.engines)}"]
        lines += [f"\nnot checked: {reason}" for reason in self.not_checked]
        for number, finding in enumerate(self.findings, 1):
            lines += [
                "",
                f"Script for finding {number}:",
                "",
                textwrap.indent(finding.script, "    "),
            ]
        return "\n".join(lines)


def findings_of(faults: Sequence[Fault], passed: Sequence[Check]) -> list[Finding]:
    """One for each condition, however many engines and results fail under it."""
    by_engine: dict[tuple[str, str], list[Fault]] = {}
    for fault in faults:
        by_engine.setdefault((fault.problem, fault.check.arguments["engine"]), []).append(fault)
    merged: dict[str, list[Fault]] = {}
    for group in by_engine.values():
        merged.setdefault(_condition(group, passed), []).extend(group)
    return [_finding(condition, group) for condition, group in merged.items()]


def _condition(faults: list[Fault], passed: Sequence[Check]) -> str:
    """Few facts that hold of no passing call that could have shown the same fault."""
    first, names = faults[0].check, {fault.name for fault in faults}
    rivals = [
        set(check.facts.values())
        for check in passed
        if (check.probe, check.arguments["engine"]) == (first.probe, first.arguments["engine"])
        if names & {f"d{name}" for name in check.arguments.get("wrt", ())}
        or not names <= {"dx", "dscale", "dbias"}
    ]
    clauses = shortest_clauses((list(fault.check.facts.values()) for fault in faults), rivals)
    return "; or ".join(sorted(" and ".join(clause) or "always" for clause in clauses))


def _finding(condition: str, faults: list[Fault]) -> Finding:
    names = " and ".join(dict.fromkeys(fault.name for fault in faults))
    calls = [check.arguments for check in dict.fromkeys(fault.check for fault in faults)]
    problems = "; or ".join(dict.fromkeys(fault.problem for fault in faults))
    methods = ", ".join(dict.fromkeys(call["method"] for call in calls if "method" in call))
    summary = f"{names}: {problems}" + f" ({methods})" * bool(methods)
    engines = list(dict.fromkeys(call["engine"] for call in calls))
    return Finding(summary, engines, condition, calls, "\n".join(_script(faults[0])))


def _script(fault: Fault) -> Iterator[str]:
    """It exits with an error for as long as the fault is there."""
    probe, name = fault.check.probe, fault.name
    yield "from typing import Any\n\nimport numpy as np\n\n"
    yield from (f"{inspect.getsource(function)}\n" for function in (probes.arrays, probe))
    arguments = ", ".join(f"{key}={value!r}" for key, value in fault.check.arguments.items())
    yield f"result = {probe.__name__}({arguments}).get({name!r})"
    yield f"actual = None if result is None else float(np.ravel(result)[{fault.index}])"
    yield f"expected = {fault.expected!r}  # float64, from the derivative of the plain formula"
    yield f'print("{name}: expected", expected, "but got", actual)'
    yield "assert actual is not None and np.isclose(actual, expected)"
