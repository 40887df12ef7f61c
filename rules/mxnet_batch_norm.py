"""Batch normalisation with the conventions and defaults of MXNet's operator."""

import bngraph as bg
from bngraph.rules._pieces import PER_CHANNEL, blend, moments, standardize


@bg.rule(x="n c ...", **PER_CHANNEL)
def mxnet_batch_norm(
    x: bg.Tensor,
    scale: bg.Tensor,
    bias: bg.Tensor,
    running_mean: bg.Tensor,
    running_var: bg.Tensor,
    *,
    is_train: bool = True,
    use_global_stats: bool = False,
    fix_gamma: bool = True,
    eps: float = 1e-3,
    momentum: float = 0.9,
) -> bg.Tensor:
    """Batch norm as in MXNet: `fix_gamma` takes the scale as 1, so its gradient is 0."""
    if is_train and not use_global_stats:
        mean, var = moments(x, "n ...")
        running_mean.update(blend(running_mean, mean, 1 - momentum))
        running_var.update(blend(running_var, var, 1 - momentum))
    else:
        mean, var = running_mean, running_var
    return standardize(x, mean, var, eps) * (1 if fix_gamma else scale) + bias
