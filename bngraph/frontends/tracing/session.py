"""What is noted while the user's code runs on symbolic values."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any, ClassVar, NoReturn

from bngraph.frontends.axes import Dim, Value
from bngraph.frontends.traces import Circumstance, Jump, Overwrite, Site, Traced, Untraceable
from bngraph.graph.node import Node

_MOST_OPERATIONS = 20_000
_MOST_GUARDS = 24
_LONGEST_SHORT_AXIS = 8


@dataclass
class Session:
    """`hints` are the sizes at which branches are decided; `pinned` axes have only that size."""

    # Whether the code launches kernels. Its arrays are then float32, on a card, with strides.
    on_card: ClassVar[bool] = False

    hints: Mapping[str, int]
    pinned: Mapping[str, int]
    positive: Collection[Node]
    # The circumstances that hold in this run.
    circumstances: Collection[Circumstance] = ()
    # Whether a dtype or a view is decided at once, as it must be for code that uses `is`.
    eager: bool = False
    # The circumstances that the code has observed, and whether any decision was put off.
    asked: dict[Circumstance, None] = field(default_factory=dict)
    has_deferred: bool = False
    # The arguments that could have been `None`, and those that could need no gradient.
    optional: Collection[str] = ()
    freezing: Mapping[str, Circumstance] = field(default_factory=dict)
    in_backward: bool = False
    # Whether `detach` and `no_grad` mean here what they mean to autograd.
    stops_gradients: bool = False
    library: str = "torch"
    conditions: list[str] = field(default_factory=list)
    # The identities of the globals of the user's modules, and what of their code has run.
    namespaces: set[int] = field(default_factory=set)
    codes: dict[CodeType, dict[str, Any]] = field(default_factory=dict)
    steps: set[Jump] = field(default_factory=set)
    # Relations between sizes, as sympy expressions, that the path taken relies on.
    guards: list[Any] = field(default_factory=list)
    # The loops over axes that are running, and those that have ended.
    loops: list[Any] = field(default_factory=list)
    finished: list[Any] = field(default_factory=list)
    # Since the first loop: slices and comparisons of plain Python values, which could cap it.
    plain_operations: Counter[Site] = field(default_factory=Counter)
    has_joined_rounds: bool = False
    overwrites: list[Overwrite] = field(default_factory=list)
    sites: dict[Node, Site] = field(default_factory=dict)
    names: dict[Node, str] = field(default_factory=dict)
    # `x[mask]` has the mask's axes and one more, which starts with `?` and stands for the mask.
    selections: dict[str, tuple[Node, tuple[str, ...]]] = field(default_factory=dict)
    # The lengths of the axes that are none of the rule's.
    derived: dict[str, Any] = field(default_factory=dict)
    assumptions: int = 0
    uses_half: bool = False
    stopped: Untraceable | None = None
    # An error that passed through the user's code.
    caught: Untraceable | None = None
    operations: int = 0
    _places: Counter[str] = field(default_factory=Counter)

    def traced(self, gradients: Mapping[str, Node], outputs: Sequence[Value]) -> Traced:
        return Traced(
            gradients, outputs, self.conditions, self.guards, self.pinned, sites=self.sites,
            names=self.names, overwrites=self.overwrites, uses_half=self.uses_half,
            loops=bool(self.finished),
        )  # fmt: skip

    @property
    def short_axes(self) -> dict[str, int]:
        """The axes whose elements can be taken one by one."""
        return {axis: n for axis, n in self.pinned.items() if 1 < n <= _LONGEST_SHORT_AXIS}

    def ask(self, circumstance: Circumstance) -> bool:
        """Whether it holds in this run. Another run will have the other answer."""
        self.asked[circumstance] = None
        return circumstance in self.circumstances

    @contextmanager
    def deferring(self) -> Iterator[dict[Circumstance, None]]:
        """Collects questions whose answers matter only if something else happens later."""
        asked, self.asked, self.has_deferred = self.asked, {}, True
        try:
            yield self.asked
        finally:
            self.asked = asked | self.asked if self.eager else asked

    def settled(self, relation: Any) -> bool | None:
        """The answer to a comparison of sizes that needs no guard, if this session knows one."""
        return None

    def with_known_values(self, expression: Any) -> Any:
        return expression

    def other_axes(self, length: Any) -> Dim:
        stop(f"a length of {length} is not that of any axes")

    def assume(self, condition: str) -> None:
        self.assumptions += 1
        self.conditions += [condition] * (condition not in self.conditions)

    def frames(self) -> Iterator[FrameType]:
        """Those of the user's code, from the innermost."""
        frame: FrameType | None = sys._getframe(1)
        while frame is not None:
            if id(frame.f_globals) in self.namespaces:
                yield frame
            frame = frame.f_back

    def site(self) -> Site | None:
        frame = next(self.frames(), None)
        return Site(frame.f_code.co_filename, frame.f_lineno) if frame else None

    def describe(self, kind: str) -> str:
        """Words for something on the present line, which nothing else in this run has."""
        words = f"{kind} in {site.place}" if (site := self.site()) else kind
        self._places[words] += 1
        return f"the {words}" + f" (number {self._places[words]})" * (self._places[words] > 1)

    def account_for_operation(self) -> None:
        """A slice or a comparison on the present line was of something symbolic."""
        if self.plain_operations and (site := self.site()) and self.plain_operations[site]:
            self.plain_operations[site] -= 1

    def count(self) -> int:
        self.operations += 1
        if self.operations > _MOST_OPERATIONS:
            stop(f"it takes more than {_MOST_OPERATIONS} operations")
        return self.operations

    def note(self, node: Node) -> None:
        self.count()
        if node not in self.sites and (site := self.site()):
            self.sites[node] = site

    def guard(self, relation: Any) -> None:
        if relation not in self.guards:
            self.guards.append(relation)
        if len(self.guards) > _MOST_GUARDS:
            stop(f"it branches on sizes more than {_MOST_GUARDS} times")


ACTIVE: ContextVar[Session] = ContextVar("tracing")


def stop(reason: str, *, suspect: bool = False, refused: bool = False) -> NoReturn:
    session = ACTIVE.get()
    session.stopped = session.stopped or Untraceable(
        reason, session.site(), suspect=suspect, refused=refused
    )
    raise session.stopped
