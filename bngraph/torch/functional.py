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
from bngraph.graph.node import Node
from bngraph.torch.activations import followed_by
from bngraph.torch.dispatch import run
from bngraph.torch.eager import again
from bngraph.torch.modes import Mode, mode_of
from bngraph.torch.stock_calls import (
    BATCH_NORM,
    TRACKED_INSTANCE_NORM,
    autocast,
    laid_out,
    ordinary,
    ordinary_batch_norm,
    under_autocast,
)

__all__ = ["batch_norm", "group_norm", "instance_norm", "layer_norm", "rms_norm"]

_GROUP_NORM = mode_of(rules.group_norm, {}, open_axis="groups")
_INSTANCE_NORM = mode_of(rules.instance_norm, {})
_LAYER_NORM = mode_of(rules.layer_norm, {}, open_axis="*d")
_RMS_NORM = mode_of(rules.rms_norm, {}, open_axis="*d")


def _attempt(
    mode: Mode, input: Tensor, *rest: Any, lengths: tuple[int, ...] = (), then: Node | None = None
) -> Tensor | None:
    try:
        mode = followed_by(mode, then) if then else mode
        return run(mode, (laid_out(input), *rest), lengths, optional=True)[0]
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
        mode = BATCH_NORM[bool(training)]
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
    arguments = input, running_mean, running_var, weight, bias, use_input_stats, momentum, eps
    output = try_instance_norm(*arguments)
    return stock.instance_norm(*arguments) if output is None else output


def try_instance_norm(
    input: Tensor, mean: Tensor | None, var: Tensor | None, weight: Tensor | None,
    bias: Tensor | None, use_input_stats: bool, momentum: float, eps: float,
    then: Node | None = None,
) -> Tensor | None:  # fmt: skip
    """Each `try_` function gives `None` for a call that no rule takes. `then` is an activation."""
    tensors = weight, bias, mean, var
    if not ordinary(input, tensors) or (mean is None) != (var is None):
        return None
    if mean is not None or not use_input_stats:
        mode = TRACKED_INSTANCE_NORM if use_input_stats else BATCH_NORM[False]
        return _attempt(mode, input, *tensors, eps, momentum, then=then)
    has_spread = any(length != 1 for length in input.shape[2:])
    return _attempt(_INSTANCE_NORM, input, weight, bias, eps, then=then) if has_spread else None


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """As `torch.nn.functional.group_norm`."""
    output = try_group_norm(input, num_groups, weight, bias, eps)
    return stock.group_norm(input, num_groups, weight, bias, eps) if output is None else output


def try_group_norm(
    input: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float,
    then: Node | None = None,
) -> Tensor | None:  # fmt: skip
    if outputs := again(followed_by(_GROUP_NORM, then), (input, weight, bias, eps), (groups,)):
        return outputs[0]
    mode, cast = under_autocast("group_norm", _GROUP_NORM, input)
    if not (ordinary(cast, (weight, bias)) and _has_groups(input, groups)):
        return None
    return _attempt(mode, cast, weight, bias, eps, lengths=(groups,), then=then)


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """As `torch.nn.functional.layer_norm`."""
    output = try_layer_norm(input, normalized_shape, weight, bias, eps)
    if output is None:
        return stock.layer_norm(input, normalized_shape, weight, bias, eps)
    return output


def try_layer_norm(
    input: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float,
    then: Node | None = None,
) -> Tensor | None:  # fmt: skip
    if not _is_shape(shape):
        return None
    if outputs := again(followed_by(_LAYER_NORM, then), (input, weight, bias, eps), tuple(shape)):
        return outputs[0]
    mode, cast = under_autocast("layer_norm", _LAYER_NORM, input)
    if not ordinary(cast, (weight, bias)):
        return None
    return _attempt(mode, cast, weight, bias, eps, lengths=tuple(shape), then=then)


def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    """As `torch.nn.functional.rms_norm`."""
    output = try_rms_norm(input, normalized_shape, weight, eps)
    return stock.rms_norm(input, normalized_shape, weight, eps) if output is None else output


def try_rms_norm(
    input: Tensor, shape: Sequence[int], weight: Tensor | None, eps: float | None,
    then: Node | None = None,
) -> Tensor | None:  # fmt: skip
    mode, cast = under_autocast("rms_norm", _RMS_NORM, input)
    if not (ordinary(cast, (weight,), any_floats=True) and _is_shape(shape)):
        return None
    computed_in = torch.float64 if input.dtype is torch.float64 else torch.float32
    small = torch.finfo(computed_in).eps if eps is None else eps
    return _attempt(mode, cast, weight, small, lengths=tuple(shape), then=then)


def _has_groups(input: Tensor, groups: int) -> bool:
    """PyTorch refuses a lone sample with one value in each group and, from 2.14, an empty one."""
    count = input.numel()
    return groups > 0 and count != groups and (count > 0 or all(n > 0 for n in input.shape[1:]))


def _is_shape(shape: object) -> bool:
    return isinstance(shape, (tuple, list)) and len(shape) > 0
