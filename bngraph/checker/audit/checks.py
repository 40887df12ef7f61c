"""The general checks: outputs, every subset of gradients, second derivatives, state and inputs."""

import itertools
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial
from typing import Any

import numpy as np

from bngraph.autodiff.forward import pushforward
from bngraph.checker.audit import probes
from bngraph.checker.audit.findings import Audit, Check, Fault, findings_of
from bngraph.checker.audit.frameworks import Engine, Flags, Framework, framework_named
from bngraph.checker.diagnosis.lookalikes import matches
from bngraph.checker.reference import Sample, rule_references
from bngraph.frontends.axes import from_dims, to_dims
from bngraph.graph.evaluation import Array, evaluate
from bngraph.graph.node import ZERO, input_node

_STATE = ("running_mean", "running_var")
_LAYOUTS = ("NCHW", "NHWC")
_SUBSETS = 7


class _Truth:
    """What the rule gives, in float64, for one setting of the flags."""

    def __init__(self, framework: Framework, flags: Flags, seed: int) -> None:
        rule, self.arrays = framework.rule, probes.arrays(seed)
        options = rule.options({**framework.options(flags), "eps": 0.25, "layout": "NCHW"})
        self.reference = rule_references(rule, options, None)[0][0]
        self.inputs = ["x", "scale", "bias"] if flags.get("affine", True) else ["x"]
        if self.inputs == ["x"]:
            self.arrays |= {"scale": np.ones(3), "bias": np.zeros(3)}
        self.sizes = dict(zip(self.reference.axes, self.arrays["x"].shape, strict=True))
        self.sample = self.sample_of(self.arrays | dict(options.floats))

    def sample_of(self, arrays: Mapping[str, Any]) -> Sample:
        values = {
            name: from_dims(arrays[name], source.dims, self.sizes)
            for name, source in self.reference.sources.items()
        }
        return Sample(self.reference, self.sizes, values)

    @cached_property
    def values(self) -> dict[str, Array]:
        """Under the names that the probes use. A state's own name is for after the backward."""
        reference, sources = self.reference, self.reference.sources
        nodes = {"y": (reference.named["y"].node, "x")}
        nodes |= {f"d{name}": (reference.gradients[name], name) for name in self.inputs}
        nodes |= {f"new {n}": (reference.updates.get(n, sources[n].node), n) for n in _STATE}
        return {
            name: to_dims(self.sample.evaluate([node])[0], sources[like].dims, self.sizes)
            for name, (node, like) in nodes.items()
        }

    @cached_property
    def second_derivative(self) -> float:
        sources, y = self.reference.sources, self.reference.named["y"].node
        moving = {
            sources[n].node: input_node(f"{n}_dot", sources[n].node.axes) for n in self.inputs
        }
        for _ in range(2):
            y = pushforward([y], moving).get(y, ZERO)
        values = self.sample.by_node | {
            dot: from_dims(self.arrays[dot.attr], sources[node.attr].dims, self.sizes)
            for node, dot in moving.items()
        }
        return float((evaluate([y], values, self.sizes)[0] * self.sample.values["dy"]).sum())

    def explain(self, of: str, actual: Array) -> str:
        """Looks for another mode's formula, on the old state or on the updated one."""
        actual = from_dims(actual, self.reference.sources[of].dims, self.sizes)
        updated = self.sample_of(
            {**self.sample.values, **{n: self.values[f"new {n}"] for n in _STATE}}
        )
        for sample, note in ((self.sample, ""), (updated, ", on the updated running statistics")):
            for _, other in self.reference.other_modes():
                if matches(actual, sample.evaluate([other.gradients[of]])[0]):
                    return (
                        "wrong, because the forward and the backward disagree on the mode: the "
                        f"backward applies another mode's formula{note}"
                    )
        return "not the gradient of the forward that ran"


def _fault(check: Check, name: str, problem: str, actual: Any, expected: Any) -> Iterator[Fault]:
    wanted = np.ravel(expected)
    error = np.nan_to_num(np.abs(np.ravel(actual) - wanted), nan=np.inf)
    if error.max() > 1e-7 * (1 + np.abs(wanted).max()):
        yield Fault(check, name, problem, int(error.argmax()), float(wanted[error.argmax()]))


def _first_order(
    check: Check, seen: Mapping[str, Array], truth: _Truth, engine: Engine
) -> Iterator[Fault]:
    problem = "not the output of the mode that the flags select"
    yield from _fault(check, "y", problem, seen["y"], truth.values["y"])
    for of in check.arguments["wrt"]:
        name = f"d{of}"
        if name not in seen:
            problem = "missing: the gradient was asked for, and None came back"
            yield Fault(check, name, problem, 0, float(truth.values[name].flat[0]))
        elif any(_fault(check, name, "", seen[name], truth.values[name])):
            problem = truth.explain(of, seen[name])
            yield from _fault(check, name, problem, seen[name], truth.values[name])
    for state in (name for name in _STATE if f"new {name}" in seen):
        new = f"new {state}"
        if not (engine.own_running_var and state == "running_var"):
            problem = "the forward does not update the state exactly as often as its mode says"
            yield from _fault(check, new, problem, seen[new], truth.values[new])
        yield from _fault(
            check, state, "the backward writes state", seen.get(state, seen[new]), seen[new]
        )
    for name in (name for name in (*truth.inputs, "dy") if name in seen):
        yield from _fault(check, name, "an input is overwritten", seen[name], truth.arrays[name])


def _second_order(check: Check, seen: Mapping[str, float], truth: _Truth) -> Iterator[Fault]:
    name = "second derivative"
    return _fault(check, name, "wrong", seen[name], truth.second_derivative)


class _Auditor:
    def __init__(self) -> None:
        self.calls, self.faults, self.passed = 0, list[Fault](), list[Check]()
        self.refusals: dict[str, None] = {}

    def run(self, check: Check, judge: Callable[..., Iterator[Fault]]) -> None:
        self.calls += 1
        try:
            with warnings.catch_warnings(action="ignore"):
                seen = check.probe(**check.arguments)
        except Exception as error:
            place = ", ".join(filter(None, map(check.arguments.get, ("engine", "method"))))
            cause = str(error).strip().partition("\n")[0]
            self.refusals[f"{place} raises {type(error).__name__} on some calls: {cause}"] = None
            return
        faults = list(judge(check, seen))
        self.faults += faults
        self.passed += [] if faults else [check]

    def examine(self, engine: Engine, layout: str, flags: Flags, truths: list[_Truth]) -> None:
        """Each subset has values of its own, so that stale memory cannot pass for a result."""
        setting, inputs = {"engine": engine.name, "layout": layout, **flags}, truths[0].inputs
        counts = range(len(inputs), 0, -1)
        subsets = (wrt for count in counts for wrt in itertools.combinations(inputs, count))
        for seed, wrt in enumerate(subsets):
            check = Check(engine.gradients, {**setting, "wrt": list(wrt), "seed": seed})
            self.run(check, partial(_first_order, truth=truths[seed], engine=engine))
            # After a wrong first derivative, a wrong second one is no news.
            if seed == 0 and engine.second_derivative and check in self.passed:
                for method in engine.methods:
                    second = Check(engine.second_derivative, {**setting, "method": method})
                    self.run(second, partial(_second_order, truth=truths[0]))


def audit(name: str) -> Audit:
    return audit_framework(framework_named(name))


def audit_framework(framework: Framework) -> Audit:
    auditor = _Auditor()
    for values in itertools.product((True, False), repeat=len(framework.flags)):
        flags = dict(zip(framework.flags, values, strict=True))
        truths = [_Truth(framework, flags, seed) for seed in range(_SUBSETS)]
        for engine, layout in itertools.product(framework.engines, _LAYOUTS):
            auditor.examine(engine, layout, flags, truths)
    findings = findings_of(auditor.faults, auditor.passed)
    return Audit(framework.name, framework.version, auditor.calls, findings, list(auditor.refusals))
