"""Layer normalisation modulated by a conditioning signal."""

import bngraph as bg
from bngraph.rules._pieces import moments, standardize


@bg.rule(x="n ... *d", scale="n *d", bias="n *d")
def adaptive_layer_norm(
    x: bg.Tensor, scale: bg.Tensor, bias: bg.Tensor, *, eps: float = 1e-5
) -> bg.Tensor:
    """Layer norm with a scale and a shift for each sample. For DiT's form, pass `1 + scale`."""
    mean, var = moments(x, "*d")
    return standardize(x, mean, var, eps) * scale + bias
