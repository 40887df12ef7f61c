"""Writes the class `_Axes`, which turns a rule's named axes into one call's dimensions."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from bngraph.codegen.conditions import Conditions
from bngraph.codegen.names import Namer, axis_word, identifiers_in
from bngraph.codegen.wrapping import indented
from bngraph.graph.node import Axes
from bngraph.graph.patterns import NAMED_LAYOUTS, Item, Layout, Pattern, is_run, is_run_item
from bngraph.targets.frame import Frame, Widths, channels_last, index_text, span_of
from bngraph.targets.layer import Layer
from bngraph.targets.python.sizes import SizeReader, live_lines
from bngraph.targets.python.syntax import (
    docstring,
    function,
    guarded,
    refusal,
    sections,
    tuple_text,
    value_text,
)


class AxesClass:
    """Each method returns the text of an attribute, which the class will then define."""

    def __init__(
        self,
        layer: Layer,
        namer: Namer,
        options: Mapping[str, str],
        conditions: Conditions,
        instance: str,
        shape_of: Callable[[str], str],
    ) -> None:
        signature, layout = layer.signature, layer.options.layout
        self._layer, self._options, self._instance = layer, options, instance
        self._is_fixed = bool(layout.order) and layout.order != layout.declared
        moved = channels_last(signature)
        layouts = [layout] if self._is_fixed else [Layout("NCHW"), *filter(None, [moved])]
        self.frames = [Frame(signature, each) for each in layouts]
        self._namer = namer.scope()
        self._local = {axis: self._axis_name(axis) for axis in signature.axes}
        self._readers = [
            SizeReader(layer, frame, self._namer, self._local, conditions, shape_of)
            for frame in self.frames
        ]
        # Unpacking its shape checks the first input, unless options or a `1` have a say.
        has_ones = () in signature.first.pattern.items
        self.checks_first_input = self._readers[0].is_unpacked and not has_ones
        self._attribute_names = Namer(namer.reserved)
        self._attributes: dict[tuple[str, ...], str] = {}

    def _axis_name(self, axis: str) -> str:
        signature, name = self._layer.signature, axis.removeprefix("*")
        others = (*signature.inputs, *signature.floats, *signature.switches)
        if name in (*others, "..."):
            return self._namer.fresh(axis_word(axis))
        return self._options.get(name) or self._namer[name]

    def _attribute(self, name: str, text: Callable[[Frame, Widths], str]) -> str:
        texts = tuple(
            text(frame, reader.widths)
            for frame, reader in zip(self.frames, self._readers, strict=True)
        )
        if texts not in self._attributes:
            self._attributes[texts] = self._attribute_names.fresh(name)
        return f"{self._instance}.{self._attributes[texts]}"

    def _words(self, axes: Iterable[str]) -> str:
        return "_".join(map(axis_word, self.frames[0].sorted(axes))) or "none"

    def dimensions(self, axes: Axes) -> str:
        return self._attribute(
            f"over_{self._words(axes)}",
            lambda frame, widths: _positions(frame.sorted(axes), frame.order, widths),
        )

    def count(self, axes: Axes) -> str:
        factors = [
            f"math.prod({self._local[axis]})" if is_run(axis) else self._local[axis]
            for axis in self.frames[0].sorted(axes)
        ]
        traces = self._layer.traces
        named = (n for t in traces for n, v in t.named.items() if v.op == "size" and v.attr == axes)
        return self._attribute(
            next(named, f"count_{self._words(axes)}"), lambda *_: " * ".join(factors)
        )

    def broadcast_shape(self, axes: Axes) -> str:
        """The frame's shape, with ones where a value lacks the axis."""

        def text(frame: Frame, _: Widths) -> str:
            return tuple_text(
                self._extent((a,)) if a in axes else self._ones(a) for a in frame.order
            )

        is_full = axes == set(self.frames[0].order)
        return self._attribute("full" if is_full else f"per_{self._words(axes)}", text)

    def shape(self, pattern: Pattern) -> str:
        return self._attribute(
            f"shape_{self._words(pattern.axes)}",
            lambda frame, _: tuple_text(map(self._extent, frame.arrange(pattern).items)),
        )

    def kept_shape(self, axes: Axes) -> str:
        """The first input's shape, with ones where a value lacks the axis."""

        def extent(item: Item) -> str:
            kept = tuple(axis for axis in item if axis in axes)
            return self._ones(item[0]) if item and not kept else self._extent(kept)

        first = self._layer.signature.first.pattern
        return self._attribute(
            f"kept_{self._words(axes)}",
            lambda frame, _: tuple_text(map(extent, frame.arrange(first).items)),
        )

    def transposition(self, pattern: Pattern, into_frame: bool) -> tuple[str, str]:
        """The shape to give an array, and the permutation that then reorders its axes."""

        def orders(frame: Frame) -> tuple[tuple[str, ...], ...]:
            pair = frame.arrange(pattern).axes, frame.sorted(pattern.axes)
            return pair if into_frame else pair[::-1]

        words = "_".join(map(axis_word, pattern.axes))
        shape = self._attribute(
            f"parts_{words}",
            lambda frame, _: tuple_text(self._extent((axis,)) for axis in orders(frame)[0]),
        )
        permutation = self._attribute(
            f"{'from' if into_frame else 'to'}_{words}",
            lambda frame, widths: _positions(orders(frame)[1], orders(frame)[0], widths),
        )
        return shape, permutation

    def _extent(self, item: Item) -> str:
        return "*" * is_run_item(item) + (" * ".join(self._local[axis] for axis in item) or "1")

    def _ones(self, axis: str) -> str:
        return f"*[1] * len({self._local[axis]})" if is_run(axis) else "1"

    def arguments(self, candidates: Iterable[str]) -> list[str]:
        """Those of the identifiers that any attribute could need."""
        texts = (each.text for reader in self._readers for each in reader.definitions)
        read = {self._namer[self._layer.signature.first.name], *identifiers_in(" ".join(texts))}
        return [name for name in candidates if name in read or name == "layout"]

    def lines(self, parameters: Sequence[str]) -> list[str]:
        """Call this last."""
        attributes = [
            [f"self.{name} = {texts[variant]}" for texts, name in self._attributes.items()]
            for variant in range(len(self.frames))
        ]
        shared = [line for line in attributes[0] if line in attributes[-1]]
        variants = [
            live_lines(reader.definitions, own) + [line for line in own if line not in shared]
            for reader, own in zip(self._readers, attributes, strict=True)
        ]
        first = self._namer[self._layer.signature.first.name]
        if len(variants) == 1:
            body = [f"_check_layout(layout, {first})", *variants[0]]
        else:
            body = _either(f"_is_channels_last(layout, {first})", variants[1], variants[0])
        summary = "Where the rule's axes lie in one call's arrays, and their sizes."
        constructor = function("__init__", ["self", *parameters], body, shared)
        return ["class _Axes:", *indented(sections(docstring(summary), constructor))]

    def layout_check(self) -> list[str]:
        patterns = [
            str(frame.arrange(self._layer.signature.first.pattern)) for frame in self.frames
        ]
        known = tuple_text(map(value_text, [None, *patterns]))
        if self._is_fixed:
            message = f"this code was emitted for the layout '{patterns[0]}' alone"
            return function(
                "_check_layout", ["layout", "array"], refusal(f"layout not in {known}", message)
            )
        moves, named = len(patterns) > 1, tuple_text(map(value_text, NAMED_LAYOUTS))
        choices = ", ".join([*NAMED_LAYOUTS, *map(repr, dict.fromkeys(patterns))])
        wrong_rank = 'raise ValueError(f"layout {name} does not fit an array of rank {array.ndim}")'
        by_pattern = f"return layout == {value_text(patterns[-1])}" if moves else "return"
        return function(
            "_is_channels_last" if moves else "_check_layout",
            ["layout", "array"],
            guarded(f"layout in {known}", [by_pattern]),
            ["name = str(layout).upper()"],
            refusal(f"name not in {named}", f"layout must be one of {choices}"),
            guarded("len(name) != array.ndim", [wrong_rank]),
            ['return name[1] != "C"'] * moves,
        )


def _positions(axes: Sequence[str], order: tuple[str, ...], widths: Widths) -> str:
    items = []
    for axis in axes:
        start, end = map(index_text, span_of(axis, order, widths))
        bounds = end if start == "0" else f"{start}, {end}"
        items.append(f"*range({bounds})" if is_run(axis) else start)
    return tuple_text(items)


def _either(test: str, if_true: list[str], if_false: list[str]) -> list[str]:
    """Lines that both start with stay outside the branches."""
    if if_true == if_false:
        return [test, *if_true]
    same = 0
    while if_true[same] == if_false[same] and not if_true[same].startswith("if "):
        same += 1
    return [*if_true[:same], *guarded(test, if_true[same:]), "else:", *indented(if_false[same:])]
