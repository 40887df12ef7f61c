"""The sizes at which a kernel is likely to fail, and words for those at which it does."""

import math
from collections.abc import Callable, Collection, Iterator

from bngraph.checker.candidates import Probe
from bngraph.checker.reference import Reference
from bngraph.checker.samples import usual_sizes
from bngraph.frontends.axes import Sizes

_LONGEST_AXIS, _MOST_ELEMENTS, _MOST_NUMBERS = 140_000, 40_000, 6
# Up to here an axis is short only so that the example is small.
_SHORT = 3


def size_probes(
    reference: Reference, blocks: Collection[int], numbers: Collection[int], *, few: bool
) -> Iterator[Probe]:
    """An axis that fills a block, or takes two and a part; and one just past each number."""
    usual = usual_sizes(reference)
    free = [axis for axis in usual if axis not in reference.fixed_sizes]
    limits = sorted(n for n in numbers if max(usual.values()) < n < _LONGEST_AXIS)
    limits = limits[: _MOST_NUMBERS // 2] + limits[-_MOST_NUMBERS // 2 :]
    lengths = {2 * block + 3 for block in blocks}
    if not few:
        lengths |= {*blocks, *limits, *(n + 1 for n in (*blocks, *limits))}
        lengths |= {2 * n + 3 for n in limits if n < _MOST_ELEMENTS // 8}
    for length in sorted(n for n in lengths if _SHORT < n < _LONGEST_AXIS):
        for axis in dict.fromkeys([*free[:2], *free[-1:]]):
            others = dict.fromkeys(free, 1) | dict.fromkeys([*free[:1], *free[-1:]], _SHORT)
            yield Probe(others | {axis: length}, "")
    if len(free) > 1 and lengths:
        each = min(max(lengths), math.isqrt(_MOST_ELEMENTS))
        yield Probe(dict.fromkeys(free, 1) | {free[0]: each + 2, free[-1]: each}, "")


def size_condition(reference: Reference, smallest: Sizes, fails: Callable[[Sizes], bool]) -> str:
    """What it takes for a failure that has been shrunk to `smallest`, as far as runs can tell."""
    found = []
    for axis, length in smallest.items():
        if axis in reference.fixed_sizes or length == 1:
            continue
        above = 1 << length.bit_length()
        passes = [not fails({**smallest, axis: n}) for n in (above // 2, above, 2 * above)]
        if all(passes) and all(fails({**smallest, axis: above + n}) for n in (1, above // 2)):
            found.append(f"{axis} is no power of two")
        elif length > _SHORT and not fails({**smallest, axis: length - 1}):
            alone = passes[1] and not fails({**smallest, axis: length + 1})
            found.append(f"{axis} {'==' if alone else '>='} {length}")
    return " and ".join(found)
