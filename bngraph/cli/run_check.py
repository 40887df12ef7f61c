"""Runs an op, and checks it against the unsimplified derivative, evaluated plainly in float64."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from bngraph.autodiff import backward_of
from bngraph.backends.interface import Library
from bngraph.cli.run_inputs import Inputs
from bngraph.graph.evaluation import Array, evaluate
from bngraph.graph.node import Node, walk
from bngraph.graph.patterns import Pattern
from bngraph.graph.trace import unused_name
from bngraph.op import Op, Saved

# Relative to a result's largest value. The halves allow two roundings of it.
_TOLERANCES = {"float64": 1e-9, "float32": 2e-5, "float16": 2**-10, "bfloat16": 2**-7}
_SMALLEST_STEP = {"float16": 2.0**-24}
_ARITHMETIC_ERROR = {"float64": 2.0**-48, "float32": 2.0**-19}


class RunCheck(NamedTuple):
    """`error` and `allowed` are relative to the largest expected value."""

    error: float
    allowed: float

    @property
    def passed(self) -> bool:
        return self.error <= self.allowed


class RunResults:
    """`results` has the outputs, the new state and the gradients, as NumPy arrays."""

    def __init__(self, op: Op, inputs: Inputs, library: Library) -> None:
        self.op, self.inputs, self.library = op, inputs, library
        self.trace, self.binding = op.trace, inputs.setting.binding
        self.arithmetic = "float64" if inputs.setting.dtype == "float64" else "float32"
        self.notes: list[str] = []
        taken = {*self.trace.outputs, *self.trace.updates}
        names = backward_of(self.trace).names
        self.gradient_names = {source: unused_name(name, taken) for source, name in names.items()}

        arrays = {
            name: library.from_numpy(array.copy() if name in self.trace.updates else array)
            for name, array in inputs.arrays.items()
        }
        returned, self.saved = op.forward(**arrays, **inputs.floats)
        outputs = returned if self.trace.returns_tuple else [returned]
        found = dict(zip(self.trace.outputs, outputs, strict=True))
        found |= {name: arrays[name] for name in self.trace.updates}
        self.results = {name: library.to_numpy(array) for name, array in found.items()}
        self.results |= self._gradients(self.saved, inputs.cotangents)

    def _gradients(self, saved: Saved, cotangents: Mapping[str, Array]) -> dict[str, Array]:
        sent = tuple(map(self.library.from_numpy, cotangents.values()))
        gradients = self.op.backward(saved, sent if self.trace.returns_tuple else sent[0])
        return {self.gradient_names[n]: self.library.to_numpy(g) for n, g in gradients.items()}

    def checks(self) -> dict[str, RunCheck]:
        cotangents, found = self.inputs.cotangents, self.results
        if (steady := self._away_from_kinks()) is not None:
            cotangents, found = steady, found | self._gradients(self.saved, steady)
        expected = self._expected(cotangents)
        checks = {name: self._compare(found[name], expected[name]) for name in found}
        if all(check.passed for check in checks.values()):
            return checks
        # Where a gradient's terms cancel, rounding is large beside it. Jittering dy measures that.
        rng, step = np.random.default_rng(0), _ARITHMETIC_ERROR[self.arithmetic]
        moved = self._expected(
            {
                n: a.astype(float) * (1 + step * rng.standard_normal(a.shape))
                for n, a in cotangents.items()
            }
        )
        return {name: self._compare(found[name], expected[name], moved[name]) for name in found}

    def _values(self, cotangents: Mapping[str, Array]) -> dict[Node, Any]:
        trace, binding = self.trace, self.binding
        values: dict[Node, Any] = {trace.floats[n]: v for n, v in self.inputs.floats.items()}
        for name, node in trace.inputs.items():
            values[node] = binding.to_axes(self.inputs.arrays[name], binding.pattern(node))
        for output, node in trace.cotangents.items():
            values[node] = binding.to_axes(cotangents[node.attr], binding.output_pattern(output))
        return values

    def _expected(self, cotangents: Mapping[str, Array]) -> dict[str, Array]:
        trace, binding = self.trace, self.binding
        wanted: dict[str, tuple[Node, Pattern]] = {
            name: (node, binding.output_pattern(name)) for name, node in trace.outputs.items()
        }
        for name in trace.updates:
            old = trace.inputs[name]
            wanted[name] = binding.live_updates.get(name, old), binding.pattern(old)
        empty = not any(array.size for array in cotangents.values())
        for source, node in backward_of(trace).plain.items():
            pattern = binding.pattern(trace.inputs[source])
            wanted[self.gradient_names[source]] = node * 0 if empty else node, pattern
        roots = [node for node, _ in wanted.values()]
        arrays = evaluate(roots, self._values(cotangents), binding.sizes)
        expected = {
            name: binding.from_axes(array, pattern)
            for (name, (_, pattern)), array in zip(wanted.items(), arrays, strict=True)
        }
        for source in trace.signature.broadcasting:
            name, shape = self.gradient_names[source], self.inputs.arrays[source].shape
            padded = (1,) * (expected[name].ndim - len(shape)) + shape
            stretched = tuple(at for at, length in enumerate(padded) if length == 1)
            expected[name] = expected[name].sum(stretched).reshape(shape)
        return expected

    def _away_from_kinks(self) -> dict[str, Array] | None:
        """The cotangents with zeros where rounding could choose either side of a kink, if any."""
        trace, binding, cotangents = self.trace, self.binding, self.inputs.cotangents
        nodes = walk(backward_of(trace).plain.values())
        steady, count = dict(cotangents), 0
        for output, sent in trace.cotangents.items():
            gaps = [
                n.args[0] - n.args[1] for n in nodes if n.op in ("gt", "ge") and n.axes == sent.axes
            ]
            for gap in map(np.abs, evaluate(gaps, self._values(cotangents), binding.sizes)):
                reach = _ARITHMETIC_ERROR[self.arithmetic] * _largest(gap)
                near = binding.from_axes((gap > 0) & (gap < reach), binding.output_pattern(output))
                count += int(near.sum())
                steady[sent.attr] = np.where(
                    near, np.zeros_like(steady[sent.attr]), steady[sent.attr]
                )
        if count:
            self.notes.append(
                f"Left out of the check, as within rounding of a kink: {count} of dy."
            )
        return steady if count else None

    def _compare(self, found: Array, expected: Array, moved: Array | None = None) -> RunCheck:
        stored = found.dtype.name
        tolerance = max(_TOLERANCES[stored], _TOLERANCES[self.arithmetic])
        with np.errstate(all="ignore"):
            # An overflow of the stored dtype, or a NaN that float64 gives too, is no error.
            same = (found == expected.astype(found.dtype)) & ~np.isfinite(found)
            same |= np.isnan(found) & np.isnan(expected)
            gaps = np.where(same, 0, np.abs(found.astype(float) - expected))
            slack = _SMALLEST_STEP.get(stored, 0) + (
                0 if moved is None else _largest(moved - expected)
            )
        scale = _largest(expected) or 1.0
        error = float(np.nan_to_num(gaps, nan=np.inf, posinf=np.inf).max(initial=0))
        return RunCheck(error / scale, tolerance + slack / scale)


def _largest(array: Array) -> float:
    return float(np.abs(array).max(initial=0, where=np.isfinite(array)))
