"""Tests an opaque kernel for the faults that are not algebra: strides, sizes, range and races."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from bngraph.checker.arrays import UNUSUAL_STRIDES, Strides
from bngraph.checker.diagnosis.explanation import Explanation, symptom
from bngraph.checker.examination import Examination, holding_floats, zero_recipes
from bngraph.checker.proof import Proof
from bngraph.checker.report import OutputReport, Verdict
from bngraph.checker.samples import Recipe
from bngraph.checker.selection import Start
from bngraph.checker.shrinking import Failure, shortest, shrink
from bngraph.checker.trials import Tester, Trial
from bngraph.frontends.axes import Sizes

# Either side of the sizes of warps, blocks and tiles.
_LENGTHS = (1, 2, 31, 32, 33, 127, 128, 129, 255, 256, 257, 1023, 1024, 1025, 2048, 4097)
# One more than a grid's second and third dimensions can hold.
_BEYOND_GRID = 65_537
_LARGE_MEANS = {"float64": 1000.0, "float32": 1000.0, "float16": 30.0, "bfloat16": 10.0}
_MOST_ELEMENTS = 500_000
_LONG_SUM = 200
_REPEATS = 4
_STRIDES: tuple[Strides, ...] = (*UNUSUAL_STRIDES, "stride 0")


@dataclass
class KernelExamination(Examination):
    # For each gradient that is wrong in some runs and not in others, a run in which it is.
    unsteady: dict[str, Trial] = field(default_factory=dict)

    def run(self) -> None:
        tester, sizes = self.tester, _modest(self.first.sample.sizes)
        self._repeat(self.first)
        self._try(tester, sizes, Recipe(seed=1, vary_floats=True))
        for other, recipe in _strided(tester):
            self._try(other, sizes, recipe)
        mean = _LARGE_MEANS[tester.handover.dtype]
        self._try(tester, sizes, Recipe(f"the input has a large mean ({mean:g})", mean=mean))
        for recipe in zero_recipes(tester.candidate.reference):
            self._try(tester, sizes, recipe)
        for axis in (a for a in sizes if a not in tester.candidate.reference.fixed_sizes):
            self._sweep(sizes, axis)

    def record(self, tester: Tester, recipe: Recipe, trial: Trial, *, strict: bool) -> None:
        for name in _summed_in_half(tester, trial):
            self.warnings.append(
                f"d{name} loses accuracy in long sums, yet is right in float32: it seems to "
                f"accumulate in {tester.handover.dtype}"
            )
            trial = replace(trial, excess={**trial.excess, name: 0.0})
        super().record(tester, recipe, trial, strict=strict)

    def _is_rounding(self, tester: Tester, trial: Trial, name: str) -> bool:
        """A kernel's dtype is known, and it has to be as accurate as that allows."""
        return False

    def _explanation(self) -> Explanation:
        """A formula's mistake is easier to make out without the rounding of a half type."""
        return Explanation(_in_float32(self.tester), self.proof, self.first)

    def _try(self, tester: Tester, sizes: Sizes, recipe: Recipe) -> None:
        if len(self.failures) < len(self.first.excess):
            if trial := tester.attempt(sizes, recipe):
                self.record(tester, recipe, trial, strict=True)
            elif recipe.condition:
                self.warnings.append(f"not tested where {recipe.condition}: the function raises")

    def _sweep(self, sizes: Sizes, axis: str) -> None:
        """Other axes are short if the function accepts that, to keep this quick."""
        tester, recipe, longest = self.tester, Recipe(seed=6, marked=axis), None
        fixed = tester.candidate.reference.fixed_sizes
        short = {other: fixed.get(other, 3 - position % 2) for position, other in enumerate(sizes)}
        for length in (*_LENGTHS, *[_BEYOND_GRID] * (tester.handover.device != "cpu")):
            tries = [{**others, axis: length} for others in (short, sizes)]
            fitting = [tries[0], *(t for t in tries[1:] if math.prod(t.values()) <= _MOST_ELEMENTS)]
            if len(self.failures) < len(self.first.excess):
                trial = next(filter(None, (tester.attempt(each, recipe) for each in fitting)), None)
                if trial:
                    self.record(tester, recipe, longest := trial, strict=length > 2)
        if longest:
            self._repeat(longest)
        elif not self.failures:
            self.warnings.append(f"not tested at other sizes of {axis}: the function raises")

    def _repeat(self, trial: Trial) -> None:
        for _ in range(_REPEATS if math.prod(trial.sample.shape) <= _MOST_ELEMENTS else 1):
            again = self.tester.attempt_sample(trial.sample) or trial
            for name, result in again.run.gradients.items():
                if np.array_equal(result, trial.run.gradients[name], equal_nan=True):
                    continue
                if again.fails(name) or trial.fails(name):
                    self.unsteady.setdefault(name, again if again.fails(name) else trial)
                else:
                    self.warnings.append(
                        f"d{name} changes between runs on the same inputs, within rounding, as "
                        "sums by atomic additions do"
                    )

    def _output(self, name: str, explanation: Explanation) -> OutputReport:
        failure = self.failures.get(name)
        if trial := self.unsteady.get(name):
            condition = "the result changes between runs on the same inputs"
            text = f"{condition}: look for a race, or for memory that is read before it is written"
            example = self.tester.counterexample(replace(trial, condition=condition), name)
            return OutputReport(Verdict.REFUTED, text, counterexample=example)
        if failure is None:
            dtype, device = self.tester.handover.dtype, self.tester.handover.device
            return OutputReport(
                Verdict.TESTED,
                f"in {dtype} on {device} it agrees with float64 on {self.samples} "
                "samples; an opaque kernel is tested, not traced, so there is no proof",
            )
        if explanation.probe.fails(name) and not failure.recipe.condition:
            return super()._output(name, explanation)
        if failure.recipe.condition:
            smallest = shrink(failure, name)
        else:
            smallest = shortest(
                _along_one_axis(failure, name), lambda trial: bool(trial and trial.fails(name))
            )
            smallest = replace(smallest, condition=_size_condition(smallest.sample.sizes))
        text = f"it is right on dense random inputs of a small size, but {symptom(name, smallest)}"
        example = failure.tester.counterexample(smallest, name)
        return OutputReport(Verdict.REFUTED, text, counterexample=example)

    @property
    def refuted(self) -> bool:
        return super().refuted or bool(self.unsteady)


def examine_kernel(start: Start, *, thoroughly: bool) -> Examination:
    tester = replace(start.tester, candidate=holding_floats(start.tester.candidate, None, ()))
    examination = KernelExamination(tester, start.first, Proof())
    examination.record(tester, Recipe(), start.first, strict=True)
    if thoroughly:
        examination.run()
    return examination


def _in_float32(tester: Tester) -> Tester:
    if not tester.handover.dtype.endswith("16"):
        return tester
    return replace(tester, handover=replace(tester.handover, dtype="float32"))


def _summed_in_half(tester: Tester, trial: Trial) -> list[str]:
    """The gradients whose error is that of a long sum in a half type, which is only rounding."""
    elements = math.prod(trial.sample.sizes.values())
    long, most = elements > _LONG_SUM, math.sqrt(elements)
    names = [name for name, excess in trial.excess.items() if long and 1 < excess < most]
    wider = _in_float32(tester)
    again = wider.attempt_sample(trial.sample) if names and wider is not tester else None
    return [name for name in names if again and not again.fails(name)]


def _along_one_axis(failure: Failure, name: str) -> Failure:
    """A fault past some number of elements is plainest if one axis has them all."""
    sizes, axis = failure.trial.sample.sizes, failure.recipe.marked
    fixed = failure.tester.candidate.reference.fixed_sizes
    if axis is None:
        return failure
    single = {other: fixed.get(other, 1) for other in sizes} | {axis: math.prod(sizes.values())}
    trial = failure.tester.attempt(single, failure.recipe)
    return replace(failure, trial=trial) if trial and trial.fails(name) else failure


def _size_condition(sizes: Sizes) -> str:
    axis = max(sizes, key=sizes.__getitem__)
    if sizes[axis] <= 2:
        return " and ".join(f"{name} = {length}" for name, length in sizes.items())
    return f"axis {axis} has length {sizes[axis]} (it passes at {sizes[axis] - 1})"


def _modest(sizes: Sizes) -> Sizes:
    """A large shape is run once as it is. For the other checks, its first axes are cut."""
    cut = dict(sizes)
    for axis in cut:
        while math.prod(cut.values()) > _MOST_ELEMENTS and cut[axis] > 3:
            cut[axis] //= 2
    return cut


def _strided(tester: Tester) -> Iterator[tuple[Tester, Recipe]]:
    """Each array alone, and then all the full-size ones together, in each layout of memory."""
    reference, takes = tester.candidate.reference, tester.candidate.takes
    arrays = [name for name, value in takes.items() if value.dims]
    full = [name for name in arrays if takes[name].node.axes >= reference.first.node.axes]
    upstream = {source.node: name for name, source in reference.having("cotangent").items()}
    for kind in _STRIDES:
        for group in dict.fromkeys([*((name,) for name in arrays), tuple(full)]):
            rank = min((len(takes[name].dims) for name in group), default=0)
            repeated = tuple(upstream[takes[n].node] for n in group if takes[n].node in upstream)
            if rank < {"transposed": 2, "channels last": 3}.get(kind, 1):
                continue
            if kind != "stride 0" or len(repeated) == len(group):
                handover = replace(tester.handover, strides=dict.fromkeys(group, kind))
                state = (
                    "expanded, with stride 0"
                    if kind == "stride 0"
                    else f"non-contiguous ({kind} strides)"
                )
                condition = f"{' and '.join(group)} {'is' if len(group) == 1 else 'are'} {state}"
                yield (
                    replace(tester, handover=handover),
                    Recipe(condition, repeated=repeated * (kind == "stride 0")),
                )
