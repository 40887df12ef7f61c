import json
from functools import partial

import pytest
import torch

from bngraph.bench import measuring, session
from bngraph.cli import main
from tests.bench.mock_card import install


@pytest.fixture
def mock_card(monkeypatch):
    return install(monkeypatch)


@pytest.fixture
def no_card(monkeypatch):
    monkeypatch.setattr(session, "why_no_card", lambda: "there is none")
    monkeypatch.setattr(measuring, "_SECONDS_ON_CPU", 0)


@pytest.fixture
def quick_compiler(monkeypatch):
    """Dynamo and AOTAutograd without Inductor, whose first compile takes half a minute."""
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))


@pytest.fixture
def bench(capsys):
    """Runs the command. Returns its output, parsed if it is JSON, and its error stream."""

    def run(line, *more, status=0):
        with pytest.raises(SystemExit) as stop:
            main(["bench", *line.split(), *map(str, more)])
        out, err = capsys.readouterr()
        assert stop.value.code == status, err
        return json.loads(out) if "--json" in line else out, err

    return run
