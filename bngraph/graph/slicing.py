"""Rewrites a graph over other axes: a run spelled out, or a short axis taken apart."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial, reduce

from bngraph.graph.node import (
    ZERO,
    Node,
    apply,
    const,
    input_node,
    position,
    rebuild,
    reduce_over,
    size,
    walk,
)
from bngraph.graph.primitives import REDUCTIONS


def split_axes(
    roots: Iterable[Node],
    parts: Mapping[str, Sequence[str]],
    constant: Callable[[Node], Node] = lambda node: node,
) -> dict[Node, Node]:
    """What each node becomes once some axes are spelled out as `parts`, which may be none."""

    def spelled(axes: Iterable[str]) -> list[str]:
        return [part for axis in axes for part in parts.get(axis, (axis,))]

    image: dict[Node, Node] = {}
    for node in walk(roots):
        if node.op == "input":
            image[node] = input_node(node.attr, spelled(node.axes), boolean=node.boolean)
        elif node.op == "size":
            image[node] = size(spelled(node.attr))
        elif node.op == "position":
            image[node] = reduce(
                lambda outer, axis: outer * size([axis]) + position(axis), spelled(node.axes), ZERO
            )
        elif node.op == "const":
            image[node] = constant(node)
        elif node.is_reduction:
            image[node] = reduce_over(node.op, image[node.args[0]], spelled(node.attr))
        else:
            image[node] = rebuild(node, (image[arg] for arg in node.args))
    return image


def slice_of(node: Node, name: str, axis: str, index: int) -> Node:
    """One slice of the array `name`, which holds `node`, as an input of its own."""
    return input_node(f"{name}[{index}]", node.axes - {axis}, boolean=node.boolean)


def slices(
    roots: Iterable[Node], axis: str, count: int, given: Mapping[Node, Sequence[Node]] | None = None
) -> dict[Node, Sequence[Node]]:
    """Each node's value at each index of a short axis. `given` has those that are known."""
    image = dict(given or {})
    for node in walk(roots, stop=given or {}):
        if node in image:
            continue
        if node.op == "input" and axis in node.axes:
            image[node] = [slice_of(node, node.attr, axis, index) for index in range(count)]
        elif node is position(axis):
            image[node] = [const(index) for index in range(count)]
        elif node.op == "size" and axis in node.attr:
            image[node] = [size(node.attr - {axis}) * count] * count
        elif node.is_reduction and axis in node.attr:
            whole = reduce(partial(apply, REDUCTIONS[node.op].combine), image[node.args[0]])
            image[node] = [reduce_over(node.op, whole, node.attr - {axis})] * count
        else:
            image[node] = [rebuild(node, (image[a][i] for a in node.args)) for i in range(count)]
    return image


def counted_axis(label: Node, nodes: Iterable[Node]) -> str | None:
    """The axis with whose positions a label is compared, and so whose length bounds it."""
    for test in (node for node in nodes if node.boolean and len(node.args) == 2):
        for index, other in (test.args, test.args[::-1]):
            if index.op == "position" and label in walk([other]):
                return str(index.attr)
    return None
