"""`bngraph plan`."""

from collections.abc import Callable
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from bngraph.backends.cuda.planner.device import DEVICES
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


class Planned(StrEnum):
    cuda = "cuda"
    cpu = "cpu"


def _planner(backend: Planned, device: str | None) -> Callable[[Any], Any]:
    from bngraph.backends.cpu.host import this_host
    from bngraph.backends.cpu.plan import plan_cpu
    from bngraph.backends.cuda.planner.plan import plan_call

    if backend is Planned.cpu:
        if device is not None:
            raise OptionError("--device names a card, and --backend cpu plans for this machine")
        return partial(plan_cpu, host=this_host())
    if (device or "h100").lower() not in DEVICES:
        raise OptionError(f"--device is one of {', '.join(DEVICES)}, not {device!r}")
    return partial(plan_call, device=DEVICES[(device or "h100").lower()])


def plan(
    rule: RuleArgument,
    shape: Annotated[str, typer.Option("--shape", help="The first input's, as in 128,256,56,56.")],
    dtype: Annotated[str, typer.Option("--dtype", help="Of the full-size inputs.")] = "float32",
    backend: Annotated[
        Planned, typer.Option("--backend", help="cpu plans for this machine.")
    ] = Planned.cuda,
    device: Annotated[
        str | None, typer.Option("--device", help=f"{', '.join(DEVICES)}. The default is h100.")
    ] = None,
    wrt: Annotated[
        str | None, typer.Option("--wrt", help="Only these gradients, as in scale,bias.")
    ] = None,
    source: Annotated[bool, typer.Option("--source", help="Print the kernels' code too.")] = False,
    picture: Annotated[
        Path | None, typer.Option("--picture", metavar="F.svg", help="Draw the fused groups.")
    ] = None,
    mode: ModeOption = None,
    assignments: SetOption = None,
    layout: LayoutOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show the kernels of a rule's forward and backward, and the bytes that they move."""
    from bngraph.cli import plan_report
    from bngraph.cli.plan_picture import draw
    from bngraph.op import Op
    from bngraph.schedule.dry_run import model_forms, plan_passes
    from bngraph.schedule.setting import Setting
    from bngraph.support.files import replacing

    planner = _planner(backend, device)
    if picture and picture.suffix.lower() != ".svg":
        raise OptionError(f"--picture writes SVG: give it a name that ends in .svg, not {picture}")
    loaded = load_rule(rule)
    op = Op(loaded, read_options(loaded, mode, assignments, layout))
    shapes = {op.trace.signature.first.name: read_shape(shape)}
    forms = model_forms(op.trace, op.options, shapes, float_dtype(dtype, "--dtype"))
    setting = Setting(op.trace, op.options, forms)
    asked = None if wrt is None else wrt.replace(",", " ").split()
    plans = plan_passes(setting, planner, op._wanted(setting, asked))
    report = plan_report.describe(setting, plans, source)
    if picture:
        with replacing(picture) as file:
            file.write(draw(plan_report.heading(report), plans))
    if as_json:
        print_json(report)
    else:
        print("\n".join(plan_report.lines(report)))
