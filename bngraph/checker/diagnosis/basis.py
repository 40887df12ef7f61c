"""Writes a gradient as a sum of products of the forward's own values, to compare its terms.

`x - mean` and the statistics are symbols, and all else is multiplied out. One random sample tells
which values coincide and which sums vanish.
"""

import operator
from functools import reduce
from typing import Any

import numpy as np
import sympy

from bngraph.checker.assumptions import count_clamps
from bngraph.checker.diagnosis.vocabulary import Expanded, Symbol, Vocabulary, powers, terms
from bngraph.checker.reference import Sample
from bngraph.frontends.axes import exact
from bngraph.graph.evaluation import Array, evaluate
from bngraph.graph.node import ONE, ZERO, Axes, Node, apply, rebuild, size, sum_over, walk

_MOST_TERMS = 200
_BUDGET = 4000
_HALF = sympy.Rational(1, 2)
_ROOTS = {"sqrt": _HALF, "norm_root": _HALF, "rsqrt": -_HALF}


class TooLargeError(Exception):
    """The expansion would be too long to read, or to finish."""


class TermBasis(Vocabulary):
    def __init__(self, probe: Sample) -> None:
        super().__init__(probe.reference)
        self.sizes = probe.sizes
        # What a symbol is the sum of; and what it equals, if it carries a root or a division.
        self.sums: dict[Symbol, tuple[Expanded, Axes]] = {}
        self.bases: dict[Symbol, Expanded] = {}
        self.origins: dict[Symbol, Node] = {}
        # The sums of forward values that turned out to be 0 or 1.
        self.identities: dict[Node, Node] = {}
        self._values, self._budget = probe.by_node, _BUDGET
        self._symbols: dict[object, Symbol] = {}
        self._expanded: dict[Node, Expanded] = {}
        self._settled: dict[Node, Expanded] = {}
        self._solved: dict[Symbol, Expanded] = {}
        self._entered: list[Node] = []
        self._own = walk([*self.reference.forward, *self.reference.gradients.values()])
        self._landmarks = [n for n in self._own if n.boolean or n in self.reference.labels]
        self._cotangents = {each.node for each in self.reference.having("cotangent").values()}
        self._adopt_forward()

    def value(self, node: Node) -> Array:
        new = [each for each in walk([node], stop=self._values) if each not in self._values]
        self._values.update(zip(new, evaluate(new, self._values, self.sizes), strict=True))
        return self._values[node]

    def coincide(self, left: Node, right: Node) -> bool:
        with np.errstate(all="ignore"):
            first, second = 1.0 * self.value(left), 1.0 * self.value(right)
            return bool((np.abs(first - second) <= 1e-10 * (1 + np.abs(second))).all())

    def has_cotangent(self, polynomial: Expanded) -> bool:
        nodes = walk(self.nodes[symbol] for symbol in polynomial.free_symbols)
        return not self._cotangents.isdisjoint(nodes)

    def is_count(self, symbol: Symbol) -> bool:
        """A size, or a number of elements of a mask."""
        node = self.nodes[symbol]
        return not node.axes and all(n.boolean for n in walk([node]) if n.op == "input")

    def _adopt_forward(self) -> None:
        reference = self.reference
        for name, number in reference.fixed_floats.items():
            self._settled[reference.sources[name].node] = sympy.Rational(exact(number))
        self._settled |= {clamp: self(count) for clamp, count in count_clamps(self._own).items()}
        summed = set(walk(node for node in reference.forward if node.is_reduction))
        # A variance may be named only for the running statistics, and still be what code takes.
        means = [node for node in reference.labels if node.op == "div" and node.args[0].op == "sum"]
        for node in walk([*reversed(means), *reference.forward]):
            self._name(node, self._replaceable(node, node in summed))
            named = node in reference.labels and node.args
            if named and len(root := powers(self(node))) == 1 and self(node).as_coeff_Mul()[0] == 1:
                ((base, exponent),) = root.items()
                if exponent != 1 and (base not in self.roots or exponent < 0):
                    self.roots[base] = node, exponent

    def _replaceable(self, node: Node, is_summed: bool) -> list[Symbol]:
        """The symbols that read better when they are written in terms of `node`."""
        if node.op not in ("add", "sub", "div"):
            return []
        symbols, named = self(node).free_symbols, node in self.reference.labels
        growing = [symbol for symbol in symbols if self.nodes[symbol].op == "exp"]
        if node.op == "div" and node.args[0].op == "sum":
            return [
                s for s in powers(self(node)) if self.nodes[s].op == "sum" and not self.is_count(s)
            ][-1:]
        if node.op == "div":
            return growing if named else []
        centres = node.op == "sub" and node.args[1].axes < node.axes
        if node.axes == self.reference.first.node.axes and (centres or (named and is_summed)):
            return list(filter(self._is_data, symbols))
        return growing if len(symbols) == 1 else []

    def _is_data(self, symbol: Symbol) -> bool:
        node = self.nodes[symbol]
        return node.axes == self.reference.first.node.axes and node.op in ("input", "add", "sub")

    def _name(self, node: Node, choices: list[Symbol]) -> None:
        """Makes `node` a symbol, and writes one of `choices` in terms of it from now on."""
        for old in sorted(choices, key=lambda symbol: symbol.name):
            polynomial = self(node)
            slope = polynomial.coeff(old)
            rest = sympy.expand(polynomial - slope * old)
            if len(terms(slope)) == 1 and old not in rest.free_symbols:
                new = self._symbol(node, node)
                solution = {old: sympy.expand((new - rest) / slope)}
                self._solved = {s: self.replaced(p, solution) for s, p in self._solved.items()}
                self._settled = {n: self.replaced(p, solution) for n, p in self._settled.items()}
                self._solved |= solution
                self._settled[node], self._expanded = new, {}
                return

    def replaced(self, polynomial: Expanded, replacements: dict[Symbol, Any]) -> Expanded:
        return sympy.expand(polynomial.xreplace(replacements))

    def _symbol(self, key: object, node: Node) -> Symbol:
        if key not in self._symbols:
            self._symbols[key] = sympy.Symbol(f"t{len(self._symbols):04}", positive=True)
            self.nodes[self._symbols[key]] = node
        return self._symbols[key]

    def _atom(self, node: Node) -> Expanded:
        symbol = self._symbol(node, node)
        return self._solved.get(symbol, symbol)

    def __call__(self, root: Node) -> Expanded:
        known = self._expanded | self._settled
        self._entered.append(root)
        try:
            for node in walk([root], stop=known):
                if node not in self._expanded:
                    self._expanded[node] = known[node] if node in known else self._expand(node)
        finally:
            self._entered.pop()
        return self._expanded[root]

    def _expand(self, node: Node) -> Expanded:
        if node.op == "const":
            return sympy.Rational(node.attr)
        if node.op == "size":
            return sympy.Mul(*(self._atom(size([axis])) for axis in sorted(node.attr)))
        if node.op in ("eq", "ne") and np.ptp(1 * self.value(node)) == 0:
            return sympy.Integer(int(self.value(node).all()))
        if node.args and node not in self._own:
            alike = (each for each in self._landmarks if each.axes == node.axes)
            # A landmark that is being expanded may be what asked for this node.
            for landmark in (each for each in alike if each not in self._entered):
                if self.coincide(node, landmark) and landmark.boolean == node.boolean:
                    return self(landmark)
                if node.boolean and landmark.boolean and self.coincide(1 - node, landmark):
                    return 1 - self(landmark)
        return self._combine(node, [self._expanded[arg] for arg in node.args])

    def _combine(self, node: Node, operands: list[Expanded]) -> Expanded:
        op = node.op
        if op in ("add", "sub", "neg"):
            return getattr(operator, op)(*operands)
        if op in ("mul", "and"):
            return self.times(*operands)
        if op == "div":
            return self.times(operands[0], self._inverse(node.args[1]))
        if op in _ROOTS or (op == "pow" and operands[1].is_Rational):
            return self._power(operands[0], _ROOTS.get(op) or operands[1], node)
        if op == "sum":
            return sympy.Add(*(self._total(term, node.attr) for term in terms(operands[0])))
        if op == "not":
            return 1 - operands[0]
        if op == "where":
            return operands[2] + self.times(operands[0], operands[1] - operands[2])
        if op == "relu":
            return self.times(self(apply("gt", node.args[0], ZERO)), operands[0])
        if op == "stop_gradient" and node not in self.reference.labels:
            return operands[0]
        own = node in self._own or not node.args
        return self._atom(node if own else rebuild(node, map(self.node, operands)))

    def times(self, left: Expanded, right: Expanded) -> Expanded:
        products = [a * b for a in sympy.Add.make_args(left) for b in sympy.Add.make_args(right)]
        self._budget -= len(products)
        if len(products) > _MOST_TERMS or self._budget < 0:
            raise TooLargeError
        return sympy.Add(*map(self._with_plain_gates, products))

    def _with_plain_gates(self, term: Expanded) -> Expanded:
        gates = {s**e: s for s, e in powers(term).items() if e > 1 and self.nodes[s].boolean}
        return term.xreplace(gates) if gates else term

    def _inverse(self, node: Node) -> Expanded:
        """Factor by factor, so that `1 / (std + eps)**2` keeps its base."""
        if node.op == "mul":
            return self.times(*map(self._inverse, node.args))
        if node.op == "pow" and node.args[1].op == "const" and self(node.args[1]).is_Integer:
            return self._power(self(node.args[0]), -self(node.args[1]), node)
        return self._power(self(node), sympy.Integer(-1), node)

    def _power(self, operand: Expanded, exponent: Any, origin: Node) -> Expanded:
        if operand == 0 or abs(exponent) > 16:
            raise TooLargeError
        if exponent.is_Integer and exponent >= 0:
            return reduce(self.times, [operand] * int(exponent), sympy.S.One)
        if not operand.is_Add and (exponent.is_Integer or operand.as_coeff_Mul()[0] > 0):
            return operand**exponent
        base = self._symbol(("base", operand), self.node(operand))
        self.bases[base] = operand
        self.origins.setdefault(base, origin)
        return base**exponent

    def _total(self, term: Expanded, axes: Axes) -> Expanded:
        inside = {s: e for s, e in powers(term).items() if self.nodes[s].axes & axes}
        body = sympy.Mul(*(symbol**exponent for symbol, exponent in inside.items()))
        present = axes & self.node(body).axes
        outside = self.times(term / body, self(size(axes - present)))
        inner = [s for s, exponent in inside.items() if s in self.sums and exponent == 1]
        if len(inner) == 1 and not self.sums[inner[0]][1] & (
            self.node(body / inner[0]).axes | axes
        ):
            summand, more = self.sums[inner[0]]
            return self.times(outside, self._total(body / inner[0] * summand, present | more))
        if not present:
            return outside
        total = sum_over(self.node(body), present)
        for known in () if self.has_cotangent(body) else (ZERO, ONE):
            if self.coincide(total, known):
                self.identities[total] = known
                return outside * self(known)
        self.sums[self._symbol(total, total)] = body, present
        return self.times(outside, self._atom(total))
