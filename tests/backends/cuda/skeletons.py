"""Runs each path through the kernels' skeleton as a user's call would take it."""

from contextlib import contextmanager
from unittest import mock

import numpy as np

import bngraph as bg
from bngraph.backends.cuda import runner
from bngraph.backends.libraries import numpy_dtype
from bngraph.bench import skeletons
from bngraph.bench.skeletons import Skeleton, traits_of
from bngraph.schedule.dry_run import input_forms

TOLERANCES = {"float16": 2e-3, "bfloat16": 2e-2, "float32": 2e-5, "float64": 1e-12}


class RunnableSkeleton(Skeleton):
    def arrays(self, op):
        """The inputs, and one cotangent."""
        random = np.random.default_rng(0)
        forms = input_forms(op.trace, op.options, {"x": self.shape}, self.dtype)
        inputs = []
        for name, (shape, _, dtype) in forms.items():
            values = random.normal(1, 2, shape) if name == "x" else random.uniform(0.5, 2, shape)
            inputs.append((values > 1 if dtype == "bool" else values).astype(numpy_dtype(dtype)))
        dy = random.normal(1, 1, self.shape).astype(numpy_dtype(self.dtype))
        return inputs, np.asfortranarray(dy) if self.transposed_dy else dy

    @contextmanager
    def planned(self):
        """Yields the list of the plans that are made inside it."""
        wanted, plans = set(self.traits.split(", ")), []

        def plan_call(call, _):
            plans.append(self.plan(call))
            return plans[-1]

        with mock.patch.object(runner, "plan_call", plan_call):
            yield plans
        missing = wanted - traits_of([launch for plan in plans for launch in plan.launches])
        missing -= {"bits" for plan in plans if plan.packed}
        assert not (plans and missing), f"no plan has {missing}: choose another shape for {self}"

    def prepared(self, library):
        """A function that runs both passes from the same state, and returns all that they wrote."""
        op = bg.compile(self.rule, **self.options)
        inputs, dy = self.arrays(op)
        given = dict(zip(op.trace.inputs, inputs, strict=True))
        arrays = {name: library.from_numpy(each) for name, each in given.items()}
        dy = library.from_numpy(dy)

        def run():
            state = {name: library.from_numpy(given[name].copy()) for name in op.trace.updates}
            y, saved = op.forward(**arrays | state)
            gradients = op.backward(saved, dy)
            return {"y": y, **state, **{f"d{name}": each for name, each in gradients.items()}}

        return run

    def results(self, library):
        with self.planned():
            return {name: library.to_numpy(each) for name, each in self.prepared(library)().items()}

    def check(self, found, expected):
        for name, values in expected.items():
            wide = values.astype(np.float64)
            error = np.abs(found[name].astype(np.float64) - wide).max() / np.abs(wide).max()
            assert error < TOLERANCES[self.dtype], f"{name} of {self} is off by {error:.1e}"


SKELETONS = [RunnableSkeleton(**vars(each)) for each in skeletons.SKELETONS]
