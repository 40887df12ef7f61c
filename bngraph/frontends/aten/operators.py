"""What ATen's operators compute, with PyTorch's slopes at their kinks."""

import math
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

from bngraph.graph import compositions
from bngraph.graph.node import ONE, Node, apply, max_over, mean_over, reduce_over, size, sum_over
from bngraph.graph.primitives import PRIMITIVES


def _where(test: Node, if_true: Any, if_false: Any) -> Node:
    return apply("where", test if test.boolean else apply("ne", test, 0), if_true, if_false)


def _bounded(x: Node, low: Any, below: Any, high: Any, above: Any, inside: Node) -> Node:
    """On a bound, the slope is that of the outer piece."""
    return _where(apply("ge", low, x), below, _where(apply("ge", x, high), above, inside))


def relu(x: Node) -> Node:
    """Unlike the primitive, it passes the gradient on where `x` is NaN."""
    return _where(apply("ge", 0, x), 0, x)


def _divide(a: Node, b: Node, rounding_mode: str | None = None) -> Node:
    return apply(rounding_mode, a / b) if rounding_mode else apply("div", a, b)


def _clamp(x: Node, min: Any = None, max: Any = None) -> Node:
    return apply("clip", x, -math.inf if min is None else min, math.inf if max is None else max)


def _elu(x: Node, alpha: Any = 1, scale: Any = 1, input_scale: Any = 1) -> Node:
    below = alpha * apply("expm1", x * input_scale)
    return apply("mul", _where(apply("gt", x, 0), x, below), scale)


ELEMENTWISE: dict[str, Callable[..., Node]] = {
    **{name: partial(apply, name) for name in PRIMITIVES},
    **{
        f"{kind}_{op}": partial(apply, op)
        for kind in ("logical", "bitwise")
        for op in ("and", "or", "not")
    },
    **dict.fromkeys(("div", "truediv"), _divide),
    "add": lambda a, b, alpha=1: a + alpha * b,
    "sub": lambda a, b, alpha=1: a - alpha * b,
    "rsub": lambda a, b, alpha=1: b - alpha * a,
    "addcmul": lambda a, b, c, value=1: a + value * b * c,
    "addcdiv": lambda a, b, c, value=1: a + value * b / c,
    "lerp": lambda start, end, weight: start + weight * (end - start),
    "reciprocal": lambda x: ONE / x,
    "sgn": partial(apply, "sign"),
    "lt": lambda a, b: apply("gt", b, a),
    "le": lambda a, b: apply("ge", b, a),
    "where": _where,
    "masked_fill": lambda x, mask, value: _where(mask, value, x),
    **dict.fromkeys(("clamp", "clamp_min"), _clamp),
    "clamp_max": lambda x, max: _clamp(x, None, max),
    "detach": partial(apply, "stop_gradient"),
    "sym_sqrt": partial(apply, "sqrt"),
    "relu": relu,
    "silu": compositions.silu,
    "gelu": compositions.gelu,
    "softplus": compositions.softplus,
    "mish": compositions.mish,
    "elu": _elu,
    "celu": lambda x, alpha=1: _elu(x, alpha, 1, ONE / alpha),
    "leaky_relu": lambda x, negative_slope=0.01: _where(apply("gt", x, 0), x, x * negative_slope),
    "threshold": lambda x, threshold, value: _where(apply("ge", threshold, x), value, x),
    "hardtanh": lambda x, low=-1, high=1: _bounded(x, low, low, high, high, x),
    "hardsigmoid": lambda x: _bounded(x, -3, 0, 3, 1, (x + 3) / 6),
    "hardswish": lambda x: _bounded(x, -3, 0, 3, x, x * (x + 3) / 6),
}


def _variance(x: Node, axes: Collection[str], correction: Any = 1) -> Node:
    biased = mean_over((x - mean_over(x, axes)) ** 2, axes)
    return biased * size(axes) / (size(axes) - correction) if correction else biased


def _norm(x: Node, axes: Collection[str], ord: float = 2) -> Node:
    if ord == 2:
        return apply("norm_root", sum_over(x**2, axes))
    if ord == math.inf:
        return max_over(apply("abs", x), axes)
    return sum_over(apply("abs", x) ** ord, axes) ** (1 / ord)


def _log_softmax(x: Node, axes: Collection[str]) -> Node:
    return x - compositions.logsumexp(x, axes)


REDUCING: dict[str, Callable[..., Node]] = {
    "sum": sum_over,
    "mean": mean_over,
    "amax": max_over,
    "amin": compositions.min_over,
    "prod": partial(reduce_over, "prod"),
    "logsumexp": compositions.logsumexp,
    "var": _variance,
    "std": lambda *given, **options: apply("norm_root", _variance(*given, **options)),
    "linalg_vector_norm": _norm,
}
# These reduce, and keep the shape.
NORMALISING: dict[str, Callable[..., Node]] = {
    "_log_softmax": _log_softmax,
    "_softmax": lambda x, axes: apply("exp", _log_softmax(x, axes)),
}
