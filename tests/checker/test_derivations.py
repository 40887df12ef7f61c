"""The labelled functions, and mutants of the right ones, against float64 autograd."""

import ast
import copy
import inspect
import json
import random
from collections import Counter
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch

import bngraph as bg
from bngraph.checker import examination
from bngraph.cli.loading import load_file
from bngraph.rules import batch_norm

FOLDER = Path(__file__).parent / "derivations"
INDEX = {entry["file"][:3]: entry for entry in json.loads((FOLDER / "index.json").read_text())}
RIGHT = [name for name, entry in INDEX.items() if entry["verdict"] == "right"]
DIAGNOSES = {
    "c02": "eps is dropped",
    "c08": "training formula (training=True) is applied to the running statistics",
    "c10": "eps is hard-coded, fixed at 1e-05",
    "c11": "dy is changed in place",
    "c13": "missing term: the variance term",
    "c16": "divides by N where the rule divides by N*H*W",
    "c26": "divides by inv_std where it should multiply",
    "c27": "missing term: the mean term",
    "c33": "divided by N*H*W - 1 instead of N*H*W",
    "c34": "reshape of (n, c, h, w) to (n*h*w, c) mixes elements",
    "c36": "missing factor scale",
}
OUTPUTS = ("dx", "dscale", "dbias")
MUTANTS_EACH = 48


def verify(backward, entry):
    return bg.verify(
        backward, batch_norm, training=entry["mode"] == "train", layout=entry["layout"]
    )


def truth(entry, given):
    """All values that a function may take, and the gradients, from a plain forward."""
    t = {name: torch.tensor(value, dtype=torch.float64) for name, value in given.items()}
    leaves = [t[name].requires_grad_() for name in ("x", "scale", "bias")]
    channel = entry["layout"].index("C")
    x = t["x"].movedim(channel, -1)
    rows = x.reshape(-1, x.shape[-1])
    batch = rows.mean(0), ((rows - rows.mean(0)) ** 2).mean(0)
    mean, var = batch if entry["mode"] == "train" else (t["running_mean"], t["running_var"])
    inv_std = (var + t["eps"]) ** -0.5
    y = ((x - mean) * inv_std * t["scale"] + t["bias"]).movedim(-1, channel)
    named = {"mean": mean, "var": var, "inv_std": inv_std, "y": y}
    gradients = [each.numpy() for each in torch.autograd.grad(y, leaves, t["dy"])]
    return given | {n: each.detach().numpy().copy() for n, each in named.items()}, gradients


def random_inputs(entry, lengths, eps):
    rng, shape = np.random.default_rng(1), lengths[: len(entry["layout"])]
    channels = shape[entry["layout"].index("C")]
    given = {name: rng.normal(1, 2, shape) for name in ("x", "dy")}
    small = ("scale", "bias", "running_mean", "running_var")
    return given | {name: rng.uniform(0.5, 2, channels) for name in small} | {"eps": eps}


def call(backward, entry, values):
    wrap = torch.tensor if entry["library"] == "torch" else np.array
    names = inspect.signature(backward).parameters
    with np.errstate(all="ignore"):
        results = backward(**{n: values[n] if n == "eps" else wrap(values[n]) for n in names})
    return [np.asarray(result) for result in results]


@pytest.mark.parametrize("name", INDEX)
def test_each_label_is_reproduced(name):
    entry = INDEX[name]
    backward = load_file(FOLDER / entry["file"]).backward
    report = verify(backward, entry)
    for position, (output, found) in enumerate(report.outputs.items()):
        if output not in entry["wrong_outputs"]:
            assert found.verdict == "proved"
            assert found.conditions == (["scale != 0"] if name == "c21" and position < 2 else [])
            continue
        assert found.verdict == "refuted"
        assert DIAGNOSES[name] in found.diagnosis
        example = found.counterexample
        assert np.prod(example.shape) <= 4
        given = random_inputs(entry, example.shape, 1.0) | example.forward_inputs
        given |= {name: value for name, value in example.inputs.items() if name in given}
        assert np.array_equal(given["x"], given["x"].round())
        values, gradients = truth(entry, given)
        np.testing.assert_allclose(example.expected, gradients[position], atol=1e-12)
        np.testing.assert_allclose(
            example.actual, call(backward, entry, values)[position], atol=1e-12
        )
        assert not np.allclose(example.actual, example.expected)
        formula = verify(found.formula, entry)
        assert formula.outputs[output].verdict == "proved"


def edits(tree):
    """Each node, with ways to change a constant, a sign, an operator, an axis or an operand."""
    local = sorted({node.arg for node in ast.walk(tree) if isinstance(node, ast.arg)})
    operators = [ast.Add(), ast.Sub(), ast.Mult(), ast.Div()]
    for position, node in enumerate(ast.walk(tree)):
        match node:
            case ast.Constant(value=int() | float() as value) if not isinstance(value, bool):
                yield from ((position, "value", new) for new in (value + 1, value - 1, 2 * value))
            case ast.BinOp() | ast.AugAssign():
                yield from ((position, "op", new) for new in operators)
            case ast.UnaryOp():
                yield position, "op", ast.UAdd()
            case ast.Name(ctx=ast.Load()) if node.id not in ("np", "torch"):
                yield from ((position, "id", new) for new in local[position % 2 :: 2])
            case ast.Attribute(attr="sum" | "mean" | "var" | "std"):
                yield from ((position, "attr", new) for new in ("sum", "mean", "var"))
        if isinstance(node, ast.BinOp):
            yield from ((position, side, ast.Constant(1)) for side in ("left", "right"))


def mutants(path):
    tree = ast.parse(path.read_text())
    changes = list(edits(tree))
    random.Random(path.name).shuffle(changes)
    for position, field, new in changes:
        mutant = copy.deepcopy(tree)
        setattr(list(ast.walk(mutant))[position], field, new)
        source, namespace = ast.unparse(mutant), {}
        exec(source, namespace)
        yield source, namespace["backward"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", RIGHT)
def test_no_wrong_mutant_is_proved_and_no_right_one_refuted(name, full, monkeypatch):
    if not full:
        # Explaining a verdict takes most of the time, and cannot change it.
        monkeypatch.setattr(examination, "Explanation", lambda *_: Mock())
        monkeypatch.setattr(examination, "shrink", lambda failure, _: failure.trial)
    entry, seen = INDEX[name], Counter()
    inputs = [((6, 4, 3, 5, 2), 0.4), ((5, 7, 6, 3, 4), 1e-5)]
    cases = [truth(entry, random_inputs(entry, *each)) for each in inputs]
    for source, mutant in mutants(FOLDER / entry["file"]):
        try:
            results = [call(mutant, entry, values) for values, _ in cases]
        except Exception:
            continue
        try:
            report = verify(mutant, entry)
        except bg.Error:
            continue
        for position, output in enumerate(OUTPUTS):
            pairs = zip(results, cases, strict=True)
            right = all(np.allclose(r[position], g[position], 1e-9, 1e-9) for r, (_, g) in pairs)
            assert report.outputs[output].verdict != ("refuted" if right else "proved"), source
        seen[report.verdict] += 1
        if seen.total() == MUTANTS_EACH * (2 if full else 1):
            break
    assert seen.total() >= MUTANTS_EACH and len(RIGHT) * MUTANTS_EACH >= 500
    assert seen["refuted"] > MUTANTS_EACH / 2
