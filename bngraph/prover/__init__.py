"""Proves two graphs equal over the reals, for all sizes, wherever both are defined."""

from bngraph.prover.equality import DEFAULT_BUDGET, Outcome, Prover, equal

__all__ = ["DEFAULT_BUDGET", "Outcome", "Prover", "equal"]
