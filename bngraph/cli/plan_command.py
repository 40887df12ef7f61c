"""`bngraph plan`."""

from pathlib import Path
from typing import Annotated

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


def plan(
    rule: RuleArgument,
    shape: Annotated[str, typer.Option("--shape", help="The first input's, as in 128,256,56,56.")],
    dtype: Annotated[str, typer.Option("--dtype", help="Of the full-size inputs.")] = "float32",
    device: Annotated[str, typer.Option("--device", help=f"{', '.join(DEVICES)}.")] = "h100",
    wrt: Annotated[
        str | None, typer.Option("--wrt", help="Only these gradients, as in scale,bias.")
    ] = None,
    source: Annotated[bool, typer.Option("--source", help="Print the CUDA source too.")] = False,
    picture: Annotated[
        Path | None, typer.Option("--picture", metavar="F.svg", help="Draw the fused groups.")
    ] = None,
    mode: ModeOption = None,
    assignments: SetOption = None,
    layout: LayoutOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show the kernels of a rule's forward and backward, and the bytes that they move."""
    from bngraph.backends.cuda.planner.dry_run import input_forms, plan_passes
    from bngraph.cli import plan_report
    from bngraph.cli.plan_picture import draw
    from bngraph.op import Op
    from bngraph.schedule.setting import Setting
    from bngraph.support.files import replacing

    if device.lower() not in DEVICES:
        raise OptionError(f"--device is one of {', '.join(DEVICES)}, not {device!r}")
    if picture and picture.suffix.lower() != ".svg":
        raise OptionError(f"--picture writes SVG: give it a name that ends in .svg, not {picture}")
    loaded = load_rule(rule)
    op = Op(loaded, read_options(loaded, mode, assignments, layout))
    shapes = {op.trace.signature.first.name: read_shape(shape)}
    forms = input_forms(op.trace, op.options, shapes, float_dtype(dtype, "--dtype"))
    setting = Setting(op.trace, op.options, forms)
    asked = None if wrt is None else wrt.replace(",", " ").split()
    plans = plan_passes(setting, DEVICES[device.lower()], op._wanted(setting, asked))
    report = plan_report.describe(setting, plans, source)
    if picture:
        with replacing(picture) as file:
            file.write(draw(plan_report.heading(report), plans))
    if as_json:
        print_json(report)
    else:
        print("\n".join(plan_report.lines(report)))
