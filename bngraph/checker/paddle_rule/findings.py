"""Turns the outcomes of all cases into a report that names the circumstances of each fault."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from bngraph.checker.arrays import Handover
from bngraph.checker.candidates import Formula
from bngraph.checker.diagnosis.explanation import Explanation
from bngraph.checker.paddle_rule.cases import PaddleCase
from bngraph.checker.paddle_rule.matching import Match
from bngraph.checker.paddle_rule.proving import Evidence
from bngraph.checker.proof import Proof
from bngraph.checker.report import Counterexample, OutputReport, Report, Verdict
from bngraph.checker.samples import Recipe
from bngraph.checker.trials import Tester
from bngraph.codegen.conditions import Clause, Conditions
from bngraph.codegen.names import listing
from bngraph.graph.evaluation import Array
from bngraph.graph.signature import SwitchValue
from bngraph.targets.paddle.syntax import LOGIC

# Relative errors. Above the first a result is wrong; above the second it lost float64's precision.
_WRONG, _ROUNDED = 1e-5, 1e-10
_SHOWN_CLAUSES = 4
_LIMITS = {"{}", "rank={}", "the dtype is {}", "{} extent is 1"}
_ROUTES = {
    "eager": "it runs eagerly",
    "static": "shapes are static",
    "batch": "the batch size is dynamic",
    "dynamic": "shapes are dynamic",
    "first": "only the first input is dynamic",
}


@dataclass(frozen=True)
class _Fault:
    """`kind` completes a sentence about the gradient."""

    kind: str
    actual: Array | None = None
    is_refusal: bool = False


class Findings:
    def __init__(self, match: Match, evidence: Evidence) -> None:
        self.match, self.evidence, self.outcomes = match, evidence, evidence.outcomes
        self.cases = evidence.cases[: len(self.outcomes)]
        self.outputs, self.warnings = match.operator.entry.outputs, dict(evidence.warnings)
        # By the arrays' ids, since many calls give the same ones.
        self._errors: dict[tuple[int, int], float] = {}

    @cached_property
    def conditions(self) -> Conditions:
        return Conditions(self._described, LOGIC)

    @cached_property
    def _described(self) -> list[dict[str, SwitchValue]]:
        settings = dict.fromkeys(case.setting for case in self.cases)
        optional = dict.fromkeys(name for each in settings for name in each.absent)
        facts = dict.fromkeys(phrase for each in settings for phrase in each.facts)
        spans = {
            (theirs, *each.spans[node.attr]): each.facts[f"{theirs} is {{}}"]
            for each in settings
            for theirs, node in each.floats.items()
            if node.attr in each.spans
        }
        rows = [self._factors(case, optional, facts) for case in self.cases]
        # A call that ends before it tests a float still has that float in some interval.
        for (theirs, low, high), text in sorted(spans.items(), key=lambda e: e[0][2] - e[0][1]):
            for row, case in zip(rows, self.cases, strict=True):
                is_within = low < case.number(theirs) < high
                if is_within and row[f"{theirs} is {{}}"] == "as usual":
                    row[f"{theirs} is {{}}"] = text
        return rows

    def _factors(
        self, case: PaddleCase, optional: Collection[str], facts: Collection[str]
    ) -> dict[str, SwitchValue]:
        """Each key and its value make a phrase. A diagnosis leaves the earlier ones out first."""
        names, setting = self.match.names, case.setting
        factors: dict[str, SwitchValue] = {
            "the dtype is {}": case.dtype,
            "{}": _route_text(case),
            "rank={}": str(len(case.shape)),
            "the inputs have {}": "zeros and ties" if case.has_ties else "random values",
        }
        for phrase in facts:
            usual = "no" if phrase.startswith("{}") else "as usual"
            factors[phrase] = setting.facts.get(phrase, usual)
        for name in optional:
            factors[names[name] + " is {}"] = "absent" if name in setting.absent else "given"
        for name in self.outputs:
            factors[names[name] + " is {}"] = (
                "requested" if name in case.wanted else "not requested"
            )
        for name, value in reversed(list(setting.varied.items())):
            if isinstance(value, tuple):
                factors[names[name] + " is {}"] = _list_kind(value, len(case.shape))
            else:
                text = str(value).lower() if isinstance(value, bool) else str(value)
                factors[names[name] + "={}"] = text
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

    def _asked(self, pointer: str) -> tuple[frozenset[int], dict[int, _Fault]]:
        asked = frozenset(i for i, case in enumerate(self.cases) if pointer in case.wanted)
        return asked, {i: fault for i in sorted(asked) if (fault := self._fault(i, pointer))}

    def faults(self, pointer: str) -> list[tuple[str, str, int]]:
        """Each kind of fault of an output, when it arises, and the smallest case that shows it."""
        return list(self._describe(pointer, *self._asked(pointer)))

    def _describe(
        self, pointer: str, asked: frozenset[int], faults: Mapping[int, _Fault]
    ) -> Iterator[tuple[str, str, int]]:
        passed = asked - faults.keys()
        for kind in list(dict.fromkeys(fault.kind for fault in faults.values()))[:_SHOWN_CLAUSES]:
            failed = frozenset(i for i, fault in faults.items() if fault.kind == kind)
            # Ties are drawn at random, and in a proof only where it fails, so they tell little.
            within = failed | {i for i in passed if not self.cases[i].has_ties}
            if self.evidence.is_strict:
                within |= passed
            smallest = min(failed, key=lambda i: (np.prod(self.cases[i].shape), i))
            is_own = isinstance(self.outcomes[smallest], str)
            subject = "the rule" if is_own else self.match.names[pointer]
            yield f"{subject} {kind}", self._when(failed, within), smallest

    def _judge(self, pointer: str) -> OutputReport:
        asked, faults = self._asked(pointer)
        refused = frozenset(i for i, fault in faults.items() if fault.is_refusal)
        clauses, limits = self._cover(refused, asked) if refused else [], []
        attributes = self.match.operator.attributes
        own = {f"{each} is {{}}" for each in attributes.floats.values()}
        own |= {f"{self.match.names[each]}={{}}" for each in filter(None, [attributes.layout])}
        is_limit = all(clause and set(clause) <= _LIMITS | own for clause in clauses)
        if clauses and is_limit and not any("as usual" in v for e in clauses for v in e.values()):
            # To refuse a rank, dtype, layout, float or kind of shape gives no wrong gradient.
            left = refused
            for clause in clauses:
                if met := frozenset(i for i in left if _meets(self._described[i], clause)):
                    when, left = self._phrase(self._narrowed(clause, refused)), left - met
                    self.warnings[f"the rule {faults[min(met)].kind} when {when}"] = None
                    limits.append(f"not ({when})")
            asked, faults = asked - refused, {i: f for i, f in faults.items() if i not in refused}
        if not faults:
            return self._agreement(pointer, sorted(asked), limits)
        sentences = [f"{what} {when}" for what, when, _ in self._describe(pointer, asked, faults)]
        smallest = min(faults, key=lambda i: (np.prod(self.cases[i].shape), i))
        example = self._counterexample(smallest, pointer, faults[smallest])
        mistake, formula = self._explain(pointer, faults)
        diagnosis = "\n".join(filter(None, [*sentences, mistake]))
        return OutputReport(Verdict.REFUTED, diagnosis, formula=formula, counterexample=example)

    def _agreement(self, pointer: str, asked: Sequence[int], limits: list[str]) -> OutputReport:
        evidence, name = self.evidence, self.match.operator.gradients[pointer] or ""
        obstacle, conditions = evidence.obstacle, [*evidence.conditions, *limits]
        for index in (i for i in asked if not obstacle and not self.cases[i].has_ties):
            proof, setting = evidence.proofs[index, pointer], self.cases[index].setting
            explored = {
                ours: f"{setting.reference.fixed_floats[ours]:g}"
                for ours, theirs in self.match.operator.attributes.floats.items()
                if theirs not in setting.floats
            }
            if name in proof.conditions:
                settled = [f"{ours} == {value}" for ours, value in explored.items()]
                conditions += [each for each in proof.conditions[name] if each not in settled]
                chosen = setting.pinned.keys() - setting.reference.short_axes.keys()
                lengths = [(axis, setting.pinned[axis]) for axis in sorted(chosen)]
                conditions += [f"{axis} == {length}" for axis, length in lengths if length > 1]
            elif explored:
                conditions += [f"{ours} != {value}" for ours, value in explored.items()]
            elif aside := setting.asides():
                conditions.append(f"not ({' and '.join(aside)})")
            else:
                obstacle = proof.obstacles[name]
        if obstacle:
            agreed = f"it agrees with the derived gradient in {len(asked)} calls"
            return OutputReport(Verdict.TESTED, f"{agreed}, but is not proved: {obstacle}")
        return OutputReport(Verdict.PROVED, conditions=list(dict.fromkeys(conditions)))

    def _explain(self, pointer: str, faults: Mapping[int, _Fault]) -> tuple[str, str]:
        """The wrong term and the right formula, from the failing call that shows most axes."""
        name, proofs = self.match.operator.gradients[pointer] or "", self.evidence.proofs
        traced = {
            i: each
            for i, fault in faults.items()
            if fault.kind == "is wrong" and (i, pointer) in proofs
            if (each := proofs[i, pointer].traced) and 1 not in each.pinned.values()
        }
        if not traced:
            return "", ""
        index = min(traced, key=lambda i: (abs(len(self.cases[i].shape) - 3), i))
        setting = self.cases[index].setting
        is_whole = len(setting.reference.seeds) == len(setting.reference.having("cotangent"))
        is_finite = np.isfinite([*setting.reference.fixed_floats.values()]).all()
        if setting.reference.untaken or not is_whole or not is_finite:
            return "", ""
        reference = replace(setting.reference, fixed_sizes=setting.pinned)
        tester = Tester(Formula(reference, {}, traced[index].gradients), Handover())
        trial = tester.test(tester.draw(setting.sizes, Recipe(vary_floats=True)))
        explanation = Explanation(tester, Proof(traced[index]), trial)
        return explanation.mistake(name, trial) * trial.fails(name), explanation.right_formula(name)

    def _fault(self, index: int, pointer: str) -> _Fault | None:
        case, outcome = self.cases[index], self.outcomes[index]
        if isinstance(outcome, str):
            return _Fault(outcome, is_refusal=outcome.startswith("raises"))
        actual, expected = outcome[self.outputs.index(pointer)], case.expected[pointer]
        if actual is None:
            return _Fault("is left unset")
        if actual.shape != expected.shape:
            return _Fault("has the wrong shape", actual)
        if actual.dtype != expected.dtype or (index, pointer) in self.evidence.wrong_dtypes:
            return _Fault("has the wrong dtype", actual)
        key = id(actual), id(expected)
        if key not in self._errors:
            # Zeros may lie outside a formula's domain.
            is_strict = self.evidence.is_strict or not case.has_ties
            defined = np.isfinite(expected) & (np.isfinite(actual) | is_strict)
            largest = np.abs(expected[defined]).max(initial=1)
            self._errors[key] = np.abs(actual[defined] - expected[defined]).max(initial=0) / largest
        error = self._errors[key]
        if not error <= _WRONG:
            return _Fault("is wrong", actual)
        if error > _ROUNDED and case.dtype == "float64":
            self.warnings[
                f"{self.match.names[pointer]} has only float32's accuracy in float64: `tensor * "
                "constant` rounds the constant, and full_scalar does not"
            ] = None
        return None

    def _cover(self, failed: frozenset[int], within: frozenset[int]) -> list[Clause]:
        # A call that passes tells nothing if it has the same description as one that fails.
        alike = {tuple(self._described[i].values()) for i in failed}
        others = {i for i in within if tuple(self._described[i].values()) not in alike}
        return self.conditions.cover(failed, failed | others)

    def _when(self, failed: frozenset[int], within: frozenset[int]) -> str:
        clauses = self._cover(failed, within)
        if clauses == [{}]:
            return "in every case" if len(failed) > 1 else "in the other cases"
        shown = [
            self._phrase(self._narrowed(clause, failed)) for clause in clauses[:_SHOWN_CLAUSES]
        ]
        return (
            f"when {'; or when '.join(shown)}{'; and in other cases' * (len(clauses) > len(shown))}"
        )

    def _phrase(self, clause: Mapping[str, Sequence[SwitchValue]]) -> str:
        routes = set(clause.get("{}", ()))
        if len(routes) > 2 and _ROUTES["static"] not in routes:
            tried = {row["{}"] for row in self._described} - {_ROUTES["static"]}
            clause = {**clause, "{}": ["some extent is dynamic"]} if routes == tried else clause
        return ", ".join(
            key.format(" or ".join(map(str, clause[key]))) for key in reversed(list(clause))
        )

    def _narrowed(
        self, clause: Mapping[str, Sequence[SwitchValue]], failed: frozenset[int]
    ) -> dict[str, list[SwitchValue]]:
        """Without the values that no case has beside the clause's others."""
        rows = [self._described[i] for i in failed]
        met = [row for row in rows if _meets(row, clause)]
        return {
            key: [v for v in clause[key] if any(row[key] == v for row in met)] for key in clause
        }

    def _counterexample(self, index: int, pointer: str, fault: _Fault) -> Counterexample:
        case, names = self.cases[index], self.match.names
        inputs = {names[name]: value for name, value in {**case.tensors, **case.attributes}.items()}
        wanted = listing(names[name] for name in case.wanted)
        circumstance = f"the request is for {wanted} and {_route_text(case)}"
        actual = fault.kind if fault.actual is None else fault.actual
        output = f"d{self.match.operator.gradients[pointer]}"
        return Counterexample(
            output, case.shape, inputs, case.expected[pointer], actual, circumstance
        )


def _meets(row: Mapping[str, SwitchValue], clause: Mapping[str, Sequence[SwitchValue]]) -> bool:
    return all(row[key] in values for key, values in clause.items())


def _route_text(case: PaddleCase) -> str:
    return _ROUTES[case.route] if isinstance(case.route, str) else "one later extent is dynamic"


def _list_kind(axes: Sequence[int], rank: int) -> str:
    places = [axis % rank for axis in axes]
    if places != sorted(places):
        return "out of order"
    return "empty" if not axes else "negative" if min(axes) < 0 else "in order"
