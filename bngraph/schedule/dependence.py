"""Which reductions each reduction and each result waits for."""

from collections.abc import Collection, Sequence

import networkx as nx

from bngraph.graph.node import Axes, Node, walk
from bngraph.schedule.program import Result


class Dependence:
    """The work that remains, once the values in `known` are in memory."""

    def __init__(self, results: Sequence[Result], known: Collection[Node]) -> None:
        self.nodes = walk((result.node for result in results), stop=known)
        self.reductions = [n for n in self.nodes if n.is_reduction and n not in known]
        self._awaits: dict[Node, frozenset[Node]] = {}
        for node in self.nodes:
            if node in known:
                self._awaits[node] = frozenset()
            elif node.is_reduction:
                self._awaits[node] = frozenset([node])
            else:
                self._awaits[node] = frozenset[Node]().union(
                    *map(self._awaits.__getitem__, node.args)
                )
        self.graph: nx.DiGraph[Node | Result] = nx.DiGraph()
        self.graph.add_nodes_from(self.reductions)
        for reduction in self.reductions:
            self.graph.add_edges_from(
                (early, reduction) for early in self.awaits(reduction.args[0])
            )
        for result in results:
            self.graph.add_edges_from((early, result) for early in self.awaits(result.node))

    def awaits(self, node: Node) -> frozenset[Node]:
        """The nearest reductions under `node`; itself, if it is one."""
        if node not in self._awaits:
            return frozenset[Node]().union(*map(self.awaits, node.args))
        return self._awaits[node]

    def first_level(self) -> list[Node]:
        return [node for node in self.reductions if self.graph.in_degree(node) == 0]

    def feeds(self, reduction: Node, domain: Axes) -> bool:
        """Whether later work on every element of `domain` waits for `reduction`."""
        return any(
            (later.axes if isinstance(later, Result) else later.args[0].axes) == domain
            for later in nx.descendants(self.graph, reduction)
        )
