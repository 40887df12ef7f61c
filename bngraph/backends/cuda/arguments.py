"""A kernel's one parameter: a struct of 8-byte words, which carries every size and stride."""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass

from bngraph.backends.cuda.expressions import CudaValue, Kind, Names, braces
from bngraph.backends.cuda.planner.geometry import Extent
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


def divisor_words(divisor: int, bits: int) -> tuple[int, int]:
    """The multiplier and shift of Granlund and Montgomery's division by an invariant integer."""
    divisor = max(divisor, 1)
    shift = (divisor - 1).bit_length()
    return (((1 << shift) - divisor) << bits) // divisor + 1, shift


def element_kind(storage: Storage) -> Kind:
    return (
        "bool" if storage.dtype == "bool" else "double" if storage.dtype == "float64" else "float"
    )


class Arguments:
    """Gains a field whenever the code generator asks for a value."""

    def __init__(self, plan: Plan, launch: PlannedLaunch) -> None:
        self.plan, self.launch = plan, launch
        self.index_bits = 64 if launch.geometry.wide_index else 32
        self._names = Names()
        self._pointers: dict[str, tuple[str, str]] = {}
        self._numbers: dict[str, str] = {}
        self._constants: dict[str, tuple[str, bytes]] = {}
        self._sizes: dict[Node, str] = {}
        self._offsets: dict[tuple[int, ...], str] = {}
        self._definitions: list[str] = []
        self._constant("bn::Tiling", "tiling", _words(_tiling_words(launch)))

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
            count = math.prod(math.prod(self.plan.lengths[axis]) for axis in node.attr)
            self._sizes[node] = self._constant("double", name, struct.pack("d", count))
        return CudaValue(self._sizes[node], "double")

    def offsets(self, name: str) -> str:
        """A function from a place to the array's offset. Arrays with equal strides share one."""
        geometry = self.launch.geometry
        strides = tuple(extent.strides[name] for extent in geometry.extents)
        if strides not in self._offsets:
            own = self._offsets[strides] = f"Offsets{len(self._offsets)}"
            terms = [
                *self._terms(own, name, "fixed", geometry.fixed),
                *self._terms(own, name, "walked", geometry.walked),
                *self._terms(own, name, "within", [geometry.ragged.run] if geometry.ragged else []),
            ]
            returned = [f"return {' + '.join(terms) or 0};"]
            function = braces("BN_INLINE Offset operator()(Place at) const", returned)
            self._definitions += braces(f"struct {own}", ["const Arguments& args;", *function], ";")
        return f"{self._offsets[strides]}{{args}}"

    def locator(self) -> list[str]:
        """`locate` turns the place that the tile gives a thread into the one that offsets take."""
        body = ["return at;"]
        if ragged := self.launch.geometry.ragged:
            length = self._constant("bn::u64", "run_length", _words([ragged.run.length]))
            vectors = self._constant("bn::u64", "run_vectors", _words([ragged.vectors]))
            words = _words(divisor_words(ragged.vectors, self.index_bits))
            by_run = self._constant("bn::Divisor", "by_run", words)
            body = [
                "const Index number = at.walked / VECTOR;",
                f"const Index runs = {by_run}.into(number);",
                f"const Place run = {{at.fixed, runs, 0, Offset({length})}};",
                f"const Offset start = {self.offsets(ragged.lead)}(run);",
                f"return run.vector(number - runs * Index({vectors}), start);",
            ]
        return braces("BN_INLINE Place locate(const Arguments& args, bn::Place<Form> at)", body)

    def _terms(self, owner: str, name: str, index: str, extents: Sequence[Extent]) -> list[str]:
        """An extent adds its jump each time that those within it wrap: no remainder is taken."""
        terms, within, covered = [], 1, 0
        for at in reversed(range(len(extents))):
            stride = extents[at].strides[name]
            if jump := stride - covered:
                count = f"at.{index}"
                if at < len(extents) - 1:
                    words = _words(divisor_words(within, self.index_bits))
                    count = f"{self._constant('bn::Divisor', f'{index}{at}', words)}.into({count})"
                if jump != 1:
                    field = f"{owner.lower()}_{index}{at}"
                    count += f" * Index({self._constant('bn::u64', field, _words([jump]))})"
                terms.append(count)
            within, covered = within * extents[at].length, stride * extents[at].length
        return terms

    def _constant(self, kind: str, field: str, words: bytes) -> str:
        self._constants[field] = kind, words
        return f"args.{field}"

    def definitions(self) -> list[str]:
        fields = [f"{element}* {field};" for element, field in self._pointers.values()]
        fields += [f"double {field};" for field in self._numbers.values()]
        fields += [f"{kind} {field};" for field, (kind, _) in self._constants.items()]
        return [*braces("struct Arguments", fields, ";"), "", *self._definitions]

    def packing(self) -> Packing:
        constant = b"".join(words for _, words in self._constants.values())
        return Packing(tuple(self._pointers), tuple(self._numbers), constant)


def _words(values: Sequence[int]) -> bytes:
    return struct.pack(f"{len(values)}Q", *(value % 2**64 for value in values))


def _tiling_words(launch: PlannedLaunch) -> list[int]:
    """In the order of `bn::Tiling`."""
    geometry, tiling, shape = launch.geometry, launch.tiling, launch.tiling.shape
    team_bits = min(WARP, shape.threads // shape.slab_cells).bit_length() - 1
    across = parked_threads(shape)
    return [
        *(geometry.cells, geometry.width, geometry.walk, geometry.nested),
        *(tiling.slabs, shape.slab_cells, shape.slots, shape.rows),
        *(tiling.parts, launch.parts, tiling.steps, tiling.keep),
        *(tiling.buffers, across, across * launch.demands.parked_bytes),
        *(folded_rows(shape, geometry.columns), team_bits),
        *tiling.layout,
        *divisor_words(geometry.width, 32),
    ]
