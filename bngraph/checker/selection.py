"""Finds out by running it at which ranks, and on which kind of array, a function works."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace

from bngraph.checker.arrays import Handover, check_device
from bngraph.checker.calling import CallError, ResultError
from bngraph.checker.candidates import Candidate
from bngraph.checker.function import PythonFunction
from bngraph.checker.matching import reshaped
from bngraph.checker.reference import Reference
from bngraph.checker.samples import Recipe, usual_sizes
from bngraph.checker.trials import UNITS, Tester, Trial
from bngraph.errors import ShapeError
from bngraph.frontends.axes import Sizes

# Makes the candidate for one rank, given the name of an array library.
Maker = Callable[[str], Candidate]


@dataclass(frozen=True)
class Start:
    """A way to call the function that works, and its first result."""

    tester: Tester
    first: Trial

    @property
    def failures(self) -> int:
        return sum(map(self.first.fails, self.first.excess)) + len(self.first.wrong_outputs)


@dataclass
class Selection:
    """`given` has the names of the options that the user set."""

    handover: Handover
    shape: Sequence[int] | None
    given: Collection[str]
    _errors: list[CallError] = field(default_factory=list)

    def starts(self, groups: Sequence[Sequence[Maker]], libraries: Sequence[str]) -> list[Start]:
        """The ranks that work, of the first group in which any does."""
        for library in libraries:
            check_device(library, self.handover.device)
            for parameters in (False, True):
                for group in groups:
                    tries = [self._best(make, library, parameters) for make in group]
                    if any(tries):
                        return list(filter(None, tries))
                if any(isinstance(error, ResultError) for error in self._errors):
                    break
        raise max(self._errors, key=lambda error: error.line)

    def _best(self, make: Maker, library: str, parameters: bool) -> Start | None:
        """The first form of the arguments that agrees, or else the one that comes nearest."""
        running: list[Start] = []
        try:
            candidate = make(library)
        except CallError as error:
            self._errors.append(error)
            return None
        for variant in self._variants(candidate, parameters):
            try:
                running.append(self._start(variant))
            except CallError as error:
                self._errors += [] if parameters else [error]
            if running and not running[-1].failures:
                break
        return min(running, key=lambda start: start.failures, default=None)

    def _variants(self, candidate: Candidate, parameters: bool) -> Iterable[Candidate]:
        if not isinstance(candidate, PythonFunction):
            return [candidate]
        reference = candidate.reference
        # An axis's default size may be written into the function, or read from its arguments.
        kept = {axis for name in self.given for axis in reference.lengths.get(name, ())}
        kept.update(reference.short_axes)
        given = {axis: n for axis, n in reference.fixed_sizes.items() if axis in kept or self.shape}
        free = [] if given == reference.fixed_sizes else [replace(reference, fixed_sizes=given)]
        return (
            replace(form, reference=each, all_half=all_half)
            for all_half in ((False, True) if self.handover.dtype.endswith("16") else (False,))
            for each in (*free, reference)
            for form in reshaped(candidate, parameters=parameters)
        )

    def _start(self, candidate: Candidate) -> Start:
        reference = candidate.reference
        tester = Tester(candidate, self.handover, UNITS[self.handover.dtype])
        sizes = _sizes_of(reference, self.shape) if self.shape else usual_sizes(reference)
        return Start(tester, tester.test(tester.draw(sizes, Recipe())))


def _sizes_of(reference: Reference, shape: Sequence[int]) -> Sizes:
    """The sizes of all axes, given the shape of the first input."""
    sizes = usual_sizes(reference)
    for dim, length in zip(reference.first.dims, shape, strict=True):
        free = [axis for axis in dim if axis not in reference.fixed_sizes]
        sizes |= dict.fromkeys(free, 1)
        known = math.prod(sizes[axis] for axis in dim)
        sizes |= dict.fromkeys(free[-1:], length // known)
        if not length or length % known or (length != known and not free):
            parts = ", ".join(f"{axis}={sizes[axis]}" for axis in dim if axis not in free)
            advice = (
                f"{parts}: give another with --set" if parts else "a test, which needs elements"
            )
            raise ShapeError(f"the length {length} in shape {tuple(shape)} does not fit {advice}")
    if not reference.allows(sizes):
        raise ShapeError(f"the forward does not accept the shape {tuple(shape)}")
    return sizes
