"""Triton's language and launches, on the machines of `kernels`, with no card."""
