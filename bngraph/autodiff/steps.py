"""How a derivative was reached, as equations between nodes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from bngraph.autodiff.assembly import Assembly, total_of
from bngraph.autodiff.naming import FormulaNamer
from bngraph.autodiff.simplification import Attempt
from bngraph.graph.formulas import assignments
from bngraph.graph.node import Node

# A name and its definition, or two equal values.
Equation: TypeAlias = tuple[str | Node, Node]


@dataclass(frozen=True)
class Step:
    title: str
    equations: Sequence[Equation]
    labels: Mapping[Node, str]


@dataclass(frozen=True)
class Working:
    """What is kept of a derivation, so that its steps are built only when they are asked for."""

    forward_labels: Mapping[Node, str]
    final_labels: Mapping[Node, str]
    taken: set[str]
    stages: Mapping[str, Node]
    plain: Mapping[str, Node]
    candidate: Attempt | None


def explain(working: Working) -> tuple[Step, ...]:
    namer = FormulaNamer(working.forward_labels, working.taken | set(working.final_labels.values()))
    for name, node in working.stages.items():
        if node not in working.plain.values():
            namer.give(node, name)
    labels = namer.name_shared((), working.plain)
    chain = assignments(working.plain, labels, working.forward_labels)
    steps = [Step("Apply the chain rule, one primitive at a time", chain, labels)]
    if working.candidate:
        steps += _algebra(working, working.candidate, labels)
    return tuple(step for step in steps if step.equations)


def _algebra(working: Working, candidate: Attempt, labels: Mapping[Node, str]) -> list[Step]:
    expansion, forward = candidate.expansion, working.forward_labels
    assembly = Assembly(candidate.full, expansion, expansion.atoms.totals)
    splits: list[Equation] = [
        (node, split)
        for node, pieces in expansion.splits.items()
        if (split := total_of([assembly.of_piece(piece) for piece in pieces])) is not node
    ]
    expanded: list[Equation] = [
        (name, assembly.written_out(polynomial))
        for name, polynomial in zip(working.plain, candidate.expanded, strict=True)
    ]
    named_sums = {node: name for node, name in labels.items() if node in expansion.splits}
    unnamed = {node: name for node, name in labels.items() if node not in named_sums}
    return [
        Step(
            "Expand each sum, and move out the factors that it does not run over", splits, unnamed
        ),
        Step(
            "Use identities of the forward, each proved", [*expansion.identities.items()], forward
        ),
        Step("Multiply out, and cancel like terms", expanded, forward),
    ]
