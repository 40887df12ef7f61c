"""Where each of a rule's axes lies among a tensor's dimensions, given an operator's attributes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import sympy

from bngraph.codegen.names import Namer, axis_word
from bngraph.errors import OptionError
from bngraph.graph.patterns import Item, Layout, Pattern, is_run_item
from bngraph.graph.signature import Signature
from bngraph.targets.frame import (
    Frame,
    Index,
    Shaped,
    channels_last,
    index_text,
    solve_widths,
    span_of,
    width_of,
)
from bngraph.targets.layer import Layer
from bngraph.targets.paddle.schema.attributes import Attributes, Position
from bngraph.targets.paddle.syntax import LOGIC, Definitions, conditional


@dataclass(frozen=True)
class Holder:
    """A tensor argument whose dimensions are those of a pattern."""

    name: str
    pattern: Pattern
    optional: bool

    def member(self, call: str) -> str:
        return f"{self.name}{'->' if self.optional else '.'}{call}"


def both_layouts(signature: Signature) -> list[Frame]:
    layouts = (Layout("NCHW"), *filter(None, [channels_last(signature)]))
    return [Frame(signature, layout) for layout in layouts]


def can_move(signature: Signature, frames: Sequence[Frame], moved: Item) -> bool:
    """Whether an attribute may move an item at run time: then no tensor needs a transpose."""
    first, patterns = signature.first.pattern, [e.pattern for e in signature.inputs.values()]
    is_ordered = all(frame.is_ordered(pattern) for frame in frames for pattern in patterns)
    is_simple = all(len(item) == 1 for item in first.items[first.items.index(moved) + 1 :])
    return is_ordered and is_simple and set(signature.axes) == set(first.axes)


def can_follow_layout(signature: Signature) -> bool:
    frames = both_layouts(signature)
    if len(frames) == 1:
        return True
    moved = signature.first.pattern.items[1]
    return not is_run_item(moved) and can_move(signature, frames, moved)


def _can_follow_position(frame: Frame, position: Position) -> bool:
    others = [item for item in frame.signature.first.pattern.items if item != position.item]
    if position.is_set and (len(others), len(position.item)) != (1, 1):
        return False
    are_plain = all(len(item) == 1 for item in others) and sum(map(is_run_item, others)) <= 1
    return are_plain and can_move(frame.signature, [frame], position.item)


class Positions:
    """The first of `holders` has the first input's shape. `names` has the entry's identifiers."""

    def __init__(
        self,
        layer: Layer,
        attributes: Attributes,
        holders: Sequence[Holder],
        names: Mapping[str, str],
        namer: Namer,
    ) -> None:
        self.signature, self.reference, self.holders = layer.signature, holders[0], holders
        self._layer, self._attributes, self._names, self._namer = layer, attributes, names, namer
        fixed = [Frame(self.signature, layer.options.layout)]
        self.frames = both_layouts(self.signature) if attributes.layout else fixed
        self.frame, self.definitions = self.frames[0], Definitions()
        self.is_movable = len(self.frames) > 1 or attributes.position is not None
        self._check_attributes()
        is_direct = self.frame.is_direct(self.signature.first.pattern)
        self._x_rank = sympy.Symbol("rank" if is_direct else "x_rank")
        self._define(str(self._x_rank), f"{self.reference.name}.dims().size()")
        self.widths = self._widths()
        self._rank = width_of([(axis,) for axis in self.frame.order], self.widths)
        if not is_direct:
            self._define("rank", index_text(self._rank))
        if attributes.layout:
            is_last = f"{names[attributes.layout]}.back() == 'C'"
            self.definitions["channels_last"] = [f"const bool channels_last = {is_last};"]
        moved = attributes.position.item if attributes.position else ()
        runs = [a for a in self.signature.first.pattern.axes if a in self.widths and a not in moved]
        # The one run whose dimensions are simply those that no other axis has.
        self.rest = "..." if "..." in runs else next(iter(runs), None)
        # The axis whose dimensions an attribute lists. Its `start` is that list.
        self.listed = moved[0] if attributes.position and attributes.position.is_set else None
        self._spans: dict[str, tuple[str, str]] = {}
        for axis in dict.fromkeys((*moved, *self.frame.order)):
            if axis != self.rest:
                self._spans[axis] = self._span(axis)

    def _check_attributes(self) -> None:
        layout, position = self._attributes.layout, self._attributes.position
        if position:
            is_alone = not (layout or self._attributes.begin)
            name, fits = (
                position.parameter.name,
                is_alone and _can_follow_position(self.frame, position),
            )
        else:
            name, fits = layout or "", not layout or can_follow_layout(self.signature)
        if not fits:
            raise OptionError(
                f"the attribute {name} would reorder the axes '{self.signature.first.pattern}' in "
                f"a way that this rule cannot follow: use --bind {name}=none and a fixed --layout"
            )

    def _define(self, name: str, text: str) -> str:
        self.definitions[name] = [f"const int64_t {name} = {text};"]
        return name

    def _fresh(self, form: str, axis: str) -> str:
        return self._namer.fresh(form.format(axis_word(axis)))

    def _from_the_start(self, attribute: str) -> str:
        return conditional(f"{attribute} < 0", f"{attribute} + {self._x_rank}", attribute)

    def _widths(self) -> dict[str, Index]:
        items = self.frame.arrange(self.signature.first.pattern).items
        placed, known = self._placed_widths(items[-1] if items else ())
        others = [item for item in items if item != placed]
        if placed and len(others) == 1 and len(others[0]) == 1:
            # With such an attribute the operator takes any rank, even if the pattern is "n d".
            known[others[0][0]] = self._x_rank - width_of([placed], known)
        arrays = {}
        for each in self.holders:
            rank = (
                self._x_rank
                if each is self.reference
                else sympy.Symbol(each.member("dims().size()"))
            )
            arrays[each.name] = Shaped(self.frame.arrange(each.pattern).items, rank, each.optional)
        return solve_widths(arrays, known, self._uncertain_width)

    def _placed_widths(self, last: Item) -> tuple[Item, dict[str, Index]]:
        """The item that an attribute places, and its width if that makes it a run."""
        begin, position = self._attributes.begin, self._attributes.position
        if begin:
            start = self._from_the_start(self._names[begin])
            name = self._define(self._fresh("{}_begin", last[0]), start)
            return last, {last[0]: self._x_rank - sympy.Symbol(name)}
        if position and (position.is_set or is_run_item(position.item)):
            width = sympy.Dummy() if position.is_set else sympy.S.One
            return position.item, {position.item[0]: width}
        return position.item if position else (), {}

    def _uncertain_width(self, run: str, implied: dict[str, Index]) -> Index:
        text = str(len(self._layer.options.sizes.get(run, (1,))))
        for name, width in reversed(implied.items()):
            text = conditional(name, index_text(width), text)
        return sympy.Symbol(self._define(self._fresh("{}_rank", run), text))

    def _span(self, axis: str) -> tuple[str, str]:
        """Where an axis starts and, if it is a run that stops short of the last, where it ends."""
        if position := self._attributes.position:
            return self._moved_start(axis, position), ""
        spans = [span_of(axis, frame.order, self.widths) for frame in self.frames]
        starts, ends = zip(*spans, strict=True)
        if axis not in self.widths:
            return self._by_layout("{}_axis", axis, starts), ""
        start = self._by_layout("{}_begin", axis, starts)
        return start, "" if set(ends) == {self._rank} else self._by_layout("{}_end", axis, ends)

    def _by_layout(self, form: str, axis: str, indices: Sequence[Index]) -> str:
        """A number or variable for an index that each layout gives its own value."""
        first, last = index_text(indices[0]), index_text(indices[-1])
        if first == last and (first.isdigit() or first.isidentifier()):
            return first
        text = first if first == last else conditional("channels_last", last, first)
        return self._define(self._fresh(form, axis), text)

    def _moved_start(self, axis: str, position: Position) -> str:
        item, attribute = position.item, self._names[position.parameter.name]
        attribute += ".to<int64_t>()" * position.parameter.type.startswith("Scalar")
        if position.is_set:
            return self._define_set(axis, attribute, position)
        if axis == item[0]:
            text = self._from_the_start(attribute)
        elif axis in item:
            text = f"{self.start(item[0])} + {item.index(axis)}"
        else:
            others = tuple(other for other in self.frame.order if other not in item)
            start = span_of(axis, others, self.widths)[0]
            before, after = index_text(start), index_text(start + len(item))
            text = conditional(f"{before} < {self.start(item[0])}", before, after)
        return self._define(self._fresh("{}_axis", axis), text)

    def _define_set(self, axis: str, attribute: str, position: Position) -> str:
        name = self._fresh("{}_axes", axis)
        listed = attribute if position.is_list else f"{{{attribute}}}"
        is_all = self._names[position.all_axes] if position.all_axes else "false"
        self.definitions[name] = [f"const auto {name} = ListedAxes(rank, {listed}, {is_all});"]
        return name

    def start(self, axis: str) -> str:
        return self._spans[axis][0]

    def is_single(self, axis: str) -> bool:
        return axis not in self.widths or self.widths[axis] == 1

    def has(self, axes: Sequence[str]) -> str:
        """The test for whether dimension `i` belongs to one of `axes`."""
        if self.rest in axes:
            others = [axis for axis in self.frame.order if axis not in axes]
            return LOGIC.all_of(self._test(axis, inside=False) for axis in others)
        return LOGIC.any_of(self._test(axis, inside=True) for axis in axes)

    def _test(self, axis: str, inside: bool) -> str:
        start, end = self._spans[axis]
        if self.is_single(axis):
            return f"i {'==' if inside else '!='} {start}"
        after, before, join = (">=", "<", LOGIC.all_of) if inside else ("<", ">=", LOGIC.any_of)
        tests = [f"i {after} {start}" * (start != "0" or not end), f"i {before} {end}" * bool(end)]
        return join(tests)
