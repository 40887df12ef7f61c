"""Makes the recomputation of `torch.utils.checkpoint` read the state that the first forward read.

PyTorch tells a layer neither that it is being recomputed nor for which forward, so the regions
are found on the call stack. Each region's first forward leaves copies of the state, in order. Its
recomputation is handed copies of those, and so its updates go nowhere.
"""

import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils import checkpoint
from torch.utils._python_dispatch import _disable_current_modes

_State = list[Tensor | None]
_REENTRANT_FORWARD = checkpoint.CheckpointFunction.forward.__code__
_REENTRANT_BACKWARD = checkpoint.CheckpointFunction.backward.__code__
_FILE = _REENTRANT_FORWARD.co_filename


@dataclass
class _Region:
    """For each mode, what its calls read; and how far each recomputation has come."""

    reads: dict[str, list[_State]] = field(default_factory=lambda: defaultdict(list))
    replayed: dict[tuple[object, str], int] = field(default_factory=lambda: defaultdict(int))


def may_be_checkpointed() -> bool:
    """A test that is cheap enough for every call. A custom function turns forward mode off."""
    return (
        torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
        or torch._C._current_graph_task_id() != -1
        or not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
    )


def recomputed_state(key: str, state: Sequence[Tensor | None]) -> _State | None:
    """The state to use in a recomputation, or `None` in a first forward.

    Calls with the same `key` must come in the same order both times.
    """
    recording: dict[int, _Region] = {}
    earlier = None
    for owner, recomputation in _enclosing_regions():
        region: _Region = vars(owner).setdefault("_bngraph_region", _Region())
        if recomputation is None:
            recording[id(region)] = region
            continue
        position = region.replayed[recomputation, key]
        region.replayed[recomputation, key] += 1
        earlier = next(iter(region.reads[key][position:]), None)
        break
    if recording:
        read = earlier or _copied(state)
        for region in recording.values():
            region.reads[key].append(read)
    return earlier and _copied(earlier)


def _copied(state: Sequence[Tensor | None]) -> _State:
    # Hidden from selective checkpointing, which wants to see the same operations both times.
    with _disable_current_modes():
        return [None if tensor is None else tensor.clone() for tensor in state]


@contextmanager
def never_recomputed() -> Iterator[None]:
    """Has `torch.compile` save what is traced meanwhile. Its backward would see the new state."""
    mode = get_proxy_mode()
    nodes: Any = mode.tracer.graph.nodes if mode else []
    before = len(nodes)
    yield
    for node in islice(reversed(nodes), len(nodes) - before):
        if "recompute" in node.meta:
            node.meta["recompute"] = checkpoint.CheckpointPolicy.MUST_SAVE


def _enclosing_regions() -> Iterator[tuple[Any, object]]:
    """Innermost first: PyTorch's object for a region, and which recomputation it is, if one."""
    # The composable `checkpoint` of `torch.distributed` shows only in its hooks.
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    for cell in getattr(hooks and hooks[0], "__closure__", None) or ():
        if hooks[0].__code__.co_filename == _FILE and hasattr(cell.cell_contents, "recompute_fn"):
            yield cell.cell_contents, None
    frame: FrameType | None = sys._getframe()
    while frame:
        code = frame.f_code
        if code is _REENTRANT_FORWARD:
            yield frame.f_locals["ctx"], None
        elif code is _REENTRANT_BACKWARD:
            yield frame.f_locals["ctx"], torch._C._current_graph_task_id()
        elif code.co_filename == _FILE:
            yield from _non_reentrant_region(frame.f_locals)
        frame = frame.f_back


def _non_reentrant_region(variables: dict[str, Any]) -> Iterator[tuple[Any, object]]:
    if "frame" in variables and "gid" in variables:
        yield variables["frame"], variables["gid"]
    elif started := getattr(variables.get("gen"), "gi_frame", None):
        yield started.f_locals["new_frame"], None
