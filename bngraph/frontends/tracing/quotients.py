"""What a launcher computes from sizes that is no polynomial. Each is a number once they are."""

from functools import lru_cache
from typing import Any

import sympy


class _Whole(sympy.Function):  # type: ignore[misc]
    is_integer = True
    pattern = ""

    def _sympystr(self, printer: Any) -> str:
        return self.pattern.format(*map(printer._print, self.args))


class Quotient(_Whole):
    """Rounded down. The divisor is positive."""

    pattern = "(({}) // ({}))"

    @classmethod
    def eval(cls, top: Any, bottom: Any) -> Any:
        if top.is_Integer and bottom.is_Integer and bottom > 0:
            return top // bottom
        return exact_ratio(top, bottom)


class Remainder(_Whole):
    pattern = "(({}) % ({}))"
    is_nonnegative = True

    @classmethod
    def eval(cls, top: Any, bottom: Any) -> Any:
        whole = Quotient.eval(top, bottom)
        return None if whole is None else sympy.expand(top - whole * bottom)


class Least(_Whole):
    pattern = "min({}, {})"

    @classmethod
    def eval(cls, first: Any, second: Any) -> Any:
        if (difference := first - second).is_Number:
            return second if difference > 0 else first
        return None


class Greatest(_Whole):
    pattern = "max({}, {})"

    @classmethod
    def eval(cls, first: Any, second: Any) -> Any:
        least = Least.eval(first, second)
        return None if least is None else first + second - least


class PowerOfTwo(_Whole):
    """The first that is not below a positive number."""

    pattern = "next_power_of_2({})"
    is_positive = True

    @classmethod
    def eval(cls, number: Any) -> Any:
        return sympy.Integer(1 << (int(number) - 1).bit_length()) if number.is_Integer else None


@lru_cache(maxsize=4096)
def exact_ratio(top: Any, bottom: Any) -> Any:
    """`None` unless it is a polynomial with whole coefficients."""
    if bottom == 0:
        return None
    ratio = sympy.cancel(top / bottom) if bottom.is_Add else sympy.expand(top / bottom)
    return ratio if sympy.fraction(sympy.together(ratio))[1] == 1 else None


def is_power_of_two(length: Any) -> bool:
    if isinstance(length, Least | Greatest | sympy.Mul):
        return all(map(is_power_of_two, length.args))
    return isinstance(length, PowerOfTwo) or (length.is_Integer and int(length).bit_count() == 1)
