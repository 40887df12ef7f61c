"""What the targets' expression printers share."""

import math
from collections.abc import Mapping, Sequence
from typing import ClassVar

from bngraph.codegen.conditions import Conditions, group_modes
from bngraph.codegen.names import ascii_text, paragraph
from bngraph.codegen.program import filling, loaded_name, variable_name
from bngraph.errors import OptionError
from bngraph.graph.formulas import assignments, definition
from bngraph.graph.node import INFINITY, Node, input_node, substitution
from bngraph.graph.symbolic import spelled_out
from bngraph.support.code import ATOM, OPERATORS, PRODUCT, Code, call, infix


class NodePrinter:
    """Prints a graph in the order in which it was written, which a sympy `Expr` would lose.

    A language is its table of `spellings`: for each primitive a function's name, or a template
    with `{}` for each operand. A method `_print_<op>` is for what a table cannot say.
    """

    language: ClassVar[str]
    spellings: ClassVar[Mapping[str, str]]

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
        if spelling := self.spellings.get(node.op):
            if "{" not in spelling:
                return call(spelling, *self.operands(node))
            return Code(
                spelling.format(*self.operands(node)), getattr(spelling, "precedence", ATOM)
            )
        if node.op in OPERATORS:
            return infix(*OPERATORS[node.op], *self.operands(node))
        if (plainer := spelled_out(node)) is not None:
            return self.code(plainer)
        raise OptionError(f"{self.language} cannot express the primitive {node.op}")

    def load(self, name: str, node: Node) -> Code:
        raise NotImplementedError

    def fill(self, value: Node, node: Node) -> Code:
        raise NotImplementedError

    def number(self, node: Node) -> Code:
        """`node` where a number is expected, in which a boolean counts as 0 or 1."""
        raise NotImplementedError

    def operands(self, node: Node) -> list[Code]:
        return [self.number(arg) for arg in node.args]

    def _print_neg(self, node: Node) -> Code:
        operand = self.number(node.args[0])
        return Code(f"-{operand.within(ATOM if operand[0] == '-' else PRODUCT)}", PRODUCT)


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
