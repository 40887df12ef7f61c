"""Runs a C function on the lifter, as a kernel with a single program."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import sympy

from bngraph.frontends.c.parsing import CSource
from bngraph.frontends.c.translation import Translation
from bngraph.frontends.kernels.interpreter import Interpreter, Span
from bngraph.frontends.kernels.lifter import Lifter
from bngraph.frontends.kernels.machine import KernelError, Tile
from bngraph.frontends.kernels.mathematics import FUNCTIONS
from bngraph.frontends.kernels.session import active
from bngraph.frontends.kernels.strides import region_of
from bngraph.frontends.tracing.memory import UNINITIALISED
from bngraph.frontends.tracing.numpy_functions import NumpyArray
from bngraph.frontends.tracing.quotients import exact_ratio
from bngraph.frontends.tracing.sizes import as_number, axes_spanning
from bngraph.graph.node import ZERO, Node

_WITHOUT_EFFECT = ("bngraph_assert", "free", "printf", "fprintf", "puts")


class _Allocation(NamedTuple):
    """It has no type until it is converted."""

    bytes: Tile
    content: Node


class CLifting:
    """Its public methods are what translated statements call. `optional` pointers could be NULL."""

    def __init__(self, program: CSource, optional: Collection[str]) -> None:
        self._program, self._lifter = program, Lifter()
        self._translations: dict[str, Translation] = {}
        self._calling: list[str] = []
        self._optional = optional

    def lift(self, function: str, arguments: Sequence[Any]) -> None:
        """Each symbolic array ends up with what the function leaves in it."""
        given = list(arguments)
        for position, (name, type) in enumerate(self._program.parameters(function).items()):
            if type.pointers and given[position] is not None:
                region = region_of(name, given[position])
                if ("float" in region.kind) != ("float" in type.kind):
                    self._lifter.refuse(f"`{name}` holds {type.kind}, unlike the rule's array")
                given[position] = self._lifter.pointer(replace(region, kind=type.kind))
        try:
            self.call(function, *given)
        except (KernelError, TypeError, AttributeError, ValueError) as error:
            self._lifter.refuse(f"symbolic values cannot pass through it ({error})")
        self._lifter.accesses.check_order()

    def call(self, name: str, *arguments: Any) -> Any:
        if name not in self._program.functions:
            return self._standard(name.removeprefix("__builtin_"), *arguments)
        if name in self._calling:
            self._lifter.refuse(f"`{name}` calls itself")
        if name not in self._translations:
            self._translations[name] = Translation(self._program, name)
        code, site = self._translations[name], self._lifter.site
        variables = {
            each.name: self.converted(value, *each.type[:2])
            for each, value in zip(code.parameters, arguments, strict=True)
        }
        scope = {each: getattr(self, each) for each in vars(CLifting) if each[0] != "_"}
        self._calling.append(name)
        returned = Interpreter(self._lifter, code.file, variables, scope).run(code.statements)
        self._calling.pop()
        self._lifter.site = site
        return returned and self.converted(returned.value, *code.result[:2])

    def _standard(self, name: str, *arguments: Any) -> Any:
        if name in ("inf", "inff", "huge_val", "huge_valf"):
            return self.number(math.inf)
        if name in ("malloc", "calloc"):
            return _Allocation(
                self.number(math.prod(arguments)), ZERO if name == "calloc" else UNINITIALISED
            )
        if name in ("memset", "memcpy"):
            return self._fill(*arguments)
        if name == "bngraph_assert" and self._fails(*arguments):
            self._lifter.refuse("an assertion fails")
        if name in _WITHOUT_EFFECT:
            return None
        if not (function := FUNCTIONS.get(name) or FUNCTIONS.get(name.removesuffix("f"))):
            self._lifter.refuse(f"a proof cannot follow `{name}`")
        kind = "int32" if name == "abs" else "float32"
        return function(*(self._lifter.cast(each, kind) for each in arguments))

    def _fails(self, condition: Any) -> bool:
        truth = self.truth(condition)
        if isinstance(truth, Tile):
            truth = self._lifter.truth(self._lifter.cast(truth, "bool"))
        return truth is False

    def _count(self, bytes: Tile, kind: str) -> Tile:
        count = (
            exact_ratio(bytes.data, sympy.Integer(np.dtype(kind).itemsize))
            if not isinstance(bytes.data, Node)
            else None
        )
        if count is None:
            self._lifter.refuse(f"a number of bytes is no whole number of {kind}")
        return Tile(self._lifter, count, (), "int64")

    def _fill(self, target: Tile, source: Tile, bytes: Tile) -> None:
        kind = target.memory.kind
        if source.memory.kind != kind if source.memory else source.data != 0:
            self._lifter.refuse("memory is filled with bytes that stand for something else")

        def copy(index: Tile, _: list[Tile]) -> list[Tile]:
            self.store(target + index, self.load(source + index) if source.memory else source)
            return []

        self._lifter.loop(self.number(0), self._count(bytes, kind), self.number(1), copy, [])

    def local_array(self, length: Tile, kind: str) -> _Allocation:
        return _Allocation(length * self.size_of(kind), UNINITIALISED)

    def _allocated(self, allocation: _Allocation, kind: str) -> Tile:
        length = self._count(allocation.bytes, kind).data
        if self._lifter.is_in_loop or "float" not in kind:
            self._lifter.refuse("it allocates an array inside a loop, or one of integers")
        array = NumpyArray.holding(
            allocation.content, (axes_spanning(as_number(length)),), dtype=kind
        )
        array.buffer.is_order_certain = True
        return self._lifter.pointer(region_of("an array that it allocates", array))

    def converted(self, value: Any, kind: str, pointers: int) -> Any:
        if isinstance(value, _Allocation):
            return self._allocated(value, kind) if kind else value
        if value is None or not (kind or pointers):
            return None
        block = self._lifter.block(value)
        if not pointers and not block.memory:
            return self._lifter.cast(block, kind)
        if block.memory is None and block.data == 0:
            return None
        if block.memory and not (pointers and kind in ("", block.memory.kind)):
            self._lifter.refuse("a pointer is cast")
        return block

    def number(self, value: float) -> Tile:
        return self._lifter.block(value)

    def size_of(self, kind: str) -> Tile:
        return self.number(np.dtype(kind or "intp").itemsize)

    def undefined(self, name: str, kind: str) -> Tile:
        reason = f"`{name}` is used before it is set, or after the loop that it counts"
        return Tile(self._lifter, self._lifter.unknown(reason, ()), (), kind)

    def span(self, start: Tile, stop: Tile, step: Any) -> Span:
        return Span(start, stop, step)

    def truth(self, value: Any) -> Any:
        if not (region := getattr(value, "memory", None)):
            return False if value is None else value
        if region.name in self._optional:
            active().assume(f"{region.name} is not NULL")
        return True

    def equals(self, left: Any, right: Any) -> Any:
        if [self.truth(left), self.truth(right)] == [left, right]:
            return self._lifter.apply("eq", left, right)
        pair = [self.converted(each, "", 1) for each in (left, right)]
        if all(pair):
            self._lifter.refuse("two pointers are compared")
        return not any(pair)

    def divide(self, left: Any, right: Any) -> Tile:
        is_float = any(self.number(each).is_float for each in (left, right))
        return self._lifter.apply("div" if is_float else "quotient", left, right)

    def load(self, address: Tile) -> Tile:
        return self._lifter.load(address, self.number(True), None)

    def store(self, address: Tile, value: Any) -> None:
        stored = self._lifter.cast(self.number(value), address.memory.kind)
        self._lifter.store(address, stored, self.number(True))
