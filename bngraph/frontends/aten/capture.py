"""Records a function's operators with symbolic sizes, and what the record alone would miss."""

import inspect
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor, fx
from torch.fx.experimental import _config as shape_settings
from torch.fx.experimental.proxy_tensor import get_proxy_mode, make_fx
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from bngraph.frontends.traces import Site, Untraceable
from bngraph.frontends.tracing.torch_layers import LAYERS

_FRAMEWORKS = ("torch.", "bngraph.")


class Captured(NamedTuple):
    graph: fx.Graph
    # Relations between sizes that the function's own branches, or its constants, rest on.
    guards: list[Any]


def _rms_norm(x: Tensor, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Any:
    usual = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps
    return LAYERS["rms_norm"](x, normalized_shape, weight, usual if eps is None else eps)


def _layer_norm(
    x: Tensor, normalized_shape: Any, weight: Any = None, *rest: Any, **more: Any
) -> Any:
    # With no weight, only this comparison records that the layer takes one width.
    if weight is None and tuple(x.shape[-len(normalized_shape) :]) != tuple(normalized_shape):
        raise ValueError("the input does not end in normalized_shape")
    return LAYERS["layer_norm"](x, normalized_shape, weight, *rest, **more)


def _instance_norm(x: Tensor, **given: Any) -> Any:
    if given["running_mean"] is not None:
        return functional.instance_norm(x, **given)
    return LAYERS["instance_norm"](x, weight=given["weight"], bias=given["bias"], eps=given["eps"])


# PyTorch's own decompositions fold the mean into the bias, and round eps to float32.
_OPENED: dict[Any, Callable[..., Any]] = {
    **{getattr(functional, n): LAYERS[n] for n in ("group_norm", "batch_norm")},
    functional.layer_norm: _layer_norm,
    **dict.fromkeys((functional.rms_norm, torch.rms_norm), _rms_norm),
    torch.layer_norm: lambda *given: _layer_norm(*given[:5]),
    torch.group_norm: lambda *given: LAYERS["group_norm"](*given[:5]),
    functional.instance_norm: _instance_norm,
    # Functionalisation makes a plain alias of any other way to detach.
    **dict.fromkeys((Tensor.detach, torch.detach), torch.detach_copy),
    Tensor.data.__get__: torch.detach_copy,  # type: ignore[attr-defined]
}


def _users_site(frames: Any) -> Site | None:
    for frame, line in frames:
        if not frame.f_globals.get("__name__", "").startswith(_FRAMEWORKS):
            return Site(frame.f_code.co_filename, line)
    return None


def _writes(function: Any) -> bool:
    name = getattr(function, "__name__", "")
    return name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))


class _Noting(TorchFunctionMode):
    """Marks what has no gradient, each operator's line, and the guards that are PyTorch's own."""

    def __init__(self) -> None:
        super().__init__()
        self.tracer = get_proxy_mode().tracer  # type: ignore[union-attr]
        self.guards = torch._guards.detect_fake_mode().shape_env.guards  # type: ignore[union-attr]
        self.internal = set(range(len(self.guards)))
        # Each detached copy with its source, which a write to the copy must reach.
        self.detached: list[tuple[Tensor, Tensor]] = []

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        before = len(self.guards)
        opened = _OPENED.get(function, function)
        result = opened(*args, **(kwargs or {}))
        if opened is torch.detach_copy:
            self.detached.append((result, args[0]))
        elif args and result is args[0] and _writes(function):
            for source in (source for copy, source in self.detached if copy is result):
                source.copy_(result)
        if not torch.is_grad_enabled() and not any(result is each for each in args):
            result = torch.utils._pytree.tree_map_only(Tensor, torch.detach_copy, result)
        if function is not torch._assert:
            self.internal.update(range(before, len(self.guards)))
        site = _users_site(traceback.walk_stack(inspect.currentframe()))
        for node in reversed(self.tracer.graph.nodes):
            if "site" in node.meta:
                break
            node.meta["site"] = site
        return result


def capture(function: Callable[..., Any], tensors: Sequence[Tensor]) -> Captured:
    """A write to one of `tensors` becomes a last `copy_`."""
    guards: list[Any] = []

    def noted(*given: Tensor) -> Any:
        with torch.enable_grad(), _Noting() as noting:
            result = function(*given)
        for at, (relation, *_) in enumerate(noting.guards):
            pins = (
                isinstance(relation, sympy.Eq)
                and relation.lhs.is_Symbol
                and relation.rhs.is_Integer
            )
            guards.extend([relation] if pins or at not in noting.internal else [])
        return result

    pure = torch.func.functionalize(noted)
    try:
        # Otherwise two dimensions that happen to be equally long would share a symbol.
        with shape_settings.patch(use_duck_shape=False):  # type: ignore[attr-defined]
            traced = make_fx(lambda *given: pure(*given), tracing_mode="symbolic")(*tensors)
    except Exception as error:
        site = _users_site(reversed(list(traceback.walk_tb(error.__traceback__))))
        cause = str(error).strip().partition("\n")[0][:160]
        if "data-dependent" in cause:
            cause = "it branches on a tensor's values"
        elif any("dropout" in each.name for each in traceback.extract_tb(error.__traceback__)):
            cause = "it uses dropout"
        elif "custom_function" in cause or "autograd.Function" in cause:
            cause = "it calls a torch.autograd.Function, whose backward is its own"
        else:
            cause = f"it raised {type(error).__name__}: {cause}"
        raise Untraceable(cause, site) from None
    traced.graph.eliminate_dead_code()
    return Captured(traced.graph, guards)
