"""`bngraph emit`."""

from pathlib import Path
from typing import Annotated

import typer

from bngraph.cli.arguments import (
    JsonOption,
    LayoutOption,
    ModeOption,
    RuleArgument,
    SetOption,
    print_json,
    read_options,
    split_assignments,
)
from bngraph.cli.loading import load_rule


def emit(
    rule: RuleArgument,
    to: Annotated[str, typer.Option("--to", help="paddle, paddle-python, torch, jax or numpy.")],
    folder: Annotated[
        Path | None,
        typer.Option("-o", "--output", metavar="DIR", help="Write here instead of printing."),
    ] = None,
    signature: Annotated[
        Path | None,
        typer.Option(metavar="FILE.yaml", help="Paddle: the operator's entry in backward.yaml."),
    ] = None,
    bind: Annotated[
        list[str] | None,
        typer.Option(metavar="THEIRS=OURS", help="Paddle: what a name in the entry stands for."),
    ] = None,
    order: Annotated[
        int, typer.Option(min=1, max=3, help="Paddle: 2 for the double grad, 3 for the triple.")
    ] = 1,
    mode: ModeOption = None,
    assignments: SetOption = None,
    layout: LayoutOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write a rule's derived backward for Paddle, PyTorch, JAX or NumPy."""
    from bngraph.targets import emit_files
    from bngraph.targets.files import write_files

    loaded = load_rule(rule)
    if order > 1:
        from bngraph.targets.paddle.catalogue import higher_order

        loaded = higher_order(loaded, order)
    options = read_options(loaded, mode, assignments, layout)
    files = emit_files(loaded, to, options, signature, split_assignments("--bind", bind))
    written = [] if folder is None else write_files(files, folder)
    if as_json:
        print_json({"files": files, "written": list(map(str, written))})
    elif folder is not None:
        print("\n".join(f"wrote {path}" for path in written))
    elif len(files) == 1:
        print(*files.values(), end="")
    else:
        print("\n".join(f"==> {name} <==\n{text}" for name, text in files.items()), end="")
