"""Batch normalisation with PyTorch's conventions."""

import bngraph as bg


@bg.rule(
    x="n c ...",
    scale=bg.param("c", init=1),
    bias=bg.param("c", init=0),
    running_mean=bg.state("c", init=0),
    running_var=bg.state("c", init=1),
)
def batch_norm(
    x: bg.Tensor,
    scale: bg.Tensor,
    bias: bg.Tensor,
    running_mean: bg.Tensor,
    running_var: bg.Tensor,
    *,
    training: bool = True,
    eps: float = 1e-5,
    momentum: float = 0.1,
) -> bg.Tensor:
    """Batch norm as in PyTorch: momentum weights the new value; running variance is unbiased."""
    if training:
        count = x.size("n ...")
        bg.require(count != 1, "batch statistics need more than one value per channel")
        mean = x.mean("n ...")
        var = ((x - mean) ** 2).mean("n ...")
        running_mean.update((1 - momentum) * running_mean + momentum * mean)
        running_var.update((1 - momentum) * running_var + momentum * (var * count / (count - 1)))
    else:
        mean, var = running_mean, running_var
    inv_std = bg.rsqrt(var + eps)
    return (x - mean) * inv_std * scale + bias
