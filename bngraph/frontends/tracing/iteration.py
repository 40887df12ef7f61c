"""What `range`, `zip`, `enumerate`, `len` and `sum` do with an axis of symbolic length."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from bngraph.frontends.axes import Dim
from bngraph.frontends.tracing import shapes
from bngraph.frontends.tracing.array import Symbolic, indices
from bngraph.frontends.tracing.numpy_functions import NumpyArray
from bngraph.frontends.tracing.session import stop
from bngraph.frontends.tracing.sizes import Size, as_number, axes_spanning, expression_of, extent


@dataclass(frozen=True)
class Run:
    """A sequence with one item for each index along `axes`."""

    axes: Dim
    item: Callable[[Any], Any]

    def __iter__(self) -> Iterator[Any]:
        return map(self.item, indices(self.axes))

    # Iterations that are independent have no order.
    __reversed__ = __iter__


def axis_range(*bounds: Any) -> Run:
    """`range(C)`, or `range(0, C, k)` where `k` is the length of C's inner axes."""
    start, end, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    if expression_of(start) != 0:
        stop("a loop skips a part of an axis")
    count = expression_of(end) / expression_of(step)
    if not count.is_integer:
        stop(f"a loop goes over {end} in blocks of {step}")
    return Run(axes_spanning(as_number(count)), lambda index: index * step)


def _is_loop_list(items: Any) -> bool:
    """Whether a list holds what the two rounds of a loop gave."""
    if not isinstance(items, list | tuple) or len(items) != 2:
        return False
    if not all(isinstance(item, Symbolic) for item in items):
        return False
    return any("#" in axis for axis in items[0].node.axes - items[1].node.axes)


def _as_run(items: Any) -> Run | None:
    array = shapes.gather(items) if _is_loop_list(items) else items
    if isinstance(array, Symbolic):
        return Run(array.dims[0], array.__getitem__)
    return array if isinstance(array, Run) else None


def length(items: Any) -> Any:
    run = _as_run(items)
    return len(items) if run is None else as_number(extent(run.axes))


def total(items: Iterable[Any], start: Any = 0) -> Any:
    listed = items if isinstance(items, Symbolic) else list(items)
    if isinstance(listed, Symbolic) or _is_loop_list(listed):
        return start + NumpyArray.call("sum", (listed, 0), {})
    return sum(listed, start)


def zipped(*sequences: Any, strict: bool = False) -> Iterable[Any]:
    runs = [run for run in map(_as_run, sequences) if run is not None]
    if len(runs) < len(sequences):
        return zip(*sequences, strict=strict)
    if any(set(run.axes) != set(runs[0].axes) for run in runs):
        stop("wrong axes: sequences along different axes are zipped", suspect=True)
    return Run(runs[0].axes, lambda index: tuple(run.item(index) for run in runs))


def enumerated(items: Any, start: int = 0) -> Iterable[Any]:
    run = _as_run(items)
    if run is None:
        return enumerate(items, start)
    return Run(run.axes, lambda index: (index + start, run.item(index)))


def nested(*loops: Any) -> Iterator[tuple[Any, ...]]:
    if not loops:
        return iter([()])
    return ((first, *rest) for first in loops[0] for rest in nested(*loops[1:]))


def ndindex(*lengths: Any) -> Iterator[tuple[Any, ...]]:
    counts = shapes.listed(lengths)
    return nested(*(axis_range(n) if isinstance(n, Size) else range(n) for n in counts))
