"""The end of a residual block."""

import bngraph as bg
from bngraph.rules._pieces import PER_CHANNEL
from bngraph.rules.batch_norm import batch_norm


@bg.rule(x="n c ...", **PER_CHANNEL, residual="n c ...")
def batch_norm_add_relu(
    x: bg.Tensor,
    scale: bg.Tensor,
    bias: bg.Tensor,
    running_mean: bg.Tensor,
    running_var: bg.Tensor,
    residual: bg.Tensor,
    *,
    training: bool = True,
    eps: float = 1e-5,
    momentum: float = 0.1,
) -> bg.Tensor:
    """relu(batch_norm(x) + residual)."""
    normalized = batch_norm(
        x, scale, bias, running_mean, running_var, training=training, eps=eps, momentum=momentum
    )
    total = normalized + residual
    return bg.relu(total)
