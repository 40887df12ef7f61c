"""What patterns, layouts, options and kinks mean, checked on small calls."""

from typing import Literal

import numpy as np
import pytest
import torch

import bngraph as bg

RNG = np.random.default_rng(0)


def run(rule, *arrays, **options):
    return bg.compile(rule, **options).forward(*arrays)[0]


def test_reducing_over_an_empty_ellipsis_is_the_identity():
    rule = bg.rule(x="n c ...")(lambda x: x.sum("..."))
    x = RNG.normal(size=(2, 3, 4, 5))
    assert np.allclose(run(rule, x), x.sum((2, 3)))
    assert np.array_equal(run(rule, x[..., 0, 0]), x[..., 0, 0])


def test_a_named_run_takes_its_length_from_the_inputs_and_is_otherwise_one():
    rule = bg.rule(x="... *d", scale=bg.param("*d", init=2))(lambda x, scale: (x * scale).sum("d"))
    x, scale = RNG.normal(size=(2, 3, 4)), RNG.normal(size=(3, 4))
    assert np.allclose(run(rule, x, scale), (x * scale).sum((1, 2)))
    assert np.allclose(run(rule, x, None), 2 * x.sum(2))


@pytest.mark.parametrize("size", [{"groups": 2}, {"k": 3}])
def test_either_part_of_a_split_axis_can_be_given(size):
    rule = bg.rule(x="n (groups k)")(lambda x: x.max("k"))
    x = RNG.normal(size=(4, 6))
    assert np.array_equal(run(rule, x, **size), x.reshape(4, 2, 3).max(2))


def test_outputs_follow_the_first_input_and_broadcast_by_name():
    rule = bg.rule(x="a b", w="c 1 a", t="")(lambda x, w, t: (w * x + t, w.sum()))
    x, w = RNG.normal(size=(2, 3)), RNG.normal(size=(4, 1, 2))
    product, total = run(rule, x, w, np.array(5.0))
    assert np.allclose(product, np.einsum("ab,ca->abc", x, w[:, 0]) + 5)
    assert total.shape == () and np.isclose(total, w.sum())


@pytest.mark.parametrize("layout", ["nhwc", "NHWC", "n ... c"])
def test_a_channel_last_layout_moves_the_channel_in_every_array(layout):
    rule = bg.rule(x="n c ...", other="n c ...")(lambda x, other: x.mean("n ...") * other)
    x, other = RNG.normal(size=(2, 2, 3, 4, 5))
    assert np.allclose(run(rule, x, other, layout=layout), x.mean((0, 1, 2)) * other)


def test_a_string_switch_picks_a_graph_and_a_float_stays_a_symbol():
    traced = []

    @bg.rule(x="n")
    def scaled(x, *, by: Literal["sum", "max"] = "sum", factor=2.0):
        traced.append(by)
        return factor * x / (x.sum() if by == "sum" else x.max())

    x, op = np.array([1.0, 3.0]), bg.compile(scaled, by="max")
    assert np.allclose(op.forward(x)[0], [2 / 3, 2])
    assert np.allclose(op.forward(x, factor=np.array(6.0))[0], [2, 6])
    assert traced == ["max"]


def test_reads_of_state_see_the_old_value(library):
    @bg.rule(x="n c", first=bg.state("c"), second=bg.state("c"))
    def swapping(x, first, second):
        first.update(second + x.sum("n"))
        second.update(first)
        return x * first + second

    x, first, second = RNG.normal(size=(5, 3)), RNG.normal(size=3), RNG.normal(size=3)
    arrays = [library.from_numpy(each.copy()) for each in (x, first, second)]
    op = bg.compile(swapping)
    y, saved = op.forward(*arrays)
    assert np.allclose(library.to_numpy(y), x * first + second)
    assert np.allclose(library.to_numpy(arrays[1]), second + x.sum(0))
    assert np.array_equal(library.to_numpy(arrays[2]), first)
    op.forward(*arrays)
    assert np.allclose(library.to_numpy(op.backward(saved, arrays[0])["x"]), x * first)


def kinks(x, other, f):
    """Written once, for bngraph and for PyTorch."""
    return f.relu(x) + 2 * f.abs(x) + 3 * f.maximum(x, other) + 5 * f.minimum(x, other)


def test_slopes_at_kinks_are_those_of_pytorch(library):
    @bg.rule(x="n d", other="n d")
    def kinked(x, other):
        return kinks(x, other, bg) + 7 * x.max("d") + 11 * bg.norm(x, "d") + bg.clip(x, 0, 1)

    x = np.array([[0.0, 0, 0], [1, 1, -2], [0, 3, 0.5]])
    other, dy = np.array([[0.0, 1, -1], [1, 0, -2], [2, 3, 0]]), RNG.normal(size=(3, 3))
    a, b = (torch.tensor(each, requires_grad=True) for each in (x, other))
    y = kinks(a, b, torch) + 7 * a.amax(1, True) + 11 * a.norm(dim=1, keepdim=True)
    y = y + torch.where(a < 0, 0, torch.where(a > 1, 1, a))
    y.backward(torch.tensor(dy))

    op = bg.compile(kinked)
    _, saved = op.forward(library.from_numpy(x), library.from_numpy(other))
    grads = op.backward(saved, library.from_numpy(dy))
    assert np.allclose(library.to_numpy(grads["x"]), a.grad)
    assert np.allclose(library.to_numpy(grads["other"]), b.grad)
