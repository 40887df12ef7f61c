"""The one interpreter: it orders a graph's nodes, and its caller says what each computes."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from bngraph.graph.node import Node, walk


class Tape:
    """The nodes between `known` and `roots` in running order, each freed after its last use."""

    def __init__(self, roots: Iterable[Node], known: Collection[Node] = ()) -> None:
        self.roots = list(roots)
        computed = [node for node in walk(self.roots, stop=known) if node not in known]
        last_use = {arg: node for node in computed for arg in node.args}
        spare = set(computed) - set(self.roots)
        # For each node, the computed operands that nothing reads after it.
        self.steps = {
            node: [arg for arg in set(node.args) if last_use[arg] is node and arg in spare]
            for node in computed
        }

    def run(
        self, known: Mapping[Node, Any], compute: Callable[[Node, list[Any]], Any]
    ) -> list[Any]:
        """The values of the roots. `compute` is given each node and its operands' values."""
        values = dict(known)
        for node, finished in self.steps.items():
            values[node] = compute(node, [values[arg] for arg in node.args])
            for arg in finished:
                del values[arg]
        return [values[root] for root in self.roots]
