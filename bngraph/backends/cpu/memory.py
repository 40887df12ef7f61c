"""Addresses, and the loads and stores of each dtype."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from llvmlite import ir

from bngraph.backends.cpu.values import (
    BYTE,
    DOUBLE,
    FLOAT,
    HALF,
    INT,
    SHORT,
    TRUTH,
    VOID,
    WORD,
    Type,
    Vector,
    call,
    constant,
)
from bngraph.schedule.arrays import ITEM_BYTES

STREAM_ALIGNMENT, LINE_BYTES = 16, 64
STORED_AS: dict[str, Type] = {
    "float16": HALF,
    "bfloat16": SHORT,
    "float32": FLOAT,
    "float64": DOUBLE,
    "bool": BYTE,
    "int32": INT,
    "int64": WORD,
}


class Address:
    """Of an element of one dtype. Adding to it counts elements."""

    def __init__(self, builder: Any, raw: Any, dtype: str) -> None:
        self.builder, self.raw, self.dtype = builder, raw, dtype
        self.element, self.item_bytes = STORED_AS[dtype], ITEM_BYTES[dtype]

    def __add__(self, elements: Vector | int) -> Address:
        index = elements.raw if isinstance(elements, Vector) else WORD(elements)
        moved = self.builder.gep(self.raw, [index], source_etype=self.element)
        return Address(self.builder, moved, self.dtype)

    def number(self) -> Vector:
        return Vector(self.builder, self.builder.ptrtoint(self.raw, WORD))

    def stored(self, width: int = 0) -> Vector:
        """What lies there, as it is stored."""
        kind = ir.VectorType(self.element, width) if width else self.element
        return Vector(self.builder, self.builder.load(self.raw, align=1, typ=kind))

    def load(self, width: int) -> Vector:
        return _decoded(self.stored(width), self.dtype)

    def gather(self, offsets: Sequence[Vector]) -> Vector:
        vector = constant(self.builder, 0, self.element, len(offsets))
        for lane, offset in enumerate(offsets):
            vector = vector.with_lane(lane, (self + offset).stored())
        return _decoded(vector, self.dtype)

    def store(self, value: Vector) -> None:
        self.builder.store(_encoded(value, self.dtype).raw, self.raw, align=1)

    def stream(self, value: Vector) -> None:
        """Stores past the caches. From `STREAM_ALIGNMENT` bytes up, it must be so aligned."""
        alignment = STREAM_ALIGNMENT if value.width * self.item_bytes >= STREAM_ALIGNMENT else 1
        store = self.builder.store(_encoded(value, self.dtype).raw, self.raw, align=alignment)
        store.set_metadata("nontemporal", self.builder.module.add_metadata([INT(1)]))

    def scatter(self, value: Vector, offsets: Sequence[Vector]) -> None:
        """Where lanes share an offset, the first one's value stays."""
        vector = _encoded(value, self.dtype)
        for lane, offset in reversed(list(enumerate(offsets))):
            self.builder.store(vector.lane(lane).raw, (self + offset).raw, align=1)

    def prefetch(self, cache: int) -> None:
        """Into the core's first or second cache. It never faults, whatever the address."""
        call(self.builder, "llvm.prefetch.p0", VOID, self.raw, INT(0), INT(4 - cache), INT(1))


def _decoded(stored: Vector, dtype: str) -> Vector:
    if dtype == "bfloat16":
        return (stored.to(INT) << 16).bits_as(FLOAT)
    return stored.to({"float16": FLOAT, "bool": TRUTH}.get(dtype, stored.element))


def _encoded(value: Vector, dtype: str) -> Vector:
    if dtype == "bfloat16":
        single = value.to(FLOAT)
        bits = single.bits_as(INT)
        to_nearest_even = bits + (bits >> 16 & 1) + 0x7FFF
        return (single.is_nan().select(-1, to_nearest_even) >> 16).to(SHORT)
    if dtype in ("float16", "bool"):
        value = value.to(FLOAT if dtype == "float16" else TRUTH)
    return value.to(STORED_AS[dtype])
