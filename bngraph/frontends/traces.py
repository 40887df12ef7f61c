"""What every front end gives the checker: plain data, or the reason why it stopped."""

import linecache
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from bngraph.frontends.axes import Sizes, Value
from bngraph.graph.node import Node


class Site(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        code = linecache.getline(self.file, self.line).strip()
        return f"{Path(self.file).name} line {self.line}" + (f" (`{code}`)" if code else "")


class Untraceable(BaseException):
    """Not an `Exception`, so that the traced code's own handlers let it pass.

    `suspect` marks what is nearly always a mistake, such as a reshape that scrambles axes.
    """

    def __init__(self, reason: str, site: Site | None = None, *, suspect: bool = False) -> None:
        super().__init__(f"{site}: {reason}" if site else reason)
        self.suspect = suspect


class Overwrite(NamedTuple):
    name: str
    before: Node
    after: Node
    site: Site | None


@dataclass(frozen=True)
class Traced:
    """One way through the code, as nodes over the reference's inputs and axes."""

    # By the name of the input.
    gradients: Mapping[str, Node]
    # The forward's results, if the code has a forward. They must be the reference's.
    outputs: Sequence[Value] = ()
    # What this trace takes for granted, as the report is to say it.
    conditions: Sequence[str] = ()
    # Relations between sizes, in sympy symbols named after axes, that led this way. For the
    # opposite of each, the checker asks for another trace.
    guards: Sequence[Any] = ()
    # The axes for which it holds at one length only.
    pinned: Sizes = field(default_factory=dict)
    # Other ways through the code, which the front end has followed itself, under what leads
    # there. Each must be proved too.
    others: Mapping[str, "Traced"] = field(default_factory=dict)
    # Where each node was computed, and the variable that held it.
    sites: Mapping[Node, Site] = field(default_factory=dict)
    names: Mapping[Node, str] = field(default_factory=dict)
    overwrites: Sequence[Overwrite] = ()
    # Whether it rounds to a half type on the way, and whether it loops over an axis.
    uses_half: bool = False
    loops: bool = False
