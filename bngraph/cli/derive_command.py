"""`bngraph derive`."""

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
)
from bngraph.cli.loading import load_rule

if TYPE_CHECKING:
    from bngraph.autodiff.derivation import DerivedMode


def derive(
    rule: RuleArgument,
    steps: Annotated[bool, typer.Option("--steps", help="Show how it was reached.")] = False,
    jvp: Annotated[bool, typer.Option("--jvp", help="Forward mode, not the backward.")] = False,
    order: Annotated[int, typer.Option("--order", help="1, or 2 to differentiate twice.")] = 1,
    latex: Annotated[bool, typer.Option("--latex", help="Print LaTeX.")] = False,
    mode: ModeOption = None,
    assignments: SetOption = None,
    layout: LayoutOption = None,
    as_json: JsonOption = False,
) -> None:
    """Print a rule's forward and its simplified, proved backward, for each mode."""
    from bngraph.autodiff.derivation import derive_modes
    from bngraph.autodiff.pages import as_latex, as_text

    loaded = load_rule(rule)
    modes = derive_modes(loaded, read_options(loaded, mode, assignments, layout), jvp, order)
    if as_json:
        print_json({"rule": loaded.name, "modes": [_as_data(each, steps, latex) for each in modes]})
        return
    pages = [
        each.page(steps, [f"It needs from the forward: {', '.join(_saved(each)) or 'nothing'}."])
        for each in modes
    ]
    print(as_latex(pages) if latex else as_text(pages))


def _saved(mode: "DerivedMode") -> list[str]:
    from bngraph.graph.formulas import formula
    from bngraph.schedule.saving import choose_saved

    trace, derivative = mode.trace, mode.derivative
    cut = choose_saved(derivative.results.values(), trace)
    return [formula(node, derivative.labels, trace.signature.axes) for node in cut]


def _as_data(mode: "DerivedMode", steps: bool, latex: bool) -> dict[str, Any]:
    from bngraph.autodiff.pages import as_latex, text_lines

    page = mode.page(steps)
    data = {
        "switches": mode.switches,
        "settings": mode.settings,
        "formulas": mode.formulas,
        "results": mode.derivative.names,
        "reductions": mode.reductions,
        "passes": mode.passes,
        "saved": _saved(mode),
        "proved": mode.proved,
        "status": mode.derivative.status,
    }
    if steps:
        data["steps"] = [
            {"title": block.title, "equations": [" = ".join(sides) for sides in text_lines(block)]}
            for block in page.blocks[1:-1]
        ]
    if latex:
        data["latex"] = as_latex([page])
    return data
