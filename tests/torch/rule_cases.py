"""The reference cases of the shipped rules, as modules."""

import torch

import bngraph.torch as bt
from bngraph import rules


def layer_for(case, device, **options):
    """The module, its call's arguments, and all its tensors by their names in the rule."""
    rule, shape = getattr(rules, case.rule), case.inputs["x"].shape
    held = {n for n, each in rule.signature.inputs.items() if each.role in ("param", "state")}
    axes = {axis for name in held for axis in rule.signature.inputs[name].pattern.axes}
    known = {"c": shape[1], "*d": shape[-1], "...": shape[2:]}
    known["k"] = shape[1] // case.sizes.get("groups", 1)
    sizes = {axis: size for axis, size in known.items() if axis in axes}
    options |= sizes | case.options | case.floats
    layer = bt.module(rule, **options, device=device, dtype=torch.float64)
    tensors = {name: torch.tensor(array, device=device) for name, array in case.inputs.items()}
    layer.load_state_dict({name: tensors[name] for name in held})
    arguments = [
        tensor.requires_grad_(tensor.is_floating_point())
        for name, tensor in tensors.items()
        if name not in held
    ]
    return layer, arguments, tensors | layer.state_dict(keep_vars=True)
