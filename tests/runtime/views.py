"""The same values under other strides and alignments."""

import numpy as np


def rearranged(array, rng):
    """A view of fresh memory: in any order of axes, with gaps, reversals or a shifted start."""
    order = rng.permutation(array.ndim) if rng.random() < 0.5 else np.arange(array.ndim)
    steps = [int(rng.choice([1, 1, 1, 1, 2, -1])) for _ in order]
    starts = [int(rng.choice([0, 0, 0, 1])) for _ in order]
    lengths = [array.shape[axis] for axis in order]
    room = [start + n * abs(step) for start, n, step in zip(starts, lengths, steps, strict=True)]
    memory = np.zeros(room, array.dtype)
    view = memory[(*(slice(start, None) for start in starts), ...)]
    view = view[(*(slice(None, None, step) for step in steps), ...)].transpose(np.argsort(order))
    view[...] = array
    return view


def broadcast(array, rng):
    """Repeats the first slice along some axes, with a stride of 0."""
    index = tuple(slice(0, 1) if rng.random() < 0.5 else slice(None) for _ in array.shape)
    return np.broadcast_to(array[index].copy(), array.shape)


def read_only(array):
    view = array.view()
    view.flags.writeable = False
    return view
