"""What the shipped norms have in common."""

import bngraph as bg

PER_CHANNEL = {
    "scale": bg.param("c", init=1),
    "bias": bg.param("c", init=0),
    "running_mean": bg.state("c", init=0),
    "running_var": bg.state("c", init=1),
}


def moments(x: bg.Tensor, axes: str) -> tuple[bg.Tensor, bg.Tensor]:
    """The mean and the biased variance."""
    mean = x.mean(axes)
    var = ((x - mean) ** 2).mean(axes)
    return mean, var


def standardize(x: bg.Tensor, mean: bg.Tensor, var: bg.Tensor, eps: float) -> bg.Tensor:
    inv_std = bg.rsqrt(var + eps)
    x_hat = (x - mean) * inv_std
    return x_hat


def blend(old: bg.Tensor, new: bg.Tensor, weight: float) -> bg.Tensor:
    """A moving average that gives `weight` to the new value. An infinite one stays so."""
    return (1 - weight) * old + weight * new
