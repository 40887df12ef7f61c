"""Writes one launch of a plan as CUDA: the per-cell arithmetic, and the order of its sweeps."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple, TypeAlias

from bngraph.backends.cuda.arguments import (
    COUNTERS,
    Arguments,
    Packing,
    element_kind,
    stride_pattern,
)
from bngraph.backends.cuda.expressions import (
    CudaValue,
    Kind,
    Names,
    Printer,
    arithmetic,
    braces,
    plain_name,
    truth,
)
from bngraph.backends.cuda.planner.geometry import repeat_marker
from bngraph.backends.cuda.planner.launch import PlannedLaunch
from bngraph.backends.cuda.planner.plan import Plan
from bngraph.backends.cuda.sweep_source import PART_KINDS, SweepSource, parking_source, row_source
from bngraph.backends.interface import Source
from bngraph.graph.node import Node, walk
from bngraph.schedule.groups import Round
from bngraph.support.memo import remember

_SKELETON_FILES = ("values.cuh", "tile.cuh", "fold.cuh", "sweep.cuh")
_REGISTERS_PER_SM = 65536
_NAME = "@name@"

_Written: TypeAlias = tuple[str, str, Callable[[Plan, PlannedLaunch], Packing]]
_written: dict[object, _Written] = {}


class KernelSource(NamedTuple):
    name: str
    # What was generated, without the skeleton.
    text: str
    packing: Packing

    @property
    def source(self) -> Source:
        return _with_skeleton(self.name, self.text)


@lru_cache(maxsize=512)
def _with_skeleton(name: str, text: str) -> Source:
    return Source(name, f"{skeleton()}\n{text}")


@cache
def skeleton() -> str:
    return "\n".join(Path(__file__).with_name(name).read_text("utf-8") for name in _SKELETON_FILES)


def kernel_source(plan: Plan, launch: PlannedLaunch) -> KernelSource:
    """The text depends on dtypes and on the pattern of strides, and never on a size."""
    geometry, storage = launch.geometry, plan.storage
    # `Demands` is one object for each group, dtypes and ways to reach the arrays.
    packings = [storage[name].packing for name in geometry.access if name in storage]
    key = launch.demands, launch.phase, launch.level, *packings, *stride_pattern(geometry)
    name, text, packer = _written.get(key) or remember(_written, key, _write(plan, launch))
    return KernelSource(name, text, packer(plan, launch))


def _write(plan: Plan, launch: PlannedLaunch) -> _Written:
    writer = _KernelWriter(plan, launch)
    text = "\n".join(writer.lines()) + "\n"
    digest = hashlib.sha256(text.encode()).hexdigest()[:8]
    name = f"{plain_name(plan.call.program.name)}_{launch.kind}_{digest}"
    return name, text.replace(_NAME, name), writer.args.packer()


class _CellPrinter(Printer):
    """Given `reciprocal`, it divides by a size with one multiplication."""

    reciprocal: Callable[[Node], CudaValue] | None = None

    def compute(self, node: Node) -> CudaValue:
        if self.reciprocal and node.op == "div" and node.args[1].op == "size":
            return arithmetic(
                "mul", self.operand(node.args[0], "double"), self.reciprocal(node.args[1])
            )
        return super().compute(node)


class _KernelWriter:
    def __init__(self, plan: Plan, launch: PlannedLaunch) -> None:
        self.plan, self.launch, self.group = plan, launch, launch.group
        self.args = Arguments(plan, launch)
        self.sweeps = [SweepSource(self.args, level) for level in range(self.group.sweeps)]
        self.names, self.rows = Names(), launch.demands.rows
        # What a cell's owner holds for the whole tile: inputs, and the results of small reductions.
        self.held: dict[Node, CudaValue] = {}
        self.totals = {
            each.total: (sweep, at)
            for sweep in self.sweeps
            for at, each in enumerate(sweep.accumulators)
        }

    def lines(self) -> list[str]:
        demands = self.launch.demands
        body = self._body()
        levels = range(self.group.sweeps if self.launch.phase == "whole" else self.launch.level + 1)
        structs = [self.args.locator(), parking_source(self.args)]
        structs += [row_source(self.args)] if self.launch.geometry.held else []
        structs += [self.sweeps[level].definition() for level in levels]
        blocks = _REGISTERS_PER_SM // (demands.most_threads * demands.registers)
        bounds = f"__launch_bounds__({demands.most_threads}, {blocks})"
        return [
            f"namespace {_NAME}_parts {{",
            "",
            *self._form(),
            "",
            *self.args.definitions(),
            *(line for struct in structs for line in ("", *struct)),
            "",
            "}  // namespace",
            "",
            f'extern "C" __global__ void {bounds}',
            *braces(f"{_NAME}(const {_NAME}_parts::Arguments args)", body),
        ]

    def _form(self) -> list[str]:
        geometry, demands = self.launch.geometry, self.launch.demands
        index, offset = ("bn::u64", "long long") if geometry.wide_index else ("unsigned", "int")
        members = [
            f"using Real = {self.sweeps[0].real};",
            f"using Index = {index};",
            f"using Offset = {offset};",
            f"using Place = bn::{'RaggedPlace' if geometry.ragged else 'Place'}<Form>;",
            f"static constexpr bool COLUMNS = {truth(geometry.columns)}, "
            f"INTERLEAVED = {truth(geometry.interleaved)};",
            f"static constexpr bool ROWS = {truth(demands.rows)}, HELD = {truth(geometry.held)};",
            f"static constexpr int VECTOR = {geometry.vector}, LANES = {geometry.lanes};",
            f"static constexpr int COLUMN_SUMS = {len(self.group.column_sums)}, "
            f"COLUMN_STEPS = {demands.column_steps};",
        ]
        return [
            *braces("struct Form", members, ";"),
            *(f"using {name} = Form::{name};" for name in ("Real", "Index", "Offset", "Place")),
            "constexpr int VECTOR = Form::VECTOR, LANES = Form::LANES;",
        ]

    def _body(self) -> list[str]:
        launch = self.launch
        lines = [f"using namespace {_NAME}_parts;", "bn::Tile<Form> tile(args.tiling);"]
        if launch.sweeps:
            lines.append(f"bn::ColumnSums<Form> sums[{launch.demands.column_steps or 1}] = {{}};")
        if launch.parked:
            lines.append("bn::park_tile<Parking>(args, tile, tile.slab);")
        if launch.geometry.held:
            lines += [
                "Row row[Form::COLUMN_STEPS];",
                "if (!BN_THRIFT) bn::hold_steady(args, tile, row);",
            ]
        lines += braces("for (; tile.remains(); tile.advance())", self._tile())
        lines += [
            f"bn::store_share(tile, sums, {at}, {self.args.pointer(store.name)});"
            for at, store in enumerate(self.group.column_sums)
        ]
        return lines

    def _tile(self) -> list[str]:
        launch, group = self.launch, self.group
        stored = [store.node for store in launch.cell_stores]
        shared = [node for level in launch.sweeps for node in group.coefficients(level)]
        rounds = group.rounds_under([*shared, *stored])
        shared += [each.term for step in rounds for each in step.accumulators]
        lines = self._load_cell_inputs(shared, "owns_cell")
        # State that is updated in place is among these: only the thread that writes it reads it.
        lines += self._load_cell_inputs(stored, "writes_cell")
        if launch.parked and group.column_sums:
            lines.append("bn::fetch_ahead<Parking>(args, tile);")
        if launch.geometry.held:
            lines += ["bn::hold(args, tile, row);"]
        if self.rows:
            lines += [f"{each.name}::Coefficients cell{each.level} = {{}};" for each in self.sweeps]
        if launch.phase == "merge":
            lines += self._merge()
        for level in range(len(group.stages) + 1):
            lines += [line for step in rounds if step.level == level for line in self._round(step)]
            publishes = level in launch.sweeps and bool(self.sweeps[level].fields)
            stores = level == len(group.stages) and bool(stored)
            lines += self._cell_work(self.sweeps[level] if publishes else None, stores)
            if level in launch.sweeps:
                lines += self._sweep(self.sweeps[level])
            if stores and group.stages and not (publishes or self.rows):
                # The next tile's totals must not arrive while these are read.
                lines.append("__syncthreads();")
        return lines

    def _load_cell_inputs(self, roots: Iterable[Node], who: str) -> list[str]:
        """They are asked for at the start of the tile, so that a sweep hides their latency."""
        declarations, loads = [], []
        for node in walk(roots):
            name = self.group.loads.get(node)
            if name is not None and name in self.plan.storage and node not in self.held:
                value = self._hold(node, name, element_kind(self.plan.storage[name]))
                declarations.append(f"{value.kind} {value.text} = 0;")
                element = f"bn::load_element({self.args.pointer(name)}, {self._cell_offset(name)})"
                loads.append(f"{value.text} = bn::widen({element});")
        return [*declarations, *braces(f"if (tile.{who}())", loads)] if loads else []

    def _hold(self, node: Node, name: str, kind: Kind) -> CudaValue:
        self.held[node] = CudaValue(self.names.new(name), kind)
        return self.held[node]

    def _cell_offset(self, name: str) -> str:
        return f"{self.args.offsets(name)}(tile.cell_place())"

    def _exchange(self, sweep: SweepSource, what: str) -> str:
        name = self.plan.exchange_name(self.group, sweep.level, what)
        return self.args.pointer(name, sweep.totals_type, f"{what}{sweep.level}")

    def _sweep(self, sweep: SweepSource) -> list[str]:
        if self.rows:
            call = f"bn::sweep_row<{sweep.name}, Parking>(args, tile, sums, cell{sweep.level});"
            if self.launch.geometry.held:
                call = f"bn::sweep_held<{sweep.name}>(args, tile, sums, cell{sweep.level}, row);"
            return [f"const auto row{sweep.level} = {call}" if sweep.stage else call]
        call = f"bn::sweep<{sweep.name}, Parking>(args, tile, sums"
        if not sweep.stage:
            return [f"{call});"]
        partials = self._exchange(sweep, "partials")
        lines = [f"{call}, {partials});"]
        if self.launch.phase == "whole" and not self.group.column_sums:
            counters = self.args.pointer(COUNTERS, "unsigned")
            lines.append(f"bn::exchange<{sweep.name}>(tile, {partials}, {counters});")
        return [*lines, "__syncthreads();"]

    def _merge(self) -> list[str]:
        sweep = self.sweeps[self.launch.level]
        lines = [f"bn::fold_partials<{sweep.name}>(tile, {self._exchange(sweep, 'partials')});"]
        lines.append("__syncthreads();")
        if sweep.level < self.group.sweeps - 1:
            target = f"{self._exchange(sweep, 'totals')} + tile.cell()"
            lines.append(
                f"if (tile.owns_cell()) tile.totals<{sweep.name}>(threadIdx.x).send({target});"
            )
        if not self.launch.cell_stores:
            lines.append("__syncthreads();")
        return lines

    def _round(self, step: Round) -> list[str]:
        printer = self._printer([each.term for each in step.accumulators])
        terms = printer.print([each.term for each in step.accumulators])
        declarations, reads = [], []
        for at, (each, term) in enumerate(zip(step.accumulators, terms, strict=True)):
            printer.lines.append(f"bn::term(tile, {at}, threadIdx.x) = {term.text};")
            total = self._hold(each.total, self.group.labels.get(each.total, "total"), "double")
            declarations.append(f"double {total.text} = 0;")
            maximum = truth(each.op == "max")
            reads.append(f"{total.text} = bn::over_neighbours<{maximum}>(tile, {at});")
        return [
            *braces("if (tile.owns_cell())", printer.lines),
            "__syncthreads();",
            *declarations,
            *braces("if (tile.owns_cell())", reads),
            "__syncthreads();",
        ]

    def _cell_work(self, sweep: SweepSource | None, stores: bool) -> list[str]:
        """Publishes a sweep's coefficients, and stores the per-cell results."""
        fields = sweep.fields if sweep else {}
        stored = self.group.cell_stores if stores else ()
        if not fields and not stored:
            return []
        published = list(dict.fromkeys(node for node, _ in fields))
        printer = self._printer([*published, *(store.node for store in stored)])
        values = dict(zip(published, printer.print(published), strict=True))
        lines = printer.lines
        if sweep:
            shared = f"tile.coefficients<{sweep.name}>(threadIdx.x)"
            lines.append(f"auto& cell = {f'cell{sweep.level}' if self.rows else shared};")
        for (node, part), field in fields.items():
            value = values[node]
            text = (
                f"bn::low_part({value.text})" if part == "low" else value.to(PART_KINDS[part]).text
            )
            lines.append(f"cell.{field} = {text};")
        printer.lines = []
        for store, value in zip(stored, printer.print([s.node for s in stored]), strict=True):
            place = f"{self.args.pointer(store.name)}, {self._cell_offset(store.name)}"
            statement = f"bn::store_element({place}, {value.text});"
            if repeat_marker(store.name) in self.launch.geometry.access:
                statement = f"if ({self._cell_offset(repeat_marker(store.name))} == 0) {statement}"
            printer.lines.append(statement)
        writing = braces("if (tile.leads())", printer.lines) if stored else []
        return braces("if (tile.owns_cell())", lines + writing)

    def _printer(self, roots: Sequence[Node]) -> Printer:
        """For per-cell arithmetic, in double. It first fetches the totals that `roots` read."""
        leaves: dict[Node, CudaValue] = {}
        fetched: dict[SweepSource, str] = {}
        for node in walk(roots):
            if node in self.totals:
                sweep, at = self.totals[node]
                name = fetched.setdefault(sweep, f"totals{sweep.level}")
                leaves[node] = CudaValue(f"{name}[{at}]", sweep.real)
            elif node.op == "size":
                leaves[node] = self.args.size(node)
            elif node.op == "input":
                leaves[node] = self.held.get(node) or self.args.number(self.group.loads[node])
        group = self.group
        printer = _CellPrinter(
            "double", leaves, lambda node, _: leaves[node], self.names, group.labels, group.exact
        )
        # Every warp repeats a row's work. Float32 cannot tell the product from the quotient.
        if self.rows and not (self.launch.precision.double or group.exact):
            printer.reciprocal = self.args.reciprocal
        printer.lines += [f"const auto {name} = {self._fetch(s)};" for s, name in fetched.items()]
        return printer

    def _fetch(self, sweep: SweepSource) -> str:
        if self.rows:
            return f"row{sweep.level}"
        if self.launch.phase == "whole" or sweep.level == self.launch.level:
            return f"tile.totals<{sweep.name}>(threadIdx.x)"
        return f"{sweep.name}::Totals::received({self._exchange(sweep, 'totals')} + tile.cell())"
