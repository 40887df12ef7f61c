"""Paddle's primitives, each on an array and on a node at once.

The array is what this call gives, in float64 whatever its dtype is called. The node is what every
call on the same path gives. Anything whose meaning in Paddle is in doubt is `UnknownError`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from bngraph.checker.arrays import rounded
from bngraph.checker.paddle_rule.scalars import CallPath, Quantity, is_count
from bngraph.frontends.axes import Dim, Dims, Value, dims_text, flat
from bngraph.frontends.traces import Untraceable
from bngraph.graph.evaluation import Array, apply_numpy, reduce_numpy
from bngraph.graph.node import ONE, ZERO, Node, apply, position, reduce_over, walk
from bngraph.graph.primitives import PRIMITIVES, STANDARD
from bngraph.targets.paddle.equality import compares_exactly
from bngraph.targets.paddle.printer import PADDLE_NAMES

DTYPES = ("undefined", "bool", "int32", "int64", "float16", "bfloat16", "float32", "float64")
HALVES = ("float16", "bfloat16")
ELEMENTWISE = {
    **{name: name for name in STANDARD if name != "round"},
    **{theirs: ours for ours, theirs in PADDLE_NAMES.items() if ours != "norm_root"},
    **{"add": "add", "subtract": "sub", "multiply": "mul", "divide": "div"},
    **{"elementwise_pow": "pow", "less_than": "gt", "less_equal": "ge"},
    **{f"logical_{op}": op for op in ("and", "or", "not")},
}
_BITS = {"float16": 16, "bfloat16": 16, "float32": 32, "float64": 64}
# In PIR these take operands of two dtypes.
_PROMOTING = ("add", "sub", "mul", "div", "maximum", "minimum", "gt", "ge", "eq", "ne")
# What is finite wherever its operands are.
_TOTAL = ("input", "const", "size", "abs", "neg", "add", "sub", "mul", "maximum", "minimum")


class UnknownError(Exception):
    """The rule does something that only Paddle itself can run."""


@dataclass(frozen=True, eq=False)
class Recorded:
    """`static` says which extents the rule can see. `value` means nothing on a doubted path."""

    array: Array
    dtype: str
    static: tuple[bool, ...]
    value: Value
    # The elements of a vector of integers, and whether each is known before the program runs.
    items: tuple[tuple[Node, bool], ...] = ()


Extents: TypeAlias = Recorded | Sequence[Quantity]


class Primitives:
    """A public method for each of Paddle's. `ValueError` is where Paddle fails too."""

    def __init__(self, path: CallPath, dtype: str, order: Dim, is_pir: bool) -> None:
        self._path, self._dtype, self._order, self._is_pir = path, dtype, order, is_pir
        self.half_sums = False

    def named(self, name: str) -> Callable[..., Recorded]:
        return partial(self._named, name) if name in ELEMENTWISE else getattr(self, name)

    def _make(
        self, array: Any, dtype: str, static: Sequence[bool], value: Callable[[], Value]
    ) -> Recorded:
        found = Value(ZERO, ((),) * np.ndim(array))
        try:
            if not self._path.doubt:
                node, dims = value()
                if len(set(flat(dims))) < len(flat(dims)):
                    raise Untraceable(f"a tensor has an axis twice: {dims_text(dims)}")
                found = Value(node, dims)
        except Untraceable as stop:
            self._path.stop(str(stop))
        return Recorded(np.asarray(array), dtype, tuple(static), found)

    def _named(self, name: str, *operands: Recorded) -> Recorded:
        op = ELEMENTWISE[name]
        if self._is_pir and op in _PROMOTING:
            operands = tuple(self._cast(each, _promoted(*operands)) for each in operands)
        dtype = _common_dtype(operands)
        fits = ["bool"] if op in ("and", "or", "not") else list(_BITS)
        fits += ["int32", "int64"] * (op in _PROMOTING and op != "div")
        if dtype not in fits:
            raise UnknownError(f"{name} of {dtype}")
        nodes = (each.value.node for each in operands)
        if op in ("eq", "ne") and dtype in _BITS and not compares_exactly(*nodes):
            self._path.assume(f"no floats that {name} compares differ by less than its tolerance")
        return self._apply(op, dtype, *operands[:: -1 if name.startswith("less") else 1])

    def _apply(self, op: str, dtype: str, *operands: Recorded) -> Recorded:
        array = apply_numpy(op, [each.array for each in operands])
        static = []
        for back in range(-np.ndim(array), 0):
            having = [each for each in operands if each.array.ndim >= -back]
            settles = any(each.static[back] and each.array.shape[back] != 1 for each in having)
            static.append(settles or all(each.static[back] for each in having))

        def value() -> Value:
            nodes = [each.value.node for each in operands]
            node = self._path.combine(op, *nodes) if len(nodes) == 2 else apply(op, *nodes)
            return Value(node, _broadcast([each.value.dims for each in operands]))

        return self._make(array, "bool" if PRIMITIVES[op].boolean else dtype, static, value)

    def assign(self, x: Recorded) -> Recorded:
        return x

    def isnan(self, x: Recorded) -> Recorded:
        return self._test_of_finite(np.isnan, x)

    def isinf(self, x: Recorded) -> Recorded:
        return self._test_of_finite(np.isinf, x)

    def isfinite(self, x: Recorded) -> Recorded:
        return self._test_of_finite(np.isfinite, x)

    def _test_of_finite(self, test: np.ufunc, x: Recorded) -> Recorded:
        nodes = walk([x.value.node])
        if any(each.op not in _TOTAL for each in nodes) or not np.isfinite(x.array).all():
            self._path.stop(f"it takes {test.__name__} of what may be undefined")
        constant = self._apply("eq" if test(0) else "ne", "bool", x, x)
        return replace(constant, array=np.asarray(test(x.array)))

    def where(self, test: Recorded, x: Recorded, y: Recorded) -> Recorded:
        if test.dtype != "bool" or len({each.array.shape for each in (test, x, y)}) > 1:
            raise UnknownError("where with operands of several shapes, or a test that is no bool")
        return self._apply("where", _common_dtype([x, y]), test, x, y)

    def pow(self, x: Recorded, exponent: Quantity) -> Recorded:
        return self._named("elementwise_pow", x, self._scalar(_single(exponent), x.dtype))

    def round(self, x: Recorded, decimals: Quantity) -> Recorded:
        if decimals.value:
            raise UnknownError("round to decimals")
        return self._apply("round", x.dtype, x)

    def scale(
        self, x: Recorded, factor: Quantity | Recorded, bias: Quantity, after: Quantity
    ) -> Recorded:
        if isinstance(factor, Recorded):
            factor = Quantity(factor.array.item(), factor.value.node)
        steps = [("multiply", _single(factor)), ("add", _single(bias))]
        for name, operand in steps if after.value else steps[::-1]:
            x = self._named(name, x, self._scalar(operand, x.dtype))
        return x

    def cast(self, x: Recorded, code: Quantity) -> Recorded:
        return self._cast(x, _dtype_named(code))

    def _cast(self, x: Recorded, dtype: str) -> Recorded:
        if dtype == x.dtype:
            return x
        if dtype == "bool":
            return self._apply("ne", dtype, x, self._scalar(Quantity(0, ZERO), x.dtype))
        if dtype not in _BITS and x.dtype in _BITS:
            node = x.value.node
            if not is_count(node) and not (node.op == "const" and node.attr.denominator == 1):
                self._path.stop("it rounds to an integer")
            return replace(x, array=np.trunc(x.array), dtype=dtype)
        if dtype in _BITS and _BITS[dtype] < _BITS[self._dtype] and x.dtype != "bool":
            if dtype in HALVES:
                self._path.stop(f"it rounds {self._dtype} values to {dtype}")
            x = replace(x, array=rounded(x.array, dtype))
        return replace(x, dtype=dtype)

    def _scalar(self, number: Quantity, dtype: str) -> Recorded:
        exact = Recorded(np.array(float(number.value)), "float64", (), Value(number.node, ()))
        return self._cast(exact, dtype)

    def full(self, shape: Extents, number: Quantity, code: Quantity) -> Recorded:
        scalar = self._scalar(number, _dtype_named(code))
        if any(each.value < 0 for each, _ in self._extents(shape)):
            raise ValueError("full is given an extent that is not known")
        filled = self.expand(scalar, shape)
        is_one = filled.array.shape == (1,)
        return replace(filled, items=((scalar.value.node, True),) * is_one)

    def shape64(self, x: Recorded) -> Recorded:
        extents = [self._path.extent(frozenset(dim)) for dim in x.value.dims]
        return self._vector(x.array.shape, "int64", list(zip(extents, x.static, strict=True)))

    def shape(self, x: Recorded) -> Recorded:
        self._path.assume("element counts fit in an int")
        return replace(self.shape64(x), dtype="int32")

    def _vector(self, array: Any, dtype: str, items: Sequence[tuple[Node, bool]]) -> Recorded:
        # A longer one has no axis of the rule, so it is read only through `items`.
        value = Value(items[0][0], ((),)) if len(items) == 1 else Value(ZERO, (("?", "?"),))
        return Recorded(np.array(array, float), dtype, (True,), value, tuple(items))

    def _extents(self, shape: Extents) -> list[tuple[Quantity, bool]]:
        if not isinstance(shape, Recorded):
            return [(each, True) for each in shape]
        if not shape.dtype.startswith("int") or not (
            shape.array.ndim == 1 or shape.array.size == 1
        ):
            raise UnknownError("slice or concat of a tensor that is no shape")
        items = shape.items or ((shape.value.node, False),) * shape.array.size
        if not shape.items and shape.array.size > 1:
            self._path.stop("it computes with a whole shape")
        pairs = zip(shape.array.flat, items, strict=True)
        return [(Quantity(int(number), node), known) for number, (node, known) in pairs]

    def slice(self, x: Recorded, *lists: Sequence[Quantity]) -> Recorded:
        axes, starts, ends, dropped = map(self._integers, lists)
        if axes != [0] or dropped:
            raise UnknownError("slice along another axis than the first")
        part = [each for each, _ in self._extents(x)[starts[0] : ends[0]]]
        return self._vector([e.value for e in part], x.dtype, [(e.node, False) for e in part])

    def concat(self, parts: Sequence[Recorded], axis: Quantity) -> Recorded:
        if not parts:
            raise ValueError("concat is given no tensors")
        if self._integers([axis])[0] not in (0, -1):
            raise UnknownError("concat along another axis than the first")
        joined = [each for part in parts for each in self._extents(part)]
        items = [(each.node, known) for each, known in joined]
        return self._vector([each.value for each, _ in joined], _common_dtype(parts), items)

    def _integers(self, numbers: Sequence[Quantity]) -> list[int]:
        for each in (each for each in numbers if each.node.op != "const"):
            self._path.escape(each)
        return [int(each.value) for each in numbers]

    def _axes(self, extent: Node) -> frozenset[str]:
        if (axes := self._path.axes_of(extent)) is None:
            raise Untraceable("an extent is not a product of the rule's sizes")
        return axes

    def _is_flag(self, extent: Quantity, flag: int) -> bool:
        return extent.value == flag and self._integers([extent]) == [flag]

    def expand(self, x: Recorded, shape: Extents) -> Recorded:
        extents = self._extents(shape)
        added = len(extents) - x.array.ndim
        if added < 0:
            raise ValueError("expand is given fewer extents than its operand has")
        kept = {i: i - added for i, (each, _) in enumerate(extents) if self._is_flag(each, -1)}
        if any(i < added for i in kept):
            raise ValueError("expand is given -1 for a new dimension")
        lengths = [
            x.array.shape[kept[i]] if i in kept else int(e.value)
            for i, (e, _) in enumerate(extents)
        ]
        static = [x.static[kept[i]] if i in kept else known for i, (_, known) in enumerate(extents)]

        def value() -> Value:
            wanted = [() if i in kept else self._axes(e.node) for i, (e, _) in enumerate(extents)]
            dims = tuple(tuple(a for a in self._order if a in axes) for axes in wanted)
            return Value(x.value.node, _broadcast([x.value.dims, dims]))

        return self._make(np.broadcast_to(x.array, lengths), x.dtype, static, value)

    def tile(self, x: Recorded, times: Extents) -> Recorded:
        """Only along dimensions of length 1, where it is `expand`."""
        counts = self._extents(times)
        counts[:0] = [(Quantity(1, ONE), True)] * (x.array.ndim - len(counts))
        x = self._rearranged(x, [*[None] * (len(counts) - x.array.ndim), *range(x.array.ndim)])
        if any(each.value < 1 for each, _ in counts):
            raise ValueError("tile is given a count that is not positive")
        if any(
            n > 1 and e.node is not ONE for n, (e, _) in zip(x.array.shape, counts, strict=True)
        ):
            raise UnknownError("tile along a dimension that is longer than 1")
        ones = self.expand(self._scalar(Quantity(1, ONE), "float64"), [each for each, _ in counts])
        static = tuple(own and known for own, (_, known) in zip(x.static, counts, strict=True))
        tiled = self._apply("mul", x.dtype, x, ones)
        return replace(tiled, static=static, value=tiled.value._replace(node=x.value.node))

    def reshape(self, x: Recorded, shape: Extents) -> Recorded:
        extents = self._extents(shape)
        for i, (each, _) in enumerate(extents):
            if self._is_flag(each, 0):
                if i >= x.array.ndim:
                    raise ValueError("reshape is to copy an extent that its operand lacks")
                node = self._path.extent(frozenset(x.value.dims[i]))
                extents[i] = Quantity(x.array.shape[i], node), x.static[i]
        if any(each.value < -1 for each, _ in extents):
            raise ValueError("reshape is given an extent below -1")
        is_known = all(x.static) and all(known for _, known in extents)
        static = [is_known if self._is_flag(each, -1) else known for each, known in extents]

        def value() -> Value:
            left, dims = list(flat(x.value.dims)), []
            wanted = [None if each.value == -1 else self._axes(each.node) for each, _ in extents]
            rest = set(left).difference(*filter(None, wanted))
            for axes in (rest if each is None else each for each in wanted):
                dims.append(tuple(left[: len(axes)]))
                del left[: len(axes)]
                if set(dims[-1]) != axes:
                    raise Untraceable(f"a reshape mixes up the axes {dims_text(x.value.dims)}")
            if left:
                raise Untraceable(f"a reshape loses an axis of {dims_text(x.value.dims)}")
            return Value(x.value.node, tuple(dims))

        array = x.array.reshape([int(each.value) for each, _ in extents])
        return self._make(array, x.dtype, static, value)

    def _rearranged(self, x: Recorded, order: Sequence[int | None]) -> Recorded:
        """`None` is a new dimension of length 1, and those that `order` lacks have that length."""
        taken = [i for i in order if i is not None]
        array = x.array.transpose([*taken, *(i for i in range(x.array.ndim) if i not in taken)])
        shape = [1 if i is None else x.array.shape[i] for i in order]
        dims = tuple(() if i is None else x.value.dims[i] for i in order)
        static = tuple(i is None or x.static[i] for i in order)
        return Recorded(array.reshape(shape), x.dtype, static, Value(x.value.node, dims))

    def _places(self, axes: Sequence[Quantity], rank: int) -> list[int]:
        """No axes means all. A tensor of rank 0 takes 0 and -1."""
        listed = self._integers(axes)
        if not all(-max(rank, 1) <= each < max(rank, 1) for each in listed):
            raise ValueError("an axis is out of range")
        places = [each % rank for each in listed if rank] or list(range(rank))
        if len(set(places)) < len(places):
            raise UnknownError("an axis that is listed twice")
        return places

    def transpose(self, x: Recorded, order: Sequence[Quantity]) -> Recorded:
        if len(order) != x.array.ndim:
            raise ValueError("transpose is not given one axis for each dimension")
        return self._rearranged(x, self._places(order, x.array.ndim))

    def unsqueeze(self, x: Recorded, axes: Sequence[Quantity]) -> Recorded:
        order: list[int | None] = list(range(x.array.ndim))
        for axis in axes:
            order.insert(self._places([axis], len(order) + 1)[0], None)
        return self._rearranged(x, order)

    def squeeze(self, x: Recorded, axes: Sequence[Quantity]) -> Recorded:
        places = self._places(axes, x.array.ndim)
        if not all(x.static[i] and x.array.shape[i] == 1 for i in places):
            raise UnknownError("squeeze of a dimension that is not known to have length 1")
        return self._rearranged(x, [i for i in range(x.array.ndim) if i not in places])

    def _reduce(self, op: str, x: Recorded, places: Sequence[int], keep: object) -> Recorded:
        if x.dtype not in _BITS:
            raise UnknownError(f"{op} of {x.dtype}")
        self.half_sums |= op == "sum" and x.dtype in HALVES and bool(places)
        node, dims = x.value
        if "?" in flat(dims):
            self._path.stop("it computes with a whole shape")
        kept = self._make(
            reduce_numpy(op, x.array, tuple(places)),
            x.dtype,
            [known or i in places for i, known in enumerate(x.static)],
            lambda: Value(
                reduce_over(op, node, flat(dims[i] for i in places)),
                tuple(() if i in places else dim for i, dim in enumerate(dims)),
            ),
        )
        return self._rearranged(kept, [i for i in range(len(dims)) if keep or i not in places])

    def sum(
        self, x: Recorded, axes: Sequence[Quantity], code: Quantity, keep: Quantity
    ) -> Recorded:
        x = self.cast(x, code) if code.value else x
        return self._reduce("sum", x, self._places(axes, x.array.ndim), keep.value)

    def max(self, x: Recorded, axes: Sequence[Quantity], keep: Quantity) -> Recorded:
        return self._reduce("max", x, self._places(axes, x.array.ndim), keep.value)

    def min(self, x: Recorded, axes: Sequence[Quantity], keep: Quantity) -> Recorded:
        return self._apply("neg", x.dtype, self.max(self._apply("neg", x.dtype, x), axes, keep))

    def prod(
        self, x: Recorded, axes: Sequence[Quantity], keep: Quantity, every: Quantity
    ) -> Recorded:
        places = self._places([] if every.value else axes, x.array.ndim)
        return self._reduce("prod", x, places, keep.value)

    def reduce_as(self, x: Recorded, like: Recorded) -> Recorded:
        if np.broadcast_shapes(x.array.shape, like.array.shape) != x.array.shape:
            raise ValueError("reduce_as is given a target that is larger than its operand")
        added = x.array.ndim - like.array.ndim
        ones = [added + i for i, length in enumerate(like.array.shape) if length == 1]
        total = self._reduce("sum", self._reduce("sum", x, ones, True), range(added), False)
        if total.value.dims != like.value.dims:
            self._path.stop("reduce_as is given a target with other axes")
        return replace(total, static=like.static)

    def cumsum(self, x: Recorded, axis: Quantity, flattens: Quantity, *flags: Quantity) -> Recorded:
        """Followed only for what is the same along the axis, which is how a rule counts."""
        if flattens.value or not x.array.ndim:
            raise UnknownError("cumsum that flattens, or of rank 0")
        (place,) = self._places([axis], x.array.ndim)

        def value() -> Value:
            node, dim = x.value.node, x.value.dims[place]
            if len(dim) > 1 or node.axes & set(dim) or any(each.value for each in flags):
                raise Untraceable("it takes a running sum")
            return Value(node * (position(dim[0]) + ONE) if dim else node, x.value.dims)

        return self._make(_scan(np.add, x.array, place, *flags), x.dtype, x.static, value)

    def cumprod(self, x: Recorded, axis: Quantity, *flags: Quantity) -> Recorded:
        if not x.array.ndim:
            raise UnknownError("cumprod of rank 0")
        self._path.stop("it takes a running product")
        array = _scan(np.multiply, x.array, self._places([axis], x.array.ndim)[0], *flags)
        return self._make(array, x.dtype, x.static, lambda: x.value)


def _scan(op: Any, array: Array, place: int, exclusive: Quantity, reverse: Quantity) -> Array:
    step = -1 if reverse.value else 1
    totals = op.accumulate(np.moveaxis(array, place, 0)[::step], dtype=float)
    if exclusive.value:
        totals = np.concatenate([np.full_like(totals[:1], op.identity), totals[:-1]])
    return np.moveaxis(np.asarray(totals)[::step], 0, place)


def _single(number: Quantity) -> Quantity:
    """A static graph holds the attributes of `scale` and `pow` in float32."""
    return number._replace(value=float(np.float32(number.value)))


def _promoted(x: Recorded, y: Recorded) -> str:
    """Of two floats the wider, but one of rank 0 gives way. An integer needs a rank of 0."""
    floats = [each for each in (x, y) if each.dtype in _BITS]
    if x.dtype == y.dtype:
        return x.dtype
    if len(floats) < 2 and x.array.ndim and y.array.ndim and floats:
        raise ValueError(f"{x.dtype} and {y.dtype} have no common dtype")
    ranked = [each for each in floats if each.array.ndim] or floats
    if not ranked or {x.dtype, y.dtype} == set(HALVES):
        raise UnknownError(f"an operation on both {x.dtype} and {y.dtype}")
    return max((each.dtype for each in ranked), key=_BITS.__getitem__)


def _dtype_named(code: Quantity) -> str:
    if not 0 < code.value < len(DTYPES):
        raise UnknownError("a dtype that is no bool, int32, int64 or float")
    return DTYPES[int(code.value)]


def _common_dtype(operands: Sequence[Recorded]) -> str:
    dtype, *others = dict.fromkeys(each.dtype for each in operands)
    if others:
        raise UnknownError(f"an operation on both {dtype} and {others[0]}")
    return dtype


def _broadcast(shapes: Sequence[Dims]) -> Dims:
    dims = []
    for back in range(-max(map(len, shapes)), 0):
        met = {each[back] for each in shapes if len(each) >= -back} - {()}
        if len(met) > 1:
            raise Untraceable(f"it lines up the axes {' and '.join(map(dims_text, shapes))}")
        dims.append(met.pop() if met else ())
    return tuple(dims)
