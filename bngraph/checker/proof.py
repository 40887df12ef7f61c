"""Proves one trace of a function equal to the reference, and finds the conditions of that."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from bngraph.checker.alignment import aligned, are_locally_equal
from bngraph.checker.assumptions import (
    SIDE_BUDGET,
    Assumptions,
    assumptions,
    idle_floors,
    idle_values,
)
from bngraph.checker.hazards import uncovered
from bngraph.checker.reference import Reference
from bngraph.checker.samples import Recipe, draw, usual_sizes
from bngraph.frontends.axes import Sizes, Value, split_axes
from bngraph.frontends.traces import Circumstance, Traced, Untraceable
from bngraph.graph.formulas import formula
from bngraph.graph.node import Node, const, position, substitute, walk
from bngraph.graph.slicing import slices
from bngraph.prover import DEFAULT_BUDGET, Outcome, Prover
from bngraph.prover.domain import Sign

OPEN = "the function was traced, but its formula does not reduce to the rule's"
_OTHER_FORWARD = "its forward does not reduce to the rule's"
_FIRST_BUDGET = 20_000
_OVER_BUDGET = f"the proof needs more than its budget of {DEFAULT_BUDGET} terms"


class SizeBranch(NamedTuple):
    """Another way through the function, with sizes that take it if they are small enough to run."""

    condition: str
    sizes: Sizes | None
    traced: Traced | None


class Departure(NamedTuple):
    """A way that the function takes in other circumstances, and the truth in those."""

    circumstances: frozenset[Circumstance]
    reference: Reference
    traced: Traced | None
    is_proved: bool
    sizes: Sizes | None = None


@dataclass
class Proof:
    """A gradient is proved if it has an entry in `conditions`; `obstacles` has the others."""

    traced: Traced | None = None
    stop: Untraceable | None = None
    conditions: dict[str, list[str]] = field(default_factory=dict)
    obstacles: dict[str, str] = field(default_factory=dict)
    branches: list[SizeBranch] = field(default_factory=list)
    departures: list[Departure] = field(default_factory=list)
    # The arguments that some way writes.
    overwritten: list[str] = field(default_factory=list)

    def give_up(self, names: Iterable[str], reason: str) -> None:
        for name in list(names):
            self.conditions.pop(name, None)
            self.obstacles.setdefault(name, reason)

    def require(self, name: str, conditions: Iterable[str]) -> None:
        if name not in self.obstacles:
            known = self.conditions.setdefault(name, [])
            known += [each for each in dict.fromkeys(conditions) if each not in known]


def prove_path(reference: Reference, traced: Traced) -> Proof:
    """At the sizes that the trace pinned, for all values of the others, in all circumstances."""
    judge = _Judge(traced.pinned)
    proof = judge.prove(reference, traced, ())
    unproved: dict[str, list[frozenset[Circumstance]]] = {name: [] for name in proof.conditions}
    for circumstances, other in traced.others.items():
        unwanted = {each.frozen or each.absent for each in circumstances}
        names = [name for name in traced.gradients if name not in unwanted]
        if isinstance(other, Untraceable):
            if other.refused or not names:
                continue
            truth, found = reference, Proof()
        else:
            truth = _truth_for(reference, other)
            found = judge.prove(truth, other, [e.absent for e in circumstances if e.absent])
            proof.overwritten += found.overwritten
        failing = [name for name in names if name not in found.conditions]
        if found.traced or reference.is_rule or not any(each.absent for each in circumstances):
            proof.departures.append(Departure(circumstances, truth, found.traced, not failing))
        for name in unproved.keys() & names:
            if not any(known <= circumstances for known in unproved[name]):
                unproved[name] += [circumstances] * (name in failing)
                proof.require(name, found.conditions.get(name, [_denial(circumstances)]))
    return proof


def _truth_for(reference: Reference, traced: Traced) -> Reference:
    if reference.is_rule or 1 in traced.pinned.values():
        return reference
    nodes = [output.node for output in traced.outputs]
    plain = substitute(nodes, idle_floors(walk(nodes)))
    return reference.with_outputs([Value(node, ()) for node in plain])


def _denial(circumstances: frozenset[Circumstance]) -> str:
    first, *others = sorted(circumstances)
    return f"not ({' and '.join(e.text for e in (first, *others))})" if others else first.denial


def conditions_of(gradient: Node, of: str, reference: Reference) -> list[str] | None:
    """Those under which this is the gradient of `of`; `None` if that is not proved."""
    traced = Traced({of: gradient}, pinned=reference.short_axes)
    return prove_path(replace(reference, conditions=()), traced).conditions.get(of)


class _Judge:
    """Most ways through a function give the same graphs, so each answer is kept."""

    def __init__(self, pinned: Sizes) -> None:
        self._pinned = pinned
        self._ones = {axis: () for axis, length in pinned.items() if length == 1}
        self._answers: dict[tuple[Node, ...], list[str] | str] = {}
        self._prover = cache(
            lambda positive, ties, budget: Prover(
                positive=positive, ties=ties, lengths=pinned, budget=budget
            )
        )

    def prove(self, reference: Reference, traced: Traced, absent: Sequence[str]) -> Proof:
        proof, given = Proof(traced), [*reference.conditions, *traced.conditions]
        forward = [output for output, _ in reference.seeds]
        left_out = reference.constants_for(absent)
        inputs = self._spelled([reference.sources[name].node for name in left_out])
        fixed = dict(zip(inputs, map(const, left_out.values()), strict=True))

        def decide(got: Node, want: Node, name: str = "") -> list[str] | str:
            def others() -> list[Node]:
                short = reference.simplified().get(name) if name else None
                return substitute([short] if short else [], fixed)

            key = tuple(substitute([got, *self._spelled([want, *forward])], fixed))
            if key not in self._answers:
                self._answers[key] = self._decide(reference, others, *key)
            return self._answers[key]

        for output, want in zip(traced.outputs, forward, strict=False):
            if isinstance(found := decide(output.node, want), str):
                proof.give_up(traced.gradients, _OTHER_FORWARD if found == OPEN else found)
            else:
                given += found
        for name, got in traced.gradients.items():
            if isinstance(found := decide(got, reference.gradients[name], name), str):
                proof.give_up([name], found)
            else:
                proof.require(name, [*given, *found])
        proof.overwritten += _overwritten(traced)
        return proof

    def _spelled(self, nodes: list[Node]) -> list[Node]:
        image = split_axes(nodes, self._ones) if self._ones else {}
        return [image.get(node, node) for node in nodes]

    def _decide(
        self, reference: Reference, others: Callable[[], list[Node]], got: Node, want: Node,
        *forward: Node,
    ) -> list[str] | str:  # fmt: skip
        """The conditions of a proof, or what stops it. `others` are known to equal `want`."""
        if got is want and want in forward:
            return []
        truth, stages = [want, *forward], assumptions(reference, got, want)
        first = next(stages)
        if self._outcome(got, want, first, _FIRST_BUDGET) is Outcome.PROVED:
            return self._conditions(reference, [got], truth, first)
        if not self._ones:
            sample = draw(reference, usual_sizes(reference), Recipe(vary_floats=True))
            found, wanted = sample.evaluate([got, want])
            agrees = np.allclose(found, wanted, 1e-7, 1e-9, equal_nan=True)
            for target in [*others(), want] if agrees else ():
                rewritten = aligned(got, [*forward, target], sample, first.positive)
                if rewritten is target or are_locally_equal(rewritten, target, first.positive):
                    return self._conditions(reference, [got, rewritten], truth, first)
        for assumed in (first, *stages):
            outcome = self._outcome(got, want, assumed, DEFAULT_BUDGET)
            if outcome is Outcome.PROVED:
                return self._conditions(reference, [got], truth, assumed)
            if outcome is Outcome.OVER_BUDGET and assumed.positive - first.positive:
                break
        return OPEN if outcome is Outcome.OPEN else _OVER_BUDGET

    def _outcome(self, got: Node, want: Node, assumed: Assumptions, budget: int) -> Outcome:
        prover = self._prover(assumed.positive, assumed.ties, budget)
        cases = self._cases(substitute([got, want], assumed.replacements))
        outcomes = (prover.decide(*case) for case in cases)
        return next((each for each in outcomes if each is not Outcome.PROVED), Outcome.PROVED)

    def _conditions(
        self, reference: Reference, graphs: list[Node], truth: list[Node], assumed: Assumptions
    ) -> list[str]:
        """Those that were assumed, and those under which `graphs` are defined."""
        signed = dict.fromkeys(idle_values(assumed.replacements), Sign.NONNEGATIVE)
        signed |= dict.fromkeys(assumed.positive, Sign.POSITIVE)
        own, theirs = (substitute(each, assumed.replacements) for each in (graphs, truth))
        prover = self._prover(assumed.positive, True, SIDE_BUDGET)
        needs = list(uncovered(own, theirs, prover, signed))
        named = substitute(reference.labels if needs else (), assumed.replacements)
        labels = dict(zip(named, reference.labels.values(), strict=False))
        show = partial(formula, labels=labels, axes=reference.axes)
        return [*assumed.conditions, *(f"{show(a)} {sign} {show(b)}" for a, sign, b in needs)]

    def _cases(self, sides: Sequence[Node]) -> Iterator[Sequence[Node]]:
        """Each index of each short axis whose elements are told apart."""
        nodes = walk(sides[:2])
        for axis, length in self._pinned.items():
            if position(axis) in nodes:
                image = slices(sides[:2], axis, length)
                for index in range(length):
                    yield from self._cases([image[side][index] for side in sides[:2]])
                return
        yield sides


def _overwritten(traced: Traced) -> list[str]:
    """The arguments that end up with other values than they had."""
    first = {each.name: each.before for each in reversed(traced.overwrites)}
    last = {each.name: each.after for each in traced.overwrites}
    return [name for name, before in first.items() if last[name] is not before]
