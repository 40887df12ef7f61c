"""Arrays with a row for each program, of which nothing is known but the sum of those rows."""

from dataclasses import dataclass, replace
from typing import Any

from bngraph.frontends.kernels.session import PARTS
from bngraph.frontends.traces import Traced
from bngraph.frontends.tracing.session import stop
from bngraph.graph.node import Node, apply, input_node, rebuild, sum_over, walk

_NOT_ADDED = "partial sums are used in another way than by adding them all up"


@dataclass(frozen=True)
class _Parts:
    total: Node
    axes: frozenset[str]


def parts_of(total: Node, axes: frozenset[str]) -> Node:
    name: Any = _Parts(total, axes)
    return input_node(name, total.axes | axes)


def _added_up(node: Node, axes: frozenset[str]) -> Node:
    if isinstance(node.attr, _Parts) and node.attr.axes == axes:
        return with_totals(node.attr.total)
    varying = [not each.axes.isdisjoint(axes) for each in node.args]
    if node.is_const(0) or node.op in ("add", "sub", "neg", "sum"):
        return rebuild(node, (_added_up(each, axes) for each in node.args))
    if sum(varying) == 1 and (node.op == "mul" or (node.op == "div" and varying[0])):
        pairs = zip(node.args, varying, strict=True)
        return apply(node.op, *(_added_up(each, axes) if own else each for each, own in pairs))
    stop(_NOT_ADDED)


def with_totals(root: Node) -> Node:
    image: dict[Node, Node] = {}
    for node in walk([root]):
        spanned = node.attr if node.is_reduction or node.op == "size" else ()
        parts = frozenset(axis for axis in spanned if axis.startswith(PARTS))
        if not parts:
            image[node] = rebuild(node, (image[each] for each in node.args))
        elif node.op == "sum":
            image[node] = sum_over(_added_up(image[node.args[0]], parts), node.attr - parts)
        else:
            stop(_NOT_ADDED)
    return image[root]


def completed(traced: Traced) -> Traced:
    def whole(node: Node) -> Node:
        found = with_totals(node)
        if any(axis.startswith(PARTS) for each in walk([found]) for axis in each.axes):
            stop(_NOT_ADDED)
        return found

    return replace(
        traced,
        gradients={name: whole(node) for name, node in traced.gradients.items()},
        outputs=[each._replace(node=whole(each.node)) for each in traced.outputs],
    )
