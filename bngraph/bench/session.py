"""Runs a list of cases on the best machine at hand."""

import importlib.metadata
import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from rich.console import Console, RenderableType
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from bngraph.backends.libraries import named_library
from bngraph.backends.table import use_backend
from bngraph.bench.cases import Case
from bngraph.bench.clocks import CardClock, Clock
from bngraph.bench.goals import step_goals
from bngraph.bench.measuring import measure, why_absent
from bngraph.bench.records import PEERS
from bngraph.bench.report import BenchReport, goal_table
from bngraph.bench.selection import CaseSelection
from bngraph.errors import BackendError, OptionError

_PACKAGES = (
    "bngraph",
    "llvmlite",
    "numpy",
    "torch",
    "triton",
    "jax",
    "cupy-cuda12x",
    "cupy-cuda13x",
)


def why_no_card() -> str | None:
    """The kernels are launched through CuPy, and the peers are PyTorch's: both must see it."""
    try:
        named_library("cuda")
    except BackendError as error:
        return str(error)
    if not torch.cuda.is_available():
        return f"PyTorch {torch.__version__} does not see the GPU"
    return None


def _progress_bar() -> Progress:
    """It is drawn only when told to: a thread of its own would disturb the wall times."""
    console = Console(stderr=True)
    columns = (BarColumn(20), MofNCompleteColumn(), TimeElapsedColumn())
    text = TextColumn("{task.description}", markup=False)
    return Progress(*columns, text, console=console, auto_refresh=False, transient=True)


def run_cases(cases: Sequence[Case], peers: Sequence[str], no_gpu: str | None) -> BenchReport:
    """An interrupt ends the run and keeps what has been measured."""
    clock = Clock() if no_gpu else CardClock()
    left_out = {
        peer: reason
        for peer in PEERS
        if (reason := why_absent(peer, clock) or (peer not in peers and f"add --peer {peer}"))
    }
    running = [peer for peer in PEERS if peer not in left_out]
    backend = ("numpy" if use_backend.chosen == "numpy" else "cpu") if no_gpu else "cuda"
    kept = "MALLOC_TRIM_THRESHOLD_" in os.environ
    report = BenchReport(clock.name, no_gpu, _versions(clock), left_out, backend, kept)
    with _progress_bar() as bar:
        task = bar.add_task("", total=len(cases))
        try:
            for done, case in enumerate(cases):
                if not bar.console.is_terminal:
                    bar.console.out(f"[{done + 1}/{len(cases)}] {case}", highlight=False)

                def starting(name: str, case: Case = case) -> None:
                    bar.update(task, description=f"{case}: {name}", refresh=True)

                report.measurements.append(measure(case, running, clock, starting))
                bar.advance(task)
        except KeyboardInterrupt:
            report.interrupted = True
    return report


def run_model(
    name: str, selection: CaseSelection, layout: str | None, batch: int | None
) -> tuple[dict[str, Any], list[RenderableType]]:
    """A whole training step, as JSON and as text."""
    from bngraph.bench.model import measure_model, render_model

    dtype, *more = selection.dtypes(several=False)
    if more:
        raise OptionError("--model takes one --dtype")
    order = (layout or ("NHWC" if selection.on_card else "NCHW")).upper()
    if order not in ("NCHW", "NHWC"):
        raise OptionError(f"--model takes --layout NCHW or NHWC, not {layout}")
    contenders = ("eager", "bngraph") if selection.quick else None
    record = measure_model(
        name,
        batch=batch,
        dtype=dtype,
        channels_last=order == "NHWC",
        contenders=contenders,
        on_card=selection.on_card,
    )
    paragraphs: list[RenderableType] = [render_model(record)]
    aimed_at = selection.on_card and (name, order) == ("resnet50", "NHWC") and dtype != "float32"
    judged = step_goals({row["name"]: row for row in record["rows"]}) if aimed_at else []
    if judged:
        paragraphs.append(goal_table(judged))
    return {**record, "targets": [goal.as_json() for goal in judged]}, paragraphs


def _versions(clock: Clock) -> dict[str, str]:
    versions = {}
    for package in _PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    if clock.on_card:
        versions["CUDA"] = str(torch.version.cuda)
        versions["cuDNN"] = str(torch.backends.cudnn.version())  # type: ignore[no-untyped-call]
    return versions
