"""The table of Paddle's spellings. Nothing here imports Paddle.

Paddle computes in a tensor's own type where NumPy would promote it: the mean of a mask is a truth
value, and `scale` rounds integers. So a function takes only floats unless its row says otherwise.
"""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

from bngraph.frontends.tracing import indexing, iteration, reductions, shapes
from bngraph.frontends.tracing.array import (
    Creation,
    Symbolic,
    is_paddle_tensor,
    lift,
    paddle_tensors,
    primitive,
)
from bngraph.frontends.tracing.common_functions import COMMON, CONSTANTS, Table
from bngraph.frontends.tracing.numpy_functions import NumpyArray
from bngraph.frontends.tracing.observables import float_dtype_of
from bngraph.frontends.tracing.paddle_values import (
    OpenPlace,
    ShapeOperand,
    length_of,
    lengths_of,
    paddle_dtype,
)
from bngraph.frontends.tracing.reductions import max_over, mean_over, min_over, sum_over
from bngraph.frontends.tracing.session import ACTIVE, stop
from bngraph.frontends.tracing.sizes import Size, axes_spanning
from bngraph.frontends.tracing.torch_layers import LAYERS
from bngraph.graph.node import Node
from bngraph.graph.primitives import PRIMITIVES, STANDARD

_ON_INTEGERS = "Paddle may round this to the type of an integer or boolean operand"
# On the CPU, Paddle raises any that is lower to that bound.
_NARROW_LOGITS = "no input of softmax is more than 64 below the largest"


def _on_floats(function: Callable[..., Any]) -> Callable[..., Any]:
    def checked(*args: Any, **options: Any) -> Any:
        if any(each.buffer.integral for each in paddle_tensors([*args, *options.values()])):
            stop(_ON_INTEGERS)
        return function(*args, **options)

    return checked


def _check_promotion(operands: list[Any], dtypes: tuple[str, ...]) -> None:
    """Beside a float tensor, an integer one is promoted or refused. `dtypes` may stand alone."""
    tensors = paddle_tensors(operands)
    if not all(each.buffer.integral for each in tensors):
        return
    for each in operands:
        # Not any number: one of NumPy's float32 is rounded to the tensor's type.
        if is_paddle_tensor(each):
            is_exact = each.buffer.dtype in dtypes
        elif isinstance(each, Symbolic):
            is_exact = not each.dims and each.buffer.dtype in ("float64", "int64")
        else:
            is_exact = each.is_whole if isinstance(each, Size) else type(each) in (int, float)
        if tensors and not is_exact:
            stop(_ON_INTEGERS)


def _kept_whole(result: Symbolic, *operands: Any) -> Symbolic:
    """Integers that were taken for floats would get past `_on_floats`."""
    if not result.buffer.integral and all(lift(each).buffer.integral for each in operands):
        stop(_ON_INTEGERS)
    return result


def _unary(name: str) -> Callable[..., Any]:
    return _on_floats(lambda x: COMMON[name](x))


def _binary(name: str, *dtypes: str) -> Callable[..., Any]:
    def function(x: Any, y: Any) -> Any:
        _check_promotion([x, y], dtypes)
        return _kept_whole(COMMON[name](x, y), x, y)

    return function


def _weighted(name: str) -> Callable[..., Any]:
    plain, scaled = _binary(name, "int64", "bool"), _on_floats(COMMON[name])
    return lambda x, y, **alpha: scaled(x, y, **alpha) if alpha else plain(x, y)


def _divide(x: Any, y: Any) -> Any:
    is_plain = all(is_paddle_tensor(each) or type(each) in (int, float) for each in (x, y))
    _check_promotion([x, y], ("int64",) * is_plain)
    quotient = COMMON["divide"](x, y)
    quotient.buffer.dtype = None
    return quotient


def _pow(x: Any, y: Any) -> Any:
    if not (
        lift(x).dims or lift(y).dims or {type(x), type(y)} & {int, float} or is_paddle_tensor(y)
    ):
        stop("a power of rank 0 may get rank 1 from its exponent")
    return COMMON["pow"](x, y)


def _where(condition: Symbolic, x: Any, y: Any) -> Any:
    _check_promotion([x, y], ("int64",))
    if not (condition.dims or (is_paddle_tensor(x) and is_paddle_tensor(y))):
        stop("`where` chooses a number at rank 0, which may give rank 1")
    if any(each is None or type(each) is bool for each in (x, y)):
        stop("`where` chooses None or a truth value")
    return _kept_whole(COMMON["where"](condition, x, y), x, y)


def _clip(x: Symbolic, min: Any = None, max: Any = None) -> Any:
    bounds = [each for each in (min, max) if each is not None]
    if x.buffer.integral and (x.buffer.dtype != "int64" or {*map(type, bounds)} != {int}):
        stop(_ON_INTEGERS)
    if any(lift(each).dims for each in bounds):
        stop("a bound of `clip` has dimensions")
    if not x.buffer.integral:
        return COMMON["clip"](x, min, max)
    raised = _clone(x) if min is None else primitive("maximum")(x, min)
    return _kept_whole(raised if max is None else primitive("minimum")(raised, max), x)


def _scale(x: Symbolic, scale: Any = 1.0, bias: Any = 0.0, bias_after_scale: bool = True) -> Any:
    if lift(scale).dims or lift(bias).dims:
        stop("the factor of `scale` has dimensions")
    return x * scale + bias if bias_after_scale else (x + bias) * scale


def _reduce(
    reducer: reductions.Reducer, x: Symbolic, axis: Any = None, keepdims: bool = False
) -> Symbolic:
    # An empty list of axes means all of them.
    chosen = None if isinstance(axis, list | tuple | range) and not axis else axis
    return reductions.reduced(reducer, x, chosen, keepdims)


def _sum(x: Symbolic, axis: Any = None, dtype: Any = None, keepdims: Any = None) -> Symbolic:
    """The dtype comes before `keepdim`, but a truth value in its place is `keepdim`."""
    if isinstance(dtype, bool) and keepdims is None:
        dtype, keepdims = None, dtype
    if paddle_dtype(dtype) in ("paddle.bool", "paddle.int32"):
        stop(_ON_INTEGERS)
    terms = _astype(x, dtype)
    return _kept_whole(_reduce(sum_over, terms, axis, bool(keepdims)), terms)


def _spread(
    reducer: Callable[[Any], reductions.Reducer], x: Symbolic, axis: Any = None,
    unbiased: bool | None = None, keepdims: bool = False, *, correction: Any = 1,
) -> Symbolic:  # fmt: skip
    if correction not in (0, 1) or isinstance(axis, bool):
        stop("a variance has a correction other than 0 or 1, or a truth value for its axis")
    chosen = correction if unbiased is None else int(bool(unbiased))
    return _reduce(reducer(chosen), x, axis, keepdims)


def _norm(x: Symbolic, p: Any = None, axis: Any = None, keepdims: bool = False) -> Symbolic:
    if not isinstance(axis, int) and (axis is not None or keepdims):
        stop("it may take a norm of a matrix")
    return _reduce(reductions.norm(p), x, axis, keepdims)


def _of_mask(name: str) -> Callable[..., Any]:
    def function(x: Symbolic, axis: Any = None, keepdims: bool = False) -> Any:
        return COMMON[name](x, None if axis in ([], ()) else axis, keepdims)

    return function


def _reduce_as(x: Symbolic, target: Symbolic) -> Symbolic:
    padded = ((),) * (x.ndim - target.ndim) + target.dims
    summed = [position for position, dim in enumerate(padded) if not dim]
    return shapes.reshape(reductions.reduced(sum_over, x, summed, True), target.shape)


def _astype(x: Symbolic, dtype: Any) -> Symbolic:
    return shapes.cast(x, paddle_dtype(dtype))


def _clone(x: Symbolic) -> Symbolic:
    return x.copied(x.order)


def _cast(x: Symbolic, dtype: Any) -> Symbolic:
    """Unlike `astype`, it copies even where the dtype stays."""
    copy = _clone(_astype(_clone(x), dtype))
    copy.buffer.dtype = shapes.read_dtype(paddle_dtype(dtype))
    return copy


def _to(x: Symbolic, *targets: Any, dtype: Any = None) -> Symbolic:
    wanted = [each for each in (*targets, dtype) if not isinstance(each, OpenPlace | None)]
    converted = reduce(_astype, wanted, x)
    return converted.viewed(converted.dims)


def _reshape(x: Symbolic, *given: Any, shape: Any = None) -> Symbolic:
    lengths = enumerate(lengths_of(given, shape))
    return shapes.reshape(x, [x.shape[at] if n == 0 else n for at, n in lengths])


def _transpose(x: Symbolic, perm: Any, other: int | None = None) -> Symbolic:
    if other is not None:
        return shapes.swapaxes(x, perm, other)
    if len(perm) != x.ndim:
        stop("a permutation leaves out an axis")
    return shapes.permute(x, list(perm))


def _unsqueeze(x: Symbolic, axis: Any) -> Symbolic:
    """One axis at a time, so that `[1, 0]` is not `[0, 1]`."""
    return reduce(shapes.expand_dims, shapes.listed([axis]), x.viewed(x.dims))


def _expand(x: Symbolic, *given: Any, shape: Any = None) -> Symbolic:
    return shapes.broadcast_to(x, lengths_of(given, shape))


def _split(x: Symbolic, num_or_sections: int, axis: int = 0) -> list[Symbolic]:
    if type(num_or_sections) is not int:
        stop("a tensor is split otherwise than into a fixed number of equal parts")
    return list(iter(shapes.split(x, num_or_sections, axis)))


def _matmul(x: Any, y: Any, transpose_x: bool = False, transpose_y: bool = False) -> Symbolic:
    pairs = (x, transpose_x), (y, transpose_y)
    return reductions.matmul(*(shapes.swapaxes(a, -1, -2) if flag else a for a, flag in pairs))


def _einsum(equation: str, *operands: Symbolic) -> Symbolic:
    if "->" not in equation:
        stop("`einsum` does not name its result's axes")
    return reductions.einsum(equation, *operands)


def _take_along(arr: Symbolic, indices: Symbolic, axis: int) -> Symbolic:
    indexing.assume_not_negative(indices)
    return indexing.take_along(arr, indices, axis)


def _put_along(
    arr: Symbolic, indices: Symbolic, values: Any, axis: int, reduce: str = "assign"
) -> Symbolic:
    if arr.buffer.integral or reduce not in ("assign", "add"):
        stop(f"`put_along_axis` is applied to integers, or reduces by {reduce!r}")
    old = _take_along(arr, indices, axis)
    return indexing.put_along(arr, indices, old + values if reduce == "add" else values, axis)


def _subscripted(function: Callable[..., Any]) -> Callable[..., Any]:
    def checked(x: Symbolic, subscript: Any, *value: Any) -> Any:
        if any(not each.dims for each in paddle_tensors([subscript])):
            stop("a subscript is a tensor of rank 0, which may give a view")
        return function(x, subscript, *value)

    return checked


def _filled(kind: type[Symbolic], like: Any, value: Any, dtype: Any) -> Symbolic:
    """`like` is a tensor or a shape. A Python integer fills a tensor of floats."""
    own = like.float_dtype if is_paddle_tensor(like) else "bool" if type(value) is bool else None
    wanted = paddle_dtype(own if dtype is None else dtype)
    node = value if isinstance(value, Node) else lift(value).node
    if node is not value and lift(value).dims:
        stop("a tensor is filled with a value that has dimensions")
    if is_paddle_tensor(like):
        return shapes.filled(kind, like.dims, node, wanted, like.order)
    return shapes.filled(kind, tuple(map(axes_spanning, lengths_of([like]))), node, wanted, None)


def _constant(value: Node) -> Table:
    return {
        "": Creation(
            lambda kind, shape, dtype=None: _filled(kind, lengths_of([shape]), value, dtype)
        ),
        "_like": lambda x, dtype=None: _filled(type(x), x, value, dtype),
    }


def _to_tensor(
    kind: type[Symbolic], data: Any, dtype: Any = None, place: Any = None,
    stop_gradient: bool = True,
) -> Symbolic:  # fmt: skip
    if not isinstance(place, OpenPlace | None):
        stop("it moves a tensor to a fixed place")
    if type(data) is list and len(data) == 1 and not is_paddle_tensor(data[0]):
        return _unsqueeze(_to_tensor(kind, data[0], dtype), 0)
    source = lift(data)
    own = source.buffer.dtype
    if str(getattr(data, "dtype", None)).startswith(("uint", "int8", "int16", "int32")):
        stop(_ON_INTEGERS)
    # A Python float gets the default dtype.
    own = "int64" if own == "int" else own if source.dims or source.buffer.integral else None
    tensor = kind.holding(source.node, source.dims, source.order, dtype=own)
    return tensor if dtype is None else _cast(tensor, dtype)


def _arange(kind: type[Symbolic], start: Any, end: Any = None, *, dtype: Any = None) -> Any:
    bounds = [start] if end is None else [start, end]
    return iteration.arange(kind, *map(length_of, bounds), dtype=paddle_dtype(dtype))


def _shape(x: Symbolic) -> ShapeOperand:
    return ShapeOperand([_to_tensor(type(x), length) for length in x.shape])


def is_aliased(x: Symbolic) -> bool:
    return any(holder() is not None and holder() is not x for holder in x.buffer.holders)


def _unshared(x: Symbolic) -> Symbolic:
    """Whether a view stays one depends on the device, on flags, and on the dtypes that meet."""
    if is_aliased(x):
        stop("a write goes to memory that Paddle may or may not share with another tensor")
    return x


def _overwrite(target: Symbolic, value: Symbolic, *operands: Any) -> Symbolic:
    """An operand of another dtype may give `target` that dtype."""
    if target.buffer.integral:
        stop(_ON_INTEGERS)
    if any(each is not target for each in paddle_tensors(operands)):
        target.buffer.dtype = float_dtype_of(ACTIVE.get().describe("result"), with_bfloat16=True)
    if value.ndim != target.ndim:
        stop("a write does not fit the array that it goes to")
    return _unshared(target).assign(value)


def _in_place(function: Callable[..., Any]) -> Callable[..., Symbolic]:
    return lambda x, *args, **options: _overwrite(
        x, function(x, *args, **options), *args, *options.values()
    )


def _assign(x: Symbolic, output: Symbolic | None = None) -> Symbolic:
    if not is_paddle_tensor(x) or (
        output is not None and (x.dims != output.dims or x.buffer.integral)
    ):
        stop("`assign` changes the shape or the kind of a tensor")
    return _clone(x) if output is None else _overwrite(output, x, x)


def _numpy(x: Symbolic) -> Symbolic:
    dtype = x.float_dtype
    if dtype == "bfloat16" or (not isinstance(dtype, str) and dtype.is_named("bfloat16")):
        stop("`.numpy()` gives the bits of a bfloat16 tensor, as integers")
    if not x.dims:
        stop("`.numpy()` gives an array of rank 0")
    return NumpyArray.holding(x.node, x.dims, x.order, dtype=dtype)


def _item(x: Symbolic) -> Symbolic:
    if x.buffer.boolean:
        stop("a truth value is taken out of a tensor")
    dtype = "int64" if x.buffer.integral else "float64"
    return NumpyArray.holding(x.viewed(()).node, (), dtype=dtype)


def _layer_norm(
    x: Symbolic, normalized_shape: Any, weight: Any = None, bias: Any = None, epsilon: Any = 1e-5
) -> Any:
    return LAYERS["layer_norm"](x, shapes.listed([normalized_shape]), weight, bias, epsilon)


def _group_norm(
    x: Symbolic, num_groups: Any, *, epsilon: Any = 1e-5, weight: Any = None, bias: Any = None
) -> Any:
    return LAYERS["group_norm"](x, num_groups, weight, bias, epsilon)


def _softmax(x: Symbolic, axis: int) -> Symbolic:
    ACTIVE.get().assume(_NARROW_LOGITS)
    return reductions.softmax(x, int(axis))


def _log_softmax(x: Symbolic, axis: int = -1) -> Any:
    ACTIVE.get().assume(_NARROW_LOGITS)
    return x - reductions.logsumexp(x, int(axis), True)


_UNARY = (
    *(op for op in STANDARD if PRIMITIVES[op].arity == 1),
    *("negative", "abs", "rsqrt", "erf", "square", "reciprocal"),
)
_ORDERS = {
    **{name: name for name in ("greater", "greater_equal", "less", "less_equal", "not_equal")},
    **{"greater_than": "greater", "less_than": "less"},
    **dict.fromkeys(("equal", "equal_elements"), "equal_elements"),
}
# Those that also work in place, with `_` after their names.
_ELEMENTWISE: Table = {
    **{name: _unary(name) for name in _UNARY},
    **{name: _weighted(name) for name in ("add", "subtract")},
    "neg": _unary("negative"),
    "sigmoid": _unary("expit"),
    "multiply": _binary("multiply", "int64", "bool"),
    "divide": _divide,
    "pow": _on_floats(_pow),
    "clip": _clip,
    "scale": _on_floats(_scale),
    "lerp": _on_floats(lambda x, y, weight: x + weight * (y - x)),
    "masked_fill": lambda x, mask, value: _on_floats(partial(primitive("where"), mask))(value, x),
}
_OF_FLOATS: Table = {
    **{name: _binary(name) for name in ("atan2", "fmax", "fmin", "hypot", "logaddexp")},
    **{name: _unary(name) for name in ("isfinite", "isnan", "isinf")},
    "mean": partial(_reduce, mean_over),
    **dict.fromkeys(("max", "amax"), partial(_reduce, max_over)),
    **dict.fromkeys(("min", "amin"), partial(_reduce, min_over)),
    "prod": partial(_reduce, reductions.prod_over),
    "var": partial(_spread, reductions.variance),
    "std": partial(_spread, reductions.deviation),
    "logsumexp": lambda x, axis=None, keepdims=False: _reduce(
        sum_over, x.exp(), axis, keepdims
    ).log(),
    "norm": _norm,
    "softmax": _softmax,
    "reduce_as": _reduce_as,
    "matmul": _matmul,
    **dict.fromkeys(("mm", "bmm", "mv"), reductions.matmul),
    # Of two matrices, row by row.
    "dot": lambda x, y: reductions.vecdot(x, y),
    "outer": reductions.outer,
    "einsum": _einsum,
    "stack": lambda x, axis=0: shapes.gather(x, axis),
    "concat": lambda x, axis=0: shapes.gather(x, axis, stacked=False),
    "linalg.vector_norm": lambda x, p=2, axis=None, keepdims=False: _reduce(
        reductions.norm(p), x, axis, keepdims
    ),
}
_LAYERS: Table = {
    "relu": lambda x: primitive("relu")(x),
    "softmax": lambda x, axis=-1: _softmax(x, axis),
    "log_softmax": _log_softmax,
    "gelu": lambda x, approximate=False: LAYERS["gelu"](x, approximate or "none"),
    **dict.fromkeys(("silu", "swish"), LAYERS["silu"]),
    **{name: LAYERS[name] for name in ("softplus", "leaky_relu")},
    # Its weight is not transposed, as PyTorch's is.
    "linear": lambda x, weight, bias=None: x @ weight if bias is None else x @ weight + bias,
    "normalize": lambda x, p=2, axis=1, epsilon=1e-12: x / x.norm(p, axis, True).clip(epsilon),
    "layer_norm": _layer_norm,
    "group_norm": _group_norm,
}

# By their paths under `paddle`, and by the names under which `Symbolic` asks for its operators.
FUNCTIONS: Table = {
    **_ELEMENTWISE,
    **{name: _on_floats(function) for name, function in _OF_FLOATS.items()},
    **{f"nn.functional.{name}": _on_floats(function) for name, function in _LAYERS.items()},
    "nn.functional.one_hot": lambda x, num_classes: _cast(
        indexing.one_hot(x, length_of(num_classes)), "float32"
    ),
    **{name: _binary(meaning, "int64", "bool") for name, meaning in _ORDERS.items()},
    **{name: _binary(name, "int64") for name in ("maximum", "minimum")},
    **{f"{kind}_{op}": COMMON[f"{kind}_{op}"] for kind in ("logical", "bitwise")
       for op in ("and", "or", "not")},
    **{name: _of_mask(name) for name in ("any", "all")},
    **{name + suffix: function for name, value in CONSTANTS.items()
       for suffix, function in _constant(value).items()},
    "full": Creation(
        lambda kind, shape, fill_value, dtype=None: _filled(
            kind, lengths_of([shape]), fill_value, dtype
        )
    ),
    "full_like": lambda x, fill_value, dtype=None: _filled(type(x), x, fill_value, dtype),
    "to_tensor": Creation(_to_tensor),
    "arange": Creation(_arange),
    "where": _where,
    "sum": _sum,
    "cast": _cast,
    "clone": _clone,
    "assign": _assign,
    "reshape": _reshape,
    "transpose": _transpose,
    "t": lambda x: shapes.permute(x),
    "moveaxis": lambda x, source, destination: shapes.moveaxis(x, source, destination),
    "squeeze": lambda x, axis=None: shapes.squeeze(x, axis=axis),
    "unsqueeze": _unsqueeze,
    "flatten": lambda x, start_axis=0, stop_axis=-1: shapes.flatten(x, start_axis, stop_axis),
    **dict.fromkeys(("expand", "broadcast_to"), _expand),
    "expand_as": lambda x, y: _expand(x, y.shape),
    "tile": lambda x, repeat_times: shapes.tile(x, lengths_of([repeat_times])),
    "repeat_interleave": lambda x, repeats, axis=None: shapes.repeat(x, repeats, axis),
    "split": _split,
    "chunk": lambda x, chunks, axis=0: _split(x, chunks, axis),
    "take_along_axis": _take_along,
    "put_along_axis": _put_along,
    "getitem": _subscripted(indexing.getitem),
    "setitem": _subscripted(lambda x, at, value: indexing.setitem(_unshared(x), at, value)),
    "shape": _shape,
    "numel": lambda x: _to_tensor(type(x), x.shape.numel()),
    "is_tensor": lambda x: is_paddle_tensor(x) or isinstance(x, ShapeOperand),
    "is_floating_point": lambda x: not x.buffer.integral,
}  # fmt: skip

METHODS: Table = {
    **FUNCTIONS,
    **{f"{name}_": _in_place(function) for name, function in _ELEMENTWISE.items()},
    "zero_": lambda x: _unshared(x).assign(0),
    "fill_": _on_floats(lambda x, value: _unshared(x).assign(_filled(type(x), x, value, None))),
    "astype": _astype,
    "float": lambda x: _astype(x, "float32"),
    "double": lambda x: _astype(x, "float64"),
    "to": _to,
    "detach": Symbolic.detached,
    "cpu": lambda x: x.viewed(x.dims),
    # It gives the tensor itself, which it may have moved to other memory.
    "contiguous": lambda x: x,
    **dict.fromkeys(("dim", "ndimension"), lambda x: x.ndim),
    "numpy": _numpy,
    "item": _item,
}
