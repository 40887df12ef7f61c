"""What is noted while a rule's function runs, apart from the graph itself."""

import inspect
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import FrameType

from bngraph.errors import RuleError
from bngraph.graph.node import Node
from bngraph.graph.signature import Signature


@dataclass(frozen=True)
class Requirement:
    """A condition on sizes that must hold before anything runs."""

    condition: Node
    message: str


@dataclass
class Recording:
    signature: Signature
    base: FrameType | None
    updates: dict[str, Node] = field(default_factory=dict)
    requirements: list[Requirement] = field(default_factory=list)
    # A frame that is kept keeps its locals after it returns; the values' names are read there.
    frames: dict[FrameType, int] = field(default_factory=dict)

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
