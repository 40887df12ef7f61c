"""Breaks long lines of Python and C++."""

import re
from collections.abc import Iterator
from itertools import pairwise

PYTHON_WIDTH = 100
CPP_WIDTH = 80

_TOKEN = re.compile(
    r'"(?:\\.|[^"\\])*"|[(\[{]|[)\]}]|, | (?:[-+*/|&?:<>]|[=!<>]=|\|\||&&|\*\*|or|and)(?= )'
)
_LOOSEST_FIRST = (
    ",",
    "?",
    ":",
    "or",
    "||",
    "and",
    "&&",
    "== != < > <= >=",
    "|",
    "&",
    "+ -",
    "* /",
    "**",
)
_RANK = {sign: rank for rank, signs in enumerate(_LOOSEST_FIRST) for sign in signs.split()}
_KEYWORD = re.compile(r"return |(?:el)?if |[\w, ]+ \|?= ")


def _tokens(text: str) -> Iterator[tuple[re.Match[str], int]]:
    """Brackets, commas and operators outside strings, each with the depth round it."""
    depth = 0
    for token in _TOKEN.finditer(text):
        depth -= token[0] in ")]}"
        if not token[0].startswith('"'):
            yield token, depth
        depth += token[0] in "([{"


def _separators(text: str) -> list[re.Match[str]]:
    """The loosest commas or operators that no bracket encloses."""
    found = [token for token, depth in _tokens(text) if not depth and token[0].strip() in _RANK]
    loosest = min((_RANK[token[0].strip()] for token in found), default=0)
    return [token for token in found if _RANK[token[0].strip()] == loosest]


def wrap_python(line: str) -> list[str]:
    """Follows the usual formatters in the common cases. Comments are left alone."""
    text = line.lstrip()
    if len(line) <= PYTHON_WIDTH or text.startswith("#"):
        return [line]
    indent = " " * (len(line) - len(text))
    keyword = found[0] if (found := _KEYWORD.match(text)) else ""
    value = text.removeprefix(keyword).removesuffix(":")
    colon = text[len(keyword + value) :]
    if keyword and (_separators(value) or not value.endswith((")", "]", "}"))):
        return [f"{indent}{keyword}(", *_python_lines(value, f"{indent}    "), f"{indent}){colon}"]
    return _open_bracket(text, indent)


def _python_lines(text: str, indent: str) -> list[str]:
    if len(indent + text) <= PYTHON_WIDTH:
        return [indent + text]
    separators = _separators(text)
    if not separators:
        return _open_bracket(text, indent)
    if separators[0][0] == ", ":
        return _one_per_line(text, indent)
    cuts = [0, *(separator.start() for separator in separators), len(text)]
    pieces = (text[start:end].strip() for start, end in pairwise(cuts))
    return [line for piece in pieces for line in _python_lines(piece, indent)]


def _one_per_line(items: str, indent: str) -> list[str]:
    cuts = [0, *(comma.end() for comma in _separators(items)), len(items)]
    pieces = (items[start:end].rstrip(", ") for start, end in pairwise(cuts))
    return [line for piece in pieces for line in _python_lines(f"{piece},", indent)]


def _open_bracket(text: str, indent: str) -> list[str]:
    """Puts the contents of the longest outermost bracket on lines of their own."""
    outer = [token.start() for token, depth in _tokens(text) if not depth and token[0] in "([{}])"]
    pairs = [
        (start, end) for start, end in zip(outer[::2], outer[1::2], strict=False) if end > start + 1
    ]
    if not pairs:
        return [indent + text]
    start, end = max(pairs, key=lambda pair: pair[1] - pair[0])
    inside, deeper = text[start + 1 : end], f"{indent}    "
    is_collection = not re.search(r"[\w)\]]$", text[:start])
    has_commas = any(token[0] == ", " for token in _separators(inside))
    body = (_one_per_line if is_collection and has_commas else _python_lines)(inside, deeper)
    return [indent + text[: start + 1], *body, *_python_lines(text[end:], indent)]


def wrap_cpp(line: str) -> list[str]:
    """Breaks after `=`, a comma or an operator, as far out of the brackets as fits."""
    if len(line) <= CPP_WIDTH or line.lstrip().startswith(("//", "#")):
        return [line]
    indent = " " * (len(line) - len(line.lstrip()) + 4)
    if (head := re.match(r" *[\w:<>& ]+ =(?= )", line)) and len(
        indent + line[head.end() + 1 :]
    ) <= CPP_WIDTH:
        return [head[0], indent + line[head.end() + 1 :]]
    lines = []
    while len(line) > CPP_WIDTH:
        breaks = [
            (depth + (token[0] == "("), _RANK.get(token[0].strip(), len(_RANK)), token.end())
            for token, depth in _tokens(line)
            if token[0] not in "[{}])" and len(indent) + 8 < token.end() < len(line) - 2
        ]
        fitting = [each for each in breaks if each[2] <= CPP_WIDTH]
        finishing = [
            each for each in fitting if len(indent + line[each[2] :].lstrip()) <= CPP_WIDTH
        ]
        if not fitting:
            break
        late = [each for each in fitting if each[2] >= CPP_WIDTH // 2]
        cut = min(finishing or late or fitting, key=lambda each: (each[0], each[1], -each[2]))[2]
        lines.append(line[:cut].rstrip())
        line = indent + line[cut:].lstrip()
    return [*lines, line]
