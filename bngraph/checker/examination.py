"""Examines a function at one rank: tries to prove it, tries to refute it, and reports."""

import itertools
import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from bngraph.checker.branches import first_trace, prove
from bngraph.checker.candidates import Candidate
from bngraph.checker.departures import ALWAYS_TRIED, handovers
from bngraph.checker.diagnosis.explanation import Explanation
from bngraph.checker.effects import Effects
from bngraph.checker.function import PythonFunction
from bngraph.checker.proof import OPEN, Departure, Proof
from bngraph.checker.reference import Reference
from bngraph.checker.report import OutputReport, Report, Verdict
from bngraph.checker.samples import TINY, Recipe, is_eps_like, label_tests, usual_sizes
from bngraph.checker.selection import Start
from bngraph.checker.shrinking import Failure, shrink
from bngraph.checker.trials import UNITS, Tester, Trial
from bngraph.errors import Error
from bngraph.frontends.axes import Sizes, exact
from bngraph.frontends.traces import Jump, Traced, Untraceable
from bngraph.frontends.tracing.surroundings import integers_in
from bngraph.frontends.tracing.tracer import LONGEST_LOOP
from bngraph.frontends.tracing.watching import site_of
from bngraph.graph.node import walk

_LONG, _MANY_ELEMENTS = 1031, 2000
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
        return bool(self.failures) or self.effects.refute

    def record(self, tester: Tester, recipe: Recipe, trial: Trial, *, strict: bool) -> None:
        """Unless `strict`, NaN is no refutation: the sample may be outside the formula's domain."""
        self.samples += trial.is_judged
        self.effects.record(tester, recipe, trial)
        for name in (each for each in trial.excess if each not in self.failures):
            differs = trial.differs(name) and not self._is_rounding(tester, trial, name)
            is_nan = strict and name in trial.undefined and not tester.may_round_to_nan(name)
            if differs or is_nan:
                self.failures[name] = Failure(tester, recipe, trial)
            elif name in trial.undefined and recipe.zeros and not self.proof.conditions.get(name):
                self.warnings.append(f"d{name} is NaN or infinite where {recipe.condition}")

    def _is_rounding(self, tester: Tester, trial: Trial, name: str) -> bool:
        """A graph tells how much its code may round. Other code has to show it."""
        return not tester.graphs and tester.is_rounding(trial, name)

    def attempt(self, tester: Tester, sizes: Sizes, recipe: Recipe, *, strict: bool) -> None:
        is_open = len(self.failures) < len(self.first.excess) and not self.effects.found
        if is_open and (trial := tester.attempt(sizes, recipe)):
            self.record(tester, recipe, trial, strict=strict)

    def report(self) -> Report:
        if not self.samples and not self.refuted:
            raise Error("no sample was found at which the true gradient is defined and finite")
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
            mistake = explanation.mistake(name, smallest)
            stores = " and ".join(map(str, sorted(smallest.run.origins.get(name, ()))))
            return OutputReport(
                Verdict.REFUTED,
                f"{mistake}\nit is stored in {stores}" if stores else mistake,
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
            self.tester, graphs={}, handover=replace(self.tester.handover, dtype="float32")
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


def examine(
    start: Start, given_options: Collection[str], *, thoroughly: bool = True
) -> Examination:
    candidate, proof = start.tester.candidate, Proof()
    try:
        traced = first_trace(candidate)
    except Untraceable as stop:
        candidate, proof.stop = holding_floats(candidate, None, given_options), stop
        proof.give_up(candidate.returns, f"tracing stopped: {stop}")
    else:
        candidate = holding_floats(candidate, traced, given_options)
        proof = prove(candidate, traced)
    tester = replace(start.tester, candidate=candidate).given(proof.traced)
    first = tester.test(tester.draw(start.first.sample.sizes, Recipe()))
    if not proof.traced:
        tester = tester.calibrated(first, ["float16", "bfloat16"])
        first = tester.test(first.sample)
    examination = Examination(tester, first, proof, warnings=list(_literal_notes(candidate)))
    examination.record(tester, Recipe(), first, strict=True)
    for sizes, recipe, strict in _cases(tester, proof):
        examination.attempt(tester, sizes, recipe, strict=strict)
    for probe in candidate.probes(few=not (thoroughly and proof.obstacles)):
        strided = replace(tester, handover=replace(tester.handover, strides=probe.strides))
        recipe = Recipe(probe.condition, seed=2, vary_floats=True)
        examination.attempt(strided, {**first.sample.sizes, **probe.sizes}, recipe, strict=True)
    if isinstance(candidate, PythonFunction):
        _depart(examination, candidate)
    for sizes, recipe in _further_cases(tester, proof):
        examination.attempt(tester, sizes, recipe, strict=False)
    state = [source.node for source in candidate.reference.having("state").values()]
    for name in proof.overwritten:
        if candidate.takes[name].node not in state:
            examination.effects.inputs[name] = None
        elif name not in examination.effects.state:
            proof.give_up(candidate.returns, f"on some calls the backward writes the state {name}")
    return examination


def _depart(examination: Examination, function: PythonFunction) -> None:
    """Makes real calls in other circumstances, and checks that they run only what was traced."""
    proof, tester, usual = examination.proof, examination.tester, examination.first.sample.sizes
    reference, traced, steps = function.reference, proof.traced, set[Jump]()
    unasked = [*ALWAYS_TRIED, *([each] for each in function.usual_departures() if not traced)]
    departures = [Departure(frozenset(each), reference, traced, True) for each in unasked]
    departures += [d for d in proof.departures if not d.is_proved or len(d.circumstances) == 1]
    # Where some way was not followed to its end, a real call may go further.
    is_complete = all(isinstance(each.traced, Traced) for each in proof.departures)
    if proof.conditions:
        replace(tester, candidate=replace(function, steps=steps)).test(examination.first.sample)
    tried = set[tuple[str, object]]()
    for each in departures:
        watched = steps if proof.conditions and is_complete and not each.sizes else None
        candidate = replace(function, reference=each.reference, steps=watched)
        calls = itertools.islice(
            handovers(candidate, each.circumstances), 1 if each.is_proved else None
        )
        for handover, condition in calls:
            key = condition, (each.reference, str(each.sizes))
            if key not in tried:
                tried.add(key)
                other = replace(tester, candidate=candidate).given(each.traced, handover)
                recipe = Recipe(condition, seed=2, vary_floats=True)
                examination.attempt(other, each.sizes or usual, recipe, strict=False)
    if traced and (unseen := steps.difference(traced.steps)):
        site = min(map(site_of, unseen))
        proof.give_up(function.returns, f"real arrays go another way than symbolic ones in {site}")


def holding_floats(candidate: Candidate, traced: Traced | None, given: Collection[str]) -> Any:
    """A float that the function does not take may be written into it, so it is not varied."""
    reference, fixed = candidate.reference, {}
    taken = [value.node for value in candidate.takes.values()]
    nodes = walk([*traced.gradients.values(), *(y.node for y in traced.outputs)]) if traced else []
    literals = {abs(node.attr) for node in nodes if node.op == "const"}
    added = (arg for node in nodes if node.op == "add" for arg in node.args if arg.op == "const")
    small = sorted(float(arg.attr) for arg in added if 0 < arg.attr <= TINY)
    for name, source in reference.having("float").items():
        if source.node in taken:
            continue
        is_off = source.nominal == 0
        if traced is None or is_off or name in given or exact(abs(source.nominal)) in literals:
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
    yield usual_sizes(reference, 1), Recipe(seed=2, vary_floats=True), True
    for condition, sizes, _ in proof.branches:
        if sizes:
            yield sizes, Recipe(condition, seed=2, vary_floats=True), False
    free = [axis for axis in usual if axis not in reference.fixed_sizes]
    yield from (({**usual, a: 1}, Recipe(seed=4, vary_floats=True), False) for a in free)


def _further_cases(tester: Tester, proof: Proof) -> Iterator[tuple[Sizes, Recipe]]:
    """Large sizes; and for what is not proved, unusual values."""
    reference = tester.candidate.reference
    usual = usual_sizes(reference)
    free = [axis for axis in usual if axis not in reference.fixed_sizes]
    looped = proof.traced is None or proof.traced.loops or proof.obstacles
    short = {other: 2 if other in free else length for other, length in usual.items()}
    if tester.unit == UNITS["float32"] and looped:
        for length, axis in itertools.product(_long_lengths(tester.candidate), free):
            yield {**short, axis: length}, Recipe(seed=6, marked=axis)
    elif tester.unit == UNITS["float32"] and free:
        each = round(_MANY_ELEMENTS ** (1 / len(free)))
        yield {**usual, **{a: each + i for i, a in enumerate(free)}}, Recipe(seed=6)
    if proof.obstacles:
        yield from ((usual, recipe) for recipe in _unusual_values(tester))


def _long_lengths(candidate: Candidate) -> list[int]:
    """Past the usual blocks, and past the largest number in the code that can be run."""
    numbers = (
        integers_in(candidate.subject.functions) if isinstance(candidate, PythonFunction) else ()
    )
    past = [number + 7 for number in numbers if _LONG <= number <= LONGEST_LOOP]
    return [_LONG, *sorted(past)[-1:]]


def _unusual_values(tester: Tester) -> Iterator[Recipe]:
    reference = tester.candidate.reference
    tested = {arg for test in label_tests(reference.forward, reference) for arg in test.args}
    # Code that is not told the special label need not know of one.
    if reference.having("label") and not any(
        reference.sources[n].node in tested for n in reference.fixed_floats
    ):
        yield Recipe("some labels have their special value", special_labels=True)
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
