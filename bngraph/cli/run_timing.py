"""Times an op's forward and backward beside the least time that their bytes could take."""

import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from bngraph.backends.cpu.threads import thread_count
from bngraph.cli.run_check import RunResults
from bngraph.schedule.dry_run import plan_passes
from bngraph.schedule.traffic import floor_traffic

_SECONDS, _FEWEST_ROUNDS, _MOST_ROUNDS = 0.2, 3, 25


def timing(trial: RunResults) -> dict[str, float]:
    """The floor is `x + 1` on as many bytes as both passes must move, and on as many threads."""
    op, inputs, library = trial.op, trial.inputs, trial.library
    nbytes = sum(each.total for each in plan_passes(inputs.setting, floor_traffic))
    arrays = {
        name: library.from_numpy(array.copy() if name in trial.trace.updates else array)
        for name, array in inputs.arrays.items()
    }
    sent = tuple(map(library.from_numpy, inputs.cotangents.values()))
    threads = thread_count() if library.gpu is None else 1
    shares = [library.from_numpy(np.ones(nbytes // 8 // threads, "f4")) for _ in range(threads)]
    mark = library.from_numpy(np.zeros(1, "f4"))

    def both_passes() -> None:
        _, saved = op.forward(**arrays, **inputs.floats)
        op.backward(saved, sent if trial.trace.returns_tuple else sent[0])

    def seconds(run: Callable[[], Any]) -> float:
        start = time.perf_counter()
        run()
        library.to_numpy(mark)  # waits for a card
        return time.perf_counter() - start

    with ThreadPoolExecutor() as pool:

        def floor() -> Any:
            others = pool.map(lambda share: share + 1, shares[1:])
            return shares[0] + 1, *others

        rounds: list[tuple[float, float]] = []
        while len(rounds) < (_FEWEST_ROUNDS if sum(map(sum, rounds)) > _SECONDS else _MOST_ROUNDS):
            rounds.append((seconds(both_passes), seconds(floor)))
    ours, least = (1e3 * statistics.median(each) for each in zip(*rounds, strict=True))
    return {"ms": ours, "floor_ms": least, "floor_bytes": nbytes}
