"""Paddle's `equal` holds of floats that differ by less than 1e-15, so rules do without it."""

from collections.abc import Collection, Sequence

from bngraph.graph.node import ZERO, Node, apply, rebuild, walk


def exact_tests(
    roots: Sequence[Node], given: Collection[Node], labels: Collection[Node]
) -> dict[Node, Node]:
    """What each node becomes. `x != 0` stays, since it is printed as a cast."""
    image: dict[Node, Node] = {}
    whole = set(labels)
    for node in walk(roots, stop=given):
        args = [] if node in given else [image[arg] for arg in node.args]
        image[node] = rebuild(node, args) if args else node
        if _is_whole(node, whole):
            whole.add(node)
        if not args:
            continue
        if node.op in ("eq", "ne") and not whole.issuperset(node.args) and args[0] is not args[1]:
            same = _equality(*args)
            image[node] = same if node.op == "eq" else _negation(same)
        elif node.op == "not" and args[0].boolean:
            image[node] = _negation(args[0])
        elif node.op == "where" and args[0].op == "not" and args[0].args[0].boolean:
            image[node] = apply("where", args[0].args[0], args[2], args[1])
    return image


def compares_exactly(left: Node, right: Node) -> bool:
    """Whether the two are equal or else differ by more than the tolerance."""
    whole: set[Node] = set()
    for node in walk([left, right]):
        if _is_whole(node, whole):
            whole.add(node)
    return left is right or {left, right} <= whole


def _is_whole(node: Node, whole: set[Node]) -> bool:
    if node.op in ("add", "sub", "sum"):
        return whole.issuperset(node.args)
    is_integer = node.op == "const" and node.attr.denominator == 1
    return is_integer or node.boolean or node.op in ("position", "size")


def _negation(test: Node) -> Node:
    return test.args[0] if test.op == "not" and test.args[0].boolean else apply("not", test)


def _equality(left: Node, right: Node) -> Node:
    if right is ZERO:
        return apply("not", apply("ne", left, right))
    return apply("and", apply("ge", left, right), apply("ge", right, left))
