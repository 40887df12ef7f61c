"""Ghost batch normalisation (Hoffer, Hubara and Soudry, 2017)."""

import bngraph as bg
from bngraph.rules._pieces import PER_CHANNEL, blend, moments, standardize


@bg.rule(x="(ghosts ghost_size) c ...", **PER_CHANNEL)
def ghost_batch_norm(
    x: bg.Tensor,
    scale: bg.Tensor,
    bias: bg.Tensor,
    running_mean: bg.Tensor,
    running_var: bg.Tensor,
    *,
    training: bool = True,
    ghost_size: int = 32,
    eps: float = 1e-5,
    momentum: float = 0.1,
) -> bg.Tensor:
    """Batch norm within runs of `ghost_size` samples; their average updates the state once."""
    if training:
        count = x.size("ghost_size ...")
        bg.require(count != 1, "batch statistics need more than one value per ghost and channel")
        mean, var = moments(x, "ghost_size ...")
        running_mean.update(blend(running_mean, mean.mean("ghosts"), momentum))
        running_var.update(blend(running_var, var.mean("ghosts") * count / (count - 1), momentum))
    else:
        mean, var = running_mean, running_var
    return standardize(x, mean, var, eps) * scale + bias
