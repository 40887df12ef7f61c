"""Forwards for those of timm's norm layers that have their own. timm is never imported."""

from typing import Any

from torch import Tensor, nn
from torch.fx import Proxy

from bngraph.torch import functional
from bngraph.torch.guards import is_quiet
from bngraph.torch.layers import BatchNorm, leaf_call, normalize
from bngraph.torch.subclassing import Converted


class BatchNormAct(BatchNorm):
    drop: nn.Module
    act: nn.Module

    def forward(self, x: Tensor) -> Any:
        return (
            leaf_call(self, x) if isinstance(x, Proxy) else self.act(self.drop(normalize(self, x)))
        )


class FusedBatchNormAct(BatchNormAct):
    def forward(self, x: Tensor) -> Any:
        fusable = is_quiet(self.drop, nn.Identity) and is_quiet(self.act, nn.ReLU)
        if fusable and not isinstance(x, Proxy):
            return normalize(self, x, "relu")
        return super().forward(x)


class LayerNorm(Converted, nn.LayerNorm):
    def forward(self, x: Tensor) -> Any:
        return functional.layer_norm(x, self.normalized_shape, self.weight, self.bias, self.eps)


class LayerNorm2d(LayerNorm):
    def forward(self, x: Tensor) -> Any:
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class GroupNorm(Converted, nn.GroupNorm):
    def forward(self, x: Tensor) -> Any:
        return functional.group_norm(x, self.num_groups, self.weight, self.bias, self.eps)


_FORWARDS: dict[str, type[Converted]] = {
    "BatchNormAct2d": BatchNormAct,
    "SyncBatchNormAct": BatchNormAct,
    "LayerNorm": LayerNorm,
    "LayerNorm2d": LayerNorm2d,
    "GroupNorm": GroupNorm,
    "GroupNorm1": GroupNorm,
}


def timm_forward(layer: nn.Module, owner: type, fuse: bool) -> type[Converted] | None:
    """The class that stands in for the forward of `owner`, if that is one of timm's."""
    # A "fast norm" has its own dtypes under autocast.
    if owner.__module__.partition(".")[0] != "timm" or getattr(layer, "_fast_norm", False):
        return None
    found = _FORWARDS.get(owner.__name__)
    if found is BatchNormAct:
        if not (hasattr(layer, "drop") and hasattr(layer, "act")):
            return None
        return FusedBatchNormAct if fuse else BatchNormAct
    return found
