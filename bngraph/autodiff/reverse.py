"""Reverse mode, with nothing simplified."""

from collections.abc import Container, Sequence
from dataclasses import replace

from bngraph.autodiff.gating import NOTHING, Gated
from bngraph.autodiff.slopes import is_differentiable, slope
from bngraph.graph.node import ZERO, Node, walk


def adjoints(
    seeds: Sequence[tuple[Node, Node]], wrt: Sequence[Node], named: Container[Node] = ()
) -> dict[Node, Node]:
    """The cotangent of each node between `wrt` and the seeded outputs, outputs first."""
    order = walk(output for output, _ in seeds)
    active = set(wrt)
    for node in order:
        if is_differentiable(node) and not active.isdisjoint(node.args):
            active.add(node)
    received: dict[Node, Gated] = {}
    for output, cotangent in seeds:
        received[output] = received.get(output, NOTHING) + Gated(cotangent)
    found = {}
    for node in reversed(order):
        if node not in active or not received.get(node):
            continue
        incoming = replace(received[node], whole=node in named)
        found[node] = incoming.node
        for position, operand in enumerate(node.args if is_differentiable(node) else ()):
            if operand in active:
                # Over the node's axes, not the cotangent's, which may be an implicit broadcast.
                share = (incoming * slope(node, position)).summed(node.axes - operand.axes)
                received[operand] = received.get(operand, NOTHING) + share
    return found


def vjp(seeds: Sequence[tuple[Node, Node]], wrt: Sequence[Node]) -> list[Node]:
    """The gradient of each node of `wrt`, given pairs of an output and its cotangent.

    A gradient may lack some of its node's axes, along which it is constant, or be `ZERO`.
    """
    found = adjoints(seeds, wrt)
    return [found.get(node, ZERO) for node in wrt]
