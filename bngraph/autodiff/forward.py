"""Forward mode, with nothing simplified."""

from collections.abc import Mapping, Sequence

from bngraph.autodiff.gating import NOTHING, Gated
from bngraph.autodiff.slopes import is_differentiable, slope
from bngraph.graph.node import Node, walk


def pushforward(outputs: Sequence[Node], tangents: Mapping[Node, Node]) -> dict[Node, Node]:
    """The tangent of each node between `tangents` and `outputs`, operands first."""
    moving = {node: Gated(tangent) for node, tangent in tangents.items()}
    for node in walk(outputs, stop=tangents):
        if node in tangents or not is_differentiable(node):
            continue
        total = NOTHING
        for position, operand in enumerate(node.args):
            if moving.get(operand):
                total += moving[operand] * slope(node, position)
        if total:
            moving[node] = total.summed(node.attr) if node.is_reduction else total
    return {node: tangent.node for node, tangent in moving.items()}
