"""Any rule as a `torch.nn.Module`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.fx import Proxy

from bngraph.errors import ArrayError, OptionError
from bngraph.graph.binding import Binding
from bngraph.graph.definition import Rule, as_rule
from bngraph.torch.collectives import group_to_sync
from bngraph.torch.dispatch import run
from bngraph.torch.layers import leaf_call
from bngraph.torch.modes import Mode, mode_of

# The switches that follow `train()` and `eval()`, each with its value in training.
_TRAINING_SWITCHES = {
    "training": True,
    "train": True,
    "is_train": True,
    "is_training": True,
    "is_test": False,
}
_OWN_OPTIONS: dict[str, Any] = {"device": None, "dtype": None, "sync": False, "process_group": None}


class RuleModule(nn.Module):
    """Its parameters, buffers and floats are attributes, under their names in the rule."""

    def __init__(self, rule: Rule, options: Mapping[str, Any]) -> None:
        super().__init__()
        signature = as_rule(rule).signature
        taken = {*signature.switches, *signature.floats, *signature.axes}
        own = _OWN_OPTIONS | {
            n: options[n] for n in _OWN_OPTIONS if n in options and n not in taken
        }
        given = {n: value for n, value in options.items() if n in taken or n not in _OWN_OPTIONS}
        floats = {**signature.floats, **rule.options(given).floats}
        self.process_group = own["process_group"]
        self._synchronized = bool(own["sync"]) or self.process_group is not None
        axis = _batch_axis(rule, own["sync"]) if self._synchronized else None
        self._modes = tuple(_mode(rule, given, training, axis) for training in (False, True))
        inputs = signature.inputs
        self._name, self._names = rule.name, (*inputs, *floats)
        self._arguments = tuple(n for n, each in inputs.items() if each.required)
        for name in self._names:
            if name not in self._arguments and hasattr(self, name):
                raise OptionError(
                    f"a module already has an attribute {name!r}: rename it in the rule"
                )
        for name, value in floats.items():
            if value is None:
                raise OptionError(f"{rule.name} has no default for {name}: pass {name}=...")
            setattr(self, name, value)
        for name, each in inputs.items():
            if each.role in ("param", "state"):
                shape = _shape(self._modes[True], name)
                tensor = torch.empty(shape, device=own["device"], dtype=own["dtype"])
                if each.role == "param":
                    self.register_parameter(name, nn.Parameter(tensor))
                else:
                    self.register_buffer(name, tensor)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Gives parameters and state their initial values."""
        for name, each in self._modes[True].trace.signature.inputs.items():
            if each.init is not None and getattr(self, name) is not None:
                nn.init.constant_(getattr(self, name), each.init)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Takes the rule's plain inputs, masks and labels, in order or by name."""
        given = dict(zip(self._arguments, args, strict=False), **kwargs)
        if len(args) + len(kwargs) != len(self._arguments) or any(
            given.get(name) is None for name in self._arguments
        ):
            raise ArrayError(f"{self._name} takes these tensors: {', '.join(self._arguments)}")
        if isinstance(given.get(self._names[0]), Proxy):
            return leaf_call(self, *(given[name] for name in self._arguments))
        arguments = [given[n] if n in given else getattr(self, n) for n in self._names]
        mode = self._modes[1 if self.training else 0]
        group = group_to_sync(self.process_group) if mode.needs_other_ranks else None
        outputs = run(mode, arguments, (), group)
        return tuple(outputs) if mode.trace.returns_tuple else outputs[0]

    def extra_repr(self) -> str:
        mode = self._modes[self.training]
        options = {**mode.given, **{name: getattr(self, name) for name in mode.trace.floats}}
        shown = [f"{name}={value!r}" for name, value in options.items()]
        return ", ".join([self._name, *shown, *(["sync=True"] if self._synchronized else [])])


def _mode(rule: Rule, given: Mapping[str, Any], training: bool, axis: str | None) -> Mode:
    signature = rule.signature
    following = {
        name: value == training
        for name, value in _TRAINING_SWITCHES.items()
        if name in signature.switches and set(signature.switches[name].values) == {True, False}
    }
    fixed = {name: value for name, value in given.items() if name not in signature.floats}
    return mode_of(rule, following | fixed, batch_axis=axis)


def _batch_axis(rule: Rule, sync: object) -> str:
    signature = rule.signature
    if isinstance(sync, bool) and signature.first.pattern.axes:
        return signature.first.pattern.axes[0]
    axis = signature.axis_named(sync) if isinstance(sync, str) else None
    if axis is None:
        raise OptionError(
            f"sync must be True or one of the axes {', '.join(signature.axes)}, not {sync!r}"
        )
    return axis


def _shape(mode: Mode, name: str) -> tuple[int, ...]:
    binding = Binding(mode.trace, mode.options.layout, mode.options.sizes)
    pattern = binding.pattern(mode.trace.inputs[name])
    if missing := [axis for axis in pattern.axes if axis not in binding.lengths]:
        advice = (
            "**{'...': (...)}" if axis == "..." else f"{axis.removeprefix('*')}=..."
            for axis in missing
        )
        raise OptionError(
            f"{name} has the axes '{pattern}', so its module needs their sizes: pass "
            f"{' and '.join(advice)}"
        )
    return binding.shape(pattern)


def module(rule: Rule, /, **options: Any) -> RuleModule:
    """A layer that runs `rule`, with its `param`s as parameters and its `state` as buffers.

    The options are the sizes of those tensors' axes, the rule's switches and floats, `layout`,
    `device` and `dtype`. A `training` switch that is not given follows the module's own flag.
    `sync=True` takes statistics over all ranks of `process_group`, each of which holds a part of
    the first axis; `sync="t"` names another axis.
    """
    return RuleModule(rule, options)
