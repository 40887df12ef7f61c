"""The shapes and lists of dimensions that an emitted rule works out before its arithmetic."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from bngraph.errors import OptionError
from bngraph.graph.node import Axes
from bngraph.graph.patterns import Item, Pattern
from bngraph.targets.frame import Index, index_text, span_of, width_of
from bngraph.targets.names import Namer, axis_word
from bngraph.targets.paddle.positions import Definitions, Positions
from bngraph.targets.paddle.syntax import conditional, indented

_LONGS = "std::vector<int64_t>"


class Geometry:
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
        length = self._namer.fresh(f"{'_'.join(map(axis_word, item))}_size")
        known = _product(size for size in sizes if size)
        parts = [
            size or conditional(f"{length} < 0", "-1", f"{length} / {known}") for size in sizes
        ]
        self._edits += [
            f"const int64_t {length} = dims[{start}];",
            f"dims[{start}] = {parts[-1]};",
            f"dims.insert(dims.begin() + {start}, {parts[0] if len(parts) == 2 else _braced(parts[:-1])});",
        ]
        index = start + "".join(self._shifts).replace("(i ", f"({start} ")
        self._add_extent(
            item[sizes.index(None)], f"get_slice<T>(shape64<T>({reference}), {index})", known
        )
        self._shifts.append(f" - {f'{len(item) - 1} * ' * (len(item) > 2)}(i > {start})")

    def _add_extent(self, axis: str, length: str, divisor: str = "") -> None:
        body = [f"return {length};"]
        if divisor:
            # Paddle divides integers as floats.
            body = [
                f"const Tensor length = cast<T>({length}, DataType::FLOAT64);",
                f"return cast<T>(length / full<T>({{1}}, {divisor}, length.dtype()), DataType::INT64);",
            ]
        self._extents += [f"if ({self.positions.has([axis])}) {{", *indented(body), "}"]

    def _read_other_axis(self, axis: str) -> None:
        tensor, item, index = self._source(axis)
        start = index_text(index)
        if axis in self.positions.widths:
            offset = index - span_of(axis, self.frame.order, self.positions.widths)[0]
            end = index_text(index + self.positions.widths[axis])
            self._edits += [
                f"for (int64_t i = {start}; i < {end}; ++i) {{",
                f"  dims.push_back({tensor}.dims()[i]);",
                "}",
            ]
            self._add_extent(
                axis, f"get_slice<T>(shape64<T>({tensor}), i + ({index_text(offset)}))"
            )
            return
        length, sizes = (
            f"{tensor}.dims()[{start}]",
            self._part_sizes(item) if len(item) > 1 else [None],
        )
        if size := sizes[item.index(axis)]:
            self._edits.append(f"dims.push_back({size});")
            return
        known = _product(size for size in sizes if size)
        extent = conditional(f"{length} < 0", "-1", f"{length} / {known}") if known else length
        self._edits.append(f"dims.push_back({extent});")
        self._add_extent(axis, f"get_slice<T>(shape64<T>({tensor}), {start})", known)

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

    def _words(self, axes: Iterable[str]) -> str:
        return "_".join(map(axis_word, axes)) or "none"

    def dimensions(self, axes: Axes) -> str:
        """A list of the frame's dimensions that `axes` have, in order."""
        return self.ordered_dimensions(self.frame.sorted(axes))

    def ordered_dimensions(self, axes: tuple[str, ...]) -> str:
        if axes not in self._lists:
            parts = [] if self._is_simple(axes) else [self._part(axis) for axis in axes]
            name = self._lists[axes] = self._namer.fresh(f"{self._words(axes)}_axes")
            self._vectors[name] = list(self._list_lines(name, axes, parts))
        return self._lists[axes]

    def _is_simple(self, axes: tuple[str, ...]) -> bool:
        return all(map(self.positions.is_single, axes)) or axes == self.frame.sorted(axes)

    def _part(self, axis: str) -> str:
        return (
            self.positions.start(axis)
            if self.positions.is_single(axis)
            else self.ordered_dimensions((axis,))
        )

    def _list_lines(self, name: str, axes: tuple[str, ...], parts: Sequence[str]) -> Iterator[str]:
        is_moving = len(axes) > 1 and (
            len(self.positions.frames) > 1 or self.positions.attributes.position
        )
        if (
            all(map(self.positions.is_single, axes))
            and self.positions.rest not in axes
            and not is_moving
        ):
            yield f"const {_LONGS} {name} = {_braced(map(self.positions.start, axes))};"
            return
        yield f"{_LONGS} {name};"
        if not parts:
            yield from _for_each(self.positions.has(axes), f"{name}.push_back(i);")
        for axis, part in zip(axes, parts, strict=False):
            is_single = self.positions.is_single(axis)
            yield (
                f"{name}.push_back({part});"
                if is_single
                else f"for (int64_t i : {part}) {name}.push_back(i);"
            )

    def shape(self, axes: Axes) -> str:
        """The frame's extents, with ones where a value lacks the axis."""
        if axes == set(self.frame.order):
            return "dims"
        if axes not in self._shapes:
            own = self.frame.sorted(axes)
            name = self._shapes[axes] = self._namer.fresh(f"per_{self._words(own)}")
            lines = [f"{_LONGS} {name}(rank, 1);"]
            if self.positions.rest not in own and all(map(self.positions.is_single, own)):
                lines += [
                    f"{name}[{start}] = dims[{start}];" for start in map(self.positions.start, own)
                ]
            else:
                lines += _for_each(self.positions.has(own), f"{name}[i] = dims[i];")
            self._vectors[name] = lines
        return self._shapes[axes]

    def along(self, axis: str, convert: Callable[[str], str]) -> str:
        """A function that makes a vector broadcast along one axis, even one of dynamic extent."""
        name = self._namer[f"along {axis.removeprefix('*')}"]
        self._vectors[name] = [
            f"auto {name} = [&](const Tensor& t) {{",
            f"  {_LONGS} shape(rank, 1);",
            f"  shape[{self.positions.start(axis)}] = -1;",
            f"  return reshape<T>({convert('t')}, shape);",
            "};",
        ]
        return name

    def is_vector(self, pattern: Pattern) -> bool:
        return len(pattern.items) == 1 and all(map(self.positions.is_single, pattern.axes))

    def definitions(self) -> Definitions:
        """Call this last."""
        reference = self.positions.reference.name
        length = f"get_slice<T>(shape64<T>({reference}), i{''.join(self._shifts)})"
        extent = [f"auto extent = [&](int64_t i) {{ return {length}; }};"]
        if self._extents or len(extent[0]) > 78:
            extent = [
                "auto extent = [&](int64_t i) {",
                *indented([*self._extents, f"return {length};"]),
                "};",
            ]
        dims = [f"{'const ' * (not self._edits)}{_LONGS} dims = {reference}.shape();", *self._edits]
        return {**self.positions.definitions, "dims": dims, **self._vectors, "extent": extent}


def _product(factors: Iterable[str]) -> str:
    listed = list(factors)
    return f"({' * '.join(listed)})" if len(listed) > 1 else "".join(listed)


def _braced(items: Iterable[str]) -> str:
    return f"{{{', '.join(items)}}}"


def _for_each(test: str, statement: str) -> list[str]:
    if not test:
        return [f"for (int64_t i = 0; i < rank; ++i) {statement}"]
    return ["for (int64_t i = 0; i < rank; ++i) {", f"  if ({test}) {statement}", "}"]
