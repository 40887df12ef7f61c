"""Runs the user's code so that it can neither spoil the report nor keep it waiting for ever."""

import contextlib
import math
import random
import signal
import sys
import threading
import traceback
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

import numpy as np

from bngraph.errors import Error
from bngraph.frontends.traces import Site
from bngraph.frontends.tracing.surroundings import user_namespaces
from bngraph.frontends.tracing.tracer import ONE_AT_A_TIME

# Long enough for a kernel to be compiled and tuned at its first call.
SECONDS_PER_CALL = {"cpu": 30.0, "cuda": 600.0}


class CallError(Error):
    """The function raised. At any but the first size, that only discards the size."""

    def __init__(self, message: str, line: float = math.inf) -> None:
        super().__init__(message)
        # How far it got, which tells the error at the rank it was written for from the others.
        self.line = line


class ResultError(CallError):
    """The function returned, but not the gradients that were expected."""


class _Late(BaseException):
    pass


@contextlib.contextmanager
def guarded(name: str, functions: Iterable[Any], device: str, shape: object) -> Iterator[None]:
    seconds = SECONDS_PER_CALL[device.partition(":")[0]]
    try:
        with (
            ONE_AT_A_TIME,
            warnings.catch_warnings(action="ignore"),
            np.errstate(all="ignore"),
            contextlib.redirect_stdout(sys.stderr),
            time_limit(seconds),
        ):
            yield
    except _Late:
        raise Error(f"{name} did not return within {seconds:g} s at shape {shape}") from None
    except Error:
        raise
    except (Exception, SystemExit) as error:
        files = {namespace.get("__file__") for namespace in user_namespaces(functions)}
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename in files]
        site = f" in {Site(frames[-1].filename, frames[-1].lineno or 0)}" if frames else ""
        line = (frames[0].lineno or 0) if frames else 0
        cause = f"{type(error).__name__}: {error}"
        raise CallError(f"{name} raised at shape {shape}{site}: {cause}", line) from error


@contextlib.contextmanager
def repeatable() -> Iterator[None]:
    """Seeds the libraries' own generators, so that a forward with dropout is one function."""
    generators = [torch.default_generator] if (torch := sys.modules.get("torch")) else []
    if paddle := sys.modules.get("paddle"):
        generators.append(paddle.base.core.default_cpu_generator())
    saved = random.getstate(), np.random.get_state(), [each.get_state() for each in generators]
    random.seed(0)
    np.random.seed(0)
    for generator in generators:
        generator.manual_seed(0)
    try:
        yield
    finally:
        random.setstate(saved[0])
        np.random.set_state(saved[1])
        for generator, state in zip(generators, saved[2], strict=True):
            generator.set_state(state)


@contextlib.contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Only the main thread can have a timer, and one that the caller has set is left alone."""
    usable = hasattr(signal, "setitimer") and threading.current_thread() is threading.main_thread()
    if not usable or signal.getitimer(signal.ITIMER_REAL)[0]:
        yield
        return

    def interrupt(*_: object) -> NoReturn:
        raise _Late

    previous = signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, seconds, 0.1)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous or signal.SIG_DFL)
