"""Root-mean-square normalisation (Zhang and Sennrich, 2019)."""

import bngraph as bg


@bg.rule(x="... *d", scale=bg.param("*d", init=1))
def rms_norm(x: bg.Tensor, scale: bg.Tensor, *, eps: float = 1e-5) -> bg.Tensor:
    """RMS norm over the trailing axes, as many as the scale has."""
    var = (x**2).mean("*d")
    inv_std = bg.rsqrt(var + eps)
    return x * inv_std * scale
