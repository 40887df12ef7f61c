"""The command line. Each command imports its machinery only when it runs, to start quickly."""

import io
import os
import sys
import traceback
from typing import Annotated

import typer

from bngraph.cli.audit_command import audit
from bngraph.cli.bench_command import bench
from bngraph.cli.derive_command import derive
from bngraph.cli.doctor_command import doctor
from bngraph.cli.emit_command import emit
from bngraph.cli.plan_command import plan
from bngraph.cli.rules_command import rules
from bngraph.cli.run_command import run
from bngraph.cli.verify_command import verify
from bngraph.errors import Error

BAD_INPUT = 2

app = typer.Typer(
    help="Write a layer's forward once; derive, prove, emit, verify and run its backward.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"bngraph {version('bngraph')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


app.command()(rules)
app.command()(derive)
app.command()(plan)
app.command()(run)
app.command()(emit)
app.command()(verify)
app.command()(audit)
app.command()(bench)
app.command()(doctor)


def main(arguments: list[str] | None = None) -> None:
    """Exit code 1 is kept for a refutation or a failed check, so no error ends in a traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(arguments, prog_name="bngraph")
    except SystemExit as stop:
        # Typer itself gives 1 for a closed pipe and for the end of input.
        if stop.code == 1 and not isinstance(stop.__context__, typer.Exit | None):
            sys.exit(BAD_INPUT)
        raise
    except Exception as error:
        if os.environ.get("BNGRAPH_TRACEBACK"):
            traceback.print_exc()
        print(f"error: {_describe(error)}", file=sys.stderr)
        sys.exit(BAD_INPUT)


def _describe(error: Exception) -> str:
    if isinstance(error, Error):
        return str(error)
    kind = "out of memory" if isinstance(error, MemoryError) else type(error).__name__
    return " ".join(f"{kind}: {error}".split())
