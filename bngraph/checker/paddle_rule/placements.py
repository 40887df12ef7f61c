"""The ranks, layouts and axis attributes at which a rule is tried."""

import itertools
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

from bngraph.checker.paddle_rule.library import AttributeValue
from bngraph.graph.binding import Shape
from bngraph.graph.patterns import Item, Layout, Pattern, is_run, is_run_item
from bngraph.targets.paddle.positions import both_layouts
from bngraph.targets.paddle.schema.attributes import Position
from bngraph.targets.paddle.schema.operator import Operator

# One dimension of an array: its item, and its place within that if it is a run.
Dimension = tuple[Item, int]

_LENGTHS = (3, 4, 2, 5)
# Above this rank, the lengths are shorter and a list has one axis, two or all.
_LOW_RANK = 4


@dataclass(frozen=True)
class PaddleShapes:
    """`order` has the first input's dimensions, if an attribute moves some of them."""

    layout: Layout
    lengths: Mapping[str, Shape]
    attributes: Mapping[str, AttributeValue]
    order: list[Dimension] = field(default_factory=list)


def _dimensions(pattern: Pattern, lengths: Mapping[str, Shape]) -> list[Dimension]:
    return [
        (item, i)
        for item in pattern.items
        for i in range(len(lengths[item[0]]) if is_run_item(item) else 1)
    ]


def usual_ranks(operator: Operator) -> set[int]:
    pattern = operator.layer.signature.first.pattern
    return {len(_dimensions(pattern, lengths)) for lengths in _lengths(operator, None)}


def placements(operator: Operator, ranks: Collection[int] | None) -> Iterator[PaddleShapes]:
    """All at these ranks, or without them a few at the usual ones."""
    layer, attributes = operator.layer, operator.attributes
    pattern, chosen = layer.signature.first.pattern, layer.options.layout
    layouts: list[tuple[Layout, dict[str, AttributeValue]]] = [(chosen, {})]
    if attributes.layout:
        frames = both_layouts(layer.signature)
        layouts = [
            (frame.layout, {attributes.layout: name})
            for frame, name in ((frames[0], "NCHW"), (frames[-1], "NHWC"))
            if "layout" not in layer.given or frame.arrange(pattern) == chosen.arrange(pattern)
        ] or layouts
    for lengths, (layout, given) in itertools.product(_lengths(operator, ranks), layouts):
        dimensions = _dimensions(pattern, lengths)
        given = given | {theirs: lengths[axis][0] for axis, theirs in attributes.sizes.items()}
        if attributes.begin:
            given[attributes.begin] = dimensions.index((pattern.items[-1], 0))
        if position := attributes.position:
            for values, order in _moves(operator, position, dimensions, ranks is not None):
                yield PaddleShapes(layout, lengths, given | values, order)
        else:
            yield PaddleShapes(layout, lengths, given)


def _lengths(operator: Operator, ranks: Collection[int] | None) -> Iterator[dict[str, Shape]]:
    """Neighbouring dimensions differ in length, so that a wrong axis cannot pass."""
    layer, passed = operator.layer, operator.attributes.sizes
    fixed = {k: v for k, v in layer.options.sizes.items() if k not in passed or k in layer.given}
    runs = [axis for axis in layer.signature.axes if is_run(axis) and axis not in fixed]
    pattern, position = layer.signature.first.pattern, operator.attributes.position
    choices = [_widths(operator, run, len(runs)) for run in runs]
    if ranks is not None:
        choices = [range(e.start, max(ranks) + 1) if len(e) > 1 else e for e in choices]
    for widths in itertools.product(*choices):
        counts = dict(zip(runs, widths, strict=True))
        rank = len(_dimensions(pattern, {**fixed, **{k: (1,) * n for k, n in counts.items()}}))
        listed = counts.get(position.item[0], 1) if position else 1
        if (ranks is not None and rank not in ranks) or (rank > _LOW_RANK and 2 < listed < rank):
            continue
        cycle = itertools.cycle(_LENGTHS if rank <= _LOW_RANK + 1 else (3, 2))
        yield {
            axis: fixed.get(axis) or tuple(itertools.islice(cycle, counts.get(axis, 1)))
            for axis in layer.signature.axes
        }


def _widths(operator: Operator, run: str, runs: int) -> range:
    begin, position = operator.attributes.begin, operator.attributes.position
    if run == "...":
        # Paddle's layer norm and instance norm never leave this run empty.
        fewest = 1 if begin or operator.entry.name == "instance_norm_grad" else 0
        return range(fewest, 4 if runs == 1 else 3)
    # Without an attribute to say otherwise, a named run may be meant to have one dimension.
    if position and position.is_set and position.item == (run,):
        return range(3)
    return range(1, 3 if begin else 2)


def _moves(
    operator: Operator, position: Position, dimensions: list[Dimension], mixes_signs: bool
) -> Iterator[tuple[dict[str, AttributeValue], list[Dimension]]]:
    """Each way for the attributes to name the item's dimensions, and the order that it means."""
    name, flag, forward = position.parameter.name, position.all_axes, operator.entry.forward
    moved = [each for each in dimensions if each[0] == position.item]
    unflagged: dict[str, AttributeValue] = {flag: False} if flag else {}
    is_nameable = len(moved) == 1 or (position.is_list and moved)
    for places in itertools.combinations(range(len(dimensions)), len(moved)) if is_nameable else ():
        order = [each for each in dimensions if each not in moved]
        for place, each in zip(places, moved, strict=True):
            order.insert(place, each)
        from_the_end = tuple(place - len(dimensions) for place in places)
        ways = [places, from_the_end, places[::-1]]
        if mixes_signs:
            # These two defeat a sort that comes before the negative axes are counted forward.
            ways += [places[:1] + from_the_end[1:], from_the_end[:0:-1] + places[:1]]
        for counted in dict.fromkeys(ways):
            yield unflagged | {name: counted if position.is_list else counted[0]}, order
    if moved == dimensions and position.is_list:
        yield unflagged | {name: ()}, dimensions
    if moved == dimensions and flag:
        # Where the forward lacks `reduce_all`, that can only repeat what the axes say.
        names = [each.name for each in forward.parameters] if forward else []
        overrides = flag != "reduce_all" or flag in names
        listed = tuple(range(len(moved)))[: 1 if overrides else None]
        yield {flag: True, name: listed if position.is_list else -1}, dimensions
