"""Rearranges a group's stores to suit a processor, whose arithmetic is slow beside its cache."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import lru_cache

from bngraph.graph.node import Node, input_node, substitution, walk
from bngraph.graph.primitives import PRIMITIVES
from bngraph.schedule.groups import Group, Store

# In instructions, what a store and a load through the cache must save.
_WORTH_STASHING = 12


@lru_cache(maxsize=1024)
def storing_last(group: Group) -> Group:
    """Moves all stores to a last sweep that has no totals, since only such a sweep streams."""
    if group.sweeps == len(group.stages):
        return group
    stores = tuple(replace(store, level=len(group.stages)) for store in group.element_stores)
    return replace(group, element_stores=stores)


@lru_cache(maxsize=1024)
def stashing_in(group: Group, result: str) -> Group:
    """A costly value that the last two sweeps share waits in a result that is not yet written.

    A backward so works out an activation's slope once, and not twice.
    """
    last = len(group.stages)
    if not last or group.sweeps == last:
        return group
    roots, earlier = group.sweep_roots(last), set(walk(group.sweep_roots(last - 1)))
    shared = [n for n in walk(roots) if n in earlier and n.axes == group.domain and not n.boolean]
    cells = set(group.coefficients(last))
    costs = {node: _cost(roots, {node, *cells}) for node in shared}
    stashed = min(shared, key=costs.__getitem__, default=None)
    if stashed is None or _cost(roots, cells) - costs[stashed] < _WORTH_STASHING:
        return group
    waiting = input_node(result, group.domain)
    image = substitution(roots, {stashed: waiting})

    def rewritten(stores: Iterable[Store]) -> tuple[Store, ...]:
        return tuple(replace(s, node=image[s.node]) if s.level == last else s for s in stores)

    stash = Store(result, stashed, group.domain, last - 1)
    return replace(
        group,
        loads={**group.loads, waiting: result},
        element_stores=(stash, *rewritten(group.element_stores)),
        column_sums=rewritten(group.column_sums),
    )


def _cost(roots: Iterable[Node], known: Collection[Node]) -> int:
    computed = [node for node in walk(roots, stop=known) if node.args and node not in known]
    return sum(PRIMITIVES[node.op].cost if node.args[-1].op != "const" else 1 for node in computed)
