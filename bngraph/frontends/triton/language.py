"""What the functions of `triton.language` mean. Any that is not here is run from its source."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import triton.language as tl

from bngraph.frontends.kernels.interpreter import Span
from bngraph.frontends.kernels.machine import KernelError, Machine, Tile, common_shape, is_one
from bngraph.frontends.kernels.mathematics import FUNCTIONS

_LARGEST_BLOCK = 1 << 20
_ATOMICS = {
    "add": "add", "max": "maximum", "min": "minimum", "xchg": "swap", "and": "bitwise_and",
    "or": "bitwise_or", "xor": "bitwise_xor",
}  # fmt: skip
# They tell the compiler something, or print.
_HINTS = (
    "multiple_of", "max_contiguous", "max_constancy", "assume", "debug_barrier", "static_print",
    "device_print", "device_assert", "print", "_promote_bfloat16_to_float32",
)  # fmt: skip


class BlockPointer(NamedTuple):
    base: Tile
    shape: tuple[Tile, ...]
    strides: tuple[Tile, ...]
    offsets: tuple[Tile, ...]
    block_shape: tuple[Any, ...]


def kind_of(dtype: Any) -> str:
    name = str(dtype.codegen_name())
    return "bool" if name == "int1" else "float16" if name.startswith("float8") else name


def dtype_named(kind: str) -> Any:
    return tl.int1 if kind == "bool" else getattr(tl, kind)


def _listed(items: Sequence[Any]) -> tuple[Any, ...]:
    """Of `f(x, 2, 3)` or `f(x, (2, 3))`."""
    return tuple(items[0] if len(items) == 1 and isinstance(items[0], tuple) else items)


def _axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise KernelError(f"there is no axis {axis} among {rank}")
    return axis % rank


def _span(*bounds: Any, unrolled: bool = False, step: Any = 1, **_: Any) -> Span:
    start, stop, *steps = (0, *bounds) if len(bounds) == 1 else bounds
    return Span(start, stop, steps[0] if steps else step, unrolled)


class Language:
    """A public method is the function of that name, with Triton's names for its parameters."""

    def __init__(self, machine: Machine, call: Callable[..., Any]) -> None:
        self._machine, self._call = machine, call

    def function_named(self, name: str) -> Callable[..., Any] | None:
        if name in ("range", "static_range"):
            return functools.partial(_span, unrolled=name == "static_range")
        if name in _HINTS:
            return lambda first=None, *_, **__: first
        if (op := _ATOMICS.get(name.removeprefix("atomic_"))) and name.startswith("atomic_"):
            return functools.partial(self._atomic, op)
        if own := getattr(self, name, None):
            return own  # type: ignore[no-any-return]
        if found := FUNCTIONS.get(name.removeprefix("fast_").removesuffix("_rn")) or FUNCTIONS.get(
            name.removeprefix("fast_").removesuffix("f")
        ):
            return functools.partial(self._mathematics, found)
        return None

    def _mathematics(self, function: Callable[..., Tile], *given: Any, **named: Any) -> Tile:
        operands = [
            *given,
            *(named[name] for name in ("x", "y", "z", "min", "max") if name in named),
        ]
        return function(
            *map(self._machine.block, operands[: function.__code__.co_argcount or None])
        )

    def program_id(self, axis: int) -> Tile:
        return self._machine.program(_axis(axis, 3))

    def num_programs(self, axis: int) -> Tile:
        return self._machine.programs(_axis(axis, 3))

    def arange(self, start: Any, end: Any) -> Tile:
        if isinstance(start, Tile) or isinstance(end, Tile):
            raise KernelError("the bounds of `arange` must be constexpr")
        length = end - start
        if isinstance(length, int) and (
            length.bit_count() != 1 or not 0 < length <= _LARGEST_BLOCK
        ):
            raise KernelError(f"a block's length must be a power of 2 up to 2**20, not {length}")
        return self._machine.apply("add", self._machine.lanes(length), start)

    def full(self, shape: Any, value: Any, dtype: Any) -> Tile:
        return self._machine.broadcast(self.cast(value, dtype), tuple(shape))

    def to_tensor(self, x: Any) -> Tile:
        return self._machine.block(x)

    def constexpr(self, value: Any) -> Any:
        return value

    def static_assert(self, cond: Any, msg: str = "") -> None:
        if not isinstance(cond, Tile) and not cond:
            raise KernelError(f"a static assertion fails: {msg}")

    def cast(
        self, input: Any, dtype: Any, fp_downcast_rounding: Any = None, bitcast: bool = False
    ) -> Tile:
        block = self._machine.block(input)
        if dtype.is_ptr() and block.memory and kind_of(dtype.element_ty) == block.memory.kind:
            return block
        if dtype.is_ptr() or block.memory:
            self._machine.refuse("a pointer is cast")
        if bitcast and (kind := kind_of(dtype)) != block.kind:
            block = self._machine.on_numbers(
                "a bit cast", lambda a: a.astype(block.kind).view(kind), block
            )
        return self._machine.cast(block, kind_of(dtype))

    to = cast

    def where(self, condition: Any, x: Any, y: Any) -> Tile:
        return self._machine.apply(
            "where", self._machine.cast(self.to_tensor(condition), "bool"), x, y
        )

    def cdiv(self, x: Any, div: Any) -> Any:
        above = x + div - 1
        return (
            self._machine.apply("quotient", above, div) if isinstance(above, Tile) else above // div
        )

    def umulhi(self, x: Any, y: Any) -> Tile:
        high = lambda a, b: ((a.astype(np.uint64) * b.astype(np.uint64)) >> 32).astype(a.dtype)  # noqa: E731
        return self._machine.on_numbers("`umulhi`", high, *self.broadcast(x, y))

    def broadcast(self, *values: Any) -> tuple[Tile, ...]:
        shape = common_shape([self._machine.block(each).shape for each in values])
        return tuple(self._machine.broadcast(each, shape) for each in values)

    def broadcast_to(self, input: Any, *shape: Any) -> Tile:
        return self._machine.broadcast(input, _listed(shape))

    def expand_dims(self, input: Any, axis: Any) -> Tile:
        block, axes = self._machine.block(input), _listed([axis])
        for each in sorted(_axis(n, len(block.shape) + len(axes)) for n in axes):
            block = self._machine.expanded(block, each)
        return block

    def trans(self, input: Tile, *dims: Any) -> Tile:
        rank = len(input.shape)
        return self._machine.permuted(
            input, _listed(dims) or [*range(rank - 2), rank - 1, rank - 2]
        )

    permute = trans

    def reshape(self, input: Tile, *shape: Any, can_reorder: bool = False) -> Tile:
        wanted = _listed(shape)
        if len(wanted) == len(input.shape) and all(map(lambda a, b: a is b, wanted, input.shape)):
            return input
        return self._machine.on_numbers("`reshape`", lambda a: a.reshape(len(a), *wanted), input)

    view = reshape

    def join(self, a: Any, b: Any) -> Tile:
        return self._machine.on_numbers(
            "`join`", lambda *two: np.stack(two, -1), *self.broadcast(a, b)
        )

    def cat(self, input: Tile, other: Tile, can_reorder: bool = False, dim: int = 0) -> Tile:
        axis = _axis(dim, len(input.shape)) + 1
        return self._machine.on_numbers(
            "`cat`", lambda *two: np.concatenate(two, axis), input, other
        )

    def split(self, a: Tile) -> tuple[Tile, ...]:
        return tuple(self._taken(a, position, len(a.shape) - 1) for position in (0, 1))

    def _taken(self, block: Tile, index: Any, axis: int) -> Tile:
        return self._machine.on_numbers(
            "a part of a block", lambda a: a.take(index, axis + 1), block
        )

    def _along(self, name: str, function: Any, block: Tile, axis: int | None) -> Tile:
        position = _axis(-1 if axis is None else axis, len(block.shape)) + 1
        return self._machine.on_numbers(f"`{name}`", lambda a: function(a, position), block)

    def flip(self, x: Tile, dim: int | None = None) -> Tile:
        return self._along("flip", np.flip, x, dim)

    def _running(
        self, name: str, input: Tile, axis: int = 0, reverse: bool = False, dtype: Any = None
    ) -> Tile:
        found = self._along(
            name, getattr(np, name), self.flip(input, axis) if reverse else input, axis
        )
        return self.flip(found, axis) if reverse else found

    cumsum = functools.partialmethod(_running, "cumsum")
    cumprod = functools.partialmethod(_running, "cumprod")

    def sort(self, x: Tile, dim: int | None = None, descending: bool = False) -> Tile:
        ordered = self._along("sort", np.sort, x, dim)
        return self.flip(ordered, dim) if descending else ordered

    def gather(self, src: Tile, index: Tile, axis: int) -> Tile:
        take = functools.partial(np.take_along_axis, axis=_axis(axis, len(src.shape)) + 1)
        return self._machine.on_numbers("`gather`", take, src, index)

    def _reduced(
        self, fold: Callable[[Tile, int], Tile], block: Tile, axis: int | None, keep: bool
    ) -> Tile:
        axes = range(len(block.shape)) if axis is None else [_axis(axis, len(block.shape))]
        for each in reversed(axes):
            block = fold(block, each)
        return self.expand_dims(block, tuple(axes)) if keep else block

    def sum(
        self, input: Any, axis: int | None = None, keep_dims: bool = False, dtype: Any = None
    ) -> Tile:
        block = self.cast(input, dtype) if dtype else self._machine.block(input)
        return self._reduced(functools.partial(self._machine.reduce, "sum"), block, axis, keep_dims)

    def _extreme(
        self, op: str, input: Tile, axis: int | None = None, return_indices: bool = False,
        return_indices_tie_break_left: bool = True, keep_dims: bool = False,
    ) -> Any:  # fmt: skip
        found = self._reduced(functools.partial(self._machine.reduce, op), input, axis, keep_dims)
        if not return_indices:
            return found
        search = functools.partial(self._along, f"arg{op}", getattr(np, f"arg{op}"))
        return found, self._machine.cast(self._reduced(search, input, axis, keep_dims), "int32")

    max = functools.partialmethod(_extreme, "max")
    min = functools.partialmethod(_extreme, "min")

    def argmax(
        self, input: Tile, axis: int, tie_break_left: bool = True, keep_dims: bool = False
    ) -> Any:
        return self._extreme("max", input, axis, True, keep_dims=keep_dims)[1]

    def argmin(
        self, input: Tile, axis: int, tie_break_left: bool = True, keep_dims: bool = False
    ) -> Any:
        return self._extreme("min", input, axis, True, keep_dims=keep_dims)[1]

    def _combined(
        self, function: Any, left: Sequence[Tile], right: Sequence[Tile]
    ) -> tuple[Tile, ...]:
        found = self._call(function, [*left, *right], {})
        return self.broadcast(*_listed([found]), left[0])[:-1]

    def reduce(self, input: Any, axis: int | None, combine_fn: Any, keep_dims: bool = False) -> Any:
        blocks = self.broadcast(*_listed([input]))
        axes = range(len(blocks[0].shape)) if axis is None else [_axis(axis, len(blocks[0].shape))]
        for each in reversed(axes):
            while not is_one(length := blocks[0].shape[each]):
                halves = (
                    [self._taken(b, np.arange(n, length, 2), each) for b in blocks] for n in (0, 1)
                )
                blocks = self._combined(combine_fn, *halves)
            blocks = blocks if keep_dims else tuple(self._taken(b, 0, each) for b in blocks)
        return blocks if isinstance(input, tuple) else blocks[0]

    def associative_scan(
        self, input: Any, axis: int, combine_fn: Any, reverse: bool = False
    ) -> Any:
        blocks = self.broadcast(*_listed([input]))
        axis, rank = _axis(axis, len(blocks[0].shape)), len(blocks[0].shape)
        blocks, length = (
            tuple(self.flip(b, axis) if reverse else b for b in blocks),
            blocks[0].shape[axis],
        )
        lanes = self.expand_dims(self.arange(0, length), tuple(range(1, rank - axis)))
        for distance in itertools.takewhile(
            lambda n: n < length, (2**n for n in itertools.count())
        ):
            earlier = [self._taken(b, np.arange(length) - distance, axis) for b in blocks]
            pairs = zip(self._combined(combine_fn, earlier, blocks), blocks, strict=True)
            blocks = tuple(self.where(lanes >= distance, *pair) for pair in pairs)
        blocks = tuple(self.flip(b, axis) if reverse else b for b in blocks)
        return blocks if isinstance(input, tuple) else blocks[0]

    def dot(self, input: Tile, other: Tile, acc: Any = None, *_: Any, **__: Any) -> Tile:
        products = self.expand_dims(input, -1) * self.expand_dims(other, -3)
        total = self.sum(
            self._machine.cast(products, "float32") if products.is_float else products, -2
        )
        return total if acc is None else acc + total

    def make_block_ptr(
        self, base: Tile, shape: Any, strides: Any, offsets: Any, block_shape: Any, order: Any
    ) -> BlockPointer:
        parts = (
            tuple(map(self._machine.block, _listed([each]))) for each in (shape, strides, offsets)
        )
        return BlockPointer._make([base, *parts, _listed([block_shape])])

    def advance(self, base: BlockPointer, offsets: Any) -> BlockPointer:
        pairs = zip(base.offsets, _listed([offsets]), strict=True)
        return base._replace(offsets=tuple(start + step for start, step in pairs))

    def _addressed(self, pointer: Any, mask: Any, checked: Any, *values: Any) -> tuple[Tile, ...]:
        """The pointer, the mask and the values, all of one shape."""
        live = self._machine.cast(self._machine.block(True if mask is None else mask), "bool")
        if isinstance(window := pointer, BlockPointer):
            pointer, rank = window.base, len(window.shape)
            for axis, length in enumerate(window.block_shape):
                lanes = self.expand_dims(self.arange(0, length), tuple(range(1, rank - axis)))
                index = window.offsets[axis] + lanes
                pointer += index * window.strides[axis]
                if axis in _listed([checked]):
                    live &= (index >= 0) & (index < window.shape[axis])
        if not isinstance(pointer, Tile) or pointer.memory is None:
            raise KernelError("an address is not a pointer")
        kind = pointer.memory.kind
        stored = (self._machine.cast(self._machine.block(each), kind) for each in values)
        return self.broadcast(pointer, live, *stored)

    def load(
        self, pointer: Any, mask: Any = None, other: Any = None, boundary_check: Any = (),
        padding_option: str = "", *_: Any, **__: Any,
    ) -> Tile:  # fmt: skip
        other = {"zero": 0, "nan": math.nan}.get(padding_option, other)
        at, live, *others = self._addressed(
            pointer, mask, boundary_check, *[other] * (other is not None)
        )
        return self._machine.load(at, live, others[0] if others else None)

    def store(
        self,
        pointer: Any,
        value: Any,
        mask: Any = None,
        boundary_check: Any = (),
        *_: Any,
        **__: Any,
    ) -> None:
        at, live, stored = self._addressed(pointer, mask, boundary_check, value)
        self._machine.store(at, stored, live)

    def _atomic(
        self, op: str, pointer: Any, val: Any, mask: Any = None, *_: Any, **__: Any
    ) -> Tile:
        return self._machine.atomic(op, *self._addressed(pointer, mask, (), val))

    def atomic_cas(self, pointer: Any, cmp: Any, val: Any, *_: Any, **__: Any) -> Tile:
        return self._machine.atomic(
            "compare and swap", *self._addressed(pointer, None, (), cmp, val)
        )
