"""Polynomials whose symbols stand for nodes, and how they are written out."""

from fractions import Fraction
from typing import Any, TypeAlias

import sympy

from bngraph.checker.reference import Reference
from bngraph.graph.node import ONE, ZERO, Node, apply, const, size, walk

Expanded: TypeAlias = Any
Symbol: TypeAlias = Any


def terms(polynomial: Expanded) -> list[Expanded]:
    return [] if polynomial == 0 else sorted(sympy.Add.make_args(polynomial), key=_reading_order)


def _reading_order(term: Expanded) -> tuple[int, str]:
    return len(powers(term)), str(sorted(symbol.name for symbol in powers(term)))


def powers(term: Expanded) -> dict[Symbol, Any]:
    pairs = (factor.as_base_exp() for factor in sympy.Mul.make_args(term))
    return dict(sorted(((b, e) for b, e in pairs if b.is_Symbol), key=lambda pair: pair[0].name))


class Vocabulary:
    def __init__(self, reference: Reference) -> None:
        self.reference = reference
        self.nodes: dict[Symbol, Node] = {}
        # A named value that is a power of a symbol, as `inv_std` is of `var + eps`.
        self.roots: dict[Symbol, tuple[Node, Any]] = {}

    def show(self, polynomial: Expanded) -> str:
        return self.reference.show(self.node(polynomial))

    def node(self, polynomial: Expanded) -> Node:
        """The graph of a polynomial, arranged to read well."""
        total = ZERO
        for term in sorted(terms(polynomial), key=self._place):
            if not term.could_extract_minus_sign():
                total = total + self._product(term)
            else:
                total = -self._product(-term) if total is ZERO else total - self._product(-term)
        return total

    def factored(self, polynomial: Expanded) -> Node:
        """Like `node`, with the factors that all terms share taken out."""
        every = [powers(term) for term in terms(polynomial)]
        if len(every) < 2:
            return self.node(polynomial)
        shared = [s for s, e in every[0].items() if all(own.get(s, 0) * e > 0 for own in every)]
        common = sympy.Mul(*(s ** min((own[s] for own in every), key=abs) for s in shared))
        return self.node(common) * self.node(sympy.expand(polynomial / common))

    def _place(self, term: Expanded) -> tuple[bool, bool]:
        scalar = not any(self.nodes[symbol].axes for symbol in powers(term))
        return term.could_extract_minus_sign(), scalar

    def _product(self, term: Expanded) -> Node:
        factors = _with_means(dict(self._factor(*pair) for pair in powers(term).items()))
        rational, root = term.as_independent(*term.free_symbols, as_Add=False)[0].as_coeff_Mul()
        above = const(Fraction(rational.p, rational.q)) * (ONE if root == 1 else const(float(root)))
        below = ONE
        for node, power in sorted(factors.items(), key=lambda pair: self._is_summed(pair[0])):
            raised = apply("sqrt", node) if 2 * abs(power) == 1 else node ** abs(power)
            above, below = (above * raised, below) if power > 0 else (above, below * raised)
        return above / below

    def _is_summed(self, node: Node) -> bool:
        labels = self.reference.labels
        return any(each.op == "sum" and each not in labels for each in walk([node], stop=labels))

    def _factor(self, symbol: Symbol, exponent: Any) -> tuple[Node, Fraction]:
        named, own = self.roots.get(symbol, (None, 1))
        if named is not None and (exponent / own).is_Integer:
            return named, Fraction(int(exponent / own))
        return self.nodes[symbol], Fraction(exponent.p, exponent.q)


def _with_means(factors: dict[Node, Fraction]) -> dict[Node, Fraction]:
    """Joins each sum with its own count, and the other sizes with each other."""
    for total in [node for node, power in factors.items() if node.op == "sum" and power == 1]:
        counts = [size([axis]) for axis in total.attr]
        if all(factors.get(count, 0) <= -1 for count in counts):
            factors |= {count: factors[count] + 1 for count in counts}
            factors[total / size(total.attr)] = factors.pop(total)
    for sign in (1, -1):
        counts = [node for node, power in factors.items() if node.op == "size" and power == sign]
        factors = {node: power for node, power in factors.items() if node not in counts}
        factors[size(axis for count in counts for axis in count.attr)] = Fraction(sign)
    return factors
