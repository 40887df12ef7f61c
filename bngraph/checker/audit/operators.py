"""Checks an installed Paddle's rules and kernels for the operators of the catalogue."""

import difflib
import importlib.metadata
import inspect
import itertools
import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from bngraph.checker.audit.findings import Audit, Finding
from bngraph.checker.audit.operator_probe import operator_gradients
from bngraph.checker.paddle_rule.cases import PaddleCase, draw_case, subsets
from bngraph.checker.paddle_rule.findings import Findings
from bngraph.checker.paddle_rule.matching import Match
from bngraph.checker.paddle_rule.proving import Evidence
from bngraph.checker.paddle_rule.settings import call_settings
from bngraph.checker.paddle_rule.worker import WorkerOutcome, run_calls
from bngraph.errors import BackendError, OptionError
from bngraph.graph.node import INFINITY
from bngraph.targets.paddle.catalogue import CATALOGUE, Listed
from bngraph.targets.paddle.schema.operator import Operator

_ENGINES = {"PIR composite rule": True, "kernel": False}
_KEPT_KERNEL = "Paddle keeps its kernel, and has no composite rule for it"


def audit_operators(op: str, progress: Callable[[int, int], None] | None = None) -> Audit:
    """`op` is a name or `all`. `progress` is told how many calls of how many are done."""
    plans = [_Plan(each) for each in _chosen(op)]
    try:
        version = importlib.metadata.version(
            importlib.metadata.packages_distributions()["paddle"][0]
        )
    except KeyError:
        raise BackendError("this audit needs Paddle: pip install paddlepaddle") from None
    calls = [
        (plan.listed.name, plan.listed.entry.outputs, plan.arguments(case, composite))
        for plan in plans
        for composite in _ENGINES.values()
        for case in plan.cases
    ]
    with tempfile.TemporaryDirectory() as folder:
        outcomes = iter(run_calls(_caller, calls, Path(folder), progress))
    findings, unchecked = list[Finding](), list[str]()
    for plan in plans:
        composite, kernel = (list(itertools.islice(outcomes, len(plan.cases))) for _ in _ENGINES)
        found, reasons = plan.judge(composite, kernel)
        findings += found
        unchecked += [f"{plan.listed.name}: {reason}" for reason in reasons]
    subject = op if len(plans) == 1 else f"{len(plans)} operators"
    return Audit("paddle", version, len(calls), findings, unchecked, subject)


def _chosen(op: str) -> list[Listed]:
    callable_ones = {name: each for name, each in CATALOGUE.items() if each.call != ""}
    if op == "all" or op in callable_ones:
        return [each for name, each in callable_ones.items() if op in ("all", name)]
    if op in CATALOGUE:
        raise OptionError(f"{op} cannot be audited: no single call of Paddle gives its gradients")
    close = difflib.get_close_matches(op, callable_ones, n=1)
    hint = f" (did you mean {close[0]}?)" if close else ""
    raise OptionError(f"the catalogue has no operator {op!r}{hint}: see `bngraph rules --paddle`")


def _caller() -> Callable[..., WorkerOutcome]:
    importlib.import_module("paddle")

    def call(name: str, outputs: Sequence[str], arguments: dict[str, Any]) -> WorkerOutcome:
        gradients, operations = operator_gradients(**arguments)
        if arguments["composite"] and f"pd_op.{name}_grad" in operations:
            return _KEPT_KERNEL
        return [gradients.get(each.removesuffix("_grad")) for each in outputs]

    return call


class _Plan:
    def __init__(self, listed: Listed) -> None:
        self.listed, entry = listed, listed.entry
        names = {name: name for name in (*(each.name for each in entry.arguments), *entry.outputs)}
        operator = Operator(listed.rule, {}, entry, {})
        self.match = Match(operator, names, frozenset(entry.optional), frozenset())
        self.cases = [
            replace(case, route=route, wanted=wanted)
            for case in self._samples()
            for route in (("static", "dynamic") if case.shape else ("static",))
            for wanted in subsets([*case.expected])
        ]

    def _samples(self) -> Iterator[PaddleCase]:
        for setting in call_settings(self.match, {}):
            yield from (draw_case(setting, has_ties) for has_ties in (False, True))
            if not self.match.operator.attributes.position:
                yield draw_case(setting, in_unit=True)
            special = [0.0, *[math.inf] * (INFINITY in setting.reference.forward)]
            for node, value in itertools.product(setting.floats.values(), special):
                yield draw_case(setting.with_float(node.attr, value), True)

    def arguments(self, case: PaddleCase, composite: bool) -> dict[str, Any]:
        listed = self.listed
        passed = [
            e.name for e in listed.entry.attributes if e.name != "reduce_all" and not e.default
        ]
        call = listed.call or ", ".join([*case.inputs, *passed])
        return {
            "call": f"paddle._C_ops.{listed.name}({call})",
            "inputs": {name: array.tolist() for name, array in case.inputs.items()},
            "declared": {
                name: [-1 if case.route == "dynamic" else length for length in array.shape]
                for name, array in case.inputs.items()
            },
            "attributes": {
                k: list(v) if isinstance(v, tuple) else v for k, v in case.attributes.items()
            },
            "out_grad": np.asarray(case.tensors["out_grad"]).tolist(),
            "wanted": [name.removesuffix("_grad") for name in case.wanted],
            "composite": composite,
        }

    def judge(
        self, composite: Sequence[WorkerOutcome], kernel: Sequence[WorkerOutcome]
    ) -> tuple[list[Finding], list[str]]:
        """The findings, and the reasons for what was not checked."""
        if len(kernel) < len(self.cases):
            return [], ["a call does not finish, here or in an earlier operator"]
        # What the kernel refuses is outside the operator's domain.
        valid = [
            i for i, each in enumerate(kernel) if not (isinstance(each, str) and "raises" in each)
        ]
        if not valid:
            return [], [f"every call {kernel[0]}"]
        decomposed = [i for i in valid if composite[i] != _KEPT_KERNEL]
        # Where there is no derivative, a value on which both agree is Paddle's convention.
        both = (i for i in decomposed if self._are_both_nan(i, composite[i], kernel[i]))
        samples = {id(self.cases[i].inputs) for i in both}
        agreed = {i for i in valid if id(self.cases[i].inputs) in samples}
        reasons = [_KEPT_KERNEL] * (not decomposed)
        reasons += ["zeros at which the kernel and the composite rule both give NaN"] * bool(agreed)
        sides = zip(_ENGINES, (composite, kernel), (decomposed, valid), strict=True)
        return [
            finding
            for engine, outcomes, ran in sides
            for finding in self._findings(engine, outcomes, [i for i in ran if i not in agreed])
        ], reasons

    def _are_both_nan(self, index: int, *outcomes: WorkerOutcome) -> bool:
        case, outputs = self.cases[index], self.listed.entry.outputs
        if not case.has_ties or any(isinstance(each, str) for each in outcomes):
            return False
        for name in case.wanted:
            ours, theirs = (np.asarray(each[outputs.index(name)], float) for each in outcomes)
            if ours.shape != theirs.shape or not np.allclose(ours, theirs, equal_nan=True):
                return False
            if np.isnan(ours[np.isfinite(case.expected[name])]).any():
                return True
        return False

    def _findings(
        self, engine: str, outcomes: Sequence[WorkerOutcome], ran: Sequence[int]
    ) -> Iterator[Finding]:
        cases = [self.cases[i] for i in ran]
        evidence = Evidence(cases, [outcomes[i] for i in ran], is_strict=True)
        findings, said = Findings(self.match, evidence), set[tuple[str, str]]()
        for pointer in self.listed.entry.outputs:
            for what, when, index in findings.faults(pointer):
                if (what, when) not in said:
                    said.add((what, when))
                    arguments = self.arguments(cases[index], _ENGINES[engine])
                    script = _script(arguments, pointer, cases[index].expected[pointer].tolist())
                    summary = f"{self.listed.name}: {what}"
                    condition = when.removeprefix("when ").replace("in every case", "always")
                    yield Finding(summary, [engine], condition, [arguments], script)


def _script(arguments: dict[str, Any], pointer: str, expected: object) -> str:
    """It exits with an error for as long as the fault is there."""
    listed = "".join(f"    {key}={value!r},\n" for key, value in arguments.items())
    return "\n".join([
        "from math import inf, nan\nfrom typing import Any\n\nimport numpy as np\n\n",
        f"{inspect.getsource(operator_gradients)}\n",
        f"gradients, _ = operator_gradients(\n{listed})",
        f"actual = gradients.get({pointer.removesuffix('_grad')!r})",
        f"expected = np.array({expected!r})  # from the derivative of the plain formula",
        f'print("{pointer}: expected", expected, "but got", actual)',
        "assert actual is not None and actual.shape == expected.shape",
        "assert np.allclose(actual[np.isfinite(expected)], expected[np.isfinite(expected)])",
    ])  # fmt: skip
