"""Finds one composite rule in a C++ file, which may be as large as Paddle's own header."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from bngraph.codegen.names import identifiers_in, listing
from bngraph.errors import OptionError
from bngraph.targets.paddle import read_text
from bngraph.targets.paddle.schema.entry import Entry, Parameter

_NOT_CODE = re.compile(
    r"""
    //(?:\\\n|[^\n])* | /\*.*?\*/            # comments
    | "(?:\\.|[^"\\\n])*" | '(?:\\.|[^'\\\n])'  # literals
    | ^[ \t]*\#(?:\\\n|[^\n])*                # directives
    """,
    re.DOTALL | re.MULTILINE | re.VERBOSE,
)
_STRUCTURE = re.compile(r"\bnamespace\s*[\w:]*\s*\{|[{};]")
_DECLARED = re.compile(r"(?:class|struct|enum|using)\s+(\w+)|(\w+)\s*[(=;{\[]")
_KEPT_DIRECTIVE = re.compile(r"^[ \t]*#\s*define\b(?:\\\n|[^\n])*", re.MULTILINE)
_TYPES = {
    r"vector<Tensor>": "Tensor[]",
    r"\bTensor\b": "Tensor",
    r"\bstring\b": "str",
    r"\bIntArray\b": "IntArray",
    r"\bScalar\b": "Scalar",
    r"vector<int(64_t)?>": "int[]",
    r"\bbool\b": "bool",
    r"\b(int|int64_t|int32_t|long|size_t)\b": "int",
    r"\b(float|double)\b": "float",
}


@dataclass(frozen=True)
class CppFunction:
    """`text` has the function and what it uses from its file. `entry` has its parameters."""

    name: str
    text: str
    entry: Entry
    # The parameters that its body mentions.
    used: frozenset[str]
    is_prim: bool


@dataclass(frozen=True)
class _Declaration:
    name: str
    code: str
    # As it is written, after a directive that says where.
    text: str


def find_function(path: Path, name: str | None) -> CppFunction:
    text = read_text(path).replace("\r\n", "\n")
    declarations = list(_declarations(path, text))
    rules = {
        each.name: each
        for each in declarations
        if re.match(r"template\b[^(]*\bvoid\b[^;]*\{", each.code)
    }
    grads = [each for each in rules if each.endswith("_grad")] or list(rules)
    if name is None and len(grads) == 1:
        name = grads[0]
    if name is None or name not in rules:
        wanted = (
            f"has no `template <typename T> void {name}`"
            if name
            else f"needs a name, as in {path}:NAME"
        )
        raise OptionError(f"{path} {wanted}; its rules: {listing(grads[:8] or ['none'])}")
    headers = {each: read_text(each).replace("\r\n", "\n") for each in _headers(path, text)}
    helpers = [each for header in headers.items() for each in _declarations(*header)]
    # What a header only declares, such as `set_output`, is Paddle's to define.
    declarations[:0] = [each for each in helpers if not re.search(r"\)\s*;$", each.code)]
    needed = _needed(declarations, name)
    parts = [line for each in (*headers.values(), text) for line in _KEPT_DIRECTIVE.findall(each)]
    parts += [each.text for each in declarations if each.name in needed]
    head, _, body = rules[name].code.partition("{")
    is_prim = bool(re.search(r"(namespace |paddle::)prim\b", text))
    return CppFunction(
        name, "\n".join(parts), _read_entry(name, head), frozenset(identifiers_in(body)), is_prim
    )


def code_only(text: str) -> str:
    """With blanks for comments, literals and directives."""
    return _NOT_CODE.sub(lambda found: re.sub(r"[^\n]", " ", found[0]), text)


def _headers(path: Path, text: str) -> Iterator[Path]:
    """The included files that lie beside this one, and the helpers of the checkout it is in."""
    for name in re.findall(r'^[ \t]*#\s*include\s*"([^"]+)"', text, re.MULTILINE):
        folders = path.resolve().parents if name.endswith("/decomp_utils.h") else [path.parent]
        yield from [each / name for each in folders if (each / name).is_file()][:1]


def _declarations(path: Path, text: str) -> Iterator[_Declaration]:
    """Those outside any function or class, whatever their namespace."""
    code, file = code_only(text), json.dumps(str(path), ensure_ascii=False)
    start = depth = 0
    for mark in _STRUCTURE.finditer(code):
        if depth == 0 and mark[0] not in ("{", ";"):
            start = mark.end()
            continue
        depth += mark[0].endswith("{") - (mark[0] == "}")
        if depth == 0 and not (
            mark[0] == "}" and re.match(r"\s*[;,)]", code[mark.end() : mark.end() + 80])
        ):
            own = code[start : mark.end()].lstrip()
            if found := _DECLARED.search(re.sub(r"^template\s*<[^>]*>", "", own)):
                begin = mark.end() - len(own)
                line = text.count("\n", 0, begin) + 1
                written = f"#line {line} {file}\n{text[begin : mark.end()]}"
                yield _Declaration(found[1] or found[2], own, written)
            start = mark.end()
    if depth:
        raise OptionError("the C++ file ends inside a pair of braces: it is incomplete")


def _needed(declarations: list[_Declaration], name: str) -> set[str]:
    needed = {name}
    # A declaration comes before its uses. Aliases for Paddle's own types are provided already.
    for each in reversed(declarations):
        if each.name in needed:
            needed |= identifiers_in(each.code)
    return needed - {
        "Tensor",
        "IntArray",
        "Scalar",
        "DataType",
        "DataLayout",
        "namespace",
        "paddle",
        "phi",
    }


def _read_entry(name: str, head: str) -> Entry:
    arguments, outputs, optional = list[Parameter](), list[str](), list[str]()
    for text in head[head.index("(") + 1 : head.rindex(")")].split(","):
        named = re.fullmatch(
            r"(?s)(.*\W)(\w+)", text.partition("=")[0].replace(" UNUSED", "").strip()
        )
        kind, own = named.groups() if named else ("", "")
        found = next((ours for pattern, ours in _TYPES.items() if re.search(pattern, kind)), None)
        if found is None or found == "Tensor[]" or (outputs and "*" not in kind):
            raise OptionError(
                f"cannot call {name} with the parameter `{' '.join(text.split())}`: a rule takes "
                "named tensors and attributes, and then one `Tensor*` for each gradient"
            )
        if "*" in kind:
            outputs.append(own)
        else:
            arguments.append(Parameter(found, own))
            optional += [own] * ("optional" in kind)
    if not outputs:
        raise OptionError(f"{name} has no `Tensor*` parameter, so it gives no gradient")
    return Entry(name, None, tuple(arguments), tuple(outputs), tuple(optional))
