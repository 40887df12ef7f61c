"""The bytes that a call moves, and the least that any plan could."""

from collections.abc import Mapping
from typing import NamedTuple

from bngraph.graph.node import walk
from bngraph.schedule.arrays import Call, Storage


class ByteCounts(NamedTuple):
    """Bytes by array. A small array counts once for each launch, as caches hold it after that."""

    reads: dict[str, int]
    writes: dict[str, int]

    @property
    def total(self) -> int:
        return sum(self.reads.values()) + sum(self.writes.values())


def floor_traffic(call: Call, storage: Mapping[str, Storage] | None = None) -> ByteCounts:
    """Each array that the program needs is read once, and each result is written once."""
    program, stored = call.program, storage or call.storage
    read = set(walk((result.node for result in program.results), stop=set(program.given.values())))
    needed = [name for name, node in program.given.items() if node in read and name in stored]
    return ByteCounts(
        {name: stored[name].nbytes(call.lengths) for name in needed},
        {result.name: stored[result.name].nbytes(call.lengths) for result in program.results},
    )
