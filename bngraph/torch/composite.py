"""A rule as differentiable PyTorch operations: for higher derivatives and for `torch.func`.

A custom function would not do. The saved statistics of one carry no history, and a `jvp` inside
another `jvp` sees it as a constant.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from bngraph.autodiff import backward_of
from bngraph.autodiff.slopes import is_differentiable
from bngraph.backends.operations.evaluation import Space, TensorTape
from bngraph.backends.operations.runner import view_of
from bngraph.graph.node import ZERO, Node, apply, const, rebuild, substitute, walk
from bngraph.graph.placement import Placement
from bngraph.graph.selection import negation
from bngraph.graph.trace import Trace
from bngraph.schedule.arrays import Storage
from bngraph.schedule.hoisting import hoist
from bngraph.schedule.passes import Passes
from bngraph.schedule.safeguards import overflow_made_visible
from bngraph.schedule.setting import Setting


def _moving(roots: Iterable[Node], sources: Iterable[Node]) -> set[Node]:
    """The nodes that have a derivative by one of `sources`."""
    found = set(sources)
    for node in walk(roots):
        if is_differentiable(node) and not found.isdisjoint(node.args):
            found.add(node)
    return found


def _shielded(roots: Sequence[Node], sources: Collection[Node]) -> list[Node]:
    """The same values, in a form through which PyTorch's autograd sends no NaN from a `where`.

    Autograd multiplies the zero of an operand that was not selected by that operand's slopes. So
    each value that the operand starts from is cut off from the derivative at those places.
    """
    image: dict[Node, Node] = {}
    for node in walk(roots):
        args = [image[arg] for arg in node.args]
        if node.op == "where":
            for position, chosen in ((1, args[0]), (2, negation(args[0]))):
                args[position] = _cut_off(args[position], chosen, sources)
        image[node] = rebuild(node, args)
    return [image[root] for root in roots]


def _cut_off(operand: Node, chosen: Node, sources: Collection[Node]) -> Node:
    moving, nodes = _moving([operand], sources), walk([operand])
    starts = {node for node in nodes if node.is_reduction or not node.args}
    if operand in starts:
        return operand
    shields = {
        node: apply("where", chosen, node, apply("stop_gradient", node)) if node in moving else node
        for node in starts | (set(nodes) - moving)
    }
    return substitute([operand], shields)[0]


def _with_constants(trace: Trace, roots: Iterable[Node], present: Collection[str]) -> list[Node]:
    constants = {
        trace.inputs[name]: const(declared.init or 0)
        for name, declared in trace.signature.inputs.items()
        if declared.role == "param" and name not in present
    }
    return substitute(roots, constants)


def _inputs_under(roots: Iterable[Node]) -> dict[str, Node]:
    return {node.attr: node for node in walk(roots) if node.op == "input"}


@lru_cache(maxsize=256)
def _forward_tape(passes: Passes, updated: tuple[str, ...]) -> tuple[TensorTape, dict[str, Node]]:
    trace = passes.trace
    roots = [*trace.outputs.values(), *(trace.updates[name] for name in updated)]
    sources = [trace.inputs[name] for name in passes.gradient_names]
    roots = _with_constants(trace, roots, passes.given)
    roots = _shielded(list(map(overflow_made_visible(roots).__getitem__, roots)), sources)
    inputs = _inputs_under(roots)
    return TensorTape(roots, set(inputs.values())), inputs


def forward(
    setting: Setting, given: Mapping[str, Any], sharded: Space | None = None
) -> tuple[list[Tensor], dict[str, Tensor]]:
    """The outputs, and each state's new value unless it is `sharded`. Nothing is overwritten."""
    passes, patterns, binding = setting.passes, setting.patterns, setting.binding
    updated = () if sharded else tuple(name for name in binding.live_updates if name in given)
    tape, inputs = _forward_tape(passes, updated)
    space = sharded or _space(setting, given[setting.trace.signature.first.name])
    declared = setting.trace.signature.inputs
    # Autograd may save state, and the update would then change it.
    copies = {n: given[n].clone() for n in given if n in declared and declared[n].role == "state"}
    known = {
        node: _to_dims(copies.get(name, given[name]), binding.placement(patterns[name]), space)
        for name, node in inputs.items()
    }
    names = [*passes.output_names.values(), *updated]
    values = dict(zip(names, tape(known, space, reuse=False), strict=True))
    outputs = [
        _from_dims(values[name], name, getattr(torch, setting.output_dtypes[y]), setting, space)
        for y, name in passes.output_names.items()
    ]
    return outputs, {n: _from_dims(values[n], n, given[n].dtype, setting, space) for n in updated}


@lru_cache(maxsize=256)
def plain_gradients(passes: Passes) -> dict[str, Node]:
    """The unsimplified backward, which reads those saved values that have no derivative."""
    trace, plain = passes.trace, backward_of(passes.trace).plain
    roots = _with_constants(trace, (plain[name] for name in passes.gradient_names), passes.given)
    sources = [trace.inputs[name] for name in passes.gradient_names]
    moving, hoisted = _moving(roots, sources), hoist(roots)
    saved = {
        node: passes.recalled[hoisted[node]]
        for node in walk(roots)
        if node not in moving and hoisted[node] in passes.recalled
    }
    return dict(zip(passes.gradient_names, substitute(roots, saved), strict=True))


@lru_cache(maxsize=256)
def needed_again(passes: Passes) -> Sequence[str]:
    """The inputs that `backward` reads, beyond what the first-order backward has saved."""
    inputs = _inputs_under(plain_gradients(passes).values())
    return [name for name in passes.given if name in inputs and name not in passes.saved]


@lru_cache(maxsize=256)
def _backward_tape(
    passes: Passes, wrt: tuple[str, ...], silent: frozenset[Node]
) -> tuple[TensorTape, dict[str, Node]]:
    trace, gradients = passes.trace, plain_gradients(passes)
    if len(silent) == len(trace.cotangents):
        gradients = dict.fromkeys(wrt, ZERO)
    roots = substitute((gradients[name] for name in wrt), dict.fromkeys(silent, ZERO))
    sources = [*(trace.inputs[name] for name in passes.gradient_names), *trace.cotangents.values()]
    roots = _shielded(roots, sources)
    inputs = _inputs_under(roots)
    return TensorTape(roots, set(inputs.values())), inputs


def backward(
    setting: Setting,
    wrt: tuple[str, ...],
    given: Mapping[str, Any],
    packed: Mapping[str, Storage],
) -> list[Tensor]:
    """`given` has the saved values, those that are `needed_again`, and the cotangents."""
    cotangents = setting.trace.cotangents.values()
    silent = [n for n in cotangents if given.get(n.attr) is None or not given[n.attr].numel()]
    tape, inputs = _backward_tape(setting.passes, wrt, frozenset(silent))
    space = _space(setting, next(each for each in given.values() if isinstance(each, Tensor)))
    known = {
        node: _unpacked(given[name], packed[name], space)
        if name in packed
        else _to_dims(given[name], setting.binding.placement(setting.patterns[name]), space)
        for name, node in inputs.items()
    }
    return [
        _from_dims(value, name, getattr(torch, setting.forms[name].dtype), setting, space)
        for name, value in zip(wrt, tape(known, space, reuse=False), strict=True)
    ]


def _space(setting: Setting, tensor: Tensor) -> Space:
    return Space(setting.binding.lengths, setting.dtype, tensor.device)


def _to_dims(value: Any, placement: Placement, space: Space) -> Any:
    if not isinstance(value, Tensor):
        return float(value)
    aligned: Tensor = placement.enter(value.expand(placement.shape), torch.permute)
    narrow = value.is_floating_point() and value.itemsize < space.element.itemsize
    return aligned.to(space.element) if narrow else aligned


def _from_dims(value: Any, name: str, dtype: torch.dtype, setting: Setting, space: Space) -> Tensor:
    tensor = value if isinstance(value, Tensor) else space.tensor(value, dtype)
    placement = setting.binding.placement(setting.patterns[name])
    placed: Tensor = placement.leave(tensor, torch.permute, Tensor.expand)
    if name in setting.own_shapes:
        placed = placed.sum_to_size(setting.own_shapes[name])
    # A copy, so that what follows may work in place on a value that autograd has saved.
    return placed.to(dtype, copy=True)


def _unpacked(packed: Tensor, storage: Storage, space: Space) -> Tensor:
    shifts = torch.arange(storage.packing, dtype=torch.uint8, device=packed.device)
    bits = (packed.reshape(-1, 1) >> shifts & 1).bool()
    return bits.as_strided(*view_of(storage, space))
