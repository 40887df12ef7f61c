"""Hands NumPy's values to a function as arrays of its own library, and takes its results back."""

import importlib
import importlib.util
import inspect
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, Literal

import numpy as np

from bngraph.errors import BackendError
from bngraph.frontends.tracing.surroundings import codes_in
from bngraph.graph.evaluation import Array

Strides = Literal["dense", "transposed", "channels last", "sliced", "stride 0"]
UNUSUAL_STRIDES: tuple[Strides, ...] = ("transposed", "channels last", "sliced")
_JUNK = 7.0
_TORCH_WORDS = {
    "torch", "save_for_backward", "saved_tensors", "numel", "unsqueeze", "permute", "contiguous",
    "is_contiguous", "stride", "clone", "detach", "view_as", "expand_as", "type_as",
}  # fmt: skip


@dataclass(frozen=True)
class Handover:
    """How a function is given its arguments. Those not in `strides` are dense."""

    dtype: str = "float64"
    device: str = "cpu"
    strides: Mapping[str, Strides] = field(default_factory=dict)
    # The arguments that have another dtype than `dtype`.
    dtypes: Mapping[str, str] = field(default_factory=dict)
    # By the reference's names: the inputs that need no gradient, and those that are `None`.
    frozen: frozenset[str] = frozenset()
    absent: frozenset[str] = frozenset()


def numpy_type(dtype: str) -> Any:
    return importlib.import_module("ml_dtypes").bfloat16 if dtype == "bfloat16" else np.dtype(dtype)


def rounded(array: Array, dtype: str) -> Array:
    with np.errstate(over="ignore"):
        return array.astype(numpy_type(dtype)).astype(float) if array.dtype.kind == "f" else array


def _element_strides(shape: tuple[int, ...], kind: Strides) -> list[int]:
    positions = list(range(len(shape)))
    last = [*positions[:1], *positions[2:], *positions[1:2]]
    order = {"transposed": positions[::-1], "channels last": last}
    strides, step = [0] * len(shape), 2 if kind == "sliced" else 1
    for position in reversed(order.get(kind, positions)):
        strides[position] = 0 if kind == "stride 0" and position == 0 else step
        step *= shape[position] + (kind == "sliced")
    return strides


def to_library(array: Array, library: str, dtype: str, device: str, kind: Strides) -> Any:
    """Gaps in memory hold junk, and a kernel that ignores the strides stays inside the buffer."""
    strides = _element_strides(array.shape, kind)
    span = 1 + sum((length - 1) * step for length, step in zip(array.shape, strides, strict=True))
    dtype = dtype if array.dtype.kind == "f" else array.dtype.name
    memory = np.full(max(span, math.prod(array.shape)), _JUNK, array.dtype)
    _strided(np, memory, array.shape, strides)[...] = array
    if library == "torch":
        torch = importlib.import_module("torch")
        moved = torch.from_numpy(memory).to(device, getattr(torch, dtype))
        return moved.as_strided(array.shape, strides)
    module = importlib.import_module(library)
    if library == "paddle":
        moved = module.to_tensor(memory, place=device.replace("cuda", "gpu")).astype(dtype)
        return moved.as_strided(array.shape, strides)
    with np.errstate(over="ignore"):
        view = _strided(
            module, module.asarray(memory.astype(numpy_type(dtype))), array.shape, strides
        )
    if kind == "stride 0" and module is np:
        view.flags.writeable = False
    return view


def _strided(module: Any, memory: Any, shape: tuple[int, ...], strides: list[int]) -> Any:
    in_bytes = tuple(step * memory.itemsize for step in strides)
    return module.ndarray(
        shape, memory.dtype, memory if module is np else memory.data, strides=in_bytes
    )


def to_numpy(array: Any) -> Array:
    """A float64 copy on the host."""
    if hasattr(array, "detach"):
        array = array.detach().double().cpu().numpy()
    elif hasattr(array, "__cuda_array_interface__"):
        array = array.get()
    return np.array(array, np.float64)


def likely_libraries(functions: Sequence[Any], device: str) -> list[str]:
    """The array libraries to try: those that the code names, then those that its file imports."""
    scopes = [getattr(_unwrapped(function), "__globals__", {}) for function in functions]
    named = [*libraries_named(functions), *(_home(v) for scope in scopes for v in scope.values())]
    # Code that uses only methods names no library.
    choices = ["numpy", "torch"] if device == "cpu" else ["torch", "cupy"]
    if "paddle" in homes(functions):
        named = ["paddle", *homes(functions)]
    elif "paddle" in named and not any(_home(v) == "torch" for s in scopes for v in s.values()):
        # Paddle's tensors have most of the methods that suggest PyTorch.
        named = ["paddle" if name == "torch" else name for name in named]
    ranked = dict.fromkeys([name for name in named if name in (*choices, "paddle")] or choices)
    installed = [name for name in ranked if importlib.util.find_spec(name)]
    if not installed:
        raise BackendError(f"--device {device} needs {' or '.join(ranked)}: install it")
    return installed


def libraries_named(functions: Iterable[Any]) -> Iterator[str]:
    """Those that the code uses, and PyTorch where its words suggest it."""
    for function in functions:
        used, hints = _words(function)
        if "Tensor" in hints or not _TORCH_WORDS.isdisjoint(used):
            yield "torch"
        yield from homes([function])


def homes(functions: Iterable[Any]) -> Iterator[str]:
    """The packages that the code takes something from."""
    for function in functions:
        scope, (used, hints) = getattr(_unwrapped(function), "__globals__", {}), _words(function)
        yield from (_home(scope.get(name)) for name in used)
        imports_it = any(name.partition(".")[0] == "paddle" for name in set(used) - set(scope))
        if imports_it or "paddle.Tensor" in hints:
            yield "paddle"


def _words(function: Any) -> tuple[list[str], str]:
    """The names that it and its helpers use, and its annotations."""
    plain = _unwrapped(function)
    scope, used = getattr(plain, "__globals__", {}), names_used(function)
    helpers = [scope[name] for name in used if inspect.isfunction(scope.get(name))]
    used += [name for helper in helpers for name in names_used(helper)]
    return used, " ".join(map(str, getattr(plain, "__annotations__", {}).values()))


def _home(value: object) -> str:
    home = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", "")
    return str(home).partition(".")[0]


def _unwrapped(function: Any) -> Any:
    return inspect.unwrap(getattr(function, "func", function))


def names_used(function: Any) -> list[str]:
    """The globals and attributes that a function's code mentions."""
    code = getattr(_unwrapped(function), "__code__", None)
    return (
        [name for each in codes_in(code) for name in each.co_names] if inspect.iscode(code) else []
    )


def check_device(library: str, device: str) -> None:
    if device == "cpu":
        return
    try:
        module = importlib.import_module(library)
        cuda = module.device.cuda if library == "paddle" else module.cuda
        found = cuda.is_available() if library == "cupy" else cuda.device_count()
    except (ImportError, RuntimeError):
        found = False
    if not found:
        raise BackendError(
            f"--device {device} needs a GPU, and {library} finds none: use --device cpu to run "
            "the same checks on the CPU"
        )
