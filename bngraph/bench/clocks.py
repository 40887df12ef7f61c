"""The one way in which every contender is timed. `run(i)` works on the i-th set of buffers."""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import TypeAlias, TypeVar

import torch

from bngraph.backends.cpu.host import this_host

TimedCall: TypeAlias = Callable[[int], object]

_Key = TypeVar("_Key")
_REPEATS = 7
_FEWEST_ROTATED_BYTES = 250e6
_MOST_COPIES, _MOST_TURNS = 256, 200


class Clock:
    """Times work on the CPU, which has only wall time."""

    on_card = False

    def __init__(self, repeats: int = _REPEATS) -> None:
        self.repeats = repeats
        self.device = torch.device("cpu")
        self.name = f"CPU ({this_host().cpu}, {torch.get_num_threads()} threads)"
        self.cache_bytes = 0

    def session(self) -> AbstractContextManager[object]:
        """All work that is to be timed, and all that it differentiates, happens inside this."""
        return nullcontext()

    def copies(self, nbytes: int) -> int:
        return 1

    def synchronize(self) -> None:
        pass

    def release_memory(self) -> None:
        pass

    def device_microseconds(self, run: TimedCall, copies: int) -> float | None:
        return None

    def wall_microseconds(
        self, run: TimedCall, copies: int, wait: Callable[[object], object] = lambda _: None
    ) -> float:
        """The median time of an eager call among calls that follow each other, as in a network."""
        rounds = []
        for _ in range(self.repeats + 1):
            self.synchronize()
            start = time.perf_counter()
            results = [run(i) for i in range(copies)]
            wait(results)
            self.synchronize()
            rounds.append(time.perf_counter() - start)
            del results
        return statistics.median(rounds[1:]) * 1e6 / copies

    def in_turns(
        self, runs: Mapping[_Key, Callable[[], object]], seconds: float
    ) -> dict[_Key, float]:
        """Each one's median in µs. Taking turns makes a change in the host's speed fall on all."""
        times: dict[_Key, list[float]] = {key: [] for key in runs}
        end = time.perf_counter() + seconds
        for number in range(_MOST_TURNS):
            for key, run in runs.items():
                start = time.perf_counter()
                run()
                self.synchronize()
                times[key].append(time.perf_counter() - start)
            if number >= self.repeats and time.perf_counter() > end:
                break
        return {key: statistics.median(each[1:]) * 1e6 for key, each in times.items()}


class CardClock(Clock):
    on_card = True

    def __init__(self, repeats: int = _REPEATS) -> None:
        super().__init__(repeats)
        self.device = torch.device("cuda", torch.cuda.current_device())
        properties = torch.cuda.get_device_properties(self.device)
        self.name, self.cache_bytes = properties.name, properties.L2_cache_size
        self._stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]

    def session(self) -> AbstractContextManager[object]:
        # Autograd runs a backward on its forward's stream, and the default one cannot be captured.
        return torch.cuda.stream(self._stream)

    def copies(self, nbytes: int) -> int:
        """Enough sets of buffers that no run finds its data in L2."""
        rotated = max(_FEWEST_ROTATED_BYTES, 4 * self.cache_bytes)
        return min(max(math.ceil(rotated / nbytes), 3), _MOST_COPIES)

    def synchronize(self) -> None:
        torch.cuda.synchronize()

    def release_memory(self) -> None:
        torch.cuda.empty_cache()

    def device_microseconds(self, run: TimedCall, copies: int) -> float:
        """The median time of `run(i)`, replayed from a CUDA graph."""
        for i in range(copies):  # compiles, tunes and allocates, none of which a capture allows
            run(i)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="relaxed"):
            results = [run(i) for i in range(copies)]  # kept alive, so that outputs rotate too
        marks = [
            torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
            for _ in range(self.repeats + 1)
        ]
        for mark in marks:
            graph.replay()
            mark.record()
        self.synchronize()
        del results
        gaps = [float(start.elapsed_time(end)) for start, end in itertools.pairwise(marks)]
        return statistics.median(gaps) * 1e3 / copies
