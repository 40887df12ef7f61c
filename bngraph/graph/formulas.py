"""Prints nodes as a person would write them, in text or LaTeX."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from typing import ClassVar, TypeAlias

from bngraph.graph.node import INFINITY, Node, walk

# A printed expression and how tightly it binds.
Printed: TypeAlias = tuple[str, int]
OR, AND, COMPARISON, SUM, PRODUCT, POWER, ATOM = range(7)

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
    INFIX: ClassVar[dict[str, tuple[str, int]]] = {
        "add": ("+", SUM),
        "sub": ("-", SUM),
        "mul": ("*", PRODUCT),
        "div": ("/", PRODUCT),
        "gt": (">", COMPARISON),
        "ge": (">=", COMPARISON),
        "lt": ("<", COMPARISON),
        "le": ("<=", COMPARISON),
        "eq": ("==", COMPARISON),
        "ne": ("!=", COMPARISON),
        "and": ("and", AND),
        "or": ("or", OR),
    }
    NOT = "not "

    def __init__(self, labels: Mapping[Node, str], axes: Sequence[str] = ()) -> None:
        self.labels, self.order = labels, list(axes)
        self._printed: dict[Node, Printed] = {}

    def show(self, node: Node) -> str:
        return self.name(self.labels[node]) if node in self.labels else self.define(node)

    def define(self, node: Node) -> str:
        # Operands first, so that a long chain needs no deep recursion.
        for each in walk(node.args, stop=self.labels):
            if each in self.labels:
                self._printed[each] = self.name(self.labels[each]), ATOM
            elif each not in self._printed:
                self._printed[each] = self._print(each)
        return self._print(node)[0]

    def operand(self, node: Node, tightness: int = OR) -> str:
        text, own = self._printed[node]
        return text if own >= tightness else self.bracket(text)

    def _print(self, node: Node) -> Printed:
        if node.op == "input":
            return self.name(node.attr), ATOM
        if node.op == "const":
            text, tightness = self.number(abs(node.attr))
            return (f"-{text}", PRODUCT) if node.attr < 0 else (text, tightness)
        if node.op == "special":
            return self.special(node), ATOM
        if node.op == "size":
            return self.size(self._axes(node)), ATOM
        if node.is_reduction:
            return self.reduction(node.op, node.args[0], self._axes(node))
        if (total := as_mean(node)) and total not in self.labels:
            return self.reduction("mean", total.args[0], self._axes(total))
        if node.op == "neg":
            return f"-{self._unsigned(node.args[0], PRODUCT)}", PRODUCT
        if node.op == "not":
            return self.NOT + self.operand(node.args[0], ATOM), COMPARISON
        if node.op == "pow":
            return self.power(*node.args)
        return self.infix(node) if node.op in self.INFIX else self.call(node)

    def _axes(self, node: Node) -> list[str]:
        return [a for a in self.order if a in node.attr] + sorted(node.attr - set(self.order))

    def _unsigned(self, node: Node, tightness: int) -> str:
        text = self.operand(node, tightness)
        return self.bracket(text) if text.startswith("-") else text

    def infix(self, node: Node) -> Printed:
        op, (left, right) = node.op, node.args
        if op in _MIRRORED and left.op == "const":
            op, left, right = _MIRRORED[op], right, left
        sign, tightness = self.INFIX[op]
        if tightness == COMPARISON:
            return f"{self.operand(left, SUM)} {sign} {self.operand(right, SUM)}", tightness
        reciprocal = op == "mul" and right.op == "div" and right.args[0].op == "const"
        needed = tightness + (op in ("sub", "div") or reciprocal)
        return f"{self.operand(left, tightness)} {sign} {self._unsigned(right, needed)}", tightness

    def name(self, name: str) -> str:
        return name

    def bracket(self, text: str) -> str:
        return f"({text})"

    def number(self, value: Fraction) -> Printed:
        if value.denominator == 1 and value < 10**9:
            return str(value), ATOM
        # A quotient of two floats is shown as the float nearest to it.
        unwieldy = value.denominator > 10**9
        if 1e-300 < value < 1e300 and (unwieldy or Fraction(repr(float(value))) == value):
            return repr(float(value)), ATOM
        return f"{value.numerator} / {value.denominator}", PRODUCT

    def special(self, node: Node) -> str:
        return str(node.attr)

    def size(self, axes: list[str]) -> str:
        return f'size("{" ".join(axes)}")'

    def reduction(self, kind: str, operand: Node, axes: list[str]) -> Printed:
        return f'{kind}({self.operand(operand)}, "{" ".join(axes)}")', ATOM

    def power(self, base: Node, exponent: Node) -> Printed:
        return f"{self.operand(base, ATOM)}**{self.operand(exponent, ATOM)}", POWER

    def call(self, node: Node) -> Printed:
        function = "sqrt" if node.op == "norm_root" else node.op
        return f"{function}({', '.join(map(self.operand, node.args))})", ATOM


def _latex_letter(letter: str) -> str:
    """pdfLaTeX takes no Greek letter as it is."""
    spelled = unicodedata.name(letter, "").removeprefix("GREEK SMALL LETTER ").lower()
    spelled = spelled.replace("lamda", "lambda")
    return rf"{{\{spelled}}}" if _GREEK.fullmatch(spelled) else letter.replace("_", r"\_")


class LatexPrinter(TextPrinter):
    INFIX: ClassVar[dict[str, tuple[str, int]]] = TextPrinter.INFIX | {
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

    def number(self, value: Fraction) -> Printed:
        text, tightness = super().number(value)
        if tightness == PRODUCT:
            return rf"\frac{{{value.numerator}}}{{{value.denominator}}}", POWER
        digits, _, exponent = text.partition("e")
        return (rf"{digits} \cdot 10^{{{int(exponent)}}}", PRODUCT) if exponent else (text, ATOM)

    def special(self, node: Node) -> str:
        return r"\infty" if node is INFINITY else r"\pi"

    def _subscript(self, axes: list[str]) -> str:
        return ", ".join(r"\ldots" if a == "..." else self.name(a.lstrip("*")) for a in axes)

    def size(self, axes: list[str]) -> str:
        return rf"\lvert {self._subscript(axes)} \rvert"

    def reduction(self, kind: str, operand: Node, axes: list[str]) -> Printed:
        sign = r"\operatorname*{mean}" if kind == "mean" else f"\\{kind}"
        text = f"{sign}_{{{self._subscript(axes)}}} {self.bracket(self.operand(operand))}"
        # A factor after a summation sign would be read as part of the summand.
        return text, SUM if kind == "sum" else POWER

    def power(self, base: Node, exponent: Node) -> Printed:
        return f"{self.operand(base, ATOM)}^{{{self.operand(exponent)}}}", POWER

    def infix(self, node: Node) -> Printed:
        if node.op == "div":
            return r"\frac{{{}}}{{{}}}".format(*map(self.operand, node.args)), POWER
        return super().infix(node)

    def call(self, node: Node) -> Printed:
        operands = ", ".join(map(self.operand, node.args))
        if node.op in ("sqrt", "norm_root"):
            return rf"\sqrt{{{operands}}}", POWER
        if node.op == "rsqrt":
            return rf"\frac{{1}}{{\sqrt{{{operands}}}}}", POWER
        if node.op == "abs":
            return rf"\left|{operands}\right|", ATOM
        function = node.op.replace("_", r"\_")
        return rf"\operatorname{{{function}}}{self.bracket(operands)}", ATOM
