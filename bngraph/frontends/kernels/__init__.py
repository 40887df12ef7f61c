"""Runs code that works on addresses, as Triton and C do: on numbers, or for all sizes at once."""
