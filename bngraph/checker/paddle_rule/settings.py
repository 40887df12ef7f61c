"""The ways in which an operator can be called, each with its arguments as nodes."""

import itertools
import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from bngraph.checker.paddle_rule.library import AttributeValue
from bngraph.checker.paddle_rule.matching import Match
from bngraph.checker.paddle_rule.placements import PaddleShapes, placements
from bngraph.checker.reference import Reference, reference_at, spelled_dims, spelled_sizes, stretch
from bngraph.frontends.axes import Dim, Dims, Sizes, Value, flat, split_axes
from bngraph.graph.node import INFINITY, Node, input_node, substitute, walk
from bngraph.graph.patterns import Pattern, is_run, is_run_item
from bngraph.targets.frame import pattern_of
from bngraph.targets.layer import Layer
from bngraph.targets.paddle.catalogue import CATALOGUE, listed_for
from bngraph.targets.paddle.schema.attributes import INTEGERS, LISTS
from bngraph.targets.paddle.schema.builtin import FLAT_TENSORS
from bngraph.targets.paddle.schema.entry import Parameter
from bngraph.targets.saving import statistics_among

# The name of what a tensor holds if Paddle gives it a shape and no data.
UNSET = "unset data"


@dataclass(frozen=True, eq=False)
class CallSetting:
    """Names are the entry's. `varied` has the attributes that differ from one to another."""

    reference: Reference
    sizes: Sizes
    # The axes for which a proof is to hold at one length only.
    pinned: Sizes
    # Those of the first input, before it is broadcast.
    dims: Dims
    order: tuple[str, ...]
    tensors: Mapping[str, Value | None]
    floats: Mapping[str, Node]
    attributes: Mapping[str, AttributeValue]
    varied: Mapping[str, AttributeValue]
    absent: tuple[str, ...]
    # For each output that can be asked for: the rule's input, and its dimensions.
    gradients: Mapping[str, tuple[str, Dims]]
    # The tensors that stay in float32 beside half inputs, and those that may be broadcast.
    statistics: frozenset[str]
    broadcasting: frozenset[str]
    # What sets it apart from the usual ones, as phrases with their values.
    facts: Mapping[str, str] = field(default_factory=dict)
    # The tensors that may be static where the first input is dynamic.
    weights: frozenset[str] = frozenset()
    # The open interval in which each of the rule's floats lies, if a test has narrowed it.
    spans: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    # An attribute that repeats the shape of the result, as that of `expand` does.
    shape_attribute: str | None = None

    def asides(self) -> list[str]:
        """The intervals that leave out a float's default, which a proof may do without."""
        return [
            f"{low:g} < {name} < {high:g}".removeprefix("-inf < ").removesuffix(" < inf")
            for name, (low, high) in self.spans.items()
            if not low <= self.reference.sources[name].nominal <= high
        ]

    def infinite_floats(self) -> list[tuple[str, float]]:
        """Those that the forward sets apart. A proof with a symbol holds for finite values."""
        tests = [walk([e]) for e in self.reference.forward if e.boolean and not e.axes]
        tested = {node for nodes in tests if INFINITY in nodes for node in nodes}
        names = [node.attr for node in self.floats.values() if node in tested]
        return list(itertools.product(names, (math.inf, -math.inf)))

    def span(self, name: str) -> tuple[float, float]:
        is_epsilon = self.reference.sources[name].node in self.reference.epsilons
        return self.spans.get(name, (0 if is_epsilon else -math.inf, math.inf))

    def with_span(self, name: str, low: float, high: float) -> "CallSetting":
        theirs = next(k for k, node in self.floats.items() if node.attr == name)
        sides = [f"above {low:g}"] * (low > -math.inf) + [f"below {high:g}"] * (high < math.inf)
        facts = {**self.facts, f"{theirs} is {{}}": " and ".join(sides)}
        return replace(self, spans={**self.spans, name: (low, high)}, facts=facts)

    def with_one(self, axis: str) -> "CallSetting":
        """Where an axis has length 1, and so is gone from every node."""

        def without(dims: Dims) -> Dims:
            return tuple(tuple(each for each in dim if each != axis) for dim in dims)

        image = split_axes([each.node for each in self.tensors.values() if each], {axis: ()})
        return replace(
            self,
            sizes={**self.sizes, axis: 1},
            pinned={**self.pinned, axis: 1},
            tensors={
                k: v and Value(image[v.node], without(v.dims)) for k, v in self.tensors.items()
            },
            gradients={k: (name, without(dims)) for k, (name, dims) in self.gradients.items()},
            facts={**self.facts, "{} extent is 1": "some"},
        )

    def with_float(self, name: str, value: float) -> "CallSetting":
        """Where one of the rule's floats has this value, and so is no symbol."""
        theirs = next(k for k, node in self.floats.items() if node.attr == name)
        fixed = {**self.reference.fixed_floats, name: value}
        reference = replace(self.reference, fixed_floats=fixed)
        # They have the float as a symbol still, and are slow to derive again.
        vars(reference)["gradients"] = self.reference.gradients
        return replace(
            self,
            reference=reference,
            floats={k: node for k, node in self.floats.items() if k != theirs},
            attributes={**self.attributes, theirs: value},
            spans={k: span for k, span in self.spans.items() if k != name},
            facts={**self.facts, f"{theirs} is {{}}": f"{value:g}"},
        )


def call_settings(
    match: Match, options: Mapping[str, Any], ranks: Collection[int] | None = None
) -> Iterator[CallSetting]:
    """With `ranks`, all that a proof at those needs. Without, fewer, which is enough for tests."""
    operator, layer = match.operator, match.operator.layer
    cotangents = [k for k, meaning in operator.meanings.items() if meaning.kind == "cotangent"]
    tensors = [*map(operator.tensor_of, layer.with_role("param")), *cotangents]
    optional = tuple(name for name in tensors if name and name in match.optional)
    counts = range(len(optional) + 1)
    absences = [each for count in counts for each in itertools.combinations(optional, count)]
    can_keep = any(each.name == "keepdim" for each in operator.entry.attributes)
    modes = range(len(layer.settings))
    for placement, mode in itertools.product(placements(operator, ranks), modes):
        if any(options.get(name, value) != value for name, value in layer.settings[mode].items()):
            continue
        builder = _Builder(match, placement, mode)
        for stretched, keeps, absent in itertools.product(
            builder.stretchings(ranks is not None), (False, True)[: 1 + can_keep], absences
        ):
            if builder.reference.allows(builder.sizes) and not set(cotangents) <= set(absent):
                yield builder.setting(stretched, {"keepdim": keeps} if can_keep else {}, absent)


class _Builder:
    def __init__(self, match: Match, placement: PaddleShapes, mode: int) -> None:
        self.match, self.placement, self.mode = match, placement, mode
        self.operator, self.layer = match.operator, match.operator.layer
        self.trace, self.signature = self.layer.traces[mode], self.layer.signature
        ranks = {axis: len(each) for axis, each in placement.lengths.items() if is_run(axis)}
        options = replace(self.layer.options, layout=placement.layout)
        self.reference = reference_at(self.layer.rule, self.trace, options, ranks)
        self.runs = {axis: self.reference.lengths[axis.removeprefix("*")] for axis in ranks}
        sizes = spelled_sizes(placement.lengths, self.runs)
        self.sizes = {axis: sizes[axis] for axis in self.reference.axes}
        self.dims = self._dims(self.signature.first.pattern)

    def stretchings(self, is_for_proof: bool) -> Iterator[dict[str, Dims]]:
        """Ways to broadcast one input, which are all up to rank 3; and two against each other."""
        yield {}
        names = self.signature.broadcasting
        dims = self._dims(self.signature.inputs[names[0]].pattern) if names else ()
        if len(names) < 2 or (len(dims) > 2 and not is_for_proof):
            return
        padded = list(itertools.product(*((dim, ()) for dim in dims)))
        ways = dict.fromkeys(each[start:] for each in padded for start in range(len(dims) + 1))
        if len(dims) > 3:
            alone = [each for each in padded if sum(map(bool, each)) == 1]
            ways = dict.fromkeys([*(dims[start:] for start in range(len(dims) + 1)), *alone])
        yield from ({name: way} for name in names for way in ways if way != dims)
        if len(dims) == 2:
            column, rows = (dims[0], ()), [(dims[1],), ((), dims[1])][: 1 + is_for_proof]
            for first, second in (names[:2], names[1::-1])[: 1 + is_for_proof]:
                yield from ({first: column, second: row} for row in rows)

    def _dims(self, pattern: Pattern) -> Dims:
        dims = spelled_dims(self.placement.layout.arrange(pattern), self.runs)
        order: list[Dim] = [
            (self.runs[item[0]][i],) if is_run_item(item) else item
            for item, i in self.placement.order
        ]
        return tuple(sorted(dims, key=order.index)) if order and set(dims) <= set(order) else dims

    def _input_dims(self, name: str, stretched: Mapping[str, Dims]) -> Dims:
        pattern, first = self.signature.inputs[name].pattern, self.signature.first.pattern
        dims = stretched.get(name, self._dims(pattern))
        # With `begin_norm_axis`, Paddle's parameters are flat.
        is_trailing = pattern.items == first.items[-1:] != first.items
        return (flat(dims),) if is_trailing and self.operator.attributes.begin else dims

    def setting(
        self, stretched: Mapping[str, Dims], kept: Mapping[str, bool], absent: tuple[str, ...]
    ) -> CallSetting:
        operator, entry, attributes = self.operator, self.operator.entry, self.operator.attributes
        reference = self.reference
        for name, dims in stretched.items():
            reference = stretch(reference, name, dims)
        swaps = {self.reference.sources[k].node: reference.sources[k].node for k in stretched}
        tensors = {k: self._tensor(k, stretched, any(kept.values())) for k in entry.tensors}
        # In a double grad, what arrives for an input's gradient has that input's shape.
        following = {f"grad_{name}_grad": name for name in self.signature.broadcasting}
        if (listed := listed_for(self.layer.rule)) and listed.shaped_like:
            following[entry.tensors[-1]] = listed.shaped_like
        for theirs, name in following.items():
            if name in stretched and (whole := tensors.get(theirs)):
                reference = stretch(reference, whole.node.attr, stretched[name])
                tensors[theirs] = Value(reference.sources[whole.node.attr].node, stretched[name])
        tensors = {
            name: Value(substitute([value.node], swaps)[0], value.dims)
            if value and name not in absent
            else None
            for name, value in tensors.items()
        }
        meanings, passed = operator.meanings, [each.node for each in tensors.values() if each]
        missing = [meanings[name].name for name in absent if meanings[name].kind == "input"]
        untaken = {k: v for k, v in self.layer.floats.items() if k not in attributes.floats}
        reference = replace(
            reference,
            seeds=[(output, dy) for output, dy in reference.seeds if dy in passed],
            untaken=frozenset([*operator.absent_parameters(), *missing]),
            fixed_floats={name: reference.sources[name].nominal for name in untaken},
        )
        if len(reference.seeds) < len(self.reference.seeds):
            reference = replace(reference, simplified=dict)
        varied = {**attributes.setting(self.layer.settings[self.mode]), **self.placement.attributes}
        fixed = [*reference.fixed_sizes, *attributes.sizes]
        inputs = {name: each.name for name, each in meanings.items() if each.kind == "input"}
        statistics = {
            name
            for name, each in meanings.items()
            if each.kind in ("value", "updated") and each.name not in self.layer.outputs
        }
        weights = frozenset(k for k, v in inputs.items() if v != next(iter(self.signature.inputs)))
        return CallSetting(
            reference,
            self.sizes,
            {axis: length for axis, length in self.sizes.items() if axis in fixed},
            self.dims,
            tuple(each.name for each in entry.arguments),
            tensors,
            {theirs: self.trace.floats[ours] for ours, theirs in attributes.floats.items()},
            {each.name: self._neutral(each) for each in entry.attributes} | varied | dict(kept),
            varied | dict(kept),
            absent,
            {
                pointer: (name, self._input_dims(name, stretched))
                for pointer, name in operator.gradients.items()
                if name and name not in missing
            },
            # Paddle's batch norm takes its parameters in float32 too.
            frozenset(statistics).union(weights if entry.name == "batch_norm_grad" else ()),
            frozenset(filter(None, map(operator.tensor_of, self.signature.broadcasting))),
            {f"{name} is {{}}": "broadcast" for name in stretched},
            weights,
            shape_attribute=next((e.name for e in attributes.unread if e.name == "shape"), None),
        )

    def _tensor(self, name: str, stretched: Mapping[str, Dims], keeps: bool) -> Value | None:
        meaning, entry = self.operator.meanings.get(name), self.operator.entry
        node = meaning and self.operator.node(meaning, self.mode)
        if not meaning or not node:
            return None if name in self.match.optional else Value(input_node(UNSET), ((),))
        node = self._lower_output() or node if name == "out" else node
        spelled, form = split_axes([node], self.runs)[node], self.layer.forms.get(meaning.name)
        if meaning.kind in ("input", "updated"):
            dims = self._input_dims(meaning.name, stretched)
        elif meaning.name in self.layer.outputs and (keeps or (form and form.keepdims)):
            dims = tuple(tuple(a for a in dim if a in spelled.axes) for dim in self.dims)
        else:
            dims = self._dims(pattern_of(self.signature, node.axes))
        if name in entry.no_need_buffer or (meaning.kind == "value" and self._is_left_unset(node)):
            spelled = input_node(UNSET)
        return Value(spelled, (flat(dims),) if name in FLAT_TENSORS.get(entry.name, ()) else dims)

    def _lower_output(self) -> Node | None:
        """In a double grad that gives `out` no gradient, it is still the operator's result."""
        listed = listed_for(self.layer.rule)
        if (
            not listed
            or not listed.name.endswith("_double")
            or "out" in self.operator.gradients.values()
        ):
            return None
        lower = Layer(CATALOGUE[listed.name.removesuffix("_double")].rule, {})
        return next(iter(lower.traces[0].outputs.values()))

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
            number = int if parameter.type in INTEGERS else float
            return text == "true" if parameter.type == "bool" else number(text.removesuffix("f"))
        except ValueError:
            return 0
