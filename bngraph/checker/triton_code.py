"""A launcher or an autograd Function that calls Triton kernels, checked with no card."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from bngraph.checker.arrays import Handover, Strides
from bngraph.checker.calling import CallError
from bngraph.checker.candidates import Probe, Run
from bngraph.checker.function import PythonFunction
from bngraph.checker.python_code import verify_python
from bngraph.checker.reference import Sample
from bngraph.checker.report import Report
from bngraph.checker.request import Request
from bngraph.checker.samples import Recipe, draw, usual_sizes
from bngraph.checker.size_probes import size_probes
from bngraph.frontends.axes import Sizes
from bngraph.frontends.kernels.partial_sums import completed
from bngraph.frontends.kernels.session import KernelSession
from bngraph.frontends.traces import Traced
from bngraph.frontends.tracing.session import ACTIVE, Session
from bngraph.frontends.tracing.sizes import Size
from bngraph.frontends.tracing.surroundings import integers_in, user_namespaces
from bngraph.frontends.triton.card import ASSUMED_AT_IMPORT, ImitatedCard
from bngraph.frontends.triton.execution import Execution, Luck
from bngraph.frontends.triton.lifting import MULTIPROCESSORS, Lifting
from bngraph.graph.evaluation import Array

_FEWEST_MULTIPROCESSORS, _MOST_MULTIPROCESSORS, _ELEMENTS_EACH = 3, 132, 100
_VERY_MANY_MULTIPROCESSORS = 311
_PROBED_STRIDES: tuple[Strides, ...] = ("transposed", "sliced")
_FINITE_JUNK = 5.0


def verify_triton(request: Request) -> Report:
    return verify_python(request, kind=TritonFunction, libraries=["torch"])


@dataclass(frozen=True)
class TritonFunction(PythonFunction):
    session_type = KernelSession

    lifting: Lifting = field(default_factory=Lifting, compare=False)
    # That of the real call under way.
    execution: Execution = field(default_factory=lambda: Execution(Luck(), True), compare=False)

    def real_arguments(self, sample: Sample, handover: Handover) -> tuple[dict[str, Any], ...]:
        strides = {name: kind for name, kind in handover.strides.items() if name in self._strided}
        return super().real_arguments(sample, replace(handover, strides=strides))

    @property
    def _strided(self) -> list[str]:
        """A kernel may rely on the layout of parameters, and of all that its own forward saved."""
        roles = ("cotangent", "data") if self.subject.has_forward else ("cotangent",)
        free = self.reference.having(*roles)
        rank = len(self.reference.first.dims)
        return [
            name
            for name, ours in self._sources.items()
            if ours in free and (len(free[ours].dims) >= min(rank, 2) or free[ours].role != "data")
        ]

    def calling(self, name: str, sample: Sample, handover: Handover) -> contextlib.ExitStack:
        count = math.prod(sample.shape) // _ELEMENTS_EACH
        usual = min(max(count, _FEWEST_MULTIPROCESSORS), _MOST_MULTIPROCESSORS)
        card = ImitatedCard(partial(self.execution.multiprocessors, usual))
        stack = super().calling(name, sample, handover)
        stack.enter_context(card.serving(self.subject.reached))
        stack.enter_context(self.execution.running())
        return stack

    def _gradients(
        self, results: Mapping[str, Any], sample: Sample
    ) -> tuple[dict[str, Array], list[str]]:
        self.execution.results = {name: self.execution.origins(r) for name, r in results.items()}
        return super()._gradients(results, sample)

    def _run_with(self, luck: Luck, sample: Sample, handover: Handover) -> tuple[Run, Execution]:
        execution = Execution(luck, widens=handover.dtype == "float64" and not handover.dtypes)
        run = PythonFunction.run(replace(self, execution=execution), sample, handover)
        faults = [*run.faults, *execution.findings.faults.values()]
        return replace(run, faults=faults, origins=execution.results), execution

    def run(self, sample: Sample, handover: Handover) -> Run:
        luck = Luck()
        run, execution = self._run_with(luck, sample, handover)
        if not all(np.isfinite(each).all() for each in _results(run)):
            luck = Luck(fresh_memory=_FINITE_JUNK)
            poisoned, (run, _) = run, self._run_with(luck, sample, handover)
            pairs = zip(_results(poisoned), _results(run), strict=True)
            if not run.faults and any((np.isnan(a) & np.isfinite(b)).any() for a, b in pairs):
                reads = [*execution.findings.met_nan, "a result is made of cells"][0]
                return replace(run, faults=[f"{reads} that nothing has written"])
        upstream = max(np.abs(sample.values[n]).max() for n in self.reference.having("cotangent"))
        halves = any(each.endswith("16") for each in (handover.dtype, *handover.dtypes.values()))
        for other_luck, fault in () if run.faults else _other_lucks(luck, execution):
            try:
                other = self._run_with(other_luck, sample, handover)[0]
            except CallError:
                continue
            if other.faults or _differ(run, other, float(upstream), 0.1 if halves else 1e-3):
                return replace(run, faults=other.faults or [fault])
        return run

    def _explore(self, run: Callable[[Session], Traced], hints: Sizes, pinned: Sizes) -> Traced:
        card = ImitatedCard(lambda: Size(MULTIPROCESSORS), lambda fact: ACTIVE.get().assume(fact))

        files = [str(each.get("__file__")) for each in user_namespaces(self.subject.functions)]

        def follow(session: Session) -> Traced:
            card.forget(self.subject.reached)
            for fact in (fact for file in files for fact in ASSUMED_AT_IMPORT.get(file, ())):
                session.assume(fact)
            return completed(run(session))

        with card.serving(self.subject.reached), self.lifting.running():
            return super()._explore(follow, hints, pinned)

    def probes(self, *, few: bool) -> Iterable[Probe]:
        usual = usual_sizes(self.reference)
        execution = self._run_with(Luck(), draw(self.reference, usual, Recipe()), Handover())[1]
        lengths = execution.findings.lengths | {
            value
            for launch in itertools.chain(*execution.launches)
            for value in launch.arguments.values()
            if launch.configuration and type(value) is int and value not in usual.values()
        }
        numbers = set() if few else integers_in(self.subject.functions)
        yield from size_probes(self.reference, lengths, numbers, few=few)
        for name, kind in itertools.product(self._strided, _PROBED_STRIDES):
            yield Probe({}, f"{name} is non-contiguous ({kind} strides)", {name: kind})


def _results(run: Run) -> list[Array]:
    return [*run.outputs, *run.gradients.values()]


def _differ(first: Run, second: Run, upstream: float, tolerance: float) -> bool:
    with np.errstate(all="ignore"):
        return any(
            (np.isfinite(a) != np.isfinite(b)).any()
            or (np.abs(a - b) > tolerance * (np.abs(a).max() + upstream)).any()
            for a, b in zip(_results(first), _results(second), strict=True)
        )


def _other_lucks(luck: Luck, execution: Execution) -> Iterator[tuple[Luck, str]]:
    """What could have gone otherwise, each with the fault that another result would show."""
    findings = execution.findings
    if findings.undefined:
        loads = " or ".join(map(str, findings.undefined))
        yield (
            replace(luck, undefined_lanes=0.0),
            f"the lanes that {loads} masks out are undefined, and reach a result: give `other` "
            "or `padding_option`",
        )
    for (launch, race), first in itertools.product(findings.races.items(), (True, False)):
        yield replace(luck, apart=(launch, race.program, first)), race.text
    if execution.usual_multiprocessors == _FEWEST_MULTIPROCESSORS:
        yield (
            replace(luck, multiprocessors=_VERY_MANY_MULTIPROCESSORS),
            f"cards with {_FEWEST_MULTIPROCESSORS} and {_VERY_MANY_MULTIPROCESSORS} "
            "multiprocessors give different results",
        )
    tuned = [choices for choices in execution.launches if choices[0].tuner]
    for number in range(1, max(map(len, tuned), default=0)):
        usual, other = (
            "; ".join(
                dict.fromkeys(each[n % len(each)].configuration for each in tuned if each[1:])
            )
            for n in (0, number)
        )
        yield (
            replace(luck, configuration=number),
            f"the autotuner's configurations give different results: {usual} and {other}",
        )
    if tuned:
        yield (
            replace(luck, tunes=True),
            "the runs that the autotuner times change the result of a first call: name the arrays "
            "that the kernel updates in `reset_to_zero` or `restore_value`",
        )
