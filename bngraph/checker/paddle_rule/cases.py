"""Calls of a composite rule, each with the gradients that it should give."""

import itertools
import random
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bngraph.checker.paddle_rule.library import AttributeValue, Route
from bngraph.checker.paddle_rule.matching import Match
from bngraph.checker.paddle_rule.placements import PaddleShapes, placements
from bngraph.errors import OptionError, ShapeError
from bngraph.graph.binding import Binding
from bngraph.graph.evaluation import Array, evaluate
from bngraph.graph.node import Node
from bngraph.graph.samples import random_values
from bngraph.graph.slicing import counted_axis
from bngraph.targets.frame import pattern_of
from bngraph.targets.paddle.schema.attributes import LISTS
from bngraph.targets.paddle.schema.builtin import FLAT_TENSORS
from bngraph.targets.paddle.schema.entry import Parameter
from bngraph.targets.saving import statistics_among

# A program costs far more to build and run than an eager call.
_PROGRAMS = 8
_MOST_OUTPUTS_IN_FULL = 4


@dataclass(frozen=True)
class PaddleCase:
    """Names are the entry's. `varied` has the attributes that differ from case to case."""

    tensors: Mapping[str, Array | None]
    attributes: Mapping[str, AttributeValue]
    varied: Mapping[str, AttributeValue]
    shape: tuple[int, ...]
    absent: tuple[str, ...]
    expected: Mapping[str, Array]
    wanted: tuple[str, ...] = ()
    route: Route = "eager"


def make_cases(match: Match, options: Mapping[str, Any], with_programs: bool) -> list[PaddleCase]:
    cases = [
        replace(sample, wanted=wanted)
        for sample in _samples(match, options)
        for wanted in _subsets(tuple(sample.expected))
    ]
    if not cases:
        raise OptionError(
            "no small shape meets the rule's requirements: give sizes with --set AXIS=N"
        )
    whole = [case for case in cases if case.wanted == tuple(case.expected) and not case.absent]
    rng = random.Random(0)
    chosen = [
        each for pool in (whole, cases) for each in rng.sample(pool, min(len(pool), _PROGRAMS))
    ]
    routes: tuple[Route, ...] = ("static", "batch", "dynamic") if with_programs else ()
    return cases + [replace(case, route=route) for route in routes for case in chosen]


def _samples(match: Match, options: Mapping[str, Any]) -> Iterator[PaddleCase]:
    operator, layer = match.operator, match.operator.layer
    tensors = map(operator.tensor_of, layer.with_role("param"))
    optional = tuple(name for name in tensors if name and name in match.optional)
    absences = dict.fromkeys([(), *((name,) for name in optional), optional])
    for placement, mode in itertools.product(placements(operator), range(len(layer.settings))):
        if all(options.get(name, value) == value for name, value in layer.settings[mode].items()):
            yield from filter(
                None, (_Sample(match, placement, mode, each).case() for each in absences)
            )


def _subsets(outputs: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    count = len(outputs)
    for size in range(count, 0, -1):
        if count <= _MOST_OUTPUTS_IN_FULL or size in (1, count - 1, count):
            yield from itertools.combinations(outputs, size)


class _Sample:
    def __init__(
        self, match: Match, placement: PaddleShapes, mode: int, absent: tuple[str, ...]
    ) -> None:
        self.match, self.placement, self.mode, self.absent = match, placement, mode, absent
        self.operator, self.layer = match.operator, match.operator.layer
        self.trace = self.layer.traces[mode]
        self.binding = Binding(self.trace, placement.layout, placement.lengths)
        self.floats = {name: self._float(name) for name in self.trace.floats}
        self.values: dict[Node, Any] = {self.trace.floats[k]: v for k, v in self.floats.items()}

    def _float(self, name: str) -> float:
        """An attribute is a C float. A tiny one, such as epsilon, would hide a mistake with it."""
        value = self.layer.floats[name]
        if name not in self.operator.attributes.floats and value is not None:
            return value
        is_chosen = value is not None and (name in self.layer.given or abs(value) > 0.01)
        return float(np.float32(value)) if is_chosen else 0.25

    def case(self) -> PaddleCase | None:
        try:
            self.binding.check_requirements()
        except ShapeError:
            return None
        rng = np.random.default_rng(0)
        self._draw(rng, is_positive=False)
        if not all(np.isfinite(each).all() for each in self._expected().values()):
            self._draw(rng, is_positive=True)
        attributes, entry = self.operator.attributes, self.operator.entry
        varied = {**attributes.setting(self.layer.settings[self.mode]), **self.placement.attributes}
        given = {each.name: self._neutral(each) for each in entry.attributes}
        given |= {theirs: self.floats[ours] for ours, theirs in attributes.floats.items()}
        first = self.layer.signature.first
        return PaddleCase(
            {name: self._tensor(name) for name in entry.tensors},
            given | varied,
            varied,
            self._input_shaped(first.name, self.values[self.trace.inputs[first.name]]).shape,
            self.absent,
            self._expected(),
        )

    def _draw(self, rng: np.random.Generator, is_positive: bool) -> None:
        operator, sizes = self.operator, self.binding.sizes
        constants = [
            *operator.absent_parameters(),
            *(operator.meanings[name].name for name in self.absent),
        ]
        passed = [operator.node(each, self.mode) for each in operator.meanings.values()]
        for node in (*self.trace.inputs.values(), *self.trace.cotangents.values()):
            shape = [size if axis in node.axes else 1 for axis, size in sizes.items()]
            declared = self.layer.signature.inputs.get(node.attr)
            if declared is None:
                self.values[node] = random_values("data", shape, rng) * (node in passed)
            elif node.attr in constants:
                self.values[node] = np.full(shape, declared.init, float)
            else:
                span = (0.2, 0.9) if is_positive or declared.role == "state" else None
                classes = sizes.get(counted_axis(node, self.trace.nodes) or "", 2)
                self.values[node] = random_values(
                    declared.role, shape, rng, span=span, mean=0.5, classes=classes
                )

    def _evaluate(self, node: Node) -> Array:
        return evaluate([node], self.values, self.binding.sizes)[0]

    def _expected(self) -> dict[str, Array]:
        """From the plain derivative, so that the simplifier has no part in the reference."""
        plain = self.layer.backwards[self.mode].plain
        return {
            pointer: self._input_shaped(name, self._evaluate(plain[name]))
            for pointer, name in self.operator.gradients.items()
            if name and self.operator.tensor_of(name) not in self.absent
        }

    def _input_shaped(self, name: str, values: Array) -> Array:
        declared, first = self.layer.signature.inputs[name], self.layer.signature.first.pattern
        array = self.placement.tensor(self.binding, values, declared.pattern)
        # With `begin_norm_axis`, Paddle's parameters are flat.
        is_trailing = declared.pattern.items == first.items[-1:] != first.items
        return array.ravel() if is_trailing and self.operator.attributes.begin else array

    def _tensor(self, name: str) -> Array | None:
        meaning = self.operator.meanings.get(name)
        node = meaning and self.operator.node(meaning, self.mode)
        if name in self.absent or not meaning or not node:
            return None if name in self.match.optional else np.full(1, np.nan)
        if meaning.kind in ("input", "updated"):
            is_label = self.layer.signature.inputs[meaning.name].role == "label"
            values = self.values[node] if is_label else self._evaluate(node)
            return self._input_shaped(meaning.name, values)
        pattern = pattern_of(self.layer.signature, node.axes)
        array = self.placement.tensor(self.binding, self._evaluate(node), pattern)
        if meaning.kind == "value" and self._is_left_unset(node):
            array = np.full(array.shape, np.nan)
        return array.ravel() if name in FLAT_TENSORS.get(self.operator.entry.name, ()) else array

    def _is_left_unset(self, node: Node) -> bool:
        """Paddle leaves saved statistics uninitialised in a mode that passes the running ones."""
        if self.operator.saves_always or self.mode not in self.layer.modes_reading_state():
            return False
        has_state = any(each.kind == "updated" for each in self.operator.meanings.values())
        computed = {*statistics_among(self.trace.nodes), *self.trace.outputs.values()}
        return has_state and node not in computed

    def _neutral(self, parameter: Parameter) -> AttributeValue:
        """For an attribute that the rule has no counterpart of: its default, else zero."""
        forward = self.operator.entry.forward
        declared = [parameter, *(forward.parameters if forward else ())]
        text = next(
            (each.default for each in declared if each.name == parameter.name and each.default), ""
        )
        if parameter.type == "str":
            return text.strip('"')
        if parameter.type in LISTS:
            return ()
        try:
            return text == "true" if parameter.type == "bool" else float(text.removesuffix("f"))
        except ValueError:
            return 0
