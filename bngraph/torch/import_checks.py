"""Compares an imported rule with its module. A trace alone would miss a stopped gradient."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from bngraph.errors import Error
from bngraph.frontends.aten.extents import OpenAxis, Spans, atoms
from bngraph.frontends.aten.layout import is_free
from bngraph.frontends.traces import Untraceable
from bngraph.graph.definition import Rule
from bngraph.graph.evaluation import evaluate
from bngraph.graph.node import Node
from bngraph.torch import composite
from bngraph.torch.example import Example
from bngraph.torch.modes import mode_of
from bngraph.torch.prepared import forms_of

_LENGTHS = (3, 5, 4, 7, 6, 2)
_TOLERANCE = 1e-4
# Those of the arguments and of the module's own tensors.
_MIXES = [
    ("bfloat16", "float32"),
    ("float32", "bfloat16"),
    *((t, t) for t in ("bfloat16", "float64")),
]
Shapes = dict[str, list[int]]
# For each dimension of a module's result, those of its input that it spans. Mostly empty.
DimensionGroups = Sequence[Sequence[int]]


def regrouped(y: Tensor, regrouping: DimensionGroups) -> Tensor:
    if not regrouping:
        return y
    order = [at for group in regrouping for at in group]
    y, lengths = y.movedim(order, list(range(len(order)))), y.shape
    return y.reshape([math.prod(lengths[at] for at in group) for group in regrouping])


class Checks:
    """On small random tensors. `run` has the axes that stand for any number of dimensions."""

    def __init__(
        self, example: Example, spans: Mapping[str, Spans], run: Sequence[OpenAxis],
        regrouping: DimensionGroups,
    ) -> None:  # fmt: skip
        self.example, self.spans, self.run, self.regrouping = example, spans, run, regrouping
        self.random = torch.Generator().manual_seed(0)
        # Small shapes with 1s where the example has them.
        self.shapes: Shapes = {}

    def _lengths(
        self, required: Sequence[Node], names: Mapping[OpenAxis, str]
    ) -> dict[OpenAxis, int]:
        """Small unequal lengths, or else the example's if the requirements need those."""
        free = [axis for axis in names if is_free(axis)]
        small = {axis: _LENGTHS[at % len(_LENGTHS)] for at, axis in enumerate(free)}
        sizes = dict.fromkeys(names.values(), 1)
        for axis, name in names.items():
            sizes[name] *= small.get(axis, axis.length)
        return small if all(each.all() for each in evaluate(required, {}, sizes)) else {}

    def _shapes(self, lengths: Mapping[OpenAxis, int], repeats: int = 1) -> Shapes:
        """With the run's first dimension so many times."""
        return {
            name: [
                math.prod(lengths.get(axis, axis.length) for axis in atoms(span))
                for span in spans
                for _ in range(repeats if self.run and atoms(span) == [self.run[0]] else 1)
            ]
            for name, spans in self.spans.items()
        }

    def tensors(self, shapes: Shapes, given: torch.dtype, own: torch.dtype) -> dict[str, Tensor]:
        found = {}
        for name, slot in self.example.tensors.items():
            uniform = torch.rand(shapes[name], generator=self.random, dtype=torch.float64)
            if not slot.value.is_floating_point():
                found[name] = (uniform < 0.8).to(slot.value.dtype)
            else:
                found[name] = (
                    (4 * uniform - 1.5).to(given) if slot.is_argument else (uniform + 0.5).to(own)
                )
        return found

    def result_dtypes(
        self, mode: bool | None, used: Sequence[str], required: Sequence[Node],
        names: Mapping[OpenAxis, str],
    ) -> list[tuple[tuple[str, ...], tuple[str, ...]]]:  # fmt: skip
        """For each result, the named dtypes and the inputs whose promotion it follows."""
        shapes, seen = self._shapes(self._lengths(required, names)), []
        for mix in [("float32", "float32"), *_MIXES]:
            tensors = self.tensors(shapes, *(getattr(torch, name) for name in mix))
            with suppress(Exception, Untraceable):
                seen.append((tensors, [y.dtype for y in self.example.call(tensors, mode)]))
        floats = [name for name in used if self.example.tensors[name].value.is_floating_point()]
        choices = [
            (n, i) for i in (("x",), tuple(floats), ()) for n in ((), ("float32",)) if n or i
        ]

        def misses(at: int, named: Sequence[str], inputs: Sequence[str]) -> int:
            fixed = [getattr(torch, name) for name in named]
            promoted = (
                reduce(torch.promote_types, [*fixed, *(t[n].dtype for n in inputs)])
                for t, _ in seen
            )
            return sum(own != found[at] for own, (_, found) in zip(promoted, seen, strict=True))

        if not seen:
            raise Untraceable("it does not run at other sizes")
        best = [min(choices, key=lambda each: misses(at, *each)) for at in range(len(seen[0][1]))]
        return [((), ()) if each == choices[0] else each for each in best]

    def compare(
        self, rule: Rule, mode: bool | None, counter: str | None, required: Sequence[Node],
        names: Mapping[OpenAxis, str],
    ) -> None:  # fmt: skip
        lengths = self._lengths(required, names)
        usual = self._shapes(lengths)
        self.shapes = {
            name: [
                1 if own == 1 else n for n, own in zip(usual[name], slot.value.shape, strict=True)
            ]
            for name, slot in self.example.tensors.items()
        }
        # Small inputs show what is done with eps, and other floats what is done with those.
        for shapes, spread, nudge in [(usual, 1, 1), (usual, 1e-3, 0.7)]:
            self._compare_once(rule, mode, counter, shapes, spread, nudge)
        if self.shapes != usual:
            self._compare_once(rule, mode, counter, self.shapes, 1, 1)
        for repeats in (0, 2) if self.run else ():
            with suppress(_ModuleRefuses):
                self._compare_once(rule, mode, counter, self._shapes(lengths, repeats), 1, 1)

    def unlike_at_one(
        self, rule: Rule, training: bool, required: Sequence[Node], names: Mapping[OpenAxis, str]
    ) -> list[OpenAxis]:
        """The axes that must be longer than 1. A trace assumes that, and keeps no guard for it."""
        mode = mode_of(rule, {"training": training} if rule.signature.switches else {})
        lengths, unlike = self._lengths(required, names), []
        dtype = torch.promote_types(self.example.tensors["x"].value.dtype, torch.float32)
        for axis in filter(is_free, names):
            values: dict[str, Any] = self.tensors(self._shapes({**lengths, axis: 1}), dtype, dtype)
            values |= rule.signature.floats
            ours = {name: values[name] for name in mode.names}
            with suppress(Exception):
                found = composite.forward(mode.setting(forms_of(ours), (), sharded=False), ours)[0]
                pairs = zip(found, self.example.call(values, training), strict=True)
                if any(a.shape != b.shape or ((a - b).abs() > 1e-2).any() for a, b in pairs):
                    unlike.append(axis)
        return unlike

    def _compare_once(
        self, rule: Rule, training: bool | None, counter: str | None, shapes: Shapes, spread: float,
        nudge: float,
    ) -> None:  # fmt: skip
        dtype = torch.promote_types(self.example.tensors["x"].value.dtype, torch.float32)
        theirs: dict[str, Any] = self.tensors(shapes, dtype, dtype)
        theirs["x"] *= spread
        theirs |= {name: nudge * (value or 0) for name, value in rule.signature.floats.items()}
        switches = {"training": training} if rule.signature.switches else {}
        mode = mode_of(rule, switches)
        ours = {n: theirs[n].clone() if n in shapes else theirs[n] for n in mode.names}
        wrt = mode.trace.differentiable
        for name in wrt:
            ours[name].requires_grad_()
            theirs[name].requires_grad_()
        before = {
            n: theirs[n].clone() for n, slot in self.example.tensors.items() if slot.role == "state"
        }
        try:
            wanted = self.example.call(theirs, training)
        except Exception as error:
            raise _ModuleRefuses(
                f"it raised {type(error).__name__} at shape {shapes['x']}"
            ) from None
        try:
            found, state = composite.forward(mode.setting(forms_of(ours), (), sharded=False), ours)
        except Error as error:
            raise Untraceable(f"its rule does not take the same tensors: {error}") from None
        found = [regrouped(each, self.regrouping) for each in found]
        for what, actual, expected, floor in self._pairs(found, wanted, ours, theirs, wrt, spread):
            _assert_close(what, actual, expected, floor)
        for name in before.keys() - {counter}:
            _assert_close(f"the buffer {name}", state.get(name, before[name]), theirs[name], 0)

    def _pairs(
        self, found: list[Tensor], wanted: list[Tensor], ours: Mapping[str, Any],
        theirs: Mapping[str, Any], wrt: Sequence[str], spread: float,
    ) -> Iterator[tuple[str, Tensor, Tensor, float]]:  # fmt: skip
        """Each with the size of the terms that may have cancelled in it."""
        yield from (("its result", a, b, 0.0) for a, b in zip(found, wanted, strict=True))
        weights = [torch.rand(each.shape, generator=self.random) - 0.3 for each in wanted]
        largest = max(float(each.detach().nan_to_num(0, 0, 0).abs().max()) for each in wanted)
        both = []
        for outputs, values in ((found, ours), (wanted, theirs)):
            loss = sum((y * w).sum() for y, w in zip(outputs, weights, strict=True))
            leaves = [values[name] for name in wrt]
            both.append(
                torch.autograd.grad(loss + 0 * leaves[0].sum(), leaves, materialize_grads=True)
            )
        for name, actual, expected in zip(wrt, *both, strict=True):
            yield (
                f"the gradient of {name}",
                actual,
                expected,
                largest / (spread if name == "x" else 1),
            )


class _ModuleRefuses(Untraceable):
    pass


def _assert_close(what: str, actual: Tensor, expected: Tensor, floor: float) -> None:
    if actual.shape != expected.shape:
        raise Untraceable(f"{what} has its axes in an order that a rule cannot give")
    actual, expected = actual.detach().double(), expected.detach().double()
    limit = _TOLERANCE * (float(expected.nan_to_num(0, 0, 0).abs().max()) + floor / 10)
    if not torch.allclose(actual, expected, 0, limit, equal_nan=True):
        raise Untraceable(f"{what} is not what its operators would give")
