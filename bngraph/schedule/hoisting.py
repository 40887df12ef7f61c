"""Regroups products, so that small factors meet each other before they meet a full-size one."""

from collections.abc import Iterable

from bngraph.graph.node import ONE, Node, apply, rebuild, walk
from bngraph.graph.primitives import PRIMITIVES
from bngraph.schedule.program import full_sizes
from bngraph.schedule.safeguards import overflow_made_visible

_DECIDING = {"max", "relu", "abs", "maximum", "minimum", "clip"} | {
    op for op, row in PRIMITIVES.items() if row.boolean or row.jumps
}


def hoist(roots: Iterable[Node]) -> dict[Node, Node]:
    """What each node becomes: `(v * a) * b` is `v * (a * b)`, and `v / a` is `v * (1 / a)`.

    `stop_gradient` is dropped too, as nothing is differentiated from here on.
    """
    guarded = overflow_made_visible(roots)
    nodes = walk(guarded.values())
    full = full_sizes(node.axes for node in nodes)
    # 49 * (1 / 49) is not 1, so a quotient that may decide a tie keeps its division.
    decides = set(walk(node for node in nodes if node.op in _DECIDING))
    image: dict[Node, Node] = {}
    for node in nodes:
        new = rebuild(node, (image[arg] for arg in node.args))
        if new.op == "stop_gradient":
            new = new.args[0]
        elif new.axes in full:
            if new.op == "div" and new.args[1].axes < new.axes and node not in decides:
                new = apply("mul", new.args[0], ONE / new.args[1])
            new = _regroup(new)
        image[node] = new
    return {node: image[new] for node, new in guarded.items()}


def _large_and_small(node: Node) -> tuple[Node, Node] | None:
    if node.op == "mul":
        for large, small in (node.args, node.args[::-1]):
            if small.axes < large.axes:
                return large, small
    return None


def _regroup(node: Node) -> Node:
    outer = _large_and_small(node)
    inner = outer and _large_and_small(outer[0])
    if not outer or not inner:
        return node
    first, second = inner[1], outer[1]
    if first.axes <= second.axes or second.axes <= first.axes:
        return apply("mul", inner[0], apply("mul", first, second))
    return node
