"""The storage that symbolic arrays share, and the loops that fill it slice by slice.

A loop over an axis runs twice, each time with the axis renamed: `x[i]` has the axis `n#7.0` in
the first round and `n#7.1` in the second. Between them, whatever the first round wrote becomes an
unknown, so the second stands for every later iteration. Slices that the rounds fill alike are
merged, and `total += term` becomes a sum. Any other value keeps an axis with a `#` in it, and
stops the proof if it reaches a result.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import sympy

from bngraph.frontends.axes import Dim, rename_axes, signed_terms
from bngraph.frontends.traces import Overwrite
from bngraph.frontends.tracing.session import ACTIVE, stop
from bngraph.frontends.tracing.sizes import Size
from bngraph.graph.node import ZERO, Node, input_node, sum_over

# Which slice: each indexed axis, with its name in that round.
Key: TypeAlias = frozenset[tuple[str, str]]
Cell: TypeAlias = "tuple[Buffer, Key]"

WHOLE: Key = frozenset()
UNINITIALISED = input_node("uninitialised memory", ["#uninitialised"])
_DEPENDENT = "the iterations of a loop depend on each other"


def renamed(node: Node, names: Mapping[str, str]) -> Node:
    return rename_axes(node, names) or stop(_DEPENDENT)


def _apart(first: Key, second: Key) -> bool:
    """Whether two slices belong to different rounds of one loop."""
    return any(a != b and a[:-1] == b[:-1] for _, a in first for _, b in second)


class Buffer:
    """`order` has the axes as they lie in memory, which decides whether a reshape copies."""

    def __init__(self, node: Node, order: Dim, *, boolean: bool = False) -> None:
        self.order, self.boolean = order, boolean
        self.argument: str | None = None
        self.cells: dict[Key, Node] = {}
        self.write(WHOLE, node)

    def read(self, key: Key) -> Node:
        if any(not (own <= key or _apart(own, key)) for own in self.cells):
            stop("an array is read while a loop has filled only a part of it")
        nearest = max((own for own in self.cells if own <= key), key=len)
        return renamed(self.cells[nearest], dict(key - nearest))

    def write(self, key: Key, node: Node) -> None:
        session = ACTIVE.get()
        session.note(node)
        if self.boolean and not (node.boolean or node.op == "const"):
            stop("numbers are stored in a boolean array")
        if any(not (own <= key or key <= own or _apart(own, key)) for own in self.cells):
            stop(_DEPENDENT)
        if self.argument is not None:
            overwrite = Overwrite(self.argument, self.cells[WHOLE], node, session.site())
            session.overwrites.append(overwrite)
        self.cells = {own: old for own, old in self.cells.items() if not key <= own} | {key: node}
        for loop in session.loops:
            loop.written[self, key] = None


class Index(sympy.Dummy):  # type: ignore[misc]
    """The index of one round of a loop."""

    loop: Loop
    round: int


class Loop:
    def __init__(self, axes: Dim) -> None:
        self.axes, self.number = axes, ACTIVE.get().count()
        # A product of sizes has no order, so the first use of the index settles it.
        self.order: Dim | None = None
        self.written: dict[Cell, None] = {}
        self._carry = f"#carried{self.number}"
        self._carried: dict[Node, tuple[Cell, Node]] = {}

    def names(self, round: int) -> dict[str, str]:
        return {axis: f"{axis}#{self.number}.{round}" for axis in self.axes}

    def key(self, round: int) -> Key:
        return frozenset(self.names(round).items())

    def restored(self, node: Node, round: int) -> Node:
        return renamed(node, {new: old for old, new in self.names(round).items()})

    def __iter__(self) -> Iterator[Size]:
        session = ACTIVE.get()
        session.loops.append(self)
        variables, states = [], []
        for round in range(2):
            index = Index("index", integer=True, nonnegative=True)
            index.loop, index.round = self, round
            yield Size(index)
            if session.loops[-1] is not self:
                stop("a loop is left early, or two loops advance together")
            frame = session.frame()
            variables.append(dict(frame.f_locals) if frame else {})
            states.append({name: _plain_state(value) for name, value in variables[-1].items()})
            if round == 0:
                self._hide_first_round()
        session.finished.append(session.loops.pop())
        self._close(variables[0], variables[1], states)

    def _cells(self) -> list[Cell]:
        return [(buffer, key) for buffer, key in self.written if key in buffer.cells]

    def _hide_first_round(self) -> None:
        own = set(self.names(0).values())
        for buffer, key in self._cells():
            if not key & self.key(0):
                value = buffer.cells[key]
                axes = {dict(key).get(axis, axis) for axis in buffer.order} | value.axes
                name = f"{self._carry}.{len(self._carried)}"
                unknown = input_node(name, axes - own | {self._carry}, boolean=buffer.boolean)
                self._carried[unknown] = (buffer, key), value
                buffer.cells[key] = unknown

    def _close(
        self, first: Mapping[str, Any], second: Mapping[str, Any], states: list[dict[str, Any]]
    ) -> None:
        for name in states[1]:
            if states[1][name] and states[0].get(name) != states[1][name]:
                stop(f"`{name}` changes from one iteration of a loop to the next")
        variables = {
            (getattr(first.get(name), "buffer", None), getattr(value, "buffer", None))
            for name, value in second.items()
        }
        for buffer, key in self._cells():
            if key & self.key(0):
                self._merge(buffer, key)
            elif not key & self.key(1):
                buffer.cells[key] = self._accumulated((buffer, key), variables)

    def _merge(self, buffer: Buffer, key: Key) -> None:
        outer = key - self.key(0)
        first, second = buffer.cells.pop(key), buffer.cells.pop(outer | self.key(1), None)
        merged = self.restored(first, 0)
        if second is None or self.restored(second, 1) is not merged:
            stop(_DEPENDENT)
        buffer.write(outer, merged)

    def _accumulated(self, cell: Cell, variables: set[tuple[Any, Any]]) -> Node:
        """The sum that a cell has gathered, or else what it holds."""
        node = cell[0].cells[cell[1]]
        terms = signed_terms(node)
        carried = [term for term in terms if self._carry in term[1].axes]
        if len(carried) != 1 or carried[0][0] != 1 or carried[0][1] not in self._carried:
            return node
        source, before = self._carried[carried[0][1]]
        steps = [term for term in terms if term != carried[0]]
        if not steps:
            return node if before.axes.isdisjoint(self.names(0).values()) else before
        if source != cell and (source[0], cell[0]) not in variables:
            return node
        start = signed_terms(before)
        to_first = dict(zip(self.names(1).values(), self.names(0).values(), strict=True))
        for sign, step in steps:
            if (same := (sign, renamed(step, to_first))) not in start:
                return node
            start.remove(same)
        step = _total(steps)
        if not step.axes.isdisjoint(self.axes):
            return node
        return _total(start) + sum_over(self.restored(step, 1), self.axes)


def _plain_state(value: object) -> list[object]:
    """The Python numbers and strings in a variable, which a loop could count in unobserved."""
    if isinstance(value, dict | list | tuple):
        parts = list(value.values() if isinstance(value, dict) else value)
    else:
        parts = [value, *getattr(value, "__dict__", {}).values()]
    return [part for part in parts if isinstance(part, int | float | str)]


def _total(terms: list[tuple[int, Node]]) -> Node:
    total = ZERO
    for sign, term in terms:
        total = total + term if sign > 0 else total - term
    return total
