"""Weight standardisation (Qiao et al., 2019)."""

import bngraph as bg
from bngraph.rules._pieces import moments, standardize


@bg.rule(x="out_channels ...")
def weight_standardization(x: bg.Tensor, *, eps: float = 1e-5) -> bg.Tensor:
    """Gives each output channel of a weight mean 0 and variance 1."""
    mean, var = moments(x, "...")
    return standardize(x, mean, var, eps)
