"""Runs calls into Paddle in other processes, since a faulty C++ rule may crash or hang."""

import os
import pickle
import re
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

from bngraph.checker.paddle_rule.library import AttributeValue, CompiledRules, Route
from bngraph.errors import BackendError
from bngraph.graph.evaluation import Array

WorkerCall: TypeAlias = tuple[list[Array | None], list[AttributeValue], Route]
# The rule's outputs, or what went wrong.
WorkerOutcome: TypeAlias = list[Array | None] | str

_SECONDS_PER_CALL = 30


def run_calls(
    load: Callable[[], Callable[..., WorkerOutcome]],
    calls: Sequence[Sequence[Any]],
    folder: Path,
    progress: Callable[[int, int], None] | None = None,
) -> list[WorkerOutcome]:
    """`load` imports Paddle and gives the function to call. A call that hangs is the last."""
    (folder / "calls").write_bytes(pickle.dumps((load, list(calls))))
    (ticks := folder / "ticks").touch()
    search_path = os.pathsep.join(
        [str(Path(__file__).parents[3]), os.environ.get("PYTHONPATH", "")]
    )
    with subprocess.Popen(
        [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()", str(folder)],
        env={**os.environ, "PYTHONPATH": search_path.rstrip(os.pathsep), "OMP_NUM_THREADS": "1"},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        errors="replace",
    ) as process:
        messages = None
        while messages is None:
            with suppress(subprocess.TimeoutExpired):
                messages = process.communicate(timeout=0.5)[1]
            if progress:
                progress(ticks.stat().st_size, len(calls))
    if process.returncode:
        cause = (messages.strip().splitlines() or ["no message"])[-1]
        raise BackendError(f"this does not load into Paddle (it needs version 3.3): {cause}")
    return _read_outcomes(folder / "outcomes")


def load_library(path: Path) -> Callable[..., WorkerOutcome]:
    return partial(CompiledRules(path).call, 0)


def _read_outcomes(path: Path) -> list[WorkerOutcome]:
    outcomes = []
    with path.open("rb") as file:
        while file.peek(1):
            outcomes.append(pickle.load(file))
    return outcomes


def serve() -> None:
    """Loads Paddle once, and forks a new child whenever one dies."""
    import resource

    path = Path(sys.argv[1])
    load, calls = pickle.loads((path / "calls").read_bytes())
    function = load()
    sys.modules["paddle"].disable_signal_handler()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with (path / "outcomes").open("ab", buffering=0) as record:
        done = 0
        while done < len(calls):
            if not (child := os.fork()):
                _run_until_dead(function, calls[done:], record, path / "ticks")
            if status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
                if status == -signal.SIGALRM:
                    record.write(pickle.dumps(f"does not finish in {_SECONDS_PER_CALL} s"))
                    return
                cause = signal.Signals(-status).name if status < 0 else f"exit status {status}"
                record.write(pickle.dumps(f"crashes ({cause})"))
            done = len(_read_outcomes(path / "outcomes")) if status else len(calls)


def _run_until_dead(
    function: Callable[..., WorkerOutcome], calls: Sequence[Any], record: BinaryIO, ticks: Path
) -> None:
    for call in calls:
        signal.alarm(_SECONDS_PER_CALL)
        os.truncate(ticks, ticks.stat().st_size + 1)
        try:
            outcome = function(*call)
        except Exception as error:
            outcome = f"raises {_gist(error)}"
        record.write(pickle.dumps(outcome))
    os._exit(0)


def _gist(error: Exception) -> str:
    """Paddle's messages come with a stack and a hint; one line says what happened."""
    text = str(error).rpartition("Error Message Summary:")[2]
    lines = [line for line in text.splitlines() if re.search(r"\w", line)]
    # An error in a program starts with the Python code that built the operation.
    named = [line for line in lines if re.match(r"\s*(\w+Error:|\([A-Z]\w+\))", line)]
    line = [*named, *lines, type(error).__name__][0]
    # Without its sizes, one fault reads the same in every call.
    return re.sub(r"\s*\(at \S+\)$| \(\[?[-\d, ]+\]?\)", "", line.strip())[:200]
