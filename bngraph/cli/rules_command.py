"""`bngraph rules`."""

from typing import Annotated, Any

import typer
from rich.table import Table

from bngraph.cli.arguments import JsonOption, console, print_json
from bngraph.cli.loading import shipped_rules
from bngraph.graph.definition import Rule


def rules(
    paddle: Annotated[bool, typer.Option("--paddle", help="List Paddle's operators.")] = False,
    as_json: JsonOption = False,
) -> None:
    """List the shipped rules with their inputs and modes."""
    if paddle:
        return _print_coverage(as_json)
    described = [_describe(rule) for rule in shipped_rules().values()]
    if as_json:
        print_json({"rules": described})
        return
    table = Table(show_lines=True)
    table.add_column("rule", no_wrap=True)
    for heading in ("inputs", "modes and floats"):
        table.add_column(heading, overflow="fold")
    for rule in described:
        inputs = [
            f"{each['name']}: {each['axes']}" + f" ({each['role']})" * (each["role"] != "data")
            for each in rule["inputs"]
        ]
        options = [
            f"{name}={'|'.join(map(str, switch['values']))}"
            for name, switch in rule["switches"].items()
        ] + [f"{name}={default}" for name, default in rule["floats"].items()]
        table.add_row(rule["name"], "\n".join(inputs), "\n".join(options))
    console().print(table)


def _print_coverage(as_json: bool) -> None:
    from bngraph.targets.paddle.catalogue import PADDLES_RULES, coverage

    covered = coverage()
    if as_json:
        print_json({"covered": covered, "total": PADDLES_RULES})
        return
    for file, names in covered.items():
        console().print(f"{file}: {len(names)}\n{' '.join(names)}\n", highlight=False)
    print(f"{sum(map(len, covered.values()))} of Paddle's {PADDLES_RULES} composite grad rules")


def _describe(rule: Rule) -> dict[str, Any]:
    signature = rule.signature
    return {
        "name": rule.name,
        "summary": (rule.__doc__ or "").strip().partition("\n")[0],
        "inputs": [
            {"name": each.name, "axes": str(each.pattern), "role": each.role, "init": each.init}
            for each in signature.inputs.values()
        ],
        "switches": {
            name: {"values": list(switch.values), "default": switch.default}
            for name, switch in signature.switches.items()
        },
        "floats": dict(signature.floats),
    }
