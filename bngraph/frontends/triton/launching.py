"""Takes over `kernel[grid](...)`: unwraps heuristics and the autotuner, and binds the arguments."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any
from unittest import mock

import torch
import triton.language as tl
from triton.runtime import Autotuner, Heuristics, KernelInterface

from bngraph.frontends.kernels.machine import KernelError, Machine, Tile
from bngraph.frontends.tracing.array import Symbolic
from bngraph.frontends.tracing.sizes import Size
from bngraph.frontends.tracing.torch_functions import TorchArray
from bngraph.frontends.triton.dialect import python_function, run_function

_OPTIONS = (
    "num_warps", "num_stages", "num_ctas", "maxnreg", "enable_fp_fusion", "debug", "waves_per_eu",
    "ir_override", "launch_cooperative_grid", "launch_pdl", "sanitize_overflow", "extern_libs",
    "matrix_instr_nonkdim", "kpack", "enable_reflect_ftz",
)  # fmt: skip


@dataclass(frozen=True)
class KernelCall:
    """One kernel with all its arguments settled."""

    kernel: Any
    grid: tuple[Any, ...]
    arguments: Mapping[str, Any]
    # What the autotuner chose, for a report.
    configuration: str = ""
    # The autotuner's hooks: the configuration's own, and those around each run that it times.
    prepare: Callable[[], object] = lambda: None
    tuner: Any = None
    # Why a card might take some other configuration than those listed.
    doubt: str = ""

    def perform(self, run: Callable[["KernelCall"], None], *, tunes: bool) -> None:
        """If it `tunes`, the autotuner times it first, as at a first call."""
        if tunes and self.tuner:
            self.prepare()
            self.tuner.pre_hook(dict(self.arguments))
            run(self)
            self.tuner.post_hook(dict(self.arguments), exception=None)
            self.tuner.pre_hook(dict(self.arguments), reset_only=True)
        self.prepare()
        run(self)

    def run(self, machine: Machine, pointer: Callable[[str, Any], Tile]) -> None:
        parameters = inspect.signature(python_function(self.kernel)).parameters

        def given(name: str, value: Any, is_constant: bool) -> Any:
            if isinstance(value, tuple):
                return tuple(given(name, item, is_constant) for item in value)
            if isinstance(value, tl.constexpr):
                return value.value
            if isinstance(value, torch.Tensor | TorchArray):
                return pointer(name, value)
            is_number = isinstance(value, Real | Size) and not is_constant
            return machine.block(value) if is_number or isinstance(value, Symbolic) else value

        arguments = {
            name: given(name, value, "constexpr" in str(parameters[name].annotation))
            for name, value in self.arguments.items()
        }
        run_function(machine, self.kernel, arguments)


def _launches(
    kernel: Any, grid: Any, given: Sequence[Any], named: Mapping[str, Any]
) -> list[KernelCall]:
    """One for each configuration of the autotuner that the kernel can tell from the others."""
    signature = inspect.signature(python_function(kernel))
    by_position = dict(zip(signature.parameters, given, strict=False))
    if isinstance(kernel, Heuristics):
        for name, heuristic in kernel.values.items():
            named = {**named, name: heuristic({**by_position, **named})}
        return _launches(kernel.fn, grid, given, named)
    if isinstance(kernel, Autotuner):
        return list(_tuned(kernel, grid, given, named))
    own = {n: v for n, v in named.items() if n in signature.parameters or n not in _OPTIONS}
    bound = signature.bind(*given, **own)
    bound.apply_defaults()
    lengths = tuple(grid(dict(bound.arguments)) if callable(grid) else grid)
    if not 1 <= len(lengths) <= 3:
        raise KernelError(f"a grid has 1 to 3 dimensions, not {len(lengths)}")
    return [KernelCall(kernel, lengths, bound.arguments)]


def _tuned(
    tuner: Any, grid: Any, given: Sequence[Any], named: Mapping[str, Any]
) -> Iterator[KernelCall]:
    by_position, configs = _Watched(zip(tuner.arg_names, given, strict=False)), tuner.configs
    doubt = ""
    if len(configs) > 1 and tuner.early_config_prune:
        configs = tuner.early_config_prune(configs, by_position, **named)
        sizes = {name for name, value in named.items() if isinstance(value, Size)}
        if unkeyed := sorted((by_position.read | sizes) - set(tuner.keys)):
            doubt = (
                f"the autotuner may prune by {unkeyed[0]}, yet keeps its choice when that changes"
            )
    seen = []
    for config in configs:
        settings = config.all_kwargs()
        every = {**by_position, **named, **settings}
        for inner in _launches(tuner.fn, grid, given, {**named, **settings}):
            state = [config.pre_hook, *map(_identity, (*inner.grid, *inner.arguments.values()))]
            if state not in seen:
                seen.append(state)
                shown = config.kwargs or {"num_warps": config.num_warps}
                yield replace(
                    inner,
                    configuration=", ".join(f"{name}={value}" for name, value in shown.items()),
                    prepare=functools.partial(config.pre_hook or (lambda _: None), every),
                    tuner=tuner if len(configs) > 1 else None,
                    doubt=doubt,
                )


def _identity(value: Any) -> object:
    if isinstance(value, Size):
        return value.expression
    return repr(value) if isinstance(value, Real | str) else id(value)


class _Watched(dict[str, Any]):
    """Notes the arguments that are looked up."""

    @functools.cached_property
    def read(self) -> set[str]:
        return set()

    def __getitem__(self, name: str) -> Any:
        self.read.add(name)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        self.read.add(name)
        return super().get(name, default)

    def __iter__(self) -> Iterator[str]:
        """With this, even a copy is made by looking up each."""
        return super().__iter__()


@contextlib.contextmanager
def launching(run: Callable[[list[KernelCall]], None]) -> Iterator[None]:
    """Hands each launch to `run`, as the alternatives among which the autotuner may choose."""

    def subscript(kernel: Any, grid: Any) -> Callable[..., None]:
        return lambda *given, **named: run(_launches(kernel, grid, given, named))

    with mock.patch.object(KernelInterface, "__getitem__", subscript):
        yield
