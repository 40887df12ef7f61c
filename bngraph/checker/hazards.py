"""Where a function is undefined although the true gradient is not."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from bngraph.autodiff.proof import counts_maxima
from bngraph.graph.node import ONE, ZERO, Node, apply, walk
from bngraph.graph.selection import conjunction, conjuncts, negation
from bngraph.prover import Prover
from bngraph.prover.domain import ROOTS, Sign, divisor_of, sign_of, vanishing_factors

_MOST_PATHS = 8
# The tests that must all hold for a value to reach a result by one path.
Gates = tuple[Node, ...]


class Hazard(NamedTuple):
    """Where `gates` hold, `value` must compare so with 0."""

    value: Node
    relation: str
    gates: Gates


def _needs(node: Node) -> Iterator[tuple[Node, str]]:
    if divisor := divisor_of(node):
        yield from ((factor, "!=") for factor in vanishing_factors(divisor))
    whole = node.op == "pow" and node.args[1].op == "const" and node.args[1].attr % 1 == 0
    if node.op in (*ROOTS, "pow") and not whole:
        base = node.args[0]
        yield base.args[1] if base.op == "div" and base.args[0] is ONE else base, ">="
    if node.op in ("log", "log1p"):
        yield node.args[0] + (node.op == "log1p"), ">"
    if node.op in ("asin", "acos"):
        yield 1 - node.args[0] ** 2, ">="


def hazards(roots: Iterable[Node], *, all_paths: bool) -> list[Hazard]:
    """Too many paths are merged into one if `all_paths` must be covered, and else some dropped."""
    listed, found = list(roots), list[Hazard]()
    paths: dict[Node, list[Gates]] = {root: [()] for root in listed}
    for node in reversed(walk(listed)):
        own = list(dict.fromkeys(paths[node]))
        own = [path for path in own if not any(set(other) < set(path) for other in own)]
        if all_paths and len(own) > _MOST_PATHS:
            own = [tuple(gate for gate in own[0] if all(gate in path for path in own))]
        del own[_MOST_PATHS:]
        found += [Hazard(*need, gates) for need in _needs(node) for gates in own]
        for position, arg in enumerate(node.args):
            chosen = node.op == "where" and position > 0
            test = node.args[0] if position == 1 else negation(node.args[0])
            more = conjuncts(test) if chosen else ()
            paths.setdefault(arg, []).extend(tuple(dict.fromkeys((*g, *more))) for g in own)
    return list(dict.fromkeys(reversed(found)))


def uncovered(
    got: Iterable[Node], truth: Iterable[Node], prover: Prover, signed: Mapping[Node, Sign]
) -> Iterator[tuple[Node, str, Node]]:
    """What `got` needs in order to be defined, beyond what `truth` needs on the same paths."""
    own, theirs = hazards(got, all_paths=True), hazards(truth, all_paths=False)
    known: dict[Node, Sign] = {}
    for node in walk(each.value for each in own):
        found = sign_of(node, [known[arg] for arg in node.args])
        found = Sign.POSITIVE if counts_maxima(node) else found
        known[node] = max(found, signed.get(node, Sign.UNKNOWN))

    def implies(gates: Gates, test: Node) -> bool:
        return test in gates or prover.is_zero(conjunction(gates) * (1 - test))

    for value, relation, gates in own:
        if known[value] >= (Sign.NONNEGATIVE if relation == ">=" else Sign.POSITIVE):
            continue
        alike = (e for e in theirs if e.value.axes == value.axes and e.relation == relation)
        shared = (each for each in alike if prover.equal(value, each.value))
        if any(all(implies(gates, gate) for gate in each.gates) for each in shared):
            continue
        safe = apply({"!=": "ne", ">": "gt", ">=": "ge"}[relation], value, 0)
        if not (gates and implies(gates, safe)):
            left, right = value.args if value.op == "sub" else (value, ZERO)
            yield left, relation, right
