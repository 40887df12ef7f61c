"""Chooses what an emitted forward hands to its backward.

These are the rule's own statistics under its own names, so that a reader knows each of them.
"""

from collections.abc import Iterable, Sequence

from bngraph.codegen.program import describe, variable
from bngraph.graph.formulas import as_mean
from bngraph.graph.node import Node, substitute, walk
from bngraph.graph.trace import Trace, unused_name
from bngraph.targets.layer import Layer


class Handoff:
    """`needed` has, for each mode, all that will be computed from what is saved."""

    def __init__(self, layer: Layer, needed: Sequence[Sequence[Node]]) -> None:
        chosen = [_choose(layer, mode, roots) for mode, roots in enumerate(needed)]
        self.names = list(dict.fromkeys(name for own in chosen for name in own))
        # For each mode, its outputs and statistics by name.
        self.values: list[dict[str, Node]] = []
        # The inputs and floats that any mode reads beside them.
        self.arguments: set[str] = set()
        for mode, (own, roots) in enumerate(zip(chosen, needed, strict=True)):
            # Modes that save the same names can share their backward's code.
            read = walk(roots, stop=set(own.values()))
            values = {name: node for name, node in layer.value_names(mode).items() if node in read}
            values |= own
            self.values.append({name: values[name] for name in self.names if name in values})
            stop = set(self.values[-1].values())
            leaves, trace = set(walk(roots, stop)) - stop, layer.traces[mode]
            given = {**trace.inputs, **trace.floats}
            self.arguments.update(name for name, node in given.items() if node in leaves)


def _choose(layer: Layer, mode: int, roots: Sequence[Node]) -> dict[str, Node]:
    outputs = {node: name for name, node in layer.output_nodes(mode).items()}
    labels = {node: name for name, node in reversed(layer.value_names(mode).items())} | outputs
    forward = walk(outputs)
    small = _small_statistics(layer.traces[mode], forward) - outputs.keys()
    candidates = {node for node in small if node in labels or node.is_reduction or as_mean(node)}
    candidates |= {node for node in outputs if node.args and not node.boolean}
    read = candidates.intersection(walk(roots, stop=candidates))
    taken = {name for trace in layer.traces for name in trace.named}
    variables = {node: variable(name, node) for node, name in labels.items()}
    saved: dict[str, Node] = {}
    for node in (node for node in forward if node in read):
        description = describe(substitute([node], variables)[0])
        saved[labels.get(node) or unused_name(description, {*taken, *saved})] = node
    return saved


def _small_statistics(trace: Trace, forward: list[Node]) -> set[Node]:
    reduced = [node.args[0].axes for node in forward if node.is_reduction]
    largest = [axes for axes in reduced if not any(axes < other for other in reduced)]
    largest.append(frozenset(trace.signature.first.pattern.axes))
    return {
        node
        for node in statistics_among(forward)
        if (node.is_reduction and not node.attr <= trace.short_axes.keys())
        or not any(node.axes.union(trace.short_axes) >= axes for axes in largest)
    }


def statistics_among(nodes: Iterable[Node]) -> set[Node]:
    """The values that rest on a reduction. `nodes` has operands first."""
    found: set[Node] = set()
    for node in nodes:
        if node.is_reduction or not found.isdisjoint(node.args):
            found.add(node)
    return found
