"""A whole training step, stock and converted: its wall time and its peak memory."""

import gc
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import nn

import bngraph.torch
from bngraph.backends.libraries import gpu_available
from bngraph.bench.clocks import CardClock, Clock
from bngraph.bench.model_networks import NETWORKS
from bngraph.errors import OptionError

MODELS = tuple(NETWORKS)
CONTENDERS: dict[str, Callable[[nn.Module], Any]] = {
    "eager": lambda model: model,
    "torch.compile": torch.compile,
    "bngraph": lambda model: bngraph.torch.convert(model, fuse=True),
    "bngraph, unfused": bngraph.torch.convert,
}

_DTYPES = ("float32", "float16", "bfloat16")
_STEPS_ON_CARD, _SECONDS_ON_CPU = 10, 20
# Each figure of a row, with its heading and its unit. Only a card replays a step from a graph.
_COLUMNS = {"step_ms": ("wall ms", 1), "graph_ms": ("graph ms", 1), "peak_bytes": ("peak MB", 1e6)}
_WARM_UP_STEPS, _ROUNDS = 3, 3
_TINY_SHAPE, _TINY_CALLS, _TINY_TURNS = (2, 8, 4, 4), 50, 5


@dataclass(frozen=True)
class _Workload:
    name: str
    batch: int
    side: int
    dtype: str
    channels_last: bool
    steps: int


class _Trainer:
    """SGD with momentum on one random batch. The half dtypes are autocast's."""

    def __init__(self, work: _Workload, contender: str, device: torch.device) -> None:
        torch.manual_seed(0)
        order = torch.channels_last if work.channels_last else torch.contiguous_format
        self.network = NETWORKS[work.name]
        model = self.network.build().to(device, memory_format=order)  # type: ignore[call-overload]
        self.model, self.dtype = CONTENDERS[contender](model), getattr(torch, work.dtype)
        self.steps = work.steps
        self.optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
        self.inputs = self.network.inputs(work.batch, work.side).to(device)
        if self.inputs.dim() == 4:
            self.inputs = self.inputs.contiguous(memory_format=order)

    def step(self, _: int = 0) -> None:
        mixed = self.dtype is not torch.float32
        with torch.autocast(self.inputs.device.type, self.dtype, mixed, cache_enabled=False):
            loss = self.network.loss(self.model, self.inputs)
        loss.backward()  # type: ignore[no-untyped-call]
        self.optimizer.step()
        self.optimizer.zero_grad()

    def peak_bytes(self) -> int:
        if self.inputs.is_cuda:
            torch.cuda.reset_peak_memory_stats()
            self.step()
            return torch.cuda.max_memory_allocated()
        # The CPU's allocator keeps no count, but it tells the profiler of each change.
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            self.step()
        events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
        growth: int = max(accumulate(e.nbytes() for e in events if e.name() == "[memory]"))
        momenta = [state["momentum_buffer"] for state in self.optimizer.state.values()]
        held: list[torch.Tensor] = [*self.model.state_dict().values(), *momenta, self.inputs]
        return growth + sum(tensor.nbytes for tensor in held)


def _rows(work: _Workload, contenders: Sequence[str], clock: Clock) -> list[dict[str, Any]]:
    """A card holds one model at a time. On a CPU they take turns, since its speed drifts."""
    rows: dict[str, dict[str, Any]] = {}
    waiting: dict[str, Callable[[], None]] = {}
    for name in contenders:
        row = rows[name] = {"name": name, **dict.fromkeys(_COLUMNS), "note": ""}
        gc.collect()
        clock.release_memory()
        try:
            with clock.session():
                step = _measured(_Trainer(work, name, clock.device), row, clock)
            waiting |= {name: step} if step else {}
        except (RuntimeError, ValueError) as error:
            # No memory, or no compiler: the other contenders are still worth having.
            row["note"] = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
    for name, microseconds in clock.in_turns(waiting, work.steps if waiting else 0).items():
        rows[name]["step_ms"] = microseconds / 1e3
    return list(rows.values())


def _measured(trainer: _Trainer, row: dict[str, Any], clock: Clock) -> Callable[[], None] | None:
    """Fills in the row. On a CPU, it returns the step that is still to be timed."""
    for _ in range(_WARM_UP_STEPS):
        trainer.step()
    row["peak_bytes"] = trainer.peak_bytes()
    if not clock.on_card:
        return trainer.step
    row["step_ms"] = clock.wall_microseconds(trainer.step, trainer.steps) / 1e3
    if replayed := clock.device_microseconds(trainer.step, 1):
        row["graph_ms"] = replayed / 1e3
    return None


def _overhead(clock: Clock) -> dict[str, float]:
    """Forward and backward of one batch norm, on so little data that only the host's time shows."""
    x = torch.randn(_TINY_SHAPE, device=clock.device, requires_grad=True)
    dy = torch.randn_like(x)

    def microseconds(layer: nn.Module) -> float:
        leaves = (x, *layer.parameters())
        return clock.wall_microseconds(
            lambda _: torch.autograd.grad(layer(x), leaves, dy), _TINY_CALLS
        )

    kinds = (nn.BatchNorm2d, bngraph.torch.BatchNorm2d)
    layers = [kind(_TINY_SHAPE[1], device=clock.device) for kind in kinds]
    # In turns, so that a change in the host's speed falls on both.
    turns = [[microseconds(layer) for layer in layers] for _ in range(_TINY_TURNS)]
    stock, ours = map(statistics.median, zip(*turns, strict=True))
    return {"stock_us": stock, "bngraph_us": ours, "ratio": ours / stock}


def measure_model(
    name: str,
    *,
    batch: int | None = None,
    side: int | None = None,
    dtype: str = "float32",
    channels_last: bool = False,
    steps: int | None = None,
    contenders: Sequence[str] | None = None,
    on_card: bool = True,
) -> dict[str, Any]:
    """On the card if there is one. Without, the default sizes are small."""
    for what, chosen, known in (
        ("model", [name], MODELS),
        ("dtype for a model", [dtype], _DTYPES),
        ("contender", contenders or (), CONTENDERS),
    ):
        if unknown := [each for each in chosen if each not in known]:
            raise OptionError(f"{unknown[0]!r} is no {what}: choose from {', '.join(known)}")
    on_card = on_card and gpu_available() and torch.cuda.is_available()
    clock = CardClock(_ROUNDS) if on_card else Clock(_ROUNDS)
    usual = NETWORKS[name].on_card if on_card else NETWORKS[name].on_cpu
    steps = steps or (_STEPS_ON_CARD if on_card else _SECONDS_ON_CPU)
    work = _Workload(name, batch or usual[0], side or usual[1], dtype, channels_last, steps)
    was_tuning = torch.backends.cudnn.benchmark
    torch.backends.cudnn.benchmark = True
    try:
        rows = _rows(work, contenders or list(CONTENDERS), clock)
    finally:
        torch.backends.cudnn.benchmark = was_tuning
    sizes = {key: value for key, value in vars(work).items() if key != "name"}
    return {
        "model": name,
        "device": clock.name,
        **sizes,
        "rows": rows,
        "overhead": _overhead(clock),
    }


def render_model(record: dict[str, Any]) -> str:
    order = "NHWC" if record["channels_last"] else "NCHW"
    shown = {key: each for key, each in _COLUMNS.items() if any(row[key] for row in record["rows"])}
    side = record["side"]
    items = (
        f"texts of {side} tokens" if record["model"] == "llama" else f"images of {side} x {side}"
    )
    lines = [
        f"One training step of {record['model']} on {record['device']}: {record['batch']} {items}, "
        f"{record['dtype']}, {order}",
        "",
        " " * 18 + "".join(f"{heading:>10}" for heading, _ in shown.values()),
    ]
    for row in record["rows"]:
        cells = (f"{row[key] / unit:.1f}" if row[key] else "-" for key, (_, unit) in shown.items())
        figures = "".join(f"{cell:>10}" for cell in cells)
        lines.append(f"{row['name']:18}{figures}  {row['note']}".rstrip())
    overhead = record["overhead"]
    lines += [
        "",
        f"One BatchNorm2d on a tiny input, forward and backward: {overhead['bngraph_us']:.0f} µs, "
        f"{overhead['ratio']:.2f} times PyTorch's {overhead['stock_us']:.0f} µs.",
    ]
    return "\n".join(lines)
