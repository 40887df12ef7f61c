"""The ranks, layouts and axis attributes at which a rule is tried."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from bngraph.checker.paddle_rule.library import Attribute
from bngraph.graph.binding import Binding, Shape
from bngraph.graph.evaluation import Array
from bngraph.graph.patterns import Item, Layout, Pattern, is_run
from bngraph.targets.frame import is_run_item
from bngraph.targets.paddle.attributes import LISTS
from bngraph.targets.paddle.operator import Operator
from bngraph.targets.paddle.positions import both_layouts

# One dimension of an array: its item, and its place within that if it is a run.
Dimension = tuple[Item, int]

_LENGTHS = (3, 4, 2, 5)


@dataclass(frozen=True)
class Placement:
    """`order` has the first input's dimensions, if an attribute moves some of them."""

    layout: Layout
    lengths: Mapping[str, Shape]
    attributes: Mapping[str, Attribute]
    order: list[Dimension] = field(default_factory=list)

    def tensor(self, binding: Binding, values: Array, pattern: Pattern) -> Array:
        """An array as the operator holds it, from one with a dimension for each axis."""
        array = binding.from_axes(values, self.layout.arrange(pattern))
        own = _dimensions(pattern, self.lengths)
        if self.order and set(own) <= set(self.order):
            array = array.transpose([own.index(each) for each in self.order if each in own])
        return array.copy()


def _dimensions(pattern: Pattern, lengths: Mapping[str, Shape]) -> list[Dimension]:
    return [
        (item, i)
        for item in pattern.items
        for i in range(len(lengths[item[0]]) if is_run_item(item) else 1)
    ]


def placements(operator: Operator) -> Iterator[Placement]:
    layer, attributes = operator.layer, operator.attributes
    pattern, chosen = layer.signature.first.pattern, layer.options.layout
    layouts: list[tuple[Layout, dict[str, Attribute]]] = [(chosen, {})]
    if attributes.layout:
        frames = both_layouts(layer.signature)
        layouts = [
            (frame.layout, {attributes.layout: name})
            for frame, name in ((frames[0], "NCHW"), (frames[-1], "NHWC"))
            if "layout" not in layer.given or frame.arrange(pattern) == chosen.arrange(pattern)
        ] or layouts
    for lengths, (layout, given) in itertools.product(_lengths(operator), layouts):
        dimensions = _dimensions(pattern, lengths)
        given = given | {theirs: lengths[axis][0] for axis, theirs in attributes.sizes.items()}
        if attributes.begin:
            given[attributes.begin] = dimensions.index((pattern.items[-1], 0))
        if attributes.position:
            for moved, order in _moves(operator, dimensions):
                yield Placement(layout, lengths, given | moved, order)
        else:
            yield Placement(layout, lengths, given)


def _lengths(operator: Operator) -> Iterator[dict[str, Shape]]:
    """Neighbouring dimensions differ in length, so that a wrong axis cannot pass."""
    layer, attributes = operator.layer, operator.attributes
    fixed = {
        axis: size
        for axis, size in layer.options.sizes.items()
        if axis not in attributes.sizes or axis in layer.given
    }
    runs = [axis for axis in layer.signature.axes if is_run(axis) and axis not in fixed]
    # Without an attribute to say so, a named run may be meant to have one dimension only.
    is_free = attributes.begin or (attributes.position and attributes.position[0].type in LISTS)
    rest = range(1 if attributes.begin else 0, 4 if len(runs) == 1 else 3)
    if operator.entry.name == "instance_norm_grad":
        rest = range(1, 4)
    for widths in itertools.product(
        *(rest if run == "..." else (1, 2) if is_free else (1,) for run in runs)
    ):
        cycle, counts = itertools.cycle(_LENGTHS), dict(zip(runs, widths, strict=True))
        yield {
            axis: fixed.get(axis) or tuple(itertools.islice(cycle, counts.get(axis, 1)))
            for axis in layer.signature.axes
        }


def _moves(
    operator: Operator, dimensions: list[Dimension]
) -> Iterator[tuple[dict[str, Attribute], list[Dimension]]]:
    assert operator.attributes.position
    parameter, item = operator.attributes.position
    moved, others = (
        [each for each in dimensions if (each[0] == item) == wanted] for wanted in (True, False)
    )
    for places in itertools.combinations(range(len(dimensions)), len(moved)):
        order = list(others)
        for place, each in zip(places, moved, strict=True):
            order.insert(place, each)
        for counted in (places, tuple(place - len(dimensions) for place in places)):
            yield {parameter.name: counted if parameter.type in LISTS else counted[0]}, order
