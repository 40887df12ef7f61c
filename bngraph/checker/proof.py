"""Proves a traced function equal to the reference on each of its paths, and finds its conditions."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import sympy

from bngraph.checker.arrays import Storage
from bngraph.checker.axes import Sizes, exact
from bngraph.checker.calling import CallError
from bngraph.checker.candidates import Candidate, Traced
from bngraph.checker.reference import Reference
from bngraph.checker.samples import Recipe, draw, usual_sizes
from bngraph.checker.tracing.session import Session, Untraceable
from bngraph.graph.node import Node, const, size, substitute, walk
from bngraph.prover import DEFAULT_BUDGET, Outcome, Prover
from bngraph.prover.domain import ROOTS, Sign, divisor_of, signs, vanishing_factors

_MOST_PATHS = 12
_MOST_ELEMENTS = 2_000_000
_SIDE_BUDGET = 5_000
OPEN = "the function was traced, but its formula does not reduce to the rule's"


@dataclass
class Proof:
    """A gradient is proved if it has an entry in `conditions`; `obstacles` has the others."""

    traced: Traced | None = None
    stop: Untraceable | None = None
    conditions: dict[str, list[str]] = field(default_factory=dict)
    obstacles: dict[str, str] = field(default_factory=dict)
    # Sizes at which the function takes another branch.
    other_sizes: list[Sizes] = field(default_factory=list)

    def give_up(self, names: Iterable[str], reason: str) -> None:
        for name in list(names):
            self.conditions.pop(name, None)
            self.obstacles.setdefault(name, reason)

    def require(self, name: str, conditions: Iterable[str]) -> None:
        if name not in self.obstacles:
            known = self.conditions.setdefault(name, [])
            known += [each for each in dict.fromkeys(conditions) if each not in known]


def first_trace(candidate: Candidate) -> Traced:
    """For all sizes if that can be done, or else at those that options fix."""
    reference = candidate.reference
    try:
        return candidate.trace(usual_sizes(reference), {})
    except Untraceable:
        if not reference.fixed_sizes or reference.untraced:
            raise
    return candidate.trace(usual_sizes(reference), reference.fixed_sizes)


def prove(candidate: Candidate, traced: Traced) -> Proof:
    proof = Proof(traced)
    _prove_path(candidate.reference, traced, proof)
    pending, explored = [traced.session.guards], set()
    while pending:
        guards = pending.pop()
        for position, guard in enumerate(guards):
            path = (*guards[:position], ~guard)
            explored.add((*guards[:position], guard))
            if path not in explored:
                explored.add(path)
                pending += _explore(candidate, path, proof)
    return proof


def conditions_of(formula: Node, of: str, reference: Reference) -> list[str] | None:
    """Those under which `formula` is the gradient of `of`; `None` if that is not proved."""
    proof = Proof()
    _prove_path(reference, Traced({of: formula}, Session({}, {}, ())), proof)
    return proof.conditions.get(of)


def _explore(candidate: Candidate, path: Sequence[Any], proof: Proof) -> list[list[Any]]:
    """Proves the branch that `path` leads to, and returns the guards met on the way."""
    reference, names = candidate.reference, list(proof.conditions)
    sizes, excluded = _sizes_for(path, reference), guard_text(~path[-1])
    if len(proof.other_sizes) >= _MOST_PATHS:
        proof.give_up(names, f"the function has more than {_MOST_PATHS} branches on sizes")
        return []
    if sizes is None or (reference.allows(sizes) and _refuses(candidate, sizes)):
        for name in names:
            proof.require(name, [excluded])
        return []
    if not reference.allows(sizes):
        return []
    other = Proof()
    assert proof.traced is not None
    try:
        other.traced = candidate.trace(sizes, proof.traced.session.pinned)
        _prove_path(reference, other.traced, other)
    except Untraceable as stop:
        other.give_up(names, str(stop))
    small = math.prod(sizes.values()) <= _MOST_ELEMENTS
    proof.other_sizes += [sizes] if small else []
    for name in names:
        if name in other.conditions:
            proof.require(name, other.conditions[name])
        elif isinstance(path[-1], sympy.Eq) and small:
            proof.require(name, [excluded])
        else:
            proof.give_up([name], f"where {guard_text(path[-1])}: {other.obstacles[name]}")
    return [other.traced.session.guards] if other.traced else []


def _refuses(candidate: Candidate, sizes: Sizes) -> bool:
    try:
        if math.prod(sizes.values()) <= _MOST_ELEMENTS:
            candidate.run(draw(candidate.reference, sizes, Recipe()), Storage())
    except CallError:
        return True
    return False


def guard_holds(guard: Any, sizes: Sizes) -> bool:
    return bool(guard.xreplace({s: sympy.Integer(sizes[s.name]) for s in guard.free_symbols}))


def guard_text(guard: Any) -> str:
    return f"{guard.lhs} {guard.rel_op} {guard.rhs}"


def _sizes_for(path: Sequence[Any], reference: Reference) -> Sizes | None:
    """Sizes that take `path`, if possible such as the forward allows."""
    usual = usual_sizes(reference)
    numbers = {abs(int(n)) for guard in path for n in guard.atoms(sympy.Number)}
    near = sorted({length for n in numbers for length in (n - 1, n, n + 1) if length > 0})
    axes = sorted({s.name for guard in path for s in guard.free_symbols})
    choices = [dict.fromkeys([usual[a], 2, 1, *near, *map(usual.__getitem__, axes)]) for a in axes]
    tried = sorted(itertools.islice(itertools.product(*choices), 5000), key=_plainness)
    candidates = ({**usual, **dict(zip(axes, lengths, strict=True))} for lengths in tried[:500])
    fitting = (s for s in candidates if all(guard_holds(guard, s) for guard in reversed(path)))
    found = list(itertools.islice(fitting, 8))
    return next(filter(reference.allows, found), found[0] if found else None)


def _plainness(lengths: tuple[int, ...]) -> tuple[int, int]:
    return sum(length > 16 for length in lengths) // 2, math.prod(max(n, 3 // n) for n in lengths)


def _prove_path(reference: Reference, traced: Traced, proof: Proof) -> None:
    fixed = {size([axis]): const(length) for axis, length in traced.session.pinned.items()}
    fixed |= {reference.sources[n].node: const(exact(v)) for n, v in reference.fixed_floats.items()}
    provers = {ties: Prover(positive=reference.positive, ties=ties) for ties in (True, False)}
    for name, got in traced.gradients.items():
        want, outcome = reference.gradients[name], Outcome.OPEN
        for replacements, ties, assumed in _attempts(reference, got, want, fixed, traced):
            left, right = _replaced([got, want], replacements)
            outcome = provers[ties].decide(left, right)
            if outcome is Outcome.PROVED:
                domain = _domain(got, [want, *reference.forward], replacements, reference)
                proof.require(name, [*reference.conditions, *assumed, *domain])
            if outcome is not Outcome.OPEN:
                break
        if outcome is not Outcome.PROVED:
            over = f"the proof needs more than its budget of {DEFAULT_BUDGET} terms"
            proof.give_up([name], over if outcome is Outcome.OVER_BUDGET else OPEN)


def _replaced(roots: list[Node], replacements: Mapping[Node, Node]) -> list[Node]:
    """Like `substitute`, and a size is also replaced where it is one factor of another."""
    spread = dict(replacements)
    for node in walk(roots):
        if node.op == "size":
            for axis in sorted(node.attr):
                if (length := replacements.get(size([axis]))) is not None:
                    spread[node] = spread.get(node, node) / size([axis]) * length
    return substitute(roots, spread)


def _attempts(
    reference: Reference, got: Node, want: Node, fixed: dict[Node, Node], traced: Traced
) -> Iterator[tuple[dict[Node, Node], bool, list[str]]]:
    """Ever more assumptions: replacements, whether ties count, and the conditions that they are."""
    assumed = [f"{axis} == {length}" for axis, length in traced.session.pinned.items()]
    if not assumed:
        yield {}, True, []
    nodes = walk([got, want])
    floats = reference.fixed_floats.items()
    assumed += [f"{n} == {v:g}" for n, v in floats if reference.sources[n].node in nodes]
    if assumed:
        yield fixed, True, assumed
    if clamps := count_clamps(nodes):
        fixed = fixed | {clamp: clamp.args[0] for clamp in clamps}
        assumed += [f"{reference.show(c.args[0])} >= {reference.show(c.args[1])}" for c in clamps]
        yield fixed, True, assumed
    if not reference.judges_kinks and (apart := untied(nodes, reference)):
        yield fixed, False, assumed + apart


def count_clamps(nodes: Iterable[Node]) -> list[Node]:
    """The guards against an empty mask, `maximum(count, 1)`, which most code does without."""
    return [
        node
        for node in nodes
        if node.op == "maximum" and node.args[1].op == "const" and node.args[0].op == "sum"
        if node.args[0].args[0].boolean
    ]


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
    got: Node, shared: list[Node], replacements: Mapping[Node, Node], reference: Reference
) -> Iterator[str]:
    """What the function needs in order to be defined, beyond what the reference needs."""
    known, theirs = signs([got], reference.positive), list(_hazards(shared))
    prover = Prover(positive=reference.positive, budget=_SIDE_BUDGET)
    for node, relation in dict.fromkeys(_hazards([got])):
        if known[node] >= (Sign.NONNEGATIVE if relation == ">=" else Sign.POSITIVE):
            continue
        alike = (other for other, own in theirs if other.axes == node.axes and own == relation)
        if not any(prover.equal(*_replaced([node, other], replacements)) for other in alike):
            yield f"{reference.show(node)} {relation} 0"
