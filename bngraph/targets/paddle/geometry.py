"""The shapes and lists of dimensions that an emitted rule works out before its arithmetic."""

from collections.abc import Callable, Iterable, Sequence

import sympy

from bngraph.codegen.names import Namer, axis_word
from bngraph.errors import OptionError
from bngraph.graph.node import Axes
from bngraph.graph.patterns import Item, Pattern
from bngraph.targets.frame import Index, index_text, span_of, width_of
from bngraph.targets.paddle.positions import Positions
from bngraph.targets.paddle.syntax import TEXT_WIDTH, Definitions, conditional, indented

_LONGS = "std::vector<int64_t>"


class CppGeometry:
    """`dims` has the extent of each of the frame's dimensions, or -1 where that is dynamic.

    `part_sizes` gives the sizes of a split's parts, with `None` for the one that follows from them.
    """

    def __init__(
        self, positions: Positions, part_sizes: Callable[[Item], list[str | None]], namer: Namer
    ) -> None:
        self.positions, self.frame = positions, positions.frame
        self._part_sizes, self._namer = part_sizes, namer
        # Statements that take x's shape apart, and that give a dynamic extent as a tensor.
        self._edits: list[str] = []
        self._extents: list[str] = []
        self._shifts: list[str] = []
        self._read_first_input()
        first = positions.signature.first.pattern.axes
        for axis in self.frame.order[len(first) :]:
            self._read_other_axis(axis)
        self._lists: dict[tuple[str, ...], str] = {}
        self._shapes: dict[Axes, str] = {}
        self._vectors = Definitions()
        # The vectors that one loop fills: each one's declaration, test and statement.
        self._filled: dict[str, tuple[str, str, str]] = {}
        # The variable that holds a `FrameHelper`.
        self.helper = namer.fresh("frame")

    def model(self, axes: Axes) -> str | None:
        """A tensor that has the frame's dimensions, if `axes` are all of them."""
        is_whole = axes and axes == set(self.frame.order) and not self._edits
        return self.positions.reference.name if is_whole else None

    def _read_first_input(self) -> None:
        positions, reference = self.positions, self.positions.reference.name
        seen: list[Item] = []
        for item in self.frame.arrange(positions.signature.first.pattern).items:
            if not item:
                start = index_text(width_of(seen, positions.widths))
                self._edits.append(f"dims.erase(dims.begin() + {start});")
                self._shifts.append(f" + (i >= {start})")
            elif len(item) > 1:
                self._split(item, reference)
            seen += [(axis,) for axis in item]

    def _split(self, item: Item, reference: str) -> None:
        start, sizes = self.positions.start(item[0]), self._part_sizes(item)
        length = self._fresh("{}_size", item)
        *leading, last = (size or _quotient(length, _product(sizes)) for size in sizes)
        inserted = leading[0] if len(leading) == 1 else _braced(leading)
        self._edits += [
            f"const int64_t {length} = dims[{start}];",
            f"dims[{start}] = {last};",
            f"dims.insert(dims.begin() + {start}, {inserted});",
        ]
        index = start + "".join(self._shifts).replace("(i ", f"({start} ")
        self._add_extent(item[sizes.index(None)], _length(reference, index), _product(sizes))
        self._shifts += [f" - (i > {start})"] * len(leading)

    def _add_extent(self, axis: str, length: str, divisor: str = "") -> None:
        body = [f"return {length};"]
        if divisor:
            # Paddle divides integers as floats.
            quotient = f"length / full<T>({{1}}, {divisor}, length.dtype())"
            body = [
                f"const Tensor length = cast<T>({length}, DataType::FLOAT64);",
                f"return cast<T>({quotient}, DataType::INT64);",
            ]
        self._extents += _guarded(self.positions.has([axis]), body)

    def _read_other_axis(self, axis: str) -> None:
        tensor, item, index = self._source(axis)
        start, widths = index_text(index), self.positions.widths
        sizes = self._part_sizes(item) if len(item) > 1 else [None]
        if axis in widths:
            loop = f"for (int64_t i = {start}; i < {index_text(index + widths[axis])}; ++i) {{"
            self._edits += [loop, f"  dims.push_back({tensor}.dims()[i]);", "}"]
            offset = index - span_of(axis, self.frame.order, widths)[0]
            self._add_extent(axis, _length(tensor, index_text(sympy.Symbol("i") + offset)))
        elif size := sizes[item.index(axis)]:
            self._edits.append(f"dims.push_back({size});")
        else:
            extent = _quotient(f"{tensor}.dims()[{start}]", _product(sizes))
            self._edits.append(f"dims.push_back({extent});")
            self._add_extent(axis, _length(tensor, start), _product(sizes))

    def _source(self, axis: str) -> tuple[str, Item, Index]:
        """A required tensor that has an axis, the item that it is in, and that item's position."""
        found = []
        for holder in (each for each in self.positions.holders if not each.optional):
            items = self.frame.arrange(holder.pattern).items
            for position, item in enumerate(items):
                if axis in item:
                    found.append(
                        (holder.name, item, width_of(items[:position], self.positions.widths))
                    )
        if not found:
            raise OptionError(
                f"no required tensor of the entry has the axis {axis}: list one that has, and "
                "leave it out of `optional`"
            )
        return min(found, key=lambda source: len(source[1]))

    def _fresh(self, form: str, axes: Iterable[str]) -> str:
        return self._namer.fresh(form.format("_".join(map(axis_word, axes)) or "none"))

    def _are_fixed(self, axes: Sequence[str]) -> bool:
        """Whether each has one dimension, whose position has a short expression."""
        return self.positions.rest not in axes and all(map(self.positions.is_single, axes))

    def dimensions(self, axes: Axes) -> str:
        """A list of the frame's dimensions that `axes` have, in order."""
        return self.ordered_dimensions(self.frame.sorted(axes))

    def ordered_dimensions(self, axes: tuple[str, ...]) -> str:
        if axes in self._lists:
            return self._lists[axes]
        listed = self.positions.listed
        if listed and axes == (listed,):
            return self.positions.start(listed)
        name = self._lists[axes] = self._fresh("{}_axes", axes)
        if listed and axes == self.frame.sorted(axes):
            left_out = "{}" if listed in axes else self.positions.start(listed)
            self._vectors[name] = [f"const auto {name} = OtherAxes(rank, {left_out});"]
        elif self._are_fixed(axes) and (len(axes) == 1 or not self.positions.is_movable):
            starts = _braced(map(self.positions.start, axes))
            self._vectors[name] = [f"const {_LONGS} {name} = {starts};"]
        elif axes == self.frame.sorted(axes):
            self._filled[name] = name, self.positions.has(axes), f"{name}.push_back(i);"
        else:
            parts = [self.ordered_dimensions((axis,)) for axis in axes]
            appends = [f"for (int64_t i : {part}) {name}.push_back(i);" for part in parts]
            self._vectors[name] = [f"{_LONGS} {name};", *appends]
        return name

    def shape(self, axes: Axes) -> str:
        """The frame's extents, with ones where a value lacks the axis."""
        if axes == set(self.frame.order):
            return "dims"
        if axes not in self._shapes:
            own = self.frame.sorted(axes)
            name = self._shapes[axes] = self._fresh("per_{}", own)
            if self.positions.listed:
                others = self.dimensions(frozenset(self.frame.order) - axes)
                self._vectors[name] = [f"const auto {name} = WithOnesAt(dims, {others});"]
            elif self._are_fixed(own):
                copies = [f"{name}[{i}] = dims[{i}];" for i in map(self.positions.start, own)]
                self._vectors[name] = [f"{_LONGS} {name}(rank, 1);", *copies]
            else:
                test = self.positions.has(own)
                self._filled[name] = f"{name}(rank, 1)", test, f"{name}[i] = dims[i];"
        return self._shapes[axes]

    def along(self, axis: str, convert: Callable[[str], str]) -> str:
        """A function that makes a vector broadcast along one axis."""
        name = self._namer[f"along {axis.removeprefix('*')}"]
        self._vectors[name] = [
            f"auto {name} = [&](const Tensor& t) {{",
            f"  return AlongAxis<T>({convert('t')}, {self.positions.start(axis)}, rank);",
            "};",
        ]
        return name

    def is_vector(self, pattern: Pattern) -> bool:
        return len(pattern.items) == 1 and self._are_fixed(pattern.axes)

    def definitions(self) -> Definitions:
        """Call this last."""
        dims = f"{_LONGS} dims = {self.positions.reference.name}.shape();"
        source = "dims, extent" if self._edits else self.positions.reference.name
        return {
            **self.positions.definitions,
            "dims": [dims, *self._edits] if self._edits else [f"const {dims}"],
            " ".join(self._filled): self._filling_loop(),
            **self._vectors,
            "extent": self._extent_function(),
            self.helper: [f"FrameHelper<T> {self.helper}({source});"],
        }

    def _filling_loop(self) -> list[str]:
        declarations = ", ".join(declaration for declaration, _, _ in self._filled.values())
        by_test: dict[str, list[str]] = {}
        for _, test, statement in self._filled.values():
            by_test.setdefault(test, []).append(statement)
        body = [line for test, own in by_test.items() for line in _guarded(test, own)]
        return [
            f"{_LONGS} {declarations};",
            "for (int64_t i = 0; i < rank; ++i) {",
            *indented(body),
            "}",
        ]

    def _extent_function(self) -> list[str]:
        head = "auto extent = [&](int64_t i) {"
        last = f"return {_length(self.positions.reference.name, 'i' + ''.join(self._shifts))};"
        return [head, *indented([*self._extents, last]), "};"]


def _length(tensor: str, index: str) -> str:
    return f"get_slice<T>(shape64<T>({tensor}), {index})"


def _product(factors: Iterable[str | None]) -> str:
    listed = list(filter(None, factors))
    return f"({' * '.join(listed)})" if len(listed) > 1 else "".join(listed)


def _quotient(length: str, divisor: str) -> str:
    return conditional(f"{length} < 0", "-1", f"{length} / {divisor}") if divisor else length


def _braced(items: Iterable[str]) -> str:
    return f"{{{', '.join(items)}}}"


def _guarded(test: str, statements: list[str]) -> list[str]:
    if not test:
        return statements
    if len(statements) == 1 and len(test + statements[0]) < TEXT_WIDTH - 8:
        return [f"if ({test}) {statements[0]}"]
    return [f"if ({test}) {{", *indented(statements), "}"]
