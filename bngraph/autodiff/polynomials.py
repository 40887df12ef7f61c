"""Polynomials, as sympy expressions, whose symbols stand for nodes and for new sums.

Expressions are always fully expanded. A symbol may have a negative power; a gate may not.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import sympy

from bngraph.graph.node import Axes, Node
from bngraph.graph.selection import conjuncts

Polynomial: TypeAlias = Any
Powers: TypeAlias = Mapping[sympy.Symbol, int]


class OverBudgetError(Exception):
    """The expansion grew too large to be worth finishing."""


@dataclass
class Budget:
    terms: int

    def spend(self, terms: int) -> None:
        self.terms -= terms
        if self.terms < 0:
            raise OverBudgetError


class Gate(sympy.Symbol):  # type: ignore[misc]
    """A condition, as 0 or 1: its square is itself."""

    __slots__ = ()

    def _eval_power(self, exponent: Any) -> "Gate | None":
        return self if exponent.is_positive else None


@dataclass(frozen=True)
class Total:
    """The sum of `body` over `axes`."""

    body: Polynomial
    axes: Axes


def terms(polynomial: Polynomial) -> tuple[Polynomial, ...]:
    return () if polynomial is sympy.S.Zero else sympy.Add.make_args(polynomial)


def monomial(powers: Powers) -> Polynomial:
    return sympy.Mul(*(symbol**exponent for symbol, exponent in powers.items()))


def common_powers(monomials: Iterable[Powers]) -> Powers:
    """The greatest common divisor. Taking it out brings in no division that was not there."""
    first, *others = monomials
    shared = {}
    for symbol, exponent in first.items():
        exponents = [exponent, *(other.get(symbol, 0) for other in others)]
        if all(each * exponent > 0 for each in exponents):
            shared[symbol] = min(exponents, key=abs)
    return shared


def without(powers: Powers, divisor: Powers) -> Powers:
    left = {symbol: exponent - divisor.get(symbol, 0) for symbol, exponent in powers.items()}
    return {symbol: exponent for symbol, exponent in left.items() if exponent}


class Atoms:
    """The symbols of one expansion. They are numbered as they are made, so orders are stable."""

    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self.nodes: dict[sympy.Symbol, Node] = {}
        self.totals: dict[sympy.Symbol, Total] = {}
        self.axes: dict[sympy.Symbol, Axes] = {}
        self._symbols: dict[object, sympy.Symbol] = {}
        self._powers: dict[Polynomial, Powers] = {}

    def of_node(self, node: Node, *, gate: bool = False) -> sympy.Symbol:
        symbol = self._symbol((node, gate), node.axes, Gate if gate else sympy.Symbol)
        self.nodes[symbol] = node
        return symbol

    def of_total(self, body: Polynomial, axes: Axes) -> sympy.Symbol:
        total = Total(body, axes)
        symbol = self._symbol(total, self.axes_of(body) - axes, sympy.Symbol)
        self.totals[symbol] = total
        return symbol

    def _symbol(self, key: object, axes: Axes, kind: type[sympy.Symbol]) -> sympy.Symbol:
        if key not in self._symbols:
            symbol = self._symbols[key] = kind(f"t{len(self._symbols):05}")
            self.axes[symbol] = axes
        return self._symbols[key]

    def powers(self, term: Polynomial) -> Powers:
        if term not in self._powers:
            pairs = (factor.as_base_exp() for factor in sympy.Mul.make_args(term))
            found = [(base, int(exponent)) for base, exponent in pairs if base.is_Symbol]
            self._powers[term] = dict(sorted(found, key=lambda pair: pair[0].name))
        return self._powers[term]

    def symbols(self, polynomial: Polynomial) -> Iterator[sympy.Symbol]:
        """Once for each term that has it."""
        return (symbol for term in terms(polynomial) for symbol in self.powers(term))

    def axes_of(self, polynomial: Polynomial) -> Axes:
        return frozenset[str]().union(*(self.axes[symbol] for symbol in self.symbols(polynomial)))

    def gates(self, term: Polynomial) -> list[Node]:
        return [self.nodes[symbol] for symbol in self.powers(term) if isinstance(symbol, Gate)]

    def times(self, left: Polynomial, right: Polynomial) -> Polynomial:
        self.budget.spend(len(terms(left)) * len(terms(right)))
        return sympy.Add(*(self._decide(a * b) for a in terms(left) for b in terms(right)))

    def _decide(self, term: Polynomial) -> Polynomial:
        """Applies m * not m = 0, and m * (m or n) = m."""
        gates = set(self.gates(term))
        for gate in gates:
            if gate.op == "not" and gate.args[0] in gates:
                return sympy.S.Zero
            if gate.op == "or" and _implied(gate, gates - {gate}):
                term = term.xreplace({self.of_node(gate, gate=True): 1})
        return term


def _implied(condition: Node, gates: set[Node]) -> bool:
    return all(
        part in gates or (part.op == "or" and any(_implied(arg, gates) for arg in part.args))
        for part in conjuncts(condition)
    )
