"""No single edit of a right PyLayer gets a false verdict. Paddle's own engine is the judge."""

from pathlib import Path

import numpy as np
import pytest

import bngraph as bg
from bngraph import rules
from tests.checker import mutation

paddle = pytest.importorskip("paddle")

FILE = Path(__file__).parent / "backwards" / "paddle_layer.py"
# Each is right, or means something else, in another library.
SLIPS = [
    ("unbiased=False, ", ""),
    ("axis=[0]", "axis=[]"),
    ("[-1, width]", "[0, -1]"),
    ("[-1, width]", "[-1, 0]"),
    ("transpose([1, 0])", "transpose([0, 1])"),
    ("transpose([1, 0])", "transpose(0, 1)"),
    ("paddle.dot", "paddle.matmul"),
    ("/ width", "/ x.size"),
    ("/ width", "/ x.size(-1)"),
    ("g.subtract_", "g.subtract"),
    ("g.subtract_", "rows.subtract_"),
    ("g.subtract_", "g.cast(g.dtype).subtract_"),
    ("g.subtract_", "g.astype(g.dtype).subtract_"),
    ("g.subtract_", "g.expand(g.shape).subtract_"),
    ("g.subtract_", "g[:].subtract_"),
    ("g.reshape", "rows.reshape"),
    ("g.mean(1, True)", "g.max(1, True)"),
    ("scale(1.0)", "scale(1.0, 1.0)"),
    ("dscale, dbias", "dbias, dscale"),
    ("dscale, dbias", "dscale"),
    ("dscale, dbias", "dscale, dbias, None"),
]
MUTANTS = mutation.mutants([FILE]) | {
    f"slip_{at}": FILE.read_text().replace(*slip) for at, slip in enumerate(SLIPS)
}


def plain(x, scale, bias, eps):
    centred = x - x.mean(-1, True)
    return centred / ((centred * centred).mean(-1, True) + eps).sqrt() * scale + bias


def results(forward, shape):
    rng = np.random.default_rng(0)
    x, dy, scale, bias = (rng.normal(size=each) for each in (shape, shape, shape[-1], shape[-1]))
    inputs = [paddle.to_tensor(each, stop_gradient=False) for each in (x, scale, bias)]
    (y := forward(*inputs, 0.25)).backward(paddle.to_tensor(dy))
    return [np.array(each) for each in (y, *(each.grad for each in inputs))]


def agrees(layer, shape):
    """`None` if it raises."""
    try:
        pairs = zip(results(layer.apply, shape), results(plain, shape), strict=True)
    except Exception:
        return None
    return all(a.shape == b.shape and np.allclose(a, b) for a, b in pairs)


def verdict_on(layer):
    try:
        return bg.verify(layer, rules.layer_norm, layout="NC").verdict
    except bg.Error:
        return "error"


def test_the_layer_is_right_and_is_proved():
    layer = mutation.load(FILE).Layer
    assert (agrees(layer, (3, 5)), verdict_on(layer)) == (True, "proved")


@pytest.mark.sample(6)
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", MUTANTS)
def test_a_mutant_gets_no_false_verdict(name, tmp_path, record_property):
    (path := tmp_path / f"{name}.py").write_text(MUTANTS[name])
    layer = mutation.load(path).Layer
    answers, verdict = {agrees(layer, each) for each in [(3, 5), (4, 2)]}, verdict_on(layer)
    record_property("mutant", f"{answers} {verdict}")
    assert verdict in (("proved", "tested") if answers == {True} else ("refuted", "error"))
