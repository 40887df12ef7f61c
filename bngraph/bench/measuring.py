"""Checks each contender on a case, and then times it."""

import importlib.util
import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch._functorch import config as autograd_compiler

from bngraph import rules
from bngraph.bench import contenders
from bngraph.bench.cases import Case
from bngraph.bench.clocks import Clock
from bngraph.bench.contenders import Contender
from bngraph.bench.problem import TOLERANCES, Problem
from bngraph.bench.records import OURS, Entry, Measurement, Times
from bngraph.errors import BackendError


def _xla(problem: Problem) -> Contender:
    from bngraph.bench.xla import Xla

    return Xla(problem)


def _stock_cupy(problem: Problem) -> Contender | None:
    if problem.case.rule is not rules.batch_norm:
        return None
    from bngraph.bench.stock_cupy import StockCuPy

    return StockCuPy(problem)


# Each gives `None` for a rule that it does not have.
MAKERS: dict[str, Callable[[Problem], Contender | None]] = {
    OURS: contenders.Bngraph,
    "cudnn": contenders.cudnn,
    "aten": contenders.aten,
    "eager": contenders.eager,
    "torch.compile": contenders.compiled,
    "xla": _xla,
    "cupy": _stock_cupy,
}


def why_absent(peer: str, clock: Clock) -> str | None:
    if peer in ("cudnn", "cupy") and not clock.on_card:
        return "it needs a GPU"
    if peer == "xla" and not importlib.util.find_spec("jax"):
        return "JAX is not installed"
    return None


def measure(
    case: Case, peers: Sequence[str], clock: Clock, starting: Callable[[str], None]
) -> Measurement:
    problem = Problem(case, clock.device)
    copies = clock.copies(problem.nbytes)
    measurement = Measurement(case, problem.nbytes, copies)
    measurement.past_cache = clock.on_card and copies * problem.nbytes > 2 * clock.cache_bytes
    # A compiled backward that reuses its saved tensors' memory could run only once.
    with clock.session(), autograd_compiler.patch(donated_buffer=False):
        try:
            problem.fill(copies)
            measurement.floor = _floor(problem, clock)
        except RuntimeError as error:
            measurement.entries[OURS] = Entry("failed", f"no reference: {_first_line(error)}")
            return measurement
        for name in (OURS, *peers):
            starting(name)
            clock.release_memory()
            if entry := _entry(name, problem, clock):
                measurement.entries[name] = entry
    return measurement


def _floor(problem: Problem, clock: Clock) -> dict[str, Times]:
    """`x + 1` moves two full-size arrays and `x + dy` three. A pass's floor is in proportion."""
    copies, units = len(problem.samples), problem.floor_units()
    random = partial(torch.randn, problem.elements, dtype=problem.dtype, device=problem.device)
    xs, dys = ([random() for _ in range(copies)] for _ in range(2))
    streams = {"forward": (2, lambda i: xs[i] + 1), "backward": (3, lambda i: xs[i] + dys[i])}
    floor = {}
    for name, (moved, run) in streams.items():
        device, wall = clock.device_microseconds(run, copies), clock.wall_microseconds(run, copies)
        share = units[name] / moved
        floor[name] = Times(device and device * share, wall * share)
    return floor


def _entry(name: str, problem: Problem, clock: Clock) -> Entry | None:
    problem.reset_state()
    make = contenders.bngraph_layer if name == OURS and clock.on_card else MAKERS[name]
    try:
        contender = make(problem)
        return None if contender is None else _checked_then_timed(contender, clock)
    except Exception as error:  # a peer may raise anything, and that ends only its own turn
        if name == OURS and not isinstance(error, BackendError | torch.OutOfMemoryError):
            raise
        return Entry("failed", _first_line(error))


def _checked_then_timed(contender: Contender, clock: Clock) -> Entry:
    problem = contender.problem
    first = contender.forward(0)
    errors = problem.errors(contender.results(first, contender.backward(0, first)))
    worst = max(errors, key=errors.__getitem__)
    error = errors[worst] if math.isfinite(errors[worst]) else None
    if error is None or error > TOLERANCES[problem.case.dtype]:
        return Entry("wrong", f"{worst} differs from float64 by {errors[worst]:.1e}", error)
    forward = Times(*contender.microseconds(clock, contender.forward))
    forwarded = [contender.forward(copy) for copy in range(len(problem.samples))]
    backward = Times(*contender.microseconds(clock, lambda i: contender.backward(i, forwarded[i])))
    return Entry("timed", error=error, times={"forward": forward, "backward": backward})


def _first_line(error: Exception) -> str:
    first = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first[:200]}"
