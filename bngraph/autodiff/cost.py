"""What a derivative costs beyond its forward."""

from collections.abc import Iterable
from typing import NamedTuple

from bngraph.graph.node import Axes, Node, walk
from bngraph.graph.trace import Trace


class Cost(NamedTuple):
    """Full-size reductions, their longest chain, full-size operations, and all the other nodes.

    `directions` counts the different sets of axes that those reductions run over.
    """

    reductions: int
    passes: int
    operations: int
    small: int
    directions: int

    @property
    def weight(self) -> int:
        """A pass reads the data again, and a direction may; a sum takes a merge among threads."""
        return 16 * self.passes + 8 * self.directions + 4 * self.reductions + self.operations


class FullSize:
    """The sets of axes that no value of a forward strictly exceeds."""

    def __init__(self, trace: Trace) -> None:
        self._spans = {node.axes for node in trace.nodes}

    def __contains__(self, axes: Axes) -> bool:
        return not any(axes < span for span in self._spans)


def cost_of(results: Iterable[Node], trace: Trace) -> Cost:
    forward, full = set(trace.nodes), FullSize(trace)
    depth: dict[Node, int] = {}
    reduced: list[Axes] = []
    operations = small = 0
    for node in walk(results, stop=forward):
        if node in forward or not node.args:
            continue
        full_pass = node.is_reduction and node.args[0].axes in full
        depth[node] = max(depth.get(arg, 0) for arg in node.args) + full_pass
        if full_pass:
            reduced.append(node.attr)
        elif node.axes in full:
            operations += 1
        else:
            small += 1
    return Cost(len(reduced), max(depth.values(), default=0), operations, small, len(set(reduced)))
