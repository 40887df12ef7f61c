"""What a benchmark run found, as data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from bngraph.bench.cases import RESNET50, Case

OURS = "bngraph"
PEERS = ("cudnn", "aten", "eager", "torch.compile", "xla", "cupy")
PASSES = ("forward", "backward")


class Times(NamedTuple):
    """A CPU has no device time."""

    device_us: float | None
    wall_us: float

    @property
    def compared(self) -> float:
        return self.wall_us if self.device_us is None else self.device_us


@dataclass(frozen=True)
class CaseRecord:
    """Only a contender whose results were right is timed."""

    status: Literal["timed", "wrong", "failed"]
    note: str = ""
    error: float | None = None
    times: Mapping[str, Times] = field(default_factory=dict)


@dataclass
class Measurement:
    case: Case
    nbytes: int
    copies: int
    past_cache: bool = False
    floor: Mapping[str, Times] = field(default_factory=dict)
    entries: dict[str, CaseRecord] = field(default_factory=dict)

    def time(self, name: str, step: str) -> float | None:
        """Of a contender, of `floor`, or of the `best` peer in that pass."""
        if name == "best":
            best = self.best_peer(step)
            return None if best is None else self.time(best, step)
        times = self.floor if name == "floor" else self.entries.get(name, _ABSENT).times
        return times[step].compared if times else None

    def best_peer(self, step: str) -> str | None:
        timed = {name: each.times for name, each in self.entries.items() if each.times}
        timed.pop(OURS, None)
        return min(timed, key=lambda name: timed[name][step].compared, default=None)

    def as_json(self) -> dict[str, Any]:
        def passes(times: Mapping[str, Times]) -> dict[str, Any]:
            return {step: each._asdict() for step, each in times.items()}

        case = self.case
        return {
            "rule": case.rule.name,
            "shape": list(case.shape),
            "layout": case.layout,
            "dtype": case.dtype,
            "options": {
                name: value if isinstance(value, int | str) else str(value)
                for name, value in case.settings.items()
            },
            "suite": case.suite,
            "layers": case.layers,
            "bytes": self.nbytes,
            "copies": self.copies,
            "rotated_past_l2": self.past_cache,
            "floor": passes(self.floor),
            "contenders": {
                name: {"status": each.status, "note": each.note, "error": each.error}
                | passes(each.times)
                for name, each in self.entries.items()
            },
            "best_peer": {step: self.best_peer(step) for step in PASSES},
            "against_best_peer": {step: ratio([self], "best", [step]) for step in PASSES},
            "share_of_floor": {step: ratio([self], "floor", [step]) for step in PASSES},
        }


_ABSENT = CaseRecord("failed")


def total(
    measurements: Sequence[Measurement], name: str, steps: Sequence[str] = PASSES
) -> float | None:
    """Microseconds over all of their layers, or `None` if one of them was not timed."""
    summed = 0.0
    for each in measurements:
        for step in steps:
            if (time := each.time(name, step)) is None:
                return None
            summed += each.case.layers * time
    return summed or None


def ratio(
    measurements: Sequence[Measurement], name: str, steps: Sequence[str] = PASSES
) -> float | None:
    """bngraph's speed as a multiple of another's."""
    theirs, ours = (total(measurements, each, steps) for each in (name, OURS))
    return theirs / ours if theirs and ours else None


def resnet50_networks(measurements: Sequence[Measurement]) -> dict[str, list[Measurement]]:
    """The layers of each layout and dtype for which all of ResNet-50's shapes were measured."""
    networks: dict[str, list[Measurement]] = {}
    for each in measurements:
        if each.case.suite == "resnet50":
            networks.setdefault(f"{each.case.layout} {each.case.dtype}", []).append(each)
    return {name: layers for name, layers in networks.items() if len(layers) == len(RESNET50)}
