"""What `range`, `zip`, `enumerate`, `len` and `sum` do with an axis of symbolic length."""

from collections.abc import Callable, Iterable, Iterator, Sized
from dataclasses import dataclass
from typing import Any

import sympy

from bngraph.frontends.axes import Dim
from bngraph.frontends.tracing import indexing, reductions, shapes
from bngraph.frontends.tracing.array import Symbolic, indices
from bngraph.frontends.tracing.memory import UNINITIALISED, LoopIndex
from bngraph.frontends.tracing.numpy_functions import NumpyArray
from bngraph.frontends.tracing.session import ACTIVE, stop
from bngraph.frontends.tracing.sizes import Size, as_number, axes_spanning, expression_of, extent


@dataclass(frozen=True)
class AxisSequence:
    """A sequence with one item for each index along `axes`."""

    axes: Dim
    item: Callable[[Any], Any]
    # If it is not 0, each item is for so many indices.
    block: int = 0

    def __iter__(self) -> Iterator[Any]:
        return map(self.item, indices(self.axes, self.block))

    # Iterations that are independent have no order.
    __reversed__ = __iter__

    def as_array(self) -> Symbolic:
        """For `p[range(N), labels]`."""
        probe = Size(sympy.Dummy(integer=True, nonnegative=True))
        if self.block or expression_of(self.item(probe)) != probe.expression:
            stop("a subscript is a range with a step")
        return indexing.positions(NumpyArray, self.axes)


def axis_range(*bounds: Any) -> AxisSequence:
    """`range(C)`, or `range(0, C, k)` where `k` is the length of C's inner axes."""
    start, end, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    if expression_of(start) != 0:
        stop("a loop skips a part of an axis")
    count = expression_of(end) / expression_of(step)
    if not count.is_integer and type(step) is int and step > 1:
        return AxisSequence(axes_spanning(end), lambda start: start, step)
    if not count.is_integer:
        stop(f"a loop goes over {end} in blocks of {step}")
    return AxisSequence(axes_spanning(as_number(count)), lambda index: index * step)


def blocks(array: Symbolic, size: Any, axis: int = 0) -> Any:
    """PyTorch's `split`."""
    count = expression_of(array.shape[axis]) / expression_of(size)
    if count.is_integer:
        return shapes.split(array, as_number(count), axis)
    before = (slice(None),) * (axis % array.ndim)
    block = axis_range(0, array.shape[axis], size).block
    return AxisSequence(array.dims[axis], lambda at: array[*before, at : at + size], block)


def smaller(*values: Any) -> Any:
    """Knows the end of a block, `min(start + block, n)`."""
    expressions = list(map(expression_of, values))
    for end, whole in (expressions, expressions[::-1]) if len(values) == 2 else ():
        for index in end.atoms(LoopIndex) if end is not None else ():
            if end == index + index.loop.block and whole == extent(index.loop.axes):
                return Size(index + index.loop.length)
    return min(*values)


def arange(kind: type[Symbolic], *bounds: Any, dtype: Any = None, device: Any = None) -> Any:
    run = axis_range(*bounds)
    if len(bounds) > 2 and bounds[2] != 1:
        return run
    return shapes.cast(indexing.positions(kind, run.axes), dtype)


def _holds_rounds(items: Any, depth: int = 0) -> bool:
    """Whether a container has something from a loop's rounds, so that its length is not real."""
    if isinstance(items, Symbolic):
        return depth > 0 and any("#" in axis for axis in items.node.axes - UNINITIALISED.axes)
    if isinstance(items, Size):
        return depth > 0 and bool(items.expression.atoms(sympy.Dummy))
    parts = items.values() if isinstance(items, dict) else items
    nested = isinstance(items, list | tuple | dict | set) and depth < 3
    return nested and any(_holds_rounds(part, depth + 1) for part in parts)


def _check_uncounted(items: Any) -> None:
    """A plain number must not stand for how many rounds a loop has."""
    session = ACTIVE.get()
    if not isinstance(items, Sized) and (site := session.site()):
        session.plain_operations[site] += 1
    elif (session.loops or session.finished) and _holds_rounds(items):
        stop("it counts what a loop has gathered")


def _is_loop_list(items: Any) -> bool:
    """Whether a list holds what the two rounds of a loop gave."""
    if not isinstance(items, list | tuple) or len(items) != 2:
        return False
    if not all(isinstance(item, Symbolic) for item in items):
        return False
    return any("#" in axis for axis in items[0].node.axes - items[1].node.axes)


def _as_run(items: Any) -> AxisSequence | None:
    array = shapes.gather(items) if _is_loop_list(items) else items
    if isinstance(array, Symbolic):
        return AxisSequence(array.dims[0], array.__getitem__)
    return array if isinstance(array, AxisSequence) else None


def length(items: Any) -> Any:
    run = _as_run(items)
    if run is None:
        _check_uncounted(items)
    elif run.block:
        stop("it counts the blocks of a loop")
    return len(items) if run is None else as_number(extent(run.axes))


def total(items: Iterable[Any], start: Any = 0) -> Any:
    listed = items if isinstance(items, Symbolic) else list(items)
    if isinstance(listed, Symbolic) or _is_loop_list(listed):
        return start + reductions.reduced(reductions.sum_over, listed, 0, False)
    return sum(listed, start)


def zipped(*sequences: Any, strict: bool = False) -> Iterable[Any]:
    runs = [run for run in map(_as_run, sequences) if run is not None]
    if runs and len(runs) < len(sequences):
        stop("a loop over an axis is zipped with a sequence of a fixed length")
    if not runs:
        lengths = {len(each) if isinstance(each, Sized) else None for each in sequences}
        for each in sequences if None in lengths or len(lengths) > 1 else ():
            _check_uncounted(each)
        return zip(*sequences, strict=strict)
    if len({(frozenset(run.axes), run.block) for run in runs}) > 1:
        stop("wrong axes: sequences along different axes are zipped", suspect=True)
    return AxisSequence(
        runs[0].axes, lambda index: tuple(run.item(index) for run in runs), runs[0].block
    )


def enumerated(items: Any, start: int = 0) -> Iterable[Any]:
    run = _as_run(items)
    if run is None:
        _check_uncounted(items)
        return enumerate(items, start)
    if run.block:
        stop("it counts the blocks of a loop")
    return AxisSequence(run.axes, lambda index: (index + start, run.item(index)))


def sliced(*bounds: Any) -> slice:
    if not any(isinstance(bound, Size) for bound in bounds):
        _check_uncounted(iter(()))
    return slice(*bounds)


def nested(*loops: Any) -> Iterator[tuple[Any, ...]]:
    if not loops:
        return iter([()])
    return ((first, *rest) for first in loops[0] for rest in nested(*loops[1:]))


def ndindex(*lengths: Any) -> Iterator[tuple[Any, ...]]:
    counts = shapes.listed(lengths)
    return nested(*(axis_range(n) if isinstance(n, Size) else range(n) for n in counts))
