"""No verdict is false, whatever a backward hides behind."""

from collections import Counter
from unittest.mock import MagicMock

import pytest

import bngraph as bg
from bngraph.checker import examination
from tests.checker.disguises import calls, disguised, excludes, wrong_gradients

BATCH = 50


def judge(seed):
    """Whether the backward is right, and its verdict."""
    case = disguised(seed)
    function = case.load()
    wrong = {call: wrong_gradients(case, function, call) for call in calls(case)}
    has_other_forward = case.against_rule and "normalise(x, 2 * eps)" in case.source
    try:
        report = case.verify()
    except bg.Error:
        return not any(wrong.values()), "refused"
    shown = f"seed {seed}\n{case.source}\n{report}"
    assert bool(report.faults) == has_other_forward, shown
    for name, output in report.outputs.items():
        failing = [call for call in wrong if name in wrong[call]]
        assert failing or output.verdict != "refuted", shown
        for call in failing if output.verdict == "proved" else ():
            assert any(excludes(each, call) for each in output.conditions), f"{call}\n{shown}"
    return not (has_other_forward or any(wrong.values())), str(report.verdict)


@pytest.mark.sample(3)
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("start", range(0, 5000, BATCH))
def test_no_verdict_is_false(start, monkeypatch, record_property):
    if start % (20 * BATCH):
        # Explaining a verdict takes most of the time, and cannot change it.
        monkeypatch.setattr(examination, "Explanation", lambda *_: MagicMock())
        monkeypatch.setattr(examination, "shrink", lambda failure, _: failure.trial)
    seen = Counter(map(judge, range(start, start + BATCH)))
    record_property("verdicts", dict(seen))
    right = sum(count for (is_right, _), count in seen.items() if is_right)
    assert seen[True, "proved"] >= right / 2 > 0
    assert seen[False, "refuted"] >= (BATCH - right) / 2 > 0
