"""cuDNN's per-activation mode of batch normalisation."""

import bngraph as bg
from bngraph.rules._pieces import blend, moments, standardize


@bg.rule(
    x="n c ...",
    scale=bg.param("c ...", init=1),
    bias=bg.param("c ...", init=0),
    running_mean=bg.state("c ...", init=0),
    running_var=bg.state("c ...", init=1),
)
def per_activation_norm(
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
    """Batch norm over the batch alone, with statistics and parameters for every position."""
    if training:
        count = x.size("n")
        bg.require(count != 1, "batch statistics need more than one sample")
        mean, var = moments(x, "n")
        running_mean.update(blend(running_mean, mean, momentum))
        running_var.update(blend(running_var, var * count / (count - 1), momentum))
    else:
        mean, var = running_mean, running_var
    return standardize(x, mean, var, eps) * scale + bias
