"""Turns the outcomes of all cases into a report that names the circumstances of each fault."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from bngraph.checker.paddle_rule.cases import PaddleCase
from bngraph.checker.paddle_rule.matching import Match
from bngraph.checker.paddle_rule.worker import WorkerOutcome
from bngraph.checker.report import Counterexample, OutputReport, Report, Verdict
from bngraph.codegen.conditions import Conditions
from bngraph.codegen.names import listing
from bngraph.graph.evaluation import Array
from bngraph.graph.signature import SwitchValue
from bngraph.targets.paddle.syntax import LOGIC

# Relative errors. Above the first a result is wrong; above the second it lost float64's precision.
_WRONG, _ROUNDED = 1e-5, 1e-10
_SHOWN_CLAUSES = 4
_ROUTES = {
    "eager": "it runs eagerly",
    "static": "shapes are static",
    "batch": "the batch size is dynamic",
    "dynamic": "shapes are dynamic",
}


@dataclass(frozen=True)
class _Fault:
    """`kind` completes a sentence about the gradient."""

    kind: str
    actual: Array | None = None
    is_refusal: bool = False


class Findings:
    def __init__(
        self, match: Match, cases: Sequence[PaddleCase], outcomes: Sequence[WorkerOutcome]
    ) -> None:
        self.match, self.cases, self.outcomes = match, cases[: len(outcomes)], outcomes
        self.outputs = match.operator.entry.outputs
        self.warnings: dict[str, None] = {}
        optional = dict.fromkeys(name for case in cases for name in case.absent)
        self.conditions = Conditions([self._factors(case, optional) for case in self.cases], LOGIC)

    def _factors(self, case: PaddleCase, optional: Collection[str]) -> dict[str, SwitchValue]:
        """Each key and its value make a phrase. A diagnosis leaves the earlier ones out first."""
        names = self.match.names
        factors: dict[str, SwitchValue] = {
            "{}": _ROUTES[case.route],
            "rank={}": str(len(case.shape)),
        }
        for name in optional:
            factors[names[name] + " is {}"] = "absent" if name in case.absent else "given"
        for name in self.outputs:
            factors[names[name] + " is {}"] = (
                "requested" if name in case.wanted else "not requested"
            )
        for name, value in reversed(list(case.varied.items())):
            factors[names[name] + "={}"] = (
                str(value).lower() if isinstance(value, bool) else str(value)
            )
        return factors

    def report(self, subject: str) -> Report:
        gradients = self.match.operator.gradients
        tried = [
            pointer
            for pointer in self.outputs
            if any(pointer in case.wanted for case in self.cases)
        ]
        outputs = {f"d{gradients[pointer]}": self._judge(pointer) for pointer in tried}
        return Report(outputs, warnings=list(self.warnings), subject=subject)

    def _judge(self, pointer: str) -> OutputReport:
        asked = frozenset(i for i, case in enumerate(self.cases) if pointer in case.wanted)
        faults = {i: fault for i in sorted(asked) if (fault := self._fault(i, pointer))}
        refused = frozenset(i for i, fault in faults.items() if fault.is_refusal)
        clauses = self.conditions.cover(refused, asked)
        if refused and all(clause and set(clause) <= {"{}", "rank={}"} for clause in clauses):
            # To refuse a rank or a dynamic shape is a limit, and gives no wrong gradient.
            self.warnings[f"the rule {faults[min(refused)].kind} {self._when(refused, asked)}"] = (
                None
            )
            asked, faults = asked - refused, {i: f for i, f in faults.items() if i not in refused}
        if not faults:
            agreed = (
                f"agrees with the derived gradient in {len(asked)} calls; C++ is tested, not proved"
            )
            return OutputReport(Verdict.TESTED, agreed)
        sentences = []
        for kind in list(dict.fromkeys(fault.kind for fault in faults.values()))[:_SHOWN_CLAUSES]:
            failed = frozenset(i for i, fault in faults.items() if fault.kind == kind)
            subject = (
                "the rule"
                if isinstance(self.outcomes[min(failed)], str)
                else self.match.names[pointer]
            )
            sentences.append(
                f"{subject} {kind} {self._when(failed, asked - (faults.keys() - failed))}"
            )
        smallest = min(faults, key=lambda i: (np.prod(self.cases[i].shape), i))
        example = self._counterexample(smallest, pointer, faults[smallest])
        return OutputReport(Verdict.REFUTED, "\n".join(sentences), counterexample=example)

    def _fault(self, index: int, pointer: str) -> _Fault | None:
        case, outcome = self.cases[index], self.outcomes[index]
        if isinstance(outcome, str):
            return _Fault(outcome, is_refusal=outcome.startswith("raises"))
        actual, expected = outcome[self.outputs.index(pointer)], case.expected[pointer]
        if actual is None:
            return _Fault("is left unset")
        if actual.shape != expected.shape or actual.dtype != expected.dtype:
            return _Fault(
                "has the wrong shape" if actual.shape != expected.shape else "has the wrong dtype",
                actual,
            )
        defined = np.isfinite(expected)
        error = np.abs(actual - expected)[defined].max(initial=0) / np.abs(expected[defined]).max(
            initial=1
        )
        if not error <= _WRONG:
            return _Fault("is wrong", actual)
        if error > _ROUNDED:
            self.warnings[
                f"{self.match.names[pointer]} has only float32's accuracy in float64: `tensor * "
                "constant` rounds the constant, and full_scalar does not"
            ] = None
        return None

    def _when(self, failed: frozenset[int], within: frozenset[int]) -> str:
        clauses = self.conditions.cover(failed, within)
        if clauses == [{}]:
            return "in every case" if failed == within and len(within) > 1 else "in the other cases"
        shown = [_phrase(clause) for clause in clauses[:_SHOWN_CLAUSES]]
        return (
            f"when {'; or when '.join(shown)}{'; and in other cases' * (len(clauses) > len(shown))}"
        )

    def _counterexample(self, index: int, pointer: str, fault: _Fault) -> Counterexample:
        case, names = self.cases[index], self.match.names
        inputs = {names[name]: value for name, value in {**case.tensors, **case.attributes}.items()}
        wanted = listing(names[name] for name in case.wanted)
        circumstance = f"the request is for {wanted} and {_ROUTES[case.route]}"
        actual = fault.kind if fault.actual is None else fault.actual
        output = f"d{self.match.operator.gradients[pointer]}"
        return Counterexample(
            output, case.shape, inputs, case.expected[pointer], actual, circumstance
        )


def _phrase(clause: Mapping[str, Sequence[SwitchValue]]) -> str:
    return ", ".join(
        key.format(" or ".join(map(str, clause[key]))) for key in reversed(list(clause))
    )
