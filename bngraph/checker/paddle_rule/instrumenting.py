"""Rewrites a rule's text so that the recorder can follow its numbers."""

import re
from collections.abc import Iterable

from bngraph.checker.paddle_rule.declarations import code_only

# `int64_t`, `float` and `double` are macros of recorder.h.
_INTEGER = (
    r"(?:(?:unsigned|signed|long|short|int)\b\s*)+(?<=\w)|size_t|ptrdiff_t|u?int32_t|uint64_t"
)
_REWRITTEN = {
    rf"\b(?:std::)?({_INTEGER})\b(?!\s*(?:char|double|long|int)\b)": r"recorder::Number<\1>",
    r"\bauto(?=\s+\w+\s*=\s*-?\d+\s*;)": "recorder::Number<int>",
    r"\bauto(?=\s+\w+\s*=\s*-?\d+\.\d*\s*;)": "double",
    # So that reading one that was never set is noticed.
    r"\bbool(?=\s+\w+\s*;)": "recorder::Number<bool>",
    r"\bstd::(max|min|abs|isinf|sqrt|accumulate)(?=\s*\((?!\s*\{))": r"recorder::followed::\1",
}


def _replaced(text: str, edits: Iterable[tuple[int, int, str]]) -> str:
    pieces, done = [], 0
    for start, end, new in sorted(edits):
        pieces += [text[done:start], new]
        done = end
    return "".join([*pieces, text[done:]])


def with_numbers(text: str) -> str:
    code = code_only(text)
    matches = ((e, new) for old, new in _REWRITTEN.items() for e in re.finditer(old, code))
    return _replaced(text, ((*found.span(), found.expand(new)) for found, new in matches))


def with_arms(text: str) -> str:
    """Puts `Arm() =` before both results of each conditional expression."""
    places, unclosed = [], 0
    for mark in re.finditer(r"::|[?:]", code_only(text)):
        if mark[0] == "?" or (mark[0] == ":" and unclosed):
            unclosed += 1 if mark[0] == "?" else -1
            places.append(mark.end())
    return _replaced(text, ((place, place, " recorder::Arm() =") for place in places))
