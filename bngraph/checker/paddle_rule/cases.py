"""Calls of a composite rule on numbers, each with the gradients that it should give."""

import itertools
import math
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

import numpy as np

from bngraph.checker.paddle_rule.library import AttributeValue, Route
from bngraph.checker.paddle_rule.settings import UNSET, CallSetting
from bngraph.checker.reference import Drawn, Sample
from bngraph.frontends.axes import Dims, flat, shape_of, to_dims
from bngraph.graph.evaluation import Array, evaluate
from bngraph.graph.node import Node, input_node, walk
from bngraph.graph.samples import random_values
from bngraph.graph.slicing import counted_axis

# A program costs far more to build and run than an eager call.
_PROGRAMS = 8
_MOST_OUTPUTS_IN_FULL = 4
_SPANS = (None, (0.2, 0.9), (1.2, 2.5))
# In "first" only the weights are static. A number is the first input's one dynamic dimension.
CaseRoute: TypeAlias = Route | Literal["first"] | int


@dataclass(frozen=True, eq=False)
class PaddleCase:
    """Names are the entry's."""

    setting: CallSetting
    tensors: Mapping[str, Array | None]
    attributes: Mapping[str, AttributeValue]
    expected: Mapping[str, Array]
    has_ties: bool
    # The forward's, under the rule's names.
    inputs: Mapping[str, Array]
    wanted: tuple[str, ...] = ()
    route: CaseRoute = "eager"
    dtype: str = "float64"

    @property
    def shape(self) -> tuple[int, ...]:
        return shape_of(self.setting.dims, self.setting.sizes)

    def number(self, name: str) -> float:
        """The value of a float attribute."""
        return float(np.asarray(self.attributes[name]))

    def static(self, name: str) -> tuple[bool, ...]:
        value, first = self.setting.tensors[name], self.setting.dims
        dims = value.dims if value else ()
        if self.route == "dynamic" or (self.route == "first" and name not in self.setting.weights):
            ones = [a for a, length in self.setting.pinned.items() if length == 1]
            hides_ones = name in self.setting.broadcasting or (ones and len(dims) == len(first))
            return tuple(not dim and not hides_ones for dim in dims)
        place = 0 if self.route == "batch" else self.route
        unknown = set(flat(first[place : place + 1])) if isinstance(place, int) else set()
        return tuple(unknown.isdisjoint(dim) for dim in dims)

    def dtype_of(self, name: str) -> str:
        array = self.tensors[name]
        if array is not None and array.dtype != np.float64:
            return array.dtype.name
        is_widened = name in self.setting.statistics and self.dtype != "float64"
        return "float32" if is_widened else self.dtype


def subsets(outputs: Sequence[str]) -> Iterator[tuple[str, ...]]:
    count = len(outputs)
    for size in range(count, 0, -1):
        if count <= _MOST_OUTPUTS_IN_FULL or size in (1, count - 1, count):
            yield from itertools.combinations(outputs, size)


def wheel_cases(settings: Sequence[CallSetting], with_programs: bool) -> list[PaddleCase]:
    """Each eagerly, and a sample of them as programs."""
    drawn = [draw_case(each, has_ties) for has_ties in (False, True) for each in settings]
    cases = [replace(each, wanted=wanted) for each in drawn for wanted in subsets([*each.expected])]
    whole = [each for each in cases if each.wanted == (*each.expected,) and not each.setting.absent]
    rng = random.Random(0)
    chosen = [
        each for pool in (whole, cases) for each in rng.sample(pool, min(len(pool), _PROGRAMS))
    ]
    routes: tuple[Route, ...] = ("static", "batch", "dynamic") if with_programs else ()
    return cases + [replace(case, route=route) for route in routes for case in chosen]


def draw_case(
    setting: CallSetting, has_ties: bool = False, seed: int = 0, *, in_unit: bool = False
) -> PaddleCase:
    """From the plain derivative, so that the simplifier has no part in what is expected."""
    reference, rng = setting.reference, np.random.default_rng(seed)
    for span in _SPANS[in_unit:]:
        values = {
            name: _draw(setting, name, source, rng, span, has_ties)
            for name, source in reference.sources.items()
        }
        known = Sample(reference, setting.sizes, values).by_node
        # An axis of length 1 may be gone from the tensors' nodes.
        ones = {axis for axis, length in setting.pinned.items() if length == 1}
        known |= {input_node(n.attr, n.axes - ones, boolean=n.boolean): v for n, v in known.items()}
        known[input_node(UNSET)] = np.array(np.nan)

        def array(node: Node, dims: Dims, known: Mapping[Node, Array] = known) -> Array:
            found = to_dims(evaluate([node], known, setting.sizes)[0], dims, setting.sizes)
            is_label = node.op == "input" and node.attr in reference.having("label")
            return found.astype(np.int64) if is_label else found

        gradients = setting.gradients.items()
        expected = {k: array(reference.gradients[name], dims) for k, (name, dims) in gradients}
        if has_ties or all(np.isfinite(each).all() for each in expected.values()):
            break
    tensors = {name: value and array(*value) for name, value in setting.tensors.items()}
    floats = {name: values[node.attr].item() for name, node in setting.floats.items()}
    attributes = {**setting.attributes, **floats}
    if setting.shape_attribute:
        attributes[setting.shape_attribute] = shape_of(setting.dims, setting.sizes)
    shaped = dict(setting.gradients.values())
    inputs = {
        name: array(source.node, shaped.get(name, source.dims))
        for name, source in reference.having("data", "mask").items()
    }
    return PaddleCase(setting, tensors, attributes, expected, has_ties, inputs)


def _draw(
    setting: CallSetting,
    name: str,
    source: Drawn,
    rng: np.random.Generator,
    span: tuple[float, float] | None,
    has_ties: bool,
) -> Array:
    reference, sizes = setting.reference, setting.sizes
    shape = [length if axis in source.node.axes else 1 for axis, length in sizes.items()]
    if source.role == "float":
        # An attribute is a C float. Its default, or a tiny epsilon, would hide a mistake with it.
        usual = source.nominal * (1 if has_ties else 0.875)
        chosen = float(np.float32(usual)) if abs(usual) > 0.01 else 0.25
        low, high = setting.spans.get(name, (-math.inf, math.inf))
        if not low < chosen < high:
            step = 0.375 * min(high - low, 1 + min(abs(low), abs(high)) / 64)
            chosen = float(np.float32(low + step if chosen <= low else high - step))
        return np.full(shape, reference.fixed_floats.get(name, chosen))
    if name in reference.untaken:
        return np.full(shape, source.nominal, float)
    if has_ties and source.role == "data":
        nodes = walk(reference.forward)
        bounds = [float(n.attr) for n in nodes if n.op == "const" and n.attr.denominator <= 2]
        values = np.array(rng.choice([0, 1, -1, 2, *bounds, *np.negative(bounds)], shape), float)
        values.flat[:1] = 0
        return values
    span = {"cotangent": None, "state": _SPANS[1]}.get(source.role, span)
    is_label = source.role == "label"
    classes = sizes.get(counted_axis(source.node, reference.forward) or "", 2) if is_label else 2
    return random_values(source.role, shape, rng, span=span, mean=0.5, classes=classes)
