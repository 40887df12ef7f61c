"""What is noted while a rule's function runs, apart from the graph itself."""

import inspect
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import FrameType

from bngraph.errors import RuleError
from bngraph.graph.node import Node, apply, size
from bngraph.graph.patterns import is_run
from bngraph.graph.signature import Signature

LONGEST_SHORT_AXIS = 16


@dataclass(frozen=True)
class Requirement:
    """A condition on sizes that must hold before anything runs."""

    condition: Node
    message: str


@dataclass
class Recording:
    signature: Signature
    base: FrameType | None
    # The sizes that options give to plain axes.
    sizes: Mapping[str, int]
    # The axes that are unbound or stacked, each with the length that this trace is for.
    short_axes: dict[str, int] = field(default_factory=dict)
    updates: dict[str, Node] = field(default_factory=dict)
    requirements: list[Requirement] = field(default_factory=list)
    # A frame that is kept keeps its locals after it returns; the values' names are read there.
    frames: dict[FrameType, int] = field(default_factory=dict)

    def plain_axis(self, name: object) -> str:
        axis = self.signature.axis_named(name) if isinstance(name, str) else None
        if axis is None or is_run(axis):
            plain = " ".join(each for each in self.signature.axes if not is_run(each))
            raise RuleError(f"expected the name of one single axis, out of {plain!r}, not {name!r}")
        return axis

    def take_apart(self, axis: str, count: int | None = None) -> int:
        """The length of an axis whose slices the rule handles one by one."""
        length = self.short_axes.get(axis) or self.sizes.get(axis, count)
        if length is None:
            raise RuleError(f"give the size of the axis {axis!r} as an option, as in {axis}=2")
        if count not in (None, length):
            raise RuleError(f"the axis {axis!r} has length {length}, and {count} parts are stacked")
        if not 0 < length <= LONGEST_SHORT_AXIS:
            raise RuleError(f"{axis!r} may have 1 to {LONGEST_SHORT_AXIS} slices, not {length}")
        if axis not in self.short_axes:
            self.short_axes[axis] = length
            fits = apply("eq", size([axis]), length)
            self.requirements.append(Requirement(fits, f"axis {axis} must have length {length}"))
        return length

    def keep_frames(self) -> None:
        """Notes the rule's frame and those of the helpers now running, each with its depth."""
        callers = []
        frame = inspect.currentframe()
        while frame is not None and frame is not self.base:
            if not frame.f_globals.get("__name__", "").startswith("bngraph.graph"):
                callers.append(frame)
            frame = frame.f_back
        for depth, caller in enumerate(reversed(callers)):
            self.frames.setdefault(caller, depth)


ACTIVE: ContextVar[Recording | None] = ContextVar("recording", default=None)


def current_recording() -> Recording:
    recording = ACTIVE.get()
    if recording is None:
        raise RuleError(
            "bngraph's primitives work only inside a rule: to run one on arrays, use "
            "bg.compile(rule).forward(...)"
        )
    return recording
