"""The RMS norm of queries or keys, and the rotary embedding that follows it (Su et al., 2021)."""

import bngraph as bg


@bg.rule(x="... t (two k)", scale=bg.param("(two k)", init=1), cos="t (two k)", sin="t (two k)")
def qk_norm_rope(
    x: bg.Tensor,
    scale: bg.Tensor,
    cos: bg.Tensor,
    sin: bg.Tensor,
    *,
    two: int = 2,
    eps: float = 1e-6,
) -> bg.Tensor:
    """RMS norm over each head, whose two halves are then rotated, as in Qwen3 and Gemma 3."""
    inv_std = bg.rsqrt((x**2).mean("two k") + eps)
    normalized = x * inv_std * scale
    first, second = normalized.unbind("two")
    return normalized * cos + bg.stack([-second, first], "two") * sin
