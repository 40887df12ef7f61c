"""The prover's entry points."""

import threading
from collections.abc import Iterable, Mapping
from enum import Enum
from functools import partial

from bngraph.graph.node import ZERO, Node, walk
from bngraph.prover.comparisons import is_zero
from bngraph.prover.expansion import Normaliser
from bngraph.prover.ring import BudgetError, Ring, subtract

DEFAULT_BUDGET = 200_000


class Outcome(Enum):
    """Only the first says anything about the values: an open question is not a refutation."""

    PROVED = "proved"
    OPEN = "open"
    OVER_BUDGET = "over budget"


class Prover:
    """Answers many questions about one graph, and expands each node only once.

    A proof holds over the reals, for all sizes from 1 up, wherever both sides are defined. Nodes in
    `opaque` stand for arbitrary values over their axes. Inputs in `positive` are assumed to be so.
    With `ties=False`, a proof holds only where no two values that are compared are equal.
    Axes in `lengths` have only that size.
    Each question may form `budget` terms; what earlier questions expanded is free.
    """

    def __init__(
        self,
        opaque: Iterable[Node] = (),
        *,
        positive: Iterable[Node] = (),
        ties: bool = True,
        lengths: Mapping[str, int] | None = None,
        budget: int = DEFAULT_BUDGET,
    ) -> None:
        self.budget = budget
        self._new_ring = partial(Ring, ties=ties, lengths=dict(lengths or {}))
        self._opaque = frozenset(node for node in opaque if node.args)
        self._positive = frozenset(positive)
        self._expansion = Normaliser(self._opaque, self._positive, (), self._new_ring())
        self._too_large: set[Node] = set()
        self._lock = threading.Lock()

    def equal(self, left: Node, right: Node) -> bool:
        return self.decide(left, right) is Outcome.PROVED

    def is_zero(self, node: Node) -> bool:
        return self.equal(node, ZERO)

    def decide(self, left: Node, right: Node) -> Outcome:
        if left is right:
            return Outcome.PROVED
        with self._lock:
            outcome = self._attempt(self._expansion, left, right)
            if outcome is not Outcome.OVER_BUDGET:
                return outcome
            # Deep graphs are often equal for reasons that need no look inside what they share.
            shared = set(walk([left])).intersection(walk([right]))
            opaque = self._opaque | {node for node in shared if node.args}
            if opaque == self._opaque:
                return outcome
            coarse = self._attempt(
                Normaliser(opaque, self._positive, (), self._new_ring()), left, right
            )
            return coarse if coarse is Outcome.PROVED else outcome

    def _attempt(self, expansion: Normaliser, left: Node, right: Node) -> Outcome:
        expansion.survey((left, right))
        first, second = expansion.divisors[left], expansion.divisors[right]
        doubtful = (first.escaped | second.escaped) - first.nonzero - second.nonzero
        if escaped := {divisor for divisor in doubtful if not expansion.is_positive(divisor)}:
            expansion = Normaliser(expansion.opaque, self._positive, escaped, self._new_ring())
            expansion.survey((left, right))
        remembered = self._too_large if expansion is self._expansion else set()
        expansion.ring.remaining = self.budget
        forms = []
        for side in (left, right):
            if side in remembered:
                return Outcome.OVER_BUDGET
            fresh = expansion.ring.remaining == self.budget
            try:
                forms.append(expansion.form(side))
            except BudgetError:
                remembered.update([side] if fresh else [])
                return Outcome.OVER_BUDGET
        try:
            return Outcome.PROVED if is_zero(expansion.ring, subtract(*forms)) else Outcome.OPEN
        except BudgetError:
            return Outcome.OVER_BUDGET


def equal(
    left: Node, right: Node, opaque: Iterable[Node] = (), *, budget: int = DEFAULT_BUDGET
) -> bool:
    """True only for a proof. The answer depends on nothing but the arguments."""
    return Prover(opaque, budget=budget).equal(left, right)
