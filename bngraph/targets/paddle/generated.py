"""The signature of an operator for a rule that Paddle does not have."""

import math
import re
from collections.abc import Mapping
from typing import Any

from bngraph.graph.definition import Rule
from bngraph.graph.node import walk
from bngraph.graph.patterns import Item, is_run
from bngraph.targets.frame import channels_last, is_run_item, pattern_of
from bngraph.targets.layer import Layer
from bngraph.targets.paddle.attributes import switch_type
from bngraph.targets.paddle.entry import Entry, Forward, Parameter
from bngraph.targets.paddle.operator import Operator
from bngraph.targets.paddle.positions import both_layouts, can_move
from bngraph.targets.paddle.syntax import cpp_identifier, cpp_namer, value_text

_INFER_META = (
    "UnchangedInferMeta",
    *(f"General{count}GradInferMeta" for count in ("Binary", "Ternary", "Quaternary", "Quinary")),
)


def generated_operator(rule: Rule, options: Mapping[str, Any]) -> Operator:
    layer = Layer(rule, options)
    needed = [list(derivative.results.values()) for derivative in layer.backwards]
    saved = layer.choose_saved(needed)
    read = {
        name
        for trace, roots, own in zip(layer.traces, needed, saved, strict=True)
        for node in set(walk(roots, stop=set(own.values()))) - set(own.values())
        for name in trace.inputs
        if trace.inputs[name] is node
    }
    writer = _EntryWriter(layer, read, list(dict.fromkeys(name for own in saved for name in own)))
    return Operator(rule, options, writer.entry(), writer.bind, saved)


def camel_case(name: str) -> str:
    return name.title().replace("_", "")


class _EntryWriter:
    """`bind` records what each of the entry's names stands for."""

    def __init__(self, layer: Layer, read: set[str], saved: list[str]) -> None:
        self.layer, self.signature, self.read, self.saved = layer, layer.signature, read, saved
        self.namer = cpp_namer()
        self.namer.claim([*self.signature.inputs, *self.signature.switches, *self.signature.floats])
        self.bind: dict[str, str] = {}

    def _named(self, wanted: str, ours: str) -> str:
        name = self.namer.fresh(wanted)
        self.bind[name] = ours
        return name

    def _own(self, name: str) -> str:
        self.bind[self.namer[name]] = name
        return self.namer[name]

    def entry(self) -> Entry:
        layer = self.layer
        inputs = {name: self._own(name) for name in self.signature.inputs}
        attributes = self._attributes()
        is_single = len(layer.outputs) == 1
        outputs = {name: self._named("out" if is_single else name, name) for name in layer.outputs}
        updated = [name for name in inputs if layer.update_modes(name)]
        results = [
            *outputs.values(),
            *(self._named(f"{inputs[name]}_out", name) for name in updated),
        ]
        saved = {
            name: outputs.get(name) or self._named(f"saved_{name}", name) for name in self.saved
        }
        results += [tensor for name, tensor in saved.items() if name not in outputs]
        cotangents = [
            self._named(f"{outputs[y]}_grad", dy)
            for y, dy in zip(outputs, layer.cotangents, strict=True)
        ]
        listed = [
            name
            for name in inputs
            if name in {*layer.differentiable, *self.read} or self._gives_shape(name)
        ]
        tensors = [*(inputs[name] for name in listed), *saved.values(), *cotangents]
        name, graded = (
            cpp_identifier(layer.rule.name),
            [inputs[name] for name in layer.differentiable],
        )
        infer_meta = (*_INFER_META, *[f"{camel_case(name)}GradInferMeta"] * len(graded))[
            len(graded) - 1
        ]
        return Entry(
            f"{name}_grad",
            Forward(
                name,
                (*(Parameter("Tensor", each) for each in inputs.values()), *attributes),
                tuple(results),
            ),
            (
                *(Parameter("Tensor", each) for each in tensors),
                *(Parameter(each.type, each.name) for each in attributes),
            ),
            tuple(self._named(f"{inputs[name]}_grad", name) for name in layer.differentiable),
            tuple(
                inputs[name]
                for name in layer.with_role("param")
                if layer.is_optional(name) and not self._is_only_source(name)
            ),
            tuple(inputs[name] for name in listed if name not in self.read),
            ("infer_meta :", f"  func : {infer_meta}", f"  param : [{', '.join(graded)}]"),
        )

    def _is_only_source(self, name: str) -> bool:
        """Whether it has an axis that no earlier input, and no required one, has."""
        names = list(self.signature.inputs)
        others = [
            *names[: names.index(name)],
            *(each for each in names if each != name and not self.layer.is_optional(each)),
        ]
        known = {axis for each in others for axis in self.signature.inputs[each].pattern.axes}
        return not known.issuperset(self.signature.inputs[name].pattern.axes)

    def _gives_shape(self, name: str) -> bool:
        first, own = self.signature.first.pattern.axes, self.signature.inputs[name].pattern.axes
        is_ambiguous = sum(map(is_run, first)) > 1 and any(map(is_run, own))
        return is_ambiguous or name == self.signature.first.name or not set(own) <= set(first)

    def _attributes(self) -> list[Parameter]:
        layer, attributes = self.layer, []
        for name, switch in self.signature.switches.items():
            if name not in layer.options.switches:
                attributes.append(
                    Parameter(
                        switch_type(name, switch.values), self._own(name), _default(switch.default)
                    )
                )
        attributes += [
            Parameter("float", self._own(name), _default(value))
            for name, value in layer.floats.items()
        ]
        for axis in self._sizes():
            given = layer.options.sizes.get(axis, (None,))[0]
            attributes.append(
                Parameter(
                    "int",
                    self._named(
                        f"{axis}_size" if axis in ("axis", "axes", "dim", "dims") else axis, axis
                    ),
                    _default(given),
                )
            )
        # Paddle wants the attributes that have defaults last.
        return sorted([*attributes, *self._placement()], key=lambda each: each.default is not None)

    def _sizes(self) -> list[str]:
        """All the parts of each split but one, preferring those that have a size already."""
        patterns = (each.pattern for each in self.signature.inputs.values())
        splits: dict[Item, None] = {
            item: None for p in patterns for item in p.items if len(item) > 1
        }
        chosen = dict.fromkeys(
            axis
            for axis in (*self.layer.options.sizes, *self.signature.size_keywords)
            if any(axis in item for item in splits)
        )
        for item in splits:
            chosen |= dict.fromkeys([axis for axis in item if axis not in chosen][:-1])
        return list(chosen)

    def _placement(self) -> list[Parameter]:
        items, layout = self.signature.first.pattern.items, self.layer.options.layout
        if layout.order and layout.order != layout.declared:
            return []
        if sum(map(is_run_item, items)) > 1:
            if items[-1][0][0] != "*" or layout.moved_last not in (None, items[-1]):
                return []
            width = len(self.layer.options.sizes.get(items[-1][0], (1,)))
            return [Parameter("int", self._named("begin_norm_axis", items[-1][0]), str(-width))]
        if channels_last(self.signature) and len(items) > 2 and self._can_take_layout(items[1]):
            default = '"NHWC"' if layout.moved_last else '"NCHW"'
            return [Parameter("str", self._named("data_format", "layout"), default)]
        return []

    def _can_take_layout(self, moved: Item) -> bool:
        frames = both_layouts(self.signature)
        results = [
            pattern_of(self.signature, node.axes)
            for trace in self.layer.traces
            for node in trace.nodes
            if node.is_reduction or node in trace.named.values()
        ]
        is_ordered = all(frame.is_ordered(pattern) for frame in frames for pattern in results)
        return (
            bool(moved)
            and not is_run_item(moved)
            and is_ordered
            and can_move(self.signature, frames, moved)
        )


def _default(value: bool | str | float | None) -> str | None:
    """Left out if it is not plain enough for Paddle's reader of entries."""
    if isinstance(value, str) and not re.fullmatch(r"[\w.-]*", value, re.ASCII):
        return None
    if value is None or (isinstance(value, float) and not math.isfinite(value)):
        return None
    return value_text(value)
