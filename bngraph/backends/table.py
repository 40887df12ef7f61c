"""The table of back ends, and the choice among those that can take a call."""

import os
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import NamedTuple

from bngraph.backends.fallback import Stepwise, Way
from bngraph.backends.interface import Library, Runner
from bngraph.backends.libraries.host import HostLibrary
from bngraph.backends.libraries.on_card import CardLibrary
from bngraph.backends.supplying import with_positions
from bngraph.errors import BackendError, OptionError
from bngraph.schedule.arrays import Call


class Backend(NamedTuple):
    takes: Callable[[Library], bool]
    # What makes a `Runner` from a call and a library. It is imported when it is first needed.
    maker: str
    # Its own plainer ways, by name, which are tried before the next back end.
    plainer: tuple[tuple[str, str], ...] = ()


def _on_host(library: Library) -> bool:
    return isinstance(library, HostLibrary)


# The first that takes an array is its default, and the others are its fallbacks, in order.
TABLE = {
    "cuda": Backend(
        lambda library: isinstance(library, CardLibrary) or library.gpu is not None,
        "cuda.preparing:cuda_runner",
        (("cuda with no grid barrier", "cuda.preparing:barrier_free_runner"),),
    ),
    "cpu": Backend(_on_host, "cpu.runner:cpu_runner"),
    "numpy": Backend(_on_host, "numpy_backend:NumpyRunner"),
    "operations": Backend(
        lambda library: library.name.startswith("PyTorch"), "operations.runner:OperationsRunner"
    ),
}


class use_backend:
    """Runs arrays on the named back end if it takes them: from now on, or within a `with`.

    `None` restores the defaults. A backward runs on the back end of its forward.
    """

    chosen = os.environ.get("BNGRAPH_BACKEND") or None

    def __init__(self, name: str | None) -> None:
        self._earlier, use_backend.chosen = use_backend.chosen, _checked(name)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        use_backend.chosen = self._earlier


def _checked(name: str | None) -> str | None:
    if name not in (None, *TABLE):
        raise OptionError(f"no back end is named {name!r}: choose one of {', '.join(TABLE)}")
    return name


def backends_for(library: Library, chosen: str | None) -> list[str]:
    """The back end that runs this library's arrays, and then its fallbacks."""
    able = [name for name, backend in TABLE.items() if backend.takes(library)]
    return able[able.index(chosen) :] if chosen and _checked(chosen) in able else able


def _make(maker: str, library: Library, call: Call) -> Runner:
    module, _, function = maker.partition(":")
    try:
        make = getattr(import_module(f"bngraph.backends.{module}"), function)
    except (ImportError, OSError) as error:
        raise BackendError(f"it cannot be loaded: {error}") from error
    return with_positions(make(call, library), call, library)


def prepare(call: Call, library: Library, chosen: str | None = None) -> Runner:
    """With `BNGRAPH_STRICT=1`, a back end that cannot run the call is an error."""
    ways = [
        Way(name, partial(_make, maker, library))
        for backend in backends_for(library, chosen)
        for name, maker in ((backend, TABLE[backend].maker), *TABLE[backend].plainer)
    ]
    stepwise = Stepwise(call, ways)
    # Only a card refuses a call that it has prepared.
    return stepwise if isinstance(library, CardLibrary) else stepwise.current[1]
