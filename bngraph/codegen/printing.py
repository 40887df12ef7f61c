"""What the targets' expression printers share."""

import math
from collections.abc import Mapping, Sequence
from typing import ClassVar, Self

from sympy.printing.codeprinter import CodePrinter
from sympy.printing.precedence import PRECEDENCE

from bngraph.codegen.conditions import Conditions, group_modes
from bngraph.codegen.names import ascii_text, paragraph
from bngraph.codegen.program import filling, loaded_name, variable_name
from bngraph.errors import OptionError
from bngraph.graph.formulas import assignments, definition
from bngraph.graph.node import INFINITY, Node, input_node, substitution

COMPARISON, SUM, PRODUCT, POWER, ATOM = (
    PRECEDENCE[level] for level in ("Relational", "Add", "Mul", "Pow", "Atom")
)
_ARITHMETIC = {"add": ("+", SUM), "sub": ("-", SUM), "mul": ("*", PRODUCT), "div": ("/", PRODUCT)}


class Code(str):
    """A printed expression, with the attribute by which sympy decides on brackets."""

    precedence: int

    def __new__(cls, text: str, precedence: int = ATOM) -> Self:
        code = super().__new__(cls, text)
        code.precedence = precedence
        return code


class NodePrinter(CodePrinter):  # type: ignore[misc]
    """Prints a graph in the order in which it was written, which a sympy `Expr` would lose.

    A primitive is printed by the method `_print_<op>`, or else as a call from `known_functions`.
    """

    language: ClassVar[str]
    known_functions: ClassVar[Mapping[str, str]]

    def _print_Code(self, code: Code) -> str:
        return code

    def code(self, node: Node) -> Code:
        if name := variable_name(node):
            return Code(name)
        if name := loaded_name(node):
            return self.load(name, node)
        if value := filling(node):
            return self.fill(value, node)
        if method := getattr(self, f"_print_{node.op}", None):
            printed: Code = method(node)
            return printed
        if node.op in _ARITHMETIC:
            return self.infix(*_ARITHMETIC[node.op], *self.operands(node))
        if node.op not in self.known_functions:
            raise OptionError(f"{self.language} cannot express the primitive {node.op}")
        return call(self.known_functions[node.op], *self.operands(node))

    def load(self, name: str, node: Node) -> Code:
        raise NotImplementedError

    def fill(self, value: Node, node: Node) -> Code:
        raise NotImplementedError

    def number(self, node: Node) -> Code:
        """`node` where a number is expected, in which a boolean counts as 0 or 1."""
        raise NotImplementedError

    def operands(self, node: Node) -> list[Code]:
        return [self.number(arg) for arg in node.args]

    def bracket(self, code: Code, level: int) -> str:
        """`code`, in brackets if it binds less tightly than `level`."""
        text: str = self.parenthesize(code, level, strict=True)
        return text

    def infix(self, sign: str, level: int, left: Code, right: Code) -> Code:
        second = self.bracket(right, ATOM if right.startswith("-") else level + 1)
        return Code(f"{self.bracket(left, level)} {sign} {second}", level)

    def _print_neg(self, node: Node) -> Code:
        operand = self.number(node.args[0])
        return Code(f"-{self.bracket(operand, ATOM if operand[0] == '-' else PRODUCT)}", PRODUCT)


def call(function: str, *arguments: str) -> Code:
    return Code(f"{function}({', '.join(arguments)})")


def constant_value(node: Node) -> float | None:
    """The value of a number or of its negation, rounded to a double."""
    if node.op == "neg" and (value := constant_value(node.args[0])) is not None:
        return -value
    if node.op == "special":
        return math.inf if node is INFINITY else math.pi
    if node.op != "const":
        return None
    try:
        return float(node.attr)
    except OverflowError:
        return math.inf if node.attr > 0 else -math.inf


def literal(value: float) -> str:
    """A finite number that means the same in Python and C++."""
    if value == int(value) and abs(value) < 10**9:
        return str(int(value))
    return repr(float(value)).replace("e-0", "e-")


def formula_lines(
    results: Mapping[str, Node],
    names: Mapping[str, Node],
    given: Mapping[Node, str],
    axes: Sequence[str],
) -> list[str]:
    """`results` in the notation of rules, down to the `given` values."""
    leaves = {node: input_node(name, node.axes) for node, name in given.items()}
    roots = {name: filling(node) or node for name, node in results.items()}
    image = substitution(roots.values(), leaves)
    shown = {name: image[node] for name, node in roots.items()}
    named = {name: image[node] for name, node in names.items() if node in image}
    labels = {node: name for name, node in reversed([*named.items(), *shown.items()]) if node.args}
    lines = []
    for name, node in assignments(shown, labels):
        is_alias = labels.get(node, name) != name
        lines.append(f"{name} = {labels[node] if is_alias else definition(node, labels, axes)}")
    return list(map(ascii_text, lines))


def formulas_by_mode(
    formulas: Sequence[list[str]], conditions: Conditions, width: int
) -> list[str]:
    """The formulas of each distinct mode, under the test that selects it."""
    groups = group_modes(tuple(own) for own in formulas)
    lines = []
    for group, modes in groups.items():
        lines += paragraph(f"If {conditions.test(modes)}:", width) if len(groups) > 1 else []
        lines += [f"  {part}" for line in group for part in paragraph(line, width - 2, "    ")]
    return lines
