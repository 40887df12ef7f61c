"""What PyTorch's own norms do around the arithmetic, so that the drop-ins can do the same."""

from collections.abc import Sequence

import torch
from torch import Tensor

import bngraph as bg
from bngraph import rules
from bngraph.rules._pieces import PER_CHANNEL, blend, moments, standardize
from bngraph.torch.activations import widened
from bngraph.torch.dispatch import exporting
from bngraph.torch.modes import Mode, mode_of
from bngraph.torch.prepared import PLAIN_TENSORS

_HALVES = (torch.float16, torch.bfloat16)
_FLOATS = (*_HALVES, torch.float32, torch.float64)

# Where PyTorch's autocast has a policy for a norm, that policy is float32.
_CAST_TO_FLOAT32 = {
    name: tuple(
        device
        for device in ("cpu", "cuda", "xpu", "mps")
        if torch._C._dispatch_has_kernel_for_dispatch_key(
            f"aten::{name}", f"Autocast{device.upper()}"
        )
    )
    for name in ("batch_norm", "group_norm", "layer_norm", "rms_norm")
}


@bg.rule(x="n c ...", **PER_CHANNEL)
def tracked_instance_norm(
    x: bg.Tensor,
    scale: bg.Tensor,
    bias: bg.Tensor,
    running_mean: bg.Tensor,
    running_var: bg.Tensor,
    *,
    eps: float = 1e-5,
    momentum: float = 0.1,
) -> bg.Tensor:
    """Instance norm whose statistics, averaged over the samples, update running ones."""
    count = x.size("...")
    bg.require(count != 1, "instance statistics need more than one value per channel")
    mean, var = moments(x, "...")
    running_mean.update(blend(running_mean, mean.mean("n"), momentum))
    running_var.update(blend(running_var, var.mean("n") * count / (count - 1), momentum))
    return standardize(x, mean, var, eps) * scale + bias


TRACKED_INSTANCE_NORM = mode_of(tracked_instance_norm, {})
# By whether batch statistics are used.
BATCH_NORM = {
    training: mode_of(rules.batch_norm, {"training": training}, batch_axis="n")
    for training in (False, True)
}


def ordinary(input: Tensor, others: Sequence[Tensor | None], any_floats: bool = False) -> bool:
    """Whether a rule should take these tensors. Their shapes are checked by the rule."""
    if type(input) not in PLAIN_TENSORS or input.is_nested or input.layout is not torch.strided:
        return False
    dtype = input.dtype
    for tensor in others:
        if tensor is None:
            continue
        if type(tensor) not in PLAIN_TENSORS:
            return False
        if tensor.dtype is not dtype:
            mixed = tensor.dtype is torch.float32 and dtype in _HALVES
            if not (mixed or (any_floats and tensor.dtype in _FLOATS)):
                return False
    return dtype in _FLOATS and not exporting()


def ordinary_batch_norm(
    input: Tensor, tensors: Sequence[Tensor | None], training: bool, eps: float
) -> bool:
    """`tensors` are the weight, the bias and the two running statistics."""
    return (
        ordinary(input, tensors)
        and (tensors[2] is None) == (tensors[3] is None)
        and (eps > 0 or (eps == 0 and not training))
    )


def autocast(name: str, input: Tensor) -> Tensor:
    return input.float() if _autocast_widens(name, input) else input


def under_autocast(name: str, mode: Mode, input: Tensor) -> tuple[Mode, Tensor]:
    """Where PyTorch would first make a float32 copy, the kernels read the input as it is."""
    if not _autocast_widens(name, input):
        return mode, input
    # A compiler can fuse the cast into whatever made the input.
    return (mode, input.float()) if torch.compiler.is_compiling() else (widened(mode), input)


def _autocast_widens(name: str, input: Tensor) -> bool:
    if type(input) not in PLAIN_TENSORS or input.dtype not in _HALVES:
        return False
    device = input.device.type
    return device in _CAST_TO_FLOAT32[name] and torch.is_autocast_enabled(device)


def laid_out(input: Tensor) -> Tensor:
    """A rule's output lies in memory as its input does; PyTorch's is contiguous or channels-last.

    Models rely on that when they `view` the output.
    """
    if input.is_contiguous():
        return input
    if input.dim() in (4, 5):
        batch, channel, *spatial = input.stride()
        order = (batch, *spatial, channel)
        if channel > 0 and all(order[at] >= order[at + 1] for at in range(len(order) - 1)):
            return input
    return input.contiguous()
