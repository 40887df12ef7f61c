"""A kernel's function: its arguments, variables and control flow.

It is `void(int64 begin, int64 end, void* words)`, which PyTorch's thread pool can call as it is.
The 8-byte words are what changes with each call, followed by what the plan has fixed.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

from bngraph.backends.cpu.jit import ENTRY
from bngraph.backends.cpu.memory import STORED_AS, Address
from bngraph.backends.cpu.values import DOUBLE, POINTER, TRUTH, VOID, WORD, Type, Vector, constant


class Register:
    def __init__(self, function: "LlvmFunction", first: Vector) -> None:
        self.builder, self.slot = function.builder, function.entry.alloca(first.raw.type)
        self.set(first)

    def get(self) -> Vector:
        return Vector(self.builder, self.builder.load(self.slot))

    def set(self, value: Vector) -> None:
        self.builder.store(value.raw, self.slot)


class LlvmFunction:
    def __init__(self, arguments: Sequence[Hashable]) -> None:
        """`arguments` are the keys of the first words. Any other key gets the next free word."""
        self.raw = ir.Function(ir.Module(), ir.FunctionType(VOID, [WORD, WORD, POINTER]), ENTRY)
        self.raw.attributes.add("nounwind")
        self.entry, self.builder = (ir.IRBuilder(self.raw.append_basic_block()) for _ in range(2))
        self.begin, self.end = (Vector(self.builder, each) for each in self.raw.args[:2])
        self.keys = list(arguments)
        self._words: dict[Hashable, Any] = {}

    def finish(self) -> str:
        self.builder.fence("seq_cst")  # streamed stores are weakly ordered
        self.builder.ret_void()
        self.entry.branch(self.raw.blocks[1])
        return str(self.raw.module)

    def _word(self, key: Hashable, kind: Type) -> Any:
        if key not in self._words:
            if key not in self.keys:
                self.keys.append(key)
            at = self.entry.gep(self.raw.args[2], [WORD(self.keys.index(key))], source_etype=WORD)
            self._words[key] = self.entry.load(at, align=1, typ=kind)
        return self._words[key]

    def word(self, *key: Hashable) -> Vector:
        return Vector(self.builder, self._word(key, WORD))

    def number(self, *key: Hashable) -> Vector:
        return Vector(self.builder, self._word(key, DOUBLE))

    def array(self, name: str, dtype: str) -> Address:
        return Address(self.builder, self._word(("given", name), POINTER), dtype)

    def constant(self, number: float, element: Type = WORD, width: int = 0) -> Vector:
        return constant(self.builder, number, element, width)

    def scratch(self, dtype: str, count: int) -> Address:
        slot = self.entry.alloca(ir.ArrayType(STORED_AS[dtype], count))
        slot.align, slot.type = 64, POINTER
        return Address(self.builder, slot, dtype)

    @contextmanager
    def when(self, condition: Vector) -> Iterator[None]:
        with self.builder.if_then(condition.to(TRUTH).raw):
            yield

    @contextmanager
    def loop(
        self,
        start: Vector | int,
        stop: Vector | int,
        step: Vector | int = 1,
        going: Callable[[], Vector] | None = None,
    ) -> Iterator[Vector]:
        """Counts up. It also ends after a round that leaves `going` false."""
        builder, first = self.builder, self.begin.like(start)
        before, body, after = builder.block, *(builder.append_basic_block() for _ in range(2))
        builder.cbranch((first < stop).raw, body, after)
        builder.position_at_end(body)
        index = Vector(builder, builder.phi(WORD))
        index.raw.add_incoming(first.raw, before)
        yield index
        following = index + step
        again = (following < stop) & going() if going else following < stop
        index.raw.add_incoming(following.raw, builder.block)
        builder.cbranch(again.raw, body, after)
        builder.position_at_end(after)

    def vectors(
        self, start: Vector, stop: Vector, widths: Sequence[int]
    ) -> Iterator[tuple[Vector, int]]:
        """One loop for each width, each taking what the wider ones left. None passes `stop`."""
        for width in widths:
            end = stop - ((stop - start) & (width - 1)) if width > 1 else stop
            with self.loop(start, end, width) as index:
                yield index, width
            start = end

    def gap(self) -> Callable[[], Any]:
        """Leaves room here. The result is a context in which to write the code that fills it."""
        builder = self.builder
        opening, closing = builder.block, builder.append_basic_block()
        builder.position_at_end(closing)

        @contextmanager
        def filling() -> Iterator[None]:
            later = builder.block
            builder.position_at_end(opening)
            yield
            builder.branch(closing)
            builder.position_at_end(later)

        return filling
