"""`bngraph bench`."""

import importlib.util
import json
import os
import sys
from collections.abc import Iterable
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import RenderableType

from bngraph.cli.arguments import (
    JsonOption,
    LayoutOption,
    ModeOption,
    SetOption,
    console,
    print_json,
    read_options,
    read_shape,
)
from bngraph.cli.loading import load_rule
from bngraph.errors import BackendError, OptionError
from bngraph.support.files import replacing

_FAILED_CHECK, _INTERRUPTED = 1, 130
_PLOT_FORMATS = (".svg", ".png", ".pdf")
_WIDEST_TABLE = 200


class Timed(StrEnum):
    auto = "auto"
    cpu = "cpu"
    numpy = "numpy"
    cuda = "cuda"


def _several(flag: str, help: str) -> Any:
    return typer.Option(flag, help=f"{help} May be repeated.", show_default=False)


def bench(
    rule: Annotated[
        str | None,
        typer.Argument(
            metavar="[RULE]",
            help="A shipped rule's name, or FILE.py:NAME. Without it, suites of cases are run.",
        ),
    ] = None,
    shapes: Annotated[
        list[str] | None, _several("--shape", "The first input's, in the layout's order.")
    ] = None,
    layout: LayoutOption = None,
    dtypes: Annotated[
        list[str] | None, _several("--dtype", "float16, bfloat16, float32 or float64.")
    ] = None,
    mode: ModeOption = None,
    assignments: SetOption = None,
    suites: Annotated[
        list[str] | None,
        _several("--suite", "resnet50, shapes, odd, eval, fused, norms, cpu or all."),
    ] = None,
    peers: Annotated[
        list[str] | None, _several("--peer", "cudnn, aten, eager, torch.compile, xla, cupy or all.")
    ] = None,
    backend: Annotated[
        Timed, typer.Option("--backend", help="auto is cuda if there is a GPU, else cpu.")
    ] = Timed.auto,
    quick: Annotated[
        bool, typer.Option("--quick", help="One dtype, and only the peers that compile nothing.")
    ] = False,
    model: Annotated[
        str | None,
        typer.Option(help="Time a training step of resnet18, resnet50, llama, convnext or vae."),
    ] = None,
    batch: Annotated[int | None, typer.Option(min=1, help="The batch size for --model.")] = None,
    plot: Annotated[Path | None, typer.Option(help="Draw the results: .svg, .png or .pdf.")] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Also write the JSON to this file.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Check bngraph and its peers against float64, and time them beside the memory floor."""
    of_a_rule = {"RULE": rule, "--shape": shapes, "--mode": mode, "--set": assignments}
    if model:
        _refuse_beside("--model", {**of_a_rule, "--suite": suites, "--peer": peers, "--plot": plot})
    elif batch:
        raise OptionError("--batch goes with --model: give a layer's batch size in --shape")
    if suites:
        _refuse_beside("--suite", of_a_rule)
    _check_destinations(plot, output)
    chosen = load_rule(rule or "batch_norm") if any(of_a_rule.values()) else None
    options = read_options(chosen, mode, assignments, layout) if chosen else {}
    lengths = [read_shape(each) for each in shapes or ()]
    _require("torch", "the benchmark's peers and references are PyTorch's")

    from bngraph.backends.fallback import strictly
    from bngraph.backends.table import use_backend
    from bngraph.bench.selection import CaseSelection
    from bngraph.bench.session import run_cases, run_model, why_no_card

    no_gpu = why_no_card() if backend in (Timed.auto, Timed.cuda) else f"--backend is {backend}"
    if no_gpu and backend is Timed.cuda:
        raise BackendError(f"--backend cuda needs a GPU: {no_gpu}")
    chosen_backend = use_backend.chosen if backend is Timed.auto else str(backend)
    selection = CaseSelection(not no_gpu, quick, dtypes or ())
    if model:
        with use_backend(chosen_backend), strictly():
            record, paragraphs = run_model(model, selection, layout, batch)
        _deliver(record, paragraphs, as_json, output)
        return
    if chosen:
        cases = selection.rule_cases(chosen, lengths, options)
    else:
        cases = selection.suite_cases(suites or (), layout)
    running = selection.peers(peers or (), of_one_rule=chosen is not None)
    if no_gpu:
        print(f"No GPU: {no_gpu}.\nTiming on the CPU.", file=sys.stderr)
    with use_backend(chosen_backend), strictly():
        report = run_cases(cases, running, no_gpu)
    _deliver(report.as_json(), report.paragraphs(), as_json, output)
    if plot:
        from bngraph.bench.plot import save_plot

        with replacing(plot) as file:
            save_plot(report, file, plot.suffix[1:].lower())
    if report.interrupted or not report.correct:
        raise typer.Exit(_INTERRUPTED if report.correct else _FAILED_CHECK)


def _refuse_beside(flag: str, others: dict[str, Any]) -> None:
    if given := [name for name, value in others.items() if value]:
        raise OptionError(f"{flag} does not go with {' or '.join(given)}: leave one of them out")


def _require(module: str, reason: str) -> None:
    if not importlib.util.find_spec(module):
        raise BackendError(f"{reason}, which is not installed: pip install 'bngraph[bench]'")


def _check_destinations(plot: Path | None, output: Path | None) -> None:
    """Before the run, which may take an hour."""
    if plot:
        if plot.suffix.lower() not in _PLOT_FORMATS:
            raise OptionError(f"--plot takes a {' or '.join(_PLOT_FORMATS)} file, not {plot}")
        _require("matplotlib", "--plot draws with matplotlib")
    for path in filter(None, (plot, output)):
        if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
            raise OptionError(f"cannot write {path}: name a file in a folder that can be written")


def _deliver(
    record: dict[str, Any], paragraphs: Iterable[RenderableType], as_json: bool, output: Path | None
) -> None:
    if as_json:
        print_json(record)
    else:
        out = console()
        out.width = _WIDEST_TABLE  # a figure is never cut short to fit
        for paragraph in paragraphs:
            out.print(paragraph, crop=False)
    if output:
        with replacing(output) as file:
            file.write(f"{json.dumps(record, indent=2)}\n".encode())
