"""The norms of `torch.nn.functional`, with the same arguments, run by bngraph's rules.

A call that no rule takes goes to PyTorch's own function, which then raises its usual error or
handles the case: tensor subclasses, nested and complex tensors, and calls that are being exported.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as stock

from bngraph import rules
from bngraph.errors import ArrayError, OptionError, ShapeError
from bngraph.torch.dispatch import run
from bngraph.torch.modes import Mode, mode_of
from bngraph.torch.stock_calls import (
    BATCH_NORM,
    TRACKED_INSTANCE_NORM,
    autocast,
    laid_out,
    ordinary,
    ordinary_batch_norm,
)

__all__ = ["batch_norm", "group_norm", "instance_norm", "layer_norm", "rms_norm"]

_GROUP_NORM = mode_of(rules.group_norm, {}, open_axis="groups")
_INSTANCE_NORM = mode_of(rules.instance_norm, {})
_LAYER_NORM = mode_of(rules.layer_norm, {}, open_axis="*d")
_RMS_NORM = mode_of(rules.rms_norm, {}, open_axis="*d")


def _attempt(mode: Mode, input: Tensor, *rest: Any, lengths: tuple[int, ...] = ()) -> Tensor | None:
    try:
        return run(mode, (laid_out(input), *rest), lengths)[0]
    except (ArrayError, OptionError, ShapeError):
        return None


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """As `torch.nn.functional.batch_norm`."""
    tensors, output = (weight, bias, running_mean, running_var), None
    if ordinary_batch_norm(input, tensors, training, eps):
        mode = BATCH_NORM["plain", bool(training)]
        output = _attempt(mode, autocast("batch_norm", input), *tensors, eps, momentum)
    if output is None:
        return stock.batch_norm(
            input, running_mean, running_var, weight, bias, training, momentum, eps
        )
    return output


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """As `torch.nn.functional.instance_norm`."""
    tensors, output = (weight, bias, running_mean, running_var), None
    if ordinary(input, tensors) and (running_mean is None) == (running_var is None):
        if not use_input_stats:
            output = _attempt(BATCH_NORM["plain", False], input, *tensors, eps, momentum)
        elif running_mean is not None:
            output = _attempt(TRACKED_INSTANCE_NORM, input, *tensors, eps, momentum)
        elif any(length != 1 for length in input.shape[2:]):
            output = _attempt(_INSTANCE_NORM, input, weight, bias, eps)
    if output is None:
        return stock.instance_norm(
            input, running_mean, running_var, weight, bias, use_input_stats, momentum, eps
        )
    return output


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """As `torch.nn.functional.group_norm`."""
    cast, output = autocast("group_norm", input), None
    if ordinary(cast, (weight, bias)) and _has_groups(input, num_groups):
        output = _attempt(_GROUP_NORM, cast, weight, bias, eps, lengths=(num_groups,))
    return stock.group_norm(input, num_groups, weight, bias, eps) if output is None else output


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """As `torch.nn.functional.layer_norm`."""
    cast, output = autocast("layer_norm", input), None
    if ordinary(cast, (weight, bias)) and _is_shape(normalized_shape):
        output = _attempt(_LAYER_NORM, cast, weight, bias, eps, lengths=tuple(normalized_shape))
    if output is None:
        return stock.layer_norm(input, normalized_shape, weight, bias, eps)
    return output


def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    """As `torch.nn.functional.rms_norm`."""
    cast, output = autocast("rms_norm", input), None
    if ordinary(cast, (weight,), any_floats=True) and _is_shape(normalized_shape):
        computed_in = torch.float64 if input.dtype is torch.float64 else torch.float32
        small = torch.finfo(computed_in).eps if eps is None else eps
        output = _attempt(_RMS_NORM, cast, weight, small, lengths=tuple(normalized_shape))
    return stock.rms_norm(input, normalized_shape, weight, eps) if output is None else output


def _has_groups(input: Tensor, groups: int) -> bool:
    """PyTorch refuses a lone sample with one value in each group and, from 2.14, an empty one."""
    count = input.numel()
    return groups > 0 and count != groups and (count > 0 or all(n > 0 for n in input.shape[1:]))


def _is_shape(shape: object) -> bool:
    return isinstance(shape, tuple | list) and len(shape) > 0
