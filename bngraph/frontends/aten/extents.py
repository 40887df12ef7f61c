"""Finds the axes of a recorded graph. None is matched by its length.

Each dimension of an input starts as an axis of its own. Broadcasting joins two, and a reshape
splits one.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import TypeAlias

from bngraph.frontends.traces import Untraceable


@dataclass(eq=False)
class OpenAxis:
    """`length` is the example's."""

    length: int
    # Whether a parameter has it, and whether a reshape spells its length out.
    is_fixed: bool = False
    is_given: bool = False
    # What it was split into, or the one that it was joined to.
    parts: list["OpenAxis"] = field(default_factory=list)


# For each dimension, the axes that it spans: none, if its length is 1.
Spans: TypeAlias = list[list[OpenAxis]]


def new_spans(shape: Iterable[int], *, is_fixed: bool = False) -> Spans:
    return [[OpenAxis(length, is_fixed)] if length > 1 else [] for length in shape]


def atoms(*spans: Iterable[OpenAxis]) -> list[OpenAxis]:
    return [atom for each in chain(*spans) for atom in (atoms(each.parts) or [each])]


def _take(pending: list[OpenAxis], length: int) -> list[OpenAxis]:
    taken = []
    while length > 1:
        head = pending[0]
        if head.length > length and head.length % length == 0:
            head.parts = [OpenAxis(n, head.is_fixed) for n in (length, head.length // length)]
            pending[:1] = head.parts
        elif length % head.length:
            raise Untraceable("a reshape mixes the elements of two axes")
        taken.append(pending.pop(0))
        length //= taken[-1].length
    return taken


def regrouped(spans: Spans, shape: Sequence[int]) -> Spans:
    pending = atoms(*spans)
    return [_take(pending, length) for length in shape]


def _join(left: list[OpenAxis], right: list[OpenAxis]) -> None:
    while pairs := [(a, b) for a, b in zip(atoms(left), atoms(right), strict=False) if a is not b]:
        short, long = sorted(pairs[0], key=lambda extent: extent.length)
        (same,) = _take([long], short.length)
        short.is_fixed |= same.is_fixed
        short.is_given |= same.is_given
        same.parts = [short]


def met(shapes: Sequence[Spans]) -> Spans:
    """The dimensions of operands that broadcast, whose axes are joined where they meet."""
    spans: Spans = []
    for back in range(max(map(len, shapes), default=0), 0, -1):
        first, *others = [s[-back] for s in shapes if len(s) >= back and s[-back]] or [[]]
        for other in others:
            _join(first, other)
        spans.append(first)
    if len(set(atoms(*spans))) < len(atoms(*spans)):
        raise Untraceable("an axis meets itself, as in an outer product")
    return spans
