"""Stand-ins for the functions that never ask their arguments what to do.

`np.ones((N, D))`, `float(N)`, `len(x)` and `range(C)` would each need a plain number. While a
function is traced, the globals of its module, and of the user's modules that it reaches, hold
stand-ins for them. Given nothing symbolic, a stand-in calls the real function.
"""

import builtins
import inspect
import itertools
import math
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np

from bngraph.frontends.tracing import iteration
from bngraph.frontends.tracing.array import Symbolic, lift
from bngraph.frontends.tracing.numpy_functions import NumpyArray, as_array
from bngraph.frontends.tracing.session import ACTIVE
from bngraph.frontends.tracing.sizes import Shape, Size
from bngraph.frontends.tracing.torch_functions import TorchArray

_LIBRARIES: dict[str, type[Symbolic]] = {
    **dict.fromkeys(("math", "numpy", "numpy.linalg", "scipy.special", "jax.numpy"), NumpyArray),
    **dict.fromkeys(("torch", "torch.nn.functional", "torch.linalg", "torch.special"), TorchArray),
}
_PACKAGES = {name.partition(".")[0] for name in _LIBRARIES} | {"itertools"}
# PyTorch's decompositions are plain Python, but they check that they are given tensors.
_TYPE_CHECKERS = (
    "torch._prims_common",
    "torch._prims_common.wrappers",
    "torch.fx.experimental.symbolic_shapes",
)
_INSTALLED = tuple(sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib"))


def is_symbolic(value: object) -> bool:
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.dtype == object):
        return any(map(is_symbolic, value))
    return isinstance(value, Symbolic | Size | iteration.Run)


def _real(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_real, value))
    return value.real_function if isinstance(value, StandIn) else value


class StandIn:
    """It can also be used as the type or dtype that it stands for."""

    def __init__(self, real: Any, symbolic: Callable[..., Any], *, eager: bool = False) -> None:
        self.real_function, self._symbolic, self._eager = real, symbolic, eager

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = _real(args), {name: _real(value) for name, value in kwargs.items()}
        symbolic = self._eager or is_symbolic([*args, *kwargs.values()])
        return (self._symbolic if symbolic else self.real_function)(*args, **kwargs)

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
        arrays = len(values) == 2 and any(isinstance(value, Symbolic) for value in values)
        return NumpyArray.call(name, values, {}) if arrays else real(*values, **options)

    return function


def _isinstance(value: Any, kinds: Any) -> bool:
    if isinstance(value, Size):
        example: Any = 1 if value.expression.is_integer else 1.0
    elif isinstance(value, TorchArray):
        example = sys.modules["torch"].empty(0)
    elif isinstance(value, Symbolic):
        example = np.empty(0) if value.dims else np.float64(1)
    else:
        example = value
    return isinstance(example, kinds)


def _converter(dtype: Any) -> Callable[[Any], Any]:
    def convert(value: Any) -> Any:
        if isinstance(value, Size):
            return value if np.dtype(dtype).kind == "f" else value.whole()
        array = as_array(NumpyArray, value, dtype).copied()
        return array.viewed(()) if dtype is float else array

    return convert


_BUILTINS = {
    "len": StandIn(len, iteration.length),
    "range": StandIn(range, iteration.axis_range),
    "float": StandIn(float, _converter(float)),
    "int": StandIn(int, _converter(int)),
    "sum": StandIn(sum, iteration.total, eager=True),
    "zip": StandIn(zip, iteration.zipped),
    "enumerate": StandIn(enumerate, iteration.enumerated),
    "max": StandIn(max, _extreme("maximum", max)),
    "min": StandIn(min, _extreme("minimum", min)),
    "isinstance": StandIn(isinstance, _isinstance),
}


def _library_call(kind: type[Symbolic], name: str, *args: Any, **kwargs: Any) -> Any:
    # A size has no library of its own, so it takes that of the function.
    result = kind.call(name, args, kwargs)
    return as_array(kind, result) if type(result) is Symbolic else result


def _stand_ins() -> dict[int, StandIn]:
    """By the identity of the real function, for the libraries that have been imported."""
    found = [
        StandIn(real, partial(_library_call, kind, name))
        for library, kind in _LIBRARIES.items()
        for name in kind.functions
        if callable(real := getattr(sys.modules.get(library), "__dict__", {}).get(name))
    ]
    numbers = (np.float16, np.float32, np.float64, np.int32, np.int64)
    found += [StandIn(number, _converter(number)) for number in numbers]
    found += [StandIn(np.ndindex, iteration.ndindex), StandIn(itertools.product, iteration.nested)]
    found += [StandIn(math.fsum, iteration.total, eager=True)]
    found += [StandIn(np.arange, iteration.axis_range)]
    if torch := sys.modules.get("torch"):
        found += [StandIn(torch.Size, Shape), StandIn(torch.arange, iteration.axis_range)]
    if lax := sys.modules.get("jax.lax"):
        found.append(StandIn(lax.rsqrt, lambda value: lift(value) ** -0.5))
    return {id(each.real_function): each for each in found}


class _Library:
    """A module whose functions are stand-ins."""

    def __init__(self, module: ModuleType, stand_ins: dict[int, StandIn]) -> None:
        self._module, self._stand_ins = module, stand_ins

    def __getattr__(self, name: str) -> Any:
        return _replacement(getattr(self._module, name), self._stand_ins)


def _replacement(value: Any, stand_ins: dict[int, StandIn]) -> Any:
    if isinstance(value, ModuleType) and value.__name__.partition(".")[0] in _PACKAGES:
        return _Library(value, stand_ins)
    return stand_ins.get(id(value), value)


def _namespace_of(value: Any) -> dict[str, Any] | None:
    if isinstance(value, ModuleType):
        return vars(value)
    if isinstance(value, partial):
        return _namespace_of(value.func)
    if inspect.isfunction(value) or inspect.ismethod(value):
        namespace: dict[str, Any] = inspect.unwrap(value).__globals__
        return namespace
    module = sys.modules.get((value if isinstance(value, type) else type(value)).__module__)
    return vars(module) if module else None


def user_namespaces(functions: Iterable[Any]) -> list[dict[str, Any]]:
    """The globals of `functions`, and of the modules they reach that are not installed ones."""
    found = {id(each): each for function in functions if (each := _namespace_of(function))}
    pending = [namespace for namespace in found.values() if not _is_installed(namespace)]
    while pending:
        for value in list(pending.pop().values()):
            namespace = _namespace_of(value)
            if namespace and id(namespace) not in found and not _is_installed(namespace):
                found[id(namespace)] = namespace
                pending += [namespace] if "__file__" in namespace else []
    return list(found.values())


def _is_installed(namespace: dict[str, Any]) -> bool:
    name, file = str(namespace.get("__name__")), str(namespace.get("__file__"))
    package = name.partition(".")[0]
    return package in (*sys.stdlib_module_names, "bngraph") or file.startswith(_INSTALLED)


@contextmanager
def standing_in(namespaces: list[dict[str, Any]]) -> Iterator[None]:
    stand_ins, session, real_import = _stand_ins(), ACTIVE.get(), builtins.__import__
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
            namespace["isinstance"] = _isinstance
        builtins.__import__ = importing
        yield
    finally:
        builtins.__import__ = real_import
        for namespace, original in zip((*namespaces, *checking), originals, strict=True):
            for name in namespace.keys() - original.keys():
                del namespace[name]
            namespace.update(original)
