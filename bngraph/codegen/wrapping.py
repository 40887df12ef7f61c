"""Breaks long lines of Python and C++, much as the usual formatters would."""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import pairwise

PYTHON_WIDTH = 100
CPP_WIDTH = 80

_OPERATORS = r"[-+*/|&?:<>]|[=!<>]=|\|\||&&|\*\*|or|and|if|else|not in"
_TOKEN = re.compile(rf'"(?:\\.|[^"\\])*"|[(\[{{}}\])]|, | (?:{_OPERATORS})(?= )|(?<=\))\.')
_LOOSEST_FIRST = (
    *([","], ["?", ":", "if", "else"], ["or", "||"], ["and", "&&"]),
    *(["==", "!=", "<", ">", "<=", ">=", "not in"], ["|"], ["&"]),
    *(["+", "-"], ["*", "/"], ["**"], ["."]),
)
_RANK = {sign: rank for rank, signs in enumerate(_LOOSEST_FIRST) for sign in signs}
_PYTHON_HEAD = re.compile(r'return |(?:el)?if |[\w, .*\[\]"]+ = ')
_CPP_HEAD = re.compile(r"(?:[\w:<>&\[\] ]|\(\))+ = |return ")


def _outer_tokens(text: str) -> Iterator[re.Match[str]]:
    """The outermost brackets, and the commas and operators that no bracket or string encloses."""
    depth = 0
    for token in _TOKEN.finditer(text):
        depth -= token[0] in ")]}"
        if depth == 0 and not token[0].startswith('"'):
            yield token
        depth += token[0] in "([{"


def _pieces(text: str, breaks_before: bool) -> tuple[str, list[str]]:
    """The loosest separator, and `text` cut at it. A comma always ends its piece."""
    found = [token for token in _outer_tokens(text) if token[0].strip() in _RANK]
    loosest = min((_RANK[token[0].strip()] for token in found), default=None)
    chosen = [token for token in found if _RANK[token[0].strip()] == loosest]
    sign = chosen[0][0].strip() if chosen else ""
    is_leading = sign in ("?", ".") or (breaks_before and sign != ",")
    cuts = [0, *(token.start() if is_leading else token.end() for token in chosen), len(text)]
    return sign, [text[start:end].strip() for start, end in pairwise(cuts)]


def _longest_bracket(text: str) -> tuple[str, str, str] | None:
    """`text` up to the bracket's contents, those contents, and the rest."""
    marks = [token.start() for token in _outer_tokens(text) if token[0] in "([{}])"]
    pairs = zip(marks[::2], marks[1::2], strict=False)
    start, end = max(pairs, key=lambda pair: pair[1] - pair[0], default=(0, 0))
    return (text[: start + 1], text[start + 1 : end], text[end:]) if end > start + 1 else None


def indented(lines: Iterable[str], by: int = 4) -> list[str]:
    return [" " * by + line if line else line for line in lines]


def wrap_python(line: str) -> list[str]:
    """Comments are left alone."""
    text = line.lstrip()
    indent = len(line) - len(text)
    room = PYTHON_WIDTH - indent
    if len(text) <= room or text.startswith("#"):
        return [line]
    head = found[0] if (found := _PYTHON_HEAD.match(text)) else ""
    value = text.removeprefix(head).removesuffix(":")
    options = [_open_bracket(text, room)]
    if head:
        bracketed = [
            f"{head}(",
            *indented(_python_lines(value, room - 4)),
            f"){text[len(head + value) :]}",
        ]
        options.insert(_ends_in_a_bracket(value), bracketed)
    return indented(min(options, key=lambda lines: _overflow(lines, room)), indent)


def _ends_in_a_bracket(value: str) -> bool:
    """Whether it is better to open that bracket than to add another round the whole."""
    sign, pieces = _pieces(value, breaks_before=True)
    parts = _longest_bracket(value)
    is_simple = sign in ("", ".") or (len(pieces) == 2 and sign in "+-*/")
    return is_simple and parts is not None and (len(parts[2]) == 1 or sign in ("", "."))


def _python_lines(text: str, room: int) -> list[str]:
    if len(text) <= room:
        return [text]
    sign, pieces = _pieces(text.removesuffix(","), breaks_before=True)
    if sign == ",":
        return _one_per_line(text, room)
    if not sign or (sign == "." and not _overflow(_open_bracket(text, room), room)):
        return _open_bracket(text, room)
    pieces[-1] += "," * text.endswith(",")
    return [line for piece in pieces for line in _python_lines(piece, room)]


def _one_per_line(items: str, room: int) -> list[str]:
    pieces = _pieces(items, breaks_before=True)[1]
    return [line for piece in pieces for line in _python_lines(f"{piece.rstrip(',')},", room)]


def _open_bracket(text: str, room: int) -> list[str]:
    if not (parts := _longest_bracket(text)):
        return [text]
    before, inside, after = parts
    is_collection = not re.search(r"[\w)\]].$", before) and _pieces(inside, True)[0] == ","
    body = (_one_per_line if is_collection else _python_lines)(inside, room - 4)
    return [before, *indented(body), after]


def _overflow(lines: list[str], room: int) -> int:
    return sum(max(0, len(line) - room) for line in lines)


def wrap_cpp(line: str) -> list[str]:
    text = line.lstrip()
    indent = len(line) - len(text)
    room = CPP_WIDTH - indent
    if len(text) <= room or text.startswith(("//", "#")):
        return [line]
    if found := _CPP_HEAD.match(text):
        lines = _after(found[0], text[found.end() :], "", room, may_break=found[0] != "return ")
    else:
        lines = _cpp_lines(text, "", room)
    return indented(lines, indent)


def _after(head: str, text: str, tail: str, room: int, may_break: bool = True) -> list[str]:
    """`text` lined up after `head`, or on lines of its own if that is shorter."""
    first, *others = _cpp_lines(text, tail, room - len(head))
    options = [[head + first, *indented(others, len(head))]]
    if may_break:
        below = [head.rstrip(), *indented(_cpp_lines(text, tail, room - 4))]
        options.insert(0 if head.endswith("= ") else 1, below)
    return min(options, key=lambda lines: (_overflow(lines, room), len(lines)))


@lru_cache(maxsize=4096)
def _cpp_lines(text: str, tail: str, room: int) -> list[str]:
    """`tail` has the closing brackets that must follow on the last line."""
    if len(text + tail) <= room:
        return [text + tail]
    sign, pieces = _pieces(text, breaks_before=False)
    if sign in ("", "."):
        parts = _longest_bracket(text)
        return _after(parts[0], parts[1], parts[2] + tail, room) if parts else [text + tail]
    lines: list[str] = []
    for position, piece in enumerate(pieces):
        own = tail if position == len(pieces) - 1 else ""
        if position and sign == "?":
            lines += indented(_after(piece[:2], piece[2:], own, room - 4, may_break=False))
        elif (
            lines
            and sign != ","
            and len(f"{lines[-1]} {piece}{own}") <= room
            and lines[-1][0] != " "
        ):
            lines[-1] += f" {piece}{own}"
        else:
            lines += _cpp_lines(piece, own, room)
    return lines
