"""Runs a `@triton.jit` function from its source."""

import ast
import builtins
import functools
import inspect
import linecache
import math
import re
import textwrap
from collections import ChainMap
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import triton.language as tl
from triton.runtime import KernelInterface

from bngraph.frontends.kernels.interpreter import Interpreter
from bngraph.frontends.kernels.machine import Machine, Tile
from bngraph.frontends.tracing.stand_ins import StandIn
from bngraph.frontends.triton.language import BlockPointer, Language, dtype_named

# Unlike C, Triton does not widen truths first, so these wrap around.
_ON_ONE_BIT = (ast.Add, ast.Sub, ast.USub)
_NARROW = ("int8", "uint8", "int16", "uint16", "uint32")
_ON_BLOCKS = {min: "minimum", max: "maximum", abs: "abs"}


def python_function(kernel: Any) -> Any:
    while isinstance(kernel, KernelInterface):
        kernel = kernel.fn
    return kernel


@functools.lru_cache(maxsize=512)
def _statements(source: str, file: str, first: int) -> list[ast.stmt]:
    lines = linecache.getlines(file)[first - 1 :]
    skipped = next((n for n, line in enumerate(lines) if re.match(r"\s*def\s", line)), 0)
    definition: Any = ast.parse(source).body[0]
    ast.increment_lineno(definition, first + skipped - definition.lineno)
    return list(definition.body)


def _is_tritons(function: Any) -> bool:
    return str(getattr(function, "__module__", "")).startswith("triton.")


def run_function(machine: Machine, kernel: Any, arguments: Mapping[str, Any]) -> Any:
    function = python_function(kernel)
    code, cells = function.__code__, function.__closure__ or ()
    # What Triton compiles is its own copy of the source.
    source = getattr(kernel, "src", None) or textwrap.dedent(inspect.getsource(function))
    closure = {name: cell.cell_contents for name, cell in zip(code.co_freevars, cells, strict=True)}
    scope = ChainMap(closure, function.__globals__, vars(builtins))
    file = "" if _is_tritons(function) else code.co_filename
    frame = _Triton(machine, file, {}, scope)
    frame.variables = {name: frame.outer(value) for name, value in arguments.items()}
    site = machine.site
    returned = frame.run(_statements(source, code.co_filename, code.co_firstlineno))
    machine.site = site
    return returned and returned.value


class _Triton(Interpreter):
    @functools.cached_property
    def _language(self) -> Language:
        return Language(self.machine, self.call)

    def outer(self, value: Any) -> Any:
        return value.value if isinstance(value, tl.constexpr) else value

    def attribute(self, owner: Any, name: str) -> Any:
        if isinstance(owner, tl.dtype) and name not in ("element_ty", "scalar"):
            self.machine.observe_dtypes()
        is_number = isinstance(owner, float) or self.machine.is_integer(owner)
        if not (is_number or isinstance(owner, Tile | BlockPointer)):
            return (
                owner
                if name == "value" and not hasattr(owner, name)
                else super().attribute(owner, name)
            )
        if name in ("dtype", "type"):
            return _dtype_of(
                owner.base if isinstance(owner, BlockPointer) else self.machine.block(owner), name
            )
        if name == "value":
            return owner
        if name in ("shape", "numel"):
            return owner.shape if name == "shape" else math.prod(owner.shape)
        if name == "T":
            return self._language.trans(owner)
        if name in ("logical_and", "logical_or"):
            return functools.partial(self.machine.apply, name.removeprefix("logical_"), owner)
        function = tl.cast if name == "to" else getattr(tl, name)
        return lambda *given, **named: self.call(function, [owner, *given], named)

    def operate(self, op: type, *operands: Any) -> Any:
        if any(isinstance(each, tl.dtype) for each in operands):
            self.machine.observe_dtypes()
        kinds = {_kind_of(each) for each in operands}
        if kinds == {"bool"} and op in _ON_ONE_BIT and any(isinstance(e, Tile) for e in operands):
            return self.machine.apply("ne", *operands) if operands[1:] else operands[0]
        if len(own := kinds - {"int"}) == 1 and kinds != own and (kind := own.pop()) in _NARROW:
            # A literal takes the type of the integer that it meets.
            operands = tuple(self.machine.cast(self.machine.block(e), kind) for e in operands)
        return super().operate(op, *operands)

    def call(self, function: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        # While a launcher is traced, its module has stand-ins for Python's own functions.
        plain = (
            function.real_function if isinstance(function, StandIn) else python_function(function)
        )
        name = getattr(plain, "__name__", "")
        if plain in (range, print) or _is_tritons(plain):
            if ours := self._language.function_named(name):
                return ours(*arguments, **keywords)
            if getattr(plain, "__triton_builtin__", False) or "libdevice" in plain.__module__:
                self.machine.refuse(f"`{name}` is not among the known functions")
        if isinstance(function, KernelInterface):
            bound = inspect.signature(plain).bind(*arguments, **keywords)
            bound.apply_defaults()
            return run_function(self.machine, function, bound.arguments)
        if plain in _ON_BLOCKS and any(isinstance(each, Tile) for each in arguments):
            operate = functools.partial(self.machine.apply, _ON_BLOCKS[plain])
            return operate(*arguments) if plain is abs else functools.reduce(operate, arguments)
        if plain is isinstance and arguments[1] in (tl.tensor, tl.constexpr):
            return isinstance(arguments[0], Tile) == (arguments[1] is tl.tensor)
        if plain in (float, int) and arguments and not isinstance(arguments[0], str | float | int):
            return self.machine.cast(self.machine.block(arguments[0]), f"{name}32")
        return self.outer(function(*arguments, **keywords))


def _kind_of(value: Any) -> str:
    if isinstance(value, Tile):
        return "address" if value.memory else value.kind
    return {bool: "bool", int: "int"}.get(type(value), "other")


def _dtype_of(block: Tile, name: str) -> Any:
    scalar = (
        tl.pointer_type(dtype_named(block.memory.kind)) if block.memory else dtype_named(block.kind)
    )
    if name == "dtype" or not block.shape:
        return scalar
    return SimpleNamespace(scalar=scalar, element_ty=scalar, shape=block.shape)
