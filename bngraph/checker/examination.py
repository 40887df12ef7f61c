"""Examines a function at one rank: tries to prove it, tries to refute it, and reports."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from bngraph.checker.branches import first_trace, prove
from bngraph.checker.candidates import Candidate
from bngraph.checker.diagnosis.explanation import Explanation
from bngraph.checker.effects import Effects
from bngraph.checker.proof import OPEN, Proof
from bngraph.checker.reference import Reference
from bngraph.checker.report import OutputReport, Report, Verdict
from bngraph.checker.samples import TINY, Recipe, is_eps_like, usual_sizes
from bngraph.checker.selection import Start
from bngraph.checker.shrinking import Failure, shrink
from bngraph.checker.trials import UNITS, Tester, Trial
from bngraph.frontends.axes import Sizes, exact
from bngraph.frontends.traces import Traced, Untraceable
from bngraph.graph.node import walk

_LONG = 1031
_LARGE_MEAN = 1000.0
_TOLERABLE_ERROR = 2e-3


@dataclass
class Examination:
    tester: Tester
    first: Trial
    proof: Proof
    failures: dict[str, Failure] = field(default_factory=dict)
    effects: Effects = field(default_factory=Effects)
    warnings: list[str] = field(default_factory=list)
    samples: int = 0

    @property
    def refuted(self) -> bool:
        return bool(self.failures or self.effects.found)

    def record(self, tester: Tester, recipe: Recipe, trial: Trial, *, strict: bool) -> None:
        """Unless `strict`, NaN is no refutation: the sample may be outside the formula's domain."""
        self.samples += 1
        self.effects.record(tester, trial)
        for name in trial.excess:
            if trial.differs(name) or (strict and name in trial.undefined):
                self.failures.setdefault(name, Failure(tester, recipe, trial))
            elif name in trial.undefined and recipe.zeros and not self.proof.conditions.get(name):
                self.warnings.append(f"d{name} is NaN or infinite where {recipe.condition}")

    def report(self) -> Report:
        explanation = self._explanation()
        outputs = {f"d{name}": self._output(name, explanation) for name in self.first.excess}
        faults, example = self.effects.faults()
        refuted = any(output.counterexample for output in outputs.values())
        warnings = [*self.effects.warnings(), *self.warnings, *self._accuracy()]
        return Report(outputs, None if refuted else example, list(dict.fromkeys(warnings)), faults)

    def _explanation(self) -> Explanation:
        return Explanation(self.tester, self.proof, self.first)

    def _output(self, name: str, explanation: Explanation) -> OutputReport:
        if failure := self.failures.get(name):
            smallest = shrink(failure, name)
            return OutputReport(
                Verdict.REFUTED,
                explanation.mistake(name, smallest),
                formula=explanation.right_formula(name),
                counterexample=failure.tester.counterexample(smallest, name),
            )
        if name in self.proof.conditions:
            conditions, identities = self.proof.conditions[name], explanation.identities(name)
            return OutputReport(Verdict.PROVED, "", conditions, identities)
        obstacle = self.proof.obstacles[name]
        if obstacle == OPEN and (difference := explanation.term_by_term(name, self.proof.traced)):
            obstacle = f"it differs from the rule, though by no more than rounding:\n{difference}"
        agreement = f"it agrees with float64 on {self.samples} samples"
        return OutputReport(Verdict.TESTED, f"{agreement}, but is not proved: {obstacle}")

    def _accuracy(self) -> Iterator[str]:
        """Runs a proved formula in float32, on data with a large mean and on ordinary data."""
        names = [name for name in self.proof.conditions if name not in self.failures]
        reference = self.tester.candidate.reference
        single = replace(
            self.tester, graphs={}, storage=replace(self.tester.storage, dtype="float32")
        )
        recipes = [Recipe(seed=3), Recipe(seed=3, mean=_LARGE_MEAN)] if names else []
        trials = [single.attempt(usual_sizes(reference), recipe) for recipe in recipes]
        for name in names:
            if trials[0] and trials[1]:
                usual, error = (trial.relative_error(name) for trial in (trials[0], trials[1]))
                if not (error <= max(_TOLERABLE_ERROR, 20 * usual)) and _is_stable(trials[1], name):
                    found = f"is {error:.2g}" if math.isfinite(error) else "is NaN or infinite"
                    yield (
                        f"d{name} loses accuracy in float32: at a mean of {_LARGE_MEAN:g} and a "
                        f"spread of 1 its relative error {found}, against {usual:.1g} at a small "
                        "mean; centre the data before it is squared, summed or exponentiated"
                    )


def _is_stable(trial: Trial, name: str) -> bool:
    """Whether the true gradient itself survives the rounding of its inputs."""
    return name in trial.undefined or trial.noise[name] < 20 * trial.relative_error(name)


def examine(start: Start, given_options: Collection[str]) -> Examination:
    candidate, proof = start.tester.candidate, Proof()
    try:
        traced = first_trace(candidate)
    except Untraceable as stop:
        candidate, proof.stop = holding_floats(candidate, None, given_options), stop
        proof.give_up(candidate.returns, f"tracing stopped: {stop}")
    else:
        candidate = holding_floats(candidate, traced, given_options)
        proof = prove(candidate, traced)
    tester = replace(start.tester, candidate=candidate)
    if proof.traced:
        half = proof.traced.uses_half
        tester = replace(
            tester, graphs=proof.traced.gradients, unit=UNITS["bfloat16"] if half else tester.unit
        )
    first = tester.test(tester.draw(start.first.sample.sizes, Recipe()))
    tester = tester if proof.traced else tester.calibrated(first, ["float16", "bfloat16"])
    examination = Examination(tester, first, proof, warnings=list(_literal_notes(candidate)))
    for sizes, recipe, strict in _cases(tester, proof):
        if trial := tester.attempt(sizes, recipe):
            examination.record(tester, recipe, trial, strict=strict)
    for probe in candidate.probes():
        strided = replace(tester, storage=replace(tester.storage, strides=probe.strides))
        recipe = Recipe(probe.condition, seed=2, vary_floats=True)
        if trial := strided.attempt({**first.sample.sizes, **probe.sizes}, recipe):
            examination.record(strided, recipe, trial, strict=True)
    return examination


def holding_floats(candidate: Candidate, traced: Traced | None, given: Collection[str]) -> Any:
    """A float that the function does not take may be written into it, so it is not varied."""
    reference, fixed = candidate.reference, {}
    taken = [value.node for value in candidate.takes.values()]
    nodes = walk(traced.gradients.values()) if traced else []
    literals = {abs(node.attr) for node in nodes if node.op == "const"}
    added = (arg for node in nodes if node.op == "add" for arg in node.args if arg.op == "const")
    small = sorted(float(arg.attr) for arg in added if 0 < arg.attr <= TINY)
    for name, source in reference.having("float").items():
        if source.node in taken:
            continue
        if traced is None or name in given or exact(abs(source.nominal)) in literals:
            fixed[name] = source.nominal
        elif small and is_eps_like(source) and source.node in walk(reference.gradients.values()):
            fixed[name] = small[-1]
    return replace(candidate, reference=replace(reference, fixed_floats=fixed))  # type: ignore[type-var]


def _literal_notes(candidate: Candidate) -> Iterator[str]:
    reference = candidate.reference
    for name, value in reference.fixed_floats.items():
        if value != reference.sources[name].nominal:
            yield (
                f"the function takes no {name}, so its literal {value:g} was taken for it; the "
                f"rule's default is {reference.sources[name].nominal:g}"
            )


def zero_recipes(reference: Reference) -> Iterator[Recipe]:
    """A zero scale; then, for a rule's kinks, zeros wherever they make a tie."""
    scales = tuple(name for name, each in reference.having("param").items() if each.nominal)
    others = tuple(
        n for n, s in reference.having("param", "data").items() if s is not reference.first
    )
    for zeros in filter(None, dict.fromkeys([scales, others])):
        yield Recipe(f"{' = '.join(zeros)} = 0", seed=5, zeros=zeros)


def _cases(tester: Tester, proof: Proof) -> Iterator[tuple[Sizes, Recipe, bool]]:
    """Sizes, a recipe, and whether NaN refutes. A proof needs only a check of its trace."""
    reference = tester.candidate.reference
    usual = usual_sizes(reference)
    yield usual, Recipe(seed=1, vary_floats=True), True
    yield usual, Recipe(), True
    yield usual_sizes(reference, 1), Recipe(seed=2, vary_floats=True), True
    for condition, sizes, _ in proof.branches:
        if sizes:
            yield sizes, Recipe(condition, seed=2, vary_floats=True), False
    free = [axis for axis in usual if axis not in reference.fixed_sizes]
    yield from (({**usual, a: 1}, Recipe(seed=4, vary_floats=True), False) for a in free)
    looped = proof.traced is None or proof.traced.loops
    for axis in free if looped and tester.unit == UNITS["float32"] else ():
        short = {other: 2 if other in free else length for other, length in usual.items()}
        yield {**short, axis: _LONG}, Recipe(seed=6, marked=axis), False
    if proof.obstacles:
        yield from ((usual, recipe, False) for recipe in _unusual_values(tester))


def _unusual_values(tester: Tester) -> Iterator[Recipe]:
    reference = tester.candidate.reference
    yield from zero_recipes(reference)
    yield from (Recipe(seed=seed, vary_floats=True, integers=True) for seed in range(3))
    if tester.unit > UNITS["float32"]:
        return
    # A variance as small as eps shows what is done with eps.
    small = {name: each.nominal for name, each in reference.sources.items() if is_eps_like(each)}
    eps = min(
        filter(None, (reference.fixed_floats.get(*pair) for pair in small.items())), default=1e-6
    )
    yield Recipe("the input's spread is small", spread=10.0 ** round(math.log10(eps) / 2))
    yield Recipe("the input is large", spread=100)
    yield Recipe("the upstream gradient is large", cotangent_spread=1e9)
    yield Recipe("the upstream gradient is small", cotangent_spread=1e-9)
