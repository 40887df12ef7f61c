"""Records a rule in every setting, follows its branches, and proves what was recorded."""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from bngraph.checker.paddle_rule.cases import CaseRoute, PaddleCase, draw_case, subsets
from bngraph.checker.paddle_rule.equating import prove_recorded, tests_passed
from bngraph.checker.paddle_rule.matching import Match
from bngraph.checker.paddle_rule.recording import HANGS, Recorder, RuleRecording
from bngraph.checker.paddle_rule.scalars import CallPath
from bngraph.checker.paddle_rule.settings import CallSetting
from bngraph.checker.paddle_rule.tensors import HALVES, Recorded, UnknownError
from bngraph.checker.paddle_rule.worker import WorkerOutcome
from bngraph.checker.proof import Proof
from bngraph.graph.evaluation import Array
from bngraph.graph.node import walk

_TIE_SAMPLES = 3
_MOST_WAYS = 600


@dataclass
class Evidence:
    """What the calls gave. Without `proofs` they are only tests."""

    cases: list[PaddleCase] = field(default_factory=list)
    outcomes: list[WorkerOutcome] = field(default_factory=list)
    # By the case's index and the output.
    wrong_dtypes: set[tuple[int, str]] = field(default_factory=set)
    proofs: dict[tuple[int, str], Proof] = field(default_factory=dict)
    # Whether NaN is wrong at zeros too, where a formula may be outside its domain.
    is_strict: bool = False
    # What holds for every output.
    obstacle: str = ""
    conditions: dict[str, None] = field(default_factory=dict)
    warnings: dict[str, None] = field(default_factory=dict)


class Explorer:
    def __init__(self, recorder: Recorder, match: Match, is_pir: bool, dtype: str | None) -> None:
        self.recorder, self.match, self.is_pir = recorder, match, is_pir
        self.dtypes = [dtype] if dtype else ["float64", "float32", *HALVES]
        self.evidence = Evidence()
        self._proofs: dict[tuple[Any, ...], Proof] = {}
        # The outputs that cannot be proved any more. The prover takes longest over what is false.
        self._lost: set[str] = set()
        self._wrong: set[str] = set()

    def explore(self, settings: Sequence[CallSetting]) -> Evidence:
        with closing(self.recorder):
            return self._explore(settings)

    def _explore(self, settings: Sequence[CallSetting]) -> Evidence:
        for setting, seed in itertools.product(settings, range(_TIE_SAMPLES)):
            if any(node.boolean for node in walk(setting.reference.gradients.values())):
                self._record(
                    replace(draw_case(setting, True, seed), route="static", dtype=self.dtypes[0])
                )
                if self.evidence.outcomes[-1] == HANGS:
                    return self.evidence
        for setting in settings:
            case = draw_case(setting)
            for route, dtype in self._variants(setting):
                try:
                    self._follow(replace(case, route=route, dtype=dtype), set())
                except UnknownError:
                    if dtype == self.dtypes[0]:
                        raise
                    self.evidence.conditions[f"the dtype is not {dtype}"] = None
                if self.evidence.outcomes[-1] == HANGS:
                    return self.evidence
        return self.evidence

    def _variants(self, setting: CallSetting) -> Iterator[tuple[CaseRoute, str]]:
        rank = len(setting.dims)
        usual: list[CaseRoute] = ["static"]
        partly: list[CaseRoute] = []
        if self.is_pir and rank:
            usual.append("dynamic")
            partly += ["batch", *range(1, rank * (not setting.absent))] if rank > 1 else []
            partly += ["first"] if setting.weights.difference(setting.absent) else []
        yield from ((route, self.dtypes[0]) for route in usual + partly)
        for dtype in self.dtypes[1:]:
            yield from ((route, dtype) for route in usual[: 1 if setting.absent else None])

    def _follow(self, case: PaddleCase, seen: set[object]) -> None:
        """Records a case, and then those in which one of its tests comes out otherwise."""
        setting, before = case.setting, len(self.evidence.cases)
        path = self._record(case).path
        if len(seen) > _MOST_WAYS:
            self.evidence.obstacle = f"its tests make more than {_MOST_WAYS} ways through it"
            return
        own, others = _other_ways(case, path)
        proofs = {each: self.evidence.proofs.get((before, each)) for each in case.expected}
        unproved = {each for each, proof in proofs.items() if proof and proof.obstacles}
        # At some values of a float, an obstacle only makes a condition.
        if len(own.floats) == len(self.match.operator.attributes.floats) and not own.asides():
            self._lost |= unproved
        is_usual = case.dtype == self.dtypes[0] and case.route in ("static", "dynamic")
        for seed in range(_TIE_SAMPLES * (is_usual and not unproved <= self._wrong)):
            self._record(
                replace(draw_case(setting, True, seed), route=case.route, dtype=case.dtype)
            )
        if own is not setting:
            cases = self.evidence.cases
            cases[before:] = [replace(each, setting=own) for each in cases[before:]]
        seen.add(_way(own))
        for other in others:
            if _way(other) not in seen and other.reference.allows(other.sizes):
                seen.add(_way(other))
                self._follow(replace(draw_case(other), route=case.route, dtype=case.dtype), seen)

    def _record(self, case: PaddleCase) -> RuleRecording:
        evidence, outputs = self.evidence, self.match.operator.entry.outputs
        recording, requests = RuleRecording(case, self.is_pir), list(subsets([*case.expected]))
        compared: set[tuple[Recorded, str]] = set()
        flags = [[name in wanted for name in outputs] for wanted in requests]
        for wanted, results in zip(requests, self.recorder.calls(recording, flags), strict=True):
            index = len(evidence.cases)
            evidence.cases.append(replace(case, wanted=wanted))
            if isinstance(results, str):
                evidence.outcomes.append(results)
                if results == HANGS:
                    break
                continue
            evidence.outcomes.append([np.asarray(e.array, float) if e else None for e in results])
            for pointer, result in zip(outputs, results, strict=True):
                if result and pointer in wanted:
                    self._check_dtype(index, pointer, result.dtype)
                    if (result, pointer) not in compared:
                        compared.add((result, pointer))
                        if _differs(result.array, case.expected[pointer]):
                            self._wrong.add(pointer)
                            self._lost.add(pointer)
                    if not case.has_ties:
                        proof = self._prove(case, pointer, result, recording.path)
                        evidence.proofs[index, pointer] = proof
        evidence.conditions |= recording.path.conditions
        if recording.primitives.half_sums:
            warning = "in float16 or bfloat16, the rule rounds a sum to that dtype"
            evidence.warnings[f"{warning}: widen it with ConvertToMT"] = None
        return recording

    def _check_dtype(self, index: int, pointer: str, dtype: str) -> None:
        case, operator = self.evidence.cases[index], self.match.operator
        tensor = operator.tensor_of(case.setting.gradients[pointer][0])
        if dtype == (case.dtype_of(tensor) if tensor else case.dtype):
            return
        # With no entry, it is only a guess that the forward saves its statistics in float32.
        is_guessed = case.setting.statistics and not operator.entry.forward
        if is_guessed and dtype == "float32" and case.dtype in HALVES:
            self.evidence.conditions[f"the dtype is not {case.dtype}"] = None
        else:
            self.evidence.wrong_dtypes.add((index, pointer))

    def _prove(self, case: PaddleCase, pointer: str, result: Recorded, path: CallPath) -> Proof:
        setting = case.setting
        (name, dims), reference = setting.gradients[pointer], setting.reference
        if path.doubt:
            return Proof(obstacles={name: f"tracing stopped: {path.doubt}"})
        taken = tests_passed(case, path)
        key = (
            result.value, dims, name, reference.gradients[name], reference.untaken, *taken,
            *setting.pinned.items(), *reference.fixed_floats.items(),
        )  # fmt: skip
        if key not in self._proofs:
            is_lost = pointer in self._lost
            self._proofs[key] = prove_recorded(setting, name, result.value, dims, is_lost, taken)
        return self._proofs[key]


def _way(setting: CallSetting) -> object:
    fixed = setting.reference.fixed_floats
    return frozenset([*setting.pinned.items(), *fixed.items(), *setting.spans.items()])


def _other_ways(case: PaddleCase, path: CallPath) -> tuple[CallSetting, list[CallSetting]]:
    """The part of the setting that takes this path, and settings that cover the rest."""
    own = setting = case.setting
    others = [setting.with_one(axis) for axis in path.ones]
    for name, value in [*path.floats, *setting.infinite_floats()]:
        low, high = setting.span(name)
        is_unbounded = name not in setting.spans and name not in path.bounds
        if low < value < high or is_unbounded or (math.isinf(value) and value in (low, high)):
            others.append(setting.with_float(name, value))
    for theirs, node in setting.floats.items():
        (low, high), value = setting.span(node.attr), case.number(theirs)
        inner = sorted(each for each in path.bounds.get(node.attr, ()) if low < each < high)
        for below, above in itertools.pairwise([low, *inner, high] if inner else ()):
            if below < value < above:
                own = own.with_span(node.attr, below, above)
            else:
                others.append(setting.with_span(node.attr, below, above))
    return own, others


def _differs(actual: Array, expected: Array) -> bool:
    if actual.shape != expected.shape:
        return True
    defined = np.isfinite(expected) & np.isfinite(actual)
    return bool(
        (abs(actual[defined] - expected[defined]) > 1e-6 + 1e-4 * abs(expected[defined])).any()
    )
