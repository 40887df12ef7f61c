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
from bngraph.checker.audit.operator_probe import eager_gradients, static_gradients
from bngraph.checker.paddle_rule.cases import PaddleCase, draw_case, subsets
from bngraph.checker.paddle_rule.findings import Findings
from bngraph.checker.paddle_rule.library import Route
from bngraph.checker.paddle_rule.matching import Match
from bngraph.checker.paddle_rule.proving import Evidence
from bngraph.checker.paddle_rule.settings import CallSetting, call_settings
from bngraph.checker.paddle_rule.worker import WorkerOutcome, run_calls
from bngraph.codegen.names import identifiers_in
from bngraph.errors import BackendError, OptionError
from bngraph.graph.evaluation import Array
from bngraph.graph.node import INFINITY
from bngraph.targets.paddle.catalogue import CATALOGUE, Listed
from bngraph.targets.paddle.schema.attributes import INTEGERS, is_number
from bngraph.targets.paddle.schema.operator import Operator

_ENGINES = ("kernel", "PIR composite rule")
_KEPT_KERNEL = "Paddle keeps its kernel, and has no composite rule for it"


def audit_operators(op: str, progress: Callable[[int, int], None] | None = None) -> Audit:
    """`op` is a name or `all`. `progress` is told how many calls of how many are done."""
    plans = [OperatorPlan(each) for each in _chosen(op)]
    try:
        version = importlib.metadata.version(
            importlib.metadata.packages_distributions()["paddle"][0]
        )
    except KeyError:
        raise BackendError("this audit needs Paddle: pip install paddlepaddle") from None
    calls = [
        (plan.listed.name, plan.listed.entry.outputs, plan.arguments(case, composite))
        for plan in plans
        for composite in (True, False)
        for case in plan.cases
    ]
    with tempfile.TemporaryDirectory() as folder:
        outcomes = iter(run_calls(_caller, calls, Path(folder), progress))
    findings, unchecked = list[Finding](), list[str]()
    for plan in plans:
        composite, kernel = (list(itertools.islice(outcomes, len(plan.cases))) for _ in range(2))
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


def _probe(arguments: dict[str, Any]) -> Callable[..., tuple[dict[str, Any], list[str]]]:
    return static_gradients if "declared" in arguments else eager_gradients


def _caller() -> Callable[..., WorkerOutcome]:
    importlib.import_module("paddle")

    def call(name: str, outputs: Sequence[str], arguments: dict[str, Any]) -> WorkerOutcome:
        gradients, operations = _probe(arguments)(**arguments)
        if arguments["composite"] and f"pd_op.{name}_grad" in operations:
            return _KEPT_KERNEL
        return [gradients.get(each.removesuffix("_grad")) for each in outputs]

    return call


class OperatorPlan:
    """The calls that check one operator."""

    def __init__(self, listed: Listed) -> None:
        self.listed, entry = listed, listed.entry
        names = {name: name for name in (*(each.name for each in entry.arguments), *entry.outputs)}
        operator = Operator(listed.rule, {}, entry, {})
        self.match = Match(operator, names, frozenset(entry.optional), frozenset())
        self.samples = list(self._samples())
        self.cases = [
            replace(case, route=route, wanted=wanted)
            for case in self.samples
            for route in self._routes(case)
            for wanted in subsets([*case.expected])
        ]

    def _routes(self, case: PaddleCase) -> tuple[Route, ...]:
        if self.listed.is_eager:
            return ("eager",)
        return ("static", "dynamic") if case.shape else ("static",)

    def _samples(self) -> Iterator[PaddleCase]:
        # A rule may have an input that Paddle's operator lacks, only to broadcast against.
        inputs = set(self.listed.rule.signature.broadcasting if self.listed.call else ())
        unpassed = inputs - identifiers_in(self.listed.call or "")
        for setting in call_settings(self.match, {}):
            if any(phrase.split()[0] in unpassed for phrase in setting.facts):
                continue
            yield from (draw_case(setting, has_ties) for has_ties in (False, True))
            if not self.match.operator.attributes.position:
                yield draw_case(setting, in_unit=True)
            special = [0.0, *[math.inf, -math.inf] * (INFINITY in setting.reference.forward)]
            for node, value in itertools.product(setting.floats.values(), special):
                yield draw_case(setting.with_float(node.attr, value), True)
            if len(setting.dims) == 1:
                yield from map(draw_case, self._with_other_idle_attributes(setting))

    def _with_other_idle_attributes(self, setting: CallSetting) -> Iterator[CallSetting]:
        """What the rule does not read must not change the gradient."""
        for each in self.match.operator.attributes.unread:
            if each.type == "bool" or is_number(each):
                value = 0.25 if is_number(each) else not setting.attributes[each.name]
                yield replace(
                    setting,
                    attributes={**setting.attributes, each.name: value},
                    facts={f"{each.name} is {{}}": str(value).lower()},
                )

    def _call(self, case: PaddleCase) -> str:
        entry = self.listed.entry
        # The backward alone has `reduce_all`, and the `axis` of a binary operator.
        own = [e for e in entry.attributes if str(e) != "int axis = -1" and e.name != "reduce_all"]
        names = [*case.inputs, *(each.name for each in own)]
        if entry.forward:
            names = [each.name for each in entry.forward.parameters]
        return self.listed.call or f"paddle._C_ops.{self.listed.name}({', '.join(names)})"

    def arguments(self, case: PaddleCase, composite: bool) -> dict[str, Any]:
        """For the probe of the case's route. Nested lists keep them readable in a script."""
        operator = self.match.operator
        parameters = {name: case.tensors[name] for name in operator.layer.with_role("param")}
        inputs = {k: v for k, v in {**case.inputs, **parameters}.items() if v is not None}
        seeds = {output: case.tensors[name] for name, output in operator.cotangents.items()}
        declared = {
            name: [-1 if case.route == "dynamic" else length for length in array.shape]
            for name, array in inputs.items()
        }
        return {
            "call": self._call(case),
            "inputs": {name: _listed(array) for name, array in inputs.items()},
            **({} if case.route == "eager" else {"declared": declared}),
            "attributes": {
                each.name: _typed(case.attributes[each.name], each.type)
                for each in operator.entry.attributes
            },
            "seeds": [_listed(seeds[name]) for name in operator.layer.outputs],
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
        sides = zip((True, False), (composite, kernel), (decomposed, valid), strict=True)
        return [
            finding
            for prim, outcomes, ran in sides
            for finding in self._findings(prim, outcomes, [i for i in ran if i not in agreed])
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
        self, composite: bool, outcomes: Sequence[WorkerOutcome], ran: Sequence[int]
    ) -> Iterator[Finding]:
        # Where Paddle has no kernel for a higher order, it uses the composite rule either way.
        engines = ("eager, prim off", "eager, prim on") if self.listed.is_eager else _ENGINES
        cases = [self.cases[i] for i in ran]
        evidence = Evidence(cases, [outcomes[i] for i in ran], is_strict=True)
        findings, said = Findings(self.match, evidence), set[tuple[str, str]]()
        for pointer in self.listed.entry.outputs:
            for what, when, index in findings.faults(pointer):
                if (what, when) not in said:
                    said.add((what, when))
                    arguments = self.arguments(cases[index], composite)
                    script = _script(arguments, pointer, cases[index].expected[pointer].tolist())
                    summary = f"{self.listed.name}: {what}"
                    condition = when.removeprefix("when ").replace("in every case", "always")
                    yield Finding(summary, [engines[composite]], condition, [arguments], script)


def _typed(value: Any, kind: str) -> Any:
    return list(value) if isinstance(value, tuple) else int(value) if kind in INTEGERS else value


def _listed(array: Array | None) -> Any:
    """An empty array stays one, since a list would lose its shape."""
    return array.tolist() if array is not None and array.size else array


def _script(arguments: dict[str, Any], pointer: str, expected: object) -> str:
    """It exits with an error for as long as the fault is there."""
    listed = "".join(f"    {key}={value!r},\n" for key, value in arguments.items())
    return "\n".join([
        "from math import inf, nan\nfrom typing import Any\n\nimport numpy as np\n\n",
        f"{inspect.getsource(_probe(arguments))}\n",
        f"gradients, _ = {_probe(arguments).__name__}(\n{listed})",
        f"actual = gradients.get({pointer.removesuffix('_grad')!r})",
        f"expected = np.array({expected!r})  # from the derivative of the plain formula",
        f'print("{pointer}: expected", expected, "but got", actual)',
        "assert actual is not None and actual.shape == expected.shape",
        "assert np.allclose(actual[np.isfinite(expected)], expected[np.isfinite(expected)])",
    ])  # fmt: skip
