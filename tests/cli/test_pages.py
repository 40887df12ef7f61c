"""The README and the pages on rules, running and kernels, tried as a reader would."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest

import bngraph as bg
from bngraph.cli import main

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def block(page, language):
    return re.search(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[1]


def run_python(page):
    exec(block(page, "python"), scope := {"__name__": "reader"})
    return scope


@pytest.mark.parametrize(("page", "code"), [("README.md", 1), ("docs/kernels.md", 0)])
def test_a_command_prints_what_is_shown(page, code, capsys):
    command, _, shown = block(page, "console").partition("\n")
    with pytest.raises(SystemExit, match=str(code)):
        main(shlex.split(command)[2:])
    printed = capsys.readouterr().out
    assert all(part in printed for part in re.split(r"(?m)^ *\.\.\.\n", shown)), printed


def test_the_rules_that_are_shown_run():
    x = np.random.default_rng(0).normal(size=(4, 3, 5))
    normalised, _ = bg.compile(run_python("README.md")["my_norm"]).forward(x, eps=0.0)
    assert np.allclose(normalised.std((0, 2)), 1)
    bounded, _ = bg.compile(run_python("docs/rules.md")["peak_norm"]).forward(x, eps=0.0)
    assert np.allclose(np.abs(bounded).max((0, 2)), 1)


def test_the_page_on_running_accumulates_a_gradient():
    found = run_python("docs/running.md")
    assert np.allclose(found["total"], 1 + found["grads"]["scale"], atol=1e-4)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    prose = re.sub(r"(?s)```.*?```|`[^`\n]*`", "", page.read_text())
    links = re.findall(r"\]\((?!http|#)([^)#]+)", prose)
    assert not [link for link in links if not (page.parent / link).exists()]
