"""Values that are zero wherever a condition fails, with the condition kept apart.

`where(m, g, 0) * d` is NaN where `d` is; `where(m, g * d, 0)` is not. Derivatives carry their
conditions beside them and select last, so what a `where` left out reaches nothing.
"""

from __future__ import annotations

from dataclasses import dataclass

from bngraph.graph.node import ONE, ZERO, Axes, Node, apply, sum_over
from bngraph.graph.selection import conjunction, is_negated, negation, plus, select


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
