"""Runs the pages on derivation and the library, and the tutorial, as a reader would."""

import re
import shlex
from pathlib import Path

import pytest
import torch

from bngraph import rules
from bngraph.cli import main
from tests.references import error

DOCS = Path(__file__).parents[2] / "docs"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


def run_python(page):
    exec("\n".join(blocks(page, "python")), scope := {"__name__": "reader"})
    return scope


@pytest.mark.parametrize("page", ["tutorial.md", "derivation.md"])
def test_commands_succeed_and_print_what_is_shown(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("grn.py").write_text(blocks("tutorial.md", "python")[0])
    sessions = "".join(blocks(page, "console")).split("$ bngraph ")[1:]
    assert sessions
    for command, _, shown in (session.partition("\n") for session in sessions):
        with pytest.raises(SystemExit) as stop:
            main(shlex.split(command))
        printed = capsys.readouterr().out
        assert stop.value.code == 0, command
        assert all(part in printed for part in re.split(r"(?m)^\.\.\.\n", shown)), printed


def test_the_tutorial_reaches_right_gradients_in_under_twenty_lines():
    code = "".join(blocks("tutorial.md", "python"))
    assert len([line for line in code.splitlines() if line.strip()]) < 20
    found = run_python("tutorial.md")
    leaves = {n: torch.tensor(found[n]).double().requires_grad_() for n in ("x", "scale", "bias")}
    x, scale, bias = leaves.values()
    energy = torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True)
    y = scale * (x * energy / (energy.mean(-1, keepdim=True) + 1e-6)) + bias + x
    y.backward(torch.tensor(found["dy"]).double())
    assert error(found["y"], y.detach()) < 1e-6
    assert all(error(found["grads"][name], leaf.grad) < 1e-6 for name, leaf in leaves.items())
    assert found["layer"].scale.grad.abs().min() > 0


def test_the_library_page_runs_and_has_every_rule():
    text = (DOCS / "library.md").read_text()
    assert all(f"\n| `{name}`" in text for name in rules.__all__)
    assert f"has {len(rules.__all__)} rules" in text
    assert run_python("library.md")["y"].shape == (8, 14, 14, 64)
