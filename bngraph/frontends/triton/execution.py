"""Runs a launcher on CPU tensors that pass for a card's, and its kernels on the executor."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from bngraph.errors import Error
from bngraph.frontends.kernels.executor import Cells, Executor, Sightings
from bngraph.frontends.kernels.machine import KernelError, Tile
from bngraph.frontends.traces import Site
from bngraph.frontends.triton.card import CUDA
from bngraph.frontends.triton.launching import KernelCall, launching

_ALLOCATORS = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
_NOT_AN_INDEX = 85


@dataclass(frozen=True)
class Luck:
    """All that a card may decide as it likes. A right kernel's results do not depend on it."""

    fresh_memory: float = math.nan
    undefined_lanes: float = 3.0
    configuration: int = 0
    multiprocessors: int | None = None
    # Whether the autotuner times a kernel before it runs it, as at a first call.
    tunes: bool = False
    # A launch, one of its programs, and whether that runs before all others or after them.
    apart: tuple[int, int, bool] | None = None


@dataclass(eq=False)
class Execution(TorchFunctionMode):
    """If it `widens`, whatever the launcher takes for float32 is float64."""

    luck: Luck
    widens: bool
    findings: Sightings = field(default_factory=Sightings)
    # For each launch, the configurations that it may have had.
    launches: list[list[KernelCall]] = field(default_factory=list)
    # Once the launcher has asked.
    usual_multiprocessors: int | None = None
    # Where each result was stored, once the caller has said which the results are.
    results: dict[str, set[Site]] = field(default_factory=dict)
    # By address: each allocation, so that the address is not used again, and who stored in it.
    _origins: dict[int, tuple[Any, set[Site]]] = field(default_factory=dict)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with self, launching(self._launch):
            yield

    def multiprocessors(self, usual: int) -> int:
        self.usual_multiprocessors = usual
        return self.luck.multiprocessors or usual

    def origins(self, tensor: Any) -> set[Site]:
        """The statements that stored a tensor, or what PyTorch computed it from."""
        if not isinstance(tensor, torch.Tensor):
            return set()
        storage = tensor.untyped_storage()
        return self._origins.setdefault(storage.data_ptr(), (storage, set()))[1]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, first = getattr(func, "__name__", ""), args[0] if args else None
        name = func.__self__.__name__ if name == "__get__" else name
        wide = self.widens and getattr(first, "dtype", None) == torch.float64
        answers = {"device": CUDA, "is_cuda": True, "is_cpu": False, "get_device": 0, "cuda": first}
        if wide:
            answers |= {"dtype": torch.float32, "element_size": 4, "itemsize": 4, "float": first}
        if name in answers and isinstance(first, torch.Tensor):
            return answers[name]
        if name == "device":
            return func(*args, **(kwargs or {}))
        if kwargs and kwargs.get("device") is not None:
            kwargs = {**kwargs, "device": "cpu"}
        named = {key: self._ours(value) for key, value in (kwargs or {}).items()}
        found = func(*map(self._ours, args), **named)
        if not isinstance(found, torch.Tensor):
            return found
        sources = [each for each in tree_leaves((args, named)) if isinstance(each, torch.Tensor)]
        if (
            self.widens
            and found.dtype == torch.float32
            and not any(found is each for each in sources)
        ):
            found = found.double()
        if name in _ALLOCATORS:
            whole = found.as_strided([found.untyped_storage().nbytes() // found.itemsize], [1])
            whole.fill_(self.luck.fresh_memory if found.is_floating_point() else _NOT_AN_INDEX)
        elif not name.endswith("_like"):
            self.origins(found).update(*map(self.origins, sources))
        return found

    def _ours(self, value: Any) -> Any:
        if isinstance(value, torch.device | str) and str(value).startswith("cuda"):
            return "cpu"
        return torch.float64 if value is torch.float32 and self.widens else value

    def _launch(self, choices: list[KernelCall]) -> None:
        launch = choices[self.luck.configuration % len(choices)]
        launch.perform(self._execute, tunes=self.luck.tunes)
        self.launches.append(choices)

    def _execute(self, launch: KernelCall) -> None:
        number, programs = len(self.launches), np.arange(math.prod(launch.grid))
        executor = Executor(launch.grid, self.findings, number, self.luck.undefined_lanes)
        groups, memories = [programs], dict[int, Cells]()
        if (apart := self.luck.apart) and apart[0] == number:
            groups = [programs[programs == apart[1]], programs[programs != apart[1]]]
            groups = groups if apart[2] else groups[::-1]

        def pointer(name: str, tensor: torch.Tensor) -> Tile:
            address = tensor.untyped_storage().data_ptr()
            if address not in memories:
                memories[address] = self._cells(name, tensor)
            return executor.pointer(memories[address], int(tensor.storage_offset()))

        try:
            with torch._C.DisableTorchFunction():
                executor.run(lambda: launch.run(executor, pointer), groups)
        except Error:
            raise
        except Exception as error:
            kind = "" if isinstance(error, KernelError) else f"{type(error).__name__}: "
            raise KernelError(f"{executor.site}: {kind}{error}") from error

    def _cells(self, name: str, tensor: torch.Tensor) -> Cells:
        kind = str(tensor.dtype).removeprefix("torch.")
        raw = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).numpy()
        values = raw.view(getattr(ml_dtypes, kind, kind))
        kind = "float32" if kind == "float64" and self.widens else kind
        return Cells(name, values, "float16" if "float8" in kind else kind, self.origins(tensor))
