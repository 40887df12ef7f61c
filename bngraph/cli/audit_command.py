"""`bngraph audit`."""

import contextlib
import sys
from typing import Annotated

import typer

from bngraph.cli.arguments import JsonOption, print_json


def audit(
    framework: Annotated[str, typer.Argument(metavar="torch|paddle", help="What to check.")],
    as_json: JsonOption = False,
) -> None:
    """Check an installed framework's batch norm from outside. Exits with 1 on a finding."""
    from bngraph.checker import audit as checks

    with contextlib.redirect_stdout(sys.stderr):
        report = checks.audit(framework)
    if as_json:
        print_json(report.to_json())
    else:
        print(report)
    if report.findings:
        raise typer.Exit(1)
