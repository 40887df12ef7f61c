"""Softmax."""

import bngraph as bg


@bg.rule(x="... d")
def softmax(x: bg.Tensor) -> bg.Tensor:
    """Softmax over the last axis."""
    largest = x.max("d")
    weight = bg.exp(x - largest)
    total = weight.sum("d")
    return weight / total
