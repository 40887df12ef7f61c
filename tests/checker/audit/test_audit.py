import json
from dataclasses import replace

import pytest

from bngraph.checker.audit import audit, probes
from bngraph.checker.audit.checks import audit_framework
from bngraph.checker.audit.frameworks import Engine, framework_named
from bngraph.cli import main


def assert_reproduces(script):
    with pytest.raises(AssertionError):
        exec(script, {})


def test_pytorch_has_only_its_wrong_nested_forward_derivative(capsys):
    with pytest.raises(SystemExit) as stop:
        main(["audit", "torch", "--json"])
    report = json.loads(capsys.readouterr().out)
    (finding,) = report["findings"]
    assert (stop.value.code, report["not_checked"]) == (1, [])
    assert "forward over forward" in finding["summary"]
    assert all(call["training"] or not call["track_running_stats"] for call in finding["calls"])
    assert_reproduces(finding["script"])
    # The value that the script expects is PyTorch's own, by reverse mode.
    exec(finding["script"].replace("'forward over forward'", "'reverse over reverse'"), {})


@pytest.mark.filterwarnings("ignore")
def test_paddles_defects_are_found_and_reproduced():
    findings = {finding.condition: finding for finding in audit("paddle").findings}
    mode = "is_test=True and use_global_stats=False and trainable_statistics=True"
    assert findings.keys() == {
        mode,
        "x needs no gradient",
        "layout=NHWC and x needs no gradient",
        "bias needs no gradient; or scale needs no gradient",
    }
    assert findings[mode].summary.startswith("dx and dscale: wrong, because the forward and the")
    assert len(findings[mode].engines) == 4
    assert findings["x needs no gradient"].engines == ["static (PIR) composite rule"]
    for finding in findings.values():
        assert_reproduces(finding.script)


@pytest.mark.parametrize(
    ("name", "problem"),
    [
        ("running_var", "the backward writes state"),
        ("new running_mean", "does not update the state exactly"),
        ("dy", "an input is overwritten"),
        ("y", "not the output of the mode"),
        ("dbias", "not the gradient"),
    ],
)
def test_a_planted_fault_is_found_with_its_condition(name, problem):
    def planted(**arguments):
        seen = probes.torch_gradients(**arguments, track_running_stats=True, affine=True)
        if name in seen and arguments["layout"] == "NHWC" and not arguments["training"]:
            seen[name] = seen[name] + 1
        return seen

    framework = replace(
        framework_named("torch"),
        flags=["training"],
        options=lambda flags: {**flags, "momentum": 0.25},
        engines=[Engine("cpu", planted)],
    )
    (finding,) = audit_framework(framework).findings
    assert problem in finding.summary
    assert finding.condition == "layout=NHWC and training=False"
