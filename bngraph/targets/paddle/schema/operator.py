"""Matches the tensors of an entry to a rule's inputs, values and gradients."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from bngraph.codegen.names import ascii_identifier, listing
from bngraph.errors import OptionError
from bngraph.graph.definition import Rule
from bngraph.graph.node import Node
from bngraph.targets.layer import Layer
from bngraph.targets.paddle.schema.attributes import IGNORED, match_attributes, settle_switches
from bngraph.targets.paddle.schema.builtin import KNOWN_MEANINGS
from bngraph.targets.paddle.schema.entry import Entry

_INPUT_SYNONYMS = (
    {"x", "input", "logits"},
    {"scale", "weight", "gamma", "norm_weight"},
    {"bias", "beta", "shift", "norm_bias"},
)
_STATE_SYNONYMS = (
    {"running_mean", "mean", "moving_mean"},
    {"running_var", "variance", "running_variance", "moving_variance"},
)
# `saved_variance` and `inv_var` are missing on purpose: operators disagree on what they hold.
_VALUE_SYNONYMS = (
    {"mean", "mu"},
    {"var", "variance"},
    {"inv_std", "rstd", "invstd"},
)
_OUTPUT_NAMES = ("out", "y", "output")


@dataclass(frozen=True)
class Meaning:
    """What a tensor holds. `name` is an input's, an output's, or that of a named value."""

    kind: Literal["input", "updated", "value", "cotangent"]
    name: str


class Operator:
    """A rule as one of Paddle's operators.

    `saved` has, for each mode, further values that the names in `bind` may refer to. It is given
    only where bngraph writes the forward too, which then sets them in every mode.
    """

    def __init__(
        self,
        rule: Rule,
        options: Mapping[str, Any],
        entry: Entry,
        bind: Mapping[str, str],
        saved: Sequence[Mapping[str, Node]] = (),
    ) -> None:
        self.entry, self._bind = entry, dict(bind)
        self.saves_always = bool(saved)
        self._check_bound_names()
        self.attributes = match_attributes(rule, entry, bind)
        self.layer = layer = Layer(rule, settle_switches(rule, self.attributes, options))
        self.values = [
            layer.value_names(mode) | dict(saved[mode] if saved else {})
            for mode in range(len(layer.traces))
        ]
        self._value_names = list(dict.fromkeys(name for each in self.values for name in each))
        known = KNOWN_MEANINGS.get(entry.name, {})
        self._bind = {k: v for k, v in known.items() if v in self._value_names} | self._bind
        self.inputs = self._match_inputs()
        self.gradients = {name: self._gradient_of(name) for name in entry.outputs}
        self.cotangents = self._match_cotangents()
        self._results = {_stem(name): output for name, output in self.cotangents.items()}
        meanings = {name: self.meaning(name) for name in entry.tensors}
        self.meanings = {name: meaning for name, meaning in meanings.items() if meaning}

    def node(self, meaning: Meaning, mode: int) -> Node | None:
        trace = self.layer.traces[mode]
        if meaning.kind == "cotangent":
            return list(trace.cotangents.values())[self.layer.outputs.index(meaning.name)]
        if meaning.kind == "updated":
            return trace.updates.get(meaning.name, trace.inputs[meaning.name])
        return (trace.inputs if meaning.kind == "input" else self.values[mode]).get(meaning.name)

    def tensor_of(self, name: str) -> str | None:
        """The backward's argument that holds one of the rule's inputs."""
        return next((k for k, v in self.meanings.items() if v == Meaning("input", name)), None)

    def absent_parameters(self) -> list[str]:
        """Those that the operator does not have at all, and which are therefore constants."""
        parameters = self.layer.with_role("param") if self.entry.forward else []
        return [name for name in parameters if name not in self.inputs.values()]

    def foreign_inputs(self) -> list[str]:
        """Optional inputs of the operator that the rule does not have."""
        forward = self.entry.forward.tensors if self.entry.forward else []
        return [name for name in forward if name not in self.inputs and name not in self._bind]

    def _check_bound_names(self) -> None:
        entry, forward = self.entry, self.entry.forward
        names = [*(each.name for each in entry.arguments), *entry.outputs]
        names += [*forward.tensors, *forward.results] if forward else map(_stem, entry.outputs)
        for theirs in self._bind:
            if theirs not in names:
                raise OptionError(
                    f"--bind {theirs}={self._bind[theirs]}: the entry has no {theirs}; its names "
                    f"are {listing(dict.fromkeys(names))}"
                )

    def _forward_inputs(self) -> list[str]:
        if self.entry.forward:
            return self.entry.forward.tensors
        # A fragment does not say which tensors are inputs; their names and gradients do.
        names = {*self.layer.signature.inputs, *(name for each in _INPUT_SYNONYMS for name in each)}
        graded = [_stem(name) for name in self.entry.outputs if name not in self._bind]
        tensors = [name for name in self.entry.tensors if not name.endswith("_out")]
        listed = [name for name in tensors if self._bind.get(name, name) in names]
        return list(dict.fromkeys([*graded, *listed]))

    def _match_inputs(self) -> dict[str, str]:
        """The rule's name for each input of the forward."""
        theirs, ours = self._forward_inputs(), list(self.layer.signature.inputs)
        matched = {name: self._bind[name] for name in theirs if name in self._bind}
        for name, target in matched.items():
            if target not in (*ours, *IGNORED):
                raise OptionError(f"--bind {name}={target}: the rule's inputs are {listing(ours)}")
        # An operator that has both `bias` and `norm_bias` adds the first before it normalises.
        for name in sorted(
            theirs, key=lambda name: (not name.startswith("norm_"), name not in ours)
        ):
            free = [each for each in ours if each not in matched.values()]
            if name not in matched and (
                found := _by_name(name, free, _INPUT_SYNONYMS + _STATE_SYNONYMS)
            ):
                matched[name] = found
        left = [name for name in theirs if name not in matched]
        free = [each for each in ours if each not in matched.values()]
        doubtful = [name for name in left if free or name not in self.entry.optional]
        if len(left) == len(free) == 1:
            matched[left[0]] = free[0]
        elif doubtful and self.entry.forward:
            raise OptionError(
                f"the operator's input {doubtful[0]} matches none of the rule's ({listing(ours)}): "
                f"use --bind {doubtful[0]}=NAME, or --bind {doubtful[0]}=none if it has no effect"
            )
        return {name: matched[name] for name in theirs if matched.get(name, "") not in IGNORED}

    def _gradient_of(self, output: str) -> str | None:
        """The input whose gradient an output is; `None` for one of `foreign_inputs`."""
        layer, stem = self.layer, _stem(output)
        names = {f"d{name}": name for name in layer.differentiable}
        bound = self._bind.get(output)
        target = self.inputs.get(stem) if bound is None else names.get(bound, bound)
        if target in layer.differentiable:
            return target
        if bound in IGNORED or (target is None and stem in (*self.foreign_inputs(), *self._bind)):
            return None
        raise OptionError(
            f"the output {output} is not the gradient of {listing(layer.differentiable, 'or')}: "
            f"match it with --bind {output}=d{layer.leading}"
        )

    def _match_cotangents(self) -> dict[str, str]:
        """The rule's output for each incoming gradient: by name, or else in order."""
        layer, bind = self.layer, self._bind
        outputs = dict(zip(layer.cotangents, layer.outputs, strict=True))
        matched, left = {}, []
        for name in (name for name in self.entry.tensors if name not in self.inputs):
            if bind.get(name, name) in outputs:
                matched[name] = outputs[bind.get(name, name)]
            elif name not in bind and (stem := _stem(name)) != name:
                if bind.get(stem, stem) in layer.outputs:
                    matched[name] = bind.get(stem, stem)
                else:
                    left.append(name)
        free = [name for name in layer.outputs if name not in matched.values()]
        if len(left) > len(free) or not (matched or left):
            found = listing([*matched, *left] or ["no argument such as out_grad"])
            raise OptionError(
                f"the entry needs the gradient of {listing(layer.outputs)}, and has {found}: "
                f"use --bind THEIRS={layer.cotangents[0]}, or --bind THEIRS=none"
            )
        return matched | dict(zip(left, free, strict=False))

    def meaning(self, name: str) -> Meaning | None:
        layer, bound = self.layer, self._bind.get(name)
        if name in self.cotangents:
            return Meaning("cotangent", self.cotangents[name])
        if name in self.inputs:
            return Meaning("input", self.inputs[name])
        if bound in IGNORED or name in self.foreign_inputs():
            return None
        stem = name.removesuffix("_out")
        state = bound or (self.inputs.get(stem, stem) if stem != name else None)
        if state in layer.with_role("state"):
            return Meaning("updated", state)
        if bound is not None and bound not in self._value_names:
            raise OptionError(
                f"--bind {name}={bound}: the rule's values are {listing(self._value_names)}"
            )
        is_output = name in _OUTPUT_NAMES and len(layer.outputs) == 1 and not self.entry.forward
        target = bound or self._results.get(name) or (layer.outputs[0] if is_output else None)
        candidates = [each for each in self._value_names if each not in layer.signature.inputs]
        target = target or _by_name(name, candidates, _VALUE_SYNONYMS)
        target = target or _by_name(name.removeprefix("saved_"), candidates, ())
        return Meaning("value", target) if target else None


def _stem(gradient: str) -> str:
    """`x` for `x_grad` or `grad_x`."""
    stem = gradient.removesuffix("_grad")
    return stem if stem != gradient else gradient.removeprefix("grad_")


def _by_name(theirs: str, ours: Sequence[str], synonyms: Sequence[set[str]]) -> str | None:
    for names in ({theirs}, next((each for each in synonyms if theirs in each), set())):
        if found := [name for name in ours if ascii_identifier(name) in names]:
            return found[0]
    return None
