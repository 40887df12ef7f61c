# mypy: disable-error-code="no-untyped-def, no-untyped-call"
"""The forwards. Where one is written with `where`, that gives it Paddle's slope at a kink."""

import math
from collections.abc import Callable
from typing import Any, Literal

from bngraph.graph import compositions
from bngraph.graph import functions as bg
from bngraph.graph.definition import rule
from bngraph.graph.primitives import PRIMITIVES
from bngraph.graph.signature import Declaration, broadcast, mask
from bngraph.graph.tensor import Tensor
from bngraph.targets.paddle.catalogue.operators import CATALOGUE, Listed

_PIR, _BOTH = ("pir",), ("pir", "prim")
_UNARY, _ALIKE = {"x": "..."}, {"x": "...", "y": "..."}
_BINARY = {"x": broadcast("..."), "y": broadcast("...")}
_BROADCAST_MASK = Declaration("mask", "...", broadcasts=True)
_REDUCTION = {"x": "... *d"}
# The slope of each follows from its result.
_INVERTIBLE = [name for name, row in PRIMITIVES.items() if row.inverse and hasattr(bg, name)]
_FLAGS = "bool keepdim = false, bool reduce_all = false"
_AXES = f"IntArray axis = {{}}, {_FLAGS}"


def _operator(
    inputs: dict[str, Any], args: str, apis: tuple[str, ...], outputs: str = "", **more: Any
) -> Callable[[Callable[..., Any]], None]:
    """Lists a function under its name, less an underscore that keeps it from hiding a builtin."""
    data = [k for k, v in inputs.items() if not isinstance(v, Declaration) or v.role == "data"]

    def add_to_catalogue(function: Callable[..., Any]) -> None:
        name = function.__name__ = function.__name__.rstrip("_")
        gradients = outputs or ", ".join(f"{each}_grad" for each in data)
        if more.get("call"):
            more["call"] = f"paddle._C_ops.{name}({more['call']})"
        CATALOGUE[name] = Listed(
            name, lambda: rule(**inputs)(function), args, gradients, apis, **more
        )

    return add_to_catalogue


def _primitive(name: str, args: str, apis: tuple[str, ...]) -> None:
    def forward(x):
        return getattr(bg, name)(x)

    forward.__name__ = name
    _operator(_UNARY, args, apis)(forward)


for _args, _apis, _names in (
    ("x, out_grad", _BOTH, "abs cos erf log sin"),
    ("x, out_grad", _PIR, "atan"),
    ("x, out_grad", (), "acos"),
    ("out, out_grad", _BOTH, " ".join(["relu", *_INVERTIBLE])),
    ("x, out, out_grad", _BOTH, "silu"),
    ("out_grad", _BOTH, "floor"),
    ("out_grad", _PIR, "ceil"),
):
    for _name in _names.split():
        _primitive(_name, _args, _apis)


@_operator(_UNARY, "out, out_grad", _PIR)
def expm1(x):
    return bg.exp(x) - 1


@_operator({"input": "..."}, "out_grad", _PIR)
def trunc(input):
    return bg.trunc(input)


@_operator(_UNARY, "x, out_grad", _PIR)
def angle(x):
    return bg.where(x < 0, math.pi, 0)


@_operator(_UNARY, "out_grad", _BOTH)
def assign(x):
    return x


@_operator(_UNARY, "x, out_grad", _BOTH, call="x, x.dtype", no_need_buffer="x")
def cast(x):
    return x


@_operator(_UNARY, "out_grad, Scalar scale = 1.0", _PIR, call="x, scale, 0.0, True")
def scale(x, *, scale=1.5):
    return x * scale


@_operator(_UNARY, "out_grad, Scalar scale = 1.0", _PIR, is_eager=True)
def div_scale(x, *, scale=1.5):
    return x / scale


@_operator(_UNARY, "x, out_grad", _PIR)
def square(x):
    return x * x


@_operator(_UNARY, "x, out_grad, Scalar y = -1", _BOTH)
def pow_(x, *, y=2.0):
    return x**y


@_operator(_UNARY, "x, out_grad, bool approximate", _BOTH)
def gelu(x, *, approximate=False):
    return Tensor(compositions.gelu(x.node, "approximate" if approximate else "none"))


@_operator(_UNARY, "x, out_grad", _PIR)
def swish(x):
    return bg.silu(x)


@_operator(_UNARY, "x, out_grad", _PIR)
def softsign(x):
    return x / (1 + x * bg.sign(x))


@_operator(_UNARY, "x, out_grad, double negative_slope", _BOTH)
def leaky_relu(x, *, negative_slope=0.02):
    return bg.where(x > 0, x, negative_slope * x)


@_operator(_UNARY, "x, out, out_grad, float alpha", _PIR)
def elu(x, *, alpha=1.0):
    return bg.where(x > 0, x, alpha * (bg.exp(x) - 1))


def _strictly_within(x, high):
    return bg.where(x > 0, bg.where(x < high, x, high), 0)


@_operator(_UNARY, "out, out_grad", _PIR)
def relu6(x):
    return _strictly_within(x, 6)


@_operator(_UNARY, "out, out_grad, float slope, float offset", _PIR)
def hardsigmoid(x, *, slope=0.25, offset=0.5):
    return _strictly_within(slope * x + offset, 1)


@_operator(_UNARY, "x, out_grad", _BOTH)
def hardswish(x):
    return bg.where(x > -3, bg.where(x < 3, x * (x + 3) / 6, x), 0)


@_operator({"input": "...", "label": "..."}, "input, label, out_grad", _PIR, "input_grad")
def bce_loss(input, label):
    """Next to 0 and 1 this has the slope of Paddle's loss, which is bounded, but not its value."""
    loss = -(label * bg.log(input) + (1 - label) * bg.log(1 - input))
    return bg.where(input * (1 - input) > 1e-12, loss, (input - label) ** 2 / 2e-12)


@_operator(
    {"x": "...", "mask": mask("...")}, "mask, out_grad, Scalar p, bool is_test, str mode", _BOTH,
    call="", byte_mask="mask",
)  # fmt: skip
def dropout(
    x,
    mask,
    *,
    p=0.5,
    is_test=False,
    mode: Literal["upscale_in_train", "downgrade_in_infer"] = "upscale_in_train",
):
    if mode == "downgrade_in_infer":
        return x * (1 - p) if is_test else x * mask
    return x if is_test else x * mask * bg.where(p == 1, 0, 1 / (1 - p))


@_operator(
    {**_ALIKE, "condition": mask("...")}, "condition, x, y, out_grad", _PIR,
    call="condition, x, y", no_need_buffer="x, y",
)  # fmt: skip
def where(x, y, condition):
    return bg.where(condition, x, y)


@_operator(
    {"x": broadcast("..."), "value": broadcast("..."), "mask": _BROADCAST_MASK},
    "x, mask, value, out_grad", _PIR, call="x, mask, value", no_need_buffer="x, value",
)  # fmt: skip
def masked_fill(x, value, mask):
    return bg.where(mask, value, x)


@_operator(
    {"x": broadcast("..."), "zeros": broadcast("...")}, "x, out_grad, IntArray shape", _BOTH,
    "x_grad", call="x, list(seeds[0].shape)", no_need_buffer="x",
    idle={"shape": "is not read, as out_grad has that shape"},
)  # fmt: skip
def expand(x, zeros):
    return x + zeros


@_operator(
    {"x": "...", "target": broadcast("..."), "zeros": broadcast("...")}, "x, target, out_grad",
    _BOTH, "x_grad", call="x, target", shaped_like="target",
)  # fmt: skip
def reduce_as(x, target, zeros):
    """Paddle's result is this summed to the shape of `target`, so its cotangent is broadcast."""
    return x + zeros


@_operator(_BINARY, "x, y, out_grad, int axis = -1", _BOTH, no_need_buffer="x, y")
def add(x, y):
    return x + y


@_operator(_BINARY, "x, y, out_grad, int axis = -1", _BOTH, no_need_buffer="x, y")
def subtract(x, y):
    return x - y


@_operator(_BINARY, "x, y, out_grad, int axis = -1", _BOTH)
def multiply(x, y):
    return x * y


@_operator(_BINARY, "x, y, out, out_grad, int axis = -1", _BOTH)
def divide(x, y):
    return x / y


@_operator(_BINARY, "x, y, out_grad", _BOTH)
def elementwise_pow(x, y):
    return x**y


@_operator(_BINARY, "x, y, out_grad", _BOTH)
def maximum(x, y):
    return bg.maximum(x, y)


@_operator(_BINARY, "x, y, out_grad", _BOTH)
def minimum(x, y):
    return bg.minimum(x, y)


@_operator(_BINARY, "x, y, out_grad", _PIR)
def fmax(x, y):
    return bg.where((x >= y) | (y != y), x, y)


@_operator(_BINARY, "x, y, out_grad", _PIR)
def fmin(x, y):
    return bg.where((x <= y) | (y != y), x, y)


@_operator(_ALIKE, "x, y, out_grad", _PIR)
def atan2(x, y):
    return bg.atan2(x, y)


@_operator(_ALIKE, "x, y?, out_grad", ())
def swiglu(x, y):
    """Only with `y`: without it, Paddle takes the halves of `x`."""
    return bg.silu(x) * y


@_operator({"x": "... d", "y": "... d"}, "x, y, out_grad", _PIR)
def dot(x, y):
    return (x * y).sum("d")


@_operator(
    _REDUCTION, "x, out_grad, IntArray axis, bool keepdim, bool reduce_all = false", _BOTH,
    call="x, axis, None, keepdim", no_need_buffer="x",
)  # fmt: skip
def sum_(x):
    return x.sum("*d")


@_operator(_REDUCTION, f"x, out_grad, {_AXES}", _PIR, no_need_buffer="x")
def mean(x):
    return x.mean("*d")


@_operator(
    _REDUCTION, "x, out, out_grad, IntArray axis, bool keepdim, bool reduce_all", _BOTH,
    forward="Tensor x, IntArray axis, bool keepdim, bool reduce_all",
)  # fmt: skip
def prod(x):
    return x.prod("*d")


@_operator(_REDUCTION, f"x, out, out_grad, {_AXES}", _BOTH)
def max_(x):
    return x.max("*d")


@_operator(_REDUCTION, f"x, out, out_grad, {_AXES}", ("prim",))
def min_(x):
    return x.min("*d")


@_operator(_REDUCTION, f"x, out, out_grad, int64_t[] axis = {{}}, {_FLAGS}", _PIR)
def amax(x):
    return x.max("*d")


@_operator(_REDUCTION, f"x, out, out_grad, int64_t[] axis = {{}}, {_FLAGS}", _PIR)
def amin(x):
    return x.min("*d")


@_operator(
    _REDUCTION, "x, out, out_grad, int[] axis, bool keepdim, bool reduce_all", _PIR,
    call="x, axis, keepdim, reduce_all",
)  # fmt: skip
def logsumexp(x):
    return x.logsumexp("*d")


@_operator(
    _REDUCTION, "x, out_grad, int64_t[] axis, bool keepdim, bool unbiased, double correction", _PIR,
    idle={"unbiased": "has no effect: Paddle's kernels read only correction"},
)  # fmt: skip
def var(x, *, correction=1.0):
    return ((x - x.mean("*d")) ** 2).sum("*d") / (x.size("*d") - correction)


@_operator(
    _REDUCTION,
    "x, out, out_grad, float porder, int axis, float epsilon, bool keepdim, bool asvector",
    _BOTH,
    forward="Tensor x, float porder = 2, int axis = -1, float epsilon = 1.0e-12f, "
    "bool keepdim = false, bool asvector = false",
    idle={
        "epsilon": "does not change the norm, and so not its gradient. Paddle's CPU kernel adds "
        "it to a divisor, where this rule tests for 0"
    },
)
def p_norm(x, *, porder=2.0):
    size = abs(x)
    power = (size**porder).sum("*d")
    finite = bg.where(power == 0, 0, power ** (1 / porder))
    norm = bg.where(porder == -math.inf, size.min("*d"), finite)
    norm = bg.where(porder == math.inf, size.max("*d"), norm)
    return bg.where(porder == 0, (x != 0).sum("*d"), norm)
