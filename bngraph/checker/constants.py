"""Recognises a constant that was folded by hand, and written down to some digits."""

import itertools
from collections.abc import Iterator, Sequence
from decimal import ROUND_DOWN, ROUND_HALF_EVEN, Decimal
from fractions import Fraction

from bngraph.graph.evaluation import evaluate
from bngraph.graph.node import ONE, PI, Node, apply, const, walk

_FEWEST_DIGITS = 7
_MULTIPLES = [const(Fraction(a, b)) for a, b in ((1, 1), (2, 1), (3, 1), (1, 2), (3, 2), (6, 1))]
_IRRATIONAL = [
    PI,
    *(apply("sqrt", each) for each in (const(2), const(Fraction(1, 2)), 2 / PI, 1 / PI, PI)),
]


def rounded_constants(got: Node, want: Node) -> Iterator[dict[Node, Node]]:
    """Ways to read the long constants: as products of the forward's, or with roots and pi too."""
    own, theirs = ([n for n in walk([side]) if n.op == "const"] for side in (got, want))
    long = [node for node in dict.fromkeys([*own, *theirs]) if _digits(node) >= _FEWEST_DIGITS]
    fractions = [node for node in theirs if node.attr > 0 and node.attr.denominator > 2]
    readings = [
        _read([node for node in long if node not in theirs], fractions),
        _read(long, [*_IRRATIONAL, *(node for node in fractions if node not in long)]),
    ]
    return filter(None, readings)


def _decimal(node: Node) -> Decimal:
    return Decimal(repr(abs(float(node.attr)))).normalize()


def _digits(node: Node) -> int:
    return len(_decimal(node).as_tuple().digits) if node.attr.denominator > 1000 else 0


def _cut(value: float, like: Decimal) -> list[Decimal]:
    """`value` rounded, or cut off, at the last place of another."""
    ways = (ROUND_HALF_EVEN, ROUND_DOWN) if 0.5 < value / float(like) < 2 else ()
    return [Decimal(repr(value)).quantize(like, way) for way in ways]


def _read(constants: Sequence[Node], factors: Sequence[Node]) -> dict[Node, Node]:
    if not constants:
        return {}
    pairs = itertools.combinations_with_replacement([ONE, *factors[:12]], 2)
    products = [multiple * a * b for a, b in pairs for multiple in _MULTIPLES]
    values = [value.item() for value in evaluate(products, {}, {})]
    found = {}
    for node in constants:
        written = _decimal(node)
        near = (p for p, v in zip(products, values, strict=True) if written in _cut(v, written))
        if (product := next(near, node)) is not node:
            found[node] = product if node.attr > 0 else -product
    return found
