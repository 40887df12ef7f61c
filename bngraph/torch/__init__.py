"""For PyTorch: drop-in norm layers, a converter for whole models, and any rule as a layer."""

from bngraph.torch import functional
from bngraph.torch.conversion import convert, revert
from bngraph.torch.imported_layers import ConversionWarning
from bngraph.torch.importing import to_rule
from bngraph.torch.layers import (
    BatchNorm1d,
    BatchNorm2d,
    BatchNorm3d,
    GroupNorm,
    InstanceNorm1d,
    InstanceNorm2d,
    InstanceNorm3d,
    LayerNorm,
    RMSNorm,
    SyncBatchNorm,
)
from bngraph.torch.reporting import report
from bngraph.torch.rule_function import function
from bngraph.torch.rule_module import module

__all__ = [
    "BatchNorm1d", "BatchNorm2d", "BatchNorm3d", "ConversionWarning", "GroupNorm",
    "InstanceNorm1d", "InstanceNorm2d", "InstanceNorm3d", "LayerNorm", "RMSNorm", "SyncBatchNorm",
    "convert", "function", "functional", "module", "report", "revert", "to_rule",
]  # fmt: skip
