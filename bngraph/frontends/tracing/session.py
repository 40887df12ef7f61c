"""What is noted while the user's code runs on symbolic values."""

from __future__ import annotations

import sys
from collections.abc import Collection, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import FrameType
from typing import TYPE_CHECKING, Any, NoReturn

from bngraph.frontends.axes import Value
from bngraph.frontends.traces import Overwrite, Site, Traced, Untraceable
from bngraph.graph.node import Node

if TYPE_CHECKING:
    from bngraph.frontends.tracing.memory import Loop

_MOST_OPERATIONS = 20_000
_MOST_GUARDS = 24


@dataclass
class Session:
    """`hints` are the sizes at which branches are decided; `pinned` axes have only that size."""

    hints: Mapping[str, int]
    pinned: Mapping[str, int]
    positive: Collection[Node]
    # The identities of the globals of the user's modules.
    namespaces: set[int] = field(default_factory=set)
    # Relations between sizes, as sympy expressions, that the path taken relies on.
    guards: list[Any] = field(default_factory=list)
    loops: list[Loop] = field(default_factory=list)
    finished: list[Loop] = field(default_factory=list)
    overwrites: list[Overwrite] = field(default_factory=list)
    sites: dict[Node, Site] = field(default_factory=dict)
    names: dict[Node, str] = field(default_factory=dict)
    # `x[mask]` has the mask's axes and one more, which starts with `?` and stands for the mask.
    selections: dict[str, tuple[Node, tuple[str, ...]]] = field(default_factory=dict)
    uses_half: bool = False
    stopped: Untraceable | None = None
    operations: int = 0

    def traced(self, gradients: Mapping[str, Node], outputs: Sequence[Value]) -> Traced:
        return Traced(
            gradients, outputs, guards=self.guards, pinned=self.pinned, sites=self.sites,
            names=self.names, overwrites=self.overwrites, uses_half=self.uses_half,
            loops=bool(self.finished),
        )  # fmt: skip

    def frame(self) -> FrameType | None:
        """The innermost frame of the user's code."""
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and id(frame.f_globals) not in self.namespaces:
            frame = frame.f_back
        return frame

    def site(self) -> Site | None:
        frame = self.frame()
        return Site(frame.f_code.co_filename, frame.f_lineno) if frame else None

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


def stop(reason: str, *, suspect: bool = False) -> NoReturn:
    session = ACTIVE.get()
    session.stopped = session.stopped or Untraceable(reason, session.site(), suspect=suspect)
    raise session.stopped
