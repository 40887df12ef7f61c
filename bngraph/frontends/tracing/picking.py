"""One element along an axis: of a short axis by a number, or of any axis by a label."""

from collections.abc import Sequence
from typing import TypeAlias

from bngraph.frontends.tracing.session import ACTIVE
from bngraph.graph import compositions
from bngraph.graph.node import ZERO, Node, apply, const, position, rebuild, substitute, walk
from bngraph.graph.selection import conjunction

# Short axes, each with the index at which a view fixes it.
Picks: TypeAlias = tuple[tuple[str, int], ...]


def pick(root: Node, axis: str, index: Node) -> Node:
    """The index is in range, or the real code would raise. So it can move down to the inputs."""
    image: dict[Node, Node] = {}
    for node in walk([root], stop=lambda node: axis not in node.axes or node.is_reduction):
        if axis not in node.axes:
            image[node] = node
        elif node.op == "position":
            image[node] = index
        elif node.op == "input" or node.is_reduction:
            taken = compositions.take(node, index, axis)
            image[node] = apply("ne", taken, 0) if node.boolean else taken
        else:
            image[node] = rebuild(node, (image[arg] for arg in node.args))
    return image[root]


def put(whole: Node, at: Sequence[tuple[str, Node]], value: Node) -> Node:
    """`value` where each axis is at its index. There, what was picked is the element itself."""
    for axis, index in at:
        test = apply("eq", position(axis), index)
        sums = (node for node in walk([value]) if node.op == "sum" and node.attr == {axis})
        choices = {node: node.args[0] for node in sums if node.args[0].op == "where"}
        taken = {n: c.args[1] for n, c in choices.items() if c.args[::2] == (test, ZERO)}
        value = substitute([value], taken)[0]
    return apply("where", conjunction(is_at(*each) for each in at), value, whole)


def picked(node: Node, picks: Picks) -> Node:
    for axis, index in picks:
        node = pick(node, axis, const(index))
    return node


def replaced(whole: Node, picks: Picks, value: Node) -> Node:
    """`whole`, with `value` where `picks` point."""
    if not picks:
        return value
    (axis, index), *others = picks
    parts = [pick(whole, axis, const(each)) for each in range(ACTIVE.get().pinned[axis])]
    parts[index] = replaced(parts[index], tuple(others), value)
    return compositions.stack(parts, axis)


def is_at(axis: str, index: Node) -> Node:
    """A choice between indices becomes one between tests, which the prover can follow."""
    if index.op == "where":
        return apply("where", index.args[0], *(is_at(axis, each) for each in index.args[1:]))
    return apply("eq", position(axis), index)


def along_short_axis(parts: Sequence[Node], taken: Sequence[str] = ()) -> tuple[str, Node] | None:
    """The first short axis of that length that is not `taken`, and the parts joined along it."""
    for axis, length in ACTIVE.get().short_axes.items():
        if length == len(parts) and axis not in taken:
            return axis, compositions.stack(parts, axis)
    return None
