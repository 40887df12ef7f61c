"""A kernel's one parameter: a struct of 8-byte words, which carries every size and stride."""

import math
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

from bngraph.backends.cuda.expressions import CudaValue, Kind, Names, braces
from bngraph.backends.cuda.planner.geometry import Extent, Geometry
from bngraph.backends.cuda.planner.launch import PlannedLaunch
from bngraph.backends.cuda.planner.plan import Plan
from bngraph.backends.cuda.planner.tiling import WARP, folded_rows, parked_threads
from bngraph.graph.node import Node
from bngraph.schedule.arrays import Storage

_ELEMENTS = {
    "float16": "bn::half",
    "bfloat16": "bn::bfloat",
    "float32": "float",
    "float64": "double",
    "bool": "bn::Truth",
    "int32": "int",
    "int64": "long long",
}
_ACCESS = {
    "vector": "Vector<{}, VECTOR>",
    "scattered": "Scattered<{}, VECTOR>",
    "uniform": "Uniform<{}>",
}

_INDICES = ("fixed", "walked", "within")

# The pointer to the words of the grid barrier.
COUNTERS = "#counters"


@dataclass(frozen=True)
class Packing:
    """The struct starts with these arrays' addresses, then these numbers, then bytes that stay."""

    pointers: tuple[str, ...]
    numbers: tuple[str, ...]
    constant: bytes

    @property
    def head(self) -> struct.Struct:
        return struct.Struct(f"{len(self.pointers)}Q{len(self.numbers)}d")


def divisor_words(divisor: int) -> tuple[int, int]:
    """The multiplier and shift of Granlund and Montgomery's division by an invariant integer."""
    divisor = max(divisor, 1)
    shift = (divisor - 1).bit_length()
    return (((1 << shift) - divisor) << 32) // divisor + 1, shift


def large_divisor_words(divisor: int, bits: int) -> tuple[int, int]:
    """No extent has length 1, and one of length 0 divides nothing."""
    divisor = max(divisor, 2)
    shift = (divisor - 1).bit_length() - 1
    return -(-(1 << bits + shift) // divisor), shift


def element_kind(storage: Storage) -> Kind:
    return (
        "bool" if storage.dtype == "bool" else "double" if storage.dtype == "float64" else "float"
    )


# Works out one field of the struct for any launch of a kernel.
ArgumentRecipe: TypeAlias = Callable[[Plan, PlannedLaunch], bytes]


class Arguments:
    """Gains a field whenever the code generator asks for a value."""

    def __init__(self, plan: Plan, launch: PlannedLaunch) -> None:
        self.plan, self.launch = plan, launch
        self._names = Names()
        self._pointers: dict[str, tuple[str, str]] = {}
        self._numbers: dict[str, str] = {}
        self._constants: dict[str, tuple[str, ArgumentRecipe]] = {}
        self._sizes: dict[Node, str] = {}
        self._offsets: dict[tuple[int, ...], str] = {}
        self._definitions: list[str] = []
        self._constant("bn::Tiling", "tiling", lambda _, each: _words(_tiling_words(each)))

    def pointer(self, name: str, element: str = "", label: str = "") -> str:
        if name not in self._pointers:
            self._pointers[name] = element or self.element(name), self._names.new(label or name)
        return f"args.{self._pointers[name][1]}"

    def element(self, name: str) -> str:
        storage = self.plan.storage[name]
        return f"bn::Bits<{storage.packing}>" if storage.packing > 1 else _ELEMENTS[storage.dtype]

    def vector(self, name: str) -> str:
        """The type that holds one vector's worth of an array."""
        return "bn::" + _ACCESS[self.launch.geometry.access[name]].format(self.element(name))

    def number(self, name: str) -> CudaValue:
        if name not in self._numbers:
            self._numbers[name] = self._names.new(name)
        return CudaValue(f"args.{self._numbers[name]}", "double")

    def size(self, node: Node) -> CudaValue:
        if node not in self._sizes:
            name = self._names.new(self.launch.group.labels.get(node, "size"))
            self._sizes[node] = self._constant("double", name, partial(_size, node.attr))
        return CudaValue(self._sizes[node], "double")

    def reciprocal(self, size: Node) -> CudaValue:
        field = f"over_{self.size(size).text.removeprefix('args.')}"
        return CudaValue(
            self._constant("double", field, partial(_size, size.attr, power=-1)), "double"
        )

    def offsets(self, name: str) -> str:
        """A function from a place to the array's offset. Arrays with equal strides share one."""
        geometry = self.launch.geometry
        strides = tuple(extent.strides[name] for extent in geometry.extents)
        if strides not in self._offsets:
            own = self._offsets[strides] = f"Offsets{len(self._offsets)}"
            terms = [term for index in _INDICES for term in self._terms(own, name, index)]
            returned = [f"return {' + '.join(terms) or 0};"]
            function = braces("BN_INLINE Offset operator()(Place at) const", returned)
            self._definitions += braces(f"struct {own}", ["const Arguments& args;", *function], ";")
        return f"{self._offsets[strides]}{{args}}"

    def locator(self) -> list[str]:
        """`locate` turns the place that the tile gives a thread into the one that offsets take."""
        body = ["return at;"]
        if ragged := self.launch.geometry.ragged:
            length = self._constant("bn::u64", "run_length", _run_length)
            vectors = self._constant("bn::u64", "run_vectors", _run_vectors)
            by_run = self._constant("bn::LargeDivisor", "by_run", _by_run)
            body = [
                "const Index number = at.walked / VECTOR;",
                f"const Index runs = {by_run}.into(number);",
                f"const Place run = {{at.fixed, runs, 0, Offset({length})}};",
                f"const Offset start = {self.offsets(ragged.lead)}(run);",
                f"return run.vector(number - runs * Index({vectors}), start);",
            ]
        return braces("BN_INLINE Place locate(const Arguments& args, bn::Place<Form> at)", body)

    def _terms(self, owner: str, name: str, index: str) -> list[str]:
        terms, jumps = [], _jumps(self.launch.geometry, index, name)
        for at in reversed(range(len(jumps))):
            if jumps[at]:
                count = f"at.{index}"
                if at < len(jumps) - 1:
                    by = self._constant(
                        "bn::LargeDivisor", f"{index}{at}", partial(_by_inner, index, at)
                    )
                    count = f"{by}.into({count})"
                if jumps[at] != 1:
                    field, recipe = f"{owner.lower()}_{index}{at}", partial(_jump, index, name, at)
                    count += f" * Index({self._constant('bn::u64', field, recipe)})"
                terms.append(count)
        return terms

    def _constant(self, kind: str, field: str, recipe: ArgumentRecipe) -> str:
        self._constants[field] = kind, recipe
        return f"args.{field}"

    def definitions(self) -> list[str]:
        fields = [f"{element}* {field};" for element, field in self._pointers.values()]
        fields += [f"double {field};" for field in self._numbers.values()]
        fields += [f"{kind} {field};" for field, (kind, _) in self._constants.items()]
        return [*braces("struct Arguments", fields, ";"), "", *self._definitions]

    def packer(self) -> Callable[[Plan, PlannedLaunch], Packing]:
        """It serves every launch with the same `stride_pattern`."""
        pointers, numbers = tuple(self._pointers), tuple(self._numbers)
        recipes = [recipe for _, recipe in self._constants.values()]
        return lambda *both: Packing(pointers, numbers, b"".join([each(*both) for each in recipes]))


def stride_pattern(geometry: Geometry) -> tuple[object, ...]:
    """What a kernel's text shows of the strides: which are alike, and which jumps are 0 or 1."""
    kinds: dict[tuple[int, ...], int] = {}
    pattern: list[object] = [geometry.ragged and geometry.ragged.lead]
    for name in geometry.access:
        strides = tuple([extent.strides[name] for extent in geometry.extents])
        if strides not in kinds:
            for index in _INDICES:
                pattern += index, *[j if j in (0, 1) else 2 for j in _jumps(geometry, index, name)]
        pattern.append(f"like {kinds.setdefault(strides, len(kinds))}")
    return tuple(pattern)


def _extents(geometry: Geometry, index: str) -> Sequence[Extent]:
    if index == "within":
        return [geometry.ragged.run] if geometry.ragged else []
    return geometry.fixed if index == "fixed" else geometry.walked


def _jumps(geometry: Geometry, index: str, name: str) -> list[int]:
    """An extent adds its jump each time that those within it wrap: no remainder is taken."""
    jumps, covered = [], 0
    for extent in reversed(_extents(geometry, index)):
        jumps.append(extent.strides[name] - covered)
        covered = extent.strides[name] * extent.length
    return jumps[::-1]


def _jump(index: str, name: str, at: int, _: Plan, launch: PlannedLaunch) -> bytes:
    return _words([_jumps(launch.geometry, index, name)[at]])


def _by_inner(index: str, at: int, _: Plan, launch: PlannedLaunch) -> bytes:
    inner = _extents(launch.geometry, index)[at + 1 :]
    return _divisor(math.prod(extent.length for extent in inner), launch)


def _run_length(_: Plan, launch: PlannedLaunch) -> bytes:
    return _words([launch.geometry.extents[-1].length])


def _run_vectors(_: Plan, launch: PlannedLaunch) -> bytes:
    assert launch.geometry.ragged
    return _words([launch.geometry.ragged.vectors])


def _by_run(_: Plan, launch: PlannedLaunch) -> bytes:
    assert launch.geometry.ragged
    return _divisor(launch.geometry.ragged.vectors, launch)


def _size(axes: Sequence[str], plan: Plan, _: PlannedLaunch, power: int = 1) -> bytes:
    return struct.pack("d", math.prod(math.prod(plan.lengths[axis]) for axis in axes) ** power)


def _divisor(divisor: int, launch: PlannedLaunch) -> bytes:
    return _words(large_divisor_words(divisor, 64 if launch.geometry.wide_index else 32))


def _words(values: Sequence[int]) -> bytes:
    return struct.pack(f"{len(values)}Q", *(value % 2**64 for value in values))


def _tiling_words(launch: PlannedLaunch) -> list[int]:
    """In the order of `bn::Tiling`."""
    geometry, tiling, shape = launch.geometry, launch.tiling, launch.tiling.shape
    team_bits = min(WARP, shape.threads // shape.slab_cells).bit_length() - 1
    across = parked_threads(shape)
    slab_stride = tiling.blocks // tiling.parts // geometry.bands
    divisors = geometry.width, tiling.parts, shape.slots, shape.rows, slab_stride
    return [
        *(geometry.cells, geometry.width, geometry.walk, geometry.nested),
        *(tiling.slabs, shape.slab_cells, shape.slots, shape.rows),
        *(tiling.parts, launch.parts, tiling.steps, tiling.keep),
        *(tiling.buffers, across, across * launch.demands.parked_bytes),
        *(folded_rows(shape, geometry.columns), team_bits),
        *tiling.layout,
        *(slab_stride, tiling.slabs // geometry.bands),
        *(word for each in divisors for word in divisor_words(each)),
    ]
