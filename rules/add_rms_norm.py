"""The residual addition and RMS norm between two transformer blocks."""

import bngraph as bg
from bngraph.rules.rms_norm import rms_norm


@bg.rule(x="... *d", scale=bg.param("*d", init=1), residual="... *d")
def add_rms_norm(
    x: bg.Tensor, scale: bg.Tensor, residual: bg.Tensor, *, eps: float = 1e-5
) -> tuple[bg.Tensor, bg.Tensor]:
    """Returns rms_norm(x + residual), and that sum for the next block."""
    total = x + residual
    y = rms_norm(total, scale, eps=eps)
    return y, total
