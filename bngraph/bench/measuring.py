"""Checks each contender on a case, and then times it."""

import importlib.util
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch._functorch import config as autograd_compiler

from bngraph import rules
from bngraph.bench import contenders
from bngraph.bench.cases import Case
from bngraph.bench.clocks import Clock, TimedCall
from bngraph.bench.contenders import Contender
from bngraph.bench.problem import TOLERANCES, Problem
from bngraph.bench.records import OURS, PASSES, CaseRecord, Measurement, Times
from bngraph.errors import BackendError

_SECONDS_ON_CPU = 2.0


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
    OURS: contenders.bngraph_layer,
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
            streams = _streams(problem)
        except RuntimeError as error:
            measurement.entries[OURS] = CaseRecord("failed", f"no reference: {_first_line(error)}")
            return measurement
        waiting: dict[str, Contender] = {}
        for name in (OURS, *peers):
            starting(name)
            clock.release_memory()
            if entry := _entry(name, problem, clock, waiting):
                measurement.entries[name] = entry
        if clock.on_card:
            floor = {
                step: Times(
                    clock.device_microseconds(run, copies), clock.wall_microseconds(run, copies)
                )
                for step, run in streams.items()
            }
        else:
            floor = _time_in_turns(measurement, waiting, streams, clock)
        measurement.floor = _in_proportion(floor, problem)
    return measurement


def _streams(problem: Problem) -> dict[str, TimedCall]:
    random = partial(torch.randn, problem.elements, dtype=problem.dtype, device=problem.device)
    xs, dys = ([random() for _ in problem.samples] for _ in range(2))
    return {"forward": lambda i: xs[i] + 1, "backward": lambda i: xs[i] + dys[i]}


def _in_proportion(streams: dict[str, Times], problem: Problem) -> dict[str, Times]:
    """`x + 1` moves two full-size arrays and `x + dy` three. A pass's floor is in proportion."""
    units, floor = problem.floor_units(), {}
    for (step, (device, wall)), moved in zip(streams.items(), (2, 3), strict=True):
        floor[step] = Times(device and device * units[step] / moved, wall * units[step] / moved)
    return floor


def _time_in_turns(
    measurement: Measurement,
    waiting: dict[str, Contender],
    streams: dict[str, TimedCall],
    clock: Clock,
) -> dict[str, Times]:
    """Each backward follows its forward, and frees the results of both. Returns the streams'."""
    held: list[object] = []
    runs: dict[tuple[str, str], Callable[[], object]] = {
        ("floor", "forward"): lambda: held.append(streams["forward"](0)),
        ("floor", "backward"): lambda: (streams["backward"](0), held.pop()),
    }
    for name, each in waiting.items():
        runs[name, "forward"] = partial(lambda c: held.append(c.wait(c.forward(0))), each)
        runs[name, "backward"] = partial(lambda c: c.wait(c.backward(0, held.pop())), each)
    # XLA frees its buffers on another thread after it returns, which stalls whoever is next.
    apart = {key: run for key, run in runs.items() if key[0] == "xla"}
    found = clock.in_turns({key: runs[key] for key in runs if key not in apart}, _SECONDS_ON_CPU)
    found |= clock.in_turns(apart, 0)
    times = {name: {step: Times(None, found[name, step]) for step in PASSES} for name, _ in runs}
    for name in waiting:
        measurement.entries[name] = replace(measurement.entries[name], times=times[name])
    return times["floor"]


def _entry(
    name: str, problem: Problem, clock: Clock, waiting: dict[str, Contender]
) -> CaseRecord | None:
    """On a CPU, a contender that is right joins `waiting`, to be timed with the others."""
    problem.reset_state()
    try:
        if (contender := MAKERS[name](problem)) is None:
            return None
        entry = _checked(contender)
        if entry.status == "timed" and clock.on_card:
            return replace(entry, times=_times(contender, clock))
        if entry.status == "timed":
            waiting[name] = contender
        return entry
    except Exception as error:  # a peer may raise anything, and that ends only its own turn
        if name == OURS and not isinstance(error, BackendError | torch.OutOfMemoryError):
            raise
        return CaseRecord("failed", _first_line(error))


def _checked(contender: Contender) -> CaseRecord:
    problem = contender.problem
    first = contender.forward(0)
    errors = problem.errors(contender.results(first, contender.backward(0, first)))
    worst = max(errors, key=errors.__getitem__)
    error = errors[worst] if math.isfinite(errors[worst]) else None
    if error is None or error > TOLERANCES[problem.case.dtype]:
        return CaseRecord("wrong", f"{worst} differs from float64 by {errors[worst]:.1e}", error)
    return CaseRecord("timed", error=error)


def _times(contender: Contender, clock: Clock) -> dict[str, Times]:
    forward = Times(*contender.microseconds(clock, contender.forward))
    forwarded = [contender.forward(copy) for copy in range(len(contender.problem.samples))]
    backward = Times(*contender.microseconds(clock, lambda i: contender.backward(i, forwarded[i])))
    return {"forward": forward, "backward": backward}


def _first_line(error: Exception) -> str:
    first = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first[:200]}"
