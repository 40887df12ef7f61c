"""Forwards for timm's norm layers. Stored models hold these names. timm is never imported."""

from typing import Any

from torch import Tensor, nn
from torch.fx import Proxy

from bngraph.torch import layers
from bngraph.torch.activations import activation_of
from bngraph.torch.dispatch import is_plainly_eager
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
        fusable = is_plainly_eager() and is_quiet(self.drop, nn.Identity) and type(x) is Tensor
        activation = activation_of(self.act) if fusable else None
        output = normalize(self, x, activation) if activation else None
        return super().forward(x) if output is None else output


class LayerNorm(layers.LayerNorm):
    def forward(self, x: Tensor) -> Any:
        return super().forward(x)


class LayerNorm2d(Converted, nn.LayerNorm):
    def forward(self, x: Tensor) -> Any:
        if isinstance(x, Proxy):
            return leaf_call(self, x)
        return layers.LayerNorm.forward(self, x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)  # type: ignore[arg-type]


class GroupNorm(layers.GroupNorm):
    def forward(self, x: Tensor) -> Any:
        return super().forward(x)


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
