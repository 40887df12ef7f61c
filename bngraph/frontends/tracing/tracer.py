"""Sets up one symbolic run of the user's code."""

import contextlib
import io
import sys
import threading
import traceback
import warnings
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

from bngraph.frontends.axes import Dims, Value, dims_text, flat
from bngraph.frontends.traces import Site, Untraceable
from bngraph.frontends.tracing.array import Symbolic, lift
from bngraph.frontends.tracing.memory import UNINITIALISED, WHOLE
from bngraph.frontends.tracing.numpy_functions import NumpyArray
from bngraph.frontends.tracing.session import ACTIVE, Session, stop
from bngraph.frontends.tracing.stand_ins import standing_in, user_namespaces
from bngraph.frontends.tracing.torch_functions import TorchArray
from bngraph.graph.node import Node

# The stand-ins are put in the user's own modules, which every thread shares.
_one_at_a_time = threading.RLock()


@contextlib.contextmanager
def tracing(session: Session, functions: Iterable[Any]) -> Iterator[None]:
    """Whatever goes wrong inside is raised as `Untraceable`, with the user's line."""
    token = ACTIVE.set(session)
    try:
        with (
            _one_at_a_time,
            warnings.catch_warnings(action="ignore"),
            contextlib.redirect_stdout(io.StringIO()),
            standing_in(user_namespaces(functions)),
            _noting_names(),
        ):
            yield
    except (Exception, SystemExit) as error:
        reason = f"symbolic values cannot pass through it ({type(error).__name__}: {error})"
        raise session.stopped or Untraceable(reason, _failure_site(error, session)) from None
    finally:
        ACTIVE.reset(token)
    if session.stopped:
        raise session.stopped
    if session.loops:
        raise Untraceable("a loop over an axis is left early")


@contextlib.contextmanager
def _noting_names() -> Iterator[None]:
    """A profiler that is running could not be put back, so it is left alone and names are lost."""
    if sys.getprofile() is not None:
        yield
        return
    sys.setprofile(_note_names)
    try:
        yield
    finally:
        sys.setprofile(None)


def _note_names(frame: FrameType, event: str, _: object) -> None:
    if event == "return" and (session := ACTIVE.get(None)):
        own = id(frame.f_globals) in session.namespaces and frame.f_code.co_name[0] != "<"
        for name, value in frame.f_locals.items() if own else ():
            if isinstance(value, Symbolic) and not value.key and name.strip("_"):
                session.names.setdefault(value.buffer.cells[WHOLE], name)


def _failure_site(error: BaseException, session: Session) -> Site | None:
    sites = [
        Site(frame.f_code.co_filename, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if id(frame.f_globals) in session.namespaces
    ]
    return sites[-1] if sites else None


def symbolic_argument(name: str, value: Value, library: str) -> Symbolic:
    kind = TorchArray if library == "torch" else NumpyArray
    array = kind.holding(value.node, value.dims, boolean=value.node.boolean)
    array.buffer.argument = name
    return array


def traced_value(result: Any) -> Value:
    array = lift(result)
    node = array.node
    if UNINITIALISED.axes <= node.axes:
        stop("a result depends on memory that was never written", suspect=True)
    if not node.axes <= set(flat(array.dims)):
        stop("a result depends on the order of a loop's iterations")
    return Value(node, array.dims)


def traced_node(result: Any, dims: Dims) -> Node:
    """The graph of a result that must have the dimensions `dims`."""
    value = traced_value(result)
    for own, wanted in zip(value.dims, dims, strict=True):
        if own != wanted and not value.node.axes.isdisjoint(own):
            stop(
                f"wrong axes: a result runs over {dims_text(value.dims)}, not {dims_text(dims)}",
                suspect=True,
            )
    return value.node
