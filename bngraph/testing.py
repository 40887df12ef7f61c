"""For test suites."""

from typing import Any

from bngraph.checker import Report, Verdict, verify
from bngraph.graph.definition import Rule

__all__ = ["assert_backward"]


def assert_backward(
    backward: Any, rule: Rule | None = None, *, require_proof: bool = False, **arguments: Any
) -> Report:
    """Fails, with the whole report, if `bg.verify` refutes `backward` on these arguments.

    With `require_proof`, it also fails if the backward was only tested.
    """
    __tracebackhide__ = True
    report = verify(backward, rule, **arguments)
    if report.verdict is Verdict.REFUTED or (require_proof and report.verdict is Verdict.TESTED):
        raise AssertionError(str(report))
    return report
