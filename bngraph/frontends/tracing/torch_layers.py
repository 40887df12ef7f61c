"""The layers of `torch.nn.functional` that a forward may call, as PyTorch documents them."""

import math
from functools import partial
from typing import Any

from bngraph.frontends.tracing.array import combine, primitive
from bngraph.frontends.tracing.common_functions import Table
from bngraph.frontends.tracing.session import stop
from bngraph.graph import compositions


def _affine(value: Any, weight: Any, bias: Any, trailing: int = 0) -> Any:
    spread = (..., *[None] * trailing)
    value = value if weight is None else value * weight[spread]
    return value if bias is None else value + bias[spread]


def _standardized(x: Any, axes: Any, eps: Any) -> Any:
    return (x - x.mean(axes, True)) * (x.var(axes, False, True) + eps).rsqrt()


def _layer_norm(
    x: Any, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5
) -> Any:
    return _affine(_standardized(x, tuple(range(-len(normalized_shape), 0)), eps), weight, bias)


def _rms_norm(x: Any, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Any:
    if eps is None:
        stop("`rms_norm` takes its eps from the dtype")
    squares = (x**2).mean(tuple(range(-len(normalized_shape), 0)), True)
    return _affine(x * (squares + eps).rsqrt(), weight, None)


def _group_norm(
    x: Any, num_groups: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5
) -> Any:
    normalized = _standardized(x.reshape(x.shape[0], num_groups, -1), -1, eps).reshape(x.shape)
    return _affine(normalized, weight, bias, x.ndim - 2)


def _batch_norm(
    x: Any, running_mean: Any, running_var: Any, weight: Any = None, bias: Any = None,
    training: bool = False, momentum: Any = 0.1, eps: Any = 1e-5,
) -> Any:  # fmt: skip
    trailing = x.ndim - 2
    if not training:
        centred = _affine(x, None, -running_mean, trailing)
        normalized = _affine(centred, (running_var + eps).rsqrt(), None, trailing)
        return _affine(normalized, weight, bias, trailing)
    axes = (0, *range(2, x.ndim))
    count = math.prod(x.shape[axis] for axis in axes)
    if running_mean is not None:
        unbiased = x.var(axes, False) * count / (count - 1)
        running_mean.copy_((1 - momentum) * running_mean + momentum * x.mean(axes))
        running_var.copy_((1 - momentum) * running_var + momentum * unbiased)
    return _affine(_standardized(x, axes, eps), weight, bias, trailing)


def _instance_norm(x: Any, *, weight: Any = None, bias: Any = None, eps: Any = 1e-5) -> Any:
    return _affine(_standardized(x, tuple(range(2, x.ndim)), eps), weight, bias, x.ndim - 2)


def _gelu(x: Any, approximate: str = "none") -> Any:
    return combine(partial(compositions.gelu, approximate=approximate), x)


def _softplus(x: Any, beta: Any = 1, threshold: Any = 20) -> Any:
    return combine(compositions.softplus, x, beta, threshold)


LAYERS: Table = {
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "group_norm": _group_norm,
    "batch_norm": _batch_norm,
    "instance_norm": _instance_norm,
    "gelu": _gelu,
    "softplus": _softplus,
    "silu": lambda x: x * x.sigmoid(),
    "leaky_relu": lambda x, negative_slope=0.01: primitive("where")(x > 0, x, negative_slope * x),
    "linear": lambda x, weight, bias=None: _affine(x @ weight.t(), None, bias),
    "normalize": lambda x, p=2, axis=1, eps=1e-12: x / x.norm(p, axis, True).clamp_min(eps),
}
