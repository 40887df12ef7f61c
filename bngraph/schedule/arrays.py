"""How a program's arrays lie in memory, in terms of the rule's axes."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

from bngraph.graph.patterns import Pattern, is_run
from bngraph.schedule.groups import Group, Schedule
from bngraph.schedule.program import Program

# An axis, and the position within it if it is a run.
StridedDim: TypeAlias = tuple[str, int]
Lengths: TypeAlias = Mapping[str, tuple[int, ...]]

FLOATS = ("float16", "bfloat16", "float32", "float64")
LABELS = ("int32", "int64")
ITEM_BYTES = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8, "bool": 1, "uint8": 1}
ITEM_BYTES |= {"int32": 4, "int64": 8}
VECTOR_BYTES = 16


class Form(NamedTuple):
    """All of an array but its address. Strides count elements, and may be zero or negative."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str


@dataclass(frozen=True)
class Storage:
    """One array. With `packing` above 1 it is boolean, and each byte holds that many elements."""

    dtype: str
    strides: Mapping[StridedDim, int]
    # The largest power of two, up to 16, that divides its address.
    alignment: int = VECTOR_BYTES
    packing: int = 1

    @property
    def item_bytes(self) -> int:
        return ITEM_BYTES[self.dtype]

    def elements(self, lengths: Lengths) -> int:
        """How many distinct elements it has."""
        count = 1
        for (axis, i), stride in self.strides.items():
            count *= lengths[axis][i] if stride else min(lengths[axis][i], 1)
        return count

    def nbytes(self, lengths: Lengths) -> int:
        return -(-self.elements(lengths) * self.item_bytes // self.packing)


@dataclass(frozen=True, eq=False)
class Call:
    """A program at known shapes. A given value with no entry in `storage` is a Python number."""

    program: Program
    lengths: Lengths
    storage: Mapping[str, Storage]
    # The forms of the results that are to be allocated.
    forms: Mapping[str, Form]
    # The widest dtype among the full-size inputs, which decides that of the arithmetic.
    dtype: str
    # Boolean results that a back end may store as bits.
    packable: frozenset[str] = frozenset()
    # The axes that the rule takes apart, for a back end that gains by doing the same.
    short_axes: tuple[str, ...] = ()

    def unpacked(self) -> "Call":
        return replace(self, storage={n: replace(a, packing=1) for n, a in self.storage.items()})

    def packed_as(self, packed: Mapping[str, Storage]) -> "Call":
        """For a runner that takes over from another, and must store the same results as bits."""
        return replace(self, storage={**self.storage, **packed}, packable=frozenset())


def dims_of(axes: Sequence[str], lengths: Lengths) -> list[StridedDim]:
    return [(axis, i) for axis in axes for i in range(len(lengths[axis]))]


def dimensions_of(pattern: Pattern, lengths: Lengths) -> list[list[StridedDim]]:
    """For each dimension of an array, the dims that it holds, outermost first."""
    held: list[list[StridedDim]] = []
    for item in pattern.items:
        if item and is_run(item[0]):
            held += [[(item[0], i)] for i in range(len(lengths[item[0]]))]
        else:
            held.append([(axis, 0) for axis in item])
    return held


def storage_of(form: Form, pattern: Pattern, lengths: Lengths, address: int = 0) -> Storage:
    strides = {}
    for dims, stride in zip(dimensions_of(pattern, lengths), form.strides, strict=True):
        for axis, i in reversed(dims):
            strides[axis, i] = stride
            stride *= lengths[axis][i]
    return Storage(form.dtype, strides, math.gcd(address, VECTOR_BYTES))


def stretched(form: Form, shape: tuple[int, ...]) -> Form:
    """The view that NumPy's broadcasting to `shape` gives."""
    missing = len(shape) - len(form.shape)
    own = zip(form.shape, form.strides, shape[missing:], strict=True)
    return Form(shape, (0,) * missing + tuple(s if n == to else 0 for n, s, to in own), form.dtype)


def promoted(dtypes: Collection[str]) -> str:
    widest = max(dtypes, key=FLOATS.index)
    return "float32" if widest == "bfloat16" and "float16" in dtypes else widest


def dense_strides(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    """The strides of a gapless array whose dimensions lie in `order`, outermost first."""
    strides, step = [0] * len(shape), 1
    for position in reversed(order):
        strides[position] = step
        step *= max(shape[position], 1)
    return tuple(strides)


def contiguous(shape: Sequence[int], dtype: str) -> Form:
    return Form(tuple(shape), dense_strides(shape, range(len(shape))), dtype)


def dense_like(model: Storage, pattern: Pattern, lengths: Lengths, dtype: str) -> Form:
    """A gapless form that keeps the order in memory of `model`, as far as they share axes."""
    held = dimensions_of(pattern, lengths)
    shape = [math.prod(lengths[axis][i] for axis, i in dims) for dims in held]
    steps = [abs(model.strides.get(dims[-1], 0)) if dims else 0 for dims in held]
    # Dimensions that the model does not order stay where they are.
    ordered = [position for position, step in enumerate(steps) if step]
    outermost_first = iter(sorted(ordered, key=lambda at: (-steps[at], shape[at] == 1)))
    order = [next(outermost_first) if step else at for at, step in enumerate(steps)]
    return Form(tuple(shape), dense_strides(shape, order), dtype)


def dense_storage(dims: Sequence[StridedDim], lengths: Lengths, dtype: str) -> Storage:
    form = contiguous([lengths[axis][i] for axis, i in dims], dtype)
    return Storage(dtype, dict(zip(dims, form.strides, strict=True)))


def temporaries_of(
    group: Group, schedule: Schedule, storage: Mapping[str, Storage], lengths: Lengths
) -> dict[str, Storage]:
    """Those that the group writes. They lie in the order of its largest array."""
    arrays = [storage[name] for name in group.loads.values() if name in storage]
    lead = max(arrays, key=lambda a: a.elements(lengths), default=Storage("bool", {}))
    placed = {}
    for store in group.element_stores + group.cell_stores:
        if store.name in schedule.temporaries:
            dims = dims_of(sorted(store.axes), lengths)
            dims.sort(key=lambda dim: -abs(lead.strides.get(dim, 0)))
            placed[store.name] = dense_storage(dims, lengths, "float64")
    return placed
