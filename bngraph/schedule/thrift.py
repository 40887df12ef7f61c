"""Ways for a layer to keep no more for its backward than PyTorch's own does, at a little work."""

import math
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple

from bngraph.graph.node import ZERO, Node, apply
from bngraph.graph.trace import Trace

# Beyond these, float64 statistics are a thousandth of the data, or a few kilobytes.
_LONGEST_CELL, _FEWEST_CELLS = 1024, 256


class Thrift(NamedTuple):
    # The backward finds the means of many short rows again, in the sweep for its own sums.
    redoes_means: bool = False
    # The backward reads a ReLU's gate from the output, which must then stay as it is.
    keeps_outputs: bool = False


def sums_to_redo(trace: Trace, sizes: Mapping[str, int]) -> frozenset[Node]:
    return frozenset(
        node
        for node in _sums_within_samples(trace)
        if math.prod(sizes[axis] for axis in node.attr) <= _LONGEST_CELL
        and math.prod(sizes[axis] for axis in node.axes) >= _FEWEST_CELLS
    )


@lru_cache(maxsize=256)
def _sums_within_samples(trace: Trace) -> list[Node]:
    first = trace.signature.first
    data, samples = trace.inputs[first.name], set(first.pattern.axes[:1])
    return [n for n in trace.nodes if n.op == "sum" and n.args[0] is data and samples <= n.axes]


def gates_in(outputs: Iterable[Node], saved: Iterable[Node]) -> dict[Node, tuple[Node, Node]]:
    """The saved gates that an output shows too: each with that output, and the same test of it."""
    shown = {}
    for output in outputs:
        if output.op == "where" and output.args[:2] == (apply("ge", 0, output.args[2]), ZERO):
            shut = apply("ge", 0, output)
            shown[output.args[0]] = output, shut
            shown[apply("not", output.args[0])] = output, apply("not", shut)
    return {node: shown[node] for node in saved if node in shown}
