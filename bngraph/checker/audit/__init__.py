"""Checks an installed framework's batch norm from outside, against the shipped rule for it."""

from bngraph.checker.audit.checks import audit
from bngraph.checker.audit.findings import Audit, Finding

__all__ = ["Audit", "Finding", "audit"]
