"""Names for the values that a derivative shares, so that its formulas stay short."""

from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import count

from bngraph.graph.formulas import as_mean
from bngraph.graph.node import Node, walk
from bngraph.graph.trace import unused_name

# In printed nodes: `x - mean` is better repeated than named, and no line should be very long.
_LARGEST_REPEATED, _LARGEST_LINE = 3, 40
_LONGEST_NAME = 28


class FormulaNamer:
    """Adds to `labels`. No name is given twice, and none of `taken` is used."""

    def __init__(self, labels: Mapping[Node, str], taken: Iterable[str]) -> None:
        self.labels = dict(labels)
        self.taken = {*labels.values(), *taken}
        self._given = frozenset(labels)

    def give(self, node: Node, name: str) -> None:
        if node.args and node not in self.labels:
            self.labels[node] = unused_name(name, self.taken)
            self.taken.add(self.labels[node])

    def number(self, node: Node, stem: str) -> None:
        self.give(node, next(name for i in count(1) if (name := f"{stem}{i}") not in self.taken))

    def name_shared(
        self, roots: Iterable[Node], results: Mapping[str, Node], coefficients: Iterable[Node] = ()
    ) -> dict[Node, str]:
        """`results` are printed under their own names, which are among the taken ones."""
        nodes = walk([*roots, *results.values()])
        uses = Counter([*(arg for node in nodes for arg in node.args), *results.values()])
        result_names = {node: name for name, node in reversed(list(results.items()))}
        numbered, printed = set(coefficients), dict[Node, int]()
        for node in nodes:
            printed[node] = 1 + sum(1 if arg in self.labels else printed[arg] for arg in node.args)
            shared = uses[node] > 1
            if node.is_reduction or as_mean(node):
                if shared or (printed[node] > _LARGEST_LINE and node not in result_names):
                    self._name_reduction(node)
            elif node in result_names:
                if shared and node.args:
                    self.labels.setdefault(node, result_names[node])
            elif node in numbered and (shared or printed[node] > _LARGEST_REPEATED):
                self.number(node, "k")
            elif printed[node] > (_LARGEST_REPEATED if shared else _LARGEST_LINE):
                self.number(node, "gate" if node.boolean else "t")
        return self.labels

    def _name_reduction(self, node: Node) -> None:
        total = as_mean(node)
        kind, operand = ("mean", total.args[0]) if total else (node.op, node.args[0])
        words = self._words(operand, _LONGEST_NAME // 4)
        name = "_".join([kind, *(words or ())])
        if words and len(name) <= _LONGEST_NAME:
            self.give(node, name)
        else:
            self.number(node, kind)

    def _words(self, node: Node, depth: int) -> list[str] | None:
        """`dy * (x - mean)` is `dy`, `xc`. `None` if the value has no short description."""
        if node.op == "where" and node.args[1].op == "input" and node.args[2].is_const(0):
            node = node.args[1]
        if node in self._given or node.op == "input":
            return [self.labels.get(node) or node.attr]
        if not depth or not node.args or node in self.labels:
            return None
        parts = [self._words(arg, depth - 1) for arg in node.args]
        if node.op == "where" and node.args[2].is_const(0):
            return parts[1]
        if node.op == "mul" and parts[0] and parts[1]:
            return parts[0] + parts[1]
        if node.op == "sub" and node.args[1].axes < node.args[0].axes and parts[0]:
            return [f"{parts[0][0]}c"] if len(parts[0]) == 1 else None
        return None
