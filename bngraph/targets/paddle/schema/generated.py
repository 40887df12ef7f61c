"""The signature of an operator for a rule that Paddle does not have."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from bngraph.codegen.names import camel_case
from bngraph.graph.definition import Rule
from bngraph.graph.patterns import Pattern, is_run, is_run_item
from bngraph.targets.frame import channels_last, pattern_of
from bngraph.targets.layer import Layer
from bngraph.targets.paddle.positions import both_layouts, can_follow_layout
from bngraph.targets.paddle.schema.attributes import POSITION_NAMES, switch_type
from bngraph.targets.paddle.schema.entry import Entry, ForwardEntry, Parameter
from bngraph.targets.paddle.schema.operator import Operator
from bngraph.targets.paddle.syntax import cpp_identifier, cpp_namer, value_text
from bngraph.targets.saving import Handoff

_INFER_META = {
    1: "UnchangedInferMeta",
    2: "GeneralBinaryGradInferMeta",
    3: "GeneralTernaryGradInferMeta",
    4: "GeneralQuaternaryGradInferMeta",
    5: "GeneralQuinaryGradInferMeta",
}


def generated_operator(rule: Rule, options: Mapping[str, Any]) -> Operator:
    layer = Layer(rule, options)
    saved = Handoff(layer, [list(derivative.results.values()) for derivative in layer.backwards])
    writer = _EntryWriter(layer, saved)
    return Operator(rule, options, writer.entry(), writer.bind, saved.values)


class _EntryWriter:
    """`bind` records what each of the entry's names stands for."""

    def __init__(self, layer: Layer, saved: Handoff) -> None:
        self.layer, self.signature, self.saved = layer, layer.signature, saved
        self.name, self.namer = cpp_identifier(layer.rule.name), cpp_namer()
        own = [*self.signature.inputs, *self.signature.switches, *self.signature.floats]
        self.namer.claim(own)
        self.inputs = {name: self.namer[name] for name in self.signature.inputs}
        self.bind = {theirs: ours for ours, theirs in self.inputs.items()}

    def _named(self, wanted: str, ours: str) -> str:
        name = self.namer.fresh(wanted)
        self.bind[name] = ours
        return name

    def entry(self) -> Entry:
        layer, inputs, attributes = self.layer, self.inputs, self._attributes()
        is_single = len(layer.outputs) == 1
        outputs = {name: self._named("out" if is_single else name, name) for name in layer.outputs}
        updated = [self._named(f"{v}_out", k) for k, v in inputs.items() if layer.update_modes(k)]
        saved = [outputs.get(k) or self._named(f"saved_{k}", k) for k in self.saved.names]
        results = tuple(dict.fromkeys([*outputs.values(), *updated, *saved]))
        pairs = zip(outputs.values(), layer.cotangents, strict=True)
        cotangents = [self._named(f"{output}_grad", ours) for output, ours in pairs]
        listed = [name for name in inputs if self._is_listed(name)]
        tensors = _tensors([*(inputs[name] for name in listed), *saved, *cotangents])
        return Entry(
            f"{self.name}_grad",
            ForwardEntry(self.name, (*_tensors(inputs.values()), *attributes), results),
            (*tensors, *(replace(each, default=None) for each in attributes)),
            tuple(self._named(f"{inputs[name]}_grad", name) for name in layer.differentiable),
            tuple(inputs[name] for name in layer.with_role("param") if self._is_optional(name)),
            tuple(inputs[name] for name in listed if name not in self.saved.arguments),
            self._infer_meta(),
        )

    def _infer_meta(self) -> tuple[str, ...]:
        inputs = [self.inputs[name] for name in self.layer.differentiable]
        function = _INFER_META.get(len(inputs), f"{camel_case(self.name)}GradInferMeta")
        return "infer_meta :", f"  func : {function}", f"  param : [{', '.join(inputs)}]"

    def _is_optional(self, name: str) -> bool:
        """Not if it is the first to have an axis that no required input has."""
        inputs, is_optional = self.signature.inputs, self.layer.is_optional
        earlier = list(inputs)[: list(inputs).index(name)]
        others = [each for each in inputs if each in earlier or not is_optional(each)]
        known = {axis for each in others for axis in inputs[each].pattern.axes}
        return is_optional(name) and known.issuperset(inputs[name].pattern.axes)

    def _is_listed(self, name: str) -> bool:
        """Whether the backward needs an input's values, or its shape."""
        first, own = self.signature.first, self.signature.inputs[name].pattern.axes
        if name in (first.name, *self.layer.differentiable, *self.saved.arguments):
            return True
        settles_a_run = sum(map(is_run, first.pattern.axes)) > 1 and any(map(is_run, own))
        return settles_a_run or not set(own) <= set(first.pattern.axes)

    def _attributes(self) -> list[Parameter]:
        layer = self.layer
        own: dict[str, tuple[str, bool | str | float | None]] = {
            name: (switch_type(name, switch.values), switch.default)
            for name, switch in self.signature.switches.items()
            if name not in layer.options.switches
        }
        own |= {name: ("float", value) for name, value in layer.floats.items()}
        self.bind |= {self.namer[name]: name for name in own}
        attributes = [Parameter(kind, self.namer[k], _default(v)) for k, (kind, v) in own.items()]
        for axis in self._sizes():
            name = self._named(f"{axis}_size" if axis in POSITION_NAMES else axis, axis)
            (size,) = layer.options.sizes.get(axis, (None,))
            attributes.append(Parameter("int", name, _default(size)))
        # Paddle wants the attributes that have defaults last.
        return sorted([*attributes, *self._placement()], key=lambda each: each.default is not None)

    def _sizes(self) -> list[str]:
        """All the parts of each split but one, preferring those that have a size already."""
        items = (item for each in self.signature.inputs.values() for item in each.pattern.items)
        splits = [item for item in items if len(item) > 1]
        sized = dict.fromkeys([*self.layer.options.sizes, *self.signature.size_keywords])
        chosen = [axis for axis in sized if any(axis in item for item in splits)]
        for item in splits:
            chosen += [axis for axis in item if axis not in chosen][:-1]
        return chosen

    def _placement(self) -> list[Parameter]:
        items, layout = self.signature.first.pattern.items, self.layer.options.layout
        if layout.order != layout.declared:
            return []
        if sum(map(is_run_item, items)) > 1:
            if str(Pattern(items[-1:]))[0] != "*" or layout.moved_last not in (None, items[-1]):
                return []
            width = len(self.layer.options.sizes.get(items[-1][0], (1,)))
            return [Parameter("int", self._named("begin_norm_axis", items[-1][0]), str(-width))]
        if len(items) > 2 and channels_last(self.signature) and self._can_follow_layout():
            default = '"NHWC"' if layout.moved_last else '"NCHW"'
            return [Parameter("str", self._named("data_format", "layout"), default)]
        return []

    def _can_follow_layout(self) -> bool:
        results = [node for trace in self.layer.traces for node in trace.outputs.values()]
        results += [node for own in self.saved.values for node in own.values()]
        patterns = [pattern_of(self.signature, node.axes) for node in results]
        frames = both_layouts(self.signature)
        is_ordered = all(frame.is_ordered(pattern) for frame in frames for pattern in patterns)
        return is_ordered and can_follow_layout(self.signature)


def _tensors(names: Iterable[str]) -> list[Parameter]:
    return [Parameter("Tensor", name) for name in names]


def _default(value: bool | str | float | None) -> str | None:
    """Left out if it is not plain enough for Paddle's reader of entries."""
    if isinstance(value, str) and not re.fullmatch(r"[\w.-]*", value, re.ASCII):
        return None
    if value is None or (isinstance(value, float) and not math.isfinite(value)):
        return None
    return value_text(value)
