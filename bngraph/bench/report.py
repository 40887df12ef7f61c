"""A benchmark run as JSON and as tables."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rich import box
from rich.table import Table

from bngraph.bench.cases import shape_text
from bngraph.bench.goals import Goal, cpu_goals, goals
from bngraph.bench.records import (
    OURS,
    PASSES,
    PEERS,
    CaseRecord,
    Measurement,
    ratio,
    resnet50_networks,
    total,
)


@dataclass
class BenchReport:
    device: str
    # Why no GPU was used, if none was.
    no_gpu: str | None
    versions: Mapping[str, str]
    # Why each peer that was not run was left out.
    left_out: Mapping[str, str]
    backend: str = "cuda"
    # Whether the allocator was told to keep freed memory, which spares a CPU most page faults.
    memory_kept: bool = False
    measurements: list[Measurement] = field(default_factory=list)
    interrupted: bool = False

    @property
    def correct(self) -> bool:
        return all(each.entries[OURS].status == "timed" for each in self.measurements)

    @property
    def goals(self) -> list[Goal]:
        if self.backend == "cpu":
            return cpu_goals(self.measurements, self.memory_kept)
        return [] if self.no_gpu else goals(self.measurements)

    def as_json(self) -> dict[str, Any]:
        return {
            "device": self.device,
            "gpu": self.no_gpu is None,
            "backend": self.backend,
            "freed_memory_kept": self.memory_kept,
            "no_gpu_because": self.no_gpu,
            "versions": dict(self.versions),
            "peers_left_out": dict(self.left_out),
            "correct": self.correct,
            "interrupted": self.interrupted,
            "cases": [each.as_json() for each in self.measurements],
            "resnet50": [
                {
                    "layout": layers[0].case.layout,
                    "dtype": layers[0].case.dtype,
                    "total_us": {name: total(layers, name) for name in _columns(layers)},
                    "best_peer_us": total(layers, "best"),
                    "against_best_peer": ratio(layers, "best"),
                    "share_of_floor": ratio(layers, "floor"),
                }
                for layers in resnet50_networks(self.measurements).values()
            ],
            "targets": [goal.as_json() for goal in self.goals],
        }

    def paragraphs(self) -> Iterator[Table | str]:
        versions = ", ".join(f"{name} {version}" for name, version in self.versions.items())
        yield f"{self.device}; {versions}"
        groups: dict[str, list[Measurement]] = {}
        for each in self.measurements:
            groups.setdefault(each.case.title, []).append(each)
        for title, group in groups.items():
            yield self._case_table(title, group)
        if networks := resnet50_networks(self.measurements):
            yield _network_table(networks)
        if self.goals:
            yield goal_table(self.goals, "a CPU" if self.no_gpu else "an H100 or H200")
        yield "\n".join(self._notes())

    def _case_table(self, title: str, group: list[Measurement]) -> Table:
        names = _columns(group)
        clock = "wall" if self.no_gpu else "device"
        table = figure_table(f"{title}: {clock} time in µs", ["shape", "pass"], names, _RATIOS)
        for each in group:
            for step in PASSES:
                shape = shape_text(each.case.shape) if step == PASSES[0] else ""
                times = [_cell(each, name, each.time(name, step)) for name in names]
                table.add_row(shape, step, *times, *_ratios([each], [step]))
            if not self.no_gpu:
                walls = [_cell(each, name, _wall(each.entries.get(name))) for name in names]
                table.add_row("", "both, eager wall", *walls, style="dim")
        return table

    def _notes(self) -> Iterator[str]:
        if self.interrupted:
            yield "Interrupted: the remaining cases were not run."
        yield "Every time shown is of a contender whose results matched float64 in this run."
        for each in self.measurements:
            for name, entry in each.entries.items():
                if entry.status != "timed":
                    yield f"{name} {entry.status} on {each.case}: {entry.note}"
            if not (self.no_gpu or each.past_cache):
                yield f"{each.case} is too small to be rotated out of L2."
        for name, reason in self.left_out.items():
            yield f"{name} was not run: {reason}."


_RATIOS = ("vs best peer", "of floor")


def figure_table(title: str, labels: Sequence[str], *figures: Sequence[str]) -> Table:
    table = Table(title=title, title_justify="left", box=box.SIMPLE_HEAD, min_width=len(title))
    for label in labels:
        table.add_column(label)
    for heading in (each for some in figures for each in some):
        table.add_column(heading, justify="right")
    return table


def _columns(measurements: Sequence[Measurement]) -> list[str]:
    ran = [name for name in PEERS if any(name in each.entries for each in measurements)]
    return ["floor", OURS, *ran]


def _wall(entry: CaseRecord | None) -> float | None:
    return sum(each.wall_us for each in entry.times.values()) if entry and entry.times else None


def _cell(measurement: Measurement, name: str, time: float | None) -> str:
    if time is not None:
        return f"{time:,.1f}"
    return measurement.entries[name].status if name in measurement.entries else ""


def _ratios(measurements: Sequence[Measurement], steps: Sequence[str]) -> list[str]:
    best, floor = (ratio(measurements, name, steps) for name in ("best", "floor"))
    return [f"{best:.2f}x" if best else "", f"{floor:.0%}" if floor else ""]


def _network_table(networks: Mapping[str, list[Measurement]]) -> Table:
    names = [*_columns([each for layers in networks.values() for each in layers]), "best"]
    title = "ResNet-50's 53 batch norms, forward plus backward, in ms"
    table = figure_table(title, [""], names[:-1], ["best per layer"], _RATIOS)
    for name, layers in networks.items():
        totals = [f"{time / 1e3:,.2f}" if (time := total(layers, n)) else "" for n in names]
        table.add_row(name, *totals, *_ratios(layers, PASSES))
    return table


def goal_table(judged: Sequence[Goal], machine: str = "an H100 or H200") -> Table:
    title = f"Targets for {machine}, against the peers that ran"
    table = figure_table(title, ["", "against"], ["needed", "measured", ""])
    for goal in judged:
        figures = (f"{goal.needed:.2f}x", f"{goal.measured:.2f}x")
        table.add_row(goal.what, goal.against, *figures, "met" if goal.met else "missed")
    return table
