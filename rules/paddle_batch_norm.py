"""Batch normalisation with Paddle's conventions, which ONNX, Keras and Flax share."""

import bngraph as bg
from bngraph.rules._pieces import PER_CHANNEL, blend, moments, standardize


@bg.rule(x="n c ...", **PER_CHANNEL)
def paddle_batch_norm(
    x: bg.Tensor,
    scale: bg.Tensor,
    bias: bg.Tensor,
    running_mean: bg.Tensor,
    running_var: bg.Tensor,
    *,
    is_test: bool = False,
    use_global_stats: bool = False,
    trainable_statistics: bool = False,
    eps: float = 1e-5,
    momentum: float = 0.9,
) -> bg.Tensor:
    """Batch norm as in Paddle: momentum keeps the old value; running variance is biased."""
    if use_global_stats or (is_test and not trainable_statistics):
        mean, var = running_mean, running_var
    else:
        mean, var = moments(x, "n ...")
        running_mean.update(blend(running_mean, mean, 1 - momentum))
        running_var.update(blend(running_var, var, 1 - momentum))
    return standardize(x, mean, var, eps) * scale + bias
