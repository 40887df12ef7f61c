"""Simplifies a derivative, proves the result, and keeps the plain graph where that fails."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum

from bngraph.autodiff.assembly import Assembly
from bngraph.autodiff.cost import Cost, FullSize, cost_of
from bngraph.autodiff.expansion import Basis, Expansion, pivot_operands
from bngraph.autodiff.guards import Guards
from bngraph.autodiff.identities import Oracle
from bngraph.autodiff.polynomials import Budget, OverBudgetError, Polynomial, Total
from bngraph.autodiff.proof import all_equal, is_proved
from bngraph.autodiff.regrouping import Regrouping
from bngraph.graph.node import ONE, Node, substitute, walk
from bngraph.graph.trace import Trace

# Products of terms, over all the bases tried.
_BUDGET = 8_000


class Status(StrEnum):
    SIMPLIFIED = "simplified, and proved equal to the chain rule's result for all sizes"
    PLAIN_IS_CHEAPER = "as the chain rule gave it, which is cheaper than a form proved equal to it"
    TOO_LARGE = "as the chain rule gave it, because it is too large to simplify"
    UNPROVED = "as the chain rule gave it, because no simpler form was proved equal to it"


@dataclass(frozen=True)
class Attempt:
    full: FullSize
    expansion: Expansion
    expanded: list[Polynomial]
    regrouped: Regrouping
    results: list[Node]
    coefficients: list[Node]
    cost: Cost


@dataclass(frozen=True)
class Simplified:
    results: list[Node]
    status: Status
    # How the results were reached, if they are not the plain ones.
    candidate: Attempt | None = None


def simplify(plain: Sequence[Node], trace: Trace) -> Simplified:
    """Inputs of `plain` that are not the trace's own are cotangents or tangents."""
    best = _Search(plain, trace).best()
    if best is None:
        return Simplified(list(plain), Status.TOO_LARGE)
    if not is_proved(best.results, plain, best.expansion, best.full):
        return Simplified(list(plain), Status.UNPROVED)
    if cost_of(plain, trace).weight < best.cost.weight:
        return Simplified(list(plain), Status.PLAIN_IS_CHEAPER)
    if guarded := _with_guards(best, trace):
        return Simplified(guarded.results, Status.SIMPLIFIED, guarded)
    return Simplified(list(plain), Status.UNPROVED)


def _with_guards(candidate: Attempt, trace: Trace) -> Attempt | None:
    """`None` unless the guards are proved to be the only change."""
    regrouped = candidate.regrouped
    guard = Guards(trace, candidate.expansion.atoms, regrouped.totals)
    polynomials = [guard(result) for result in regrouped.results]
    totals = {symbol: Total(guard(t.body), t.axes) for symbol, t in regrouped.totals.items()}
    if not guard.added:
        return candidate
    assembly = Assembly(candidate.full, candidate.expansion, totals)
    results = [assembly(polynomial) for polynomial in polynomials]
    holding = dict.fromkeys(guard.added, ONE)
    after, before = (substitute(each, holding) for each in (results, candidate.results))
    atoms = {node for node in candidate.expansion.atoms.nodes.values() if not node.boolean}
    if not all_equal(after, before, atoms | candidate.expansion.opaque()):
        return None
    return replace(candidate, results=results, coefficients=assembly.coefficients)


class _Search:
    """Tries one change of basis at a time, and keeps those that make the results cheaper."""

    def __init__(self, plain: Sequence[Node], trace: Trace) -> None:
        self.plain, self.trace = plain, trace
        self.outputs, self.full = list(trace.outputs.values()), FullSize(trace)
        self.forward = walk(self.outputs)
        fixed = dict.fromkeys([*trace.inputs.values(), *trace.floats.values()])
        for node in walk([*self.outputs, *plain]):
            if node.op != "input" and all(arg in fixed for arg in node.args):
                fixed[node] = None
        self.fixed = fixed
        self.oracle, self.budget = Oracle(list(fixed)), Budget(_BUDGET)

    def best(self) -> Attempt | None:
        best = None
        try:
            best = self._attempt(Basis())
            tried: set[Basis] = set()
            while change := next((c for c in self._changes(best) if c not in tried), None):
                tried.add(change)
                best = self._better(best, change)
        except OverBudgetError:
            pass
        return best

    def _attempt(self, basis: Basis) -> Attempt:
        expansion = Expansion(self.fixed, self.forward, self.oracle, basis, self.budget)
        expanded = [expansion(node) for node in self.plain]
        regrouped = Regrouping(expansion.atoms, expanded, self.full)
        assembly = Assembly(self.full, expansion, regrouped.totals)
        results = [assembly(polynomial) for polynomial in regrouped.results]
        cost = cost_of(results, self.trace)
        coefficients = assembly.coefficients
        return Attempt(self.full, expansion, expanded, regrouped, results, coefficients, cost)

    def _changes(self, best: Attempt) -> Iterator[Basis]:
        atoms = best.expansion.atoms
        bodies = [total.body for total in best.regrouped.totals.values()]
        summed = {atoms.nodes.get(s) for body in bodies for s in atoms.symbols(body)}
        used = summed | {atoms.nodes.get(s) for each in best.expanded for s in atoms.symbols(each)}
        # An addition that a statistic reads may be hiding a cancellation.
        protected = set(walk(node for node in self.forward if node.is_reduction))
        for node in reversed(self.forward):
            if self._can_pivot(node) and pivot_operands(node)[0] in used:
                yield Basis(pivots=(node,))
            if node.op in ("add", "sub") and node in summed and node not in protected:
                yield Basis(opened=frozenset([node]))

    def _can_pivot(self, node: Node) -> bool:
        """A centred value, or an output that is a quotient; neither brings in a division."""
        if node.op not in ("add", "sub", "div") or node.axes not in self.full:
            return False
        large, small = pivot_operands(node)
        if node.op == "div" and (large is not node.args[0] or node not in self.outputs):
            return False
        return small.axes < large.axes and any(each.is_reduction for each in walk([small]))

    def _better(self, best: Attempt, change: Basis) -> Attempt:
        basis = best.expansion.basis
        other = self._attempt(Basis(basis.opened | change.opened, basis.pivots + change.pivots))
        if change.pivots:
            return min(best, other, key=lambda each: (each.cost.weight, each.cost.small))
        return min(best, other, key=lambda each: each.cost.reductions + each.cost.passes)
