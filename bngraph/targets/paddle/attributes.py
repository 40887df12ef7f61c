"""Matches an entry's attributes to a rule's switches, floats and axes."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

from bngraph.errors import OptionError
from bngraph.graph.definition import Rule
from bngraph.graph.patterns import Item, is_run
from bngraph.graph.signature import Signature, SwitchValue
from bngraph.targets.names import ascii_identifier, listing
from bngraph.targets.paddle.entry import Entry, Parameter

# What `--bind` takes for an argument that the rule has no counterpart of.
IGNORED = ("", "_", "none", "None")
INTEGERS = ("int", "int64_t", "long")
LISTS = ("int[]", "int64_t[]", "IntArray")

_SYNONYMS = (
    {"eps", "epsilon"},
    {"layout", "data_layout", "data_format"},
    {"groups", "num_groups", "group"},
    {"training", "train", "is_train", "is_training"},
)
_POSITIONS = ("axis", "axes", "dim", "dims")
_ALL_AXES = ("reduce_all", "asvector")


@dataclass
class Attributes:
    """Which attribute gives each of the rule's options. A negated switch has `False` beside it."""

    switches: dict[str, tuple[str, bool]] = field(default_factory=dict)
    floats: dict[str, str] = field(default_factory=dict)
    sizes: dict[str, str] = field(default_factory=dict)
    layout: str | None = None
    # The attribute that says where the first input's last item begins.
    begin: str | None = None
    # The attribute that says where one item lies, or lists its dimensions.
    position: tuple[Parameter, Item] | None = None
    all_axes: str | None = None
    unread: list[Parameter] = field(default_factory=list)

    def setting(self, switches: Mapping[str, SwitchValue]) -> dict[str, SwitchValue]:
        """The attributes' values in one mode."""
        return {
            theirs: switches[ours] if same else not switches[ours]
            for ours, (theirs, same) in self.switches.items()
        }


def is_number(parameter: Parameter) -> bool:
    return parameter.type in ("float", "double") or parameter.type.startswith("Scalar")


def match_attributes(rule: Rule, entry: Entry, bind: Mapping[str, str]) -> Attributes:
    found, signature = Attributes(), rule.signature
    claimed = {re.sub(r"^(not\s+|!)", "", ours) for ours in bind.values()}
    for each in entry.attributes:
        ours = bind[each.name] if each.name in bind else _guess(each, signature, claimed)
        if ours in IGNORED:
            found.unread += [each] * (each.name not in bind)
        else:
            _record(found, each, ours, signature)
    if found.position:
        found.all_axes = next((each.name for each in found.unread if each.name in _ALL_AXES), None)
    # A reduced output is reshaped before it is used, so whether it kept its dimensions is moot.
    found.unread = [each for each in found.unread if each.name not in (found.all_axes, "keepdim")]
    return found


def _guess(theirs: Parameter, signature: Signature, claimed: set[str]) -> str:
    options = [*signature.switches, *signature.floats, "layout", *_split_parts(signature)]
    options = [name for name in options if name not in claimed]
    synonyms = next((each for each in _SYNONYMS if theirs.name in each), set())
    for names in ({theirs.name}, synonyms):
        if ours := next((name for name in options if ascii_identifier(name) in names), None):
            return ours
    if theirs.name == "is_test" and (
        ours := next((n for n in options if n in _SYNONYMS[-1]), None)
    ):
        return f"not {ours}"
    items = [item for item in signature.first.pattern.items if item]
    named = [item for item in items if item != ("...",)]
    if theirs.name == "begin_norm_axis" and named:
        return items[-1][0]
    if theirs.name in _POSITIONS and named:
        if len(named) == 1 or (len(items) == 2 or items[-1] == ("...",)):
            return named[min(1, len(named) - 1)][0]
        raise OptionError(
            f"which axis of '{signature.first.pattern}' does the attribute {theirs.name} place? "
            f"Say so, as in --bind {theirs.name}={named[-1][0]}"
        )
    return ""


def _split_parts(signature: Signature) -> list[str]:
    items = (item for each in signature.inputs.values() for item in each.pattern.items)
    return [axis for item in items if len(item) > 1 for axis in item]


def _record(found: Attributes, theirs: Parameter, ours: str, signature: Signature) -> None:
    def refuse(needed: str) -> NoReturn:
        raise OptionError(
            f"the attribute `{theirs.type} {theirs.name}` cannot stand for {ours}, which takes "
            f"{needed}: match it with --bind {theirs.name}=NAME, or leave it out with "
            f"--bind {theirs.name}=none"
        )

    name = re.sub(r"^(not\s+|!)", "", ours)
    if name in signature.switches:
        needed = switch_type(name, signature.switches[name].values)
        if needed != ("int" if theirs.type in INTEGERS else theirs.type) or (
            name != ours and needed != "bool"
        ):
            refuse(f"a {needed}")
        found.switches[name] = theirs.name, name == ours
    elif ours in signature.floats:
        found.floats[ours] = (
            theirs.name if is_number(theirs) or theirs.type in INTEGERS else refuse("a float")
        )
    elif ours == "layout":
        found.layout = theirs.name if theirs.type == "str" else refuse("a str")
    elif axis := signature.axis_named(ours):
        if theirs.type not in (*INTEGERS, *LISTS) and not theirs.type.startswith("Scalar"):
            refuse("an int")
        _record_axis(found, theirs, axis, signature)
    else:
        known = [*signature.switches, *signature.floats, "layout", *signature.axes]
        raise OptionError(
            f"--bind {theirs.name}={ours}: an attribute stands for one of {listing(known, 'or')}"
        )


def _record_axis(found: Attributes, theirs: Parameter, axis: str, signature: Signature) -> None:
    items = signature.first.pattern.items
    item = next((item for item in items if axis in item), None)
    is_size = axis in _split_parts(signature) or (item is None and not is_run(axis))
    if is_size and theirs.name not in _POSITIONS and theirs.type in INTEGERS:
        found.sizes[axis] = theirs.name
    elif item is None or (theirs.name.startswith("begin") and (item != items[-1] or len(item) > 1)):
        raise OptionError(
            f"the attribute {theirs.name} cannot place the axis {axis} in '{signature.first.pattern}'"
        )
    elif theirs.name.startswith("begin"):
        found.begin = theirs.name
    else:
        found.position = theirs, item


def switch_type(name: str, values: tuple[SwitchValue, ...]) -> str:
    kinds = {type(value).__name__ for value in values}
    if len(kinds) > 1 or not kinds <= {"bool", "str", "int"}:
        raise OptionError(
            f"no Paddle attribute can hold the values of {name}: fix it with --set {name}=VALUE"
        )
    return kinds.pop()


def settle_switches(rule: Rule, found: Attributes, options: Mapping[str, Any]) -> dict[str, Any]:
    """`options`, with a value for each switch that no attribute gives."""
    settled = dict(options)
    for name, switch in rule.signature.switches.items():
        if name in options:
            found.switches.pop(name, None)
        elif name not in found.switches:
            similar = [each for each in found.unread if each.type in ("bool", "str")]
            if similar or switch.default is None:
                raise no_attribute(f"switch {name}", name, similar)
            settled[name] = switch.default
    return settled


def no_attribute(description: str, name: str, similar: list[Parameter]) -> OptionError:
    theirs = similar[0].name if similar else "THEIRS"
    return OptionError(
        f"the entry has no attribute for the rule's {description}: match one with "
        f"--bind {theirs}={name}, or fix its value with --set {name}=VALUE"
    )
