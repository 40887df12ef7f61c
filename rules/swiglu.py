"""Gated linear units (Shazeer, 2020)."""

import bngraph as bg


@bg.rule(a="...", b="...")
def swiglu(a: bg.Tensor, b: bg.Tensor) -> bg.Tensor:
    """silu(a) * b. Both may be views of one packed array."""
    return bg.silu(a) * b
