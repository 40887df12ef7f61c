"""Splits C++ text, with the headers that it includes, into declarations."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from bngraph.codegen.names import identifiers_in
from bngraph.errors import OptionError
from bngraph.targets.paddle import read_text

_NOT_CODE = re.compile(
    r"""
    //(?:\\\n|[^\n])* | /\*.*?\*/            # comments
    | "(?:\\.|[^"\\\n])*" | '(?:\\.|[^'\\\n])'  # literals
    | ^[ \t]*\#\s*(?P<directive>\w*)[ \t]*(?P<rest>(?:\\\n|[^\n])*)
    """,
    re.DOTALL | re.MULTILINE | re.VERBOSE,
)
_STRUCTURE = re.compile(r"(?:\binline\s+)?\bnamespace\s*([\w:]*)\s*\{|[{};]")
# The checkout's headers that the recorder replaces: all but the rules and their helpers.
_PADDLES_OWN = re.compile(r"paddle/(?!fluid/prim)|paddle/.*/(backend|base|type|generated\w*)/")
_PRIMITIVES = ("primitive.h", "manual_primitive.h", "prim_manual_api.h")

DeclarationKind = Literal["function", "prototype", "variable", "type", "macro", "unnamed"]


@dataclass(frozen=True, eq=False)
class CppDeclaration:
    kind: DeclarationKind
    names: frozenset[str]
    code: str
    start: int
    end: int
    namespaces: tuple[str, ...] = ()


def code_only(text: str) -> str:
    """With blanks for comments, literals and directives."""
    return _NOT_CODE.sub(lambda found: re.sub(r"[^\n]", " ", found[0]), text)


def directives(text: str) -> list[re.Match[str]]:
    return [found for found in _NOT_CODE.finditer(text) if found["directive"]]


def with_headers(path: Path, seen: set[Path]) -> str:
    """The file with its own headers in place, each once, and without the other includes."""
    seen.add(path.resolve())
    text, file = read_text(path).replace("\r\n", "\n"), json.dumps(str(path), ensure_ascii=False)

    def expanded(found: re.Match[str]) -> str:
        if found["directive"] != "include":
            return "" if re.match(r"\s*#\s*pragma\s+once", found[0]) else found[0]
        header = _header(path, found["rest"])
        if header is None or header.resolve() in seen:
            return ""
        line = text.count("\n", 0, found.end()) + 2
        return f"{with_headers(header, seen)}\n#line {line} {file}"

    return f"#line 1 {file}\n{_NOT_CODE.sub(expanded, text)}"


def _header(path: Path, quoted: str) -> Path | None:
    name = found[1] if (found := re.match(r'"([^"]+)"', quoted)) else ""
    if not name or _PADDLES_OWN.match(name):
        return None
    if name.startswith("paddle/") and Path(name).name in _PRIMITIVES:
        return None
    # A file that was copied out of its checkout may have its helpers beside it.
    places = [*(folder / name for folder in path.resolve().parents), path.parent / Path(name).name]
    return next((each for each in places if each.is_file()), None)


def conditional_spans(text: str) -> Iterator[tuple[int, int]]:
    """From each `#if` that is no include guard to its `#endif`."""
    starts: list[int | None] = []
    for found in directives(text):
        if found["directive"].startswith("if"):
            is_guard = re.compile(
                r"\s*#\s*ifndef\s+(\w+)[ \t]*(//.*)?\s*#\s*define\s+\1[ \t]*(//.*)?\n"
            ).match(text, found.start())
            starts.append(None if is_guard else found.start())
        elif found["directive"].startswith("el") and starts and starts[-1] is None:
            starts[-1] = found.start()
        elif found["directive"] == "endif" and starts and (start := starts.pop()) is not None:
            yield start, found.end()


def declarations(text: str) -> Iterator[CppDeclaration]:
    """The macros, and what lies outside any function or class."""
    for found in directives(text):
        if found["directive"] in ("define", "undef") and (name := re.match(r"\w+", found["rest"])):
            body = code_only(found["rest"])
            yield CppDeclaration("macro", frozenset([name[0]]), body, *found.span())
    code, start, depth, namespaces = code_only(text), 0, 0, list[str]()
    for mark in _STRUCTURE.finditer(code):
        if depth == 0 and mark[0] not in ("{", ";"):
            namespaces = namespaces[:-1] if mark[0] == "}" else [*namespaces, mark[1]]
            start = mark.end()
            continue
        depth += mark[0].endswith("{") - (mark[0] == "}")
        goes_on = mark[0] == "}" and re.match(r"\s*[;,)({]", code[mark.end() : mark.end() + 80])
        if depth == 0 and not goes_on:
            own, start = code[start : mark.end()].lstrip(), mark.end()
            scope = tuple(re.findall(r"\w+", " ".join(namespaces)))
            yield CppDeclaration(*_classified(own), own, start - len(own), start, scope)
    if depth:
        raise OptionError("the C++ file ends inside a pair of braces: it is incomplete")


def _classified(code: str) -> tuple[DeclarationKind, frozenset[str]]:
    head = re.sub(r"\[\[.*?\]\]|__attribute__\s*\(\(.*?\)\)", "", code.partition("{")[0])
    if re.search(r"\boperator\b", head):
        return "unnamed", frozenset()
    while (plainer := re.sub(r"<[^<>]*>", " ", head)) != head:
        head = plainer
    head = head.strip().removeprefix("template").strip()
    if head.startswith("enum"):
        return "type", frozenset(identifiers_in(code)) - {"enum", "class", "int"}
    if found := re.match(r"(?:class|struct|union)\s+(\w+)", head):
        return "type" if "{" in code else "prototype", frozenset([found[1]])
    if head.startswith("using namespace"):
        return "unnamed", frozenset()
    found = re.search(r"(\w+)\s*([(=;,\[]|$)", head)
    if not found:
        return "unnamed", frozenset()
    if re.match(r"(using|typedef|namespace)\b", head):
        return "type", frozenset([found[1]])
    # Only a variable has a number in its parentheses.
    if found[2] == "(" and not re.match(r"\s*[-\d]", head[found.end() :]):
        return "function" if "{" in code else "prototype", frozenset([found[1]])
    return "variable", frozenset([found[1], *re.findall(r",\s*(\w+)\s*[=,;]", head)])
