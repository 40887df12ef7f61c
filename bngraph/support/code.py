"""Printed expressions, and the one scale on which every printer decides about brackets."""

from typing import Self

# Loosest first. A prefix operator of C binds as tightly as `POWER`.
TERNARY, OR, AND, COMPARISON, SUM, PRODUCT, POWER, ATOM = range(8)

# The infix primitives in Python, which is also the notation of rules.
OPERATORS = {
    **{"add": ("+", SUM), "sub": ("-", SUM), "mul": ("*", PRODUCT), "div": ("/", PRODUCT)},
    **{"gt": (">", COMPARISON), "ge": (">=", COMPARISON), "eq": ("==", COMPARISON)},
    **{"ne": ("!=", COMPARISON), "and": ("and", AND), "or": ("or", OR)},
}


class Code(str):
    """An expression that knows how tightly it binds."""

    precedence: int

    def __new__(cls, text: str, precedence: int = ATOM) -> Self:
        code = super().__new__(cls, text)
        code.precedence = precedence
        return code

    def within(self, level: int) -> str:
        """The text, in brackets if it binds less tightly than `level`."""
        return self if self.precedence >= level else f"({self})"


def call(function: str, *arguments: str) -> Code:
    return Code(f"{function}({', '.join(arguments)})")


def infix(sign: str, level: int, left: Code, right: Code) -> Code:
    """Keeps the order of evaluation, on which rounding depends."""
    second = right.within(ATOM if right.startswith("-") else level + 1)
    return Code(f"{left.within(level)} {sign} {second}", level)
