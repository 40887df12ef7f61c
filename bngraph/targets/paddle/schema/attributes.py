"""Matches an entry's attributes to a rule's switches, floats and axes."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from bngraph.codegen.names import ascii_identifier, listing
from bngraph.errors import OptionError
from bngraph.graph.definition import Rule
from bngraph.graph.patterns import Item, is_run
from bngraph.graph.signature import Signature, SwitchValue
from bngraph.targets.paddle.schema.entry import Entry, Parameter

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
POSITION_NAMES = ("axis", "axes", "dim", "dims")
_ALL_AXES = ("reduce_all", "asvector")


@dataclass(frozen=True)
class Position:
    """An attribute that says where an item of the first input lies, or lists its dimensions."""

    parameter: Parameter
    item: Item
    # A flag that gives the item every dimension.
    all_axes: str | None = None

    @property
    def is_list(self) -> bool:
        return self.parameter.type in LISTS

    @property
    def is_set(self) -> bool:
        return self.is_list or self.all_axes is not None


@dataclass
class Attributes:
    """Which attribute gives each of the rule's options. A negated switch has `False` beside it."""

    switches: dict[str, tuple[str, bool]] = field(default_factory=dict)
    floats: dict[str, str] = field(default_factory=dict)
    sizes: dict[str, str] = field(default_factory=dict)
    layout: str | None = None
    # The attribute that says where the first input's last item begins.
    begin: str | None = None
    position: Position | None = None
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
    claimed = set(map(_without_negation, bind.values()))
    for each in entry.attributes:
        ours = bind[each.name] if each.name in bind else _guess(each, signature, claimed)
        if ours not in IGNORED:
            _record(found, each, ours, signature)
        # A reduced output is reshaped before it is used, so `keepdim` is moot.
        elif each.name not in (*bind, "keepdim"):
            found.unread.append(each)
    if found.position and (flags := [each for each in found.unread if each.name in _ALL_AXES]):
        found.position = replace(found.position, all_axes=flags[0].name)
        found.unread.remove(flags[0])
    return found


def _without_negation(ours: str) -> str:
    return re.sub(r"^(not\s+|!)", "", ours)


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
    if theirs.name in POSITION_NAMES and named:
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
    name, kind = _without_negation(ours), "int" if theirs.type in INTEGERS else theirs.type
    if name in signature.switches:
        needed = switch_type(name, signature.switches[name].values)
        _check_type(theirs, ours, needed, kind == needed and (name == ours or kind == "bool"))
        found.switches[name] = theirs.name, name == ours
    elif ours in signature.floats:
        _check_type(theirs, ours, "float", is_number(theirs) or kind == "int")
        found.floats[ours] = theirs.name
    elif ours == "layout":
        _check_type(theirs, ours, "str", kind == "str")
        found.layout = theirs.name
    elif axis := signature.axis_named(ours):
        _check_type(theirs, ours, "int", kind in ("int", *LISTS) or kind.startswith("Scalar"))
        _record_axis(found, theirs, axis, signature)
    else:
        known = listing([*signature.switches, *signature.floats, "layout", *signature.axes], "or")
        raise OptionError(f"--bind {theirs.name}={ours}: an attribute stands for one of {known}")


def _check_type(theirs: Parameter, ours: str, needed: str, fits: bool) -> None:
    if not fits:
        raise OptionError(
            f"the attribute `{theirs.type} {theirs.name}` cannot stand for {ours}, whose type is "
            f"{needed}: match it with --bind {theirs.name}=NAME, or leave it out with "
            f"--bind {theirs.name}=none"
        )


def _record_axis(found: Attributes, theirs: Parameter, axis: str, signature: Signature) -> None:
    items = signature.first.pattern.items
    item = next((item for item in items if axis in item), None)
    is_size = axis in _split_parts(signature) or (item is None and not is_run(axis))
    if is_size and theirs.name not in POSITION_NAMES and theirs.type in INTEGERS:
        found.sizes[axis] = theirs.name
    elif item is None or (theirs.name.startswith("begin") and (item != items[-1] or len(item) > 1)):
        raise OptionError(
            f"{theirs.name} cannot place the axis {axis} in '{signature.first.pattern}'"
        )
    elif theirs.name.startswith("begin"):
        found.begin = theirs.name
    else:
        found.position = Position(theirs, item)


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
