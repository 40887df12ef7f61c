"""`bngraph run`."""

import math
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from bngraph.cli.arguments import (
    JsonOption,
    LayoutOption,
    ModeOption,
    RuleArgument,
    SetOption,
    print_json,
    read_options,
    read_shape,
)
from bngraph.cli.loading import load_rule
from bngraph.errors import OptionError
from bngraph.support.dtypes import float_dtype

if TYPE_CHECKING:
    from bngraph.cli.run_check import RunResults

FAILED_CHECK = 1


class BackendFlag(StrEnum):
    auto = "auto"
    cpu = "cpu"
    numpy = "numpy"
    cuda = "cuda"
    emulator = "emulator"


def run(
    rule: RuleArgument,
    shape: Annotated[
        str | None, typer.Option("--shape", help="Run on random data, as in 32,64,28,28.")
    ] = None,
    source: Annotated[
        Path | None, typer.Option("--input", metavar="F.npz", help="Run on arrays named as inputs.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", metavar="F.npz", help="Save the results.")
    ] = None,
    backend: Annotated[
        BackendFlag, typer.Option("--backend", help="auto is cuda if there is a GPU, else cpu.")
    ] = BackendFlag.auto,
    dtype: Annotated[
        str | None, typer.Option("--dtype", help="By default float32, or that of the file.")
    ] = None,
    seed: Annotated[int, typer.Option("--seed", min=0, help="For the random data.")] = 0,
    mode: ModeOption = None,
    assignments: SetOption = None,
    layout: LayoutOption = None,
    as_json: JsonOption = False,
) -> None:
    """Derive, prove and compile a rule, run it both ways, and check it against float64."""
    from bngraph.backends.libraries import gpu_available, named_library
    from bngraph.backends.numpy_backend import NumpyRunner
    from bngraph.backends.table import use_backend
    from bngraph.cli.files import read_archive, write_archive
    from bngraph.cli.run_check import RunResults
    from bngraph.cli.run_inputs import random_inputs, stored_inputs
    from bngraph.op import Op

    if (shape is None) == (source is None):
        raise OptionError("give either --shape, for random data, or --input F.npz")
    if source and output and source.exists() and output.exists() and source.samefile(output):
        raise OptionError(f"--output would overwrite the input, {source}: name another file")
    loaded = load_rule(rule)
    op = Op(loaded, read_options(loaded, mode, assignments, layout))
    dtype = dtype and float_dtype(dtype, "--dtype")
    if source:
        inputs = stored_inputs(op, read_archive(source), str(source), dtype, seed)
    else:
        inputs = random_inputs(op, read_shape(shape or ""), dtype or "float32", seed)
    if backend is BackendFlag.auto:
        chosen = use_backend.chosen if use_backend.chosen in tuple(BackendFlag) else None
        backend = BackendFlag(chosen or ("cuda" if gpu_available() else "cpu"))
        if backend is BackendFlag.cpu and not chosen:
            inputs.notes.append("No GPU was found, or CuPy is not installed.")

    with use_backend(None if backend is BackendFlag.emulator else str(backend)):
        trial = RunResults(op, inputs, named_library(backend))
        if isinstance(trial.saved.context.forward.runner, NumpyRunner):
            backend = BackendFlag.numpy  # the fallback, or an array with no elements
        report = _report(trial, backend)
    if output:
        write_archive(output, trial.results)
        report["notes"].append(f"Wrote {', '.join(trial.results)} to {output}.")
    if as_json:
        print_json(report)
    else:
        print("\n".join(_lines(report)))
    raise typer.Exit(0 if report["passed"] else FAILED_CHECK)


def _report(trial: "RunResults", backend: BackendFlag) -> dict[str, Any]:
    from bngraph.autodiff.derivation import derive
    from bngraph.cli.run_timing import timing

    trace, checks = trial.trace, trial.checks()
    [mode] = derive(trial.op.rule, **trace.switches, **trace.short_axes).modes
    first = trial.inputs.arrays[trace.signature.first.name]
    return {
        "rule": trace.name,
        "switches": dict(trace.switches),
        "shape": first.shape,
        "dtype": first.dtype.name,
        "formulas": mode.formulas,
        "proved": mode.proved,
        "status": str(mode.derivative.status),
        "backend": str(backend),
        "library": trial.library.name,
        "time": None if backend is BackendFlag.emulator else timing(trial),
        "checks": {
            name: {
                "error": check.error if math.isfinite(check.error) else None,
                "allowed": check.allowed,
                "passed": check.passed,
            }
            for name, check in checks.items()
        },
        "passed": all(check.passed for check in checks.values()),
        "notes": [*trial.inputs.notes, *trial.notes],
    }


def _lines(report: dict[str, Any]) -> list[str]:
    from bngraph.cli.plan_report import heading

    hows = {"numpy": "fused loops", "cpu": "compiled vector kernels"}
    how = hows.get(report["backend"], "generated CUDA kernels")
    lines = [heading(report), "", "Derived"]
    lines += [f"    {name} = {formula}" for name, formula in report["formulas"].items()]
    lines += ["", f"Backward: {report['status']}."]
    lines += [f"Back end: {report['backend']}. It ran as {how} on {report['library']}."]
    if timed := report["time"]:
        lines.append(
            f"Forward and backward take {timed['ms']:.3g} ms. The memory floor, for "
            f"{timed['floor_bytes'] / 1e6:.3g} MB, is {timed['floor_ms']:.3g} ms."
        )
    lines += ["", "Checked against float64 (largest error, relative to the largest value)"]
    width = max(map(len, report["checks"]))
    for name, check in report["checks"].items():
        error = "not finite" if check["error"] is None else f"{check['error']:.1e}"
        verdict = "ok" if check["passed"] else f"FAILED: at most {check['allowed']:.1e} is allowed"
        lines.append(f"    {name:{width}}  {error}  {verdict}")
    ending = "All results match." if report["passed"] else "Some results do not match."
    return [*lines, "", *report["notes"], ending]
