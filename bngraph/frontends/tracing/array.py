"""The symbolic array. Views share a buffer, and differ only in how they group its axes."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Container, Iterator, Mapping
from functools import partial
from numbers import Integral, Real
from typing import Any, ClassVar, NoReturn, TypeGuard

import numpy as np

from bngraph.frontends.axes import Dim, Dims, constant, dims_text, flat
from bngraph.frontends.traces import Circumstance
from bngraph.frontends.tracing.integers import check_range, result_dtype
from bngraph.frontends.tracing.memory import WHOLE, Buffer, Key, Loop, without_gradient
from bngraph.frontends.tracing.observables import OpenChoice, float_dtype_of
from bngraph.frontends.tracing.picking import Picks, along_short_axis, picked, replaced
from bngraph.frontends.tracing.session import ACTIVE, stop
from bngraph.frontends.tracing.sizes import Size, SymbolicShape, node_of_size, symbolic_shape
from bngraph.graph.formulas import formula
from bngraph.graph.node import Node, apply, input_node
from bngraph.prover.domain import Sign, signs

_COMPARISONS = ("greater", "greater_equal", "less", "less_equal", "equal_elements", "not_equal")


def is_paddle_tensor(value: object) -> TypeGuard[Symbolic]:
    return isinstance(value, Symbolic) and value.is_paddles


def paddle_tensors(value: object) -> list[Symbolic]:
    """Those in `value`, through its lists and tuples."""
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in paddle_tensors(item)]
    return [value] if is_paddle_tensor(value) else []


def _operator(name: str, *, reflected: bool = False) -> Any:
    def method(self: Symbolic, *others: object) -> Any:
        if name in _COMPARISONS:
            ACTIVE.get().account_for_operation()
            if others[0] is None:
                # Unlike arithmetic with None, this need not raise on real arrays.
                stop("it compares an array with None")
        owner = next(filter(is_paddle_tensor, others if "item" not in name else ()), self)
        return owner.call(name, (*others, self) if reflected else (self, *others), {})

    return method


def _operators(name: str) -> tuple[Any, Any, Any]:
    def in_place(self: Symbolic, other: object) -> Any:
        if not self.mutable:
            return _operator(name)(self, other)
        return self.call(name, (self, other), {"out": self})

    return _operator(name), _operator(name, reflected=True), in_place


class Symbolic:
    """A subclass for each library says what its functions and methods mean."""

    functions: ClassVar[Mapping[str, Callable[..., Any]]] = {}
    methods: ClassVar[Mapping[str, Callable[..., Any]]] = {}
    properties: ClassVar[Mapping[str, Callable[..., Any]]] = {}
    # Of two operands, the class with the higher rank gives the result its kind.
    rank: ClassVar[int] = 0
    # Paddle alone says what is done with its tensors, even beside another library's operand.
    is_paddles: ClassVar[bool] = False

    def __init__(self, buffer: Buffer, dims: Dims, key: Key = WHOLE, picks: Picks = ()) -> None:
        if len(set(flat(dims))) < len(flat(dims)):
            stop(f"an array of shape {dims_text(dims)} has one axis twice, as a Jacobian does")
        self.buffer, self.dims, self.key, self.picks = buffer, dims, key, picks
        self.is_detached = False
        self._packing: Dim | None = None

    @classmethod
    def holding(
        cls,
        node: Node,
        dims: Dims,
        order: Dim | None = None,
        *,
        dtype: OpenChoice | str | None = None,
    ) -> Symbolic:
        return cls(Buffer(node, flat(dims) if order is None else order, dtype), dims)

    @classmethod
    def call(cls, name: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        if name not in cls.functions:
            stop(f"`{name}` is not among the operations that can be traced")
        return invoke(cls.functions[name], args, kwargs, cls)

    @property
    def node(self) -> Node:
        node = picked(self.buffer.read(self.key), self.picks)
        return without_gradient(node) if self.is_detached else node

    @property
    def shape(self) -> SymbolicShape:
        return symbolic_shape(self.dims)

    @property
    def ndim(self) -> int:
        return len(self.dims)

    @property
    def mutable(self) -> bool:
        """NumPy's scalars and Python's floats are replaced, not changed, by `+=`."""
        return bool(self.dims)

    @property
    def order(self) -> Dim:
        """The axes from the outermost in memory to the innermost."""
        own = flat(self.dims)
        stored = tuple(axis for axis in self.buffer.order if axis in own)
        return stored if len(stored) == len(own) else own

    def viewed(self, dims: Dims) -> Symbolic:
        view = type(self)(self.buffer, dims, self.key, self.picks)
        view.is_detached, view._packing = self.is_detached, self._packing
        return view

    @property
    def packing(self) -> Dim | None:
        """The order in which the axes lie densely in memory, if that holds for any input."""
        is_fresh_row = self.buffer.argument is None and len(self.buffer.order) <= 1
        return self.buffer.order if self.buffer.is_order_certain or is_fresh_row else self._packing

    @property
    def is_packed(self) -> bool:
        return not (self.key or self.picks) and self.packing == flat(self.dims)

    def packed(self) -> Symbolic:
        """A view that remembers that it has been made contiguous."""
        if ACTIVE.get().eager or not ACTIVE.get().on_card or self.key or self.picks:
            return self
        view = self.viewed(self.dims)
        view._packing = flat(self.dims)
        return view

    def detached(self) -> Symbolic:
        view = self.viewed(self.dims)
        view.is_detached = True
        return view

    def copied(self, order: Dim | None = None) -> Symbolic:
        """In the order given, or else certainly in that of its dimensions."""
        copy = self.holding(self.node, self.dims, order, dtype=self.buffer.dtype)
        copy.buffer.is_order_certain = order is None
        return copy

    def shared_or_copied(
        self, is_shared: Callable[[], bool], copy: Callable[[], Symbolic]
    ) -> Symbolic:
        """For what is a view of some arrays and a copy of others. A write has both ways traced."""
        with ACTIVE.get().deferring() as questions:
            shared = is_shared()
        result = self if shared else copy()
        self.buffer.sharing |= questions
        result.buffer.sharing |= questions
        return result

    @property
    def float_dtype(self) -> OpenChoice | str:
        """The dtype, as a choice if it is some float type."""
        if self.buffer.dtype is None:
            self.buffer.dtype = float_dtype_of(self.buffer.name, with_bfloat16=self.rank > 1)
        return self.buffer.dtype

    def is_dense(self) -> bool:
        buffer = self.buffer
        usual = self.order == flat(self.dims) and set(self.order) <= set(buffer.order)
        whole = not (self.key or self.picks)
        if not flat(self.dims) or (
            usual and whole and (buffer.is_order_certain or self._packing == self.order)
        ):
            return True
        part = f" as {dims_text(self.dims)}" * (flat(self.dims) != buffer.order)
        yes, no = (f"{buffer.name}{part} is {word}contiguous" for word in ("", "not "))
        other = Circumstance(*((no, yes) if usual else (yes, no)), strides=True)
        return usual != ACTIVE.get().ask(other)

    def assign(self, value: object) -> Symbolic:
        source = lift(value)
        extra = max(source.ndim - self.ndim, 0)
        stored = {axis for axis in flat(self.dims) if not axis.startswith("?block")}
        if any(source.dims[:extra]) or not stored <= set(self.buffer.order):
            stop("a write does not fit the array that it goes to")
        dims = broadcast([self, source.viewed(source.dims[extra:])])
        if set(flat(dims)) != set(flat(self.dims)):
            stop("a write does not fit the array that it goes to")
        if dims != self.dims:
            # Only a constant array adopts another order of its merged axes.
            self.dims, self.buffer.order = dims, flat(dims)
        if self.buffer.integral and not self.buffer.boolean:
            cast_integers(source, str(self.buffer.dtype))
        node = source.node
        if self.picks:
            node = replaced(self.buffer.read(self.key), self.picks, node)
        self.buffer.write(self.key, node)
        return self

    def as_array(self) -> Symbolic:
        return self

    def __getattr__(self, name: str) -> Any:
        if name in self.properties:
            return self.properties[name](self)
        if name in self.methods:
            return lambda *args, **kwargs: invoke(
                self.methods[name], (self, *args), kwargs, type(self)
            )
        if name.startswith("_") or not self.really_has(name):
            raise AttributeError(name)
        stop(f"`.{name}` is not among the operations that can be traced")

    def really_has(self, name: str) -> bool:
        return hasattr(np.ndarray, name)

    __add__, __radd__, __iadd__ = _operators("add")
    __sub__, __rsub__, __isub__ = _operators("subtract")
    __mul__, __rmul__, __imul__ = _operators("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _operators("divide")
    __pow__, __rpow__, __ipow__ = _operators("pow")
    __and__, __rand__, __iand__ = _operators("bitwise_and")
    __or__, __ror__, __ior__ = _operators("bitwise_or")
    __matmul__, __rmatmul__, __imatmul__ = _operators("matmul")
    __neg__, __pos__, __abs__ = _operator("negative"), _operator("positive"), _operator("abs")
    __invert__ = _operator("bitwise_not")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __eq__, __ne__ = _operator("equal_elements"), _operator("not_equal")
    __getitem__, __setitem__ = _operator("getitem"), _operator("setitem")
    __hash__ = object.__hash__

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in indices(self.dims[0]))

    def __bool__(self) -> bool:
        known = _truth(self.node) if not flat(self.dims) else None
        return stop("a branch depends on the values in an array") if known is None else known

    def __float__(self) -> NoReturn:
        stop("an array's values leave for code that cannot be traced")

    __int__ = __index__ = __len__ = __float__

    def __array__(self, *_: object, **__: object) -> NoReturn:
        self.__float__()

    def __deepcopy__(self, *_: object) -> Symbolic:
        return self.copied(self.order)

    __copy__ = __deepcopy__

    def __repr__(self) -> str:
        return f"<symbolic array {dims_text(self.dims)}>"

    def __format__(self, _: str) -> str:
        return repr(self)


def indices(dim: Dim, block: int = 0) -> Iterator[Any]:
    if not ACTIVE.get().selections.keys().isdisjoint(dim):
        stop("a loop goes over the elements that a mask selects")
    if len(dim) == 1 and dim[0] in ACTIVE.get().short_axes:
        return iter(range(0, ACTIVE.get().short_axes[dim[0]], block or 1))
    return iter(Loop(dim, block) if dim else [0])


_SYNONYMS = {"dim": "axis", "dims": "axis", "keepdim": "keepdims", "newshape": "shape"}
_IGNORED = ("device", "requires_grad", "non_blocking", "optimize", "subok", "casting", "layout")


def invoke(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    kind: type[Symbolic],
) -> Any:
    """Calls a table's function, and deals with the keywords that all of them share."""
    options = {_SYNONYMS.get(k, k): value for k, value in kwargs.items() if k not in _IGNORED}
    out = options.pop("out", None)
    out = out[0] if isinstance(out, tuple) else out
    if "input" in options:
        args = (options.pop("input"), *args)
    if not kind.is_paddles and paddle_tensors((*args, *options.values())):
        stop("a Paddle tensor is given to a function of another library")
    if isinstance(function, Creation):
        function = partial(function.make, kind)
    # Watching slows every call down, and only these can lead back into the user's code.
    watcher = sys.gettrace()
    if not any(callable(arg) or hasattr(type(arg), "__next__") for arg in args):
        sys.settrace(None)
    try:
        result = function(*args, **options)
    except Exception as error:
        stop(f"symbolic values cannot pass through it ({type(error).__name__}: {error})")
    finally:
        sys.settrace(watcher)
    if out is None:
        return result
    if not isinstance(out, Symbolic):
        stop("a result is written to an array whose size is fixed")
    return out.assign(result)


class Creation:
    """A function that makes an array from nothing, and so must be told of which library."""

    def __init__(self, make: Callable[..., Any]) -> None:
        self.make = make

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.make(Symbolic, *args, **kwargs)


def _truth(node: Node) -> bool | None:
    """Settles checks such as `eps > 0` by the usual signs. Their failing is a circumstance."""
    session = ACTIVE.get()
    certain, usual = (_truth_by_signs(node, positive) for positive in ((), session.positive))
    if certain is not None or usual is None:
        return certain
    true, false = formula(node, {}), f"not ({formula(node, {})})"
    failing = Circumstance(false, true) if usual else Circumstance(true, false)
    if session.ask(failing):
        session.assume(failing.denial)
        return not usual
    return usual


def _truth_by_signs(node: Node, positive: Container[Node]) -> bool | None:
    if node.op == "const":
        return bool(node.attr)
    known = signs([node], positive)
    if known[node] is Sign.POSITIVE:
        return True
    if node.op in ("gt", "ge", "eq", "ne"):
        left, right = node.args
        if right.is_const(0) and known[left] is Sign.POSITIVE:
            return node.op != "eq"
        if left.is_const(0) and known[right] is Sign.POSITIVE:
            return node.op == "ne"
    return None


def lift(value: Any) -> Symbolic:
    """A number, a size or a small array as a symbolic array."""
    if isinstance(value, Symbolic):
        return value
    if isinstance(value, Size):
        dtype = "int" if value.expression.is_integer else None
        return Symbolic.holding(node_of_size(value.expression), (), dtype=dtype)
    tensor: Any = getattr(sys.modules.get("torch"), "Tensor", ())
    if isinstance(value, (np.ndarray, np.generic, tensor)):
        return _lift_array(value)
    if not isinstance(value, Real) or math.isnan(value):
        stop(f"it computes with {value!r:.40}", refused=value is None)
    dtype = "bool" if isinstance(value, bool) else "int" if isinstance(value, Integral) else None
    return Symbolic.holding(constant(float(value)), (), dtype=dtype)


def _lift_array(array: Any) -> Symbolic:
    """One element, or one for each index of a short axis."""
    shape, items = tuple(array.shape), array.reshape(-1).tolist()
    if str(array.dtype).endswith("float32"):
        # `np.float32(1e-5)` was written for 1e-5.
        items = [float(str(np.float32(item))) for item in items]
    parts = list(map(lift, items[:64]))
    if len(parts) == 1:
        return parts[0].viewed(((),) * len(shape))
    found = along_short_axis([part.node for part in parts]) if len(parts) in shape else None
    if found is None:
        stop(f"it uses an array of the fixed shape {shape}")
    axis, node = found
    dims = tuple((axis,) if length > 1 else () for length in shape)
    dtype = parts[0].buffer.dtype
    return Symbolic.holding(apply("ne", node, 0) if dtype == "bool" else node, dims, dtype=dtype)


def cast_integers(array: Symbolic, dtype: str) -> None:
    if not array.buffer.integral:
        stop(f"a cast to {dtype} rounds")
    check_range(array.node, dtype)


def kind_of(arrays: list[Symbolic]) -> type[Symbolic]:
    return type(max(arrays, key=lambda array: array.rank))


def common_dim(pairs: list[tuple[Dim, Symbolic]]) -> Dim:
    """The dimension that several arrays meet along."""
    long = [(dim, array) for dim, array in pairs if dim]
    varying = [dim for dim, array in long if not array.node.axes.isdisjoint(dim)]
    chosen = varying[0] if varying else long[0][0] if long else ()
    for dim, _ in long:
        if set(dim) != set(chosen) or (dim != chosen and dim in varying):
            stop(
                f"wrong axes: a dimension that runs over {' '.join(dim)} is paired with one that "
                f"runs over {' '.join(chosen)}",
                suspect=True,
            )
    return chosen


def broadcast(arrays: list[Symbolic]) -> Dims:
    return tuple(
        common_dim([(array.dims[-back], array) for array in arrays if back <= array.ndim])
        for back in range(max(array.ndim for array in arrays), 0, -1)
    )


def combine(build: Callable[..., Node], *operands: object) -> Symbolic:
    """An elementwise operation, given as a function of nodes."""
    arrays = [lift(operand) for operand in operands]
    dims = broadcast(arrays)
    full = (array.order for array in arrays if len(array.order) == len(flat(dims)))
    node = build(*(array.node for array in arrays))
    # Folding keeps the type: `1 > 0` is still a truth value, and `mask * 1` is still a number.
    boolean = (node.boolean or node.op == "const") and _is_test(build, len(arrays))
    boolean |= node.boolean and all(array.buffer.boolean for array in arrays)
    integers = [str(array.buffer.dtype) for array in arrays if array.buffer.integral]
    whole = len(integers) == len(arrays)
    dtype = "bool" if boolean else result_dtype(node, integers) if whole else None
    result = kind_of(arrays).holding(node, dims, next(full, None), dtype=dtype)
    result.buffer.is_order_certain = all(is_packed_on_card(each) for each in arrays)
    return result


def is_packed_on_card(array: Symbolic) -> bool:
    """Then so is what is computed from it element by element."""
    return ACTIVE.get().on_card and (array.is_packed or not flat(array.dims))


def _is_test(build: Callable[..., Node], arity: int) -> bool:
    return build(*(input_node(f"operand {position}") for position in range(arity))).boolean


def primitive(op: str) -> Callable[..., Symbolic]:
    return partial(combine, partial(apply, op))
