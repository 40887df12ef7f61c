"""Functions that are built from primitives, for rules and for front ends alike."""

from collections.abc import Iterable, Sequence

from bngraph.graph.node import (
    INFINITY,
    PI,
    Node,
    Operand,
    apply,
    const,
    max_over,
    position,
    sum_over,
)


def silu(x: Node) -> Node:
    return x * apply("sigmoid", x)


def gelu(x: Node, approximate: str = "none") -> Node:
    if approximate == "none":
        return x / 2 * (1 + apply("erf", x / apply("sqrt", const(2))))
    return x / 2 * (1 + apply("tanh", apply("sqrt", 2 / PI) * (x + 0.044715 * x**3)))


def softplus(x: Node, beta: Operand = 1, threshold: Operand = 20) -> Node:
    scaled = x * beta
    smooth = apply("log1p", apply("exp", scaled)) / beta
    return apply("where", apply("gt", scaled, threshold), x, smooth)


def mish(x: Node) -> Node:
    return x * apply("tanh", softplus(x))


def min_over(x: Node, axes: Iterable[str]) -> Node:
    return -max_over(-x, axes)


def logsumexp(x: Node, axes: Iterable[str]) -> Node:
    """An infinite maximum is not taken out, as that would leave NaN."""
    listed = list(axes)
    largest = max_over(x, listed)
    finite = apply("gt", INFINITY, apply("abs", largest))
    shift = apply("stop_gradient", apply("where", finite, largest, 0))
    return apply("log", sum_over(apply("exp", x - shift), listed)) + shift


def take(x: Node, index: Operand, axis: str) -> Node:
    """An index that is out of range picks 0."""
    return sum_over(apply("where", apply("eq", position(axis), index), x, 0), [axis])


def stack(parts: Sequence[Node], axis: str) -> Node:
    *others, stacked = parts
    for index, part in reversed(list(enumerate(others))):
        stacked = apply("where", apply("eq", position(axis), index), part, stacked)
    return stacked if others else apply("where", apply("eq", position(axis), 0), stacked, 0)
