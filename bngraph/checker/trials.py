"""Runs the real function on a sample, and compares it with float64."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from bngraph.checker.arrays import Handover, rounded
from bngraph.checker.calling import CallError
from bngraph.checker.candidates import Candidate, Run
from bngraph.checker.function import PythonFunction
from bngraph.checker.reference import Sample
from bngraph.checker.report import Counterexample
from bngraph.checker.rounding import FLOAT32, MARGIN, Estimate, estimate
from bngraph.checker.samples import Recipe, draw
from bngraph.frontends.axes import Sizes, to_dims
from bngraph.frontends.traces import Traced
from bngraph.graph.evaluation import Array
from bngraph.graph.node import Node, walk
from bngraph.prover.domain import divisor_of

# Wider than the dtypes' own, since a right formula may cancel more than the plain one does.
# A function that is given float64 may still compute in float32.
UNITS = {"float64": 16 * FLOAT32, "float32": 16 * FLOAT32, "float16": 2.0**-11, "bfloat16": 2.0**-8}
_JIGGLE = 0.01
_MOST_DIFFERENCES = 1000
# A few units in the last place of a float32.
_NUDGES = (1.1e-6, 2.3e-6, 3.7e-6, 5.3e-6, 7.9e-6)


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
    # For each of the forward's results that is not the reference's, by the name of its cotangent:
    # the expected value and the actual one.
    wrong_outputs: Mapping[str, tuple[Array, Array]] = field(default_factory=dict)
    # Whether the truth is known here at all. It is not where the forward is undefined.
    is_judged: bool = True

    def differs(self, name: str) -> bool:
        return self.excess[name] > 1

    def fails(self, name: str) -> bool:
        return self.differs(name) or name in self.undefined

    def relative_error(self, name: str) -> float:
        with np.errstate(all="ignore"):
            error = np.abs(self.run.gradients[name] - self.expected[name]).max()
            return float(error / np.abs(self.expected[name]).max()) if error else 0.0


def _counts_recomputed_ties(node: Node) -> bool:
    is_count = node.op == "sum" and node.args[0].op == "eq"
    return is_count and all(each.op != "input" for each in node.args[0].args)


class _Comparison(NamedTuple):
    excess: float
    is_undefined: bool
    is_judged: bool


@dataclass(frozen=True)
class Tester:
    """`graphs` are the function's own, where it was traced: they tell how much it may round."""

    candidate: Candidate
    handover: Handover
    unit: float = UNITS["float32"]
    graphs: Mapping[str, Node] = field(default_factory=dict)

    def given(self, traced: Traced | None, handover: Handover | None = None) -> "Tester":
        """For the way that was traced, and with a tolerance that suits each dtype in use."""
        handover = handover or self.handover
        dtypes = [handover.dtype, *handover.dtypes.values()]
        dtypes += ["bfloat16"] if traced and traced.uses_half else []
        graphs = dict(traced.gradients) if traced else {}
        upstream = self.candidate.reference.having("cotangent")
        outputs = zip(upstream, traced.outputs if traced else (), strict=False)
        graphs |= {name: output.node for name, output in outputs}
        return Tester(
            self.candidate, handover, max(self.unit, *map(UNITS.__getitem__, dtypes)), graphs
        )

    def draw(self, sizes: Sizes, recipe: Recipe) -> Sample:
        """A sample that the function's dtypes hold exactly."""
        candidate, dtype = self.candidate, self.handover.dtype
        sample = draw(candidate.reference, sizes, recipe)
        left_out = candidate.reference.constants_for(self.handover.absent)
        constant = {name: np.full(sample.values[name].shape, v) for name, v in left_out.items()}
        sample = replace(sample, values={**sample.values, **constant})
        if dtype == "float64" or not isinstance(candidate, PythonFunction):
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
        run, reference = self.candidate.run(sample, self.handover), self.candidate.reference
        wanted, upstream = self._expected(sample), reference.having("cotangent")
        typical = max(np.abs(sample.values[name]).mean() for name in upstream)
        outputs = {n: y for n, y in zip(upstream, run.outputs, strict=False) if n in wanted}
        found = {n: self._compare(a, wanted[n], typical) for n, a in run.gradients.items()}
        results = {name: self._compare(y, wanted[name], 1.0) for name, y in outputs.items()}
        wrong = {n: (wanted[n].value, outputs[n]) for n, each in results.items() if each.excess > 1}
        is_defined = all(
            np.isfinite(wanted[name].value).all() for name in upstream if name in wanted
        )
        # A forward of the user's own that differs here has taken a way with other gradients.
        is_judged = is_defined and (reference.is_rule or not wrong)
        is_judged &= any(each.is_judged for each in found.values())
        with np.errstate(all="ignore"):
            noise = {n: float(np.max(e) / np.abs(v).max()) for n, (v, e) in wanted.items()}
        return Trial(
            sample, run, {name: np.asarray(wanted[name].value, float) for name in found},
            {name: each.excess * is_judged for name, each in found.items()},
            frozenset(name for name, each in found.items() if each.is_undefined and is_judged),
            noise, condition, wrong if is_judged else {}, is_judged,
        )  # fmt: skip

    def _compare(self, actual: Array, wanted: Estimate, typical: float) -> _Comparison:
        dtypes = [self.handover.dtype, *self.handover.dtypes.values()]
        narrowest = min(dtype.replace("bfloat16", "float32") for dtype in dtypes)
        limits: Any = np.finfo(narrowest)
        with np.errstate(all="ignore"):
            judged = np.isfinite(wanted.error) & (np.abs(wanted.value) < limits.max / 2)
            error = wanted.error + np.median(np.where(judged, wanted.error, 0)) / 2
            tolerance = MARGIN * (error + limits.smallest_subnormal) + typical * self.unit / 100
            ratios = np.minimum(np.abs(actual - wanted.value) / tolerance, 1e300)
        excess = float(np.where(judged & np.isfinite(actual), ratios, 0).max())
        return _Comparison(excess, bool((judged & ~np.isfinite(actual)).any()), bool(judged.any()))

    def _expected(self, sample: Sample) -> dict[str, Estimate]:
        """Each gradient under its input's name, and each result under its cotangent's."""
        reference = self.candidate.reference
        if reference.measure:
            return {
                name: Estimate(value, error + 4 * self.unit * np.abs(value).max())
                for name, (value, error) in reference.measure(sample).items()
            }
        truth = {name: reference.gradients[name] for name in self.candidate.returns}
        truth |= zip(reference.having("cotangent"), (y for y, _ in reference.seeds), strict=True)
        at = sample.by_node, sample.sizes, self.unit
        if reference.is_rule:
            found = estimate([*truth.values(), *self.graphs.values()], *at, ties=True)
        else:
            # Only the forward's own kinks leave the answer open.
            found = estimate(truth.values(), *at, ties=False)
            found += estimate(self.graphs.values(), *at, ties=True)
        own = {
            name: np.nan_to_num(each.error, posinf=0)
            for name, each in zip(self.graphs, found[len(truth) :], strict=True)
        }
        return {
            name: Estimate(value, np.maximum(error, own.get(name, 0)))
            for name, (value, error) in zip(truth, found, strict=False)
        }

    def is_rounding(self, trial: Trial, name: str) -> bool:
        """Whether the error jumps about when the inputs barely move, as no formula's does.

        Each array is scaled as a whole, which keeps its ties and its zeros.
        """
        if trial.sample.reference.measure and np.prod(trial.sample.shape) > _MOST_DIFFERENCES / 5:
            return False
        errors = []
        for nudge in _NUDGES:
            near = self._scaled(trial, 1 + nudge * self.unit / UNITS["float32"])
            errors.append(near.run.gradients[name] - near.expected[name])
        with np.errstate(all="ignore"):
            unexplained = np.abs(trial.run.gradients[name] - trial.expected[name])
            unexplained = np.nan_to_num(unexplained - MARGIN * np.ptp(errors, axis=0))
            largest = np.nanmax(np.abs(trial.run.gradients[name] - trial.expected[name]))
        return bool(unexplained.max() * trial.excess[name] <= largest)

    def may_round_to_nan(self, name: str) -> bool:
        """It counts the values that equal a saved maximum, and may compute them a little apart."""
        graphs = [self.graphs[name]] if name in self.graphs else []
        divisors = filter(None, map(divisor_of, walk(graphs)))
        return any(map(_counts_recomputed_ties, divisors))

    def _scaled(self, trial: Trial, factor: float) -> Trial:
        sample = trial.sample
        fixed = sample.reference.constants_for(self.handover.absent)
        moved = sample.reference.having("data", "param", "state", "cotangent").keys() - fixed.keys()
        values = {name: sample.values[name] * factor for name in moved}
        return self.attempt_sample(replace(sample, values={**sample.values, **values})) or trial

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
        errors = []
        for sign in (1, 0, -1):
            near = self._scaled(trial, 1 + sign * _JIGGLE)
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
