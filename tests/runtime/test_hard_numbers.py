import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import as_strided

import bngraph as bg
import bngraph.torch
from bngraph import rules


def test_a_guard_at_a_kink_selects_the_product(library):
    op = bg.compile(bg.rule(x="n", y="n")(lambda x, y: x**y))
    x, y, dy = map(library.from_numpy, np.array([[0.0, 0, 2], [0, 2, 0], [1, 1, 1]]))
    grads = op.backward(op.forward(x, y)[1], dy)
    assert library.to_numpy(grads["x"]).tolist() == [0, 0, 0]
    np.testing.assert_allclose(library.to_numpy(grads["y"]), [0, 0, np.log(2)])


@pytest.mark.parametrize("rule", [rules.layer_norm, rules.rms_norm], ids=str)
def test_squares_that_overflow_give_the_result_or_nan(rule, library):
    x = library.from_numpy(np.array([[-3e30, 3e30]], np.float32))
    y = library.to_numpy(bg.compile(rule).forward(x)[0])
    assert np.isnan(y).all() or np.allclose(y, [-1, 1])


@pytest.mark.parametrize("backend", ["cpu", "operations"])
def test_so_do_they_in_a_layer(backend):
    with bg.use_backend(backend):
        y = bngraph.torch.LayerNorm(2)(torch.tensor([[-3e30, 3e30]]))
    assert y.isnan().all() or torch.allclose(y, torch.tensor([-1.0, 1]))


@pytest.mark.parametrize("shape", [(16, 3, 40, 40), (25_000, 4)])
def test_dscale_at_a_large_mean_with_a_biased_dy(shape, library):
    random, axes = np.random.default_rng(0), (0, *range(2, len(shape)))
    x, dy = (random.normal(mean, 1, shape).astype(np.float32) for mean in (1e4, 5))
    op = bg.compile(rules.batch_norm)
    _, saved = op.forward(library.from_numpy(x), library.from_numpy(np.ones(shape[1], "f4")))
    found = library.to_numpy(op.backward(saved, library.from_numpy(dy))["scale"])
    centred = x - x.mean(axes, float, keepdims=True)
    wanted = (dy * centred).sum(axes) / np.sqrt((centred**2).mean(axes) + 1e-5)
    assert np.abs(found - wanted).max() < 2e-5 * np.abs(wanted).max()


@pytest.mark.parametrize(("strides", "overlaps"), [((1, 1), True), ((3, 2), True), ((5, 2), False)])
def test_a_target_that_overlaps_itself_is_refused(strides, overlaps):
    op, memory = bg.compile(rules.softmax), np.zeros(30)
    target = as_strided(memory, (3, 4), [8 * each for each in strides])
    _, saved = op.forward(np.eye(3, 4))
    if overlaps:
        with pytest.raises(bg.ArrayError, match="overlaps itself"):
            op.backward(saved, np.eye(3, 4), add_to={"x": target})
    else:
        op.backward(saved, np.eye(3, 4), add_to={"x": target})
    assert memory.any() != overlaps
