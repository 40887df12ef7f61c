"""Goes on in a plainer way when one way to run a call fails."""

import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from bngraph.backends.interface import LaunchRefused, Runner
from bngraph.errors import BackendError
from bngraph.schedule.arrays import Call

_warned: set[str] = set()
_strict_scopes: list[None] = []


class Way(NamedTuple):
    name: str
    make: Callable[[Call], Runner]


@contextmanager
def strictly() -> Iterator[None]:
    """Within it a failure is an error on every thread, as with `BNGRAPH_STRICT=1`."""
    _strict_scopes.append(None)
    try:
        yield
    finally:
        _strict_scopes.pop()


def _is_strict() -> bool:
    return bool(_strict_scopes) or os.environ.get("BNGRAPH_STRICT", "0") not in ("", "0")


class Stepwise:
    """Runs a call in the first way that works. It warns once for each way that it ends up on."""

    def __init__(self, call: Call, ways: Sequence[Way]) -> None:
        self.ways = ways
        at, runner, failure = self._start(call, 0, None)
        self.current, self.packed = (at, runner), runner.packed
        # A backward may already be prepared for these, so later ways must keep them.
        self.call = call.packed_as(self.packed)
        self._warn(failure)

    @property
    def way(self) -> str:
        return self.ways[self.current[0]].name

    def __call__(self, given: Mapping[str, Any], addresses: Mapping[str, int]) -> dict[str, Any]:
        (at, runner), failure = self.current, None
        while True:
            try:
                results = runner(given, addresses)
            except LaunchRefused as refusal:
                at, runner, failure = self._start(self.call, at + 1, refusal)
                self.current = at, runner
                continue
            if failure:
                self._warn(failure)
            return results

    def _start(
        self, call: Call, at: int, failure: BackendError | None
    ) -> tuple[int, Runner, BackendError | None]:
        """The first way from `at` on that can be prepared, and why the one before it failed."""
        while not failure or (at < len(self.ways) and not _is_strict()):
            try:
                return at, self.ways[at].make(call), failure
            except BackendError as error:
                at, failure = at + 1, error
        raise failure

    def _warn(self, failure: BackendError | None) -> None:
        if failure and self.way not in _warned:
            _warned.add(self.way)
            message = f"bngraph runs on {self.way}, not {self.ways[0].name}: {failure}"
            warnings.warn(message, stacklevel=2)
