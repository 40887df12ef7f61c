"""Sums the gradients of inputs that were broadcast back to their own shapes."""

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache

from bngraph.graph.node import input_node, sum_over
from bngraph.graph.slicing import split_axes
from bngraph.schedule.arrays import Call, StridedDim
from bngraph.schedule.program import Program, Result, relabel

Summed = tuple[tuple[str, tuple[StridedDim, ...]], ...]


def _axis(dim: StridedDim) -> str:
    return f"{dim[0]}#{dim[1]}"


def summed_back(call: Call, summed: Mapping[str, tuple[StridedDim, ...]]) -> Call:
    """Each dim becomes an axis of its own, so that the named results can be summed over some."""
    ranks = tuple((axis, len(lengths)) for axis, lengths in call.lengths.items())
    lengths = {
        _axis((axis, i)): (length,)
        for axis, own in call.lengths.items()
        for i, length in enumerate(own)
    }
    storage = {
        name: replace(
            each,
            strides={
                (_axis(dim), 0): stride
                for dim, stride in each.strides.items()
                if dim not in summed.get(name, ())
            },
        )
        for name, each in call.storage.items()
    }
    program = _program(call.program, ranks, tuple(summed.items()))
    return replace(call, program=program, lengths=lengths, storage=storage, short_axes=())


@lru_cache(maxsize=256)
def _program(program: Program, ranks: tuple[tuple[str, int], ...], summed: Summed) -> Program:
    parts = {axis: [_axis((axis, i)) for i in range(rank)] for axis, rank in ranks}
    image = split_axes([*program.given.values(), *(each.node for each in program.results)], parts)
    given, results = {name: image[node] for name, node in program.given.items()}, []
    for result in program.results:
        name, node = result.name, image[result.node]
        over = {_axis(dim) for dim in dict(summed).get(name, ())}
        axes = frozenset(part for axis in result.axes for part in parts[axis]) - over
        if name in given and over:
            # What is added to is left out of the sum.
            own = node.args[1] if node.op == "add" else node * 0
            given[name] = input_node(given[name].attr, axes)
            results.append(Result(name, given[name] + sum_over(own, over), axes))
        else:
            results.append(Result(name, sum_over(node, over), axes))
    return Program(program.name, given, tuple(results), relabel(program.labels, image))
