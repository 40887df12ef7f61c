"""Works out which operator a C++ function is the rule of."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from bngraph.checker.paddle_rule.source import CppFunction
from bngraph.errors import OptionError
from bngraph.graph.definition import Rule
from bngraph.targets.paddle import known_entry, read_signature
from bngraph.targets.paddle.schema.attributes import INTEGERS, LISTS, is_number, match_attributes
from bngraph.targets.paddle.schema.builtin import rule_for
from bngraph.targets.paddle.schema.entry import Entry, Parameter
from bngraph.targets.paddle.schema.generated import generated_operator
from bngraph.targets.paddle.schema.operator import Operator


@dataclass(frozen=True)
class Match:
    """`names` has the function's own name for each argument and output of the operator's entry."""

    operator: Operator
    names: Mapping[str, str]
    optional: frozenset[str]
    # Those that the function's body mentions.
    used: frozenset[str]


def match_function(
    function: CppFunction,
    rule: Rule,
    options: Mapping[str, Any],
    signature: Path | None,
    bind: Mapping[str, str],
) -> Match:
    """Paddle passes arguments by position. Without an entry that fits, names have to do."""
    own = function.entry
    known = known_entry(rule) if signature is None else read_signature(signature, rule)
    if known and _fits(known, own) and (signature or not _saves_otherwise(known, own, rule)):
        theirs = dict(zip(_names(own), _names(known), strict=True))
        operator = _operator(rule, options, known, {theirs.get(k, k): v for k, v in bind.items()})
    elif known and signature:
        raise OptionError(
            f"the parameters of {function.name} ({', '.join(_names(own))}) are not those of the "
            f"entry {known.name} ({', '.join(_names(known))}), which Paddle passes by position"
        )
    else:
        generated = () if known or bind else _generated(rule, options)
        fitting = next((each for each in generated if _names(each.entry) == _names(own)), None)
        operator = fitting or _operator(rule, options, replace(own, name=(known or own).name), bind)
    names = dict(zip(_names(operator.entry), _names(own), strict=True))
    for name in operator.entry.tensors:
        if (
            name not in operator.meanings
            and name not in operator.entry.optional
            and names[name] in function.used
        ):
            raise OptionError(
                f"what does {names[name]} hold? Say so with --bind {names[name]}=NAME, where NAME "
                f"is one of the rule's values: {', '.join(operator.values[0])}"
            )
    optional = frozenset(name for name in names if names[name] in own.optional)
    return Match(
        operator, names, optional, frozenset(k for k in names if names[k] in function.used)
    )


def _generated(rule: Rule, options: Mapping[str, Any]) -> Iterator[Operator]:
    yield generated_operator(rule, options)
    yield generated_operator(
        rule, {k: v for k, v in options.items() if k not in rule.signature.switches}
    )


def _operator(
    rule: Rule, options: Mapping[str, Any], entry: Entry, bind: Mapping[str, str]
) -> Operator:
    """A switch that the entry has stays free, since each call must pass a value for it."""
    rule = rule_for(rule, entry, options, bind)
    passed = match_attributes(rule, entry, bind).switches
    rule.options(options)
    return Operator(rule, {k: v for k, v in options.items() if k not in passed}, entry, bind)


def _names(entry: Entry) -> list[str]:
    return [*(each.name for each in entry.arguments), *entry.outputs]


def _kind(parameter: Parameter) -> str:
    if is_number(parameter) or parameter.type in INTEGERS:
        return "number"
    return "list" if parameter.type in LISTS else parameter.type


def _fits(known: Entry, own: Entry) -> bool:
    """The types agree, and no name that both have stands in another place."""
    kinds = [[*map(_kind, each.arguments), len(each.outputs)] for each in (known, own)]
    pairs = zip(_names(known), _names(own), strict=False)
    return kinds[0] == kinds[1] and all(a == b or b not in _names(known) for a, b in pairs)


def _saves_otherwise(known: Entry, own: Entry, rule: Rule) -> bool:
    """Whether one takes `out` where the other takes an input, as versions of Paddle differ."""
    pairs = ({*pair} for pair in zip(_names(known), _names(own), strict=True))
    return any("out" in pair and (pair - {"out"}) & rule.signature.inputs.keys() for pair in pairs)
