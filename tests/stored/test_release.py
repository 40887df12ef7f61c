"""What was written against release e1289df, or stored by it, still works."""

import importlib
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
import typer

import bngraph.torch
from bngraph import rules
from bngraph.cli import app, main
from tests.stored.write import batch, stock_model

HERE = Path(__file__).parent
SURFACE = json.loads((HERE / "surface.json").read_text())


@pytest.mark.parametrize("module", SURFACE["names"])
def test_each_public_name_remains(module):
    loaded = importlib.import_module(module)
    assert [name for name in SURFACE["names"][module] if not hasattr(loaded, name)] == []


def test_each_flag_remains():
    commands = typer.main.get_command(app).commands
    for name, flags in SURFACE["flags"].items():
        known = {flag for each in commands[name].params for flag in each.opts + each.secondary_opts}
        assert known >= set(flags), name


@pytest.mark.parametrize("name", ["converted", "fused", "state_dict"])
def test_a_model_goes_on_training(name):
    stock, loaded = stock_model(), torch.load(HERE / f"{name}.pt", weights_only=False)
    stock(batch())
    if name == "state_dict":
        loaded, state = bngraph.torch.convert(stock_model()), loaded
        loaded.load_state_dict(state)
    for model in (stock, loaded):
        model.zero_grad()
        (model(batch()) * batch()[:, :1]).sum().backward()
    torch.testing.assert_close(loaded.state_dict(), stock.state_dict())
    grads = [[each.grad for each in model.parameters()] for model in (loaded, stock)]
    torch.testing.assert_close(*grads, atol=1e-3, rtol=1e-3)
    assert type(bngraph.torch.revert(loaded)[1]) is torch.nn.BatchNorm2d


def test_a_module_made_from_a_rule():
    loaded = torch.load(HERE / "module.pt", weights_only=False)
    fresh = bngraph.torch.module(rules.batch_renorm, c=2)
    fresh(batch())
    torch.testing.assert_close(loaded(batch()), fresh(batch()))


def test_a_pickled_op_keeps_its_options():
    op, rule = pickle.loads((HERE / "op.pickle").read_bytes())
    x = batch().reshape(1, 3, 5, 4).double()
    wanted = torch.nn.functional.group_norm(x.movedim(3, 1), 2, eps=0.25).movedim(1, 3)
    np.testing.assert_allclose(op.forward(x.numpy())[0], wanted)
    assert rule is rules.softmax


def test_a_rule_file_runs_on_stored_arrays(tmp_path):
    stored = dict(np.load(HERE / "run.npz"))
    np.savez(tmp_path / "in.npz", x=stored["y"], running_peak=stored["running_peak"])
    files = ["--input", str(tmp_path / "in.npz"), "--output", str(tmp_path / "out.npz")]
    with pytest.raises(SystemExit, match="0"):
        main(["run", str(HERE / "peak_norm.py"), "--mode", "eval", *files])
    wanted = stored["y"] / (stored["running_peak"][:, None] + 1e-5)
    np.testing.assert_allclose(np.load(tmp_path / "out.npz")["y"], wanted, 1e-6)
