"""Makes a failure as small and as plain as it can be, by running the real function again."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from bngraph.checker.samples import Recipe
from bngraph.checker.size_probes import size_condition
from bngraph.checker.trials import Tester, Trial
from bngraph.frontends.axes import Sizes

_TINY_SHAPES = 12
_SEEDS = 4
_MOST_EDITS = 40


@dataclass(frozen=True)
class Failure:
    tester: Tester
    recipe: Recipe
    trial: Trial


def shrink(failure: Failure, name: str) -> Trial:
    """Prefers a tiny shape with small integers; else the shortest axes that still fail."""
    finite = failure.trial.differs(name)

    def fails(trial: Trial | None) -> bool:
        if trial is None:
            return False
        return trial.differs(name) and name not in trial.undefined if finite else trial.fails(name)

    return smallest(failure, fails)


def smallest(failure: Failure, fails: Callable[[Trial | None], bool]) -> Trial:
    """A kernel's failure also gets the condition on sizes under which it shows."""
    tester = failure.tester
    trial = tiny(tester, failure.recipe, fails) or shortest(failure, fails)
    if not trial.run.origins or failure.tester.handover.strides:
        return trial
    condition = size_condition(
        tester.candidate.reference,
        trial.sample.sizes,
        lambda sizes: fails(tester.attempt(sizes, failure.recipe)),
    )
    return replace(trial, condition=condition or trial.condition)


def tiny(tester: Tester, like: Recipe, fails: Callable[[Trial | None], bool]) -> Trial | None:
    for sizes in itertools.islice(_tiny_sizes(tester), _TINY_SHAPES):
        for seed in range(_SEEDS):
            recipe = replace(like, seed=seed, integers=True, vary_floats=True, marked=None)
            trial = tester.attempt(sizes, recipe)
            if trial is None:
                break
            if fails(trial) and not _is_constant(trial):
                return _plainer(tester, trial, fails)
    return None


def _is_constant(trial: Trial) -> bool:
    """A constant input has no spread, which would make a general fault look like an edge case."""
    first = next(iter(trial.sample.values.values()))
    return bool(first.size > 1 and first.min() == first.max())


def _tiny_sizes(tester: Tester) -> Iterator[Sizes]:
    """From the fewest elements up. A statistic of one value would hide most of a formula."""
    reference = tester.candidate.reference
    choices = [
        [reference.fixed_sizes[axis]] if axis in reference.fixed_sizes else [2, 1, 3]
        for axis in reference.axes[:7]
    ]
    reduced = [node.attr for node in reference.forward if node.is_reduction]
    for lengths in sorted(itertools.product(*choices), key=math.prod):
        sizes = dict.fromkeys(reference.axes, 1) | dict(zip(reference.axes, lengths, strict=False))
        spread = all(math.prod(sizes[axis] for axis in axes) > 1 for axes in reduced)
        if spread and reference.allows(sizes):
            yield sizes


def _plainer(tester: Tester, trial: Trial, fails: Callable[[Trial | None], bool]) -> Trial:
    """Moves each element to 0 or 1 where the failure survives that."""
    sources = trial.sample.reference.having("cotangent", "param", "state", "data")
    left_out = trial.sample.reference.constants_for(tester.handover.absent)
    edits = [
        (name, position, float(source.positive or bool(source.nominal)))
        for name, source in sources.items()
        for position in range(trial.sample.values[name].size)
        if not tester.handover.strides and name not in left_out
    ]
    for name, position, plain in edits[:_MOST_EDITS]:
        values = trial.sample.values[name].copy()
        if values.flat[position] not in (0, plain):
            values.flat[position] = plain
            edited = replace(trial.sample, values={**trial.sample.values, name: values})
            simpler = tester.attempt_sample(edited, trial.condition)
            trial = simpler if simpler and fails(simpler) and not _is_constant(simpler) else trial
    return trial


def shortest(failure: Failure, fails: Callable[[Trial | None], bool]) -> Trial:
    """Bisects each axis in turn, the shortest first."""
    tester, trial = failure.tester, failure.trial
    sizes, fixed = trial.sample.sizes, tester.candidate.reference.fixed_sizes
    for axis in sorted(sizes.keys() - fixed.keys(), key=lambda axis: (sizes[axis], axis)):
        passing = 0
        while (length := trial.sample.sizes[axis]) - passing > 1:
            middle = (passing + length) // 2 if passing else 1
            shorter = tester.attempt({**trial.sample.sizes, axis: middle}, failure.recipe)
            trial, passing = (shorter, passing) if shorter and fails(shorter) else (trial, middle)
    return trial
