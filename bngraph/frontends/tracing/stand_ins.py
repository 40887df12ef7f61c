"""Stand-ins for the functions that never ask their arguments what to do.

`np.ones((N, D))`, `float(N)`, `len(x)` and `range(C)` would each need a plain number. While a
function is traced, the globals of its module, and of the user's modules that it reaches, hold
stand-ins for them. Given nothing symbolic, a stand-in calls the real function.
"""

import builtins
import itertools
import math
import operator
import sys
import typing
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial, reduce
from types import ModuleType
from typing import Any, NoReturn

import numpy as np

from bngraph.frontends.tracing import iteration
from bngraph.frontends.tracing.array import Symbolic, lift, paddle_tensors
from bngraph.frontends.tracing.numpy_functions import NumpyArray, as_array, astype
from bngraph.frontends.tracing.observables import is_undecided, observed_flag
from bngraph.frontends.tracing.paddle_array import PaddleArray, is_paddle_function, paddle_meanings
from bngraph.frontends.tracing.paddle_values import ElementCount, ListShape, OpenPlace, ShapeOperand
from bngraph.frontends.tracing.quotients import Greatest, Least
from bngraph.frontends.tracing.session import ACTIVE, stop
from bngraph.frontends.tracing.sizes import Size, SymbolicShape, as_number, expression_of
from bngraph.frontends.tracing.torch_functions import TorchArray

_LIBRARIES: dict[str, type[Symbolic]] = {
    **dict.fromkeys(("math", "numpy", "numpy.linalg", "scipy.special", "jax.numpy"), NumpyArray),
    **dict.fromkeys(("torch", "torch.nn.functional", "torch.linalg", "torch.special"), TorchArray),
}
_PACKAGES = {name.partition(".")[0] for name in _LIBRARIES} | {"itertools", "paddle"}
# PyTorch's decompositions are plain Python, but they check that they are given tensors.
_TYPE_CHECKERS = (
    "torch._prims_common",
    "torch._prims_common.wrappers",
    "torch.fx.experimental.symbolic_shapes",
)
# What every array has, of whichever library.
_UNIVERSAL = ("shape", "ndim", "dtype", "T", "sum", "mean", "reshape", "__len__", "__iter__")
_TORCH_FLAGS = (
    "is_grad_enabled", "is_autocast_enabled", "cuda.is_available", "compiler.is_compiling",
)  # fmt: skip


_ON_A_CARD = {"torch.cuda.is_available()": True, "torch.compiler.is_compiling()": False}


def is_symbolic(value: object) -> bool:
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.dtype == object):
        return any(map(is_symbolic, value))
    return isinstance(value, Symbolic | Size | iteration.AxisSequence | OpenPlace | ShapeOperand)


def _real(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_real, value))
    return value.real_function if isinstance(value, StandIn) else value


def _usual(value: Any) -> Any:
    """A constant is the same real number in any dtype, and on any device."""
    if is_undecided(value):
        return value.usual
    return np.dtype(float) if isinstance(value, np.dtype) and value.kind == "f" else value


class StandIn:
    """It can also be used as the type or dtype that it stands for."""

    def __init__(self, real: Any, symbolic: Callable[..., Any], *, eager: bool = False) -> None:
        self.real_function, self._symbolic, self._eager = real, symbolic, eager

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = _real(args), {name: _real(value) for name, value in kwargs.items()}
        if self._eager or is_symbolic([*args, *kwargs.values()]):
            return self._symbolic(*args, **kwargs)
        if self.real_function is not np.result_type:
            args, kwargs = tuple(map(_usual, args)), {n: _usual(v) for n, v in kwargs.items()}
        return self.real_function(*args, **kwargs)

    def __getitem__(self, parameters: Any) -> Any:
        return self.real_function[_real(parameters)]

    def __getattr__(self, name: str) -> Any:
        real = self.real_function
        return np.dtype(real) if name == "dtype" else getattr(real, name)

    def __eq__(self, other: object) -> bool:
        return bool(self.real_function == _real(other))

    def __hash__(self) -> int:
        return hash(self.real_function)

    def __or__(self, other: object) -> Any:
        return self.real_function | _real(other)

    __ror__ = __or__


def _extreme(name: str, real: Callable[..., Any]) -> Callable[..., Any]:
    def function(*values: Any, **options: Any) -> Any:
        bounds = list(map(expression_of, values))
        if ACTIVE.get().on_card and bounds[1:] and all(getattr(e, "is_integer", 0) for e in bounds):
            return as_number(reduce(Least if name == "minimum" else Greatest, bounds))
        arrays = len(values) == 2 and any(isinstance(value, Symbolic) for value in values)
        return NumpyArray.call(name, values, {}) if arrays else real(*values, **options)

    return function


def _example(value: Any) -> Any:
    """A real value of the type that a symbolic one stands for."""
    if isinstance(value, Size):
        return (np.dtype(value.dtype).type if value.dtype else int if value.is_whole else float)(1)
    if isinstance(value, TorchArray):
        return sys.modules["torch"].empty(0)
    if isinstance(value, PaddleArray | ShapeOperand | ListShape | OpenPlace):
        tensor = sys.modules["paddle"].empty([0])
        return {ListShape: tensor.shape, OpenPlace: tensor.place}.get(type(value), tensor)
    if isinstance(value, Symbolic):
        return np.empty(0) if value.dims else np.float64(1)
    return value


def _is_array(value: object) -> bool:
    return isinstance(value, Symbolic) and value.mutable


def _plain_isinstance(value: Any, kinds: Any) -> bool:
    return isinstance(_example(value), kinds)


def _isinstance(value: Any, kinds: Any) -> bool:
    """An array might be of a subclass, or of another library, so the other answer is traced too."""
    answer = _plain_isinstance(value, kinds)
    listed = kinds if isinstance(kinds, tuple) else typing.get_args(kinds) or (kinds,)
    arrays = [each for each in listed if hasattr(each, "shape") and np.generic not in each.__mro__]
    if not _is_array(value) or not arrays or ACTIVE.get().on_card:
        return answer
    if answer and (len(arrays) > 1 or value.buffer.argument in ACTIVE.get().optional):
        return True
    return observed_flag(f"isinstance(array, {' | '.join(k.__name__ for k in arrays)})", answer)


def _hasattr(value: Any, name: str) -> bool:
    answer = hasattr(_example(value), name)
    is_open = _is_array(value) and name not in _UNIVERSAL and not ACTIVE.get().on_card
    return observed_flag(f"hasattr(array, {name!r})", answer) if is_open else answer


def _getattr(value: Any, name: str, *default: Any) -> Any:
    own = isinstance(value, Symbolic | Size)
    if own and default and name not in vars(value).keys() - _INTERNAL and not _hasattr(value, name):
        return default[0]
    return getattr(value, name, *(() if own else default))


_INTERNAL = {"buffer", "dims", "key", "picks", "expression", "dtype"}


def _type(value: Any, *more: Any) -> Any:
    if isinstance(value, ElementCount | ListShape | OpenPlace | ShapeOperand):
        stop("it asks for the type of a shape, a size or a place of Paddle's")
    if more or not isinstance(value, Symbolic | Size):
        return type(value, *more)
    kind = type(_example(value))
    if isinstance(value, Size):
        return kind
    if value.mutable:
        ACTIVE.get().assume(f"type({value.buffer.name}) is {kind.__name__}")
    return float if kind is np.float64 and value.node.op == "input" else kind


def _converter(dtype: Any) -> Callable[[Any], Any]:
    def convert(value: Any) -> Any:
        if isinstance(value, Size):
            return value.whole() if dtype is int else value.astype(dtype)
        if dtype not in (float, int) and paddle_tensors(value):
            stop("a Paddle tensor is given to a function of another library")
        array = astype(as_array(NumpyArray, value), dtype)
        return array.viewed(()) if dtype is float else array

    return convert


_BUILTINS = {
    "len": StandIn(len, iteration.length, eager=True),
    "range": StandIn(range, iteration.axis_range),
    "float": StandIn(float, _converter(float)),
    "int": StandIn(int, _converter(int)),
    "sum": StandIn(sum, iteration.total, eager=True),
    "zip": StandIn(zip, iteration.zipped, eager=True),
    "enumerate": StandIn(enumerate, iteration.enumerated, eager=True),
    "slice": StandIn(slice, iteration.sliced, eager=True),
    "hasattr": StandIn(hasattr, _hasattr),
    "getattr": StandIn(getattr, _getattr),
    "type": StandIn(type, _type),
    "max": StandIn(max, _extreme("maximum", max)),
    "min": StandIn(min, _extreme("minimum", iteration.smaller)),
    "isinstance": StandIn(isinstance, _isinstance),
}


def _vectorize(function: Any, **options: Any) -> Any:
    """`np.vectorize(math.erf)` is `erf`."""
    real, name = np.vectorize(function, **options), getattr(function, "__name__", "")
    is_known = function is getattr(math, name, None)
    return StandIn(real, partial(_library_call, NumpyArray, name)) if is_known else real


def _flag(text: str, real: Callable[..., bool], *args: Any) -> bool:
    if ACTIVE.get().on_card and text in _ON_A_CARD:
        return _ON_A_CARD[text]
    return observed_flag(text, real(*args))


def _library_call(kind: type[Symbolic], name: str, *args: Any, **kwargs: Any) -> Any:
    # A size has no library of its own, so it takes that of the function.
    if name in ("ceil", "floor") and isinstance(args[0], Size) and ACTIVE.get().on_card:
        return args[0].rounded(up=name == "ceil")
    result = kind.call(name, args, kwargs)
    return as_array(kind, result) if type(result) is Symbolic else result


@cache
def _stand_ins(imported: tuple[str, ...]) -> dict[int, Any]:
    """By the identity of the real function, for the libraries that have been imported."""
    found = [
        StandIn(real, partial(_library_call, kind, name))
        for library, kind in _LIBRARIES.items()
        for name in kind.functions
        if (library, name) != ("math", "prod")
        if callable(real := getattr(sys.modules.get(library), "__dict__", {}).get(name))
    ]
    numbers = (np.float16, np.float32, np.float64, np.int32, np.int64)
    found += [StandIn(number, _converter(number)) for number in numbers]
    found += [StandIn(np.ndindex, iteration.ndindex), StandIn(itertools.product, iteration.nested)]
    found += [StandIn(np.vectorize, _vectorize, eager=True)]
    found += [StandIn(math.fsum, iteration.total, eager=True)]
    found += [StandIn(np.arange, partial(iteration.arange, NumpyArray))]
    if torch := sys.modules.get("torch"):
        found += [StandIn(torch.Size, SymbolicShape)]
        found += [StandIn(torch.arange, partial(iteration.arange, TorchArray))]
        for name in _TORCH_FLAGS:
            real = operator.attrgetter(name)(torch)
            found.append(StandIn(real, partial(_flag, f"torch.{name}()", real), eager=True))
    if paddle := sys.modules.get("paddle"):
        found += [StandIn(real, meaning, eager=True) for real, meaning in paddle_meanings(paddle)]
    if lax := sys.modules.get("jax.lax"):
        found.append(StandIn(lax.rsqrt, lambda value: lift(value) ** -0.5))
    return {id(each.real_function): each for each in found}


class _Library:
    """A module whose functions are stand-ins."""

    def __init__(self, module: ModuleType, stand_ins: dict[int, Any]) -> None:
        self._module, self._stand_ins = module, stand_ins

    def __getattr__(self, name: str) -> Any:
        return _replacement(getattr(self._module, name), self._stand_ins)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._module

    def __hash__(self) -> int:
        return hash(self._module)


def _replacement(value: Any, stand_ins: dict[int, Any]) -> Any:
    if isinstance(value, ModuleType) and value.__name__.partition(".")[0] in _PACKAGES:
        # One for each module, so that `xp is np` keeps its answer.
        return stand_ins.setdefault(id(value), _Library(value, stand_ins))
    if type(value).__name__ == "ScriptFunction":
        return getattr(value, "_torchdynamo_inline", value)
    if id(value) not in stand_ins and is_paddle_function(value):
        return StandIn(value, partial(_unknown, value), eager=True)
    return stand_ins.get(id(value), value)


def _unknown(function: Any, *_: Any, **__: Any) -> NoReturn:
    name = getattr(function, "__name__", type(function).__name__)
    stop(f"`{name}` is not among the operations that can be traced")


def _present_stand_ins() -> dict[int, Any]:
    return _stand_ins(
        tuple(name for name in (*_LIBRARIES, "jax.lax", "paddle") if name in sys.modules)
    )


def has_stand_in(value: object) -> bool:
    is_builtin = any(value is each.real_function for each in _BUILTINS.values())
    return is_builtin or _replacement(value, _present_stand_ins()) is not value


@contextmanager
def standing_in(namespaces: list[dict[str, Any]]) -> Iterator[None]:
    stand_ins = _present_stand_ins()
    session, real_import = ACTIVE.get(), builtins.__import__
    session.namespaces.update(map(id, namespaces))

    def importing(name: str, globals: Any = None, *args: Any, **kwargs: Any) -> Any:
        module = real_import(name, globals, *args, **kwargs)
        return _replacement(module, stand_ins) if id(globals) in session.namespaces else module

    checking = [vars(sys.modules[name]) for name in _TYPE_CHECKERS if name in sys.modules]
    originals = [dict(namespace) for namespace in (*namespaces, *checking)]
    try:
        for namespace, original in zip(namespaces, originals, strict=False):
            replaced = {name: _replacement(value, stand_ins) for name, value in original.items()}
            namespace.update(_BUILTINS | replaced)
        for namespace in checking:
            namespace["isinstance"] = _plain_isinstance
        builtins.__import__ = importing
        yield
    finally:
        builtins.__import__ = real_import
        for namespace, original in zip((*namespaces, *checking), originals, strict=True):
            for name in namespace.keys() - original.keys():
                del namespace[name]
            namespace.update(original)
