"""Arrays of integers, which are like the reals only as long as they cannot wrap around."""

from collections.abc import Sequence

from bngraph.frontends.tracing.session import stop
from bngraph.graph.node import Node, walk

_CLOSED = ("add", "sub", "mul", "neg", "abs", "maximum", "minimum", "where", "clip", "pow", "sign")
# A product of three counts wraps in 64 bits at two million elements.
HIGHEST_DEGREE = 2


def result_dtype(node: Node, operands: Sequence[str]) -> str | None:
    """That of `node`, whose operands are integers. Python's own, named `int`, take any width."""
    fraction = node.op == "const" and node.attr.denominator > 1
    is_whole = node.boolean or not node.args or node.op in (*_CLOSED, "sum", "prod", "max")
    if fraction or not is_whole:
        return None
    sized = [name for name in operands if name not in ("int", "bool")]
    dtype = "int64" if "int64" in sized else sized[0] if sized else "int64"
    check_range(node, dtype)
    return dtype


def check_range(node: Node, dtype: str) -> None:
    fits = _degree(node) <= HIGHEST_DEGREE if dtype in ("int", "int64") else _is_zero_or_one(node)
    if not fits:
        stop(f"integers of type {dtype} may wrap around")


def _is_zero_or_one(node: Node) -> bool:
    if node.boolean or node.is_const(0) or node.is_const(1):
        return True
    if node.op == "sub":
        return node.args[0].is_const(1) and _is_zero_or_one(node.args[1])
    keeps = node.op in ("mul", "maximum", "minimum", "where", "max")
    return keeps and all(map(_is_zero_or_one, node.args))


def _degree(root: Node) -> float:
    """How many numbers as large as an array's size are multiplied."""
    degrees: dict[Node, float] = {}
    for node in walk([root], stop=lambda node: node.boolean):
        if node.boolean or node.op == "const":
            degrees[node] = 0 if node.boolean or abs(node.attr) < 2**16 else 1
            continue
        parts = [degrees[arg] for arg in node.args]
        if node.op == "pow":
            exponent = node.args[1]
            degrees[node] = parts[0] * exponent.attr if exponent.op == "const" else float("inf")
        elif node.op == "prod":
            degrees[node] = 0 if _is_zero_or_one(node.args[0]) else float("inf")
        elif node.op == "sum":
            # Sums over different axes together have no more terms than the array has elements.
            degrees[node] = parts[0] + (node.args[0].op != "sum")
        else:
            degrees[node] = sum(parts) if node.op == "mul" else max(parts, default=1)
    return degrees[root]
