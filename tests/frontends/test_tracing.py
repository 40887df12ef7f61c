"""Each traced operation gives what the real one gives."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from bngraph.frontends.axes import Value, from_dims, to_dims
from bngraph.frontends.tracing.session import Session
from bngraph.frontends.tracing.tracer import symbolic_argument, traced_value, tracing
from bngraph.graph.evaluation import evaluate
from bngraph.graph.node import input_node

HINTS, SIZES = {"n": 2, "c": 3, "l": 4}, {"n": 5, "c": 6, "l": 3}
DIMS = {"x": (("n",), ("c",), ("l",)), "w": (("c",),)}


def view_is_written(x, w):
    copy = x * 1
    copy.reshape(len(x), -1)[...] *= 2
    return copy


def copy_is_written(x, w):
    copy = x * 1
    copy.swapaxes(0, 1).reshape(len(w), -1)[...] *= 2
    return copy


def selection_is_scaled(x, w):
    copy = x * 1
    copy[x < 0] *= 0.1
    return copy


BOTH = [view_is_written, copy_is_written, selection_is_scaled, lambda x, w: x[x > 0].max()]
NUMPY = [
    lambda x, w: np.rollaxis(x, 2).T.std(0, ddof=1),
    lambda x, w: np.apply_over_axes(np.sum, x, [0, 2]) / np.prod(np.take(x.shape, [0, 2])),
    lambda x, w: np.column_stack([np.take(x, c, axis=1).ravel() for c in np.arange(len(w))]),
    lambda x, w: np.vstack([row.min(1) for row in x]),
    lambda x, w: np.inner(x.mT, w) + np.count_nonzero(x > 0, axis=1),
    lambda x, w: np.outer(x.sum((1, 2)), w) + np.mean(x, 2, where=x > -9),
    lambda x, w: np.hypot(np.sinh(x), np.cosh(x)) + np.logaddexp(np.expm1(x), np.log1p(x**2)),
    lambda x, w: np.heaviside(x, 0.5) * np.sign(x) + np.logical_or(x > 1, np.logical_not(x > 0)),
    lambda x, w: np.maximum.reduce(x) + np.atleast_2d(w).T + (x > 0).any(0) + np.all(x > 0, 0),
    lambda x, w: (
        np.full_like(x, 2.0) + np.full(x.shape, 3.0) * np.broadcast_to(w[:, None], x.shape)
    ),
]
TORCH = [
    lambda x, w: (
        F.batch_norm(x, w, w * w, w, w, False) + F.batch_norm(x, None, None, w, None, True)
    ),
    lambda x, w: F.group_norm(x, 1, w, w) + F.instance_norm(x, weight=w, bias=w),
    lambda x, w: F.leaky_relu(F.silu(x)) + F.normalize(x) + F.gelu(x, approximate="tanh"),
    lambda x, w: F.linear(x.mT, w[None]) + F.log_softmax(x, 1).amin(1).unsqueeze(-1),
    lambda x, w: x.std(1) + x.var(False) + torch.std_mean(x, 1, correction=0)[0],
    lambda x, w: torch.addcdiv(x, x, w[:, None], value=2).clamp_max(1) + x.max(-x) + x.min(0)[0],
    lambda x, w: torch.cat([part * 2 for part in x.chunk(x.size(1), 1)], 1).movedim(1, -1),
    lambda x, w: w.repeat(x.size(0)).view(-1, len(w)) + torch.logsumexp(x, 2),
    lambda x, w: x.where(x > 0, 1.0) * torch.tensor(2.0) + torch.tensor(3.0) / x.exp(),
]


@pytest.mark.parametrize(
    ("library", "function"),
    [("numpy", f) for f in NUMPY + BOTH] + [("torch", f) for f in TORCH + BOTH],
)
def test_a_trace_matches_the_library_at_other_sizes(library, function):
    random = np.random.default_rng(0)
    arrays = {"x": random.normal(size=tuple(SIZES.values())), "w": random.normal(size=SIZES["c"])}
    nodes = {name: input_node(name, sum(dims, ())) for name, dims in DIMS.items()}
    with tracing(Session(HINTS, {}, ()), [function]):
        arguments = (symbolic_argument(n, Value(nodes[n], DIMS[n]), library) for n in DIMS)
        traced = traced_value(function(*arguments))
    values = {nodes[name]: from_dims(arrays[name], DIMS[name], SIZES) for name in DIMS}
    actual = to_dims(evaluate([traced.node], values, SIZES)[0], traced.dims, SIZES)
    expected = function(*map(torch.tensor if library == "torch" else np.array, arrays.values()))
    np.testing.assert_allclose(actual, np.asarray(expected), 1e-10, 1e-12, strict=True)
