"""Exit code 1 means a refutation or a failed check. Files work as people save them."""

import os
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

from bngraph.cli import main, run_command

RULE = """import bngraph as bg

@bg.rule(x="n d")
def centred(x):
    μ = x.mean("d")
    return (x - μ) * μ
"""


def exit_code(*arguments):
    with pytest.raises(SystemExit) as stop:
        main(list(map(str, arguments)))
    return stop.value.code


def test_a_console_that_lacks_a_letter(tmp_path):
    (tmp_path / "rule.py").write_text(RULE, "utf-8")
    command = [sys.executable, "-m", "bngraph", "derive", tmp_path / "rule.py"]
    narrow = os.environ | {"PYTHONIOENCODING": "ascii"}
    assert (
        b"\\u03bc = " in subprocess.run(command, env=narrow, capture_output=True, check=True).stdout
    )


@pytest.mark.parametrize("error", [OSError(28, "No space left"), ValueError("two\nlines")])
def test_any_other_failure_is_one_line(error, monkeypatch, capsys):
    def fail(*_):
        raise error

    monkeypatch.setattr(run_command, "load_rule", fail)
    assert exit_code("run", "softmax", "--shape", "2,3") == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith(f"error: {type(error).__name__}")


def test_a_closed_pipe_is_no_refutation():
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-u", "-m", "bngraph", "derive", "softmax"]
    assert subprocess.run(command, stdout=writing, check=False).returncode == 2


def test_a_rule_file_from_windows(tmp_path):
    (tmp_path / "RULE.PY").write_text(RULE, "utf-8-sig", newline="\r\n")
    assert exit_code("derive", tmp_path / "RULE.PY") == 0


@pytest.mark.parametrize("flags", [[], ["--dtype", "bf16"], ["--dtype", "float32"]])
def test_an_archive_of_bfloat16(flags, tmp_path):
    np.savez(tmp_path / "in.npz", x=np.array([[0, np.log(3)]]).astype(ml_dtypes.bfloat16))
    files = ["--input", tmp_path / "in.npz", "--output", tmp_path / "out.npz"]
    assert exit_code("run", "softmax", *files, *flags) == 0
    np.testing.assert_allclose(np.load(tmp_path / "out.npz")["y"], [[0.25, 0.75]], atol=0.01)
