"""The gradients of a forward that can only be run."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from bngraph.checker.arrays import Handover, to_numpy
from bngraph.checker.calling import CallError
from bngraph.checker.function import PythonFunction
from bngraph.checker.reference import Sample
from bngraph.checker.subjects import is_array
from bngraph.frontends.axes import from_dims, shape_of
from bngraph.graph.evaluation import Array

# Relative to the inputs. Small steps suffer from rounding, and large ones from curvature.
_STEPS, _COARSE_STEPS = (1e-5, 3e-4, 1e-2), (1e-3, 1e-2)


def forward_outputs(forward: PythonFunction, sample: Sample, handover: Handover) -> list[Array]:
    with forward.calling("the forward", sample, handover):
        given = forward.real_arguments(sample, handover)[1]
        outputs = forward.subject.forward(given, 0, forward.freezing.__contains__)[0]
        if not outputs or not all(is_array(y) or isinstance(y, float) for y in outputs):
            raise CallError("the forward must return its output first, as in `out, cache`")
        return [to_numpy(output) for output in outputs]


Measured = dict[str, tuple[Array, Array]]


def measuring(forward: PythonFunction, handover: Handover) -> Callable[[Sample], Measured]:
    """A sample costs six calls for each element, so none is measured twice."""
    known: dict[object, Measured] = {}

    def measure(sample: Sample) -> Measured:
        key = tuple((value.shape, value.tobytes()) for value in sample.values.values())
        if key not in known:
            found = _finite_differences(forward, handover, sample)
            # Rounding inside the forward may not show on a tiny sample, as it does on the first.
            first = next(iter(known.values()), found)
            known[key] = {
                name: (value, error + _roughness(*first[name]) * np.abs(value).max())
                for name, (value, error) in found.items()
            }
        return known[key]

    return measure


def _roughness(value: Array, error: Array) -> float:
    return float(np.median(error) / (np.abs(value).max() or 1.0))


def _finite_differences(forward: PythonFunction, handover: Handover, sample: Sample) -> Measured:
    """Central differences, with their error: how far other steps, and the two sides, disagree.

    The forward's results are there too, under the names of their cotangents.
    """
    upstream = sample.reference.having("cotangent")

    def outputs(name: str, change: Array) -> list[Array]:
        moved = replace(sample, values={**sample.values, name: sample.values[name] + change})
        pairs = list(zip(forward_outputs(forward, moved, handover), upstream.values(), strict=True))
        if any(y.shape != shape_of(dy.dims, sample.sizes) for y, dy in pairs):
            raise CallError(f"the forward's output has another shape at {sample.shape}")
        return [from_dims(y, dy.dims, sample.sizes) for y, dy in pairs]

    def loss(name: str, change: Array) -> float:
        pairs = zip(outputs(name, change), upstream, strict=True)
        return sum(float((y * sample.values[dy]).sum()) for y, dy in pairs)

    found: Measured = {}
    for name in sample.reference.gradients:
        values = sample.values[name]
        found |= {dy: (y, 0 * y) for dy, y in zip(upstream, outputs(name, 0 * values), strict=True)}
        centre, scale = loss(name, 0 * values), np.abs(values).mean() or 1.0
        directions = np.random.default_rng(0).normal(size=(4, *values.shape))
        # A forward that computes in float32 does not notice so small a change.
        coarse = loss(name, 1e-12 * directions[0] * values) == centre
        steps = scale * np.array(_COARSE_STEPS if coarse else _STEPS)
        units = np.eye(values.size).reshape(-1, *values.shape)
        moves = [[(loss(name, h * unit), loss(name, -h * unit)) for unit in units] for h in steps]
        up, down = np.moveaxis(np.array(moves) - centre, -1, 0) / steps[:, None]
        slopes, bend = (up - down) / 2, np.abs(up + down)[0]
        floor = (abs(centre) + np.abs(slopes[0]).sum() * scale) * (1e-7 if coarse else 1e-15)
        error = np.ptp(slopes, axis=0) + bend + floor / steps[0]
        if (values % 1 == 0).all() and _has_tie(partial(outputs, name), steps[0] * directions):
            error += np.inf
        found[name] = slopes[0].reshape(values.shape), error.reshape(values.shape)
    return found


def _has_tie(outputs: Callable[[Array], list[Array]], changes: Array) -> bool:
    """At a tie, as of a median, no one element shows the kink that moving several does."""

    def response(change: Array) -> Array:
        pairs = zip(outputs(change), outputs(0 * change), strict=True)
        return np.concatenate([(moved - still).ravel() for moved, still in pairs])

    parts = np.array([response(change) for change in changes])
    nonlinear = np.abs(response(changes.sum(0)) - parts.sum(0)) + np.abs(
        parts[0] + response(-changes[0])
    )
    return bool(nonlinear.max() > 0.01 * np.abs(parts).max())
