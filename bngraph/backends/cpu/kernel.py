"""The one skeleton: for each task, for each of its slabs, each sweep in turn.

Its words say which steps a launch takes, so the same code runs a group whole, or, where cells are
cut into parts, one sweep or one merge at a time.
"""

from collections.abc import Hashable
from functools import lru_cache, partial
from typing import NamedTuple

from bngraph.backends.cpu.function import LlvmFunction
from bngraph.backends.cpu.memory import Address
from bngraph.backends.cpu.slab import PARTIALS, Slab, Variant
from bngraph.backends.cpu.sweep import Sweep
from bngraph.backends.cpu.values import TRUTH, Vector


class KernelText(NamedTuple):
    text: str
    # The words that each call gives: addresses, and then Python numbers.
    arrays: tuple[str, ...]
    numbers: tuple[str, ...]
    # The keys of the words that follow them.
    fixed: tuple[Hashable, ...]


@lru_cache(maxsize=1024)
def kernel_text(variant: Variant) -> KernelText:
    group, dtypes = variant.group, dict(variant.dtypes)
    arrays = (*dtypes, PARTIALS)
    numbers = tuple(name for name in group.loads.values() if name not in dtypes)
    function = LlvmFunction([("given", name) for name in arrays + numbers])
    word, begin, end = function.word, function.begin, function.end
    with function.loop(begin, end) as step:
        task = word("backwards").to(TRUTH).select(begin + end - 1 - step, step)
        part, owner = divmod(task, word("owners"))
        line, chunk = divmod(owner, word("chunks"))
        starts = _line_starts(function, variant, line)
        for store in group.column_sums:
            starts[store.name] = function.array(store.name, dtypes[store.name])
            starts[store.name] += owner * word("share")
        first = chunk * word("chunk")
        last = (first + word("chunk")).at_most(word("cells"))
        with function.loop(first, last, word("slab")) as start:
            slab = Slab(function, group, starts, start, (last - start).at_most(word("slab")))
            _write_slab(slab, variant, line, part, start.compare("==", first))
    fixed = tuple(function.keys[len(arrays + numbers) :])
    return KernelText(function.finish(), arrays, numbers, fixed)


def _line_starts(function: LlvmFunction, variant: Variant, line: Vector) -> dict[str, Address]:
    shares = {store.name for store in variant.group.column_sums}
    starts = {n: function.array(n, dtype) for n, dtype in variant.dtypes if n not in shares}
    for loop in (f"line{k}" for k in reversed(range(variant.line_loops))):
        line, position = divmod(line, function.word("length", loop))
        for name in starts:
            starts[name] += position * function.word("stride", loop, name)
    return starts


def _slot(slab: Slab, level: int, line: Vector, part: Vector) -> Address:
    """Where one part leaves this slab's totals of one stage."""
    word = slab.function.word
    index = (line * word("slabs") + divmod(slab.start, word("slab"))[0]) * word("parts") + part
    width = word("pitch") * len(slab.group.stages[level].accumulators)
    return slab.function.array(PARTIALS, "float64") + word("partials", level) + index * width


def _write_slab(
    slab: Slab, variant: Variant, line: Vector, part: Vector, first_slab: Vector
) -> None:
    function, group, word = slab.function, slab.group, slab.function.word
    for level in range(group.sweeps):
        with function.when(word("sweeps", level)):
            Sweep(slab, variant, level, first_slab).write(part)
        if level < len(group.stages):
            slab.exchange(level, partial(_slot, slab, level, line), part)
            with function.when(word("settles", level)):
                if variant.folded:
                    slab.merge_neighbours(group.stages[level])
                for step in group.rounds:
                    if step.level == level + 1:
                        slab.run_round(step)
    if group.cell_stores:
        with function.when(word("finishes").to(TRUTH) & part.compare("==", 0)):
            slab.store_results()
