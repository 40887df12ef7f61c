"""Values that are zero wherever a condition fails, with the condition kept apart.

`where(m, g, 0) * d` is NaN where `d` is; `where(m, g * d, 0)` is not. Derivatives carry their
conditions beside them and select last, so what a `where` left out reaches nothing.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce

from bngraph.graph.node import ONE, ZERO, Axes, Node, apply, sum_over


def negation(condition: Node) -> Node:
    return condition.args[0] if condition.op == "not" else apply("not", condition)


def conjunction(conditions: Iterable[Node]) -> Node:
    listed = list(conditions)
    return reduce(lambda left, right: apply("and", left, right), listed) if listed else ONE


def conjuncts(condition: Node) -> tuple[Node, ...]:
    if condition.op == "and":
        return tuple(dict.fromkeys(part for arg in condition.args for part in conjuncts(arg)))
    return () if condition is ONE else (condition,)


def selecting_gates(forward: Iterable[Node]) -> set[Node]:
    """The conditions that come from a rule's own `where`, and not from a kink."""
    tests = [node.args[0] for node in forward if node.op == "where"]
    return {gate for test in tests for gate in (*conjuncts(test), *conjuncts(negation(test)))}


def select(gates: Iterable[Node], value: Node) -> Node:
    """`value` where every gate holds, and zero elsewhere."""
    return ZERO if value is ZERO else apply("where", conjunction(gates), value, ZERO)


def is_negated(node: Node) -> bool:
    return node.op == "neg" or (node.op == "const" and node.attr < 0)


def plus(left: Node, right: Node) -> Node:
    """A sum as a person would write it: `a - b` for `a + -b`."""
    if is_negated(right):
        return left - -right if left is not ZERO else right
    return right - left.args[0] if left.op == "neg" and right is not ZERO else left + right


@dataclass(frozen=True)
class Gated:
    """A value that is `whole` keeps its sign inside products, so that it can be shown by name."""

    value: Node
    gates: tuple[Node, ...] = ()
    whole: bool = False

    @property
    def node(self) -> Node:
        return select(self.gates, self.value)

    def __bool__(self) -> bool:
        return self.value is not ZERO

    def __mul__(self, other: Gated) -> Gated:
        gates = tuple(dict.fromkeys(self.gates + other.gates))
        if any(gate is ZERO or (gate.op == "not" and gate.args[0] in gates) for gate in gates):
            return NOTHING
        return Gated(times(self.value, other.value, self.whole), gates)

    def __add__(self, other: Gated) -> Gated:
        if not (self and other):
            return self or other
        shared = tuple(gate for gate in self.gates if gate in other.gates)
        mine, theirs = ([g for g in each.gates if g not in shared] for each in (self, other))
        if len(mine) == 1 and theirs == [negation(mine[0])]:
            return Gated(apply("where", mine[0], self.value, other.value), shared)
        if mine and theirs:
            shared += (apply("or", conjunction(mine), conjunction(theirs)),)
        return Gated(plus(select(mine, self.value), select(theirs, other.value)), shared)

    def summed(self, axes: Axes) -> Gated:
        inside = [gate for gate in self.gates if gate.axes & axes]
        outside = tuple(gate for gate in self.gates if gate not in inside)
        if self.value.op == "neg":
            return Gated(-sum_over(select(inside, self.value.args[0]), axes), outside)
        return Gated(sum_over(select(inside, self.value), axes), outside)


NOTHING = Gated(ZERO)


def times(value: Node, factor: Node, whole: bool = False) -> Node:
    """A product as a person would write it: the sign outside, and `a / b` for `a * (1 / b)`."""
    if is_negated(factor):
        return -times(value, -factor, whole)
    if value.op == "neg" and not whole:
        return -times(value.args[0], factor)
    if factor.op == "div" and factor.args[0] is ONE:
        return value / factor.args[1]
    return value * factor
