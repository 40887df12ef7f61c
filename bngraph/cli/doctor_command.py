"""`bngraph doctor`."""

from typing import Annotated

import typer

from bngraph.cli.arguments import JsonOption, print_json


def doctor(
    quick: Annotated[
        bool, typer.Option("--quick", help="Check three paths, and time one small case.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Check and time the kernels on this machine, for a bug report. Exits with 1 on a failure."""
    from bngraph.cli import doctor_report

    report = doctor_report.examine(quick)
    if as_json:
        print_json(report)
    else:
        print("\n".join(doctor_report.lines(report)))
    if not report["passed"]:
        raise typer.Exit(1)
