"""Lets sympy cancel what it can in a graph, with common factors taken out of sums."""

from fractions import Fraction
from functools import reduce
from typing import Any

import sympy

from bngraph.graph.node import ONE, ZERO, Node, apply, const, input_node, rebuild, sum_over, walk
from bngraph.graph.primitives import OPERANDS, PRIMITIVES
from bngraph.graph.selection import plus, select

_ALGEBRAIC = ("add", "sub", "mul", "div", "neg", "exp", "log", "stop_gradient")


def cancelled(root: Node) -> Node:
    algebra = _Algebra()
    expressions: dict[Node, Any] = {}
    for node in walk([root]):
        expressions[node] = algebra.expression(node, [expressions[arg] for arg in node.args])
    return algebra.tidy(expressions[root])


class _Algebra:
    """Whatever is not algebra becomes a symbol. A gate is one that selects, by multiplying."""

    def __init__(self) -> None:
        self.nodes: dict[sympy.Symbol, Node] = {}
        self.symbols: dict[tuple[Node, bool], sympy.Symbol] = {}
        self.gates: set[sympy.Symbol] = set()

    def symbol(self, node: Node, is_gate: bool = False) -> Any:
        if node.op == "const":
            return sympy.Rational(node.attr)
        if (node, is_gate) not in self.symbols:
            symbol = self.symbols[node, is_gate] = sympy.Symbol(f"v{len(self.nodes):04}", real=True)
            self.nodes[symbol] = node
            self.gates.update([symbol] * is_gate)
        return self.symbols[node, is_gate]

    def expression(self, node: Node, operands: list[Any]) -> Any:
        is_whole_power = node.op == "pow" and operands[1].is_Integer and abs(operands[1]) < 5
        if node.op in _ALGEBRAIC or is_whole_power:
            return PRIMITIVES[node.op].expression.xreplace(
                dict(zip(OPERANDS, operands, strict=False))
            )
        if node.op == "where" and node.args[2] is ZERO:
            return self.symbol(self.tidy(operands[0]), is_gate=True) * operands[1]
        if node.op == "sum":
            return sympy.Add(
                *(self._sum(term, node) for term in sympy.Add.make_args(sympy.expand(operands[0])))
            )
        return self.symbol(rebuild(node, map(self.tidy, operands)))

    def _sum(self, term: Any, node: Node) -> Any:
        varying = [symbol for symbol, each in self.nodes.items() if each.axes & node.attr]
        outside, inside = term.as_independent(*varying, as_Add=False)
        return outside * self.symbol(sum_over(self.node(inside), node.attr))

    def tidy(self, expression: Any) -> Node:
        return self.node(sympy.factor_terms(sympy.powsimp(sympy.expand(expression))))

    def node(self, expression: Any) -> Node:
        if expression.is_Symbol:
            return self.nodes[expression]
        if expression.is_Rational:
            return const(Fraction(expression.p, expression.q))
        if expression.is_Add:
            terms = sorted(
                expression.as_ordered_terms(), key=lambda t: t.could_extract_minus_sign()
            )
            return reduce(plus, map(self.node, terms))
        if expression.is_Mul and expression.could_extract_minus_sign():
            return -self.node(-expression)
        if expression.is_Mul or expression.is_Pow:
            return self._product(expression.as_ordered_factors())
        if expression is sympy.E:
            return apply("exp", ONE)
        if expression.func in (sympy.exp, sympy.log, sympy.Abs):
            return apply(expression.func.__name__.lower(), self.node(expression.args[0]))
        # An infinity or an imaginary number, from a step that could not be undone.
        return input_node("undefined")

    def _product(self, factors: list[Any]) -> Node:
        above, below, gates = ONE, ONE, []
        for factor in factors:
            base, exponent = factor.args if factor.is_Pow else (factor, sympy.S.One)
            if base in self.gates:
                gates.append(self.nodes[base])
            elif exponent.is_negative:
                below *= self.node(base) ** self.node(-exponent)
            else:
                above *= self.node(base) ** self.node(exponent)
        return select(gates, above / below)
