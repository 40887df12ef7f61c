"""The storage that symbolic arrays share, and the loops that fill it slice by slice.

A loop over an axis runs twice, each time with the axis renamed: `x[i]` has the axis `n#7.0` in
the first round and `n#7.1` in the second. Between them, whatever the first round wrote becomes an
unknown, so the second stands for every later iteration. Slices that the rounds fill alike are
merged, and `total += term` becomes a sum. Any other value keeps an axis with a `#` in it, and
stops the proof if it reaches a result.

A loop in blocks is one over single rows, whose slices have one more dimension, of a length that
cannot be read. A sum over that dimension is its row's term times a marker. The marker goes only
if the sum is added to a total, which is then the sum of all rows.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterator, Mapping
from functools import cached_property
from types import FrameType
from typing import Any, TypeAlias

import sympy

from bngraph.frontends.axes import Dim, rename_axes, signed_terms
from bngraph.frontends.traces import Circumstance, Overwrite
from bngraph.frontends.tracing.observables import OpenChoice
from bngraph.frontends.tracing.session import ACTIVE, stop
from bngraph.frontends.tracing.sizes import Size
from bngraph.frontends.tracing.surroundings import plain_state
from bngraph.graph.node import ZERO, Node, apply, input_node, rebuild, sum_over

# Which slice: each indexed axis, with its name in that round.
Key: TypeAlias = frozenset[tuple[str, str]]
Cell: TypeAlias = "tuple[Buffer, Key]"

WHOLE: Key = frozenset()
UNINITIALISED = input_node("uninitialised memory", ["#uninitialised"])
_DEPENDENT = "the iterations of a loop depend on each other"


def renamed(node: Node, names: Mapping[str, str]) -> Node:
    return rename_axes(node, names) or stop(_DEPENDENT)


def without_gradient(node: Node) -> Node:
    is_moot = node.boolean or node.op in ("const", "stop_gradient")
    return apply("stop_gradient", node) if ACTIVE.get().stops_gradients and not is_moot else node


def _apart(first: Key, second: Key) -> bool:
    """Whether two slices belong to different rounds of one loop."""
    return any(a != b and a[:-1] == b[:-1] for _, a in first for _, b in second)


class Buffer:
    """`order` has the axes as they lie in memory, which decides whether a reshape copies.

    That order is the one for dense inputs, unless `is_order_certain`. A `dtype` of `None` is some
    float type, about which nothing has been asked yet.
    """

    def __init__(self, node: Node, order: Dim, dtype: OpenChoice | str | None = None) -> None:
        self.order, self.dtype, self.is_order_certain = order, dtype, False
        self.argument: str | None = None
        # They decide whether another array shares this memory, which only a write can show.
        self.sharing: dict[Circumstance, None] = {}
        # Paddle's tensors over it, from the first.
        self.holders: list[weakref.ref[Any]] = []
        self.cells: dict[Key, Node] = {}
        self.write(WHOLE, node)

    @property
    def boolean(self) -> bool:
        return self.dtype == "bool"

    @property
    def integral(self) -> bool:
        return isinstance(self.dtype, str) and "float" not in self.dtype

    @cached_property
    def name(self) -> str:
        return self.argument or ACTIVE.get().describe("array")

    def read(self, key: Key) -> Node:
        if not key and len(self.cells) == 1:
            return self.cells[WHOLE]
        if any(not (own <= key or _apart(own, key)) for own in self.cells):
            stop("an array is read while a loop has filled only a part of it")
        nearest = max((own for own in self.cells if own <= key), key=len)
        return renamed(self.cells[nearest], dict(key - nearest))

    def write(self, key: Key, node: Node) -> None:
        session = ACTIVE.get()
        if session.stops_gradients and not sys.modules[session.library].is_grad_enabled():
            node = without_gradient(node)
        session.note(node)
        session.asked |= self.sharing
        if self.boolean and not (node.boolean or node.is_const(0) or node.is_const(1)):
            stop("numbers are stored in a boolean array")
        if any(not (own <= key or key <= own or _apart(own, key)) for own in self.cells):
            stop(_DEPENDENT)
        if self.argument is not None:
            overwrite = Overwrite(self.argument, self.cells[WHOLE], node, session.site())
            session.overwrites.append(overwrite)
        self.cells = {own: old for own, old in self.cells.items() if not key <= own} | {key: node}
        for loop in session.loops:
            loop.written[self, key] = None


class LoopIndex(sympy.Dummy):  # type: ignore[misc]
    """The index of one round of a loop."""

    loop: Loop
    round: int


class Loop:
    def __init__(self, axes: Dim, block: int = 0) -> None:
        self.axes, self.block, self.number = axes, block, ACTIVE.get().count()
        # What `min(start + block, n)` adds to `start`.
        self.length = sympy.Dummy("length", integer=True, positive=True)
        self._marker = input_node(f"block {self.number}", [f"#block{self.number}"])
        # A product of sizes has no order, so the first use of the index settles it.
        self.order: Dim | None = None
        self.written: dict[Cell, None] = {}
        self._carry = f"#carried{self.number}"
        self._carried: dict[Node, tuple[Cell, Node]] = {}

    def names(self, round: int) -> dict[str, str]:
        return {axis: f"{axis}#{self.number}.{round}" for axis in self.axes}

    def key(self, round: int) -> Key:
        return frozenset(self.names(round).items())

    def block_dim(self, round: int) -> Dim:
        name = f"?block{self.number}.{round}"
        ACTIVE.get().selections[name] = self._marker, ()
        return (name,)

    def _without_marker(self, node: Node) -> Node | None:
        """`None` unless `node` is linear in sums over the block."""
        if node.op == "mul" and node.args[1] is self._marker:
            return node.args[0]
        marked = [self._marker.axes <= arg.axes for arg in node.args]
        is_linear = {
            **dict.fromkeys(("add", "sub", "neg", "sum"), all(marked)),
            "mul": sum(marked) == 1,
            "div": marked == [True, False],
        }
        if not is_linear.get(node.op):
            return None
        args = [self._without_marker(a) if m else a for a, m in zip(node.args, marked, strict=True)]
        return rebuild(node, filter(None, args)) if all(args) else None

    def restored(self, node: Node, round: int) -> Node:
        return renamed(node, {new: old for old, new in self.names(round).items()})

    def __iter__(self) -> Iterator[Size]:
        session = ACTIVE.get()
        session.loops.append(self)
        variables, states = [], []
        for round in range(2):
            index = LoopIndex("index", integer=True, nonnegative=True)
            index.loop, index.round = self, round
            yield Size(index)
            if session.loops[-1] is not self:
                stop("a loop is left early, or two loops advance together")
            frames = list(session.frames())
            variables.append(dict(frames[0].f_locals) if frames else {})
            states.append(_plain_states(frames))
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
        self, first: Mapping[str, Any], second: Mapping[str, Any], states: list[dict[Any, Any]]
    ) -> None:
        for (depth, name), state in states[1].items():
            if state and states[0].get((depth, name)) != state:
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
        term = self._without_marker(step) if self.block else step
        if term is None or not term.axes.isdisjoint(self.axes):
            return node
        return _total(start) + sum_over(self.restored(term, 1), self.axes)


def _plain_states(frames: list[FrameType]) -> dict[tuple[int, str], list[object]]:
    states = {}
    for depth, frame in enumerate(frames):
        if frame.f_trace is not None:  # not one that called the checker
            shared = {n: frame.f_globals.get(n) for n in frame.f_code.co_names}
            for name, value in (shared | dict(frame.f_locals)).items():
                states[depth, name] = plain_state(value)
    return states


def _total(terms: list[tuple[int, Node]]) -> Node:
    total = ZERO
    for sign, term in terms:
        total = total + term if sign > 0 else total - term
    return total
