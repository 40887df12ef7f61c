"""Finds the sums of forward values that are already known, such as sum(x - mean) = 0."""

import math
import random
from collections.abc import Sequence

import numpy as np

from bngraph.graph.evaluation import Array, evaluate
from bngraph.graph.node import INFINITY, ONE, ZERO, Node, apply, size, substitute, sum_over, walk
from bngraph.prover import Prover

_TERMS_PER_QUESTION = 3_000
# An identity seldom depends on how the values far beneath it were made.
_DEPTHS = (4, 7, 12, 10**6)
_MOST_FAILED_PROOFS = 6


class Oracle:
    """A numeric sample picks the candidates cheaply; only the prover accepts one."""

    def __init__(self, forward: Sequence[Node]) -> None:
        self._sums = [node for node in forward if node.op == "sum"]
        axes = sorted({axis for node in forward for axis in node.axes})
        self._sizes = dict.fromkeys(axes, 3 if len(axes) < 7 else 2)
        self._values: dict[Node, Array] = {}
        self._answers: dict[Node, Node | None] = {}
        self._failures = 0

    def value_of(self, total: Node) -> Node | None:
        """A constant, a size or one of the forward's sums that `total` is proved to equal."""
        if total not in self._answers:
            alike = (each for each in self._sums if each.axes == total.axes)
            candidates = [total] if total in self._sums else [ZERO, ONE, size(total.attr), *alike]
            self._answers[total] = next((c for c in candidates if self._holds(total, c)), None)
        return self._answers[total]

    def _holds(self, total: Node, value: Node) -> bool:
        if total is value:
            return True
        if self._failures == _MOST_FAILED_PROOFS or not self._agree(total, value):
            return False
        proved = _is_proved(total, value)
        self._failures += not proved
        return proved

    def _agree(self, left: Node, right: Node) -> bool:
        with np.errstate(all="ignore"):
            first, second = self._sample(left), self._sample(right)
            # A sample outside a logarithm's or a root's domain says nothing either way.
            return not (np.abs(first - second) > 1e-8 * (1 + np.abs(first))).any()

    def _sample(self, root: Node) -> Array:
        new = [node for node in walk([root], stop=self._values) if node not in self._values]
        for node in new:
            if node.op == "input":
                self._values[node] = self._draw(node)
            elif node.op == "size":
                self._values[node] = np.array(math.prod(self._sizes.get(a, 3) for a in node.attr))
        self._values.update(zip(new, evaluate(new, self._values, self._sizes), strict=True))
        return self._values[root]

    def _draw(self, node: Node) -> Array:
        shape = [length if axis in node.axes else 1 for axis, length in self._sizes.items()]
        source = random.Random(node.attr)
        values = np.array([source.uniform(0.5, 1.5) for _ in np.ndindex(*shape)]).reshape(shape)
        return values > 0.75 if node.boolean else values


def _is_proved(total: Node, value: Node) -> bool:
    total = _where_not_empty(total) if value is ZERO else total
    cuts = dict.fromkeys(frozenset(_nodes_at(depth, [total, value])) for depth in _DEPTHS)
    return any(Prover(cut, budget=_TERMS_PER_QUESTION).equal(total, value) for cut in cuts)


def _nodes_at(depth: int, roots: list[Node]) -> set[Node]:
    """The nodes whose shortest path from a root has that length."""
    level, seen = set(roots), set(roots)
    while level and depth:
        level = {arg for node in level for arg in node.args} - seen
        seen |= level
        depth -= 1
    return level


def _where_not_empty(total: Node) -> Node:
    """A value that is 0 whenever it is defined, only if `total` is 0 always.

    A selected sum is 0 where it selects nothing. Elsewhere its count is at least 1, so a lower
    bound on the count does nothing; and dividing by the count tells the prover that it is not 0.
    """
    summand = total.args[0] if total.op == "sum" else total
    if summand.op != "where" or summand.args[2] is not ZERO:
        return total
    count = sum_over(summand.args[0], total.attr & summand.args[0].axes)
    # The argument is about one slice, so the counts of other slices must not enter.
    across = (node for node in walk([total]) if node.is_reduction and node.attr & count.axes)
    if count in walk(across):
        return total
    bounded = [
        apply("maximum", count, 1),
        apply("maximum", 1, count),
        apply("clip", count, 1, INFINITY),
    ]
    return substitute([total], dict.fromkeys(bounded, count))[0] / count
