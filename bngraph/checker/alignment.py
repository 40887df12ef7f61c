"""Rewrites a graph in the values of another, one proved step at a time.

Opened down to their inputs, two deep graphs have too many terms. But if they compute the same
values on the way, a sample shows which ones, and each pair is proved from the pairs before it.
"""

import math
from collections.abc import Collection, Sequence

import numpy as np

from bngraph.checker.reference import Sample
from bngraph.graph.node import Node, rebuild, walk
from bngraph.prover import Prover
from bngraph.prover.domain import Sign, signs

# How far the prover looks into what two values share, and at how many candidates.
_DEPTHS, _CANDIDATES, _BUDGET = (0, 1, 3, 5, 8), 3, 4_000


def aligned(
    graph: Node, targets: Sequence[Node], sample: Sample, positive: Collection[Node]
) -> Node:
    """A graph that equals `graph` wherever both are defined."""
    known, own = walk(targets), walk([graph])
    values = dict(zip([*known, *own], sample.evaluate([*known, *own]), strict=True))
    random = np.random.default_rng(0).uniform(1, 2, tuple(sample.sizes.values()))
    prints = {
        node: float((np.arctan(np.nan_to_num(1.0 * v)) * random).sum())
        for node, v in values.items()
    }
    candidates = [node for node in known if node.args or node.op == "input"]
    theirs, shared = np.array([prints[node] for node in candidates]), set(known)
    constants = [
        node
        for node in candidates
        if not node.axes
        and all(each.op not in ("input", "size", "position") for each in walk([node]))
    ]
    image: dict[Node, Node] = {}
    for node in own:
        image[node] = new = (
            node if node in shared else rebuild(node, map(image.__getitem__, node.args))
        )
        if new.op == "const" and new not in shared:
            # Python has folded `log(1.5)` to the nearest float.
            folded = (
                e for e in constants if math.isclose(values[e].item(), new.attr, rel_tol=1e-15)
            )
            image[node] = next(folded, new)
        if new in shared or not new.args:
            continue
        near = (
            candidates[at] for at in np.flatnonzero(np.isclose(theirs, prints[node], 1e-9, 1e-11))
        )
        alike = [each for each in near if (each.axes, each.boolean) == (new.axes, new.boolean)]
        # The later of two equal values is likelier to be what the targets go on with.
        proved = (e for e in alike[::-1][:_CANDIDATES] if are_locally_equal(new, e, positive))
        image[node] = next(proved, new)
    return image[graph]


def are_locally_equal(left: Node, right: Node, positive: Collection[Node]) -> bool:
    shared = set(walk([left])).intersection(walk([right]))
    known = signs(shared, positive)
    above = {node for node in shared if known[node] is Sign.POSITIVE}
    level = shared.intersection(walk([left, right], stop=shared))
    opaque = set(shared)
    for depth in range(_DEPTHS[-1] + 1):
        if depth in _DEPTHS:
            prover = Prover(opaque, positive=above & opaque, budget=_BUDGET)
            if prover.equal(left, right):
                return True
        opaque -= {node for node in level if node.args}
        level = {arg for node in level for arg in node.args}
    return False
