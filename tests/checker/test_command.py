import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from bngraph.checker import calling
from bngraph.cli import main

EXAMPLES = Path(__file__).parents[2] / "examples" / "verify"
EXIT_CODES = {"proved": 0, "refuted": 1, "tested": 3}
DOCUMENTED = [
    found
    for path in sorted(EXAMPLES.glob("*.py"))
    for found in re.findall(r"\$ bngraph (.*)\n *(\w+)", path.read_text().replace("\\\n", ""))
]
FROZEN = "return dy * scale * inv_std, (dy * (x - mean) * inv_std).sum(0), dy.sum(0)"


@pytest.fixture
def run(capsys):
    def command(line):
        with pytest.raises(SystemExit) as stop:
            main(shlex.split(line))
        return stop.value.code, *capsys.readouterr()

    return command


@pytest.fixture
def verify_source(run, tmp_path):
    def command(source, flags="--rule batch_norm --mode eval --layout NC"):
        (tmp_path / "user.py").write_text(source)
        return run(f"verify {shlex.quote(str(tmp_path / 'user.py'))} {flags}")

    return command


def function(body=FROZEN, parameters="x, scale, mean, inv_std, dy"):
    return f"import numpy as np\ndef backward({parameters}):\n    {body}\n"


@pytest.mark.parametrize(("line", "verdict"), DOCUMENTED)
def test_the_examples_do_what_they_say(line, verdict, run, monkeypatch):
    monkeypatch.chdir(EXAMPLES)
    code, out, _ = run(line)
    assert (code, out.partition(":")[0]) == (EXIT_CODES[verdict], verdict)


@pytest.mark.parametrize(
    ("arguments", "phrases"),
    [
        (
            "mxnet_frozen_statistics.py --rule batch_norm --mode eval",
            ["training formula", "dscale: proved"],
        ),
        (
            "paddle_composite_rule.py --rule batch_norm --layout NHWC --bind inv_var=inv_std",
            ["dx: proved", "divides by inv_std"],
        ),
        ("darknet_stages.py --rule batch_norm", ['sum(x - mean, "n l") = 0', "may be left out"]),
        ("darknet_stages.py --rule darknet_batch_norm", ["inside the square root", "N*L - 1"]),
        ("writes_running_statistics.py --rule batch_norm", ["state moving_var", "dx: proved"]),
    ],
)
def test_the_examples_are_explained(arguments, phrases, run, monkeypatch):
    monkeypatch.chdir(EXAMPLES)
    out = run(f"verify {arguments}")[1]
    assert [phrase for phrase in phrases if phrase not in out] == []


def test_json_has_the_fixed_keys_and_nothing_that_the_function_prints(verify_source):
    source = "print('loading')\n" + function(f"print(x.shape); {FROZEN}")
    code, out, _ = verify_source(source, "--rule batch_norm --layout NC --json")
    report = json.loads(out)
    assert (code, report["verdict"], report["warnings"]) == (1, "refuted", [])
    assert list(report["outputs"]) == ["dx", "dscale", "dbias"]
    assert (
        report["outputs"]["dbias"].items()
        >= {"verdict": "proved", "diagnosis": "", "conditions": []}.items()
    )
    assert report["counterexample"]["expected"] != report["counterexample"]["actual"]


def test_an_untraceable_function_exits_with_3_and_names_the_line(verify_source):
    code, out, _ = verify_source(function(f"dy = np.flip(np.flip(dy))\n    {FROZEN}"))
    assert code == 3
    assert "user.py line 3" in out


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("import no_such_module", "does not import: ModuleNotFoundError"),
        ("def backward(:", "does not import: SyntaxError"),
        ("def other(): pass", "no function named 'backward'"),
        ("backward = 3", "expected a function"),
        (function("return dy, dy.sum(0)"), "returns 2 results where (dx, dscale, dbias)"),
        (function("return dy, dy, dy, dy"), "returns 4 results"),
        (function("pass"), "returns None"),
        (function("return dy, dy.sum(0, keepdims=True), mean"), "shape (1, 5) for dscale"),
        (function("return dy, 'text', mean"), "returns a str for dscale"),
        (function("raise KeyError('gone')"), "user.py line 3 (`raise KeyError('gone')`): KeyError"),
        (function("raise SystemExit(0)"), "SystemExit"),
        (function(parameters="x, inv_var, dy"), "which is meant by `inv_var`?"),
        (function(parameters="x, saved_variance, dy"), "--bind saved_variance=inv_std"),
        (function(parameters="x, scael, dy"), "--bind scael=scale"),
        (function(parameters="dout, cache"), "--forward"),
        (function(parameters="gamma, weight, dy"), "both `gamma` and `weight`"),
    ],
)
def test_a_bad_file_exits_with_2_and_the_cause(source, message, verify_source):
    code, out, err = verify_source(source)
    assert (code, out) == (2, "")
    assert message in err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "give --rule RULE"),
        ("--rule batch_norm --bind nothing=x", "takes only"),
        ("--rule batch_norm --bind x=nothing", "`nothing`"),
        ("--rule batch_norm --returns dx,dx", "each once"),
        ("--rule batch_norm --returns dfoo", "--returns takes"),
        ("--rule batch_norm --set speed=1", "no option 'speed'"),
        ("--rule batch_norm --set rule=1", "cannot give 'rule'"),
        ("--rule batch_norm --input x=n", "not both"),
        ("--rule batch_norm --formula dx=dy", "either"),
        ("--rule batch_norm --device tpu", "cpu or cuda"),
        ("--forward backward", "--input 'x=n d'"),
        ("--forward backward --input 'x=n (d'", "input x: cannot read"),
        ("--forward backward --input 'x=n d'", "--input"),
    ],
)
def test_bad_flags_exit_with_2(flags, message, verify_source):
    code, _, err = verify_source(function(), flags)
    assert code == 2
    assert message in err


def test_a_function_that_never_returns_is_stopped(verify_source, monkeypatch):
    monkeypatch.setitem(calling.SECONDS_PER_CALL, "cpu", 0.2)
    code, _, err = verify_source(function("while True: pass"))
    assert code == 2
    assert "did not return" in err


def test_helpers_in_another_file_are_traced(verify_source, tmp_path):
    helper = "from numpy import ones\ndef total(a):\n    return ones(len(a)) @ a\n"
    (tmp_path / "neighbouring_helpers.py").write_text(helper)
    body = FROZEN.replace("dy.sum(0)", "neighbouring_helpers.total(dy)")
    assert verify_source("import neighbouring_helpers\n" + function(body))[0] == 0


def test_numpy_code_is_verified_without_importing_a_framework():
    script = (
        "import sys, bngraph as bg, bngraph.rules\n"
        "assert bg.verify('dbias = sum(dy)', bngraph.rules.batch_norm).verdict == 'proved'\n"
        "assert not {'torch', 'jax', 'paddle', 'cupy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
