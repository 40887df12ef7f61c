"""Finds out by running it at which ranks, and on which kind of array, a function works."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from bngraph.checker.arrays import Storage, check_device
from bngraph.checker.axes import Sizes
from bngraph.checker.calling import CallError, ResultError
from bngraph.checker.candidates import Candidate, Function
from bngraph.checker.matching import reshaped
from bngraph.checker.reference import Reference
from bngraph.checker.samples import Recipe, usual_sizes
from bngraph.checker.trials import UNITS, Tester, Trial
from bngraph.errors import ShapeError

# Makes the candidate for one rank, given the name of an array library.
Maker = Callable[[str], Candidate]


@dataclass(frozen=True)
class Start:
    """A way to call the function that works, and its first result."""

    tester: Tester
    first: Trial

    @property
    def failures(self) -> int:
        return sum(map(self.first.fails, self.first.excess))


def select(
    groups: Sequence[Sequence[Maker]],
    libraries: Sequence[str],
    storage: Storage,
    shape: Sequence[int] | None,
) -> list[Start]:
    """The ranks that work, from the first group of ranks that agrees or else the first that runs."""
    errors: list[CallError] = []
    for library in libraries:
        check_device(library, storage.device)
        for parameters in (False, True):
            found: list[list[Start]] = []
            for group in groups:
                tries = (_best(make, library, parameters, storage, shape, errors) for make in group)
                found.append(list(filter(None, tries)))
                if any(not start.failures for start in found[-1]):
                    return found[-1]
            if any(found):
                return next(filter(None, found))
            if any(isinstance(error, ResultError) for error in errors):
                break
    raise max(errors, key=lambda error: error.line)


def _best(
    make: Maker, library: str, parameters: bool, storage: Storage, shape: Sequence[int] | None,
    errors: list[CallError],
) -> Start | None:  # fmt: skip
    """The first form of the arguments that agrees, or else the one that comes nearest."""
    running: list[Start] = []
    try:
        variants = _variants(make(library), parameters, storage, shape)
    except CallError as error:
        errors.append(error)
        return None
    for variant in variants:
        try:
            running.append(_start(variant, storage, shape))
        except CallError as error:
            errors += [] if parameters else [error]
        if running and not running[-1].failures:
            break
    return min(running, key=lambda start: start.failures, default=None)


def _variants(
    candidate: Candidate, parameters: bool, storage: Storage, shape: Sequence[int] | None
) -> Iterable[Candidate]:
    if not isinstance(candidate, Function):
        return [candidate]
    reference = candidate.reference
    # A size that an option sets may be written into the function, or read from its arguments.
    free = [replace(reference, fixed_sizes={})] if reference.fixed_sizes and not shape else []
    return (
        replace(form, reference=each, all_half=all_half)
        for all_half in ((False, True) if storage.dtype.endswith("16") else (False,))
        for each in (*free, reference)
        for form in reshaped(candidate, parameters=parameters)
    )


def _start(candidate: Candidate, storage: Storage, shape: Sequence[int] | None) -> Start:
    reference = candidate.reference
    tester = Tester(candidate, storage, UNITS[storage.dtype])
    sizes = sizes_of(reference, shape) if shape else usual_sizes(reference)
    return Start(tester, tester.test(tester.draw(sizes, Recipe())))


def sizes_of(reference: Reference, shape: Sequence[int]) -> Sizes:
    """The sizes of all axes, given the shape of the first input."""
    sizes = usual_sizes(reference)
    for dim, length in zip(reference.first.dims, shape, strict=True):
        free = [axis for axis in dim if axis not in reference.fixed_sizes]
        sizes |= dict.fromkeys(free, 1)
        known = math.prod(sizes[axis] for axis in dim)
        sizes |= dict.fromkeys(free[-1:], length // known)
        if not length or length % known or (length != known and not free):
            parts = ", ".join(f"{axis}={sizes[axis]}" for axis in dim if axis not in free)
            raise ShapeError(
                f"a length of {length} in shape {tuple(shape)} does not fit {parts or 'an axis with elements'}"
            )
    if not reference.allows(sizes):
        raise ShapeError(f"the forward does not accept the shape {tuple(shape)}")
    return sizes
