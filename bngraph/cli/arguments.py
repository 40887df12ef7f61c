"""The arguments that commands share, and how they are read."""

import ast
import json
import math
from enum import StrEnum
from typing import Annotated, Any

import typer
from rich.console import Console

from bngraph.errors import OptionError
from bngraph.graph.definition import Rule

_MOST_ELEMENTS = 1 << 48


class ModeFlag(StrEnum):
    train = "train"
    eval = "eval"


RuleArgument = Annotated[
    str, typer.Argument(metavar="RULE", help="A shipped rule's name, or FILE.py:NAME.")
]
ModeOption = Annotated[
    ModeFlag | None,
    typer.Option("--mode", case_sensitive=False, help="Short for the `training` switch."),
]
SetOption = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="NAME=VALUE", help="A switch, a float or an axis size."),
]
LayoutOption = Annotated[
    str | None, typer.Option("--layout", help="NCHW, NHWC and the like, or a pattern.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def console() -> Console:
    """Users' names and text are printed as they are, never read as markup."""
    return Console(markup=False, highlight=False, emoji=False)


def print_json(report: object) -> None:
    print(json.dumps(report, indent=2, allow_nan=False))


def split_assignments(flag: str, assignments: list[str] | None) -> dict[str, str]:
    pairs = {}
    for assignment in assignments or []:
        name, equals, value = assignment.partition("=")
        if not equals or not name.strip():
            raise OptionError(f"{flag} takes NAME=VALUE, not {assignment!r}")
        pairs[name.strip()] = value.strip()
    return pairs


def read_options(
    rule: Rule, mode: ModeFlag | None, assignments: list[str] | None, layout: str | None = None
) -> dict[str, Any]:
    """`--mode`, `--set` and `--layout` as the keywords that the Python interface takes."""
    options = {
        name: _read_value(rule, name, text)
        for name, text in split_assignments("--set", assignments).items()
    }
    if mode is not None:
        if "training" not in rule.signature.switches:
            switches = ", ".join(rule.signature.switches) or "none"
            raise OptionError(
                f"--mode sets the switch `training`, which {rule.name} lacks (its switches: "
                f"{switches}): use --set NAME=VALUE"
            )
        if options.setdefault("training", mode is ModeFlag.train) != (mode is ModeFlag.train):
            raise OptionError(f"--mode {mode} contradicts --set training={options['training']}")
    if layout is not None:
        options["layout"] = layout
    return options


def _read_value(rule: Rule, name: str, text: str) -> Any:
    switch = rule.signature.switches.get(name)
    if switch and text in switch.values:
        return text
    truths = {"true": True, "false": False}
    if switch and switch.values == (True, False):
        truths |= {"1": True, "0": False}
    if text.lower() in truths:
        return truths[text.lower()]
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text


def read_shape(text: str) -> tuple[int, ...]:
    lengths = text.strip("()[] ").lower().replace("x", ",").replace(",", " ").split()
    if not lengths or not all(length.isdecimal() for length in lengths):
        raise OptionError(f"--shape takes whole numbers, as in 128,256,56,56, not {text!r}")
    shape = tuple(map(int, lengths))
    if math.prod(filter(None, shape)) > _MOST_ELEMENTS:
        raise OptionError(f"--shape {text} has more elements than any memory holds")
    return shape
