"""Gives a rule's axes their lengths, from the shapes of a call."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import TypeAlias

import numpy as np

from bngraph.errors import OptionError, ShapeError
from bngraph.graph.evaluation import Array, evaluate
from bngraph.graph.node import Node, walk
from bngraph.graph.patterns import Item, Layout, Pattern, is_run, is_run_item, item_text
from bngraph.graph.placement import Placement, place
from bngraph.graph.trace import Trace

Shape: TypeAlias = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Binding:
    """`lengths` has one number for a plain axis, and any count of them for a run."""

    trace: Trace
    layout: Layout
    lengths: Mapping[str, Shape]

    @cached_property
    def sizes(self) -> dict[str, int]:
        return {axis: math.prod(lengths) for axis, lengths in self.lengths.items()}

    def pattern(self, node: Node) -> Pattern:
        """The dimensions of an input, or of a computed value, under the layout."""
        return _pattern(self.trace, self.layout, node)

    def output_pattern(self, name: str) -> Pattern:
        node = self.trace.outputs[name]
        if not (name in self.trace.forms and self.trace.forms[name].keepdims):
            return _computed_pattern(self.trace, self.layout, node)
        items: list[Item] = []
        for item in self.layout.arrange(self.trace.signature.first.pattern).items:
            kept = tuple(axis for axis in item if axis in node.axes)
            items += [kept] * (len(self.lengths[item[0]]) if is_run_item(item) and not kept else 1)
        return Pattern(tuple(items))

    def shape(self, pattern: Pattern) -> Shape:
        shape: list[int] = []
        for item in pattern.items:
            if is_run_item(item):
                shape += self.lengths[item[0]]
            else:
                shape.append(math.prod(self.sizes[axis] for axis in item))
        return tuple(shape)

    def to_axes(self, array: Array, pattern: Pattern) -> Array:
        """An array as `evaluate` takes it: one dimension per axis of the rule."""
        whole = np.broadcast_to(array, self.shape(pattern))
        return np.asarray(place(pattern.axes, self.sizes).enter(whole))

    def from_axes(self, array: Array, pattern: Pattern) -> Array:
        """The inverse of `to_axes`. It also spreads the array over axes that it lacks."""
        return np.asarray(place(pattern.axes, self.sizes, self.shape(pattern)).leave(array))

    def placement(self, pattern: Pattern) -> Placement:
        """Like `to_axes` and `from_axes`, but the dimensions of a run stay apart."""
        sizes = {(axis, i): n for axis, each in self.lengths.items() for i, n in enumerate(each)}
        own = [dim for axis in pattern.axes for dim in sizes if dim[0] == axis]
        return place(own, sizes, self.shape(pattern))

    def check_requirements(self) -> None:
        for requirement in self.trace.requirements:
            if not evaluate([requirement.condition], {}, self.sizes)[0].all():
                first = self.trace.signature.first
                shape = self.shape(self.layout.arrange(first.pattern))
                raise ShapeError(
                    f"{self.trace.name}: {requirement.message} ({first.name} has shape {shape})"
                )

    @cached_property
    def live_updates(self) -> dict[str, Node]:
        """The state updates to make: none that rests on a statistic with no elements."""
        return {
            name: update
            for name, update in self.trace.updates.items()
            if all(self.sizes[axis] for axis in _reduced_axes(update))
        }


# These depend on no size, and every new shape asks for them again.
@lru_cache(maxsize=4096)
def _pattern(trace: Trace, layout: Layout, node: Node) -> Pattern:
    declared = trace.signature.inputs.get(node.attr) if node.op == "input" else None
    return layout.arrange(declared.pattern) if declared else _computed_pattern(trace, layout, node)


@lru_cache(maxsize=4096)
def _computed_pattern(trace: Trace, layout: Layout, node: Node) -> Pattern:
    return layout.arrange(trace.pattern_of(node))


@lru_cache(maxsize=256)
def _reduced_axes(root: Node) -> frozenset[str]:
    return frozenset(axis for node in walk([root]) if node.is_reduction for axis in node.attr)


class _Solver:
    def __init__(self, trace: Trace, layout: Layout, given: Mapping[str, Shape]) -> None:
        self.trace, self.layout, self.given = trace, layout, given
        self.lengths: dict[str, Shape] = {}
        self.sources: dict[str, str] = {}
        self.splits: dict[Item, tuple[int, str]] = {}

    def solve(self, shapes: Mapping[str, Shape]) -> dict[str, Shape]:
        inputs = self.trace.inputs
        patterns = {name: _pattern(self.trace, self.layout, node) for name, node in inputs.items()}
        splits = {item for p in patterns.values() for item in p.items if len(item) > 1}
        unused = {axis for item in splits if not self.trace.uses_split(item) for axis in item}
        for axis, lengths in self.given.items():
            if axis not in unused:
                self.record(axis, lengths, f"the option {axis.removeprefix('*')}")
        ranks = self.run_ranks({name: (patterns[name], shapes[name]) for name in shapes})
        for name, shape in shapes.items():
            self.read_shape(name, patterns[name], shape, ranks)
        self.solve_splits(unused)
        for axis in self.trace.signature.axes:
            if axis not in self.lengths and any(axis in node.axes for node in self.trace.nodes):
                raise OptionError(
                    f"no array gives the length of axis {axis!r}: pass an input that has it, or "
                    f"the option {axis.removeprefix('*')}=..."
                )
        return {axis: self.lengths.get(axis, (1,)) for axis in self.trace.signature.axes}

    def record(self, axis: str, lengths: Shape, source: str) -> None:
        if self.lengths.setdefault(axis, lengths) != lengths:
            raise _disagreement(axis, lengths, source, self.lengths[axis], self.sources[axis])
        self.sources.setdefault(axis, source)

    def run_ranks(self, arrays: Mapping[str, tuple[Pattern, Shape]]) -> dict[str, int]:
        """How many dimensions each run has. A named run that nothing settles has one."""
        ranks = {axis: len(lengths) for axis, lengths in self.lengths.items() if is_run(axis)}
        while True:
            open_runs = {
                name: runs
                for name, (pattern, _) in arrays.items()
                if (runs := [axis for axis in pattern.axes if is_run(axis) and axis not in ranks])
            }
            if not open_runs:
                return ranks
            name = min(open_runs, key=lambda other: len(open_runs[other]))
            runs, (pattern, shape) = open_runs[name], arrays[name]
            if len(runs) > 1:
                ranks[next(run for run in reversed(runs) if run != "...")] = 1
            else:
                others = _rank(pattern, {**ranks, runs[0]: 0})
                if len(shape) < others:
                    raise _wrong_rank(name, shape, pattern, f"at least {others}")
                ranks[runs[0]] = len(shape) - others

    def read_shape(self, name: str, pattern: Pattern, shape: Shape, ranks: dict[str, int]) -> None:
        if len(shape) != _rank(pattern, ranks):
            raise _wrong_rank(name, shape, pattern, str(_rank(pattern, ranks)))
        source, position = f"{name} (shape {shape} as '{pattern}')", 0
        for item in pattern.items:
            width = ranks[item[0]] if is_run_item(item) else 1
            lengths = shape[position : position + width]
            position += width
            if len(item) == 1:
                self.record(item[0], lengths, source)
            elif item:
                length, earlier = self.splits.setdefault(item, (lengths[0], source))
                if length != lengths[0]:
                    raise _disagreement(item_text(item), lengths, source, (length,), earlier)
            elif lengths != (1,):
                raise ShapeError(f"dimension {position - 1} of {source} must have length 1")

    def solve_splits(self, unused: set[str]) -> None:
        pending = dict(self.splits)
        while pending:
            item = min(pending, key=lambda split: sum(axis not in self.lengths for axis in split))
            length, source = pending.pop(item)
            for axis in item[:-1]:
                if axis in unused:
                    self.record(axis, (1,), source)
            missing = [axis for axis in item if axis not in self.lengths]
            if len(missing) > 1:
                raise OptionError(
                    f"{self.trace.name} splits a dimension into {item_text(item)}: give the size "
                    f"of a part as an option, {' or '.join(f'{axis}=...' for axis in missing)}"
                )
            known = {axis: self.lengths[axis][0] for axis in item if axis not in missing}
            product = math.prod(known.values())
            quotient = length // product if missing and product else 1
            if product * quotient != length:
                parts = ", ".join(f"{axis}={size}" for axis, size in known.items())
                raise ShapeError(
                    f"axis {item_text(item)} of {source} has length {length}, which does not "
                    f"split by {parts}: choose a size that divides it"
                )
            if missing:
                self.record(missing[0], (quotient,), source)


def _rank(pattern: Pattern, ranks: Mapping[str, int]) -> int:
    return sum(ranks[item[0]] if is_run_item(item) else 1 for item in pattern.items)


def _wrong_rank(name: str, shape: Shape, pattern: Pattern, needed: str) -> ShapeError:
    return ShapeError(
        f"{name} has rank {len(shape)} (shape {shape}), but its axes '{pattern}' need rank "
        f"{needed}: reshape it"
    )


def _disagreement(axis: str, found: Shape, source: str, known: Shape, earlier: str) -> ShapeError:
    here, there = (str(lengths[0] if len(lengths) == 1 else lengths) for lengths in (found, known))
    return ShapeError(
        f"axis {axis!r} has length {here} in {source} but {there} in {earlier}: make them "
        "agree, or check the layout"
    )


def _broadcast_shape(shapes: Mapping[str, Shape]) -> Shape:
    """Written out, since a tracer's lengths may be symbolic."""
    common: list[int] = []
    for back in range(max(map(len, shapes.values())), 0, -1):
        long = [
            shape[-back] for shape in shapes.values() if back <= len(shape) and shape[-back] != 1
        ]
        if any(length != long[0] for length in long):
            shown = " and ".join(f"{name} (shape {shape})" for name, shape in shapes.items())
            raise ShapeError(f"{shown} do not broadcast: each dimension must agree, or be 1")
        common.append(long[0] if long else 1)
    return tuple(common)


def bind(
    trace: Trace, layout: Layout, shapes: Mapping[str, Shape], sizes: Mapping[str, Shape]
) -> Binding:
    """Checks the shapes of the inputs that are present. `require` is checked separately."""
    first = trace.signature.first.name
    if together := {name: shapes[name] for name in trace.signature.broadcasting if name in shapes}:
        shapes = {**shapes, **dict.fromkeys(together, _broadcast_shape(together))}
    if layout.rank is not None and first in shapes and len(shapes[first]) != layout.rank:
        raise ShapeError(
            f"{first} has rank {len(shapes[first])} (shape {shapes[first]}), but layout "
            f"{layout.name} means rank {layout.rank}: name the layout of that rank, or give a "
            f"pattern such as '{layout.arrange(trace.signature.first.pattern)}' for any rank"
        )
    return Binding(trace, layout, _Solver(trace, layout, sizes).solve(shapes))
