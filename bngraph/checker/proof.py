"""Proves one trace of a function equal to the reference, and finds the conditions of that."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from bngraph.checker.reference import Reference
from bngraph.frontends.axes import Sizes, exact, split_axes
from bngraph.frontends.traces import Traced, Untraceable
from bngraph.graph.node import INFINITY, ZERO, Node, const, mean_over, substitute, walk
from bngraph.prover import DEFAULT_BUDGET, Outcome, Prover
from bngraph.prover.domain import ROOTS, Sign, divisor_of, signs, vanishing_factors

_SIDE_BUDGET = 5_000
OPEN = "the function was traced, but its formula does not reduce to the rule's"
_OVER_BUDGET = f"the proof needs more than its budget of {DEFAULT_BUDGET} terms"


class Branch(NamedTuple):
    """Another way through the function, with sizes that take it if they are small enough to run."""

    condition: str
    sizes: Sizes | None
    traced: Traced | None


@dataclass
class Proof:
    """A gradient is proved if it has an entry in `conditions`; `obstacles` has the others."""

    traced: Traced | None = None
    stop: Untraceable | None = None
    conditions: dict[str, list[str]] = field(default_factory=dict)
    obstacles: dict[str, str] = field(default_factory=dict)
    branches: list[Branch] = field(default_factory=list)

    def give_up(self, names: Iterable[str], reason: str) -> None:
        for name in list(names):
            self.conditions.pop(name, None)
            self.obstacles.setdefault(name, reason)

    def require(self, name: str, conditions: Iterable[str]) -> None:
        if name not in self.obstacles:
            known = self.conditions.setdefault(name, [])
            known += [each for each in dict.fromkeys(conditions) if each not in known]


class _Assumptions(NamedTuple):
    replacements: Mapping[Node, Node]
    conditions: list[str]
    ties: bool = True


def prove_path(reference: Reference, traced: Traced) -> Proof:
    """At the sizes that the trace pinned, and for all values of the others."""
    proof, pinned = Proof(traced), traced.pinned
    prover = cache(lambda positive, ties: Prover(positive=positive, ties=ties, lengths=pinned))
    given = [*reference.conditions, *traced.conditions]
    absent = {axis: () for axis, length in pinned.items() if length == 1}
    for name, got in traced.gradients.items():
        want, obstacle = reference.gradients[name], OPEN
        want = split_axes([want], absent)[want] if absent else want
        for assumed in _assumptions(reference, walk([got, want])):
            counts = set(count_clamps(assumed.replacements).values())
            sides = substitute([got, want], assumed.replacements)
            outcome = prover(reference.positive | counts, assumed.ties).decide(*sides)
            if outcome is Outcome.PROVED:
                domain = _domain(got, want, assumed.replacements, reference, pinned)
                proof.require(name, [*given, *assumed.conditions, *domain])
                break
            obstacle = _OVER_BUDGET if outcome is Outcome.OVER_BUDGET else OPEN
        else:
            proof.give_up([name], obstacle)
    for condition, other in traced.others.items():
        proof.branches.append(Branch(condition, None, other))
        found = prove_path(reference, other)
        for name, conditions in found.conditions.items():
            proof.require(name, conditions)
        for name, obstacle in found.obstacles.items():
            proof.give_up([name], f"where {condition}: {obstacle}")
    return proof


def conditions_of(formula: Node, of: str, reference: Reference) -> list[str] | None:
    """Those under which `formula` is the gradient of `of`; `None` if that is not proved."""
    return prove_path(reference, Traced({of: formula})).conditions.get(of)


def _assumptions(reference: Reference, nodes: list[Node]) -> Iterator[_Assumptions]:
    """None at first, and then ever more, so that a proof has few conditions."""
    assumed = _Assumptions(idle_floors(nodes), [])
    yield assumed
    for more in (_fixed_floats, _full_counts, _nonzero_norms):
        if found := list(more(reference, nodes)):
            replacements = {**assumed.replacements, **{old: new for old, new, _ in found}}
            assumed = _Assumptions(replacements, assumed.conditions + [text for *_, text in found])
            yield assumed
    if not reference.judges_kinks and (apart := untied(nodes, reference)):
        yield _Assumptions(assumed.replacements, assumed.conditions + apart, ties=False)


def idle_floors(nodes: Iterable[Node]) -> dict[Node, Node]:
    """`maximum(mean(x**2) - mean**2, 0)` changes nothing, since a variance is never negative."""
    prover, idle = Prover(budget=_SIDE_BUDGET), {}
    for node, value, least in _floors(nodes):
        sums = (each for each in walk([value]) if each.op == "sum" and each.axes == value.axes)
        for total in sums if least is ZERO else ():
            data, axes = total.args[0], total.attr
            if prover.equal(value, mean_over((data - mean_over(data, axes)) ** 2, axes)):
                idle[node] = value
    return idle


def _fixed_floats(reference: Reference, nodes: list[Node]) -> Iterator[tuple[Node, Node, str]]:
    for name, value in reference.fixed_floats.items():
        if (node := reference.sources[name].node) in nodes:
            yield node, const(exact(value)), f"{name} == {value:g}"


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


def untied(nodes: Iterable[Node], reference: Reference) -> list[str]:
    """That no comparison is tied. Nothing, where one always is: a maximum equals some element."""
    tests = [node for node in nodes if node.op in ("gt", "ge", "eq", "ne")]
    if any(arg.op == "max" for test in tests for arg in test.args):
        return []
    pairs = (
        sorted(test.args, key=lambda arg: (-len(arg.axes), arg.op == "const")) for test in tests
    )
    return [f"{reference.show(a)} != {reference.show(b)}" for a, b in pairs if not a.boolean]


def _hazards(roots: Iterable[Node]) -> Iterator[tuple[Node, str]]:
    """Each value on which being defined depends, and how it must compare with 0."""
    for node in walk(roots):
        if divisor := divisor_of(node):
            yield from ((factor, "!=") for factor in vanishing_factors(divisor))
        whole = node.op == "pow" and node.args[1].op == "const" and node.args[1].attr % 1 == 0
        if node.op in (*ROOTS, "log", "pow") and not whole:
            yield node.args[0], ">" if node.op == "log" else ">="


def _domain(
    got: Node, want: Node, replacements: Mapping[Node, Node], reference: Reference, pinned: Sizes
) -> Iterator[str]:
    """What the function needs in order to be defined, beyond what the reference needs."""
    known, theirs = signs([got], reference.positive), list(_hazards([want, *reference.forward]))
    prover = Prover(positive=reference.positive, lengths=pinned, budget=_SIDE_BUDGET)
    for node, relation in dict.fromkeys(_hazards([got])):
        if known[node] >= (Sign.NONNEGATIVE if relation == ">=" else Sign.POSITIVE):
            continue
        alike = (other for other, own in theirs if other.axes == node.axes and own == relation)
        if not any(prover.equal(*substitute([node, other], replacements)) for other in alike):
            left, right = node.args if node.op == "sub" else (node, ZERO)
            yield f"{reference.show(left)} {relation} {reference.show(right)}"
