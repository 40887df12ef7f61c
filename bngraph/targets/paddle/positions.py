"""Where each of a rule's axes lies among a tensor's dimensions, given an operator's attributes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import sympy

from bngraph.errors import OptionError
from bngraph.graph.patterns import Item, Layout, Pattern, is_run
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
from bngraph.targets.names import Namer, axis_word
from bngraph.targets.paddle.attributes import LISTS, Attributes
from bngraph.targets.paddle.syntax import LOGIC, Definitions, conditional


@dataclass(frozen=True)
class Holder:
    """A tensor argument whose dimensions are those of a pattern."""

    name: str
    pattern: Pattern
    optional: bool

    def member(self, call: str) -> str:
        return f"{self.name}{'->' if self.optional else '.'}{call}"


def can_move(signature: Signature, frames: Sequence[Frame], moved: Item) -> bool:
    """Whether an attribute may move an item at run time: then no tensor needs a transpose."""
    items = signature.first.pattern.items
    is_ordered = all(
        f.is_ordered(each.pattern) for f in frames for each in signature.inputs.values()
    )
    is_simple = all(len(item) == 1 for item in items[items.index(moved) + 1 :])
    return is_ordered and is_simple and set(signature.axes) == set(signature.first.pattern.axes)


def both_layouts(signature: Signature) -> list[Frame]:
    layouts = (Layout("NCHW"), *filter(None, [channels_last(signature)]))
    return [Frame(signature, layout) for layout in layouts]


class Positions:
    """`reference` has the first input's shape. `names` has the attributes' identifiers."""

    def __init__(
        self,
        layer: Layer,
        attributes: Attributes,
        holders: Sequence[Holder],
        names: Mapping[str, str],
        namer: Namer,
    ) -> None:
        signature, layout = layer.signature, layer.options.layout
        self.signature, self.attributes = signature, attributes
        self.reference, self.holders, self._names, self._namer = holders[0], holders, names, namer
        self.frames = both_layouts(signature) if attributes.layout else [Frame(signature, layout)]
        self.frame, self.definitions = self.frames[0], Definitions()
        self.is_movable = len(self.frames) > 1 or attributes.position is not None
        self._check_attributes()
        is_direct = self.frame.is_direct(signature.first.pattern)
        self.x_rank = sympy.Symbol("rank" if is_direct else "x_rank")
        self._define(str(self.x_rank), f"{self.reference.name}.dims().size()")
        if attributes.layout:
            is_last = f"{names[attributes.layout]}.back() == 'C'"
            self.definitions["channels_last"] = [f"const bool channels_last = {is_last};"]
        self.widths = self._widths()
        self.rank = width_of([(axis,) for axis in self.frame.order], self.widths)
        if not is_direct:
            self._define("rank", index_text(self.rank))
        own = [axis for axis in signature.first.pattern.axes if axis in self.widths]
        placed = attributes.position[1] if attributes.position else ()
        # The one run whose dimensions are simply those that no other axis has.
        self.rest = next(
            (a for a in sorted(own, key=lambda a: a != "...") if a not in placed), None
        )
        self._spans = {
            axis: self._span(axis) for axis in self._placing_order() if axis != self.rest
        }

    def _check_attributes(self) -> None:
        attributes, pattern = self.attributes, self.signature.first.pattern
        name, fits = attributes.layout, True
        if name and len(self.frames) > 1:
            fits = can_move(self.signature, self.frames, pattern.items[1]) and not is_run(
                pattern.items[1][0]
            )
        if attributes.position:
            (parameter, item), others = (
                attributes.position,
                [i for i in pattern.items if i != attributes.position[1]],
            )
            is_set = parameter.type in LISTS or attributes.all_axes
            is_plain = (
                all(len(other) == 1 for other in others) and sum(is_run(o[0]) for o in others) <= 1
            )
            fits = (
                is_plain
                and can_move(self.signature, self.frames, item)
                and not (name or attributes.begin)
            )
            name, fits = (
                parameter.name,
                fits and not (is_set and (len(others), len(item)) != (1, 1)),
            )
        if not fits:
            raise OptionError(
                f"the attribute {name} would reorder the axes '{pattern}' in a way that the rule's "
                f"other patterns cannot follow: use --bind {name}=none and one fixed --layout"
            )

    def _define(self, name: str, text: str) -> str:
        self.definitions[name] = [f"const int64_t {name} = {text};"]
        return name

    def _from_the_start(self, attribute: str) -> str:
        return conditional(f"{attribute} < 0", f"{attribute} + {self.x_rank}", attribute)

    def _widths(self) -> dict[str, Index]:
        attributes, items = self.attributes, self.frame.arrange(self.signature.first.pattern).items
        known: dict[str, Index] = {}
        if attributes.begin:
            name = self._namer.fresh(f"{axis_word(items[-1][0])}_begin")
            self._define(name, self._from_the_start(self._names[attributes.begin]))
            known[items[-1][0]] = self.x_rank - sympy.Symbol(name)
        elif attributes.position and len(item := attributes.position[1]) == 1:
            is_set = attributes.position[0].type in LISTS or attributes.all_axes
            if is_set or is_run(item[0]):
                known[item[0]] = sympy.Dummy() if is_set else sympy.S.One
        placed = (
            (items[-1],)
            if attributes.begin
            else attributes.position[1:]
            if attributes.position
            else ()
        )
        others = [item for item in items if item not in placed]
        if placed and len(others) == 1 and len(others[0]) == 1:
            # With such an attribute the operator takes any rank, even if the pattern is "n d".
            known[others[0][0]] = self.x_rank - width_of(placed, known)
        arrays = {
            each.name: Shaped(
                self.frame.arrange(each.pattern).items,
                self.x_rank
                if each is self.reference
                else sympy.Symbol(each.member("dims().size()")),
                each.optional,
            )
            for each in self.holders
        }
        return solve_widths(arrays, known, self._uncertain_width)

    def _uncertain_width(self, run: str, implied: dict[str, Index]) -> Index:
        text = "1"
        for name, width in reversed(implied.items()):
            text = conditional(name, index_text(width), text)
        return sympy.Symbol(self._define(self._namer.fresh(f"{axis_word(run)}_rank"), text))

    def _placing_order(self) -> list[str]:
        placed = self.attributes.position[1] if self.attributes.position else ()
        return sorted(self.frame.order, key=lambda axis: axis not in placed)

    def _span(self, axis: str) -> tuple[str, str]:
        """Where an axis starts and ends, as short expressions."""
        word = axis_word(axis)
        if self.attributes.position:
            start = self._moved_start(axis)
            return start, f"{start} + 1"
        starts, ends = zip(
            *(span_of(axis, frame.order, self.widths) for frame in self.frames), strict=True
        )
        if axis not in self.widths:
            return self.choose(f"{word}_axis", starts), ""
        end = "" if all(each == self.rank for each in ends) else self.choose(f"{word}_end", ends)
        return self.choose(f"{word}_begin", starts), end

    def choose(self, name: str, indices: Sequence[Index]) -> str:
        """A number or variable for an index that each layout gives its own value."""
        first, last = index_text(indices[0]), index_text(indices[-1])
        if first == last and (first.isdigit() or first.isidentifier()):
            return first
        return self._define(
            self._namer.fresh(name),
            first if first == last else conditional("channels_last", last, first),
        )

    def _moved_start(self, axis: str) -> str:
        assert self.attributes.position
        parameter, item = self.attributes.position
        attribute, name = self._names[parameter.name], self._namer.fresh(f"{axis_word(axis)}_axis")
        attribute += ".to<int64_t>()" * parameter.type.startswith("Scalar")
        if axis == item[0]:
            self._moved = name
            if parameter.type in LISTS or self.attributes.all_axes:
                self._moved = self._define_set(axis, attribute, parameter.type)
                return self._moved
            return self._define(name, self._from_the_start(attribute))
        if axis in item:
            return self._define(name, f"{self._moved} + {item.index(axis)}")
        others = tuple(other for other in self.frame.order if other not in item)
        start = span_of(axis, others, self.widths)[0]
        test = f"{index_text(start)} < {self._moved}"
        return self._define(
            name, conditional(test, index_text(start), index_text(start + len(item)))
        )

    def _define_set(self, axis: str, attribute: str, kind: str) -> str:
        name = self._namer.fresh(f"is_{axis_word(axis)}")
        flag = self._names[self.attributes.all_axes] if self.attributes.all_axes else ""
        listed = (
            f"{attribute}.GetData()"
            if kind == "IntArray"
            else attribute
            if kind in LISTS
            else f"{{{attribute}}}"
        )
        self.definitions[name] = [
            f"std::vector<bool> {name}(rank, {LOGIC.any_of([flag, f'{listed}.empty()' * (kind in LISTS)])});",
            f"for (int64_t i : {listed}) {{",
            f"  if (rank > 0) {name}[i < 0 ? i + rank : i] = true;",
            "}",
        ]
        return name

    def start(self, axis: str) -> str:
        if axis == self.rest:
            starts = [span_of(axis, frame.order, self.widths)[0] for frame in self.frames]
            return index_text(starts[0])
        return self._spans[axis][0]

    def is_single(self, axis: str) -> bool:
        return axis not in self.widths or self.widths[axis] == 1

    def has(self, axes: Sequence[str]) -> str:
        """The test for whether dimension `i` belongs to one of `axes`."""
        if self.rest in axes:
            others = [axis for axis in self.frame.order if axis not in axes]
            return LOGIC.all_of(self._test(axis, False) for axis in others)
        return LOGIC.any_of(self._test(axis, True) for axis in axes)

    def _test(self, axis: str, inside: bool) -> str:
        start, end = self._spans[axis]
        if self.is_single(axis):
            return f"i {'==' if inside else '!='} {start}"
        if self.attributes.position:
            return f"{'!' * (not inside)}{start}[i]"
        after, before, join = (">=", "<", LOGIC.all_of) if inside else ("<", ">=", LOGIC.any_of)
        tests = [f"i {after} {start}" * (start != "0" or not end), f"i {before} {end}" * bool(end)]
        return join(tests)
