"""Rewrites a backward in fewer operations, since Paddle runs each as a kernel of its own."""

import operator
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import reduce
from typing import Any

import sympy

from bngraph.graph.node import (
    ONE,
    ZERO,
    Node,
    apply,
    const,
    input_node,
    rebuild,
    substitute,
    walk,
)
from bngraph.graph.primitives import OPERANDS, PRIMITIVES
from bngraph.graph.selection import conjuncts
from bngraph.targets.cancellation import cancelled

ARITHMETIC = ("add", "sub", "mul", "div", "neg")
# The search tries each rewriting of each node on the whole graph.
_LARGEST_GRAPH = 48


class Shortener:
    """`tensors` are at hand, `fixed` holds in the case at hand, and `floats` are attributes."""

    def __init__(
        self, tensors: Collection[Node], fixed: Mapping[Node, Node], floats: Collection[Node]
    ) -> None:
        computed = [node for node in tensors if node.args]
        self._leaves = {
            node: input_node(f"held {index}", node.axes, boolean=node.boolean)
            for index, node in enumerate(computed)
        }
        self._fixed, self._floats = {**fixed, **self._leaves}, floats
        self._definitions = {
            leaf: _tidied([rebuild(node, substitute(node.args, self._fixed))])[0]
            for node, leaf in self._leaves.items()
        }

    def shortened(self, results: Sequence[Node], named: Sequence[Node]) -> list[Node]:
        """What both become, in turn. Only `results` count as work."""
        count, nodes = len(results), _tidied(substitute([*results, *named], self._fixed))
        while True:
            options = (_tidied(each) for each in self._rewritings(nodes, count))
            cost = self._cost(nodes[:count])
            if not (better := next((e for e in options if self._cost(e[:count]) < cost), None)):
                return substitute(nodes, {leaf: node for node, leaf in self._leaves.items()})
            nodes = better

    def _is_number(self, node: Node) -> bool:
        leaves = (each for each in walk([node]) if not each.args)
        return all(each.op in ("const", "special") or each in self._floats for each in leaves)

    def _cost(self, results: Sequence[Node]) -> int:
        return sum(bool(node.args) and not self._is_number(node) for node in walk(results))

    def _rewritings(self, nodes: list[Node], count: int) -> Iterator[list[Node]]:
        if len(parts := walk(nodes[:count])) > _LARGEST_GRAPH:
            return
        for leaf, definition in self._definitions.items():
            for reduction, value in _recovered(definition, leaf):
                if reduction in parts:
                    yield (replaced := substitute(nodes, {reduction: value}))
                    plainer = [cancelled(each) for each in replaced[:count]]
                    if input_node("undefined") not in walk(plainer):
                        yield [*plainer, *replaced[count:]]
        fractions = _Fractions(parts)
        for node in parts:
            for other in (self._with_one_number(node), _hoisted(node), fractions.joined(node)):
                if other is not node:
                    yield substitute(nodes, {node: other})

    def _with_one_number(self, node: Node) -> Node:
        """A product whose signs and numbers are multiplied beforehand."""
        factors = _factors(node)
        if not (numbers := [each for each in factors if self._is_number(each)]):
            return node
        return _product([_product(numbers), *(each for each in factors if each not in numbers)])


def _tidied(roots: Sequence[Node]) -> list[Node]:
    image: dict[Node, Node] = {}
    for node in walk(roots):
        image[node] = _tidy(rebuild(node, (image[arg] for arg in node.args)))
    return [image[root] for root in roots]


def _tidy(node: Node) -> Node:
    """What never costs more."""
    op, args = node.op, node.args
    if (op == "mul" and ZERO in args) or (op in ("div", "and") and args[0] is ZERO):
        return ZERO
    if op == "sub" and args[0] is ZERO:
        return -args[1]
    if op == "pow" and args[1] is ZERO:
        return ONE
    if op in ("and", "or"):
        known, other = sorted(args, key=lambda arg: arg.op != "const")
        if known.op == "const" and other.boolean:
            return other if bool(known.attr) == (op == "and") else const(op == "or")
    if op == "not" and args[0].op in ("eq", "ne"):
        return apply("ne" if args[0].op == "eq" else "eq", *args[0].args)
    if op in ("eq", "ne") and args[0].op == args[1].op == "neg":
        return apply(op, args[0].args[0], args[1].args[0])
    return _tidy_selection(*args) if op == "where" else node


def _tidy_selection(test: Node, if_true: Node, if_false: Node) -> Node:
    if if_true is if_false and not if_true.boolean:
        return if_true
    if test.op == "not" and test.args[0].boolean:
        return apply("where", test.args[0], if_false, if_true)
    # A reduction also reads the elements for which the test fails.
    known = {node: node for node in walk([if_true]) if node.is_reduction}
    for value in (e.args[0] for e in conjuncts(test) if e.op == "ne" and e.args[1] is ZERO):
        known[apply("where", apply("gt", value, 0), 1, -1)] = apply("sign", value)
    return apply("where", test, *substitute([if_true], known), if_false)


def _recovered(node: Node, value: Node) -> Iterator[tuple[Node, Node]]:
    """The reductions that follow exactly from `node == value`, each with what it is."""
    if node.is_reduction and value.axes <= node.axes and node not in walk([value]):
        yield node, value
    elif node.op in ("neg", "log"):
        yield from _recovered(node.args[0], -value if node.op == "neg" else apply("exp", value))
    elif node.op == "add":
        yield from _recovered(node.args[0], value - node.args[1])
        yield from _recovered(node.args[1], value - node.args[0])


def _factors(node: Node) -> list[Node]:
    if node.op == "neg":
        return [const(-1), *_factors(node.args[0])]
    return [each for arg in node.args for each in _factors(arg)] if node.op == "mul" else [node]


def _product(factors: Sequence[Node]) -> Node:
    return reduce(operator.mul, factors, ONE)


def _hoisted(node: Node) -> Node:
    """A selection, with a factor that both sides have taken out."""
    if node.op != "where":
        return node
    sides = [_factors(each) for each in node.args[1:]]
    if not (shared := next((each for each in sides[0] if each in sides[1]), None)):
        return node
    for side in sides:
        side.remove(shared)
    return shared * apply("where", node.args[0], *map(_product, sides))


class _Fractions:
    """Joins a sum into one quotient, if that takes only values which the graph has already.

    No new sum is formed, so nothing can cancel that did not before.
    """

    def __init__(self, nodes: Sequence[Node]) -> None:
        self._expressions: dict[Node, Any] = {}
        for node in nodes:
            operands = [self._expressions[arg] for arg in node.args]
            if node.op == "const":
                expression = sympy.Rational(node.attr)
            elif node.op in ARITHMETIC or (node.op == "pow" and operands[1] == 2):
                given = dict(zip(OPERANDS, operands, strict=False))
                expression = PRIMITIVES[node.op].expression.xreplace(given)
            else:
                expression = sympy.Symbol(f"v{len(self._expressions):03}")
            self._expressions[node] = expression

    def joined(self, node: Node) -> Node:
        if node.op not in ("add", "sub") or all(arg.op != "div" for arg in node.args):
            return node
        top, bottom = sympy.fraction(sympy.cancel(self._expressions[node]))
        for sign in (1, -1):
            above, below = self._at_hand(sign * top), self._at_hand(sign * bottom)
            if above and below:
                return above / below
        return node

    def _at_hand(self, polynomial: Any) -> Node | None:
        found = (k for k, each in self._expressions.items() if sympy.expand(each) == polynomial)
        return const(int(polynomial)) if polynomial.is_Integer else next(found, None)
