"""What a graph shows without being expanded: signs, and where it is defined."""

from collections.abc import Container, Iterable
from dataclasses import dataclass
from enum import IntEnum

from bngraph.graph.node import Axes, Node, walk
from bngraph.graph.primitives import PRIMITIVES

ROOTS = ("sqrt", "norm_root", "rsqrt")


class Sign(IntEnum):
    """What is known of a value wherever it is defined."""

    UNKNOWN = 0
    NONNEGATIVE = 1
    POSITIVE = 2


def sign_of(node: Node, operands: list[Sign]) -> Sign:
    """Expansion hides that a variance is a sum of squares, so signs are read from the graph."""
    op = node.op
    if op == "const":
        return Sign(int(node.attr >= 0) + int(node.attr > 0))
    if op in ("size", "special", "exp", "sigmoid", "rsqrt"):
        return Sign.POSITIVE
    if node.boolean or op == "position":
        return Sign.NONNEGATIVE
    if op in ("sqrt", "norm_root", "abs", "relu") or (op == "mul" and len(set(node.args)) == 1):
        return max(operands[0], Sign.NONNEGATIVE)
    keeps_sign = op in PRIMITIVES and PRIMITIVES[op].odd
    if keeps_sign or op in ("sum", "prod", "max", "stop_gradient", "mul", "minimum"):
        return min(operands)
    if op in ("add", "sub") and _is_count_less_one(node):
        return Sign.NONNEGATIVE
    if op == "add":
        return max(operands) if min(operands) else Sign.UNKNOWN
    if op == "div":
        return operands[0] if operands[1] else Sign.UNKNOWN
    if op == "maximum":
        return max(operands)
    if op == "clip":
        return min(max(operands[:2]), operands[2])
    if op == "where":
        return min(operands[1:])
    if op == "pow":
        exponent = node.args[1]
        if exponent.op == "const" and (operands[0] or exponent.attr % 2 != 1):
            return Sign.POSITIVE if exponent.attr < 0 else max(operands[0], Sign.NONNEGATIVE)
        return operands[0]
    return Sign.UNKNOWN


def _is_count_less_one(node: Node) -> bool:
    count, offset = (
        node.args if node.op == "sub" else sorted(node.args, key=lambda a: a.op != "size")
    )
    return count.op == "size" and offset.is_const(1 if node.op == "sub" else -1)


def signs(roots: Iterable[Node], positive: Container[Node] = ()) -> dict[Node, Sign]:
    known: dict[Node, Sign] = {}
    for node in walk(roots):
        own = sign_of(node, [known[arg] for arg in node.args])
        known[node] = Sign.POSITIVE if node in positive else own
    return known


def divisor_of(node: Node) -> Node | None:
    if node.op == "div":
        return node.args[1]
    negative_power = node.op == "pow" and node.args[1].op == "const" and node.args[1].attr < 0
    return node.args[0] if negative_power or node.op == "rsqrt" else None


def vanishing_factors(value: Node) -> list[Node]:
    """Values of which one at least is zero wherever `value` is."""
    found: dict[Node, None] = {}
    pending, seen = [value], set()
    while pending:
        node = pending.pop()
        if node in seen:
            continue
        seen.add(node)
        constant_power = node.op == "pow" and node.args[1].op == "const"
        if node.op == "mul":
            pending += reversed(node.args)
        elif node.op in ("div", "neg", "abs", "sqrt", "norm_root", "stop_gradient"):
            pending.append(node.args[0])
        elif constant_power:
            pending += node.args[:1] if node.args[1].attr > 0 else []
        elif node.op not in ("size", "special", "exp", "sigmoid", "rsqrt"):
            found[node] = None
    return [node for node in found if node.op != "const" or not node.attr]


@dataclass(frozen=True)
class Divisors:
    """The divisors under a node, by what its being defined says about them.

    `nonzero` are certainly not zero. `guarded` are in a branch of a `where` whose condition varies
    along the axes given. `escaped` are guarded ones that a sum would pull out from under their
    guard: `sum(where(mask, 1 / sum(mask), 0))` is 0 for an empty mask, and must not become 1.
    """

    nonzero: frozenset[Node] = frozenset()
    guarded: frozenset[tuple[Node, Axes]] = frozenset()
    escaped: frozenset[Node] = frozenset()


def divisors_of(node: Node, operands: list[Divisors]) -> Divisors:
    divisor = divisor_of(node)
    nonzero = frozenset(vanishing_factors(divisor) if divisor else ())
    guarded = frozenset[tuple[Node, Axes]]().union(*(each.guarded for each in operands))
    escaped = frozenset[Node]().union(*(each.escaped for each in operands))
    if node.op == "where":
        test, if_true, if_false = operands
        nonzero = test.nonzero | (if_true.nonzero & if_false.nonzero)
        inside = {*if_true.nonzero, *if_false.nonzero, *(value for value, _ in guarded)}
        guarded |= {(value, node.args[0].axes) for value in inside}
    else:
        nonzero = nonzero.union(*(each.nonzero for each in operands))
    if node.is_reduction:
        escaped |= {value for value, axes in guarded if (axes & node.attr) - value.axes}
    guarded = frozenset(pair for pair in guarded if pair[0] not in nonzero)
    return Divisors(nonzero, guarded, escaped - nonzero)
