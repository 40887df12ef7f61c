"""The speeds aimed for on a CPU and on an H100 or H200, and whether a run reached them."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from bngraph import rules
from bngraph.bench.records import PASSES, Measurement, ratio, resnet50_networks

_LARGE_BYTES = 25e6
_WITHIN_FIVE_PERCENT = 1 / 1.05
_SHOWN = {"best": "the best peer", "floor": "the floor", "cudnn": "cuDNN"}


class Goal(NamedTuple):
    """`measured` and `needed` are multiples of the speed of what it is `against`."""

    what: str
    against: str
    needed: float
    measured: float

    @property
    def met(self) -> bool:
        return self.measured >= self.needed

    def as_json(self) -> dict[str, Any]:
        return self._asdict() | {"met": self.met}


def goals(measurements: Sequence[Measurement]) -> list[Goal]:
    """Those that these cases and their peers can judge."""
    return [*_network_goals(measurements), *_case_goals(measurements)]


def _network_goals(measurements: Sequence[Measurement]) -> Iterator[Goal]:
    for name, layers in resnet50_networks(measurements).items():
        case = layers[0].case
        if case.dtype == "float64":
            continue
        if case.layout == "NCHW":
            needs = {"cudnn": 1.0, "best": 1.5, "floor": 0.8}
        else:
            needs = {"cudnn": 1.0, "best": 1.2 if case.dtype == "float32" else 1.35, "floor": 0.68}
        for other, needed in needs.items():
            if measured := ratio(layers, other):
                yield Goal(f"ResNet-50's 53 layers, {name}", _SHOWN[other], needed, measured)


def _case_goals(measurements: Sequence[Measurement]) -> Iterator[Goal]:
    """Each is judged by its worst case."""

    def worst(
        what: str, suites: Sequence[str], other: str, needed: float, each_pass: bool = False
    ) -> Iterator[Goal]:
        found = [
            (measured, f"{each.case} {steps[0]}" if each_pass else str(each.case))
            for each in measurements
            if each.case.suite in suites and each.case.dtype != "float64"
            if other != "floor" or each.nbytes >= _LARGE_BYTES
            for steps in ([[step] for step in PASSES] if each_pass else [list(PASSES)])
            if (measured := ratio([each], other, steps))
        ]
        if found:
            measured, case = min(found)
            yield Goal(f"{what} (worst: {case})", _SHOWN.get(other, other), needed, measured)

    training = ("resnet50", "shapes", "odd")
    yield from worst("every batch norm", training, "best", _WITHIN_FIVE_PERCENT, each_pass=True)
    yield from worst("eval mode", ["eval"], "floor", 0.85, each_pass=True)
    yield from worst("fused and masked", ["fused"], "torch.compile", 1.3)
    yield from worst("layer, RMS and group norm", ["norms"], "best", 1.0)
    yield from worst("layer, RMS and group norm", ["norms"], "floor", 0.8)


def cpu_goals(measurements: Sequence[Measurement], memory_kept: bool) -> list[Goal]:
    """For the `cpu` suite. Page faults are half of a large case's time unless memory is kept."""
    plain = (rules.batch_norm, rules.layer_norm, rules.rms_norm, rules.group_norm)
    cases = [each for each in measurements if each.case.suite == "cpu"]
    frozen = [each for each in cases if not each.case.options.get("training", True)]
    fused = [each for each in cases if each.case.rule not in plain]
    training = [each for each in cases if each not in frozen + fused]
    usual = [each for each in training if each.nbytes >= 1e6]
    large = [each for each in usual if each.nbytes >= _LARGE_BYTES and memory_kept]
    pytorch, found = ("aten", "torch.compile"), []
    for what, chosen, peers, needed in (
        ("training, geometric mean", usual, pytorch, 1.6 if memory_kept else 1.8),
        ("training, 1 MB or more", usual, pytorch, 1.0),
        ("training, 25 MB or more", large, ("floor",), 1 / 1.3),
        ("a tiny call", [each for each in training if each not in usual], ("aten",), 1 / 1.5),
        ("fused rules", fused, ("torch.compile",), 1.5),
        ("eval mode", frozen, pytorch, 1.0),
    ):
        leads = [
            (min(ratios), str(each.case))
            for each in chosen
            if (ratios := [lead for peer in peers if (lead := ratio([each], peer))])
        ]
        against = " and ".join(_SHOWN.get(peer, peer) for peer in peers)
        if leads and "mean" in what:
            found.append(
                Goal(what, against, needed, statistics.geometric_mean(n for n, _ in leads))
            )
        elif leads:
            found.append(Goal(f"{what} (worst: {min(leads)[1]})", against, needed, min(leads)[0]))
    return found


def step_goals(contenders: Mapping[str, Mapping[str, Any]]) -> list[Goal]:
    """For a whole training step, as replayed from a CUDA graph if it was.

    For memory the multiple is eager's peak over bngraph's.
    """
    found = []
    time = "graph_ms" if contenders.get("bngraph", {}).get("graph_ms") else "step_ms"
    for what, other, figure, needed in (
        ("a training step", "eager", time, 1.25),
        ("a training step", "torch.compile", time, 1.0),
        ("peak memory", "eager", "peak_bytes", 1.0),
    ):
        theirs, ours = (contenders.get(name, {}).get(figure) for name in (other, "bngraph"))
        if theirs and ours:
            found.append(Goal(what, other, needed, theirs / ours))
    return found
