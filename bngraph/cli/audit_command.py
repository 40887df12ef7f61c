"""`bngraph audit`."""

import contextlib
import sys
from typing import Annotated, Any

import typer

from bngraph.cli.arguments import JsonOption, print_json
from bngraph.errors import OptionError


def audit(
    framework: Annotated[str, typer.Argument(metavar="torch|paddle", help="What to check.")],
    op: Annotated[
        str | None,
        typer.Option(metavar="NAME|all", help="Paddle: an operator of `bngraph rules --paddle`."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Check an installed framework's batch norm, or an operator. Exits with 1 on a finding."""
    from bngraph.checker import audit as checks

    with contextlib.redirect_stdout(sys.stderr):
        report = _audit(framework, op) if op and op != "batch_norm" else checks.audit(framework)
    if as_json:
        print_json(report.to_json())
    else:
        print(report)
    if report.findings:
        raise typer.Exit(1)


def _audit(framework: str, op: str) -> Any:
    from rich.console import Console
    from rich.progress import Progress

    from bngraph.checker.audit.operators import audit_operators

    if framework != "paddle":
        raise OptionError(f"--op is for paddle, not {framework}")
    with Progress(console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("Calling Paddle", total=None)
        return audit_operators(
            op, lambda done, total: bar.update(task, completed=done, total=total)
        )
