"""The gradients of a forward that can only be run."""

from dataclasses import replace

import numpy as np

from bngraph.checker.arrays import Storage, to_numpy
from bngraph.checker.calling import CallError, guarded
from bngraph.checker.candidates import Function
from bngraph.checker.samples import Sample
from bngraph.checker.subjects import is_array
from bngraph.frontends.axes import from_dims
from bngraph.graph.evaluation import Array


def forward_outputs(forward: Function, sample: Sample, storage: Storage) -> list[Array]:
    subject = forward.subject
    with guarded("the forward", subject.functions, storage.device, sample.shape):
        outputs = subject.forward(forward.real_arguments(sample, storage)[1], 0)[0]
        if not outputs or not all(is_array(y) or isinstance(y, float) for y in outputs):
            raise CallError("the forward must return its output first, as in `out, cache`")
        return [to_numpy(output) for output in outputs]


def finite_differences(
    forward: Function, storage: Storage, sample: Sample
) -> dict[str, tuple[Array, Array]]:
    """Central differences. The second difference bounds their error, and is large at a kink."""
    upstream = sample.reference.having("cotangent")

    def loss(name: str, change: Array) -> float:
        moved = replace(sample, values={**sample.values, name: sample.values[name] + change})
        pairs = zip(forward_outputs(forward, moved, storage), upstream.items(), strict=True)
        return sum(
            float((from_dims(y, dy.dims, sample.sizes) * sample.values[n]).sum())
            for y, (n, dy) in pairs
        )

    found = {}
    for name in sample.reference.gradients:
        shape, scale = sample.values[name].shape, np.abs(sample.values[name]).mean() or 1.0
        centre = loss(name, np.zeros(shape))
        # A forward that computes in float32 does not notice so small a change.
        noise = np.random.default_rng(0).normal(size=shape) * scale
        coarse = loss(name, 1e-12 * noise) == centre
        step = scale * (3e-3 if coarse else 1e-5)
        steps = (step * np.eye(1, noise.size, i).reshape(shape) for i in range(noise.size))
        up, down = np.transpose([(loss(name, each), loss(name, -each)) for each in steps])
        slope, bend = (up - down) / (2 * step), np.abs(up - 2 * centre + down) / step
        floor = (abs(centre) + np.abs(slope).sum() * scale) * (1e-7 if coarse else 1e-15) / step
        found[name] = slope.reshape(shape), (bend + floor).reshape(shape)
    return found
