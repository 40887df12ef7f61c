"""The type in which a kernel computes each value.

Elements are computed in float32 unless the data is float64. Per-cell values are few, and are
computed in float64. Where one is added to or taken from float32 data it goes in as two floats, a
high and a low part, so that `x - mean` stays accurate when the mean dwarfs the deviation.
"""

from collections.abc import Mapping
from typing import Literal, TypeAlias

from bngraph.graph.node import Node, walk
from bngraph.schedule.arrays import Storage
from bngraph.schedule.groups import Group

# How a sweep reads a per-cell value.
Part: TypeAlias = Literal["truth", "high", "low", "whole"]

PART_BYTES: dict[Part, int] = {"whole": 8, "high": 4, "low": 4, "truth": 1}


class Precision:
    """Each list has one entry for each sweep."""

    def __init__(self, group: Group, storage: Mapping[str, Storage], dtype: str) -> None:
        self.group = group
        self.double = dtype == "float64" or not group.full_size
        self._splits = dtype == "float32" and not self.double
        self._narrow = {
            node
            for node, name in group.loads.items()
            if name in storage and storage[name].dtype != "float64"
        }
        # The values held in float64, and the small term of each sum that takes it in two parts.
        self.wide: list[set[Node]] = []
        self.split: list[dict[Node, Node]] = []
        # What each cell publishes.
        self.fields: list[list[tuple[Node, Part]]] = []
        for level in range(group.sweeps):
            self._add_sweep(level)

    @property
    def real_bytes(self) -> int:
        return 8 if self.double else 4

    def _add_sweep(self, level: int) -> None:
        group = self.group
        cells, roots = set(group.coefficients(level)), group.sweep_roots(level)
        nodes = [node for node in walk(roots, stop=cells) if node not in cells]
        split = {n: small for n in nodes if (small := self._large_addend(n, level, cells))}
        # A small value is float64 wherever it is per cell, so one that decides a tie is here too.
        exact = [node for node in nodes if node in group.exact and node.axes < group.domain]
        wide = set(walk([*exact, *split.values()], stop=cells)) - cells

        uses: list[tuple[Node, Part]] = [(root, "high") for root in roots]
        for node in nodes:
            uses += [(arg, "whole" if node in wide else "high") for arg in node.args]
            uses += [(split[node], "low")] if node in split else []
        fields: list[tuple[Node, Part]] = [
            (node, "truth" if node.boolean else "whole" if self.double else part)
            for node, part in uses
            if node in cells
        ]
        self.wide.append(wide)
        self.split.append(split)
        # Widest first, so that the struct has no holes.
        self.fields.append(sorted(dict.fromkeys(fields), key=lambda field: -PART_BYTES[field[1]]))

    def _large_addend(self, node: Node, level: int, cells: set[Node]) -> Node | None:
        """The small operand of a full-size sum, if one float may hold too little of it."""
        group = self.group
        if not self._splits or node.op not in ("add", "sub") or node.axes != group.domain:
            return None
        for small in node.args:
            plain = small in self._narrow or small.boolean or small.op in ("const", "special")
            if small.axes < node.axes and not plain and small not in group.pivots[level]:
                read = (n for n in walk([small], cells) if n in group.loads)
                if small in cells or small in group.exact or not self._narrow.issuperset(read):
                    return small
        return None
