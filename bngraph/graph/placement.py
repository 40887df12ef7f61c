"""Views an array with one dimension for each axis of a graph, and back, in any array library."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np


class Placement(NamedTuple):
    shape: tuple[int, ...]
    split: tuple[int, ...]
    inward: tuple[int, ...]
    outward: tuple[int, ...]
    aligned: tuple[int, ...]

    def enter(self, array: Any, permute: Callable[..., Any] = np.transpose) -> Any:
        """The result has length 1 along each axis that the array lacks."""
        return permute(array.reshape(self.split), self.inward).reshape(self.aligned)

    def leave(
        self,
        value: Any,
        permute: Callable[..., Any] = np.transpose,
        spread: Callable[..., Any] = np.broadcast_to,
    ) -> Any:
        """The inverse of `enter`. It also spreads `value` over the array's axes that it lacks."""
        ordered = spread(value, self.aligned).reshape([self.split[at] for at in self.inward])
        return permute(ordered, self.outward).reshape(self.shape)


def place(own: Sequence[Any], sizes: Mapping[Any, int], shape: Sequence[int] = ()) -> Placement:
    """For an array of `shape` that holds the axes `own`, in a graph whose axes have `sizes`."""
    ordered = [axis for axis in sizes if axis in own]
    return Placement(
        shape=tuple(shape),
        split=tuple(sizes[axis] for axis in own),
        inward=tuple(map(own.index, ordered)),
        outward=tuple(map(ordered.index, own)),
        aligned=tuple(size if axis in own else 1 for axis, size in sizes.items()),
    )
