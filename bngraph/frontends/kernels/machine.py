"""What a kernel's statements ask of whatever runs them, and the values that they pass around."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, NoReturn

from bngraph.frontends.traces import Site
from bngraph.graph.primitives import PRIMITIVES

# A length is an integer, or a traced size.
TileShape = tuple[Any, ...]
# Takes a loop's index and the values that it carries, and gives those for the next round.
LoopBody = Callable[["Tile", list["Tile"]], list["Tile"]]

BITWISE = {"and": "bitwise_and", "or": "bitwise_or", "not": "invert", "ne": "bitwise_xor"}
# The operations that give an integer for integers.
_CLOSED = {
    "add", "sub", "mul", "neg", "abs", "maximum", "minimum", "clip", "where", "quotient",
    "remainder", "left_shift", "right_shift", *BITWISE.values(),
}  # fmt: skip
_KINDS = (
    "bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64", "bfloat16",
    "float16", "float32", "float64",
)  # fmt: skip


class KernelError(Exception):
    """The kernel's compiler would refuse it, or one of its assertions fails."""


def _operator(op: str, *, swapped: bool = False) -> Callable[["Tile", Any], "Tile"]:
    return lambda block, other: block.machine.apply(op, *(block, other)[:: -1 if swapped else 1])


@dataclass(frozen=True, eq=False)
class Tile:
    """A value at run time: a block, or with no dimensions a scalar.

    A pointer has a `memory`, and its data counts elements of that.
    """

    machine: "Machine"
    data: Any
    shape: TileShape
    kind: str
    memory: Any = None

    @property
    def is_float(self) -> bool:
        return "float" in self.kind

    __add__, __radd__ = _operator("add"), _operator("add", swapped=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swapped=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swapped=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swapped=True)
    __gt__, __lt__ = _operator("gt"), _operator("gt", swapped=True)
    __ge__, __le__ = _operator("ge"), _operator("ge", swapped=True)
    __and__, __or__ = _operator("and"), _operator("or")


def is_one(length: Any) -> bool:
    """Asks nothing of a traced size."""
    return isinstance(length, int) and length == 1


def common_shape(shapes: Sequence[TileShape]) -> TileShape:
    lengths = []
    for column in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        first, *others = [length for length in column if not is_one(length)] or [1]
        if not all(other is first or other == first for other in others):
            raise KernelError(f"blocks of the shapes {' and '.join(map(str, shapes))} do not fit")
        lengths.append(first)
    return tuple(reversed(lengths))


class Machine(ABC):
    """Operations are the graph's primitives, and a few more on integers: see `_CLOSED`."""

    # The statement that is running.
    site: Site | None = None

    def block(self, value: Any) -> Tile:
        if isinstance(value, Tile):
            return value
        kind = "bool" if isinstance(value, bool) else "float32"
        if self.is_integer(value) and kind != "bool":
            wide = isinstance(value, int) and not -(2**31) <= value < 2**31
            kind = ("uint32" if 0 < value < 2**32 else "int64") if wide else "int32"
        return Tile(self, self._constant(value, kind), (), kind)

    def is_integer(self, value: Any) -> bool:
        return isinstance(value, Integral)

    def observe_dtypes(self) -> None:  # noqa: B027
        """The kernel is about to decide something by a dtype."""

    def apply(self, op: str, *operands: Any) -> Tile:
        blocks = list(map(self.block, operands))
        shape = common_shape([each.shape for each in blocks])
        values = blocks[op == "where" :]
        kind = max((each.kind for each in values), key=_KINDS.index)
        if op in BITWISE and op != "ne" and kind != "bool":
            op = BITWISE[op]
        if op in PRIMITIVES and PRIMITIVES[op].boolean:
            kind = "bool"
        elif op not in _CLOSED and "float" not in kind:
            kind = "float32"
        elif kind == "bool" and op in ("add", "sub", "neg"):
            kind = "int32"
        return Tile(self, self._compute(op, blocks, shape, kind), shape, kind, self._at(op, values))

    def _at(self, op: str, operands: Sequence[Tile]) -> Any:
        pointers = [each.memory for each in operands if each.memory is not None]
        if not pointers:
            return None
        moves = len(pointers) == 1 and (op == "add" or (op == "sub" and operands[0].memory))
        if not moves and not (op == "where" and pointers[0] is pointers[-1]):
            self.refuse("a pointer is used as a number")
        return pointers[0]

    def expanded(self, block: Tile, axis: int) -> Tile:
        shape = (*block.shape[:axis], 1, *block.shape[axis:])
        return replace(
            block,
            data=self._moved(block, [*range(axis), None, *range(axis, len(block.shape))]),
            shape=shape,
        )

    def permuted(self, block: Tile, order: Sequence[int]) -> Tile:
        shape = tuple(block.shape[axis] for axis in order)
        return replace(block, data=self._moved(block, order), shape=shape)

    def broadcast(self, value: Any, shape: TileShape) -> Tile:
        block = self.block(value)
        while len(block.shape) < len(shape):
            block = self.expanded(block, 0)
        return replace(block, shape=common_shape([block.shape, shape]))

    @abstractmethod
    def refuse(self, reason: str) -> NoReturn:
        """The kernel may be fine, but this machine cannot run it."""

    @abstractmethod
    def _constant(self, value: Any, kind: str) -> Any: ...

    @abstractmethod
    def _compute(self, op: str, operands: Sequence[Tile], shape: TileShape, kind: str) -> Any: ...

    @abstractmethod
    def _moved(self, block: Tile, order: Sequence[int | None]) -> Any:
        """The data with its dimensions in this order. `None` is a new one."""

    @abstractmethod
    def cast(self, block: Tile, kind: str) -> Tile: ...

    @abstractmethod
    def lanes(self, length: Any) -> Tile:
        """The integers from 0 up to `length`."""

    @abstractmethod
    def program(self, axis: int) -> Tile: ...

    @abstractmethod
    def programs(self, axis: int) -> Tile: ...

    @abstractmethod
    def reduce(self, op: str, block: Tile, axis: int) -> Tile: ...

    @abstractmethod
    def on_numbers(self, name: str, function: Callable[..., Any], *blocks: Tile) -> Tile:
        """A NumPy function of arrays whose first dimension counts programs. It ends a proof."""

    @abstractmethod
    def load(self, pointer: Tile, mask: Tile, other: Tile | None) -> Tile: ...

    @abstractmethod
    def store(self, pointer: Tile, value: Tile, mask: Tile) -> None: ...

    @abstractmethod
    def atomic(self, op: str, pointer: Tile, mask: Tile, *operands: Tile) -> Tile:
        """Gives what the cells held before."""

    @abstractmethod
    def truth(self, condition: Tile) -> bool | None:
        """`None` if it holds for some programs or sizes only, so that both ways must be taken."""

    def assuming(self, condition: Tile) -> AbstractContextManager[None]:
        """Only a machine whose `truth` can be `None` is asked."""
        raise NotImplementedError

    @abstractmethod
    def loop(
        self, start: Tile, stop: Tile, step: Tile, body: LoopBody, carried: list[Tile]
    ) -> list[Tile]: ...
