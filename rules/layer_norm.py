"""Layer normalisation (Ba, Kiros and Hinton, 2016)."""

import bngraph as bg
from bngraph.rules._pieces import moments, standardize


@bg.rule(x="... *d", scale=bg.param("*d", init=1), bias=bg.param("*d", init=0))
def layer_norm(x: bg.Tensor, scale: bg.Tensor, bias: bg.Tensor, *, eps: float = 1e-5) -> bg.Tensor:
    """Layer norm over the trailing axes, as many as the scale has."""
    mean, var = moments(x, "*d")
    return standardize(x, mean, var, eps) * scale + bias
