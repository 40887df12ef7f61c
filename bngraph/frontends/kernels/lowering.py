"""Turns a term into a graph over whole arrays, given which position each axis stands at."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import sympy

from bngraph.frontends.axes import Dim
from bngraph.frontends.kernels.addresses import boxes, position_along, readings
from bngraph.frontends.kernels.conditions import Facts, equal
from bngraph.frontends.kernels.padding import Padding
from bngraph.frontends.kernels.session import active, stop_at
from bngraph.frontends.kernels.terms import (
    Fold,
    IndexTerm,
    Read,
    Unknown,
    Whereabouts,
    content_of,
    free_iterators,
    iterators_in,
    leaves,
)
from bngraph.frontends.traces import Site
from bngraph.frontends.tracing.picking import picked
from bngraph.frontends.tracing.sizes import holds, node_of_size
from bngraph.graph.node import ONE, ZERO, Node, apply, const, position, reduce_over
from bngraph.graph.primitives import REDUCTIONS

_RELATIONS = {"==": "eq", "!=": "ne", ">": "gt", ">=": "ge"}
_CONNECTIVES = {sympy.And: "and", sympy.Or: "or", sympy.Not: "not"}


def truth_of(condition: Any, facts: Facts) -> bool | None:
    """A condition on sizes alone is a branch, as it would be in the launcher."""
    if (known := active().decides(facts, condition)) is not None or iterators_in(condition):
        return known
    if condition.is_Relational:
        return holds(condition.func, *condition.args)
    parts = [truth_of(each, facts) for each in condition.args]
    return bool(condition.func(*parts))


@dataclass(frozen=True)
class Lowering:
    """The graph, at the positions `bound`, equals the term wherever `facts` hold."""

    facts: Facts
    bound: Mapping[Dim, Any]
    # The accesses whose values are used, and the line at which each term was computed.
    used: set[int]
    sites: Mapping[Node, Site]
    _done: dict[Node, Node] = field(default_factory=dict, init=False)

    def graph(self, term: Node) -> Node:
        if term not in self._done:
            self._done[term] = node = self._lowered(term)
            if term in self.sites:
                active().sites.setdefault(node, self.sites[term])
        return self._done[term]

    def _lowered(self, term: Node) -> Node:
        match content := content_of(term):
            case IndexTerm(expression, site):
                return (self._test if term.boolean else self._number)(expression, site)
            case Read():
                return self._read(content)
            case Fold():
                return self._folded(content)
            case Unknown(reason, site):
                stop_at(site, reason)
        if not term.args:
            return term
        first = self.graph(term.args[0])
        if term.op == "where" and first.op == "const":
            return self.graph(term.args[1 if first.attr else 2])
        operands = [first, *map(self.graph, term.args[1:])]
        return (
            _connected(term.op, operands) if term.op in ("and", "or") else apply(term.op, *operands)
        )

    def _test(self, condition: Any, site: Site | None) -> Node:
        if (known := truth_of(condition, self.facts)) is not None:
            return const(int(known))
        if condition.func in _CONNECTIVES:
            first, *others = (self._test(each, site) for each in condition.args)
            for other in others:
                first = _connected(_CONNECTIVES[condition.func], [first, other])
            return first if others else apply("not", first)
        condition = condition if condition.rel_op in _RELATIONS else condition.reversed
        return apply(_RELATIONS[condition.rel_op], *(self._number(e, site) for e in condition.args))

    def _number(self, expression: Any, site: Site | None) -> Node:
        if not iterators_in(expression):
            sizes = all(each.name in active().hints for each in expression.free_symbols)
            if sizes and not expression.atoms(sympy.Function):
                return node_of_size(expression)
            stop_at(site, f"a result depends on {expression}, which is no size of the rule's")
        for axis in (axis for run in self.bound for axis in run):
            if active().proves(self.facts, equal(expression, position_along((axis,), self.bound))):
                return position(axis)
        stop_at(site, "a result depends on the number of a program, a lane or a round")

    def _read(self, read: Read) -> Node:
        self.used.add(read.access)
        node = read.array
        for run, index in read.place:
            if read.array.axes.isdisjoint(run):
                continue
            wanted = position_along(run, self.bound)
            if index.is_Integer and len(run) == 1 and run[0] in active().short_axes:
                node = picked(node, ((run[0], int(index)),))
            elif wanted is None or not active().proves(self.facts, equal(index, wanted)):
                stop_at(
                    read.site,
                    f"it reads along {' '.join(run)} at a position other than the result's",
                )
        return node

    def _folded(self, fold: Fold) -> Node:
        combine, identity = REDUCTIONS[fold.op].combine, const(REDUCTIONS[fold.op].identity)
        first, *others = [self._reduced(e) for e in _pieces(fold) if e.body is not identity] or [
            identity
        ]
        for other in others:
            first = apply(combine, first, other)
        return first

    def _reduced(self, fold: Fold) -> Node:
        """Its variables must meet each element of some axes once, and add nothing elsewhere."""
        session, place = active(), _place_of(fold)
        along = " along " + " ".join(axis for run, _ in place for axis in run) if place else ""
        covering = (
            box
            for box in boxes(place, fold.variables)
            if session.proves((*self.facts, *box), sympy.And(*fold.domain))
        )
        if (box := next(covering, None)) is None:
            stop_at(fold.site, f"it is not shown that this {fold.op} takes in every element{along}")
        padding = Padding(fold.variables)
        for condition in box:
            everywhere = (*self.facts, *fold.domain)
            if not session.proves(everywhere, condition) and not padding.leaves_unchanged(
                fold, (*everywhere, sympy.Not(condition))
            ):
                reason = f"lanes past the last element{along} may change this {fold.op}"
                other = f"this {fold.op} runs over no axis of the rule's, or over a part of one"
                stop_at(fold.site, reason if place else other, suspect=bool(place))
        axes = {axis for run, _ in place for axis in run}
        kept = {run: at for run, at in self.bound.items() if axes.isdisjoint(run)}
        # Of a run that shares axes with the reduction, the others stay where they are.
        kept |= {
            (axis,): position_along((axis,), self.bound)
            for run in self.bound.keys() - kept.keys()
            for axis in run
            if axis not in axes
        }
        inner = replace(self, facts=(*self.facts, *box), bound=kept | dict(place))
        return reduce_over(fold.op, inner.graph(fold.body), axes)


def _connected(op: str, operands: list[Node]) -> Node:
    neutral, absorbing = (ONE, ZERO) if op == "and" else (ZERO, ONE)
    left = [each for each in operands if each is not neutral] or [neutral]
    return absorbing if absorbing in left else apply(op, *left) if left[1:] else left[0]


def _positions(term: Node) -> Iterator[tuple[Dim, Any]]:
    for _, content in leaves(term):
        if isinstance(content, Read):
            yield from content.place
        elif isinstance(content, Fold):
            yield from _positions(content.body)


def _place_of(fold: Fold) -> Whereabouts:
    """The axes that a fold runs over, as its reads show them."""
    place, left = dict[Dim, Any](), set(fold.variables)
    for run, index in sorted(_positions(fold.body), key=lambda each: -len(each[0])):
        is_new = not any(set(run) & set(other) for other in place)
        if is_new and iterators_in(index) <= left and any(readings(index)):
            place[run] = index
            left -= iterators_in(index)
    return tuple(place.items())


def _pieces(fold: Fold) -> list[Fold]:
    """Joins a fold with those inside it that run along the same axes, block by block."""

    def is_part(inner: Any) -> bool:
        return isinstance(inner, Fold) and any(
            iterators_in(index) & set(inner.variables) and iterators_in(index) & set(fold.variables)
            for _, index in _positions(inner.body)
        )

    def has_parts(term: Node) -> bool:
        return not free_iterators(term).isdisjoint(fold.variables) and any(
            is_part(content) or (isinstance(content, Fold) and has_parts(content.body))
            for _, content in leaves(term)
        )

    def split(term: Node) -> list[Fold]:
        if not has_parts(term):
            return [replace(fold, body=term)]
        if isinstance(inner := content_of(term), Fold) and inner.op == fold.op:
            variables, domain = fold.variables + inner.variables, fold.domain + inner.domain
            return _pieces(replace(inner, variables=variables, domain=domain))
        marked, is_sum = [has_parts(each) for each in term.args], fold.op == "sum"
        if term.op == REDUCTIONS[fold.op].combine:
            return [piece for each in term.args for piece in split(each)]
        if is_sum and term.op == "sub":
            return split(term.args[0] + -term.args[1])
        identity = const(REDUCTIONS[fold.op].identity)
        is_choice = term.op == "where" and not marked[0] and identity in term.args[1:]
        scales = term.op in ("neg", "mul") or (term.op == "div" and marked[0])
        if sum(marked) != 1 or not (is_choice or (is_sum and scales)):
            stop_at(fold.site, f"the results of single blocks are not simply joined by a {fold.op}")
        at = marked.index(True)
        return [
            replace(each, body=apply(term.op, *term.args[:at], each.body, *term.args[at + 1 :]))
            for each in split(term.args[at])
        ]

    return split(fold.body)
