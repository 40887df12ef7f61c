"""`report`: what has become of each kind of norm in a model."""

import textwrap
from collections import Counter, defaultdict
from typing import NamedTuple

from torch import nn

from bngraph.errors import OptionError
from bngraph.torch import layers, timm_layers
from bngraph.torch.activations import activation_of
from bngraph.torch.fusion import Fused
from bngraph.torch.guards import look_up
from bngraph.torch.imported_layers import ImportedLayer
from bngraph.torch.matching import name_of
from bngraph.torch.recognition import is_named_a_norm
from bngraph.torch.rule_module import RuleModule
from bngraph.torch.subclassing import CONVERTED, Notes

_RULES = {
    layers.BatchNorm: "batch_norm",
    layers.InstanceNorm: "instance_norm",
    layers.GroupNorm: "group_norm",
    layers.LayerNorm: "layer_norm",
    layers.RMSNorm: "rms_norm",
    timm_layers.LayerNorm2d: "layer_norm",
    ImportedLayer: "to be imported at its first call",
}
_WIDEST_RULE = 72


class NormRow(NamedTuple):
    name: str
    layers: int
    rule: str
    # How many layers are fused with each activation.
    fused: dict[str, int]
    left: str


class ConversionReport(tuple[NormRow, ...]):
    """One row for each class and outcome. It prints as a table."""

    def __repr__(self) -> str:
        table = [("class", "count", "rule", "fused with", "left because it")]
        for row in self:
            fused = "; ".join(f"{name} ({count})" for name, count in row.fused.items())
            rule = textwrap.shorten(row.rule, _WIDEST_RULE, placeholder=" ...")
            table.append((row.name, str(row.layers), rule or "-", fused or "-", row.left or "-"))
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ("  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table)
        return "\n".join(lines) if self else "The model has no norm layer."


def report(model: nn.Module) -> ConversionReport:
    """Each class of norm: how many there are, its rule, what was fused, and why any was left."""
    if not isinstance(model, nn.Module):
        raise OptionError(f"expected a torch.nn.Module, not a {type(model).__name__}")
    fused: dict[nn.Module, str] = {}
    for module in model.modules():
        if isinstance(module, Fused):
            fused |= {look_up(module, p): name for p, name in module._fused_forwards.fused.items()}
        elif (
            isinstance(module, timm_layers.FusedBatchNormAct)
            and type(module.act) is not nn.Identity
        ):
            fused |= {module: name_of(module.act)} if activation_of(module.act) else {}
    groups: dict[tuple[str, str, str], list[nn.Module]] = defaultdict(list)
    for module in model.modules():
        if notes := _notes(module):
            groups[type(module).__name__, notes.rule, notes.left].append(module)
    return ConversionReport(
        NormRow(name, len(alike), rule, dict(Counter(fused[m] for m in alike if m in fused)), left)
        for (name, rule, left), alike in groups.items()
    )


def _notes(module: nn.Module) -> Notes | None:
    own: Notes = vars(module).get(CONVERTED, Notes())
    if own.rule or own.left:
        return own
    if isinstance(module, RuleModule):
        return Notes(module._name)
    if rule := next((name for kind, name in _RULES.items() if isinstance(module, kind)), None):
        return Notes(rule)
    if CONVERTED in vars(module):
        return Notes("to be converted at its first call")
    is_innermost = not any(map(is_named_a_norm, list(module.modules())[1:]))
    is_left = is_named_a_norm(module) and is_innermost
    return Notes(left="was not converted, or holds other weighted layers") if is_left else None
