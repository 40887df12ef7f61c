"""Rewrites that change no value over the reals, and keep rounding from giving a wrong number."""

from collections.abc import Iterable

from bngraph.graph.node import ZERO, Node, apply, rebuild, size, substitute, sum_over, walk
from bngraph.prover.domain import divisor_of


def nan_if_infinite(value: Node) -> Node:
    return value + apply("mul", value, ZERO)


def guarded_operand(node: Node) -> Node | None:
    """The value that `nan_if_infinite` was given, if it made `node`."""
    value = node.args[0] if node.op == "add" else None
    return value if value and node is nan_if_infinite(value) else None


def _sums_powers(node: Node) -> bool:
    term = node.args[0] if node.op == "sum" else node
    term = term.args[1] if term.op == "where" else term
    is_power = term.op == "pow" or (term.op == "mul" and term.args[0] is term.args[1])
    return node.op == "sum" and is_power


def overflow_made_visible(roots: Iterable[Node]) -> dict[Node, Node]:
    """Dividing by a sum of squares that has overflowed gives NaN, in place of silent zeros."""
    image: dict[Node, Node] = {}
    grows: set[Node] = set()
    for node in walk(roots):
        args, divisor = [image[arg] for arg in node.args], divisor_of(node)
        if divisor in grows:
            args[node.op == "div"] = nan_if_infinite(image[divisor])
        elif _sums_powers(node) or (
            not node.boolean and any(arg in grows and arg.axes == node.axes for arg in node.args)
        ):
            grows.add(node)
        image[node] = rebuild(node, args)
    return image


def _averages(mean: Node, value: Node) -> bool:
    """Whether it is the mean of `value`, over all elements or over those that a mask selects."""
    if mean.op != "div" or mean.args[0].op != "sum":
        return False
    total, count = mean.args
    term = total.args[0]
    if term.op != "where" or term.args[1:] != (value, ZERO):
        return term is value and count is size(total.attr)
    selected = sum_over(term.args[0], total.attr)
    return count in (selected, apply("maximum", selected, 1))


def recentred(roots: Iterable[Node]) -> tuple[dict[Node, Node], list[Node]]:
    """`x - mean` has its own mean taken off, which is what rounding left in the first.

    Returns what each node becomes, and those differences.
    """
    image: dict[Node, Node] = {}
    differences = []
    for node in walk(roots):
        image[node] = rough = rebuild(node, (image[arg] for arg in node.args))
        if node.op == "sub" and _averages(node.args[1], node.args[0]):
            image[node] = rough - substitute([rough.args[1]], {rough.args[0]: rough})[0]
            differences.append(node)
    return image, differences
