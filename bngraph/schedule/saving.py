"""Chooses what the forward saves for the backward, by a minimum cut over bytes."""

import math
from collections.abc import Collection, Iterable, Mapping

import networkx as nx

from bngraph.graph.node import Node, walk
from bngraph.graph.trace import Trace
from bngraph.schedule.program import full_sizes

# The choice is made once for all shapes, as if every axis had this length.
_TYPICAL_LENGTH = 1024
_SOURCE, _SINK = -1, -2


def choose_saved(needed: Iterable[Node], trace: Trace) -> list[Node]:
    """The cheapest forward values from which `needed` can be computed, given the cotangents."""
    state = [trace.inputs[n] for n, each in trace.signature.inputs.items() if each.role == "state"]
    inputs = [*trace.inputs.values(), *trace.floats.values()]
    return cheapest_cut(needed, trace.nodes, inputs, state, trace.short_axes)


def cheapest_cut(
    needed: Iterable[Node],
    forward: Collection[Node],
    inputs: Collection[Node],
    state: Collection[Node],
    short_axes: Mapping[str, int],
    redone: Collection[Node] = (),
) -> list[Node]:
    """A reduction of the forward is saved, unless it is `redone` or picks from a short axis.

    State in the result stands for a copy of it.
    """
    roots, computed = list(needed), set(forward)
    nodes = walk(roots)
    full = full_sizes(node.axes for node in (*nodes, *forward))
    # What the forward could store without a reduction that it does not have already.
    index: dict[Node, int] = {}
    for node in nodes:
        foreign = node not in inputs if node.op == "input" else False
        extra_pass = node.is_reduction and node not in computed
        if not foreign and not extra_pass and all(arg in index for arg in node.args):
            index[node] = 2 * len(index)

    # Each value is an edge from `i` to `i + 1`. Edges with no capacity cannot be cut.
    flow: nx.DiGraph[int] = nx.DiGraph()
    flow.add_nodes_from((_SOURCE, _SINK))
    for node, start in index.items():
        in_memory = node in inputs and node not in state
        elements = math.prod(short_axes.get(axis, _TYPICAL_LENGTH) for axis in node.axes)
        flow.add_edge(
            start, start + 1, capacity=elements * _bits(node, node.axes in full, in_memory)
        )
        flow.add_edges_from((index[arg] + 1, start) for arg in node.args)
        reduces = node.is_reduction and not node.attr <= short_axes.keys()
        if node.op == "input" or (reduces and node not in redone):
            flow.add_edge(_SOURCE, start)
    read = [*roots, *(arg for node in nodes if node not in index for arg in node.args)]
    flow.add_edges_from((index[node] + 1, _SINK) for node in read if node in index)
    _, (before, _) = nx.minimum_cut(flow, _SOURCE, _SINK)
    cut = {node for node, start in index.items() if start in before and start + 1 not in before}
    return [node for node in walk(roots, stop=cut) if node in cut]


def _bits(node: Node, full_size: bool, in_memory: bool) -> int:
    """Moved for each element. A value that is not in memory already is written as well as read."""
    if in_memory:
        # Inputs are halves as often as floats, while a computed value is saved as a float.
        return (8 if node.boolean else 24) if node.axes else 0
    if node.boolean:
        return 2 * (1 if full_size else 8)
    return 2 * (32 if full_size else 64)
