"""A fused group: the work that one kernel, or one loop nest, does on one domain.

The domain's kept axes index *cells*, such as channels or rows. A group makes one *sweep* over
each cell's elements per stage, and one more if a full-size result needs the last stage. A value's
*level* is the number of stages that must be finished before it is known.

Every expression in a group is elementwise, over its loads and its totals.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

from bngraph.graph.node import Axes, Node, walk
from bngraph.schedule.stages import Accumulator, Stage


@dataclass(frozen=True, eq=False)
class Store:
    name: str
    node: Node
    axes: Axes
    level: int


@dataclass(frozen=True, eq=False)
class Round:
    """Small reductions over neighbouring cells, whose results the elements need."""

    level: int
    accumulators: tuple[Accumulator, ...]


@dataclass(frozen=True, eq=False)
class Outline:
    """A group's share of the program's own graph, for showing it."""

    inputs: Mapping[Node, str]
    outputs: Mapping[str, Node]
    labels: Mapping[Node, str]


@dataclass(frozen=True, eq=False)
class Group:
    domain: Axes
    kept: Axes
    # Whether the domain is one of the program's largest; the others are computed in float64.
    full_size: bool
    loads: Mapping[Node, str]
    stages: tuple[Stage, ...]
    rounds: tuple[Round, ...]
    nested: Axes
    element_stores: tuple[Store, ...]
    cell_stores: tuple[Store, ...]
    # Sums down the kept axes. Each block stores its own share along the axis `share_axis`.
    column_sums: tuple[Store, ...]
    share_axis: str
    # Values that are compared with their own maximum, and so must round alike in every kernel.
    exact: frozenset[Node]
    labels: Mapping[Node, str]
    outline: Outline

    @property
    def stores(self) -> tuple[Store, ...]:
        return self.element_stores + self.cell_stores + self.column_sums

    @property
    def accumulators(self) -> list[Accumulator]:
        steps: list[Stage | Round] = [*self.stages, *self.rounds]
        return [each for step in steps for each in step.accumulators]

    @property
    def column_axes(self) -> Axes:
        """The kept axes that the column sums run down."""
        return self.domain - self.column_sums[0].axes if self.column_sums else frozenset()

    @cached_property
    def sweeps(self) -> int:
        levels = [store.level + 1 for store in self.element_stores + self.column_sums]
        return max([len(self.stages), *levels])

    @cached_property
    def pivots(self) -> tuple[frozenset[Node], ...]:
        """For each sweep, the totals that are still being chosen while it runs."""
        running = [
            frozenset(each.total for each in stage.accumulators if each.op == "pivot")
            for stage in self.stages
        ]
        return (*running, frozenset())

    def sweep_roots(self, level: int) -> list[Node]:
        accumulators = self.stages[level].accumulators if level < len(self.stages) else ()
        stores = self.element_stores + self.column_sums
        return [
            *(node for each in accumulators for node in (each.term, each.gate)),
            *(store.node for store in stores if store.level == level),
        ]

    def coefficients(self, level: int) -> list[Node]:
        """The per-cell values that a sweep reads. They are computed once for each cell."""
        return self._coefficients[level]

    @cached_property
    def _coefficients(self) -> list[list[Node]]:
        found = []
        for level in range(self.sweeps):
            per_cell: set[Node] = set()
            for node in walk(self.sweep_roots(level)):
                steady = node not in self.pivots[level] and all(a in per_cell for a in node.args)
                if steady and node.axes <= self.kept:
                    per_cell.add(node)
            reached = walk(self.sweep_roots(level), stop=per_cell)
            found.append([n for n in reached if n in per_cell and n.op not in ("const", "special")])
        return found

    def element_loads(self, level: int) -> list[Node]:
        """The arrays that a sweep reads element by element."""
        stop = set(self.coefficients(level))
        return [n for n in walk(self.sweep_roots(level), stop) if n in self.loads and n not in stop]

    @cached_property
    def readers(self) -> dict[str, list[int]]:
        """For each array that is read element by element, the sweeps that read it."""
        found: dict[str, list[int]] = {}
        for level in range(self.sweeps):
            for node in self.element_loads(level):
                found.setdefault(self.loads[node], []).append(level)
        return found

    def rounds_under(self, roots: Iterable[Node]) -> list[Round]:
        """The rounds whose totals `roots` need, in their order."""
        needed, read = [], set(walk(roots))
        for step in reversed(self.rounds):
            if any(each.total in read for each in step.accumulators):
                needed.append(step)
                read.update(walk(each.term for each in step.accumulators))
        return needed[::-1]


@dataclass(frozen=True, eq=False)
class Schedule:
    """Groups in the order in which they run, and the arrays that pass between them."""

    groups: tuple[Group, ...]
    temporaries: Mapping[str, Axes]
