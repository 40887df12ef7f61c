"""Kinks: comparisons that are tied only on a boundary, which a proof may leave out."""

from collections.abc import Iterable, Mapping

from bngraph.autodiff.reverse import vjp
from bngraph.checker.reference import Reference
from bngraph.checker.samples import Recipe, draw, usual_sizes
from bngraph.graph.node import ONE, ZERO, Node, apply, const, input_node, rebuild, walk
from bngraph.prover import Prover

_COMPARISONS = ("gt", "ge", "eq", "ne")


def _is_kink(test: Node, reference: Reference) -> bool:
    """Not `relu(x) > 0` or `round(x) < 3`, which are tied on whole regions."""
    gap = test.args[0] - test.args[1]
    reals = [each.node for each in reference.having("data", "param", "state", "float").values()]
    if all(slope is ZERO for slope in vjp([(gap, ONE)], reals)):
        return False
    samples = (draw(reference, usual_sizes(reference), Recipe(spread=s)) for s in (0.01, 1, 100))
    return all(sample.evaluate([gap])[0].all() for sample in samples)


def without_ties(
    nodes: Iterable[Node], reference: Reference, replaced: Mapping[Node, Node]
) -> tuple[dict[Node, Node], list[str]]:
    """What each node becomes away from the kinks, and the conditions for that.

    Any other comparison becomes a kink that it equals, or else a truth value of its own.
    """
    listed, image, conditions = list(nodes), dict(replaced), []
    known = {source.node for source in reference.sources.values()}
    tests = [node for node in listed if node.op in _COMPARISONS and node not in image]
    if not known.issuperset(node for node in walk(tests) if node.op == "input"):
        return image, []
    kinks, prover = [test for test in tests if _is_kink(test, reference)], Prover(budget=2000)
    for node in (each for each in listed if each not in replaced):
        image[node] = new = rebuild(node, map(image.__getitem__, node.args))
        if node in kinks:
            a, b = sorted(node.args, key=lambda arg: (-len(arg.axes), arg.op == "const"))
            conditions.append(f"{reference.show(a)} != {reference.show(b)}")
            image[node] = const(node.op == "ne") if node.op in ("eq", "ne") else new
        elif new.op in _COMPARISONS:
            pairs = (pair for kink in kinks for pair in (kink.args, kink.args[::-1]))
            plain = (apply(op, *pair) for pair in pairs for op in ("gt", "ge"))
            own = input_node(f"test {listed.index(node)}", new.axes, boolean=True)
            image[node] = next((each for each in plain if prover.equal(node, each)), own)
    return image, conditions
