"""C's mathematical functions on vectors of float32, within a few units of the last place.

Float64, and any function that has no code here, goes to the C library a lane at a time.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from bngraph.backends.cpu.function import LlvmFunction, Register
from bngraph.backends.cpu.values import DOUBLE, FLOAT, INT, WORD, Vector, call

_INSTRUCTIONS = {name: name for name in ("sqrt", "floor", "ceil", "trunc")} | {"round": "rint"}
# ln 2 in two parts. The first has so few bits that its product with an exponent is exact.
_LN2_HIGH = 0.693359375
_LN2_LOW = math.log(2) - _LN2_HIGH
# Past this, a float64 no longer holds an angle's place within its turn well enough.
_LARGEST_REDUCED = 2.0**20


def elementary(function: LlvmFunction, name: str, *operands: Vector) -> Vector:
    x = operands[0]
    if name in _INSTRUCTIONS:
        return x.intrinsic(_INSTRUCTIONS[name])
    if x.element is DOUBLE or name not in _VECTORISED:
        return _from_library(function, name, *operands)
    result = Register(function, _VECTORISED[name](*operands))
    if name in ("sin", "cos", "tan"):
        large = abs(x) > _LARGEST_REDUCED
        with function.when(large.any()):
            result.set(large.select(_from_library(function, name, x), result.get()))
    return result.get()


def _from_library(function: LlvmFunction, name: str, *operands: Vector) -> Vector:
    result = Register(function, operands[0])
    with function.loop(0, operands[0].width) as lane:
        arguments = (each.lane(lane).to(DOUBLE).raw for each in operands)
        found = Vector(function.builder, call(function.builder, name, DOUBLE, *arguments))
        result.set(result.get().with_lane(lane, found.to(operands[0].element)))
    return result.get()


def _polynomial(x: Vector, coefficients: Sequence[float]) -> Vector:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.times_plus(x, coefficient)
    return total


@cache
def _interpolated(function: Callable[[float], float], end: float, degree: int) -> list[float]:
    """The coefficients of the polynomial that meets `function` at Chebyshev's points."""
    series = np.polynomial.Chebyshev.interpolate(np.vectorize(function), degree, [0, end])
    return [float(each) for each in series.convert(kind=np.polynomial.Polynomial).coef]


def _exponential(x: Vector) -> tuple[Vector, Vector]:
    """An integer n and a small p with e**x = 2**n * (1 + p)."""
    # Adding this rounds to an integer, and leaves that integer in the low bits.
    shift = x.like(1.5 * 2**23)
    shifted = x.times_plus(1 / math.log(2), shift)
    n = shifted - shift
    rest = n.times_plus(-_LN2_LOW, n.times_plus(-_LN2_HIGH, x))
    series = _polynomial(rest, [1 / math.factorial(k) for k in range(2, 8)])
    return shifted.bits_as(INT) - shift.bits_as(INT), (rest * rest).times_plus(series, rest)


def _power_of_two(n: Vector) -> Vector:
    return (n + 127 << 23).bits_as(FLOAT)


def _scaled(value: Vector, n: Vector) -> Vector:
    """In two steps, as 2**n itself may be out of range."""
    half = n >> 1
    return value * _power_of_two(half) * _power_of_two(n - half)


def _exp(x: Vector) -> Vector:
    # Multiplying into an underflow is slow, and masked logits would do it in every lane.
    vanishes = x < -104
    n, small = _exponential(vanishes.select(0, x).at_most(89))
    return vanishes.select(0, _scaled(small + 1, n))


def _expm1(x: Vector, largest: float = 89) -> Vector:
    n, small = _exponential(x.at_least(-20).at_most(largest))
    scale = _power_of_two(n)
    near = scale.times_plus(small, scale - 1)
    return near if largest < 88 else (x > 88).select(_scaled(small + 1, n), near)


def _sigmoid(x: Vector) -> Vector:
    """The exponential needs no care at either end: it is lost beside 1, or the result is 0."""
    n, small = _exponential((-x).at_least(-20).at_most(89))
    return 1 / _power_of_two(n).times_plus(small + 1, 1)


def _logarithm(x: Vector, terms: int, element: object = FLOAT) -> Vector:
    """Of a positive, finite float32, in the type `element`."""
    tiny = x < 2.0**-126
    bits = tiny.select(x * 2.0**24, x).bits_as(INT)
    exponent = bits - x.like(math.sqrt(0.5)).bits_as(INT) >> 23
    mantissa = (bits - (exponent << 23)).bits_as(FLOAT).to(element)
    ratio = (mantissa - 1) / (mantissa + 1)
    series = ratio * _polynomial(ratio * ratio, [2 / (2 * k + 1) for k in range(terms)])
    return tiny.select(exponent - 24, exponent).to(element).times_plus(math.log(2), series)


def _log(x: Vector, terms: int = 5, element: object = FLOAT) -> Vector:
    whole = x.to(element)
    special = x.compare("==", 0).select(-math.inf, (x < 0).select(math.nan, whole))
    return ((x > 0) & (x < math.inf)).select(_logarithm(x, terms, element), special)


def _log1p(x: Vector) -> Vector:
    rounded = x + 1
    lost = (x - (rounded - 1)) / rounded
    return _log(rounded) + lost.is_nan().select(0, lost)


def _pow(base: Vector, exponent: Vector) -> Vector:
    # The exponent multiplies the logarithm's error, so that takes float64.
    product = _log(abs(base), 8, DOUBLE) * exponent.to(DOUBLE)
    high = product.to(FLOAT)
    low = (abs(high) < 128).select((product - high.to(DOUBLE)).to(FLOAT), 0)
    magnitude = abs(base).compare("==", 1).select(1, _exp(high) * (low + 1))
    whole, halved = (
        each.intrinsic("floor").compare("==", each) for each in (exponent, exponent / 2)
    )
    signed = (whole & ~halved).select(magnitude.intrinsic("copysign", base), magnitude)
    undefined = (base < 0) & (base > -math.inf) & ~whole
    return exponent.compare("==", 0).select(1, undefined.select(math.nan, signed))


def _tanh(x: Vector) -> Vector:
    grown = _expm1(abs(x) * 2, largest=20)
    return (grown / (grown + 2)).intrinsic("copysign", x)


def _cosh(x: Vector) -> Vector:
    """By the root of the exponential, which overflows only where the result does."""
    root = _exp(abs(x) / 2)
    return root * (root / 2) + 0.5 / (root * root)


def _sinh(x: Vector) -> Vector:
    grown = _expm1(abs(x), largest=20)
    near = (grown + grown / (grown + 1)) / 2
    return (abs(x) < 20).select(near, _cosh(x)).intrinsic("copysign", x)


def _erf_exponent(x: float) -> float:
    return math.log(math.erfc(x)) / x


def _erf(x: Vector) -> Vector:
    distance = abs(x).at_most(4)
    exponent = distance * _polynomial(distance, _interpolated(_erf_exponent, 4, 12))
    return _expm1(exponent, largest=1).intrinsic("copysign", x)


def _sine(x: Vector, half_turns: float) -> Vector:
    """sin(x + half_turns * pi)."""
    angle, shift = x.to(DOUBLE), 1.5 * 2**52
    shifted = angle.times_plus(1 / math.pi, half_turns) + shift
    turns = shifted - shift - half_turns
    # The sine of the float nearest to pi is what that float lacks of pi.
    rest = turns.times_plus(-math.sin(math.pi), turns.times_plus(-math.pi, angle)).to(FLOAT)
    series = [(-1) ** k / math.factorial(2 * k + 1) for k in range(7)]
    value = rest * _polynomial(rest * rest, series)
    return (shifted.bits_as(WORD).to(INT) & 1).compare("==", 0).select(value, -value)


def _atan_factor(square: float) -> float:
    return math.atan(math.sqrt(square)) / math.sqrt(square)


def _atan2(y: Vector, x: Vector) -> Vector:
    steep = abs(y) > abs(x)
    small, large = steep.select(abs(x), abs(y)), steep.select(abs(y), abs(x))
    ratio = small.compare("==", large).select((large > 0).to(FLOAT), small / large)
    angle = ratio * _polynomial(ratio * ratio, _interpolated(_atan_factor, 1, 9))
    angle = steep.select(math.pi / 2 - angle, angle)
    return (x.bits_as(INT) < 0).select(math.pi - angle, angle).intrinsic("copysign", y)


def _other_side(x: Vector) -> Vector:
    return ((1 - x) * (x + 1)).intrinsic("sqrt")


_VECTORISED: dict[str, Callable[..., Vector]] = {
    "exp": _exp,
    "expm1": _expm1,
    "log": _log,
    "log1p": _log1p,
    "pow": _pow,
    "tanh": _tanh,
    "sinh": _sinh,
    "cosh": _cosh,
    "erf": _erf,
    "sigmoid": _sigmoid,
    "sin": lambda x: _sine(x, 0),
    "cos": lambda x: _sine(x, 0.5),
    "tan": lambda x: _sine(x, 0) / _sine(x, 0.5),
    "atan2": _atan2,
    "atan": lambda x: _atan2(x, x.like(1)),
    "asin": lambda x: _atan2(x, _other_side(x)),
    "acos": lambda x: _atan2(_other_side(x), x),
}
