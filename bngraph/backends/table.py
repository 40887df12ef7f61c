"""The table of back ends, and the choice among those that can take a call."""

import os
import warnings
from collections.abc import Callable
from importlib import import_module
from typing import NamedTuple

from bngraph.backends.interface import Library, Runner
from bngraph.backends.libraries.host import HostLibrary
from bngraph.backends.supplying import with_positions
from bngraph.errors import BackendError, OptionError
from bngraph.schedule.arrays import Call


class Backend(NamedTuple):
    takes: Callable[[Library], bool]
    # What makes a `Runner` from a call and a library. It is imported when it is first needed.
    maker: str


def _on_host(library: Library) -> bool:
    return isinstance(library, HostLibrary)


# The first that takes an array is its default, and the others are its fallbacks, in order.
TABLE = {
    "cuda": Backend(lambda library: library.gpu is not None, "cuda.tuning:tuned_runner"),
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


def _maker(name: str) -> Callable[[Call, Library], Runner]:
    module, _, function = TABLE[name].maker.partition(":")
    try:
        maker: Callable[..., Runner] = getattr(
            import_module(f"bngraph.backends.{module}"), function
        )
    except (ImportError, OSError) as error:
        raise BackendError(f"it cannot be loaded: {error}") from error
    return maker


def prepare(call: Call, library: Library, chosen: str | None = None) -> Runner:
    """With `BNGRAPH_STRICT=1`, a back end that cannot prepare the call is an error."""
    name, *fallbacks = backends_for(library, chosen)
    try:
        return with_positions(_maker(name)(call, library), call, library)
    except BackendError as error:
        if not fallbacks or os.environ.get("BNGRAPH_STRICT", "0") not in ("", "0"):
            raise
        if name not in _warned:
            _warned.add(name)
            warnings.warn(f"bngraph runs on {fallbacks[0]}, not {name}: {error}", stacklevel=2)
    return prepare(call, library, fallbacks[0])


_warned: set[str] = set()
