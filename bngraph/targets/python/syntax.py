"""Python's literals, statements and docstrings, as text."""

import math
import re
from collections.abc import Iterable, Sequence
from numbers import Integral

from bngraph.codegen.blocks import Block, Statement
from bngraph.codegen.conditions import Logic
from bngraph.codegen.names import prose
from bngraph.codegen.printing import literal
from bngraph.codegen.wrapping import PYTHON_WIDTH, indented
from bngraph.graph.signature import SwitchValue

INDENT = "    "
TEXT_WIDTH = PYTHON_WIDTH - 2 * len(INDENT)


def value_text(value: object) -> str:
    if isinstance(value, str):
        return '"{}"'.format(value.encode("unicode_escape").decode().replace('"', '\\"'))
    if isinstance(value, tuple | list):
        return tuple_text(map(value_text, value))
    if isinstance(value, Integral) and not isinstance(value, bool):
        return str(int(value))
    if isinstance(value, float) and not math.isfinite(value):
        return {"inf": "math.inf", "-inf": "-math.inf"}.get(repr(value), "math.nan")
    if isinstance(value, float) and not value.is_integer():
        return literal(value)
    return repr(value)


def tuple_text(items: Iterable[str]) -> str:
    listed = list(items)
    if len(listed) == 1 and listed[0].startswith("*range("):
        return f"tuple({listed[0][1:]})"
    return f"({', '.join(listed)}{',' * (len(listed) == 1)})"


def bare_tuple(items: Sequence[str]) -> str:
    """A tuple where it needs brackets only if it has one item."""
    return ", ".join(items) if len(items) > 1 else tuple_text(items)


def dict_text(pairs: Iterable[tuple[str, str]]) -> str:
    return "{{{}}}".format(", ".join(f'"{key}": {value}' for key, value in pairs))


def _among(name: str, values: Sequence[SwitchValue]) -> str:
    if len(values) == 1:
        return f"{name} == {value_text(values[0])}"
    return f"{name} in {tuple_text(map(value_text, values))}"


LOGIC = Logic(" and ", " or ", "not ", _among)


def conditional(test: str, if_true: str, if_false: str) -> str:
    return f"{if_true} if {test} else {if_false}"


def render(block: Block) -> list[str]:
    lines = []
    for item in block:
        if isinstance(item, Statement):
            lines.append(f"{item.name} = {item.text}" if item.name else item.text)
            continue
        for position, (test, body) in enumerate(item.cases):
            lines.append(f"{'elif' if position else 'if'} {test}:" if test else "else:")
            lines += indented(render(body))
    return lines


def guarded(test: str, lines: Sequence[str]) -> list[str]:
    return [f"if {test}:", *indented(lines)] if test else list(lines)


def refusal(test: str, message: str) -> list[str]:
    """A long message is cut into pieces that fit on a line each."""
    if len(value_text(message)) <= TEXT_WIDTH - len(INDENT):
        return guarded(test, [f"raise ValueError({value_text(message)})"])
    pieces = map(value_text, re.findall(r"(?s).{1,72}(?:\s|\Z)|.{72}", message))
    return guarded(test, ["raise ValueError(", *indented(pieces), ")"])


def docstring(*paragraphs: str | list[str]) -> list[str]:
    lines = prose(paragraphs, TEXT_WIDTH - 2)
    lines = [line.replace("\\", "\\\\").replace('"""', r"\"\"\"") for line in lines]
    if len(lines) == 1 and not lines[0].endswith('"'):
        return [f'"""{lines[0]}"""']
    return [f'"""{lines[0]}', *lines[1:], '"""']


def sections(*parts: Sequence[str], gap: int = 1) -> list[str]:
    """The parts that have any lines, with blank lines between them."""
    lines: list[str] = []
    for part in filter(None, parts):
        lines += [""] * (gap * bool(lines)) + list(part)
    return lines


def function(name: str, parameters: Iterable[str], *body: Sequence[str]) -> list[str]:
    return [
        f"def {name}({', '.join(parameters)}):",
        *indented(line for part in body for line in part),
    ]
