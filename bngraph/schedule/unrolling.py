"""Takes a call apart along its short axes, so that kernels see each slice as an array of its own.

Unbinding is then no reduction, and stacking no selection: a packed gated unit is elementwise.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from math import gcd
from typing import NamedTuple

from bngraph.graph.slicing import slice_of, slices
from bngraph.schedule.arrays import Call
from bngraph.schedule.program import Program, Result


class View(NamedTuple):
    array: str
    offset_bytes: int


def unrolled(call: Call) -> tuple[Call, Mapping[str, View]]:
    """The new call, and where its slices lie. It allocates no result that has such an axis."""
    views: dict[str, View] = {}
    for axis in call.short_axes:
        count, storage = call.lengths[axis][0], {}
        for name, whole in call.storage.items():
            if (axis, 0) not in whole.strides:
                storage[name] = whole
                continue
            strides = {dim: stride for dim, stride in whole.strides.items() if dim[0] != axis}
            array, start = views.get(name, View(name, 0))
            for index in range(count):
                offset = index * whole.strides[axis, 0] * whole.item_bytes
                views[f"{name}[{index}]"] = View(array, start + offset)
                alignment = gcd(whole.alignment, offset)
                storage[f"{name}[{index}]"] = replace(whole, strides=strides, alignment=alignment)
        call = replace(
            call,
            program=_program(call.program, axis, count),
            storage=storage,
            forms={name: form for name, form in call.forms.items() if name in storage},
            packable=call.packable.intersection(storage),
        )
    return replace(call, short_axes=()), views


@lru_cache(maxsize=256)
def _program(program: Program, axis: str, count: int) -> Program:
    given, known = {}, {}
    for name, node in program.given.items():
        if axis not in node.axes:
            given[name], known[node] = node, [node] * count
        elif node.op != "position":
            known[node] = [slice_of(node, name, axis, index) for index in range(count)]
            given |= {part.attr: part for part in known[node]}
    image = slices((result.node for result in program.results), axis, count, known)
    results = [
        Result(
            f"{each.name}[{index}]" if axis in each.axes else each.name, node, each.axes - {axis}
        )
        for each in program.results
        for index, node in enumerate(image[each.node][: count if axis in each.axes else 1])
    ]
    labels = {image[n][0]: name for n, name in program.labels.items() if n in image}
    return Program(program.name, given, tuple(results), labels, program.unrolled | {axis})
