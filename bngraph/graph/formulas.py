"""Prints nodes as a person would write them, in text or LaTeX."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from typing import ClassVar

from bngraph.graph.node import INFINITY, Node, walk
from bngraph.support.code import AND, ATOM, COMPARISON, OPERATORS, OR, POWER, PRODUCT, SUM, Code

_MIRRORED = {"gt": "lt", "ge": "le"}
_GREEK = re.compile("alpha|beta|gamma|delta|epsilon|eta|theta|kappa|lambda|mu|nu|rho|sigma|tau")


def formula(node: Node, labels: Mapping[Node, str], axes: Sequence[str] = ()) -> str:
    """`node` in a rule's notation, with labelled values by name. `axes` gives their order."""
    return TextPrinter(labels, axes).show(node)


def definition(node: Node, labels: Mapping[Node, str], axes: Sequence[str] = ()) -> str:
    """Like `formula`, but the node's own label is not used: the right side of `label = ...`."""
    return TextPrinter(labels, axes).define(node)


def assignments(
    results: Mapping[str, Node], labels: Mapping[Node, str], known: Iterable[Node] = ()
) -> list[tuple[str, Node]]:
    """The labelled values that `results` need beyond `known`, and the results, in order."""
    given = set(known)
    lines: dict[str, Node] = {}
    for name, result in results.items():
        for node in walk([result], stop=given):
            if node in labels and node not in given and node.op not in ("input", "const"):
                lines.setdefault(labels[node], node)
        lines.setdefault(name, result)
    return list(lines.items())


def as_mean(node: Node) -> Node | None:
    """The sum that `node` divides by its own number of terms, if it is such a mean."""
    if node.op != "div":
        return None
    total, count = node.args
    return total if (total.op, count.op) == ("sum", "size") and total.attr == count.attr else None


class TextPrinter:
    INFIX: ClassVar = OPERATORS | {"lt": ("<", COMPARISON), "le": ("<=", COMPARISON)}
    NOT = "not "

    def __init__(self, labels: Mapping[Node, str], axes: Sequence[str] = ()) -> None:
        self.labels, self.order = labels, list(axes)
        self._printed: dict[Node, Code] = {}

    def show(self, node: Node) -> str:
        return self.name(self.labels[node]) if node in self.labels else self.define(node)

    def define(self, node: Node) -> str:
        # Operands first, so that a long chain needs no deep recursion.
        for each in walk(node.args, stop=self.labels):
            if each in self.labels:
                self._printed[each] = Code(self.name(self.labels[each]))
            elif each not in self._printed:
                self._printed[each] = self._print(each)
        return str(self._print(node))

    def operand(self, node: Node, tightness: int = OR) -> str:
        code = self._printed[node]
        return code if code.precedence >= tightness else self.bracket(code)

    def _print(self, node: Node) -> Code:
        if node.op == "input":
            return Code(self.name(node.attr))
        if node.op == "const":
            code = self.number(abs(node.attr))
            return Code(f"-{code}", PRODUCT) if node.attr < 0 else code
        if node.op == "special":
            return Code(self.special(node))
        if node.op == "size":
            return Code(self.size(self._axes(node)))
        if node.op == "position":
            return Code(self.position(node.attr))
        if node.is_reduction:
            return self.reduction(node.op, node.args[0], self._axes(node))
        if (total := as_mean(node)) and total not in self.labels:
            return self.reduction("mean", total.args[0], self._axes(total))
        if node.op == "neg":
            return Code(f"-{self._unsigned(node.args[0], PRODUCT)}", PRODUCT)
        if node.op == "not":
            return Code(self.NOT + self.operand(node.args[0], ATOM), COMPARISON)
        if node.op == "pow":
            return self.power(*node.args)
        return self.infix(node) if node.op in self.INFIX else self.call(node)

    def _axes(self, node: Node) -> list[str]:
        return [a for a in self.order if a in node.attr] + sorted(node.attr - set(self.order))

    def _unsigned(self, node: Node, tightness: int) -> str:
        text = self.operand(node, tightness)
        return self.bracket(text) if text.startswith("-") else text

    def infix(self, node: Node) -> Code:
        op, (left, right) = node.op, node.args
        if op in _MIRRORED and left.op == "const":
            op, left, right = _MIRRORED[op], right, left
        sign, level = self.INFIX[op]
        if level == COMPARISON:
            return Code(f"{self.operand(left, SUM)} {sign} {self.operand(right, SUM)}", level)
        reciprocal = op == "mul" and right.op == "div" and right.args[0].op == "const"
        needed = level + (op in ("sub", "div") or reciprocal)
        return Code(f"{self.operand(left, level)} {sign} {self._unsigned(right, needed)}", level)

    def name(self, name: str) -> str:
        return name

    def bracket(self, text: str) -> str:
        return f"({text})"

    def number(self, value: Fraction) -> Code:
        if value.denominator == 1 and value < 10**9:
            return Code(str(value))
        # A quotient of two floats is shown as the float nearest to it.
        unwieldy = value.denominator > 10**9
        if 1e-300 < value < 1e300 and (unwieldy or Fraction(repr(float(value))) == value):
            return Code(repr(float(value)))
        return Code(f"{value.numerator} / {value.denominator}", PRODUCT)

    def special(self, node: Node) -> str:
        return str(node.attr)

    def size(self, axes: list[str]) -> str:
        return f'size("{" ".join(axes)}")'

    def position(self, axis: str) -> str:
        return f'position("{axis}")'

    def reduction(self, kind: str, operand: Node, axes: list[str]) -> Code:
        return Code(f'{kind}({self.operand(operand)}, "{" ".join(axes)}")')

    def power(self, base: Node, exponent: Node) -> Code:
        return Code(f"{self.operand(base, ATOM)}**{self.operand(exponent, ATOM)}", POWER)

    def call(self, node: Node) -> Code:
        function = "sqrt" if node.op == "norm_root" else node.op
        return Code(f"{function}({', '.join(map(self.operand, node.args))})")


def _latex_letter(letter: str) -> str:
    """pdfLaTeX takes no Greek letter as it is."""
    spelled = unicodedata.name(letter, "").removeprefix("GREEK SMALL LETTER ").lower()
    spelled = spelled.replace("lamda", "lambda")
    return rf"{{\{spelled}}}" if _GREEK.fullmatch(spelled) else letter.replace("_", r"\_")


class LatexPrinter(TextPrinter):
    INFIX: ClassVar = TextPrinter.INFIX | {
        "mul": (r"\cdot", PRODUCT),
        "ge": (r"\ge", COMPARISON),
        "le": (r"\le", COMPARISON),
        "eq": ("=", COMPARISON),
        "ne": (r"\ne", COMPARISON),
        "and": (r"\land", AND),
        "or": (r"\lor", OR),
    }
    NOT = r"\lnot "

    def name(self, name: str) -> str:
        stem, _, accent = name.rpartition("_")
        if stem and accent in ("hat", "dot", "ddot", "bar"):
            return rf"\{accent}{{{self.name(stem)}}}"
        if numbered := re.fullmatch(r"([a-zA-Z]+)([0-9]+)", name):
            return f"{{{self.name(numbered[1])}}}_{{{numbered[2]}}}"
        if name == "eps":
            return r"\varepsilon"
        if _GREEK.fullmatch(name):
            return f"\\{name}"
        escaped = "".join(map(_latex_letter, name))
        return escaped if len(name) == 1 else rf"\mathrm{{{escaped}}}"

    def bracket(self, text: str) -> str:
        return rf"\left({text}\right)"

    def number(self, value: Fraction) -> Code:
        text = super().number(value)
        if text.precedence == PRODUCT:
            return Code(rf"\frac{{{value.numerator}}}{{{value.denominator}}}", POWER)
        digits, _, exponent = text.partition("e")
        return Code(rf"{digits} \cdot 10^{{{int(exponent)}}}", PRODUCT) if exponent else text

    def special(self, node: Node) -> str:
        return r"\infty" if node is INFINITY else r"\pi"

    def _subscript(self, axes: list[str]) -> str:
        return ", ".join(r"\ldots" if a == "..." else self.name(a.lstrip("*")) for a in axes)

    def size(self, axes: list[str]) -> str:
        return rf"\lvert {self._subscript(axes)} \rvert"

    def position(self, axis: str) -> str:
        return self.name(axis)

    def reduction(self, kind: str, operand: Node, axes: list[str]) -> Code:
        sign = r"\operatorname*{mean}" if kind == "mean" else f"\\{kind}"
        text = f"{sign}_{{{self._subscript(axes)}}} {self.bracket(self.operand(operand))}"
        # A factor after a summation sign would be read as part of the summand.
        return Code(text, SUM if kind in ("sum", "prod") else POWER)

    def power(self, base: Node, exponent: Node) -> Code:
        return Code(f"{self.operand(base, ATOM)}^{{{self.operand(exponent)}}}", POWER)

    def infix(self, node: Node) -> Code:
        if node.op == "div":
            return Code(r"\frac{{{}}}{{{}}}".format(*map(self.operand, node.args)), POWER)
        return super().infix(node)

    def call(self, node: Node) -> Code:
        operands = ", ".join(map(self.operand, node.args))
        if node.op in ("sqrt", "norm_root"):
            return Code(rf"\sqrt{{{operands}}}", POWER)
        if node.op == "rsqrt":
            return Code(rf"\frac{{1}}{{\sqrt{{{operands}}}}}", POWER)
        if node.op == "abs":
            return Code(rf"\left|{operands}\right|")
        function = node.op.replace("_", r"\_")
        return Code(rf"\operatorname{{{function}}}{self.bracket(operands)}")
