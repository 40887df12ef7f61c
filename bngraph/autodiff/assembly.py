"""Turns polynomials back into nodes: selects outermost, small factors apart from large ones."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from functools import reduce
from typing import TypeAlias

import sympy

from bngraph.autodiff.cost import FullSize
from bngraph.autodiff.expansion import Expansion, Piece
from bngraph.autodiff.gating import times
from bngraph.autodiff.polynomials import (
    Gate,
    Polynomial,
    Powers,
    Total,
    common_powers,
    monomial,
    terms,
    without,
)
from bngraph.autodiff.slopes import slope
from bngraph.graph.node import ONE, ZERO, Axes, Node, apply, const, size, sum_over
from bngraph.graph.primitives import OPERANDS, PRIMITIVES
from bngraph.graph.selection import is_negated, negation, plus, select, selecting_gates

# A product of symbols, and the node that multiplies it.
Term: TypeAlias = tuple[Powers, Node]


class Assembly:
    def __init__(
        self, full: FullSize, expansion: Expansion, totals: Mapping[sympy.Symbol, Total]
    ) -> None:
        self.atoms, self.fixed, self.totals = expansion.atoms, expansion.fixed, totals
        self.full = full
        self.coefficients: list[Node] = []
        self._selects = selecting_gates(expansion.forward) | _singular_gates(expansion.forward)
        self._nodes: dict[sympy.Symbol, Node] = dict(self.atoms.nodes)
        self._inputs = [node for node in expansion.fixed if node.op == "input"]
        # Products that exist already, and are reused as factors.
        self._products: dict[Node, Powers] = {
            node: self.atoms.powers(product)
            for node, product in expansion.expanded(expansion.forward)
            if node.op in ("mul", "div", "pow")
            and not product.is_Symbol
            and product == monomial(self.atoms.powers(product))
            and self.atoms.powers(product)
            and not self.atoms.gates(product)
        }

    def __call__(self, polynomial: Polynomial) -> Node:
        return total_of(self._parts([self._term(term) for term in terms(polynomial)], False))

    def written_out(self, polynomial: Polynomial) -> Node:
        """A plain sum of products, for showing."""
        listed = sorted(map(self._term, terms(polynomial)), key=self._term_order)
        return total_of([part for term in listed for part in self._parts([term], False)])

    def of_piece(self, piece: Piece) -> Node:
        """A term of a split sum, before any identity is used on it."""
        total = sum_over(self(piece.body), piece.axes)
        return times(self(piece.outside), total)

    def _term(self, term: Polynomial) -> Term:
        number = term.as_coeff_Mul()[0]
        return self.atoms.powers(term), const(Fraction(number.p, number.q))

    def _node(self, symbol: sympy.Symbol) -> Node:
        if symbol not in self._nodes:
            if total := self.totals.get(symbol):
                self._nodes[symbol] = sum_over(self(total.body), total.axes)
            else:
                self._nodes[symbol] = self.atoms.nodes[symbol]
        return self._nodes[symbol]

    def _parts(self, listed: list[Term], several: bool) -> list[Node]:
        """The addends of a polynomial. With `several`, each coefficient is worth a name."""
        listed = sorted(listed, key=self._term_order)
        spans = [self.atoms.axes[symbol] for powers, _ in listed for symbol in powers]
        is_large = any(spans) and _union(spans) in self.full
        small = self._coefficient_axes(spans) if is_large else None
        if small is not None and (outer := self._outer_factor(listed, small)):
            factor = self._product(outer, ONE)
            self.coefficients.append(factor)
            inner = total_of(self._parts([(without(p, outer), v) for p, v in listed], True))
            return [times(factor, inner) if max(outer.values()) > 0 else times(inner, factor)]
        gates = Counter(s for p, _ in listed for s in p if self._selects_outside(s, small))
        if gates:
            return self._by_gate(listed, gates, several)
        return self._factored(listed) if small is None else self._by_size(listed, small, several)

    def _by_gate(
        self, listed: list[Term], gates: Counter[sympy.Symbol], several: bool
    ) -> list[Node]:
        """Puts the terms under the commonest gate, and under its opposite, into one select."""
        gate = gates.most_common(1)[0][0]
        opposite = self.atoms.of_node(negation(self._node(gate)), gate=True)
        chosen = [term for term in listed if gate in term[0]]
        others = [term for term in listed if opposite in term[0]]
        rest = [term for term in listed if gate not in term[0] and opposite not in term[0]]
        several = several or len(chosen) < len(listed)

        def value(part: list[Term], conditions: Powers) -> Node:
            return total_of(self._parts([(without(p, conditions), v) for p, v in part], several))

        if others:
            part = _either(self._node(gate), value(chosen, {gate: 1}), value(others, {opposite: 1}))
        else:
            shared = {s: 1 for s in common_powers(p for p, _ in chosen) if s in gates}
            inside = value(chosen, shared)
            part = select(map(self._node, shared), _unsigned(inside))
            part = part if _unsigned(inside) is inside else -part
        remaining = self._parts(rest, several) if rest else []
        return [part, *remaining] if gate in listed[0][0] else [*remaining, part]

    def _outer_factor(self, listed: list[Term], small: Axes) -> Powers:
        """A coefficient that divides all the others: `k * (a - b)` cancels exactly if a = b."""
        gated = [any(isinstance(s, Gate) for s in powers) for powers, _ in listed]
        # Outside every select, a NaN in the factor would reach what the selects leave out.
        if len(listed) < 2 or all(gated):
            return {}
        coefficients = [
            {s: e for s, e in powers.items() if self.atoms.axes[s] <= small} for powers, _ in listed
        ]
        shared = common_powers(coefficients)
        alone = [t for t, own in zip(listed, coefficients, strict=True) if own == shared]
        return shared if len(alone) == 1 and _unsigned(alone[0][1]) is ONE else {}

    def _selects_outside(self, symbol: sympy.Symbol, small: Axes | None) -> bool:
        """A small kink may go into a coefficient. A rule's own `where` may be hiding a NaN."""
        if not isinstance(symbol, Gate):
            return False
        fits = small is not None and self.atoms.axes[symbol] <= small
        return not fits or self._node(symbol) in self._selects

    def _by_size(self, listed: list[Term], small: Axes, several: bool) -> list[Node]:
        """Collects by full-size factors, so that each coefficient is computed once per slice."""
        groups: dict[tuple[tuple[sympy.Symbol, int], ...], list[Term]] = {}
        for powers, value in listed:
            large = {s: e for s, e in powers.items() if not self.atoms.axes[s] <= small}
            groups.setdefault(tuple(large.items()), []).append((without(powers, large), value))
        several = several or len(groups) > 1
        collected: list[Term] = []
        for key, group in sorted(groups.items(), key=lambda item: not item[0]):
            coefficient = total_of(self._parts(group, False))
            if len(listed) == 1 and coefficient in self._nodes.values() and not several:
                return self._factored(listed)
            if several:
                self._note(_unsigned(coefficient), group)
            collected.append((dict(key), coefficient))
        return self._factored(collected, leading=several)

    def _note(self, coefficient: Node, group: list[Term]) -> None:
        self.coefficients.append(coefficient)
        powers, value = group[0]
        if len(group) == 1 and _unsigned(value) is ONE and sum(map(abs, powers.values())) > 1:
            self._products.setdefault(coefficient, powers)

    def _coefficient_axes(self, spans: list[Axes]) -> Axes:
        """The axes, short of full size, that hold the most factors."""
        unions = [frozenset[str]()]
        for span in dict.fromkeys(spans):
            grown = (union | span for union in unions)
            unions = list(dict.fromkeys([*unions, *(a for a in grown if a not in self.full)]))
        return max(unions, key=lambda axes: sum(span <= axes for span in spans))

    def _factored(self, listed: list[Term], *, leading: bool = False) -> list[Node]:
        """Horner's scheme in several variables: the commonest factor comes out first."""
        parts = []
        while listed:
            counts = Counter((s, e > 0) for powers, _ in listed for s, e in powers.items())
            commonest = counts.most_common(1)
            if not commonest or commonest[0][1] == 1:
                parts += [self._product(*term, leading=leading) for term in listed]
                break
            symbol, above = commonest[0][0]
            has = [symbol in powers and (powers[symbol] > 0) == above for powers, _ in listed]
            chosen = [term for term, taken in zip(listed, has, strict=True) if taken]
            listed = [term for term, taken in zip(listed, has, strict=True) if not taken]
            shared = common_powers(powers for powers, _ in chosen)
            rest = [(without(powers, shared), value) for powers, value in chosen]
            parts.append(self._product(shared, total_of(self._factored(rest, leading=leading))))
        return parts

    def _product(self, powers: Powers, value: Node, *, leading: bool = False) -> Node:
        if _unsigned(value) is not value:
            return -self._product(powers, _unsigned(value), leading=leading)
        factors: list[tuple[Node, int]] = []
        lengths: dict[int, list[str]] = {}
        reused, powers = self._reuse(powers)
        for symbol in sorted(powers, key=self._factor_order):
            node = self._node(symbol)
            if node.op == "size":
                lengths.setdefault(powers[symbol], []).extend(node.attr)
            else:
                factors.append((node, powers[symbol]))
        factors += [*reused, *((size(axes), exponent) for exponent, axes in lengths.items())]
        above = product_of(node**exponent for node, exponent in factors if exponent > 0)
        below = product_of(node**-exponent for node, exponent in factors if exponent < 0)
        if value.op == "const" and value.attr.numerator == 1:
            return above / (const(value.attr.denominator) * below)
        first = leading or value.op == "const"
        return (value * above if first else above * value) / below

    def _reuse(self, powers: Powers) -> tuple[list[tuple[Node, int]], Powers]:
        """Takes out the existing products that divide a monomial, the largest first."""
        found: Counter[Node] = Counter()
        while dividing := [
            node for node, own in self._products.items() if common_powers([own, powers]) == own
        ]:
            node = max(dividing, key=lambda each: sum(map(abs, self._products[each].values())))
            powers = without(powers, self._products[node])
            found[node] += 1
        return list(found.items()), powers

    def _factor_order(self, symbol: sympy.Symbol) -> tuple[int, str]:
        """Cotangents and their sums, then inputs, then computed values: `dy * scale * inv_std`."""
        node = self.atoms.nodes.get(symbol)
        if node is None or node not in self.fixed:
            return -1, symbol.name
        position = self._inputs.index(node) if node in self._inputs else len(self._inputs)
        return position, symbol.name

    def _term_order(self, term: Term) -> tuple[int, list[tuple[int, str]]]:
        return sum(s in self.totals for s in term[0]), sorted(map(self._factor_order, term[0]))


def _singular_gates(forward: Iterable[Node]) -> set[Node]:
    """The small conditions of kinks at which a large slope may be NaN, as that of x**0 is at 0."""
    return {
        gate
        for node in forward
        if node.op in PRIMITIVES and not PRIMITIVES[node.op].expression.is_Piecewise
        for kink in PRIMITIVES[node.op].kinks
        for gate in slope(node, OPERANDS.index(kink.operand)).gates
        if gate.axes < node.axes
    }


def _union(spans: list[Axes]) -> Axes:
    return frozenset[str]().union(*spans)


def _unsigned(node: Node) -> Node:
    return -node if is_negated(node) else node


def _either(condition: Node, if_true: Node, if_false: Node) -> Node:
    if condition.op == "not":
        return apply("where", condition.args[0], if_false, if_true)
    return apply("where", condition, if_true, if_false)


def product_of(factors: Iterable[Node]) -> Node:
    return reduce(Node.__mul__, factors, ONE)


def total_of(parts: Sequence[Node]) -> Node:
    """Positive parts come first. If there are none, the sign is left outside."""
    added = [part for part in parts if _unsigned(part) is part]
    taken = [-part for part in parts if _unsigned(part) is not part]
    if not added:
        return -reduce(plus, taken, ZERO)
    return reduce(Node.__sub__, taken, reduce(plus, added))
