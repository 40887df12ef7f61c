"""Checks a hand-written backward: a proof for all sizes, or a counterexample and its reason."""
