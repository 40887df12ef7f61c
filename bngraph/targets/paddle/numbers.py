"""Arithmetic on attributes and constants, which C++ does before any operation is appended."""

import math
from collections.abc import Collection, Iterable, Mapping

import numpy as np

from bngraph.codegen.printing import constant_value
from bngraph.frontends.axes import constant
from bngraph.graph.evaluation import evaluate
from bngraph.graph.node import ONE, ZERO, Node, const, walk
from bngraph.support.code import ATOM, OPERATORS, PRODUCT, Code, call, infix
from bngraph.targets.paddle.shortening import ARITHMETIC
from bngraph.targets.paddle.syntax import value_text


def number_codes(nodes: Iterable[Node], floats: Mapping[Node, str]) -> dict[Node, Code]:
    """A `double` for each of `nodes` that computes only with constants and with `floats`."""
    codes: dict[Node, Code] = {}
    for node in nodes:
        if (value := _folded(node)) is not None:
            text = repr(value) if math.isfinite(value) else value_text(value)
            codes[node] = Code(text, PRODUCT if value < 0 else ATOM)
        elif node.op in ARITHMETIC and all(arg in codes or arg in floats for arg in node.args):
            first, *others = (codes.get(arg) or Code(floats[arg]) for arg in node.args)
            if not any(_is_literal(arg) for arg in node.args) and node.args[0] in floats:
                first = call("static_cast<double>", first)
            is_negation = node.op == "neg"
            codes[node] = (
                Code(f"-{first.within(ATOM)}", PRODUCT)
                if is_negation
                else infix(*OPERATORS[node.op], first, *others)
            )
    return {node: code for node, code in codes.items() if constant_value(node) is None}


def _is_literal(node: Node) -> bool:
    return all(each.args or each.op in ("const", "special") for each in walk([node]))


def _folded(node: Node) -> float | None:
    """A constant's value, unless `verify` could not tell from that which constant it is."""
    if (value := constant_value(node)) is not None or node.boolean or not _is_literal(node):
        return value
    with np.errstate(all="ignore"):
        value = float(evaluate([node], {}, {})[0])
    return value if math.isfinite(value) and constant(value).args else None


def special_values(roots: Iterable[Node], floats: Collection[Node]) -> dict[Node, list[float]]:
    """The constants that each float is tested for being equal to."""
    found: dict[Node, dict[float, None]] = {}
    for tested in filter(None, (_equality(node, floats) for node in walk(roots))):
        found.setdefault(tested[0], {}).update(dict.fromkeys(tested[1]))
    return {node: sorted(values, key=abs) for node, values in found.items() if values}


def settled(roots: Iterable[Node], values: Mapping[Node, float | None]) -> dict[Node, Node]:
    """What floats and their tests become at these values. `None` is none of the special ones."""
    known = {k: const(v) for k, v in values.items() if v is not None and math.isfinite(v)}
    for node in walk(roots):
        if tested := _equality(node, values):
            known[node] = ONE if (values[tested[0]] in tested[1]) == (node.op == "eq") else ZERO
    return known


def _equality(node: Node, floats: Collection[Node]) -> tuple[Node, list[float]] | None:
    """For a test of one float: that float, and the values at which both sides are equal."""
    if node.op not in ("eq", "ne") or (bound := constant_value(node.args[1])) is None:
        return None
    side = node.args[0]
    if side in floats:
        return side, [bound]
    if side.op == "sub" and side.args[0] in floats and side.args[1].op == "const":
        return side.args[0], [bound + float(side.args[1].attr)]
    if side.op == "div" and side.args[0] is ONE and side.args[1] in floats and not bound:
        return side.args[1], [math.inf, -math.inf]
    return None
