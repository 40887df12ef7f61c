"""The same call at other lengths, with arrays that lie in memory in the same pattern."""

from collections.abc import Callable
from dataclasses import replace

from bngraph.schedule.arrays import VECTOR_BYTES, Call, Storage


def resized(call: Call, new_length: Callable[[int], int]) -> Call:
    """Gaps between rows shrink to their remainders by a vector. `forms` is left as it was."""
    lengths = {axis: tuple(map(new_length, each)) for axis, each in call.lengths.items()}

    def laid_out(array: Storage) -> Storage:
        strides, covered, now_covered = dict.fromkeys(array.strides, 0), 1, 1
        for (axis, i), stride in sorted(array.strides.items(), key=lambda item: abs(item[1])):
            if stride and lengths[axis][i] > 1:
                gap = abs(stride) - covered
                step = now_covered + (gap and (gap % VECTOR_BYTES or VECTOR_BYTES))
                strides[axis, i] = step if stride > 0 else -step
                covered, now_covered = abs(stride) * call.lengths[axis][i], step * lengths[axis][i]
        return Storage(array.dtype, strides, array.alignment, array.packing)

    return replace(call, lengths=lengths, storage={n: laid_out(a) for n, a in call.storage.items()})
