"""Runners that give another runner the arrays which its call has beyond the caller's."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from bngraph.backends.interface import Library, Runner
from bngraph.schedule.arrays import Call
from bngraph.schedule.unrolling import View, unrolled


class _WithPositions:
    def __init__(self, runner: Runner, arrays: Mapping[str, Any], library: Library) -> None:
        self.runner, self.packed, self.arrays = runner, runner.packed, arrays
        self.addresses = {name: library.address(array) for name, array in arrays.items()}

    def __call__(self, given: Mapping[str, Any], addresses: Mapping[str, int]) -> dict[str, Any]:
        return self.runner({**given, **self.arrays}, {**addresses, **self.addresses})


def with_positions(runner: Runner, call: Call, library: Library) -> Runner:
    arrays = {
        name: library.from_numpy(np.arange(call.storage[name].elements(call.lengths), dtype="f4"))
        for name in call.program.given
        if name.startswith("#position")
    }
    return _WithPositions(runner, arrays, library) if arrays else runner


class _OnSlices:
    def __init__(
        self, runner: Runner, call: Call, inner: Call, views: Mapping[str, View], library: Library
    ) -> None:
        self.runner, self.packed, self.views, self.library = runner, runner.packed, views, library
        self.forms = {name: form for name, form in call.forms.items() if name not in inner.forms}

    def __call__(self, given: Mapping[str, Any], addresses: Mapping[str, int]) -> dict[str, Any]:
        with self.library.activate():
            results = {name: self.library.empty(form) for name, form in self.forms.items()}
        located = {**addresses, **{n: self.library.address(each) for n, each in results.items()}}
        located |= {name: located[array] + offset for name, (array, offset) in self.views.items()}
        return results | self.runner(given, located)


def on_slices(make: Callable[[Call], Runner], call: Call, library: Library) -> Runner:
    """For a back end that needs only addresses."""
    inner, views = unrolled(call)
    return _OnSlices(make(inner), call, inner, views, library) if views else make(inner)
