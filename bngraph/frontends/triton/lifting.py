"""Follows a launcher's launches on symbolic tensors, for every configuration of the autotuner."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from unittest import mock

import sympy
import triton

from bngraph.frontends.kernels.accesses import Region
from bngraph.frontends.kernels.lifter import Lifter
from bngraph.frontends.kernels.session import active, stop_at
from bngraph.frontends.kernels.strides import region_of
from bngraph.frontends.traces import Untraceable
from bngraph.frontends.tracing.array import Symbolic
from bngraph.frontends.tracing.memory import WHOLE, Buffer
from bngraph.frontends.tracing.quotients import PowerOfTwo
from bngraph.frontends.tracing.session import stop
from bngraph.frontends.tracing.sizes import Size, as_number, expression_of
from bngraph.frontends.tracing.torch_functions import TorchArray
from bngraph.frontends.tracing.watching import unwatched
from bngraph.frontends.triton.dialect import python_function
from bngraph.frontends.triton.launching import KernelCall, launching
from bngraph.graph.node import Node

MULTIPROCESSORS = sympy.Symbol("multiprocessors", integer=True, positive=True)


def _next_power_of_two(number: Any) -> Any:
    return as_number(PowerOfTwo(expression_of(number))) if number > 0 else 0


class _Written(NamedTuple):
    nodes: list[Node]
    uses_half: bool
    relied_on: set[Any]


@dataclass
class Lifting:
    """Most ways through a launcher make the same launches, so what each has written is kept."""

    _written: dict[Any, list[_Written]] = field(default_factory=lambda: defaultdict(list))

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with (
            mock.patch.object(triton.next_power_of_2, "fn", _next_power_of_two),
            launching(self._launch),
        ):
            yield

    def _launch(self, choices: list[KernelCall]) -> None:
        if choices[0].doubt:
            stop(choices[0].doubt)
        arrays = (
            each for each in _flat(choices[0].arguments.values()) if isinstance(each, TorchArray)
        )
        buffers = list(dict.fromkeys(each.buffer for each in arrays))
        before, results = [dict(each.cells) for each in buffers], set()
        runs = [(each, False) for each in choices] + [(e, True) for e in choices[:1] if e.tuner]
        for launch, tunes in runs:
            for buffer, cells in zip(buffers, before, strict=True):
                buffer.cells = dict(cells)
            launch.perform(lambda each: self._lift(each, buffers), tunes=tunes)
            results.add(tuple(each.read(WHOLE) for each in buffers))
            if len(results) > 1 and tunes:
                stop("the runs that the autotuner times may change the result of a first call")
            if len(results) > 1:
                stop(
                    f"{launch.configuration} gives another formula than {choices[0].configuration}"
                )

    def _lift(self, launch: KernelCall, buffers: list[Buffer]) -> None:
        session = active()
        regions = {
            id(array): region_of(name, array)
            for name, value in launch.arguments.items()
            for array in _flat([value])
            if isinstance(array, TorchArray)
        }

        def described(value: Any) -> Any:
            if region := regions.get(id(value)):
                at = buffers.index(value.buffer), value.picks, region.layout, region.is_writable
                return at, value.buffer.read(WHOLE), region.kind
            if isinstance(value, Size):
                return session.with_known_values(value.expression)
            return value.node if isinstance(value, Symbolic) else (type(value), value)

        def state() -> tuple[int, ...]:
            return len(session.guards), len(session.facts), session.assumptions

        given = _flat([*launch.arguments.values(), launch.grid])
        key = python_function(launch.kernel), tuple(session.pinned.items()), *map(described, given)
        known = {*session.guards, *session.facts}
        if earlier := next((e for e in self._written[key] if e.relied_on <= known), None):
            session.uses_half |= earlier.uses_half
            for buffer, node in zip(buffers, earlier.nodes, strict=True):
                if node is not buffer.read(WHOLE):
                    buffer.write(WHOLE, node)
            return
        before, used_half = state(), session.uses_half
        session.uses_half, session.relied_on = False, set()
        with unwatched():
            _run(launch, regions)
        if state() == before:
            nodes = [each.read(WHOLE) for each in buffers]
            self._written[key].append(_Written(nodes, session.uses_half, {*session.relied_on}))
        session.uses_half |= used_half


def _flat(values: Any) -> list[Any]:
    return [
        item for each in values for item in (_flat(each) if isinstance(each, tuple) else [each])
    ]


def _run(
    launch: KernelCall, regions: dict[int, Region], splits: dict[int, Any] | None = None
) -> None:
    """A kernel that divides a program id gets a second try, with that id taken as two."""
    before = {each.array.buffer: dict(each.array.buffer.cells) for each in regions.values()}
    lifter = Lifter(launch.grid, splits)
    try:
        launch.run(lifter, lambda _, array: lifter.pointer(regions[id(array)]))
        lifter.accesses.check_order()
    except Untraceable:
        if splits or not lifter.divisors:
            raise
        active().stopped = None
        for buffer, cells in before.items():
            buffer.cells = cells
        _run(launch, regions, lifter.divisors)
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        stop_at(lifter.site, f"symbolic values cannot pass through it ({cause})")
