"""Arrays as the user's code sees them: each dimension is a run of the graph's axes."""

import math
from collections.abc import Iterable, Mapping
from fractions import Fraction
from functools import lru_cache, partial
from typing import NamedTuple, TypeAlias

import numpy as np

from bngraph.graph import slicing
from bngraph.graph.evaluation import Array
from bngraph.graph.node import (
    PI,
    Node,
    apply,
    const,
    input_node,
    position,
    rebuild,
    walk,
)
from bngraph.graph.placement import place

# `()` is a dimension of length one, and `("h", "w")` is two axes that were merged.
Dim: TypeAlias = tuple[str, ...]
Dims: TypeAlias = tuple[Dim, ...]
Sizes: TypeAlias = Mapping[str, int]


class Value(NamedTuple):
    node: Node
    dims: Dims


def flat(dims: Iterable[Dim]) -> Dim:
    return sum(dims, ())


def dims_text(dims: Dims) -> str:
    return f"({', '.join('*'.join(dim) or '1' for dim in dims)})"


def shape_of(dims: Dims, sizes: Sizes) -> tuple[int, ...]:
    return tuple(math.prod(sizes[axis] for axis in dim) for dim in dims)


def to_dims(array: Array, dims: Dims, sizes: Sizes) -> Array:
    """A dense copy, in the shape of `dims`, of an array that has one dimension per axis."""
    return np.array(place(flat(dims), sizes, shape_of(dims, sizes)).leave(array), order="C")


def from_dims(array: Array, dims: Dims, sizes: Sizes) -> Array:
    return np.asarray(place(flat(dims), sizes).enter(np.asarray(array)))


def exact(number: float) -> Fraction:
    """The real number that a float was written for: `1 / 3` is a third, and `3 * 0.1` is 0.3."""
    binary = Fraction(number)
    for simple in (Fraction(f"{number:.12g}"), binary.limit_denominator(1000)):
        if abs(simple - binary) <= 2 * math.ulp(number):
            return simple
    return binary


@lru_cache(maxsize=256)
def constant(number: float) -> Node:
    """Like `exact`, and it also knows roots and pi, as in `sqrt(2 / pi)`."""
    if math.isinf(number):
        return const(number)
    rational = exact(number)
    if rational.denominator > 10**12 and 1e-2 < abs(number) < 1e2:
        for power in (0, 1, -1, 2, -2):
            square = number**2 / math.pi**power
            if math.isclose(
                simple := Fraction(square).limit_denominator(64), square, rel_tol=2e-15
            ):
                root = apply("sqrt", const(simple)) * PI ** Fraction(power, 2)
                return root if number > 0 else -root
    return const(rational)


def split_axes(roots: Iterable[Node], parts: Mapping[str, Dim]) -> dict[Node, Node]:
    """What each node becomes once each run of axes is spelled out as `parts`."""

    def recognised(node: Node) -> Node:
        return constant(float(node.attr)) if node.attr.denominator > 10**12 else node

    return slicing.split_axes(roots, parts, recognised)


def rename_axes(root: Node, names: Mapping[str, str]) -> Node | None:
    """Renames the axes that `root` has, not those it sums over. `None` if two would collide."""
    for old, new in names.items():
        image: dict[Node, Node] = {}
        for node in walk([root], stop=partial(_lacks, old)):
            if old not in node.axes:
                image[node] = node
            elif new in node.axes or (node.is_reduction and new in node.attr):
                return None
            elif node.op == "position":
                image[node] = position(new)
            elif node.op == "input":
                axes = node.axes - {old} | {new}
                image[node] = input_node(node.attr, axes, boolean=node.boolean)
            else:
                image[node] = rebuild(node, (image[arg] for arg in node.args))
        root = image[root]
    return root


def _lacks(axis: str, node: Node) -> bool:
    return axis not in node.axes


def signed_terms(root: Node) -> list[tuple[int, Node]]:
    """The terms that a chain of additions and subtractions adds up, each with its sign."""
    terms, pending = list[tuple[int, Node]](), [(1, root)]
    while pending and len(terms) < 1000:
        sign, node = pending.pop()
        if node.op in ("add", "sub"):
            pending += [(sign if node.op == "add" else -sign, node.args[1]), (sign, node.args[0])]
        elif node.op == "neg":
            pending.append((-sign, node.args[0]))
        elif not node.is_const(0):
            terms.append((sign, node))
    return terms + pending
