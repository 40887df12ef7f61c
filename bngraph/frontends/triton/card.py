"""Answers what a launcher asks about its card, on a machine that has none."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
import triton
from torch._library.custom_ops import CustomOpDef
from triton.backends.compiler import GPUTarget

CUDA = torch.device("cuda", 0)
# By file: the made-up facts that it was told while it was imported.
ASSUMED_AT_IMPORT: dict[str, dict[str, None]] = {}
_USUAL_MULTIPROCESSORS = 132
_CACHE = type(functools.cache(len))
_FACTS = {
    "major": 9, "minor": 0, "name": "a card that bngraph imitates", "warp_size": 32,
    "total_memory": 80 << 30, "max_shared_mem": 227 << 10, "max_num_regs": 1 << 16, "warpSize": 32,
    "shared_memory_per_block_optin": 227 << 10, "max_threads_per_multi_processor": 2048,
    "L2_cache_size": 50 << 20,
}  # fmt: skip


def _is_outside_torch(scope: dict[str, Any]) -> bool:
    return str(scope.get("__name__")).partition(".")[0] != "torch"


class _Properties:
    """PyTorch's have attributes, and Triton's have keys."""

    def __init__(self, card: "ImitatedCard") -> None:
        self._card = card

    def __getattr__(self, name: str) -> Any:
        if name in ("multi_processor_count", "multiprocessor_count"):
            return self._card.multiprocessors()
        if name not in _FACTS:
            raise AttributeError(f"the imitated card has no property {name!r}")
        self._card.assume(
            "the card has compute capability 9.0"
            if name in ("major", "minor", "name")
            else f"the card's {name} is {_FACTS[name]}"
        )
        return _FACTS[name]

    __getitem__ = __getattr__


class ImitatedCard:
    """It stands for Triton's driver too. `assume` is told of each made-up fact that is used."""

    def __init__(
        self, multiprocessors: Callable[[], Any], assume: Callable[[str], object] = lambda _: None
    ) -> None:
        self.multiprocessors, self.assume, self.utils = multiprocessors, assume, self

    def get_device_properties(self, device: Any = None) -> _Properties:
        return _Properties(self)

    def get_current_target(self) -> Any:
        return GPUTarget("cuda", 10 * _Properties(self).major, 32)

    def get_active_torch_device(self) -> torch.device:
        return CUDA

    def get_current_device(self) -> int:
        return 0

    @contextlib.contextmanager
    def serving(self, reached: Sequence[Any]) -> Iterator[None]:
        """For a call of code that reaches these values. No cache may keep an answer beyond it."""
        self.forget(reached)
        # Inside an operator's dispatch the tensors would be seen for what they are.
        direct = mock.patch.object(
            CustomOpDef, "__call__", lambda op, *a, **k: op._init_fn(*a, **k)
        )
        unwrapped = mock.patch.object(torch.library, "wrap_triton", lambda kernel: kernel)
        try:
            with direct, unwrapped, self.plugged_in(_is_outside_torch):
                yield
        finally:
            self.forget(reached)

    def forget(self, reached: Iterable[Any]) -> None:
        for each in reached:
            if isinstance(each, _CACHE):
                each.cache_clear()

    @contextlib.contextmanager
    def plugged_in(self, is_for: Callable[[dict[str, Any]], bool]) -> Iterator[None]:
        """`is_for` is given a caller's globals. All other callers get the true answers."""
        properties = _Properties(self)
        answers: dict[str, Callable[..., Any]] = {
            "is_available": lambda: True,
            "is_bf16_supported": lambda *_, **__: True,
            "device_count": lambda: 1,
            "current_device": self.get_current_device,
            "get_device_properties": self.get_device_properties,
            "get_device_capability": lambda *_: (properties.major, properties.minor),
            "get_device_name": lambda *_: properties.name,
            **dict.fromkeys(("device", "device_of"), lambda *_: contextlib.nullcontext()),
            **dict.fromkeys(("synchronize", "set_device", "empty_cache"), lambda *_: None),
        }

        def answering(name: str) -> Callable[..., Any]:
            true = getattr(torch.cuda, name)

            def answer(*given: Any, **named: Any) -> Any:
                imitates = is_for(sys._getframe(1).f_globals)
                return (answers[name] if imitates else true)(*given, **named)

            return answer

        patches: dict[str, Any] = {name: answering(name) for name in answers}
        with (
            mock.patch.multiple(torch.cuda, **patches),
            mock.patch.object(type(triton.runtime.driver), "active", self),
        ):
            yield


@contextlib.contextmanager
def importing(file: str) -> Iterator[None]:
    """For a file that may ask about the card while it is imported, and keep the answers."""
    assumed = ASSUMED_AT_IMPORT[file] = {}

    def multiprocessors() -> int:
        assumed[f"the card has {_USUAL_MULTIPROCESSORS} multiprocessors"] = None
        return _USUAL_MULTIPROCESSORS

    with ImitatedCard(multiprocessors, assumed.setdefault).plugged_in(
        lambda scope: scope.get("__file__") == file
    ):
        yield
