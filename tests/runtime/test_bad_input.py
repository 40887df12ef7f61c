"""Each mistake gets a `bg.Error` that names it, and leaves the state as it was."""

import re

import numpy as np
import pytest

import bngraph as bg
from bngraph.backends.emulator import Emulator
from bngraph.rules import batch_norm, group_norm, masked_batch_norm
from tests.runtime.views import read_only


def good_inputs():
    rng = np.random.default_rng(0)
    small = {
        name: rng.uniform(1, 2, 3) for name in ("scale", "bias", "running_mean", "running_var")
    }
    return {"x": rng.normal(size=(4, 3, 5, 2)), **small}


BAD_FORWARDS = [
    ({"x": np.ones(4)}, "x has rank 1"),
    ({"x": np.ones((4, 5, 3, 2))}, "axis 'c' has length 3 in scale (shape (3,) as 'c') but 5 in x"),
    ({"bias": np.ones(4)}, "length 4 in bias"),
    ({"scale": np.ones((1, 3))}, "scale has rank 2"),
    ({"x": np.ones((4, 3), int)}, "x has dtype int64"),
    ({"scale": np.ones(3, complex)}, "scale has dtype complex128"),
    ({"running_var": np.ones(3, int)}, "running_var has dtype int64"),
    ({"x": np.ones((1, 3, 1, 1))}, "more than one value per channel"),
    ({"running_var": read_only(np.ones(3))}, "running_var is read-only"),
    ({"running_var": np.broadcast_to(np.ones(1), 3)}, "running_var is read-only"),
    ({"x": None}, "x"),
    ({"scale": [1.0, 2.0, 3.0]}, "scale is a list"),
    ({"eps": "small"}, "eps must be a number"),
    ({"eps": np.ones(2)}, "eps must be a number"),
    ({"epsilon": 0.1}, "no option 'epsilon'"),
    ({"training": False}, "pass it to bg.compile"),
]


@pytest.mark.parametrize(("changes", "cause"), BAD_FORWARDS, ids=[c for _, c in BAD_FORWARDS])
def test_a_bad_forward(changes, cause, library):
    given = good_inputs() | changes
    arrays = {
        n: library.from_numpy(a) if isinstance(a, np.ndarray) else a for n, a in given.items()
    }
    with pytest.raises(bg.Error, match=re.escape(cause)):
        bg.compile(batch_norm).forward(**arrays)
    assert np.array_equal(library.to_numpy(arrays["running_mean"]), good_inputs()["running_mean"])


def test_arrays_on_two_devices():
    given = good_inputs()
    with pytest.raises(bg.ArrayError, match=r"scale.*NumPy.*emulator"):
        bg.compile(batch_norm).forward(**given | {"x": Emulator().from_numpy(given["x"])})


def test_state_that_shares_memory_with_another_input():
    given = good_inputs()
    with pytest.raises(bg.ArrayError, match="shares memory with"):
        bg.compile(batch_norm).forward(**given | {"running_var": given["running_mean"]})
    interleaved = np.ones((3, 2))
    state = {"running_mean": interleaved[:, 0], "running_var": interleaved[:, 1]}
    bg.compile(batch_norm).forward(**given | state, momentum=1.0)
    assert np.allclose(interleaved[:, 0], given["x"].mean((0, 2, 3)))


def test_absent_state_is_refused_only_where_the_output_needs_it():
    x = good_inputs()["x"]
    y, saved = (op := bg.compile(batch_norm)).forward(x, None, None, None, None, eps=0.0)
    assert np.allclose(y.std((0, 2, 3)), 1)
    assert list(op.backward(saved, x)) == ["x"]
    with pytest.raises(bg.ArrayError, match="running_mean is None"):
        bg.compile(batch_norm, training=False).forward(x)


@pytest.mark.parametrize(
    ("rule", "options", "cause"),
    [
        (batch_norm, {"trainig": True}, "did you mean 'training'"),
        (batch_norm, {"training": "yes"}, "training must be True or False"),
        (batch_norm, {"layout": "CHWN"}, "unknown layout 'CHWN'"),
        (batch_norm, {"layout": "NLC"}, "layout NLC means rank 3"),
        (group_norm, {"groups": 0}, "positive integer"),
        (group_norm, {"groups": 2}, "does not split by groups=2"),
        (masked_batch_norm, {}, "mask is missing"),
        (len, {}, "@bg.rule"),
    ],
)
def test_bad_options(rule, options, cause):
    with pytest.raises(bg.Error, match=re.escape(cause)):
        bg.compile(rule, **options).forward(good_inputs()["x"])


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"saved": {}}, "saved is a dict"),
        ({"dy": np.ones((4, 3, 2, 5))}, "dy has shape (4, 3, 2, 5)"),
        ({"dy": np.ones((4, 3, 5, 2), int)}, "dy has dtype int64"),
        ({"dy": None}, "dy"),
        ({"wrt": ["running_mean"]}, "it is state"),
        ({"wrt": ["weight"]}, "not the name of an input"),
        ({"wrt": ["x"]}, "which wrt leaves out"),
        ({"add_to": {"bias": np.ones(4)}}, "add_to['bias'] has shape (4,)"),
        ({"add_to": {"bias": read_only(np.ones(3))}}, "add_to['bias'] is read-only"),
        ({"accumulate": True}, "no option 'accumulate'"),
    ],
)
def test_a_bad_backward_adds_nothing(changes, cause):
    op, given, total = bg.compile(batch_norm), good_inputs(), np.zeros(3)
    arguments = {"saved": op.forward(**given)[1], "dy": given["x"]} | changes
    arguments["add_to"] = {"scale": total} | arguments.get("add_to", {})
    with pytest.raises(bg.Error, match=re.escape(cause)):
        op.backward(**arguments)
    assert not total.any()


def test_saved_from_another_mode():
    given = good_inputs()
    _, saved = bg.compile(batch_norm, training=False).forward(**given)
    with pytest.raises(bg.ArrayError, match=r"another op, batch_norm\(training=False\)"):
        bg.compile(batch_norm).backward(saved, given["x"])
