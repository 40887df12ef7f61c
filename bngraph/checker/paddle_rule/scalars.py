"""Follows the sizes and float attributes that a C++ rule computes with and branches on."""

import math
import operator
from dataclasses import dataclass, field
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from bngraph.frontends.axes import Sizes, constant
from bngraph.graph.formulas import formula
from bngraph.graph.node import ONE, ZERO, Node, apply, const, size


class Quantity(NamedTuple):
    """A number in this call, and what it is in every call."""

    value: float
    node: Node


@dataclass
class CallPath:
    """The way that a call took. It is that of all sizes and floats, apart from those listed."""

    sizes: Sizes
    # The axes whose lengths the rule is given as plain numbers.
    pinned: Sizes
    # Why the recording says nothing about other calls.
    doubt: str = ""
    # The axes at whose length 1, and the floats at which values, a test comes out otherwise.
    ones: dict[str, None] = field(default_factory=dict)
    floats: dict[tuple[str, float], None] = field(default_factory=dict)
    # For each float, the values on whose two sides a test comes out differently.
    bounds: dict[str, set[float]] = field(default_factory=dict)
    conditions: dict[str, None] = field(default_factory=dict)

    def stop(self, reason: str) -> None:
        self.doubt = self.doubt or reason

    def literal(self, value: float) -> Quantity:
        if math.isnan(value):
            self.stop("it has a constant that is NaN")
            return Quantity(value, ZERO)
        if (meant := _before_rounding(value)) != value:
            self.assume(f"{value:.9g} stands for {self._show(_constant(meant))}")
        return Quantity(value, _constant(meant))

    def assume(self, condition: str) -> None:
        self.conditions[condition] = None

    def extent(self, axes: frozenset[str]) -> Node:
        is_known = axes <= self.pinned.keys()
        return _constant(math.prod(self.pinned[a] for a in axes)) if is_known else size(axes)

    def axes_of(self, extent: Node) -> frozenset[str] | None:
        """The axes whose lengths multiply to this."""
        if extent.op == "size" or extent is ONE:
            return extent.attr if extent.op == "size" else frozenset()
        return next((frozenset([a]) for a, n in self.pinned.items() if extent.is_const(n)), None)

    def combine(self, op: str, left: Node, right: Node) -> Node:
        """Like `apply`, but products and exact quotients of sizes stay sizes."""
        if "size" in (left.op, right.op):
            ours, theirs = self.axes_of(left), self.axes_of(right)
            if ours is not None and theirs is not None:
                if op == "mul" and not ours & theirs:
                    return self.extent(ours | theirs)
                if op == "div" and theirs <= ours:
                    return self.extent(ours - theirs)
        return apply(op, left, right)

    def arithmetic(self, op: str, kind: Quantity, *operands: Quantity) -> Node:
        """`kind` is 0 for floats, 1 for signed integers and 2 for unsigned ones."""
        nodes = [each.node for each in operands]
        if len(nodes) == 1:
            return apply(op, *nodes)
        result = self.combine("div" if op == "rem" else op, *nodes)
        if kind.value and op in ("div", "rem") and not is_count(result):
            self.stop(f"it rounds {self._show(result)} to an integer")
        if kind.value == 2 and not is_count(result):
            self.stop(f"{self._show(result)} is unsigned, and may wrap around")
        return ZERO if op == "rem" else result

    def escape(self, number: Quantity) -> None:
        self.stop(f"{self._show(number.node)} becomes a plain C++ number, which is not followed")

    def compare(self, relation: str, left: Quantity, right: Quantity) -> None:
        if not self._is_settled(relation, left, right):
            self.stop(f"it compares {self._show(left.node)} with {self._show(right.node)}")

    def _is_settled(self, relation: str, left: Quantity, right: Quantity) -> bool:
        holds = getattr(operator, relation)
        mirrored = relation.translate(str.maketrans("lg", "gl"))
        if left.node is right.node or left.node.op == right.node.op == "const":
            return True
        if left.node.op == "const" or (right.node.op == "input" and not left.node.axes):
            return left.node.op != "input" and self._is_settled(mirrored, right, left)
        is_literal = right.node.op == "const" or math.isinf(right.value)
        if left.node.op == "input" and is_literal:
            self.floats[left.node.attr, right.value] = None
            if relation not in ("eq", "ne") and math.isfinite(right.value):
                self.bounds.setdefault(left.node.attr, set()).add(right.value)
            return left.value != right.value
        # The count of a partly dynamic shape is a negative multiple of a size.
        if left.node.op == "mul" and right.node.op == "const" and (found := _multiple(left.node)):
            factor, axes = found
            bound = right.node.attr / factor
            sides = Quantity(0, size(axes)), Quantity(float(bound), const(bound))
            return self._is_settled(relation if factor > 0 else mirrored, *sides)
        if left.node.op != "size" or right.node.op != "const":
            return False
        below = math.floor(right.value)
        lengths = [max(2, length) for length in (2, below, below + 1)]
        if holds(1, right.value) != holds(2, right.value):
            self.ones |= dict.fromkeys(sorted(left.node.attr - self.pinned.keys()))
        return len({holds(length, right.value) for length in lengths}) == 1

    def _show(self, node: Node) -> str:
        return formula(node, {}, tuple(self.sizes))


def _multiple(node: Node) -> tuple[Fraction, frozenset[str]] | None:
    """A constant other than 0, and distinct axes, whose product this is."""
    if node.op == "size":
        return Fraction(1), node.attr
    if node.op == "const" and node.attr:
        return node.attr, frozenset()
    left, right = map(_multiple, node.args) if node.op == "mul" else (None, None)
    if left and right and not left[1] & right[1]:
        return left[0] * right[0], left[1] | right[1]
    return None


def is_count(node: Node) -> bool:
    """Whether this is a whole number, from 0 up, at all sizes."""
    if node.op in ("add", "mul"):
        return all(map(is_count, node.args))
    return node.op == "size" or (node.op == "const" and node.attr >= 0 and node.attr % 1 == 0)


@lru_cache(1024, typed=True)
def _constant(value: float) -> Node:
    return const(value) if isinstance(value, int) else constant(value)


@lru_cache(1024, typed=True)
def _before_rounding(value: float) -> float:
    """What a C `float` stands for: a short decimal or fraction, or a root such as sqrt(2 / pi)."""
    is_short = isinstance(value, int) or math.frexp(value)[0] * 2**16 % 1 == 0
    if is_short or not 1e-37 < abs(value) < 1e37 or float(np.float32(value)) != value:
        return value
    squares = (
        Fraction(value**2 / math.pi**power).limit_denominator(16) * math.pi**power
        for power in (0, 1, -1, 2, -2)
    )
    guesses = [float(f"{value:.4g}"), float(Fraction(value).limit_denominator(64))]
    guesses += [math.copysign(math.sqrt(each), value) for each in squares if abs(value) < 10]
    guesses.append(float(f"{value:.6g}"))
    return next((each for each in guesses if math.isclose(each, value, rel_tol=2**-23)), value)
