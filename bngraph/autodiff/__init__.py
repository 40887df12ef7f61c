"""Reverse and forward mode, and the simplification of what they give."""

from bngraph.autodiff.derivation import Derivation, derive
from bngraph.autodiff.derivatives import (
    Derivative,
    backward_of,
    jvp_of,
    second_jvp_of,
    second_order_of,
)

__all__ = [
    "Derivation",
    "Derivative",
    "backward_of",
    "derive",
    "jvp_of",
    "second_jvp_of",
    "second_order_of",
]
