"""Reads a C file through the real preprocessor, and finds its functions and their parameters."""

import re
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from pycparser import CParser, c_ast
from pycparser.c_parser import ParseError

from bngraph.errors import OptionError

# What the system's headers define, since those are dropped.
_STANDARD_TYPES = {
    "size_t": "uint64", "ssize_t": "int64", "ptrdiff_t": "int64", "intptr_t": "int64",
    **{f"{u}int{bits}_t": f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)},
}  # fmt: skip
_EXTENSIONS = re.compile(
    r"\b__(?:restrict|inline|extension)(?:__)?\b|\b__attribute__\s*\(\((?:[^()]|\([^()]*\))*\)\)"
)
_MARKER = re.compile(r'# (\d+) "(.*)"((?: \d)*)$')
_TOKEN = re.compile(r"""^#.*$|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|[{};]""", re.MULTILINE)


class CType(NamedTuple):
    """`kind` is a NumPy dtype's name, or empty for a type that holds no plain number."""

    kind: str
    pointers: int = 0
    is_const: bool = False


def descendants(node: Any) -> Iterator[Any]:
    yield node
    for child in node or ():
        yield from descendants(child)


@dataclass
class CSource:
    """A definition that cannot be parsed is in `functions` as its declaration alone."""

    path: Path
    functions: dict[str, Any] = field(default_factory=dict)
    constants: dict[str, Any] = field(default_factory=dict)
    types: dict[str, CType] = field(default_factory=dict)

    def type_of(self, node: Any) -> CType:
        if isinstance(node, c_ast.PtrDecl | c_ast.ArrayDecl):
            inner = self.type_of(node.type)
            is_flat = not isinstance(node.type, c_ast.ArrayDecl)
            return CType(inner.kind * is_flat, inner.pointers + 1, inner.is_const)
        if isinstance(node, c_ast.Decl | c_ast.Typename | c_ast.TypeDecl | c_ast.Typedef):
            inner = self.type_of(node.type)
            return inner._replace(
                is_const=inner.is_const or (not inner.pointers and "const" in node.quals)
            )
        names = node.names if isinstance(node, c_ast.IdentifierType) else ["struct"]
        if names[0] in self.types:
            return self.types[names[0]]
        plain = {"float": "float32", "double": "float64", "_Bool": "bool"}.get(" ".join(names))
        if plain or not set(names) <= {"signed", "unsigned", "char", "short", "int", "long"}:
            return CType(plain or "")
        bits = next(
            (n for word, n in (("char", 8), ("short", 16), ("long", 64)) if word in names), 32
        )
        return CType(f"{'u' * ('unsigned' in names)}int{bits}")

    def parameters(self, name: str) -> dict[str, CType]:
        function = self.functions[name]
        listed = getattr(function, "decl", function).type.args
        return {
            p.name: self.type_of(p)
            for p in (listed.params if listed else ())
            if getattr(p, "name", None)
        }

    @property
    def integers(self) -> set[int]:
        numbers = (
            n
            for f in self.functions.values()
            for n in descendants(f)
            if isinstance(n, c_ast.Constant)
        )
        return {int(each.value) for each in numbers if each.value.isdigit()}

    def may_store(self, function: str, parameter: str) -> bool:
        type = self.parameters(function)[parameter]
        return bool(type.pointers) and not type.is_const and parameter in self._written(function)

    def _written(self, function: str, callers: tuple[str, ...] = ()) -> set[str]:
        """The pointers through which a function stores, directly or by way of others."""

        def base(node: Any) -> str:
            return next((each.name for each in descendants(node) if isinstance(each, c_ast.ID)), "")

        nodes, found = list(descendants(self.functions[function])), set[str]()
        for node in nodes:
            if isinstance(node, c_ast.Assignment) and not isinstance(node.lvalue, c_ast.ID):
                found.add(base(node.lvalue))
            elif isinstance(node, c_ast.FuncCall) and (callee := base(node)) in self.functions:
                written = set() if callee in callers else self._written(callee, (*callers, callee))
                pairs = zip(self.parameters(callee), node.args or (), strict=False)
                found.update(base(given) for name, given in pairs if name in written)
        for node in reversed(nodes):
            if isinstance(node, c_ast.Decl) and node.name in found:
                found.add(base(node.init))
            elif isinstance(node, c_ast.Assignment) and getattr(node.lvalue, "name", None) in found:
                found.add(base(node.rvalue))
        return found

    def add(self, text: str) -> None:
        typedefs = "".join(f"typedef int {name};" for name in self.types)
        for node in CParser().parse(f"{typedefs}\n{text}").ext[len(self.types) :]:
            if isinstance(node, c_ast.Typedef):
                self.types[node.name] = self.type_of(node)
            elif isinstance(node, c_ast.FuncDef):
                self.functions[node.decl.name] = node
            elif isinstance(node, c_ast.Decl) and "const" in node.quals and node.init:
                self.constants[node.name] = node
            elif isinstance(node, c_ast.Decl) and isinstance(node.type, c_ast.FuncDecl):
                self.functions.setdefault(node.name, node)


def _own_lines(preprocessed: str) -> Iterator[str]:
    """Those that come from no system header, each after a marker with its file and number."""
    system, file, number = set(), "", 0
    for line in preprocessed.split("\n"):
        if marker := _MARKER.match(line):
            number, file = int(marker[1]), marker[2]
            system.update([file] if {"1", "3"} <= set(marker[3]) else [])
            continue
        if file not in system and line.strip() and not line.lstrip().startswith("#"):
            yield f'# {number} "{file}"\n{_EXTENSIONS.sub("", line)}'
        number += 1


def _definitions(text: str) -> Iterator[tuple[str, str]]:
    """Each at the top level, with its head if it is a function. They are parsed one by one."""
    start, depth, head, markers = 0, 0, "", ["", ""]
    for token in _TOKEN.finditer(text):
        if token[0][0] == "#":
            markers[1] = token[0]
        elif token[0][-1] == "{":
            if not depth and re.search(r"\)\s*(?:#.*\s*)*\{$", text[start : token.end()][-400:]):
                head = f"{markers[0]}\n{text[start : token.end() - 1]};"
            depth += 1
        depth -= token[0] == "}"
        if not depth and (token[0] == ";" or (token[0] == "}" and head)):
            yield f"{markers[0]}\n{text[start : token.end()]}", head
            start, head, markers[0] = token.end(), "", markers[1]


def parse(path: Path, compiler: list[str]) -> CSource:
    if not path.is_file():
        raise OptionError(f"no such file: {path}")
    command = [*compiler, "-E", f"-I{Path(__file__).parent}", "-xc", str(path.resolve())]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if result.returncode:
        raise OptionError(f"{path} does not pass the preprocessor:\n{result.stderr.strip()}")
    program = CSource(path, types={name: CType(kind) for name, kind in _STANDARD_TYPES.items()})
    for alternatives in _definitions("\n".join(_own_lines(result.stdout))):
        for text in alternatives:
            try:
                program.add(text)
            except ParseError:
                continue
            break
    return program
