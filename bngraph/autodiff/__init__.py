"""Reverse and forward mode, and the simplification of what they give."""

from bngraph.autodiff.derivatives import Derivative, backward_of, jvp_of, second_order_of

__all__ = ["Derivative", "backward_of", "jvp_of", "second_order_of"]
