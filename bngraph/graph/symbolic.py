"""The one converter from sympy's expressions and conditions to nodes."""

from collections.abc import Iterable, Mapping
from fractions import Fraction
from functools import reduce
from typing import Any, TypeAlias

import sympy

from bngraph.graph.node import INFINITY, ONE, PI, ZERO, Node, apply, const
from bngraph.graph.primitives import OPERANDS, PRIMITIVES
from bngraph.graph.selection import conjunction, negation, plus

# The nodes that symbols, or whole subexpressions, stand for.
Symbols: TypeAlias = Mapping[Any, Node]
# A comparison is the set of signs of `left - right` under which it holds.
Signs: TypeAlias = frozenset[int]

_ANY_SIGN = frozenset({-1, 0, 1})
_SIGNS = {">": {1}, ">=": {0, 1}, "<": {-1}, "<=": {-1, 0}, "==": {0}, "!=": {-1, 1}}
_FUNCTIONS = {sympy.Abs: "abs"} | {
    row.expression.func: name
    for name, row in PRIMITIVES.items()
    if row.expression.is_Function and row.expression.args == OPERANDS[: row.arity]
}


def all_of(conditions: Iterable[Any], symbols: Symbols) -> Node:
    """A conjunction, in which comparisons of the same two operands become one."""
    signs: dict[tuple[Any, Any], Signs] = {}
    parts: list[Node] = []
    for condition in conditions:
        for part in sympy.ordered(sympy.And.make_args(sympy.to_nnf(condition, simplify=False))):
            if part.is_Relational:
                pair, allowed = _as_signs(part)
                signs[pair] = signs.get(pair, _ANY_SIGN) & allowed
            elif isinstance(part, sympy.Or):
                parts.append(_any_of(part, symbols))
            elif not part:
                return ZERO
    for (left, right), allowed in signs.items():
        parts.append(_compare(to_node(left, symbols), to_node(right, symbols), allowed))
    return ZERO if ZERO in parts else conjunction(part for part in parts if part is not ONE)


def _any_of(condition: sympy.Or, symbols: Symbols) -> Node:
    if all(part.is_Relational for part in condition.args):
        pairs, allowed = zip(*map(_as_signs, condition.args), strict=True)
        if len(set(pairs)) == 1:
            left, right = (to_node(side, symbols) for side in pairs[0])
            return _compare(left, right, frozenset[int]().union(*allowed))
    parts = [all_of([part], symbols) for part in sympy.ordered(condition.args)]
    possible = [part for part in parts if part is not ZERO] or [ZERO]
    return ONE if ONE in parts else reduce(lambda left, right: apply("or", left, right), possible)


def _as_signs(relation: Any) -> tuple[tuple[Any, Any], Signs]:
    canonical = relation.canonical
    return (canonical.lhs, canonical.rhs), frozenset(_SIGNS[canonical.rel_op])


def _compare(left: Node, right: Node, signs: Signs) -> Node:
    if left.boolean and right is ZERO:
        outcomes = {(True, True): ONE, (False, True): left, (True, False): negation(left)}
        return outcomes.get((0 in signs, 1 in signs), ZERO)
    # An infinite bound stands for a bound that was left out.
    if right is INFINITY or left is -INFINITY:
        return const(-1 in signs)
    if left is INFINITY or right is -INFINITY:
        return const(1 in signs)
    if signs in (frozenset(), _ANY_SIGN):
        return const(bool(signs))
    if (1 in signs) == (-1 in signs):
        return apply("eq" if 0 in signs else "ne", left, right)
    return apply("ge" if 0 in signs else "gt", *((left, right) if 1 in signs else (right, left)))


def to_node(expression: Any, symbols: Symbols) -> Node:
    if expression in symbols:
        return symbols[expression]
    if expression.is_Rational:
        return const(Fraction(expression.p, expression.q))
    if expression is sympy.pi:
        return PI
    if expression.is_Add:
        added, taken = sympy.sift(
            expression.as_ordered_terms(), lambda t: not t.could_extract_minus_sign(), binary=True
        )
        parts = [to_node(term, symbols) for term in added]
        return reduce(plus, parts + [apply("neg", to_node(-t, symbols)) for t in taken])
    if expression.is_Mul and expression.could_extract_minus_sign():
        return -to_node(-expression, symbols)
    if expression.is_Mul or expression.is_Pow:
        return _quotient(expression.as_ordered_factors(), symbols)
    if isinstance(expression, sympy.Piecewise):
        *pieces, (last, _) = expression.args
        node = to_node(last, symbols)
        for value, condition in reversed(pieces):
            node = apply("where", all_of([condition], symbols), to_node(value, symbols), node)
        return node
    if expression is sympy.E:
        return apply("exp", ONE)
    if expression.func not in _FUNCTIONS:
        raise ValueError(f"no primitive computes {expression}")
    return apply(_FUNCTIONS[expression.func], *(to_node(arg, symbols) for arg in expression.args))


def spelled_out(node: Node) -> Node | None:
    """The same value in other primitives, if its row says how."""
    equals = PRIMITIVES[node.op].equals if node.op in PRIMITIVES else None
    return None if equals is None else to_node(equals, dict(zip(OPERANDS, node.args, strict=False)))


def _quotient(factors: list[Any], symbols: Symbols) -> Node:
    above, below = ONE, ONE
    for factor in factors:
        if factor.is_Rational:
            above, below = above * factor.p, below * factor.q
        elif not factor.is_Pow:
            node = to_node(factor, symbols)
            above = node * above if node.op == "const" else above * node
        elif factor.exp.is_Rational:
            base, exponent = to_node(factor.base, symbols), to_node(abs(factor.exp), symbols)
            power = apply("sqrt", base) if exponent.is_const(Fraction(1, 2)) else base**exponent
            above, below = (above * power, below) if factor.exp > 0 else (above, below * power)
        else:
            above *= to_node(factor.base, symbols) ** to_node(factor.exp, symbols)
    return above / below
