"""Puts all of a rule's axes in one order, so that its values can broadcast by position."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

import sympy

from bngraph.graph.patterns import Item, Layout, Pattern, is_run_item, result_pattern
from bngraph.graph.signature import Signature

# A number of dimensions, or a position among them.
Index: TypeAlias = sympy.Expr
Widths: TypeAlias = Mapping[str, Index]


@dataclass(frozen=True)
class Frame:
    """The first input's axes under a layout, with splits taken apart, and then the others."""

    signature: Signature
    layout: Layout

    @cached_property
    def order(self) -> tuple[str, ...]:
        first = self.layout.arrange(self.signature.first.pattern)
        return tuple(dict.fromkeys((*first.axes, *self.signature.axes)))

    def arrange(self, pattern: Pattern) -> Pattern:
        return self.layout.arrange(pattern)

    def sorted(self, axes: Iterable[str]) -> tuple[str, ...]:
        wanted = set(axes)
        return tuple(axis for axis in self.order if axis in wanted)

    def is_ordered(self, pattern: Pattern) -> bool:
        """Whether a reshape alone brings such an array into the frame."""
        return self.arrange(pattern).axes == self.sorted(pattern.axes)

    def is_direct(self, pattern: Pattern) -> bool:
        """Whether such an array has the frame's shape as it is."""
        return self.arrange(pattern).items == tuple((axis,) for axis in self.order)


def pattern_of(signature: Signature, axes: Iterable[str]) -> Pattern:
    """The dimensions of a computed value, before any layout is applied."""
    return result_pattern(axes, [each.pattern for each in signature.inputs.values()])


def channels_last(signature: Signature) -> Layout | None:
    """What `NHWC` means for this rule, at any rank, if it moves anything."""
    items = signature.first.pattern.items
    if len(items) < 2:
        return None
    layout = Layout("NHWC", moved_last=items[1])
    patterns = [each.pattern for each in signature.inputs.values()]
    return layout if any(layout.arrange(pattern) != pattern for pattern in patterns) else None


def width_of(items: Iterable[Item], widths: Widths) -> Index:
    """How many dimensions some items of a pattern have."""
    return sympy.Add(*(widths.get(item[0], 1) if len(item) == 1 else 1 for item in items))


@dataclass(frozen=True)
class Shaped:
    """An array that the emitted code can ask for its shape."""

    items: tuple[Item, ...]
    rank: Index
    optional: bool


def solve_widths(
    arrays: Mapping[str, Shaped], known: Widths, otherwise: Callable[[str, dict[str, Index]], Index]
) -> dict[str, Index]:
    """The number of dimensions of each run.

    For a run that no required array settles, `otherwise` is given what each optional one implies.
    """
    widths = dict(known)
    runs = dict.fromkeys(i[0] for each in arrays.values() for i in each.items if is_run_item(i))
    while pending := [run for run in runs if run not in widths]:
        implied: dict[str, dict[str, Index]] = {run: {} for run in pending}
        for name, each in arrays.items():
            if len(unknown := [run for run in pending if (run,) in each.items]) == 1:
                implied[unknown[0]][name] = each.rank - width_of(
                    each.items, {**widths, unknown[0]: 0}
                )
        certain = [
            (run, width)
            for run, found in implied.items()
            for name, width in found.items()
            if not arrays[name].optional
        ]
        if certain:
            widths.update(certain[:1])
        else:
            run = max(reversed(pending), key=lambda run: (bool(implied[run]), run != "..."))
            widths[run] = otherwise(run, implied[run])
    return widths


def span_of(axis: str, order: tuple[str, ...], widths: Widths) -> tuple[Index, Index]:
    """Where an axis starts and ends among axes that are all taken apart."""
    before = [(other,) for other in order[: order.index(axis)]]
    return width_of(before, widths), width_of([*before, (axis,)], widths)


def index_text(index: Index) -> str:
    """Added terms come first, as in `rank - d_rank - 1`."""
    terms = sympy.sympify(index).as_ordered_terms()
    added, taken = sympy.sift(terms, lambda term: not term.could_extract_minus_sign(), binary=True)
    if not added:
        return str(index)
    return " - ".join([" + ".join(map(str, added)), *(str(-term) for term in taken)])
