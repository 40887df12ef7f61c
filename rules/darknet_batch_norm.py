"""Batch normalisation as Darknet's CPU forward computes it."""

import bngraph as bg
from bngraph.rules._pieces import PER_CHANNEL, blend


@bg.rule(x="n c ...", **PER_CHANNEL)
def darknet_batch_norm(
    x: bg.Tensor,
    scale: bg.Tensor,
    bias: bg.Tensor,
    running_mean: bg.Tensor,
    running_var: bg.Tensor,
    *,
    train: bool = True,
    eps: float = 1e-6,
    momentum: float = 0.99,
) -> bg.Tensor:
    """Batch norm as in Darknet: unbiased variance, and eps outside the root."""
    if train:
        count = x.size("n ...")
        bg.require(count != 1, "batch statistics need more than one value per channel")
        mean = x.mean("n ...")
        squares = ((x - mean) ** 2).sum("n ...")
        var = squares / (count - 1)
        # The root of var, written as a norm: sqrt has no finite slope on a constant channel.
        spread = bg.norm(x - mean, "n ...")
        std = spread / bg.sqrt(count - 1)
        running_mean.update(blend(running_mean, mean, 1 - momentum))
        running_var.update(blend(running_var, var, 1 - momentum))
    else:
        mean, var = running_mean, running_var
        std = bg.sqrt(var)
    inv_std = 1 / (std + eps)
    return (x - mean) * inv_std * scale + bias
