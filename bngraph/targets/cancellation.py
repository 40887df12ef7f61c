"""Lets sympy cancel what it can in a graph, with common factors taken out of sums."""

from typing import Any

import sympy

from bngraph.autodiff.polynomials import Gate
from bngraph.graph.node import ZERO, Node, input_node, rebuild, sum_over, walk
from bngraph.graph.primitives import OPERANDS, PRIMITIVES
from bngraph.graph.selection import select
from bngraph.graph.symbolic import to_node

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
            kind = Gate if is_gate else sympy.Symbol
            symbol = self.symbols[node, is_gate] = kind(f"v{len(self.nodes):04}", real=True)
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
        """A product's gates select it."""
        symbols: dict[Any, Node] = dict(self.nodes)
        try:
            for part in sympy.postorder_traversal(expression):
                if part.is_Mul and (gates := [each for each in part.args if each in self.gates]):
                    unsigned = -part if part.could_extract_minus_sign() else part
                    value = to_node(unsigned / sympy.Mul(*gates), symbols)
                    symbols[unsigned] = select([self.nodes[gate] for gate in gates], value)
            return to_node(expression, symbols)
        except ValueError:
            # An infinity or an imaginary number, from a step that could not be undone.
            return input_node("undefined")
