"""Axis patterns such as `"n (groups k) ..."`, and the layouts that reorder them.

A run (`...` or `*d`) is one axis in the graph, whose size is the product of its dimensions.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from bngraph.errors import OptionError, RuleError

# One dimension or run of an array: no axis for `1`, several for a split.
Item: TypeAlias = tuple[str, ...]

NAMED_LAYOUTS = ("NC", "NCL", "NLC", "NCHW", "NHWC", "NCDHW", "NDHWC")
_TOKEN = re.compile(r"\([^()]*\)|[^\s()]+|\S")


def is_run(axis: str) -> bool:
    return axis == "..." or axis.startswith("*")


def is_run_item(item: Item) -> bool:
    return len(item) == 1 and is_run(item[0])


@dataclass(frozen=True)
class Pattern:
    items: tuple[Item, ...]

    @property
    def axes(self) -> tuple[str, ...]:
        return tuple(axis for item in self.items for axis in item)

    def __str__(self) -> str:
        return " ".join(map(item_text, self.items))


def item_text(item: Item) -> str:
    return f"({' '.join(item)})" if len(item) > 1 else item[0] if item else "1"


def parse_pattern(text: str) -> Pattern:
    if not isinstance(text, str):
        raise RuleError(f"an axis pattern is a string such as 'n c ...', not {text!r}")
    pattern = Pattern(tuple(_parse_item(token, text) for token in _TOKEN.findall(text)))
    for axis in pattern.axes:
        if pattern.axes.count(axis) > 1:
            raise RuleError(f"axis {axis!r} appears twice in pattern {text!r}")
    return pattern


def _parse_item(token: str, text: str) -> Item:
    if token == "1":
        return ()
    if token == "..." or token.removeprefix("*").isidentifier():
        return (token,)
    parts = tuple(token[1:-1].split()) if token.startswith("(") else ()
    if parts and all(part.isidentifier() for part in parts):
        return parts
    raise RuleError(
        f"cannot read {token!r} in pattern {text!r}: use names, '...', '*name', '(a b)' or '1', "
        "separated by spaces"
    )


def result_pattern(axes: Iterable[str], inputs: Sequence[Pattern]) -> Pattern:
    """A result's axes follow the first input's order, then that of the other inputs."""
    remaining = set(axes)
    like_first = remaining >= set(inputs[0].axes)
    items: list[Item] = []
    for position, pattern in enumerate(inputs):
        for item in pattern.items:
            kept = tuple(axis for axis in item if axis in remaining)
            remaining -= set(kept)
            if kept or (not item and like_first and position == 0):
                items.append(kept)
    return Pattern(tuple(items))


@dataclass(frozen=True)
class Layout:
    """The logical order of a rule's arrays. A named layout also fixes the first input's rank."""

    name: str
    rank: int | None = None
    moved_last: Item | None = None
    declared: tuple[Item, ...] = ()
    order: tuple[Item, ...] = ()

    def arrange(self, pattern: Pattern) -> Pattern:
        items = pattern.items
        if self.moved_last in items and self.moved_last:
            return Pattern((*(item for item in items if item != self.moved_last), self.moved_last))
        if self.order and items == self.declared:
            return Pattern(self.order)
        shared = [item for item in self.order if item and item in items]
        reordered = iter(shared)
        return Pattern(tuple(next(reordered) if item in shared else item for item in items))


def parse_layout(text: str | None, first: Pattern) -> Layout:
    """Reads a `layout` option against the pattern of the rule's first input."""
    if text is None:
        return Layout(str(first))
    advice = f"use one of {', '.join(NAMED_LAYOUTS)}, or a reordering of {str(first)!r}"
    if not isinstance(text, str):
        raise OptionError(f"layout must be a string, not {text!r}: {advice}")
    name = text.strip().upper()
    if name in NAMED_LAYOUTS:
        if name[1] == "C":
            return Layout(name, len(name))
        if len(first.items) < 2:
            raise OptionError(f"layout {name} moves the second axis last, and '{first}' has none")
        return Layout(name, len(name), moved_last=first.items[1])
    try:
        order = parse_pattern(text).items
    except RuleError as error:
        raise OptionError(f"unknown layout {text!r}: {advice}") from error
    if sorted(order) != sorted(first.items):
        raise OptionError(f"unknown layout {text!r}: {advice}")
    return Layout(str(Pattern(order)), declared=first.items, order=order)
