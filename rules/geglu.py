"""Gated linear units (Shazeer, 2020)."""

from typing import Literal

import bngraph as bg


@bg.rule(a="...", b="...")
def geglu(
    a: bg.Tensor, b: bg.Tensor, *, approximate: Literal["none", "tanh"] = "none"
) -> bg.Tensor:
    """gelu(a) * b. Both may be views of one packed array."""
    return bg.gelu(a, approximate) * b
