"""Cross entropy between logits and class labels."""

from typing import Literal

import bngraph as bg


@bg.rule(x="n c ...", target=bg.label("n ..."))
def cross_entropy(
    x: bg.Tensor,
    target: bg.Tensor,
    *,
    reduction: Literal["mean", "sum", "none"] = "mean",
    ignore_index: float = -100,
    label_smoothing: float = 0.0,
) -> bg.Tensor:
    """Cross entropy as in PyTorch, with a loss that is at least float32."""
    log_total = x.logsumexp("c")
    # Without smoothing, a logit of minus infinity must not meet a weight of 0.
    smoothed = bg.where(label_smoothing != 0, label_smoothing * x.mean("c"), 0)
    kept = target != ignore_index
    each = bg.where(kept, log_total - (1 - label_smoothing) * x.take(target, "c") - smoothed, 0)
    loss = each if reduction == "none" else each.sum()
    if reduction == "mean":
        loss = loss / kept.sum()
    return bg.result(loss, dtype=(x, "float32"))
