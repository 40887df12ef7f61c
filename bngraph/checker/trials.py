"""Runs the real function on a sample, and compares it with float64."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from bngraph.checker.arrays import Storage, numpy_type, rounded
from bngraph.checker.calling import CallError
from bngraph.checker.candidates import Candidate, Function, Run
from bngraph.checker.report import Counterexample
from bngraph.checker.rounding import FLOAT32, MARGIN, Estimate, estimate
from bngraph.checker.samples import Recipe, Sample, draw
from bngraph.frontends.axes import Sizes, to_dims
from bngraph.graph.evaluation import Array
from bngraph.graph.node import Node, walk

# Wider than the dtypes' own, since a right formula may cancel more than the plain one does.
# A function that is given float64 may still compute in float32.
UNITS = {"float64": 16 * FLOAT32, "float32": 16 * FLOAT32, "float16": 2.0**-11, "bfloat16": 2.0**-8}
_JIGGLE = 0.01
_MOST_DIFFERENCES = 1000


@dataclass(frozen=True)
class Trial:
    sample: Sample
    run: Run
    expected: Mapping[str, Array]
    # The largest error of each gradient's finite elements, in tolerances.
    excess: Mapping[str, float]
    # The gradients that are NaN or infinite where they should not be.
    undefined: frozenset[str]
    # The error that rounding is expected to cause, relative to the largest element.
    noise: Mapping[str, float]
    condition: str = ""

    def differs(self, name: str) -> bool:
        return self.excess[name] > 1

    def fails(self, name: str) -> bool:
        return self.differs(name) or name in self.undefined

    def relative_error(self, name: str) -> float:
        with np.errstate(all="ignore"):
            error = np.abs(self.run.gradients[name] - self.expected[name]).max()
            return float(error / np.abs(self.expected[name]).max()) if error else 0.0


@dataclass(frozen=True)
class Tester:
    """`graphs` are the function's own, where it was traced: they tell how much it may round."""

    candidate: Candidate
    storage: Storage
    unit: float = UNITS["float32"]
    graphs: Mapping[str, Node] = field(default_factory=dict)

    def draw(self, sizes: Sizes, recipe: Recipe) -> Sample:
        """A sample that the function's dtypes hold exactly."""
        candidate, dtype = self.candidate, self.storage.dtype
        sample = draw(candidate.reference, sizes, recipe)
        if dtype == "float64" or not isinstance(candidate, Function):
            return sample
        arrays = candidate.reference.having("data", "param", "state", "cotangent")
        exact = {
            name: rounded(sample.values[name], candidate.dtype_of(source.node, dtype))
            for name, source in arrays.items()
        }
        return replace(sample, values={**sample.values, **exact})

    def attempt(self, sizes: Sizes, recipe: Recipe) -> Trial | None:
        """`None` where the forward or the function refuses the sample."""
        reference = self.candidate.reference
        too_large = reference.measure and np.prod(list(sizes.values())) > _MOST_DIFFERENCES
        if too_large or not reference.allows(sizes):
            return None
        return self.attempt_sample(self.draw(sizes, recipe), recipe.condition)

    def attempt_sample(self, sample: Sample, condition: str = "") -> Trial | None:
        try:
            return self.test(sample, condition)
        except CallError:
            return None

    def test(self, sample: Sample, condition: str = "") -> Trial:
        run = self.candidate.run(sample, self.storage)
        wanted, excess, undefined = self._expected(sample), {}, set()
        limits: Any = np.finfo(numpy_type(self.storage.dtype.replace("bfloat16", "float32")))
        upstream = sample.reference.having("cotangent")
        floor = max(np.abs(sample.values[name]).mean() for name in upstream) * self.unit / 100
        for name, actual in run.gradients.items():
            value, error = wanted[name]
            with np.errstate(all="ignore"):
                judged = np.isfinite(error) & (np.abs(value) < limits.max / 2)
                typical = np.median(np.where(judged, error, 0))
                tolerance = MARGIN * (error + typical / 2 + limits.smallest_subnormal) + floor
                ratios = np.abs(actual - value) / tolerance
            excess[name] = float(np.where(judged & np.isfinite(actual), ratios, 0).max())
            undefined |= {name} if (judged & ~np.isfinite(actual)).any() else set()
        expected = {name: np.asarray(wanted[name].value, float) for name in run.gradients}
        with np.errstate(all="ignore"):
            noise = {n: float(np.max(e) / np.abs(v).max()) for n, (v, e) in wanted.items()}
        return Trial(sample, run, expected, excess, frozenset(undefined), noise, condition)

    def _expected(self, sample: Sample) -> dict[str, Estimate]:
        reference, names = self.candidate.reference, list(self.candidate.returns)
        if reference.measure:
            return {
                name: Estimate(value, error + 4 * self.unit * np.abs(value).max())
                for name, (value, error) in reference.measure(sample).items()
            }
        roots = [*(reference.gradients[name] for name in names), *self.graphs.values()]
        found = estimate(
            roots, sample.by_node, sample.sizes, self.unit, ties=reference.judges_kinks
        )
        own = {
            name: np.nan_to_num(each.error, posinf=0)
            for name, each in zip(self.graphs, found[len(names) :], strict=True)
        }
        return {
            name: Estimate(value, np.maximum(error, own.get(name, 0)))
            for name, (value, error) in zip(names, found, strict=False)
        }

    def calibrated(self, first: Trial, coarser: list[str]) -> "Tester":
        """Widens the tolerance to the first of `coarser` dtypes whose rounding explains `first`."""
        differing = [name for name in first.excess if first.differs(name)]
        for dtype in coarser if differing else ():
            wider = replace(self, unit=max(self.unit, UNITS[dtype]))
            trial = wider.test(first.sample)
            explained = [name for name in differing if not trial.differs(name)]
            if explained and self._is_noise(first, explained):
                return wider
        return self

    def _is_noise(self, trial: Trial, names: list[str]) -> bool:
        """A wrong formula's error moves smoothly with the inputs. Rounding error jumps about."""
        sample, errors = trial.sample, []
        moved = sample.reference.having("data", "param", "state", "cotangent")
        for sign in (1, 0, -1):
            values = {name: sample.values[name] * (1 + sign * _JIGGLE) for name in moved}
            near = self.attempt_sample(replace(sample, values={**sample.values, **values})) or trial
            parts = [(near.run.gradients[name] - near.expected[name]).ravel() for name in names]
            errors.append(np.concatenate(parts))
        curvature = np.abs(errors[0] - 2 * errors[1] + errors[2]).mean()
        return bool(curvature > 0.1 * np.abs(errors[1]).mean())

    def counterexample(self, trial: Trial, name: str) -> Counterexample:
        dims, sizes = self.candidate.returns[name], trial.sample.sizes
        expected = np.array(trial.expected[name], ndmin=len(sizes))
        actual = trial.run.gradients[name]
        return self.example(
            trial, f"d{name}", *(to_dims(a, dims, sizes) for a in (expected, actual))
        )

    def example(self, trial: Trial, output: str, expected: Array, actual: Array) -> Counterexample:
        sample, reference = trial.sample, self.candidate.reference
        taken = [value.node for value in self.candidate.takes.values()]
        needed = set(walk([*taken, *reference.gradients.values()])) - set(taken)
        behind = {
            name: to_dims(sample.values[name], source.dims, sample.sizes)[()]
            for name, source in reference.sources.items()
            if source.node in needed
        }
        return Counterexample(
            output, sample.shape, trial.run.arguments, expected, actual, trial.condition, behind
        )
