"""`bngraph audit paddle --op` on the installed wheel, whose defects are known."""

import json
import re
import signal
import subprocess
import sys

import pytest

import bngraph as bg
from bngraph.checker.audit.operators import audit_operators
from bngraph.cli import main

DEFECTS = {
    "sum": ("raises", "axis is out of order"),
    "mean": ("raises", "axis is out of order"),
    "fmax": ("y_grad has the wrong shape", "y is broadcast, shapes are dynamic"),
    "fmin": ("y_grad has the wrong shape", "y is broadcast, shapes are dynamic"),
    "swiglu": ("crashes (SIGSEGV)", "y_grad is not requested"),
    "p_norm": ("x_grad is wrong", "asvector=true, porder is inf"),
    "pow": ("x_grad is wrong", "y is 0"),
    "maximum": ("x_grad has the wrong shape", "rank=0"),
}


@pytest.mark.sample(0)
@pytest.mark.parametrize("op", DEFECTS)
def test_a_known_defect_is_found_and_its_script_fails(op):
    (summary, condition), finding = DEFECTS[op], audit_operators(op).findings[0]
    assert summary in finding.summary and condition in finding.condition
    assert finding.engines == ["PIR composite rule"] and "bngraph" not in finding.script
    done = subprocess.run([sys.executable, "-c", finding.script], capture_output=True, text=True)
    if op == "swiglu":
        assert done.returncode == -signal.SIGSEGV
    else:
        assert done.returncode and re.search("AssertionError|InvalidArgumentError", done.stderr)


@pytest.mark.sample(0)
@pytest.mark.parametrize(
    ("op", "engine", "condition"),
    [
        ("p_norm", "kernel", "epsilon is 0.25"),
        ("masked_fill", "PIR composite rule", "rank=1"),
        ("maximum_double", "eager, prim on", "zeros and ties"),
    ],
)
def test_idle_attributes_and_higher_orders_are_checked(op, engine, condition):
    findings = audit_operators(op).findings
    finding = next(e for e in findings if e.engines == [engine] and condition in e.condition)
    done = subprocess.run([sys.executable, "-c", finding.script], capture_output=True, text=True)
    assert "AssertionError" in done.stderr


@pytest.mark.sample(0)
@pytest.mark.parametrize("op", ["div_scale", "expand", "tanh_triple"])
def test_nothing_is_found_in_what_is_right(op):
    report = audit_operators(op)
    assert (report.findings, report.not_checked) == ([], [])


@pytest.mark.parametrize(
    ("op", "status"), [pytest.param("tanh", 0, marks=pytest.mark.sample(0)), ("pow", 1)]
)
def test_the_exit_status(op, status, capsys):
    try:
        code = main(["audit", "paddle", "--op", op, "--json"])
    except SystemExit as stop:
        code = stop.code
    report = json.loads(capsys.readouterr().out)
    assert (code or 0, len(report["findings"]), report["not_checked"]) == (status, status, [])


@pytest.mark.parametrize(
    ("op", "message"), [("fmx", "did you mean fmax"), ("dropout", "cannot be")]
)
def test_bad_input(op, message):
    with pytest.raises(bg.OptionError, match=message):
        audit_operators(op)
