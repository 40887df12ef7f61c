"""What a proof may take for granted, each with the condition that the report then states."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from bngraph.checker.constants import rounded_constants
from bngraph.checker.reference import Reference
from bngraph.checker.samples import label_tests
from bngraph.checker.ties import without_ties
from bngraph.frontends.axes import exact
from bngraph.graph.node import INFINITY, ONE, ZERO, Node, const, mean_over, walk
from bngraph.prover import Prover

SIDE_BUDGET = 5_000


class Assumptions(NamedTuple):
    replacements: Mapping[Node, Node]
    conditions: Sequence[str] = ()
    positive: frozenset[Node] = frozenset()
    ties: bool = True


def assumptions(reference: Reference, got: Node, want: Node) -> Iterator[Assumptions]:
    """None at first, and then ever more, so that a proof has few conditions."""
    nodes = walk([got, want])
    settled, given = _infinite_floats(reference, nodes)
    stages = [Assumptions(idle_floors(nodes) | settled, given, reference.epsilons)]
    yield stages[0]
    kinds = [_fixed_floats, _full_counts, _nonzero_norms]
    kinds += [] if label_tests(walk([got]), reference) else [_ordinary_labels]
    for more in kinds:
        if found := list(more(reference, nodes)):
            replacements = {**stages[-1].replacements, **{old: new for old, new, _ in found}}
            conditions = [*stages[-1].conditions, *(text for *_, text in found)]
            counts = reference.epsilons.union(count_clamps(replacements).values())
            stages.append(Assumptions(replacements, conditions, counts))
            yield stages[-1]
    last = stages[-1]
    if not reference.is_rule and (apart := without_ties(nodes, reference, last.replacements))[1]:
        stages.append(Assumptions(apart[0], [*last.conditions, *apart[1]], last.positive, False))
        yield stages[-1]
    for rounded in rounded_constants(got, want):
        replacements = {**last.replacements, **rounded}
        texts = (f"{float(c.attr):.12g} stands for {reference.show(v)}" for c, v in rounded.items())
        yield last._replace(replacements=replacements, conditions=[*last.conditions, *texts])
    usual = tuple(node for node in nodes if node in reference.positive - reference.epsilons)
    groups = dict.fromkeys([*((node,) for node in usual), usual]) if usual else ()
    for stage, group in itertools.product(stages, groups):
        signs = [f"{reference.show(node)} > 0" for node in group]
        positive = stage.positive.union(group)
        yield stage._replace(conditions=[*stage.conditions, *signs], positive=positive)


def idle_floors(nodes: Iterable[Node]) -> dict[Node, Node]:
    """What changes nothing: a floor under a variance, and a test for being finite."""
    listed, prover = list(nodes), Prover(budget=SIDE_BUDGET)
    idle = {
        node: ONE
        for node in listed
        if node.op == "gt" and node.args[0] is INFINITY and INFINITY not in walk(node.args[1:])
    }
    for node, value, least in _floors(listed):
        sums = (each for each in walk([value]) if each.op == "sum" and each.axes == value.axes)
        for total in sums if least is ZERO else ():
            data, axes = total.args[0], total.attr
            if prover.equal(value, mean_over((data - mean_over(data, axes)) ** 2, axes)):
                idle[node] = value
    return idle


def idle_values(replaced: Iterable[Node]) -> list[Node]:
    """The variances among what was replaced, which are never negative."""
    return [value for _, value, least in _floors(replaced) if least is ZERO]


def _ordinary_labels(reference: Reference, nodes: list[Node]) -> Iterator[tuple[Node, Node, str]]:
    """Most code for a loss has no label to ignore."""
    for test in label_tests(nodes, reference):
        yield test, const(test.op == "ne"), " != ".join(map(reference.show, test.args))


def _fixed_floats(reference: Reference, nodes: list[Node]) -> Iterator[tuple[Node, Node, str]]:
    for name, value in reference.fixed_floats.items():
        if (node := reference.sources[name].node) in nodes:
            yield node, const(value if math.isinf(value) else exact(value)), f"{name} == {value:g}"


def _infinite_floats(reference: Reference, nodes: list[Node]) -> tuple[dict[Node, Node], list[str]]:
    """The tests on them are settled from the start, as the other branches take long to expand."""
    settled, conditions = {}, {}
    for name, value in reference.fixed_floats.items():
        for test in nodes if math.isinf(value) else ():
            if test.op in ("eq", "ne") and test.args[0] is reference.sources[name].node:
                other = test.args[1]
                if other.op == "const" or other in (INFINITY, -INFINITY):
                    settled[test] = const((other is const(value)) == (test.op == "eq"))
                    conditions[name] = f"{name} == {value:g}"
    return settled, list(conditions.values())


def _full_counts(reference: Reference, nodes: list[Node]) -> Iterator[tuple[Node, Node, str]]:
    for clamp, count in count_clamps(nodes).items():
        yield clamp, count, f"{reference.show(count)} >= 1"


def _nonzero_norms(reference: Reference, nodes: list[Node]) -> Iterator[tuple[Node, Node, str]]:
    """A norm's slope is 0 at 0 by convention, where most code divides by it."""
    norms = {node.args[0]: node for node in reference.forward if node.op == "norm_root"}
    for test in nodes:
        if test.op in ("eq", "ne") and test.args[0] in norms and test.args[1].is_const(0):
            yield test, const(test.op == "ne"), f"{reference.show(norms[test.args[0]])} != 0"


def count_clamps(nodes: Iterable[Node]) -> dict[Node, Node]:
    """The guards against an empty mask, `maximum(count, 1)`, which most code does without."""
    return {
        node: count
        for node, count, least in _floors(nodes)
        if count.op == "sum" and count.args[0].boolean and 0 < least.attr <= 1
    }


def _floors(nodes: Iterable[Node]) -> Iterator[tuple[Node, Node, Node]]:
    """Each node that keeps a value from falling below a constant, the value and the constant."""
    for node in nodes:
        if node.op == "maximum" or (node.op == "clip" and node.args[2] is INFINITY):
            value, least = sorted(node.args[:2], key=lambda arg: arg.op == "const")
            if least.op == "const":
                yield node, value, least
        elif node.op == "relu":
            yield node, node.args[0], ZERO
