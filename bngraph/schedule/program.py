"""A computation to schedule: what arrives in memory, and what must be left there."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from bngraph.graph.node import Axes, Node


@dataclass(frozen=True, eq=False)
class Result:
    """An array to write. One that has the name of a given array overwrites it in place."""

    name: str
    node: Node
    # The array's axes. The node is spread over those that it lacks.
    axes: Axes


@dataclass(frozen=True, eq=False)
class Program:
    """`given` may hold computed nodes: a backward is given what its forward saved."""

    name: str
    given: Mapping[str, Node]
    results: tuple[Result, ...]
    labels: Mapping[Node, str] = field(default_factory=dict)
    # Axes that were taken apart. The operands of a given value may still have them.
    unrolled: Axes = frozenset()


def full_sizes(spans: Iterable[Axes]) -> frozenset[Axes]:
    """The sets of axes that no other contains. Values with fewer axes are small work."""
    distinct = set(spans)
    return frozenset(axes for axes in distinct if not any(axes < other for other in distinct))


def relabel(labels: Mapping[Node, str], image: Mapping[Node, Node]) -> dict[Node, str]:
    """Carries names over a rewrite. Where two values become one, the earlier name stays."""
    return {image.get(node, node): name for node, name in reversed(list(labels.items()))}
