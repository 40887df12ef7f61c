"""Orders each in-place write, such as a state update, after every read of the old value."""

from dataclasses import replace

import networkx as nx

from bngraph.graph.node import Axes, input_node, walk
from bngraph.graph.trace import unused_name
from bngraph.schedule.groups import Group, Outline, Schedule, Store
from bngraph.schedule.program import Program


def order_overwrites(schedule: Schedule, program: Program) -> Schedule:
    """A write that some reader could still see goes to a temporary, and is copied in at the end."""
    readers: nx.DiGraph[int | str] = nx.DiGraph()
    for position, group in enumerate(schedule.groups):
        readers.add_edges_from((position, name) for name in group.loads.values())
    temporaries = dict(schedule.temporaries)
    taken = {*program.given, *temporaries, *(result.name for result in program.results)}
    groups = []
    copies: dict[Axes, dict[str, str]] = {}
    for position, group in enumerate(schedule.groups):
        staged: dict[str, str] = {}
        for store in group.stores:
            if store.name not in readers or store.name not in program.given:
                continue
            read_later = any(int(reader) > position for reader in readers.predecessors(store.name))
            if read_later or not _only_the_writer_reads(group, store):
                name = staged[store.name] = unused_name(f"new_{store.name}", taken)
                taken.add(name)
                temporaries[name] = store.axes
                copies.setdefault(store.axes, {})[store.name] = name
        groups.append(
            replace(
                group,
                element_stores=_renamed(group.element_stores, staged),
                cell_stores=_renamed(group.cell_stores, staged),
            )
        )
    groups += [_copy(sources, axes) for axes, sources in copies.items()]
    return Schedule(tuple(groups), temporaries)


def _only_the_writer_reads(group: Group, store: Store) -> bool:
    """Blocks run in no order, so within a group the old value is safe only in one thread."""
    others = [node for level in range(group.sweeps) for node in group.sweep_roots(level)]
    others += [each.term for step in group.rounds for each in step.accumulators]
    if store in group.element_stores:
        others.remove(store.node)
    read = {group.loads.get(node) for node in walk(others)}
    if store in group.cell_stores and store.axes != group.kept:
        return store.name not in group.loads.values()
    return store.name not in read


def _renamed(stores: tuple[Store, ...], names: dict[str, str]) -> tuple[Store, ...]:
    return tuple(replace(store, name=names.get(store.name, store.name)) for store in stores)


def _copy(sources: dict[str, str], axes: Axes) -> Group:
    """`sources` names the temporary that each array is copied from."""
    values = {target: input_node(source, axes) for target, source in sources.items()}
    loads = {value: value.attr for value in values.values()}
    return Group(
        domain=axes,
        kept=frozenset(),
        full_size=False,
        loads=loads,
        stages=(),
        rounds=(),
        nested=frozenset(),
        element_stores=tuple(Store(name, value, axes, 0) for name, value in values.items()),
        cell_stores=(),
        column_sums=(),
        share_axis="",
        exact=frozenset(),
        labels={},
        outline=Outline(loads, values, {}),
    )
