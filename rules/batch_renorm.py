"""Batch renormalisation (Ioffe, 2017)."""

import bngraph as bg
from bngraph.rules._pieces import blend, moments


@bg.rule(
    x="n c ...",
    scale=bg.param("c", init=1),
    bias=bg.param("c", init=0),
    running_mean=bg.state("c", init=0),
    running_std=bg.state("c", init=1),
)
def batch_renorm(
    x: bg.Tensor,
    scale: bg.Tensor,
    bias: bg.Tensor,
    running_mean: bg.Tensor,
    running_std: bg.Tensor,
    *,
    training: bool = True,
    eps: float = 1e-5,
    momentum: float = 0.01,
    r_max: float = 3.0,
    d_max: float = 5.0,
) -> bg.Tensor:
    """Batch norm corrected towards the running statistics, by r and d, which have no gradient."""
    if training:
        mean, var = moments(x, "n ...")
        inv_std = bg.rsqrt(var + eps)
        std = 1 / inv_std
        r = bg.stop_gradient(bg.clip(std / running_std, 1 / r_max, r_max))
        d = bg.stop_gradient(bg.clip((mean - running_mean) / running_std, -d_max, d_max))
        x_hat = (x - mean) * inv_std * r + d
        running_mean.update(blend(running_mean, mean, momentum))
        running_std.update(blend(running_std, std, momentum))
    else:
        mean, var, inv_std = running_mean, running_std**2, 1 / running_std
        x_hat = (x - mean) * inv_std
    return x_hat * scale + bias
