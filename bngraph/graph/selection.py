"""Builds and takes apart conditions, and the selections that they make."""

from collections.abc import Iterable
from functools import reduce

from bngraph.graph.node import ONE, ZERO, Node, apply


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
