"""What the user's code holds besides its arguments: globals, closures, defaults and constants."""

import builtins
import dis
import inspect
import itertools
import random
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from functools import lru_cache, partial
from types import CodeType, ModuleType
from typing import Any

import numpy as np

_INSTALLED = tuple(sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib"))
# Where an object of such a type keeps the function that it stands for.
_WRAPPERS = {"_lru_cache_wrapper": "__wrapped__", "CustomOpDef": "_init_fn"}
_DEEPEST, _MOST_ITEMS = 3, 1000


def _namespace_of(value: Any) -> dict[str, Any] | None:
    if isinstance(value, ModuleType):
        return vars(value)
    if isinstance(value, partial) or is_kernel(value) or type(value).__name__ in _WRAPPERS:
        return _namespace_of(_own_values(value)[0])
    if inspect.isfunction(value) or inspect.ismethod(value):
        namespace: dict[str, Any] | None = getattr(inspect.unwrap(value), "__globals__", None)
        return namespace
    module = sys.modules.get((value if isinstance(value, type) else type(value)).__module__)
    return vars(module) if module else None


def user_namespaces(functions: Iterable[Any]) -> list[dict[str, Any]]:
    """The globals of `functions`, and of the modules they reach that are not installed ones."""
    listed = list(functions)
    found = {id(each): each for function in listed if (each := _namespace_of(function))}
    pending = [list(each.values()) for each in found.values() if not _is_installed(each)]
    pending += map(_own_values, listed)
    while pending:
        for value in pending.pop():
            namespace = _namespace_of(value)
            if namespace and id(namespace) not in found and not _is_installed(namespace):
                found[id(namespace)] = namespace
                pending += [list(namespace.values())] if "__file__" in namespace else []
    return list(found.values())


def _is_installed(namespace: dict[str, Any]) -> bool:
    name, file = str(namespace.get("__name__")), str(namespace.get("__file__"))
    package = name.partition(".")[0]
    if package in (*sys.stdlib_module_names, "bngraph"):
        return True
    return file.startswith(_INSTALLED) and package not in _kernel_libraries(len(sys.modules))


@lru_cache(maxsize=1)
def _kernel_libraries(modules_loaded: int) -> set[str]:
    """The packages with Triton kernels. Their launchers are followed like the user's own."""
    triton, loaded = sys.modules.get("triton"), list(sys.modules.items())
    using = (
        n for n, each in loaded if triton and getattr(each, "__dict__", {}).get("triton") is triton
    )
    return {name.partition(".")[0] for name in using} - {"torch", "triton"}


def is_kernel(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("triton.runtime"), "KernelInterface", ()))


def _own_values(function: Any) -> list[Any]:
    """What a function carries with it."""
    if isinstance(function, partial):
        return [function.func, *function.args, *function.keywords.values()]
    if inspect.ismethod(function):
        return [function.__func__, function.__self__]
    if is_kernel(function):
        return [function.fn]
    if type(function).__name__ in _WRAPPERS:
        return [getattr(function, _WRAPPERS[type(function).__name__])]
    if not inspect.isfunction(function):
        return []
    filled = (cell for cell in function.__closure__ or () if "empty" not in repr(cell))
    return [
        *(cell.cell_contents for cell in filled),
        *(function.__defaults__ or ()),
        *(function.__kwdefaults__ or {}).values(),
        *vars(function).values(),
    ]


def codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes_in(constant)


def reached(functions: Iterable[Any]) -> list[Any]:
    """The functions, and the values that they and their helpers mention."""
    found = list(functions)
    namespaces, seen = set(map(id, user_namespaces(found))), set(map(id, found))
    for value in found:
        more = _own_values(value)
        if inspect.isfunction(value) and id(scope := value.__globals__) in namespaces:
            names = [name for code in codes_in(value.__code__) for name in code.co_names]
            mentioned = (*more, *(scope.get(name) for name in names))
            modules = [each for each in mentioned if isinstance(each, ModuleType)]
            scopes = [scope, *(vars(each) for each in modules if id(vars(each)) in namespaces)]
            more += [each[name] for each in scopes for name in names if name in each]
            more += [constant for code in codes_in(value.__code__) for constant in code.co_consts]
        elif isinstance(value, dict | list | tuple):
            items = value.values() if isinstance(value, dict) else value
            more += filter(is_kernel, itertools.islice(items, _MOST_ITEMS))
        elif isinstance(value, staticmethod | classmethod):
            more.append(value.__func__)
        elif not isinstance(value, ModuleType) and id(_namespace_of(value)) in namespaces:
            own = getattr(value, "__dict__", {})
            more += [type(value), *(own[name] for name in own if not name.startswith("__"))]
        for each in more:
            found += [each] * (id(each) not in seen)
            seen.add(id(each))
    return found


def held(functions: Iterable[Any]) -> Iterator[Any]:
    """What the code reaches otherwise than by a global's name: defaults, closures and items."""

    def inside(value: Any, depth: int) -> Iterator[Any]:
        parts = _own_values(value)
        if isinstance(value, dict | list | tuple | set):
            parts += [*value, *value.values()] if isinstance(value, dict) else value
        elif (namespace := _namespace_of(value)) and not isinstance(value, ModuleType):
            parts += () if _is_installed(namespace) else getattr(value, "__dict__", {}).values()
        for part in parts[:_MOST_ITEMS] if depth else ():
            yield part
            yield from inside(part, depth - 1)

    return (each for value in reached(functions) for each in inside(value, _DEEPEST))


def globals_compared_by_identity(code: CodeType, scope: dict[str, Any]) -> Iterator[Any]:
    """The `float` of `kind is float`, and the `np.float32` of `np.float32 is kind`."""
    listed = list(instructions(code).values())
    for position, each in enumerate(listed):
        if each.opname != "LOAD_GLOBAL":
            continue
        value, rest = (
            scope.get(each.argval, vars(builtins).get(each.argval)),
            listed[position + 1 :],
        )
        while rest and rest[0].opname == "LOAD_ATTR" and isinstance(value, ModuleType):
            value, rest = getattr(value, rest[0].argval, None), rest[1:]
        names = [later.opname for later in rest[:2]]
        if names[:1] == ["IS_OP"] or (names[1:] == ["IS_OP"] and names[0].startswith("LOAD")):
            yield value


def integers_in(functions: Iterable[Any]) -> set[int]:
    """Where the code might treat larger sizes differently."""
    return {abs(n) for value in reached(functions) for n in plain_state(value) if type(n) is int}


def plain_state(value: object, depth: int = 0) -> list[object]:
    """All in a value that is not symbolic, and in which code could keep count unobserved."""
    if value is None or isinstance(value, int | float | str | np.generic):
        return [value if value == value else "nan"]
    if isinstance(value, itertools.count):
        return [repr(value)]
    if isinstance(value, slice | range):
        return plain_state((value.start, value.stop))
    if isinstance(value, np.random.Generator):
        return [repr(value.bit_generator.state)]
    if isinstance(value, np.random.RandomState):
        return [np.asarray(part).tobytes() for part in value.get_state()]
    if isinstance(value, random.Random):
        return [] if isinstance(value, random.SystemRandom) else [hash(value.getstate())]
    if type(value).__module__.startswith("bngraph.frontends") or depth > _DEEPEST:
        return []
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Generator):
        return [value.get_state().numpy().tobytes()]
    tensors = (getattr(sys.modules.get(name), "Tensor", ()) for name in ("torch", "paddle"))
    if isinstance(value, (np.ndarray, *tensors)):
        array: Any = value
        return [repr(array.reshape(-1)[:_MOST_ITEMS].tolist())]
    if isinstance(value, dict):
        parts: Iterable[object] = value.values()
    elif isinstance(value, list | tuple | set | bytearray):
        parts = value
    elif callable(value) or isinstance(value, ModuleType):
        parts = ()
    else:
        parts = getattr(value, "__dict__", {}).values()
    chosen = itertools.islice(parts, _MOST_ITEMS)
    return [item for part in chosen for item in plain_state(part, depth + 1)]


def outside_state(functions: Iterable[Any]) -> list[object]:
    """What one call could leave behind for the next, the libraries' random generators included."""
    values = [*reached(functions), np.random.mtrand._rand, random.random.__self__]  # type: ignore[attr-defined]
    values += [torch.default_generator] if (torch := sys.modules.get("torch")) else []
    if paddle := sys.modules.get("paddle"):
        values.append(str(paddle.base.core.default_cpu_generator().get_state().__getstate__()))
    return [item for value in values for item in plain_state(value)]


@lru_cache(maxsize=1024)
def instructions(code: CodeType) -> dict[int, dis.Instruction]:
    return {each.offset: each for each in dis.get_instructions(code)}


@lru_cache(maxsize=1024)
def compares_identities(code: CodeType) -> bool:
    """Whether it uses `is` on anything but a constant such as `None`."""
    pairs = itertools.pairwise(instructions(code).values())
    by_is = any(now.opname == "IS_OP" and before.opname != "LOAD_CONST" for before, now in pairs)
    return by_is or "id" in code.co_names


@lru_cache(maxsize=1024)
def could_test_for_none(code: CodeType) -> bool:
    tests = ("isinstance", "is_tensor", "hasattr", "getattr", "type", "filter")
    listed = instructions(code).values()
    by_is = any(each.opname == "IS_OP" or "NONE" in each.opname for each in listed)
    return by_is or any(name in code.co_names for name in tests)
