"""Group normalisation (Wu and He, 2018)."""

import bngraph as bg
from bngraph.rules._pieces import moments, standardize


@bg.rule(
    x="n (groups k) ...",
    scale=bg.param("(groups k)", init=1),
    bias=bg.param("(groups k)", init=0),
)
def group_norm(
    x: bg.Tensor, scale: bg.Tensor, bias: bg.Tensor, *, groups: int = 32, eps: float = 1e-5
) -> bg.Tensor:
    """Group norm: statistics for each sample and each of `groups` runs of channels."""
    mean, var = moments(x, "k ...")
    return standardize(x, mean, var, eps) * scale + bias
