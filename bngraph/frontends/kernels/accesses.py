"""A launch's loads and stores, each done for all programs and rounds at once.

That gives what the real order gives if any two accesses to a cell, of which one writes, come from
the same program in the same round of every loop around both. `check_order` demands it.
"""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import sympy

from bngraph.frontends.axes import signed_terms
from bngraph.frontends.kernels.addresses import AxisStrides, boxes, digits_of, place_of
from bngraph.frontends.kernels.conditions import Facts, equal
from bngraph.frontends.kernels.lowering import Lowering
from bngraph.frontends.kernels.partial_sums import parts_of
from bngraph.frontends.kernels.session import PARTS, active, stop_at
from bngraph.frontends.kernels.terms import (
    Fold,
    IndexTerm,
    Read,
    Whereabouts,
    content_of,
    iterators_in,
    leaf,
)
from bngraph.frontends.traces import Site
from bngraph.frontends.tracing.array import Symbolic
from bngraph.frontends.tracing.picking import picked, replaced
from bngraph.graph.node import ZERO, Node

Action = Literal["load", "store", "add", "atomic add"]


@dataclass(frozen=True, eq=False)
class Region:
    """An array as a kernel is given it. Unless it `is_writable`, its elements may share cells."""

    name: str
    array: Symbolic
    layout: AxisStrides
    kind: str
    is_writable: bool = True


class Situation(NamedTuple):
    """Where a statement stands: its iterators, and all that is known of them."""

    programs: tuple[Any, ...]
    loops: tuple[Any, ...]
    lanes: tuple[Any, ...]
    facts: Facts
    site: Site | None


@dataclass(frozen=True)
class _Access:
    action: Action
    region: Region
    place: Whereabouts
    at: Situation

    def role_of(self, variable: Any) -> object:
        """How the cell tells the value of an iterator; `None` if it does not."""
        if active().proves(self.at.facts, equal(variable, 0)):
            return "zero"
        for run, index in self.place:
            digits = digits_of(index, self.at.facts) if index.has(variable) else None
            for digit in (each for each in digits or () if each.variable == variable):
                return run, digit.weight, digit.base
        return None


@dataclass
class Accesses:
    sites: Mapping[Node, Site]
    _made: list[_Access] = field(default_factory=list)
    _used: set[int] = field(default_factory=set)

    def _place(self, region: Region, address: Any, at: Situation) -> Whereabouts:
        if (place := place_of(address, region.layout, at.facts)) is None:
            stop_at(at.site, f"it is not shown that each address is an element of {region.name}")
        return place

    def load(self, region: Region, address: Any, at: Situation) -> Node:
        place, node = self._place(region, address, at), region.array.node
        self._made.append(_Access("load", region, place, at))
        return leaf(Read(node, place, len(self._made) - 1, at.site), boolean=node.boolean)

    def store(
        self, region: Region, address: Any, value: Node, at: Situation, *, atomic: bool
    ) -> None:
        if not region.is_writable:
            stop_at(at.site, f"it writes {region.name}, whose elements may share memory")
        place, array = self._place(region, address, at), region.array
        action: Action = "atomic add" if atomic else "store"
        if not atomic and (step := self._increment(region, place, value, at)) is not None:
            action, value = "add", step
        self._made.append(access := _Access(action, region, place, at))
        short = active().short_axes
        picks = tuple(
            (run[0], int(i))
            for run, i in place
            if i.is_Integer and run[1:] == () and run[0] in short
        )
        node = self._written(
            access, tuple(each for each in place if each[0][0] not in dict(picks)), value
        )
        if action != "store":
            node = picked(array.node, picks) + node
        array.assign(
            array.holding(replaced(array.node, picks, node) if picks else node, array.dims)
        )

    def _increment(
        self, region: Region, place: Whereabouts, value: Node, at: Situation
    ) -> Node | None:
        """What is added to a cell, if the value is that of the cell itself plus something."""

        def is_cell(term: Node) -> bool:
            test = content_of(term.args[0]) if term.op == "where" else None
            if isinstance(test, IndexTerm) and active().proves(at.facts, test.expression):
                return is_cell(term.args[1])
            if not isinstance(read := content_of(term), Read) or read.access < 0:
                return False
            load = self._made[read.access]
            is_current = load.region is region and read.array is region.array.node
            is_latest = all(
                e.action == "load" or e.region.array.buffer is not region.array.buffer
                for e in self._made[read.access :]
            )
            return is_current and is_latest and read.place == place and load.at.loops == at.loops

        terms = signed_terms(value)
        own = next((n for n, (sign, term) in enumerate(terms) if sign == 1 and is_cell(term)), None)
        if own is None:
            return None
        total = ZERO
        for sign, term in terms[:own] + terms[own + 1 :]:
            total = total + term if sign > 0 else total - term
        return total

    def _written(self, access: _Access, place: Whereabouts, value: Node) -> Node:
        """What a store leaves in each cell, or what an addition adds to it."""
        at, name, session = access.at, access.region.name, active()
        variables = (*at.programs, *at.loops, *at.lanes)
        parts = frozenset(axis for run, _ in place for axis in run if axis.startswith(PARTS))
        plain = tuple(each for each in place if parts.isdisjoint(each[0]))
        if any(not parts >= set(run) for run, _ in set(place) - set(plain)):
            stop_at(at.site, f"the rows of {name} are not written one by one")
        if access.action == "store":
            whole = sympy.And(*at.facts)
            if not any(session.proves(box, whole) for box in boxes(place, variables)):
                stop_at(at.site, f"it is not shown that every element of {name} is written")
            if not parts:
                return Lowering(at.facts, dict(place), self._used, self.sites).graph(value)
        apart = {"store": variables, "add": (*at.programs, *at.lanes), "atomic add": ()}
        if any(access.role_of(each) is None for each in apart[access.action]):
            stop_at(at.site, f"an element of {name} may be written more than once", suspect=True)
        own = [each for each in variables if any(each in iterators_in(i) for _, i in plain)]
        box = next((b for b in boxes(plain, own) if session.proves(at.facts, sympy.And(*b))), None)
        if box is None:
            stop_at(at.site, f"it is not shown which elements of {name} are added to")
        summed = tuple(each for each in variables if each not in own)
        lowering = Lowering(box, dict(plain), self._used, self.sites)
        total = lowering.graph(leaf(Fold("sum", summed, at.facts, value, at.site)))
        return parts_of(total, parts) if parts else total

    def check_order(self) -> None:
        relevant = [e for n, e in enumerate(self._made) if e.action != "load" or n in self._used]
        for first, second in itertools.combinations(relevant, 2):
            actions = {first.action, second.action}
            shared = first.region.array.buffer is second.region.array.buffer
            if not shared or actions in ({"load"}, {"atomic add"}):
                continue
            loops = (
                ()
                if actions <= {"add", "atomic add"}
                else set(first.at.loops) & set(second.at.loops)
            )
            for variable in (*first.at.programs, *loops):
                if (role := first.role_of(variable)) is None or role != second.role_of(variable):
                    other = "round" if variable in loops else "program"
                    stop_at(
                        second.at.site,
                        f"another {other} may use the same element of {second.region.name}, in "
                        f"{first.at.site.place if first.at.site else 'this launch'}",
                    )
