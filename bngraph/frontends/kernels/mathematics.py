"""The mathematical functions of Triton, libdevice and C, in terms of the machine's operations."""

import math
from collections.abc import Callable
from typing import Any

from bngraph.frontends.kernels.machine import Tile
from bngraph.graph.primitives import PRIMITIVES, STANDARD


def _primitive(op: str) -> Callable[..., Tile]:
    return lambda *operands: operands[0].machine.apply(op, *operands[: PRIMITIVES[op].arity])


def _of(op: str, first: Tile, *others: Any) -> Tile:
    return first.machine.apply(op, first, *others)


def _logarithm(block: Tile, base: float) -> Tile:
    return _of("log", block.machine.block(base))


_RENAMED = {
    "fabs": "abs", "fmax": "maximum", "fmin": "minimum", "clamp": "clip", "rint": "round",
    "nearbyint": "round", "fdiv": "div", "divide": "div",
}  # fmt: skip
_PLAIN = ("add", "sub", "mul", "div", "pow", "rsqrt", "sigmoid", "abs", "maximum", "minimum")

FUNCTIONS: dict[str, Callable[..., Tile]] = {
    **{name: _primitive(name) for name in (*STANDARD, *_PLAIN)},
    **{name: _primitive(op) for name, op in _RENAMED.items()},
    "exp2": lambda x: _of("exp", x * _logarithm(x, 2.0)),
    "exp10": lambda x: _of("exp", x * _logarithm(x, 10.0)),
    "log2": lambda x: _of("log", x) / _logarithm(x, 2.0),
    "log10": lambda x: _of("log", x) / _logarithm(x, 10.0),
    "erfc": lambda x: 1 - _of("erf", x),
    "fma": lambda x, y, z: x * y + z,
    "rcp": lambda x: 1 / x,
    "fmod": lambda x, y: _of("remainder", x, y),
    "hypot": lambda x, y: _of("sqrt", x * x + y * y),
    # Halves go away from zero.
    "round": lambda x: _of("trunc", x + _of("sign", x) * 0.5),
    "copysign": lambda x, y: _of("abs", x) * _of("where", y < 0, -1.0, 1.0),
    "isnan": lambda x: _of("ne", x, x),
    "isinf": lambda x: _of("eq", _of("abs", x), math.inf),
}
