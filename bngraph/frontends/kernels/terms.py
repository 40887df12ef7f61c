"""What a kernel computes for one value of its iterators: program ids, loop counters and lanes.

A term is a graph with no axes. Its inputs carry one of the classes below in place of a name.
"""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import sympy

from bngraph.frontends.axes import Dim
from bngraph.frontends.kernels.conditions import Facts
from bngraph.frontends.traces import Site
from bngraph.graph.node import Node, input_node, substitute, walk

# For each run of axes that lie one within the other, the position along it.
Whereabouts = tuple[tuple[Dim, Any], ...]
_MARK = "@"


def iterator(name: str) -> Any:
    return sympy.Symbol(_MARK + name, integer=True, nonnegative=True)


def iterators_in(expression: Any) -> frozenset[Any]:
    return frozenset(each for each in expression.free_symbols if each.name[0] == _MARK)


def lane(from_the_right: int) -> Any:
    return iterator(f"lane{from_the_right}")


@dataclass(frozen=True)
class IndexTerm:
    """An integer or a truth that depends on nothing but iterators and sizes."""

    expression: Any
    site: Site | None


@dataclass(frozen=True)
class Read:
    """One element of what an array held when access number `access` read it."""

    array: Node
    place: Whereabouts
    access: int
    site: Site | None


@dataclass(frozen=True)
class Fold:
    """A reduction of `body` over all values of `variables` that satisfy `domain`."""

    op: str
    variables: tuple[Any, ...]
    domain: Facts
    body: Node
    site: Site | None


@dataclass(frozen=True)
class Unknown:
    """It stops a proof if it reaches a result. `key` tells it from others, lane by lane."""

    reason: str
    site: Site | None
    key: Any = sympy.S.Zero
    is_finite: bool = False


Leaf = IndexTerm | Read | Fold | Unknown


def leaf(content: Leaf, *, boolean: bool = False) -> Node:
    name: Any = content
    return input_node(name, boolean=boolean)


def content_of(term: Node) -> Leaf | None:
    return term.attr if term.op == "input" else None


def leaves(term: Node) -> Iterator[tuple[Node, Leaf]]:
    return ((node, node.attr) for node in walk([term]) if node.op == "input")


@functools.lru_cache(maxsize=16384)
def free_iterators(term: Node) -> frozenset[Any]:
    match content_of(term):
        case IndexTerm(expression) | Unknown(key=expression):
            return iterators_in(expression)
        case Read(place=place):
            parts = [iterators_in(index) for _, index in place]
        case Fold(variables=variables, domain=domain, body=body):
            return free_iterators(body).union(*map(iterators_in, domain)) - set(variables)
        case _:
            parts = list(map(free_iterators, term.args))
    return frozenset().union(*parts)


def renamed(term: Node, names: Mapping[Any, Any]) -> Node:
    def rename(content: Leaf) -> Leaf:
        match content:
            case IndexTerm(expression):
                return replace(content, expression=expression.xreplace(names))
            case Read(place=place):
                return replace(content, place=tuple((run, at.xreplace(names)) for run, at in place))
            case Fold(domain=domain, body=body):
                moved = tuple(fact.xreplace(names) for fact in domain)
                return replace(content, domain=moved, body=renamed(body, names))
        return replace(content, key=content.key.xreplace(names))

    changes = {
        node: leaf(rename(content), boolean=node.boolean)
        for node, content in leaves(term)
        if not free_iterators(node).isdisjoint(names)
    }
    return substitute([term], changes)[0]
