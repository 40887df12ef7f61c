"""Batch normalisation of padded batches."""

import bngraph as bg
from bngraph.rules._pieces import PER_CHANNEL, blend, standardize


@bg.rule(x="n c ...", **PER_CHANNEL, mask=bg.mask("n ..."))
def masked_batch_norm(
    x: bg.Tensor,
    scale: bg.Tensor,
    bias: bg.Tensor,
    running_mean: bg.Tensor,
    running_var: bg.Tensor,
    mask: bg.Tensor,
    *,
    training: bool = True,
    eps: float = 1e-5,
    momentum: float = 0.1,
) -> bg.Tensor:
    """Batch norm of the positions where `mask` is true. The others give 0, whatever they hold."""
    if training:
        valid = mask.sum("n ...")
        count = bg.maximum(valid, 1)
        mean = bg.where(mask, x, 0).sum("n ...") / count
        var = bg.where(mask, (x - mean) ** 2, 0).sum("n ...") / count
        # With too few values for a statistic, its running value stays as it is.
        new_mean = blend(running_mean, mean, momentum)
        new_var = blend(running_var, var * count / bg.maximum(valid - 1, 1), momentum)
        running_mean.update(bg.where(valid > 0, new_mean, running_mean))
        running_var.update(bg.where(valid > 1, new_var, running_var))
    else:
        mean, var = running_mean, running_var
    return bg.where(mask, standardize(x, mean, var, eps) * scale + bias, 0)
