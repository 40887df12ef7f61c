"""Watches the user's code instruction by instruction, on symbolic arrays and on real ones."""

import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

from bngraph.frontends.traces import Jump, Site, Untraceable
from bngraph.frontends.tracing.array import Symbolic
from bngraph.frontends.tracing.memory import WHOLE
from bngraph.frontends.tracing.session import Session
from bngraph.frontends.tracing.surroundings import instructions

# These are the same on symbolic and on real arrays.
_ORDINARY_ERRORS = (StopIteration, GeneratorExit, ImportError, KeyError)


@contextmanager
def watching(
    namespaces: Collection[int],
    steps: set[Jump],
    listener: Callable[[FrameType, str, Any], None] | None = None,
) -> Iterator[None]:
    """Adds to `steps` what runs in the modules whose globals have these identities."""
    taken: dict[CodeType, set[tuple[int, int]]] = {}

    def enter(frame: FrameType, _: str, __: Any) -> Any:
        if id(frame.f_globals) not in namespaces:
            return None
        frame.f_trace_opcodes, last, own = True, -1, taken.setdefault(frame.f_code, set())

        def advance(frame: FrameType, event: str, argument: Any) -> Any:
            nonlocal last
            if event == "opcode":
                own.add((last, last := frame.f_lasti))
            if listener:
                listener(frame, event, argument)
            return advance

        return advance

    # From Python 3.12, instructions are reported only if some frame has asked for them already.
    sys._getframe().f_trace_opcodes = True
    previous = sys.gettrace()
    sys.settrace(enter)
    try:
        yield
    finally:
        sys.settrace(previous)
        steps.update((code, *pair) for code, pairs in taken.items() for pair in pairs)


def site_of(step: Jump) -> Site:
    code, before, after = step
    positions = instructions(code)[after if before < 0 else before].positions
    return Site(code.co_filename, (positions and positions.lineno) or code.co_firstlineno)


@lru_cache(maxsize=1024)
def _slices_and_comparisons(code: CodeType) -> set[int]:
    return {
        offset
        for offset, each in instructions(code).items()
        if "SLICE" in each.opname or each.opname == "COMPARE_OP" or type(each.argval) is slice
    }


def listen(session: Session, frame: FrameType, event: str, argument: Any) -> None:
    """Notes what a symbolic array cannot see for itself."""
    if event == "opcode":
        has_looped = session.loops or session.finished
        if has_looped and frame.f_lasti in _slices_and_comparisons(frame.f_code):
            session.plain_operations[Site(frame.f_code.co_filename, frame.f_lineno)] += 1
    elif event == "exception" and not issubclass(argument[0], _ORDINARY_ERRORS):
        session.caught = Untraceable(
            f"it catches an error that real arrays may not raise ({argument[0].__name__}: "
            f"{argument[1]})",
            Site(frame.f_code.co_filename, frame.f_lineno),
        )
    elif event == "return":
        session.codes[frame.f_code] = frame.f_globals
        for name, value in frame.f_locals.items() if frame.f_code.co_name[0] != "<" else ():
            if isinstance(value, Symbolic) and not (value.key or value.picks) and name.strip("_"):
                session.names.setdefault(value.buffer.cells[WHOLE], name)


@contextmanager
def unwatched() -> Iterator[None]:
    """For long stretches in which none of the user's Python runs."""
    watcher = sys.gettrace()
    sys.settrace(None)
    try:
        yield
    finally:
        sys.settrace(watcher)
