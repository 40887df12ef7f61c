"""LLVM's integers, floats and vectors, with Python's operators."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir

Type: TypeAlias = Any
VectorLike: TypeAlias = "Vector | float"

TRUTH, BYTE, SHORT, INT, WORD = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
HALF, FLOAT, DOUBLE = ir.HalfType(), ir.FloatType(), ir.DoubleType()
POINTER, VOID = ir.PointerType(), ir.VoidType()
_FLOAT_BITS = {HALF: 16, FLOAT: 32, DOUBLE: 64}


def bits_of(element: Type) -> int:
    return _FLOAT_BITS.get(element) or int(element.width)


def call(builder: Any, name: str, result: Type, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [each.type for each in arguments])
    function = builder.module.globals.get(name) or ir.Function(builder.module, kind, name)
    return builder.call(function, arguments)


def constant(builder: Any, number: float, element: Type, width: int = 0) -> Vector:
    """A width of 0 makes a scalar."""
    plain = float(number) if element in _FLOAT_BITS else int(number)
    return Vector(builder, _literal(repr(plain), element, width))


@lru_cache(maxsize=1024)
def _literal(text: str, element: Type, width: int) -> Any:
    """Cached, as a constant keeps its text; by the number's text, as 0.0 equals -0.0."""
    with np.errstate(over="ignore"):
        number = float(np.float32(text) if element is FLOAT else text)
    scalar = element(number if element in _FLOAT_BITS else int(text))
    return ir.VectorType(element, width)([scalar] * width) if width else scalar


class Vector:
    """Nothing is reordered or contracted, so a lane's result is the same at any width."""

    def __init__(self, builder: Any, raw: Any) -> None:
        self.builder, self.raw = builder, raw
        vector = isinstance(raw.type, ir.VectorType)
        self.element: Type = raw.type.element if vector else raw.type
        self.width: int = raw.type.count if vector else 0

    @property
    def floating(self) -> bool:
        return self.element in _FLOAT_BITS

    def like(self, other: VectorLike) -> Vector:
        if isinstance(other, Vector):
            return other
        return constant(self.builder, other, self.element, self.width)

    def _emit(self, instruction: str, *operands: Any) -> Vector:
        return Vector(self.builder, getattr(self.builder, instruction)(*operands))

    def _with(self, instruction: str, other: VectorLike) -> Vector:
        return self._emit("f" * self.floating + instruction, self.raw, self.like(other).raw)

    def __add__(self, other: VectorLike) -> Vector:
        return self._with("add", other)

    def __sub__(self, other: VectorLike) -> Vector:
        return self._with("sub", other)

    def __mul__(self, other: VectorLike) -> Vector:
        return self._with("mul", other)

    def __truediv__(self, other: VectorLike) -> Vector:
        return self._with("div", other)

    def __rsub__(self, other: float) -> Vector:
        return self.like(other) - self

    def __rtruediv__(self, other: float) -> Vector:
        return self.like(other) / self

    def __neg__(self) -> Vector:
        return self._emit("fneg" if self.floating else "neg", self.raw)

    def __abs__(self) -> Vector:
        return self.intrinsic("fabs")

    def __divmod__(self, other: VectorLike) -> tuple[Vector, Vector]:
        """Of integers that are not negative."""
        return self._with("udiv", other), self._with("urem", other)

    def __and__(self, other: VectorLike) -> Vector:
        return self._with("and_", other)

    def __or__(self, other: VectorLike) -> Vector:
        return self._with("or_", other)

    def __invert__(self) -> Vector:
        return self._with("xor", -1)

    def __lshift__(self, other: VectorLike) -> Vector:
        return self._with("shl", other)

    def __rshift__(self, other: VectorLike) -> Vector:
        return self._with("ashr", other)

    def compare(self, sign: str, other: VectorLike) -> Vector:
        """As in C, only `!=` holds of a NaN."""
        ordering = "fcmp_unordered" if sign == "!=" else "fcmp_ordered"
        instruction = ordering if self.floating else "icmp_signed"
        return self._emit(instruction, sign, self.raw, self.like(other).raw)

    def __lt__(self, other: VectorLike) -> Vector:
        return self.compare("<", other)

    def __gt__(self, other: VectorLike) -> Vector:
        return self.compare(">", other)

    def is_nan(self) -> Vector:
        return self.compare("!=", self)

    def select(self, chosen: VectorLike, other: VectorLike) -> Vector:
        model = chosen if isinstance(chosen, Vector) else other
        assert isinstance(model, Vector)
        return self._emit("select", self.raw, model.like(chosen).raw, model.like(other).raw)

    def at_most(self, bound: VectorLike) -> Vector:
        """A NaN stays one."""
        return (self > bound).select(bound, self)

    def at_least(self, bound: VectorLike) -> Vector:
        return (self < bound).select(bound, self)

    def intrinsic(self, name: str, *others: VectorLike) -> Vector:
        suffix = f"v{self.width}" * bool(self.width) + self.element.intrinsic_name
        operands = [self.raw, *(self.like(other).raw for other in others)]
        raw = call(self.builder, f"llvm.{name}.{suffix}", self.raw.type, *operands)
        return Vector(self.builder, raw)

    def times_plus(self, factor: VectorLike, addend: VectorLike) -> Vector:
        """Rounded once, where the processor has such an instruction."""
        return self.intrinsic("fmuladd", factor, addend)

    def _shaped(self, element: Type) -> Type:
        return ir.VectorType(element, self.width) if self.width else element

    def to(self, element: Type) -> Vector:
        """The same number in another type."""
        if element == self.element:
            return self
        if element is TRUTH:
            return self.compare("!=", 0)
        wider, truth = bits_of(element) > bits_of(self.element), self.element is TRUTH
        if element in _FLOAT_BITS:
            from_float = "fpext" if wider else "fptrunc"
            instruction = from_float if self.floating else "uitofp" if truth else "sitofp"
        else:
            instruction = "fptosi" if self.floating else "zext" if wider else "trunc"
        return self._emit(instruction, self.raw, self._shaped(element))

    def bits_as(self, element: Type) -> Vector:
        return self._emit("bitcast", self.raw, self._shaped(element))

    def any(self) -> Vector:
        return self._emit("bitcast", self.raw, ir.IntType(self.width)).to(TRUTH)

    def lane(self, index: Vector | int) -> Vector:
        position = index.raw if isinstance(index, Vector) else WORD(index)
        return self._emit("extract_element", self.raw, position)

    def with_lane(self, index: Vector | int, scalar: Vector) -> Vector:
        position = index.raw if isinstance(index, Vector) else WORD(index)
        return self._emit("insert_element", self.raw, scalar.raw, position)

    def lanes(self, indices: Sequence[int], beyond: float = 0) -> Vector:
        """Those lanes, in that order. An index equal to the width picks `beyond`."""
        order = ir.VectorType(INT, len(indices))(list(indices))
        return self._emit("shuffle_vector", self.raw, self.like(beyond).raw, order)

    def spread(self, width: int) -> Vector:
        """A scalar, or a vector's first lane, in every lane."""
        one = self if self.width else constant(self.builder, 0, self.element, 1).with_lane(0, self)
        return one if one.width == width == 1 else one.lanes([0] * width)

    def padded(self, width: int, filling: float) -> Vector:
        indices = [min(index, self.width) for index in range(width)]
        return self if width == self.width else self.lanes(indices, filling)
