"""Finds one composite rule in a C++ file, which may be as large as Paddle's own header."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from bngraph.checker.paddle_rule.declarations import (
    CppDeclaration,
    code_only,
    conditional_spans,
    declarations,
    directives,
    with_headers,
)
from bngraph.codegen.names import identifiers_in, listing
from bngraph.errors import OptionError
from bngraph.targets.paddle import read_text
from bngraph.targets.paddle.schema.entry import Entry, Parameter

__all__ = ["CppFunction", "code_only", "find_function"]

# The text is compiled inside another namespace, where these stand for Paddle's. They are inline,
# so that a rule that is yet to be pasted into them sees its headers' helpers.
_NAMESPACES = """\
namespace common { using namespace ::common; }
namespace phi { using namespace ::phi; }
inline namespace paddle {
using namespace ::paddle;
inline namespace primitive { using namespace ::rules::pir; inline namespace details {} }
inline namespace prim { using namespace ::rules::prim; }
}"""
_PROVIDED_ALIAS = re.compile(
    r"using\s+(Tensor|IntArray|Scalar|DataType|DataLayout|DDim|Place)\s*=[\s\w:]*::\1"
)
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
    # Its body and the macros, without comments and literals.
    body: str
    is_prim: bool
    # The function and what it uses, and whether an `#if` has a say in any of that.
    parts: Sequence[CppDeclaration]
    is_conditional: bool

    @property
    def used(self) -> frozenset[str]:
        return frozenset(identifiers_in(self.body))


def find_function(path: Path, name: str | None) -> CppFunction:
    own = read_text(path).replace("\r\n", "\n")
    name, rule = _chosen(path, name, own)
    text = _with_flags(with_headers(path, set()))
    listed = list(declarations(text))
    parts, spans = _needed(listed, name), list(conditional_spans(text))
    scope = "".join(f"{each}::" for each in rule.namespaces)
    macros = [each for each in listed if each.kind == "macro"]
    lines = [
        _NAMESPACES,
        _without(text, [each for each in listed if each.kind != "macro" and each not in parts]),
        *[f"using {scope}{name};"] * bool(scope),
        *(f"#undef {macro}" for each in macros for macro in each.names),
    ]
    head, _, body = rule.code.partition("{")
    system = {"prim", "primitive"} & set(rule.namespaces)
    return CppFunction(
        name,
        "\n".join(lines),
        _read_entry(name, head),
        "\n".join([body, *(each.code for each in macros if each in parts)]),
        "prim" in system if system else bool(re.search(r"paddle::prim\b", own)),
        parts,
        any(each.start < end and start < each.end for each in parts for start, end in spans),
    )


def _chosen(path: Path, name: str | None, text: str) -> tuple[str, CppDeclaration]:
    rules: dict[str, list[CppDeclaration]] = {}
    for each in declarations(text):
        if each.kind == "function" and re.match(r"template\s*<\s*\w[^(]*\bvoid\b", each.code):
            rules.setdefault(min(each.names), []).append(each)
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
    if len({each.namespaces for each in rules[name]}) > 1:
        raise OptionError(f"{path} defines {name} in several namespaces: rename all but one")
    return name, rules[name][-1]


def _with_flags(text: str) -> str:
    """Paddle's flags become variables, which stop a proof."""
    return re.sub(
        r"^[ \t]*\w*DECLARE_(bool|int32|int64|double)\((\w+)\)",
        lambda found: f"static {re.sub(r'[0-9]+', '', found[1])} FLAGS_{found[2]} = 0",
        text,
        flags=re.MULTILINE,
    )


def _needed(listed: Sequence[CppDeclaration], name: str) -> list[CppDeclaration]:
    """What is named, directly or not, and what takes effect without being named."""
    listed = [each for each in listed if not _PROVIDED_ALIAS.match(each.code)]
    defined = {name for each in listed if each.kind != "prototype" for name in each.names}
    namespaces = {"std", "backend", *(part for each in listed for part in each.namespaces)}
    macros = {name for each in listed if each.kind == "macro" for name in each.names}
    mentioned, called, needed = {name}, {name}, list[CppDeclaration]()

    def is_needed(each: CppDeclaration) -> bool:
        if each.kind == "unnamed":
            opened = re.match(r"using\s+namespace\b[\s\w:]*?(\w+)\s*;", each.code)
            return not opened or opened[1] in namespaces
        # What is only declared, such as `set_output`, is Paddle's to define.
        if not each.names <= defined:
            return False
        # One of the file's own macros is expanded here, and may declare anything.
        if each.kind != "macro" and each.names <= macros:
            return True
        # A parameter may have the name of another rule, as `scale_grad` does.
        is_template = each.kind in ("function", "prototype") and each.code.startswith("template")
        return not each.names.isdisjoint(called if is_template else mentioned)

    while found := [each for each in listed if each not in needed and is_needed(each)]:
        needed += found
        for each in found:
            mentioned |= identifiers_in(each.code)
            called |= set(re.findall(r"(\w+)\s*[<(]", each.code))
    return needed


def _without(text: str, dropped: Sequence[CppDeclaration]) -> str:
    """Every line keeps its number, and every directive its place."""
    pieces, end = [], 0
    for each in dropped:
        own, done = text[each.start : each.end], 0
        pieces.append(text[end : each.start])
        for found in directives(own):
            pieces += ["\n" * own.count("\n", done, found.start()), found[0]]
            done = found.end()
        pieces.append("\n" * own.count("\n", done))
        end = each.end
    return "".join([*pieces, text[end:]])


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
