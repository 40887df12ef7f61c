"""Instance normalisation (Ulyanov, Vedaldi and Lempitsky, 2016)."""

import bngraph as bg
from bngraph.rules._pieces import moments, standardize


@bg.rule(x="n c ...", scale=bg.param("c", init=1), bias=bg.param("c", init=0))
def instance_norm(
    x: bg.Tensor, scale: bg.Tensor, bias: bg.Tensor, *, eps: float = 1e-5
) -> bg.Tensor:
    """Instance norm: statistics for each sample and channel."""
    mean, var = moments(x, "...")
    return standardize(x, mean, var, eps) * scale + bias
