"""Each of Paddle's spellings means on symbolic tensors what it means on the installed Paddle."""

# ruff: noqa: SIM905

import itertools
import re

import numpy as np
import pytest

from bngraph.frontends.axes import Value, from_dims, to_dims
from bngraph.frontends.traces import Untraceable
from bngraph.frontends.tracing.array import Symbolic, lift
from bngraph.frontends.tracing.paddle_array import PaddleArray
from bngraph.frontends.tracing.session import Session
from bngraph.frontends.tracing.tracer import symbolic_argument, traced_value, tracing
from bngraph.graph.evaluation import evaluate
from bngraph.graph.node import input_node
from bngraph.graph.primitives import PRIMITIVES, STANDARD

paddle = pytest.importorskip("paddle")

HINTS, SIZES = {"n": 7, "c": 3, "l": 4, "two": 2}, {"n": 5, "c": 6, "l": 3, "two": 2}
DIMS = {
    "x": (("n",), ("c",), ("l",)),
    "m": (("n",), ("c",)),
    "w": (("c",),),
    "pair": (("n",), ("two", "c")),
    "labels": (("n",),),
    "keep": (("n",),),
}
NODES = {n: input_node(n, sum(dims, ()), boolean=n == "keep") for n, dims in DIMS.items()}
RANDOM = np.random.default_rng(0)
ARRAYS = {
    **{n: RANDOM.normal(size=s) for n, s in [("x", (5, 6, 3)), ("m", (5, 6)), ("w", 6)]},
    "pair": RANDOM.normal(size=(5, 12)),
    "labels": np.array([2, 1, 5, 1, 3]),
    "keep": np.array([True, False, True, True, False]),
}


def function_of(code):
    """Statements, and then the result, apart by semicolons."""
    *statements, result = code.split("; ")
    scope = {"paddle": paddle, "F": paddle.nn.functional, "np": np, "__name__": "spelling"}
    scope["HALF"] = paddle.to_tensor(0.5, "bfloat16")
    exec(f"def f({', '.join(DIMS)}): {'; '.join([*statements, f'return {result}'])}", scope)
    return scope["f"]


def traced(code):
    function = function_of(code)
    with tracing(Session(HINTS, {"two": 2}, ()), [function]):
        result = function(
            *(
                symbolic_argument(n, Value(NODES[n], DIMS[n]), "paddle", {"labels": "int64"}.get(n))
                for n in DIMS
            )
        )
        value, buffer = traced_value(result), lift(result).buffer
    given = {NODES[name]: from_dims(ARRAYS[name], DIMS[name], SIZES) for name in DIMS}
    numbers = to_dims(evaluate([value.node], given, SIZES)[0], value.dims, SIZES)
    return numbers.astype(float), "b" if buffer.boolean else "i" if buffer.integral else "f"


def real(code):
    return np.array(function_of(code)(*map(paddle.to_tensor, ARRAYS.values())))


def assert_same(found, expected, code):
    np.testing.assert_allclose(
        found[0], expected.astype(float), 2e-6, 1e-6, True, code, strict=True
    )
    # A whole number may be traced as an integer, but a truth value is added in another way.
    assert (found[1] == "b") == (expected.dtype == bool), code
    assert found[1] != "f" or expected.dtype.kind == "f", code


UNARY = [op for op in STANDARD if PRIMITIVES[op].arity == 1]
UNARY += "negative neg abs rsqrt erf square reciprocal sigmoid isfinite isnan isinf clone".split()
BINARY = """add subtract multiply divide pow atan2 fmax fmin hypot logaddexp maximum minimum greater
greater_than greater_equal less less_than less_equal equal not_equal""".split()
REDUCTIONS = "sum mean max amax min amin prod var std logsumexp".split()
AXES = ["", "1", "[]", "[2, 0]", "axis=-1, keepdim=True", "(0, 1), keepdim=True", "keepdim=True"]
SPELLINGS = [
    *(f"paddle.{name}(m.sigmoid())" for name in UNARY),
    *(f"paddle.{name}(m.abs(), w) " for name in BINARY),
    *(f"m.abs().{name}(y=m.abs())" for name in BINARY),
    *(f"x.{name}({axes})" for name in REDUCTIONS for axes in AXES),
    *(f"(x > 1).{name}({axes})" for name in ("any", "all") for axes in AXES),
    *(
        f"paddle.{kind}_{op}(m > 0, w > 0)"
        for kind in ("logical", "bitwise")
        for op in ("and", "or")
    ),
    *"""paddle.logical_not(keep) | paddle.bitwise_not(keep) & ~keep
(labels.astype('float64') + 0.5).round()
paddle.add(m, w, alpha=2) + paddle.subtract(x=m, y=w, alpha=3, name='a')
x.sum(0, True) + x.sum(1, 'float32', True) + x.mean(2, True) + x.prod(0, True)
x.var(0, False) + x.var(0, correction=0) + x.std(0, False) + x.var(0, True, True)
keep.sum() + keep.astype('int32').sum() + labels.sum()
x.norm() + x.norm(2, 1) + x.norm(axis=1) + paddle.linalg.norm(x, 'fro', 1)
paddle.linalg.vector_norm(x, axis=[0, 2], keepdim=True) + paddle.linalg.vector_norm(x)
x.clip(-0.5, 0.5) + x.clip(min=0) + paddle.clip(x, max=w.mean())
keep.sum().clip(min=4)
x.scale(2, 3) + x.scale(2, 3, False) + paddle.scale(x, bias=1) + x.lerp(x * x, 0.25)
m.masked_fill(w > 0, 2.0) + paddle.where(w > 0, m, 0.0) + (m > 0).where(w, m)
paddle.where(keep, 1.0, 0.5)
(HALF == keep.astype('float32') / 2) & (HALF.astype('float64') != m.sum(1))
paddle.where(keep, labels, 0)
x.reshape([0, -1])
x.reshape([-1, 1, 0])
x.reshape(x.shape[0], -1).reshape(shape=x.shape)
w.reshape([1] + w.shape + (1,)) * x.size / x.size(0) / x.shape.numel() * x.dim() * x.ndimension()
x.flatten(1).reshape(paddle.shape(x)) / paddle.shape(x)[0].astype(x.dtype) / x.numel()
n, c, _ = paddle.shape(x); x.reshape([n * c, -1])
x / float(x.numel()) * int(x.numel()) * w.sum().item() * (x.shape == tuple(x.shape))
shape = old = m.shape; shape += [1]; m.reshape(old)
sum(m) + sum(row for row in m) + float(w.sum().cast('bfloat16') > 9) + m.T.is_dense()
x.flatten(0, 1) + x.flatten(stop_axis=1)
x.sum().flatten()
x.transpose([2, 0, 1])
x.transpose(0, 2) + x.T + x.mT.transpose(perm=[1, 2, 0])
m.transpose([0, 1]) + m.t().t() + paddle.moveaxis(m, 0, 1).T
m.unsqueeze([1, 0])
m.unsqueeze([-1, -1])
m.unsqueeze(1).unsqueeze(0).squeeze([])
m[None, :, None].squeeze([0, 1])
w.expand(m.shape) + w.expand_as(m) + paddle.broadcast_to(w, m.shape) + m.expand([-1, -1])
w.tile([m.shape[0], 1]) + w.tile([m.shape[0]]).reshape(m.shape)
w.repeat_interleave(x.shape[2])
a, b = pair.chunk(2, -1); paddle.concat([b, a * b], axis=1)
a, b = paddle.split(pair, 2, axis=1); paddle.stack([b, a], 1)
paddle.stack([row * w for row in m])
paddle.matmul(m, m[:, :1 + m.shape[1] - 1].sum(1), transpose_x=True) + paddle.mv(m.t(), m @ w)
paddle.matmul(m, w[None], transpose_y=True) + paddle.mm(m, w[:, None])
paddle.bmm(m[:, None], x)
paddle.dot(m, m) + paddle.dot(w, w)
paddle.outer(m.sum(1), w) + paddle.einsum('ncl,c->nc', x, w)
paddle.reduce_as(x, w[:, None])
paddle.reduce_as(x, x) + paddle.reduce_as(x, x.sum())
paddle.take_along_axis(m, labels[:, None], 1) + m[paddle.arange(m.shape[0]), labels][:, None]
at = labels[:, None]; m.put_along_axis(at, w.sum(), 1) + m.put_along_axis(at, w.max(), 1, 'add')
F.one_hot(labels, m.shape[1])
paddle.arange(m.shape[1], dtype='float64') + paddle.arange(0, len(w)).float().double()
w.sum() * paddle.to_tensor([0.5]) * paddle.to_tensor([len(w)], 'float32')
m[paddle.arange(len(m)), labels] -= 1; m
m[m < 0] = 0.5; m + m[m > 1].sum()
paddle.zeros(m.shape) + paddle.ones([1, len(w)], 'float32') + paddle.full(w.shape, 3) / 2
paddle.zeros_like(m) + paddle.ones_like(labels, m.dtype)[:, None] + paddle.full_like(m, 2)
paddle.full([], True) & paddle.ones_like(keep)
y = paddle.empty(m.shape, m.dtype); z = paddle.empty_like(m); y[:] = m; z[...] = w; y + z
m * paddle.to_tensor(0.5) * paddle.to_tensor(len(m), m.dtype) * HALF.item() * HALF
paddle.to_tensor(np.sqrt(m.abs().numpy()), place=m.place) + paddle.to_tensor(m)
m.cast('float32').astype(paddle.float64).to(m.place).to('float64').contiguous().detach().cpu()
m * paddle.is_tensor(m) * paddle.is_floating_point(m) * m.is_contiguous() * m.place.is_cpu_place()
m * (paddle.float64 == m.dtype) * (m.dtype in (paddle.float64,)) * (m.dtype != 'float64')
paddle.softmax(x, 0) + F.softmax(x) + F.log_softmax(x) + F.log_softmax(x, 1) + F.sigmoid(x)
F.relu(x) + F.gelu(x) + F.gelu(x, True) + F.silu(x) + F.swish(x) + F.leaky_relu(x, 0.2)
F.softplus(x) + F.softplus(x, 2, 1) + F.normalize(x) + F.normalize(x, axis=0, epsilon=2.0)
F.linear(m, w[:, None], w.sum()[None])
F.layer_norm(m, m.shape[1], w, w, 1e-3) + F.layer_norm(x, x.shape[1:]).sum(2)
F.group_norm(x, 1, epsilon=0.5, weight=w, bias=w)
old = m; m += 1; m *= 2; m -= w; m /= 3; m **= 2; old + m
y = paddle.assign(m); paddle.assign(m * 2, y); y + m
m.zero_(); w.fill_(2.0); m + w
m.add_(w).subtract_(w * 2).multiply_(w).divide_(w * w).scale_(2.0).clip_(-1, 1).exp_(); m
m.lerp_(w, 0.5).masked_fill_(w > 0, 1.0).pow_(2).sqrt_().neg_(); m""".split("\n"),
]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("code", SPELLINGS)
def test_a_spelling_matches_paddle_at_other_sizes(code):
    assert_same(traced(code), real(code), code)


def test_no_spelling_goes_unchecked():
    words = set(re.findall(r"\w+", " ".join(SPELLINGS)))
    names = {name.rpartition(".")[2].rstrip("_") for name in PaddleArray.methods}
    assert names - words == {"equal_elements", "getitem", "setitem", "zero", "fill"}


def test_the_tracers_own_attributes_hide_no_method_that_it_would_answer_wrongly():
    # `rank` cannot be called, and the others have Paddle's meaning.
    shared = {name for name in set(dir(Symbolic)) & set(dir(paddle.Tensor)) if name[0] != "_"}
    assert shared == {"shape", "ndim", "rank", "is_dense"}


def agree_where_both_run(codes):
    compared = 0
    for code in codes:
        try:
            found, expected = traced(code), real(code)
        except (Untraceable, Exception):
            continue
        assert_same(found, expected, code)
        compared += 1
    return compared


OPERANDS = [
    *("m.sum(1).abs()", "w.sum().abs()", "labels", "labels.sum()", "keep", "(labels > 1)"),
    *("keep.astype('int32')", "keep.astype('float32')", "keep.any()"),
    *("1", "2", "1.0", "1.5", "True", "np.float32(1.5)", "len(m)", "(1 / len(m))"),
    *("np.float32(1 / len(m))", "w.sum().abs().item()"),
]
FORMS = [
    *(f"{{}} {sign} {{}}" for sign in "+ - * / ** > == &".split()),
    *("paddle.maximum({}, {})", "paddle.where(keep, {}, {})", "paddle.clip({}, {})"),
    *("paddle.full_like({}, {})", "paddle.scale({}, {})", "y = {}.clone(); y[...] = {}; y"),
]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.sample(3)
@pytest.mark.parametrize("form", FORMS)
def test_each_pair_of_operand_types(form):
    pairs = itertools.product(OPERANDS, repeat=2)
    with_a_tensor = (pair for pair in pairs if min(map(OPERANDS.index, pair)) < OPERANDS.index("1"))
    assert agree_where_both_run(form.format(*pair) for pair in with_a_tensor) > 5


@pytest.mark.filterwarnings("ignore")
def test_integers_and_masks_alone():
    names = [*UNARY, *REDUCTIONS, "norm", "any", "all", "logical_not", "zeros_like", "to_tensor"]
    operands = ["labels", "keep", "keep.astype('int32')", "keep.astype('float32')"]
    assert agree_where_both_run(f"paddle.{n}({each})" for n in names for each in operands) > 40


VIEWS = """m.astype('float64')|m.astype('float32')|m.cast('float64')|m.double()|m.cpu()
m.to('float64')|m.clone()|m.T
m.t()|m.detach()|m.contiguous()|m.T.contiguous()|m.reshape([-1])|m.T.reshape([-1])|m.flatten()|m * 1
m[None]|m[:]|m.unsqueeze(0)|m[None].squeeze(0)|m.expand(m.shape)|m.tile([1, 1])|m.split(1)[0]
paddle.einsum('nc->cn', m)|paddle.assign(m)|paddle.to_tensor(m)|m[m > 0]|paddle.reduce_as(m, m)
paddle.concat([m])|paddle.stack([m])|m.moveaxis(0, 1)|m.scale()|m.clip()|m.pow(1)|m[None].sum(0)"""


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "write",
    [
        "v.scale_(2.0); m",
        "m.scale_(2.0); v.sum()",
        "v[...] = 1.0; m",
        "v.add_(v.sum().astype('float32')); m",
        "paddle.assign(v.astype('float32') * 2, v); m",
    ],
)
def test_what_shares_memory(write):
    views = VIEWS.replace("\n", "|").split("|")
    assert agree_where_both_run(f"v = {view}; {write}" for view in views) > 8
