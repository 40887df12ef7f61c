"""Runs calls of a built rule in other processes, since a faulty C++ rule may crash or hang."""

import os
import pickle
import re
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO, TypeAlias

from bngraph.checker.paddle_rule.library import AttributeValue, CompiledRules, Route
from bngraph.errors import BackendError
from bngraph.graph.evaluation import Array

WorkerCall: TypeAlias = tuple[list[Array | None], list[AttributeValue], Route]
# The rule's outputs, or what went wrong.
WorkerOutcome: TypeAlias = list[Array | None] | str

_SECONDS_PER_CALL = 30


def run_calls(library: Path, calls: Sequence[WorkerCall]) -> list[WorkerOutcome]:
    """Stops early, with fewer outcomes than calls, after one that hangs."""
    library.with_suffix(".calls").write_bytes(pickle.dumps(list(calls)))
    search_path = os.pathsep.join(
        [str(Path(__file__).parents[3]), os.environ.get("PYTHONPATH", "")]
    )
    finished = subprocess.run(
        [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()", str(library)],
        env={**os.environ, "PYTHONPATH": search_path.rstrip(os.pathsep), "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        errors="replace",
    )
    if finished.returncode:
        cause = (finished.stderr.strip().splitlines() or ["no message"])[-1]
        raise BackendError(f"the rule does not load into Paddle (this needs version 3.3): {cause}")
    return _read_outcomes(library.with_suffix(".outcomes"))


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
    library, calls = CompiledRules(path), pickle.loads(path.with_suffix(".calls").read_bytes())
    sys.modules["paddle"].disable_signal_handler()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with path.with_suffix(".outcomes").open("ab", buffering=0) as record:
        done = 0
        while done < len(calls):
            if not (child := os.fork()):
                _run_until_dead(library, calls[done:], record)
            if status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
                if status == -signal.SIGALRM:
                    record.write(pickle.dumps(f"does not finish in {_SECONDS_PER_CALL} s"))
                    return
                cause = signal.Signals(-status).name if status < 0 else f"exit status {status}"
                record.write(pickle.dumps(f"crashes ({cause})"))
            done = len(_read_outcomes(path.with_suffix(".outcomes"))) if status else len(calls)


def _run_until_dead(library: CompiledRules, calls: Sequence[WorkerCall], record: BinaryIO) -> None:
    for call in calls:
        signal.alarm(_SECONDS_PER_CALL)
        try:
            outcome: WorkerOutcome = library.call(0, *call)
        except Exception as error:
            outcome = f"raises {_gist(error)}"
        record.write(pickle.dumps(outcome))
    os._exit(0)


def _gist(error: Exception) -> str:
    """Paddle's messages come with a stack and a hint; one line says what happened."""
    text = str(error).rpartition("Error Message Summary:")[2]
    line = next(
        (line for line in text.splitlines() if re.search(r"\w", line)), type(error).__name__
    )
    return re.sub(r"\s*\(at \S+\)$", "", line.strip())[:200]
