"""What every front end gives the checker: plain data, or the reason why it stopped."""

import linecache
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple, TypeAlias

from bngraph.frontends.axes import Sizes, Value
from bngraph.graph.node import Node

# A step from one instruction of the user's code to the next, by their offsets.
Jump: TypeAlias = tuple[CodeType, int, int]


class Site(NamedTuple):
    file: str
    line: int

    @property
    def place(self) -> str:
        return f"{Path(self.file).name} line {self.line}"

    def __str__(self) -> str:
        code = linecache.getline(self.file, self.line).strip()
        return self.place + (f" (`{code}`)" if code else "")


class Untraceable(BaseException):
    """Not an `Exception`, so that the traced code's own handlers let it pass.

    `suspect` marks what is nearly always a mistake, such as a reshape that scrambles axes.
    `refused` says that the real code raises here too.
    """

    def __init__(
        self, reason: str, site: Site | None = None, *, suspect: bool = False, refused: bool = False
    ) -> None:
        super().__init__(f"{site}: {reason}" if site else reason)
        self.site, self.suspect, self.refused = site, suspect, refused


class Overwrite(NamedTuple):
    name: str
    before: Node
    after: Node
    site: Site | None


class Circumstance(NamedTuple):
    """One way in which a call may differ from the usual one, and which the code can observe.

    The usual call has dense float64 arrays on the CPU, gives them all, and wants all gradients.
    """

    text: str
    # The condition under which it does not arise.
    denial: str
    # What a real call must change to bring it about.
    dtype: str = ""
    strides: bool = False
    frozen: str = ""
    absent: str = ""
    # Whether a backward has to accept it once its forward has.
    owed: bool = False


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
    # The ways that the code takes in other circumstances, fewest circumstances first.
    others: Mapping[frozenset[Circumstance], "Traced | Untraceable"] = field(default_factory=dict)
    # All that this way and the others ran. A real call may run nothing else.
    steps: Collection[Jump] = ()
    # Where each node was computed, and the variable that held it.
    sites: Mapping[Node, Site] = field(default_factory=dict)
    names: Mapping[Node, str] = field(default_factory=dict)
    overwrites: Sequence[Overwrite] = ()
    # Whether it rounds to a half type on the way, and whether it loops over an axis.
    uses_half: bool = False
    loops: bool = False
