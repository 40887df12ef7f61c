"""Every row of the table of primitives, through every back end, target and front end."""

import numpy as np
import pytest
import torch

import bngraph as bg
from bngraph.graph.node import apply, input_node, reduce_over
from bngraph.graph.primitives import PRIMITIVES, REDUCTIONS
from bngraph.graph.tensor import Tensor
from bngraph.prover import equal
from tests.graph.layers import Layer
from tests.targets import emitted
from tests.targets.emitted import assert_close
from tests.targets.paddle.compiled import check_operator, compile_all

# PyTorch's function for each row that it names otherwise.
OTHERWISE = {
    "norm_root": torch.sqrt,
    "stop_gradient": torch.detach,
    "clip": lambda a, low, high: torch.minimum(torch.maximum(a, low), high),
    "and": torch.logical_and,
    "or": torch.logical_or,
    "not": torch.logical_not,
    "sum": lambda a: a.sum(1, True),
    "prod": lambda a: a.prod(1, True),
    "max": lambda a: a.amax(1, True),
}
TRUTH_OPERANDS = {"where": 1, "and": 2, "or": 2, "not": 1}
STEPS = [name for name, row in PRIMITIVES.items() if row.jumps]


def layer_of(name):
    arity = PRIMITIVES[name].arity if name in PRIMITIVES else 1

    def operands(*values):
        values = [4 * each - 2 for each in values] if name in STEPS else values
        tests = TRUTH_OPERANDS.get(name, 0)
        return [each > 0.5 if at < tests else each for at, each in enumerate(values[:arity])]

    def forward(a, b, c):
        nodes = [each.node for each in operands(a, b, c)]
        found = reduce_over(name, *nodes, ["d"]) if name in REDUCTIONS else apply(name, *nodes)
        return Tensor(found) * (a + b * c)

    def by_torch(a, b, c):
        return (OTHERWISE.get(name) or getattr(torch, name))(*operands(a, b, c)) * (a + b * c)

    forward.__name__ = f"through_{name}"
    inputs = np.random.default_rng(0).uniform(0.1, 0.9, (3, 4, 5))
    return Layer(bg.rule(a="n d", b="n d", c="n d")(forward), by_torch, list(inputs))


LAYERS = {name: layer_of(name) for name in [*PRIMITIVES, *REDUCTIONS]}


@pytest.fixture(scope="module")
def in_paddle(tmp_path_factory):
    emissions = {name: (layer.rule, {}) for name, layer in LAYERS.items()}
    return compile_all(emissions, tmp_path_factory.mktemp("paddle"))


@pytest.mark.sample(40)
@pytest.mark.parametrize("name", LAYERS)
def test_back_ends(name, library):
    layer = LAYERS[name]
    outputs, (dy,), grads, _ = layer.expected()
    op = bg.compile(layer.rule)
    y, saved = op.forward(*(library.from_numpy(each.astype("f4")) for each in layer.inputs))
    found = op.backward(saved, library.from_numpy(dy.astype("f4")))
    assert_close((library.to_numpy(y),), outputs, 1e-5)
    assert_close({key: library.to_numpy(grad) for key, grad in found.items()}, grads, 1e-5)


@pytest.mark.parametrize("name", LAYERS)
def test_targets_and_front_ends(name):
    layer = LAYERS[name]
    outputs, cotangents, grads, _ = layer.expected()
    for target in emitted.TARGETS:
        assert_close(
            emitted.run(layer.rule, target, layer.inputs, cotangents)[:2], (outputs, grads)
        )
    exec(bg.emit(layer.rule, to="numpy")[f"through_{name}.py"], scope := {"__name__": "emitted"})
    formulas = bg.derive(layer.rule).modes[0].formulas
    text = "\n".join(f"{key} = {formula}" for key, formula in formulas.items())
    for backward in (scope[f"through_{name}_backward"], text):
        assert bg.verify(backward, layer.rule).verdict == "proved"


def test_paddle(in_paddle):
    for name, layer in LAYERS.items():
        check_operator(in_paddle[name], layer, "eager")


def test_no_two_reductions_are_proved_equal():
    found = [reduce_over(name, input_node("x", ["d"]), ["d"]) for name in REDUCTIONS]
    assert [[equal(a, b) for a in found] for b in found] == np.eye(len(found)).tolist()
