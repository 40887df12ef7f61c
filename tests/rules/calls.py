"""Runs a reference case through `bg.compile`, and compares what comes back."""

from dataclasses import replace

import numpy as np

import bngraph as bg
from bngraph import rules
from bngraph.autodiff.modes import distinct_modes
from tests import references
from tests.references import NORMS, Expected, error

# Settings that give one graph give the same kernels too.
GRAPHS = [
    (name, dict(trace.switches))
    for name in NORMS
    for rule in [getattr(rules, name)]
    for trace, _ in distinct_modes(rule, rule.settings())
]
GRAPH_IDS = [references.mode_id(*mode) for mode in GRAPHS]


def in_dtype(case, dtype):
    """The case with its arrays rounded, so that the reference starts from the same numbers."""
    inputs = {n: a if a.dtype == bool else a.astype(dtype) for n, a in case.inputs.items()}
    return replace(case, inputs=inputs, cotangents=tuple(a.astype(dtype) for a in case.cotangents))


def channels_last_in_memory(library, array):
    if array.ndim != 4:
        return library.from_numpy(array.copy())
    return library.from_numpy(np.moveaxis(np.moveaxis(array, 1, -1).copy(), -1, 1))


class Call:
    """One forward, and any number of backwards from it. `arrange` puts each array on the device."""

    def __init__(self, case, library, rule=None, arrange=None, **options):
        self.library = library
        arrange = arrange or (lambda array: library.from_numpy(array.copy()))
        self.op = bg.compile(rule or getattr(rules, case.rule), **case.options, **options)
        self.inputs = {name: arrange(array) for name, array in case.inputs.items()}
        self.cotangents = tuple(map(arrange, case.cotangents))
        outputs, self.saved = self.op.forward(**self.inputs, **case.floats)
        self.several = isinstance(outputs, tuple)
        self.outputs = tuple(map(library.to_numpy, outputs if self.several else [outputs]))

    def grads(self, **keywords):
        dy = self.cotangents if self.several else self.cotangents[0]
        grads = self.op.backward(self.saved, dy, **keywords)
        return {name: self.library.to_numpy(grad) for name, grad in grads.items()}

    def everything(self):
        """State is read after the backward, which must leave it alone."""
        grads = self.grads()
        state = {n: self.library.to_numpy(a) for n, a in self.inputs.items() if "running" in n}
        return Expected(self.outputs, state, grads)


def named(result):
    outputs = {f"y{position}": y for position, y in enumerate(result.outputs)}
    return outputs | result.state | {f"d{name}": grad for name, grad in result.grads.items()}


def assert_close(found, wanted, tolerance=1e-11):
    assert list(found) == list(wanted)
    errors = {name: error(found[name], wanted[name]) for name in wanted}
    assert not {name: size for name, size in errors.items() if not size <= tolerance}


def check(case, library, tolerance=1e-11, **keywords):
    """Outputs, state and all gradients against float64 autograd. Returns what was found."""
    found = Call(case, library, **keywords).everything()
    assert_close(named(found), named(references.expected(case)), tolerance)
    return found


def full_size(case, mask):
    """A mask over `n ...`, spread over the channels."""
    return np.broadcast_to(mask[:, None], case.inputs["x"].shape)
