"""Reads any elementwise activation as a graph, and composes it with a norm's rule."""

import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional as stock

from bngraph.frontends.aten.capture import capture
from bngraph.frontends.aten.extents import atoms, new_spans
from bngraph.frontends.aten.operators import relu
from bngraph.frontends.aten.translation import Deferred, Spanned, node_of, translate
from bngraph.frontends.traces import Untraceable
from bngraph.frontends.tracing.surroundings import reached
from bngraph.graph.definition import Rule
from bngraph.graph.evaluation import evaluate
from bngraph.graph.functions import result
from bngraph.graph.node import Node, input_node, substitute, walk
from bngraph.graph.signature import Declaration
from bngraph.graph.tensor import DeclaredResult, Tensor
from bngraph.support.memo import remember
from bngraph.torch.guards import is_quiet
from bngraph.torch.modes import Mode, mode_of
from bngraph.torch.steps import is_constant
from bngraph.torch.twins import apart, attributes, changed_attribute, twin

# An activation is a graph of this.
_OPERAND = input_node("activation's operand")
_RELU = relu(_OPERAND)
# `flatten(1)`, `movedim(1, -1)` and `squeeze()` do nothing to a matrix.
_SHAPES = (6, 8), (2, 4, 6), (2, 3, 2, 4), (1, 6, 1, 8, 1)
_known: dict[Hashable, tuple[Node | None]] = dict.fromkeys(
    ((each, (), ()) for each in (stock.relu, torch.relu, "relu")), (_RELU,)
)
_composed: dict[Hashable, Mode] = {}


def activation_of(
    callee: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] = {}
) -> Node | None:
    """What `callee(x, *args, **kwargs)` computes, if it is elementwise and nothing else.

    `callee` is a module, a function, or the name of a tensor's method.
    """
    if isinstance(callee, nn.Module):
        if args or kwargs or callee._modules or not is_quiet(callee, type(callee)):
            return None
        if type(callee) is nn.ReLU:
            return _RELU
        settings = tuple((n, _parts(v)) for n, v in attributes(callee) if n != "training")
        parts = (part for _, each in settings for part in each)
        if not all(is_constant(part) or inspect.isroutine(part) for part in parts):
            return None
        key: Any = type(callee), settings
    elif (isinstance(callee, str) or inspect.isroutine(callee)) and is_constant(
        (*args, *kwargs.values())
    ):
        kwargs = {name: value for name, value in kwargs.items() if name != "inplace"}
        key = callee, tuple(args), tuple(kwargs.items())
    else:
        return None
    if key not in _known:
        remember(_known, key, (apart(partial(_read, callee, args, kwargs)),))
    return _known[key][0]


def _parts(setting: Any) -> tuple[Any, ...]:
    if type(setting) is partial:
        return setting.func, setting.args, tuple(setting.keywords.items())
    return (setting,)


def _read(callee: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Node | None:
    if not _is_self_contained(type(callee).forward if isinstance(callee, nn.Module) else callee):
        return None

    def call(training: bool, x: torch.Tensor) -> torch.Tensor:
        layer = twin(callee, {}).train(training) if isinstance(callee, nn.Module) else None
        before = dict(attributes(layer)) if layer is not None else {}
        function = getattr(torch.Tensor, callee) if isinstance(callee, str) else callee
        y: torch.Tensor = (function if layer is None else layer.forward)(x.clone(), *args, **kwargs)
        if layer is not None and changed_attribute(before, layer):
            raise Untraceable("it sets an attribute")
        return y

    try:
        graph = _elementwise_graph(partial(call, True))
        return graph if graph is not _OPERAND and _agrees(graph, call) else None
    except (Untraceable, Exception):
        return None


def _is_self_contained(code: Any) -> bool:
    """It would run only once, so it may neither read nor leave anything that can change."""
    if isinstance(code, str) or str(getattr(code, "__module__", "")).partition(".")[0] == "torch":
        return True
    if not inspect.isfunction(code) or "print" in code.__code__.co_names:
        return False
    found = reached([code])
    # `F.silu` names a global `silu` too, and if that is a module its empty tables are no state.
    tables = [v for each in found if isinstance(each, nn.Module) for v in vars(each).values()]
    idle = {id(each) for each in tables if isinstance(each, dict | set) and not each}
    kept = (each for each in found if id(each) not in idle)
    return not any(isinstance(each, list | dict | set | torch.Tensor) for each in kept)


def _elementwise_graph(function: Callable[[torch.Tensor], Any]) -> Node:
    spans = new_spans((3, 5))
    captured = capture(function, [torch.empty(3, 5)])
    operand = Spanned(Deferred(lambda: _OPERAND), spans)
    found = translate(captured.graph, [operand])
    (output,) = found.outputs
    graph: Node = node_of(output.term, {}, {})
    if captured.guards or list(map(atoms, output.spans)) != spans or _OPERAND not in walk([graph]):
        raise Untraceable("it is not elementwise")
    return graph


def _agrees(graph: Node, call: Callable[[bool, torch.Tensor], torch.Tensor]) -> bool:
    """In both modes and at each rank, with a gradient, and keeping a narrow input's dtype."""
    x = torch.linspace(-8, 8, 48, dtype=torch.float64, device="cpu")
    wanted = torch.tensor(evaluate([graph], {_OPERAND: x.numpy()}, {})[0], device="cpu")
    keeps_dtype = call(True, x.bfloat16()).dtype is torch.bfloat16
    found = [
        (call(mode, x.view(shape).requires_grad_()), wanted.view(shape))
        for mode in (True, False)
        for shape in _SHAPES
    ]
    return keeps_dtype and all(
        y.requires_grad and y.shape == own.shape and torch.allclose(y, own, 1e-6, 1e-7)
        for y, own in found
    )


def followed_by(mode: Mode, activation: Node | None, *, adds: bool = False) -> Mode:
    """The mode with an activation after it. If it `adds`, a last input comes between them."""
    if activation is None:
        return mode
    key = mode.key, activation, adds
    if key not in _composed:
        rule = _with_activation(mode.rule, activation, adds)
        _composed[key] = mode_of(rule, mode.given, mode.open_axis, mode.batch_axis)
    return _composed[key]


@cache
def widened(mode: Mode) -> Mode:
    """The mode with a float32 result, whatever its input's dtype."""
    rule = _with_activation(mode.rule, _OPERAND, adds=False, dtype="float32")
    return mode_of(rule, mode.given, mode.open_axis, mode.batch_axis)


def _with_activation(norm: Rule, activation: Node, adds: bool, dtype: str | None = None) -> Rule:
    inputs = norm.signature.inputs

    def forward(*arrays: Tensor, **options: Any) -> Tensor:
        normalized = norm.function(*arrays[: len(inputs)], **options)
        total = normalized + arrays[-1] if adds else normalized
        node = substitute([activation], {_OPERAND: total.node})[0]
        if dtype:
            return result(Tensor(node), dtype=dtype)
        return (
            DeclaredResult(node, total.form) if isinstance(total, DeclaredResult) else Tensor(node)
        )

    declarations = {
        n: Declaration(each.role, str(each.pattern), each.init) for n, each in inputs.items()
    }
    parameters = list(inspect.signature(norm.function).parameters.values())
    if adds:
        declarations["residual"] = declarations[norm.signature.first.name]
        parameters.insert(len(inputs), parameters[0].replace(name="residual"))
    forward.__name__ = f"{norm.name}{'_add' * adds}_{dtype or 'activation'}"
    forward.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return Rule(forward, declarations)
