"""The symbolic Paddle tensor, and what else of Paddle's is answered for while code is traced."""

import operator
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, ClassVar

import numpy as np

from bngraph.frontends.traces import Circumstance
from bngraph.frontends.tracing import shapes
from bngraph.frontends.tracing.array import Symbolic, invoke
from bngraph.frontends.tracing.common_functions import Table
from bngraph.frontends.tracing.observables import (
    DEVICE,
    is_undecided,
    observed_dtype,
    observed_flag,
)
from bngraph.frontends.tracing.paddle_functions import FUNCTIONS, METHODS, is_aliased
from bngraph.frontends.tracing.paddle_values import (
    ElementCount,
    ListShape,
    OpenPlace,
    ShapeOperand,
    real_dtype,
)
from bngraph.frontends.tracing.session import ACTIVE, stop
from bngraph.frontends.tracing.sizes import Size, symbolic_shape

_OWN_ATTRIBUTES = ("buffer", "dims", "key", "picks", "is_detached", "_packing")
_FLAGS = ("in_dynamic_mode", "is_grad_enabled", "is_compiled_with_cuda")


def _ask_identity(array: Symbolic) -> None:
    """`astype` gives the tensor itself for some dtypes, which shows in what is said of it."""
    ACTIVE.get().asked |= array.buffer.sharing


def _stops_gradient(array: Symbolic) -> bool:
    session, name = ACTIVE.get(), array.buffer.argument or ""
    _ask_identity(array)
    is_argument = bool(name) and array.buffer.holders[0]() is array
    if is_argument and name in session.freezing:
        return session.ask(session.freezing[name])
    subject = name if is_argument else session.describe("array")
    return observed_flag(f"{subject}.stop_gradient", True)


def _is_contiguous(array: Symbolic) -> bool:
    """Asked anew each time, since `contiguous` changes the tensor itself."""
    words = ACTIVE.get().describe("tensor")
    strided = Circumstance(f"{words} is not contiguous", f"{words} is contiguous", strides=True)
    return not ACTIVE.get().ask(strided)


def _constant(value: Any) -> Any:
    """A real tensor, such as a global, as a symbolic one."""
    if not isinstance(value, sys.modules["paddle"].Tensor):
        return value
    data = (value.astype("float64") if str(value.dtype).endswith("float16") else value).numpy()
    copy = PaddleArray.call("to_tensor", (data,), {})
    # A holder that never dies, since a write would not reach the real tensor.
    copy.buffer.holders.append(weakref.ref(PaddleArray))
    return copy


def _invoke(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("out") is not None:
        stop("`out=` may give a tensor other memory")
    options = {name: _constant(value) for name, value in kwargs.items() if name != "name"}
    return invoke(function, tuple(map(_constant, args)), options, PaddleArray)


class PaddleArray(Symbolic):
    rank, is_paddles = 3, True
    functions = FUNCTIONS
    methods: ClassVar[Table] = {**METHODS, "is_contiguous": _is_contiguous}
    properties: ClassVar[Table] = {
        "T": shapes.permute,
        "mT": lambda array: shapes.swapaxes(array, -1, -2),
        "size": lambda array: ElementCount(array.shape),
        "dtype": lambda array: observed_dtype(array.float_dtype, real_dtype),
        "place": lambda _: OpenPlace(),
        "is_cuda": lambda _: DEVICE.is_named("cuda"),
        "stop_gradient": _stops_gradient,
    }
    __array_ufunc__: Any = None
    # A tensor has no operators that work in place: `a += b` leaves the old `a` as it was.
    __iadd__, __isub__, __imul__ = Symbolic.__add__, Symbolic.__sub__, Symbolic.__mul__
    __itruediv__, __ipow__ = Symbolic.__truediv__, Symbolic.__pow__
    __iand__, __ior__, __imatmul__ = Symbolic.__and__, Symbolic.__or__, Symbolic.__matmul__

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.buffer.holders.append(weakref.ref(self))

    @classmethod
    def call(cls, name: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        if name not in cls.functions:
            stop(f"`{name}` is not among the operations that can be traced")
        return _invoke(cls.functions[name], *args, **kwargs)

    @property
    def shape(self) -> Any:
        return ListShape(symbolic_shape(self.dims))

    @property
    def mutable(self) -> bool:
        return True

    def is_dense(self) -> bool:
        """In Paddle's sense: not sparse. So a reshape is traced as a view, which is safe."""
        return True

    def really_has(self, name: str) -> bool:
        return hasattr(sys.modules["paddle"].Tensor, name)

    def __getattr__(self, name: str) -> Any:
        if name in self.methods and self.really_has(name):
            return partial(_invoke, self.methods[name], self)
        if name in self.methods:
            raise AttributeError(name)
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _OWN_ATTRIBUTES:
            return super().__setattr__(name, value)
        _ask_identity(self)
        # On an argument it would change which gradients Paddle asks for.
        if name != "stop_gradient" or value is not True or self.buffer.argument is not None:
            stop(f"it sets `.{name}` of a tensor")
        if ACTIVE.get().stops_gradients and is_aliased(self):
            stop("it stops the gradient of a tensor that has views")
        self.is_detached = True


def _spelled(name: str, /, *args: Any, **kwargs: Any) -> Any:
    return PaddleArray.call(name, args, kwargs)


def _flag(name: str, real: Callable[[], bool]) -> bool:
    return observed_flag(f"paddle.{name}()", real())


def _finfo(dtype: Any) -> Any:
    return sys.modules["paddle"].finfo(dtype.decided if is_undecided(dtype) else dtype)


def paddle_meanings(paddle: Any) -> Iterator[tuple[Any, Callable[..., Any]]]:
    """Each of Paddle's functions that can be traced, with what stands in for it."""
    for name in FUNCTIONS:
        if "." in name or hasattr(paddle, name):
            yield operator.attrgetter(name)(paddle), partial(_spelled, name)
    for name in _FLAGS:
        yield getattr(paddle, name), partial(_flag, name, getattr(paddle, name))
    yield paddle.finfo, _finfo
    yield paddle.Size, ListShape


def is_paddle_function(value: object) -> bool:
    """None may run for real: it could draw numbers, read a flag or test a type unseen."""
    paddle = sys.modules.get("paddle")
    if paddle is None or not callable(value) or isinstance(value, np.ndarray):
        return False
    homes = getattr(value, "__module__", None), type(value).__module__
    is_paddles = any(str(home).partition(".")[0] == "paddle" for home in homes)
    is_type = isinstance(value, type) and (value.__module__.partition(".")[0] != "paddle")
    plain = paddle.Tensor, paddle.dtype, paddle.no_grad
    is_plain = any(value is each for each in plain) or isinstance(value, paddle.no_grad)
    return is_paddles and not is_type and not is_plain


@contextmanager
def comparing_both_ways() -> Iterator[None]:
    """`paddle.float32 == x.dtype` would be false without asking the stand-in on its right."""

    def deferring(real: Callable[[Any, Any], bool]) -> Callable[[Any, Any], Any]:
        def compare(left: Any, right: Any) -> Any:
            if isinstance(right, Size | ShapeOperand):
                stop("it compares a symbolic size with one of Paddle's own values")
            is_open = is_undecided(right) or isinstance(right, OpenPlace | Symbolic)
            return NotImplemented if is_open else real(left, right)

        return compare

    paddle = sys.modules.get("paddle")
    kinds = (paddle.Tensor, paddle.dtype, paddle.base.core.Place, paddle.CPUPlace) if paddle else ()
    originals = [
        (kind, name, vars(kind)[name])
        for kind in kinds
        for name in ("__eq__", "__ne__")
        if name in vars(kind)
    ]
    try:
        for kind, name, _ in originals:
            setattr(kind, name, deferring(getattr(kind, name)))
        yield
    finally:
        for kind, name, original in originals:
            setattr(kind, name, original)
