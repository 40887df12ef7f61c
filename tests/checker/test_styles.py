import pytest

import bngraph as bg
from tests.checker.backwards import (  # noqa: F401
    CASES,
    numpy_batch_norms,
    numpy_other_layers,
    own_forwards,
    torch_code,
    wider_language,
)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_verdict_diagnosis_and_conditions(case):
    report = bg.verify(case.backward, case.rule, **case.options)
    refuted = {name: each for name, each in report.outputs.items() if each.verdict == "refuted"}
    assert (report.verdict, refuted.keys()) == (case.verdict, case.wrong.keys()), report
    for name, words in case.wrong.items():
        assert words in refuted[name].diagnosis
    conditions = {each for output in report.outputs.values() for each in output.conditions}
    assert conditions == set(case.conditions)
    if case.verdict == "tested":
        assert all(".py line " in output.diagnosis for output in report.outputs.values())
