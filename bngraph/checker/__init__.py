"""Checks a hand-written backward: a proof for all sizes, or a counterexample and its reason."""

from bngraph.checker.report import Report, Verdict
from bngraph.checker.verification import verify

__all__ = ["Report", "Verdict", "verify"]
