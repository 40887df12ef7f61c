"""What was asked of `verify`, once its arguments are read."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from bngraph.checker.arrays import Handover
from bngraph.graph.definition import Rule
from bngraph.graph.signature import Declaration


class SourceFile(NamedTuple):
    """A function in a file that Python cannot import."""

    path: Path
    name: str | None


@dataclass(frozen=True)
class Wiring:
    """What the user said about a function, beyond what its names say."""

    bind: Mapping[str, str] = field(default_factory=dict)
    returns: Sequence[str] | None = None
    constants: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Request:
    """`backward` is a `SourceFile`, a formula's text, or a Python object."""

    backward: Any
    rule: Rule | None
    forward: Callable[..., Any] | None
    inputs: Mapping[str, str | Declaration]
    wiring: Wiring
    options: Mapping[str, Any]
    # Whether a device, a dtype or a shape asks for a test without a trace.
    opaque: bool
    handover: Handover
    shape: Sequence[int] | None
    # The operator entry of a Paddle rule.
    signature: Path | None

    @property
    def rank(self) -> int | None:
        return None if self.shape is None else len(self.shape)
