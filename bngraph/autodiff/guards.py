"""Keeps a factor that was pulled out of a selected sum from turning an empty sum into NaN.

`sum(where(m, f * g, 0))` is 0 where `m` selects nothing, but `f * sum(where(m, g, 0))` is NaN there
if `f` is, as a mean of no values is. Such a term gets the condition `sum(m) > 0`. That changes no
defined value: it fails only where the term has a sum of nothing as a factor.
"""

from collections.abc import Mapping

import sympy

from bngraph.autodiff.polynomials import Atoms, Polynomial, Total, terms
from bngraph.graph.node import Axes, Node, apply, sum_over, walk
from bngraph.graph.selection import conjunction, selecting_gates
from bngraph.graph.trace import Trace
from bngraph.prover.domain import Sign, divisor_of, signs


class Guards:
    def __init__(self, trace: Trace, atoms: Atoms, totals: Mapping[sympy.Symbol, Total]) -> None:
        self.atoms, self.totals = atoms, totals
        self.added: set[Node] = set()
        self._selects = selecting_gates(trace.nodes)
        roles = {trace.inputs[name]: each.role for name, each in trace.signature.inputs.items()}
        self._data = {node for node, role in roles.items() if role == "data"}
        # A wrong guess here costs only a condition that was not needed, or a NaN that autograd has.
        self._positive = {*trace.floats.values(), *(n for n in roles if roles[n] == "state")}

    def __call__(self, polynomial: Polynomial) -> Polynomial:
        return sympy.Add(*map(self._guarded, terms(polynomial))) if self._selects else polynomial

    def _guarded(self, term: Polynomial) -> Polynomial:
        atoms, powers = self.atoms, self.atoms.powers(term)
        factors = [atoms.nodes[s] ** e for s, e in powers.items() if s in atoms.nodes]
        for symbol in powers:
            gates, axes = self._selection(symbol)
            if not gates or set(gates) <= set(atoms.gates(term)):
                continue
            if self._hazards(factors) - self._hazards(gates):
                selected = conjunction(gates)
                condition = apply("gt", sum_over(selected, axes & selected.axes), 0)
                self.added.add(condition)
                term *= atoms.of_node(condition, gate=True)
        return term

    def _selection(self, symbol: sympy.Symbol) -> tuple[list[Node], Axes]:
        """The rule's own conditions that every term of a sum is under, and the sum's axes."""
        total = self.totals.get(symbol)
        if total is None or not total.body:
            return [], frozenset()
        selections, axes = [], total.axes
        for term in terms(total.body):
            gates = [gate for gate in self.atoms.gates(term) if gate in self._selects]
            for inner_gates, inner_axes in map(self._selection, self.atoms.powers(term)):
                gates, axes = gates or inner_gates, axes | inner_axes
            selections.append(gates)
        return [gate for gate in selections[0] if all(gate in each for each in selections)], axes

    def _hazards(self, roots: list[Node]) -> set[Node]:
        """What could make `roots` NaN: a divisor, a logarithm's or root's operand, or padding."""
        known = signs(roots, self._positive)
        found = self._data.intersection(walk(roots, stop={n for n in known if n.is_reduction}))
        for node in known:
            operand = node.args[0] if node.op == "log" else divisor_of(node)
            if operand is not None and known[operand] < Sign.POSITIVE:
                found.add(operand)
            elif node.op in ("sqrt", "pow") and not known[node.args[0]] and not _whole_power(node):
                found.add(node.args[0])
        return found


def _whole_power(node: Node) -> bool:
    return node.op == "pow" and node.args[1].op == "const" and node.args[1].attr.denominator == 1
