"""Names the axes of a translated forward, and says what its sizes must satisfy."""

import itertools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import sympy

from bngraph.frontends.aten.extents import OpenAxis, Spans, atoms
from bngraph.frontends.traces import Untraceable
from bngraph.graph.node import Node, size, walk
from bngraph.graph.patterns import Pattern
from bngraph.graph.symbolic import all_of
from bngraph.graph.trace import unused_name

_PLAIN_NAMES = "nthwuvpq"


def is_free(axis: OpenAxis) -> bool:
    return not (axis.is_fixed or axis.is_given)


def longest_run(
    inputs: Sequence[Spans], roots: Iterable[Node], names: Mapping[OpenAxis, str]
) -> list[OpenAxis]:
    """The most neighbours that always go together, as whole dimensions of no parameter."""
    nodes = [node for node in walk(roots) if node.is_reduction or node.op == "size"]
    groups = [*({names[a] for a in atoms(*spans)} for spans in inputs), *(n.attr for n in nodes)]
    split = {
        axis for spans in inputs for span in spans if len(atoms(span)) > 1 for axis in atoms(span)
    }

    def company(span: list[OpenAxis]) -> tuple[bool, ...]:
        usable = len(span) == 1 and is_free(span[0]) and span[0] not in split
        return tuple(names[span[0]] in group for group in groups) if usable else ()

    def lies_together(run: list[OpenAxis], spans: Spans) -> bool:
        own = [atoms(span) for span in spans]
        places = (own[at : at + len(run)] for at in range(len(own)))
        return run[0] not in atoms(*spans) or [[axis] for axis in run] in places

    neighbours = itertools.groupby(map(atoms, inputs[0]), company)
    runs = [atoms(*spans) for key, spans in neighbours if key]
    # A lone axis that is reduced reads better under a name.
    runs = [run for run in runs if len(run) > 1 or not any(names[run[0]] in n.attr for n in nodes)]
    whole = (run for run in runs if all(lies_together(run, spans) for spans in inputs))
    return max(whole, key=len, default=[])


def named_axes(
    inputs: Sequence[Spans], run: Collection[OpenAxis], taken: Collection[str]
) -> dict[OpenAxis, str]:
    names, plain = dict.fromkeys(run, "..."), itertools.cycle(_PLAIN_NAMES)
    for spans in inputs:
        for at, span in enumerate(map(atoms, spans)):
            for axis in (each for each in span if each not in names):
                if len(span) > 1:
                    wish = "groups" if axis is span[0] else "k"
                else:
                    wish = "d" if at == len(spans) - 1 else next(plain) if is_free(axis) else "c"
                names[axis] = unused_name(wish, {*taken, *names.values()})
    return names


def pattern_for(spans: Spans, names: Mapping[OpenAxis, str]) -> Pattern:
    items = [tuple(names[axis] for axis in atoms(span)) for span in spans]
    return Pattern(tuple(i for at, i in enumerate(items) if i != ("...",) or at == items.index(i)))


def given_sizes(inputs: Sequence[Spans]) -> list[OpenAxis]:
    """The parts of split dimensions whose lengths no shape tells."""
    spans = [atoms(span) for each in inputs for span in each]
    known, given = {span[0] for span in spans if len(span) == 1}, list[OpenAxis]()
    for span in spans:
        unknown = sorted((axis for axis in span if axis not in known), key=lambda a: not a.is_given)
        given += unknown[:-1]
        known.update(span)
    return given


def requirements(
    guards: Iterable[Any], symbols: Mapping[Any, list[OpenAxis]], names: Mapping[OpenAxis, str]
) -> list[Node]:
    """The guards that some sizes would break. `symbols` has the axes that each symbol spans."""
    found = []
    for guard in guards:
        spans = {symbol: atoms(symbols.get(symbol, ())) for symbol in guard.free_symbols}
        if _always_holds(guard, spans):
            continue
        try:
            sizes = {symbol: size(names[axis] for axis in span) for symbol, span in spans.items()}
            found.append(all_of([guard], sizes))
        except ValueError:
            raise Untraceable(f"it branches on sizes, by {guard}") from None
    return found


def _always_holds(guard: Any, spans: Mapping[Any, list[OpenAxis]]) -> bool:
    free = list(dict.fromkeys(axis for axis in atoms(*spans.values()) if is_free(axis)))
    near = {abs(int(n)) + step for n in guard.atoms(sympy.Integer) for step in (-1, 0, 1)}
    choices = sorted({2, 3, 10_007, *(length for length in near if 1 < length < 2**40)})
    for lengths in itertools.islice(itertools.product(choices, repeat=len(free)), 2000):
        chosen = dict(zip(free, lengths, strict=True))
        values = {s: math.prod(chosen.get(a, a.length) for a in span) for s, span in spans.items()}
        if not guard.xreplace({symbol: sympy.Integer(n) for symbol, n in values.items()}):
            return False
    return True
