"""Expands a derivative as a polynomial over the forward's own values.

The forward's additions, sums and functions stay closed, as symbols: `x - mean` is never opened
into raw moments. Products are opened, and the derivative's sums are split by linearity.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction

import sympy

from bngraph.autodiff.identities import Oracle
from bngraph.autodiff.polynomials import Atoms, Budget, Polynomial, monomial, terms
from bngraph.graph.node import ONE, ZERO, Axes, Node, apply, size, sum_over, walk
from bngraph.graph.selection import conjuncts, negation

_LARGEST_POWER_OF_A_SUM = 4


@dataclass(frozen=True)
class Basis:
    """Departures from the default symbols.

    `opened` additions are expanded. A pivot, such as `x - mean` or `weight / total`, becomes a
    symbol, and its larger operand is written in terms of it.
    """

    opened: frozenset[Node] = frozenset()
    pivots: tuple[Node, ...] = ()


@dataclass(frozen=True)
class Piece:
    """`outside * sum(body, axes)`: one term of a sum, split by linearity."""

    outside: Polynomial
    body: Polynomial
    axes: Axes


def pivot_operands(pivot: Node) -> tuple[Node, Node]:
    """The operand with more axes, then the other."""
    left, right = pivot.args
    return (right, left) if left.axes < right.axes else (left, right)


class Expansion:
    """`fixed` are the nodes that no cotangent or tangent enters: the forward and its slopes."""

    def __init__(
        self, fixed: Collection[Node], forward: Sequence[Node], oracle: Oracle, basis: Basis,
        budget: Budget,
    ) -> None:  # fmt: skip
        self.fixed, self.forward, self.oracle, self.basis = fixed, forward, oracle, basis
        self.atoms = Atoms(budget)
        self.identities: dict[Node, Node] = {}
        self.splits: dict[Node, list[Piece]] = {}
        self._replaced = {pivot_operands(pivot)[0]: pivot for pivot in basis.pivots}
        self._roots: dict[Node, list[Node]] = {}
        for node in forward:
            if (exponent := _constant_exponent(node)) and exponent.denominator > 1:
                self._roots.setdefault(node.args[0], []).append(node)
        self._expanded: dict[Node, Polynomial] = {}
        self._uses_identities = True
        self._recognised: set[Node] = set()

    def __call__(self, root: Node) -> Polynomial:
        for node in walk([root], stop=lambda n: n in self._expanded or self._closed(n)):
            if node not in self._expanded:
                self._expanded[node] = self._expand(node)
        return self._expanded[root]

    def expanded(self, nodes: Iterable[Node]) -> list[tuple[Node, Polynomial]]:
        """Those of `nodes` that the results have needed so far, with their polynomials."""
        return [(node, self._expanded[node]) for node in nodes if node in self._expanded]

    def without_identities(self, budget: Budget) -> "Expansion":
        """A new expansion in this basis, which notes each identity but does not use it."""
        literal = Expansion(self.fixed, self.forward, self.oracle, self.basis, budget)
        literal._uses_identities = False
        return literal

    def opaque(self) -> set[Node]:
        """The values about which nothing has been used, apart from `identities`."""
        closed = {
            node
            for node in self.fixed
            if self._closed(node)
            and node.op not in ("and", "or", "not")
            and not _constant_exponent(node)
        }
        return closed - self._recognised - set(self.basis.pivots)

    def _closed(self, node: Node) -> bool:
        if node.boolean or not node.args or node in self.basis.pivots:
            return True
        if node not in self.fixed or node in self.basis.opened:
            return False
        if node.op == "where":
            return ZERO not in node.args[1:]
        if (exponent := _constant_exponent(node)) is not None:
            return exponent.denominator > 1
        return node.op not in ("mul", "div", "neg")

    def _expand(self, node: Node) -> Polynomial:
        if self._closed(node):
            return self._leaf(node)
        operands, times = [self._expanded[arg] for arg in node.args], self.atoms.times
        if node.op in ("add", "sub"):
            self.atoms.budget.spend(sum(len(terms(operand)) for operand in operands) // 4)
            return operands[0] + operands[1] if node.op == "add" else operands[0] - operands[1]
        if node.op == "neg":
            return -operands[0]
        if node.op == "mul":
            return times(*operands)
        if node.op == "div":
            return times(operands[0], self._power(node.args[1], -1))
        if node.op == "pow":
            return self._power(node.args[0], int(node.args[1].attr))
        if node.op == "where":
            otherwise = times(self(negation(node.args[0])), operands[2])
            return times(operands[0], operands[1]) + otherwise
        self.splits[node] = [self._split(term, node.attr) for term in terms(operands[0])]
        return sympy.Add(*(times(p.outside, self._sum(p.body, p.axes)) for p in self.splits[node]))

    def _leaf(self, node: Node) -> Polynomial:
        of_node = self.atoms.of_node
        if node.op == "const":
            return sympy.Rational(node.attr.numerator, node.attr.denominator)
        if node.op == "size":
            return sympy.Mul(*(of_node(size([axis])) for axis in sorted(node.attr)))
        if node.boolean:
            return sympy.Mul(*(of_node(part, gate=True) for part in conjuncts(node)))
        if pivot := self._replaced.get(node):
            return self._solve(pivot)
        if exponent := _constant_exponent(node):
            # The slope of a root is a power of that root, which the forward has computed.
            for root in self._roots.get(node.args[0], ()):
                if (ratio := exponent / root.args[1].attr).denominator == 1:
                    return of_node(root) ** int(ratio)
        return of_node(node)

    def _solve(self, pivot: Node) -> Polynomial:
        large, small = pivot_operands(pivot)
        value, other = self.atoms.of_node(pivot), self(small)
        if pivot.op == "div":
            return self.atoms.times(value, other)
        if pivot.op == "add":
            return value - other
        return value + other if large is pivot.args[0] else other - value

    def _power(self, base: Node, exponent: int) -> Polynomial:
        polynomial = self(base)
        single = len(terms(polynomial)) == 1
        if single and (exponent >= 0 or not self.atoms.gates(polynomial)):
            return polynomial**exponent
        if not 0 <= exponent <= _LARGEST_POWER_OF_A_SUM:
            return self.atoms.of_node(base) ** exponent
        product = sympy.S.One
        for _ in range(exponent):
            product = self.atoms.times(product, polynomial)
        return product

    def _split(self, term: Polynomial, axes: Axes) -> Piece:
        powers = self.atoms.powers(term)
        self.atoms.budget.spend(len(powers) // 4)
        body = monomial({s: e for s, e in powers.items() if self.atoms.axes[s] & axes})
        present = axes & self.atoms.axes_of(body)
        return Piece(term / body * self(size(axes - present)), body, present)

    def _sum(self, body: Polynomial, axes: Axes) -> Polynomial:
        """Sums over the axes with the fewest factors first, so that partial sums can be shared."""
        if not axes:
            return body
        atoms, powers = self.atoms, self.atoms.powers(body)
        if (known := self._known(body, axes)) is not None:
            return known
        if (inner := atoms.totals.get(body)) and not inner.axes & axes:
            return self._sum(inner.body, inner.axes | axes)
        users = {axis: [s for s in powers if axis in atoms.axes[s]] for axis in sorted(axes)}
        fewest = min(users.values(), key=len)
        first = frozenset(axis for axis in axes if users[axis] == fewest)
        if first == axes:
            return atoms.of_total(body, axes)
        piece = self._split(body, first)
        partial = atoms.times(piece.outside, self._sum(piece.body, first))
        pieces = [self._split(term, axes - first) for term in terms(partial)]
        return sympy.Add(*(atoms.times(p.outside, self._sum(p.body, p.axes)) for p in pieces))

    def _known(self, body: Polynomial, axes: Axes) -> Polynomial | None:
        nodes, powers = self.atoms.nodes, self.atoms.powers(body)
        if not all(nodes.get(s) in self.fixed or nodes.get(s) in self._recognised for s in powers):
            return None
        summand = ONE
        for symbol, exponent in powers.items():
            if nodes[symbol] not in self.atoms.gates(body):
                summand *= nodes[symbol] ** exponent
        for gate in self.atoms.gates(body):
            summand = gate if summand is ONE else apply("where", gate, summand, ZERO)
        total = sum_over(summand, axes)
        known = self.oracle.value_of(total)
        if known is None:
            return None
        self._recognised.add(total)
        if known is not total:
            self.identities[total] = known
        return self(known) if self._uses_identities else self.atoms.of_node(total)


def _constant_exponent(node: Node) -> Fraction | None:
    if node.op == "pow" and node.args[1].op == "const":
        return Fraction(node.args[1].attr)
    return None
