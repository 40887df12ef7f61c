"""Runs the user's code on symbolic values, once for each way that it can take."""

import contextlib
import heapq
import io
import itertools
import threading
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from types import CodeType, ModuleType
from typing import Any

from bngraph.frontends.axes import Dims, Value, dims_text, flat
from bngraph.frontends.traces import Circumstance, Site, Traced, Untraceable
from bngraph.frontends.tracing import surroundings
from bngraph.frontends.tracing.array import Symbolic, lift
from bngraph.frontends.tracing.memory import UNINITIALISED
from bngraph.frontends.tracing.numpy_functions import NumpyArray
from bngraph.frontends.tracing.paddle_array import (
    PaddleArray,
    comparing_both_ways,
    is_paddle_function,
)
from bngraph.frontends.tracing.session import ACTIVE, Session, stop
from bngraph.frontends.tracing.stand_ins import has_stand_in, standing_in
from bngraph.frontends.tracing.torch_functions import TorchArray
from bngraph.frontends.tracing.watching import listen, watching
from bngraph.graph.node import Node

# Stand-ins go into the user's modules, and output is redirected. Every thread shares those.
ONE_AT_A_TIME = threading.RLock()
_MOST_WAYS = 512
# The longest loop that the checker runs for real.
LONGEST_LOOP = 8200
# These can end or thin out a loop after some number of rounds, and nothing would see it.
_CAPPING = {*dir(itertools), *heapq.__all__, "deque", "Queue", "next", "__next__", "map", "send"}
_CAPPING -= {"product", "chain", "count", "repeat", "__name__"}
# These give what no stand-in answers for.
_UNOBSERVED = {"__class__", "default_rng", "SystemRandom", "urandom", "_getframe"}
_KINDS: dict[str, type[Symbolic]] = {"torch": TorchArray, "paddle": PaddleArray}


def explore(
    run: Callable[[Session], Traced], start: Callable[..., Session], functions: Sequence[Any]
) -> Traced:
    """Every way through the code, for each answer to each question that it asks."""
    with ONE_AT_A_TIME:
        before = surroundings.outside_state(functions)
        traced = _explore(run, start, functions, eager=False)
        traced = traced or _explore(run, start, functions, eager=True)
        if surroundings.outside_state(functions) != before:
            raise Untraceable("it draws random numbers, or keeps state from one call to the next")
    assert traced is not None
    return traced


def _check_identities(codes: Mapping[CodeType, dict[str, Any]], functions: Sequence[Any]) -> None:
    """A stand-in takes the place of a global, and `is` can tell it from what it stands for."""
    for code, scope in codes.items():
        if surroundings.compares_identities(code):
            named = surroundings.globals_compared_by_identity(code, scope)
            compared = [each for each in named if not isinstance(each, ModuleType)]
            if any(map(has_stand_in, [*compared, *surroundings.held(functions)])):
                site = Site(code.co_filename, code.co_firstlineno)
                raise Untraceable("it may compare a library or one of its functions by `is`", site)


def _explore(
    run: Callable[[Session], Traced], start: Callable[..., Session], functions: Sequence[Any],
    *, eager: bool,
) -> Traced | None:  # fmt: skip
    """`None` if the code needs its answers at once."""
    pending, sessions = [frozenset[Circumstance]()], []
    ways: dict[frozenset[Circumstance], Traced | Untraceable] = {}
    namespaces = surroundings.user_namespaces(functions)
    for chosen in pending:
        sessions.append(session := start(circumstances=chosen, eager=eager))
        way = _follow(run, session, functions, namespaces)
        failed = isinstance(way, Untraceable) and not way.refused
        by_identity = any(map(surroundings.compares_identities, session.codes))
        if session.has_deferred and not eager and (by_identity or (failed and not chosen)):
            return None
        if isinstance(way, Untraceable) and not chosen:
            raise way
        if (held := chosen.intersection(session.asked)) not in ways:
            ways[held] = way
            tests_none = any(map(surroundings.could_test_for_none, session.codes))
            open_ = (each for each in session.asked if tests_none or each.owed or not each.absent)
            pending += [more for each in open_ if (more := held | {each}) not in pending]
        if len(pending) > _MOST_WAYS:
            raise Untraceable(f"dtypes, strides and flags lead more than {_MOST_WAYS} ways")
    _check_identities({c: s for each in sessions for c, s in each.codes.items()}, functions)
    if session.library == "paddle" and any(map(is_paddle_function, surroundings.held(functions))):
        raise Untraceable("it holds one of Paddle's functions otherwise than as a global")
    usual = ways.pop(frozenset())
    assert isinstance(usual, Traced)
    return replace(
        usual,
        guards=list(dict.fromkeys(guard for each in sessions for guard in each.guards)),
        others=dict(sorted(ways.items(), key=lambda item: len(item[0]))),
        steps={step for each in sessions for step in each.steps},
    )


def _follow(
    run: Callable[[Session], Traced], session: Session, functions: Sequence[Any],
    namespaces: list[dict[str, Any]],
) -> Traced | Untraceable:  # fmt: skip
    try:
        with tracing(session, functions, namespaces):
            return run(session)
    except Untraceable as stopped:
        owed = session.in_backward and any(each.owed for each in session.circumstances)
        stopped.refused &= not owed
        return stopped


@contextlib.contextmanager
def tracing(
    session: Session, functions: Iterable[Any], namespaces: list[dict[str, Any]] | None = None
) -> Iterator[None]:
    """Whatever goes wrong inside is raised as `Untraceable`, with the user's line."""
    token = ACTIVE.set(session)
    try:
        with (
            ONE_AT_A_TIME,
            warnings.catch_warnings(action="ignore"),
            contextlib.redirect_stdout(io.StringIO()),
            standing_in(namespaces or surroundings.user_namespaces(functions)),
            comparing_both_ways(),
            watching(session.namespaces, session.steps, partial(listen, session)),
        ):
            yield
    except (Exception, SystemExit) as error:
        raise session.stopped or _failure(error, session) from None
    finally:
        ACTIVE.reset(token)
    if stopped := session.stopped or session.caught:
        raise stopped
    if session.loops:
        raise Untraceable("a loop over an axis is left early")
    _check_what_ran(session, functions)


def _failure(error: BaseException, session: Session) -> Untraceable:
    entries = [
        (frame, line, id(frame.f_globals) in session.namespaces)
        for frame, line in traceback.walk_tb(error.__traceback__)
    ]
    sites = [Site(frame.f_code.co_filename, line) for frame, line, own in entries if own]
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    assert last is not None
    instruction = surroundings.instructions(last.tb_frame.f_code).get(last.tb_lasti)
    deliberate = entries[-1][2] and instruction and instruction.opname == "RAISE_VARARGS"
    needs_it = "NoneType" in str(error) and any(each.absent for each in session.circumstances)
    return Untraceable(
        f"symbolic values cannot pass through it ({type(error).__name__}: {error})",
        sites[-1] if sites else None,
        refused=bool(needs_it or (deliberate and not error.__context__)),
    )


def _check_what_ran(session: Session, functions: Iterable[Any]) -> None:
    """Two rounds stand for a loop of any length only if nothing can count the rounds."""
    unseen = _UNOBSERVED | _CAPPING if session.finished else _UNOBSERVED
    for code, scope in session.codes.items():
        for name in code.co_names:
            origin = getattr(scope.get(name), "__name__", name)
            if isinstance(origin, str) and origin in unseen:
                site = Site(code.co_filename, code.co_firstlineno)
                raise Untraceable(f"it uses `{name}`, which symbolic values cannot follow", site)
    if session.has_joined_rounds:
        for site in +session.plain_operations:
            raise Untraceable("a slice or a comparison may cut short what a loop gathers", site)
        if (largest := max(surroundings.integers_in(functions), default=0)) > LONGEST_LOOP:
            raise Untraceable(f"the number {largest} may cut short what a loop gathers")


def symbolic_argument(name: str, value: Value, library: str, dtype: str | None = None) -> Symbolic:
    kind = _KINDS.get(library, NumpyArray)
    array = kind.holding(value.node, value.dims, dtype="bool" if value.node.boolean else dtype)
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
    """The graph of a result that must have the dimensions `dims`, apart from any of length 1."""
    value = traced_value(result)
    own, wanted = (list(filter(None, each)) for each in (value.dims, dims))
    for found, dim in itertools.zip_longest(own, wanted, fillvalue=()):
        if set(found) != set(dim) or (found != dim and not value.node.axes.isdisjoint(found)):
            stop(
                f"wrong axes: a result runs over {dims_text(value.dims)}, not {dims_text(dims)}",
                suspect=True,
            )
    return value.node
