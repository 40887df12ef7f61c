"""Follows a recorded graph, operator by operator. Nodes are made once the axes have names."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import fx

from bngraph.frontends.aten.extents import OpenAxis, Spans, atoms, met, new_spans, regrouped
from bngraph.frontends.aten.operators import ELEMENTWISE, NORMALISING, REDUCING
from bngraph.frontends.traces import Untraceable
from bngraph.graph.node import Node, apply, const, size

_RESHAPES = ("view", "_unsafe_view", "reshape", "_reshape_alias", "unsqueeze", "squeeze")
_COPIES = ("clone", "alias", "contiguous", "sym_float", "scalar_tensor", "lift_fresh")
_FILLS = {"zeros": 0, "ones": 1}
_UNREAD = ("dtype", "device", "layout", "memory_format", "pin_memory", "half_to_float")


@dataclass(frozen=True, eq=False)
class Deferred:
    """`make` takes the operands' nodes and then, if there are any `axes`, their names."""

    make: Callable[..., Node]
    operands: Sequence[Any] = ()
    axes: Sequence[OpenAxis] | None = None


class Spanned(NamedTuple):
    term: Deferred
    spans: Spans


@dataclass
class Translated:
    outputs: list[Spanned] = field(default_factory=list)
    # By the position of the input that is written.
    updates: dict[int, Deferred] = field(default_factory=dict)


def node_of(term: Any, names: Mapping[OpenAxis, str], made: dict[Deferred, Node]) -> Any:
    if not isinstance(term, Deferred):
        return const(term) if isinstance(term, int | float) else term
    if term not in made:
        axes = [] if term.axes is None else [{names[axis] for axis in atoms(term.axes)}]
        made[term] = term.make(*(node_of(each, names, made) for each in term.operands), *axes)
    return made[term]


def _hint(length: Any) -> Any:
    return length.node.hint if isinstance(length, torch.SymInt | torch.SymFloat) else length


def _shape(node: Any) -> list[int]:
    return list(map(_hint, node.meta["val"].shape))


def translate(graph: fx.Graph, inputs: Sequence[Spanned]) -> Translated:
    placeholders = graph.find_nodes(op="placeholder")
    values: dict[fx.Node, Any] = dict(zip(placeholders, inputs, strict=True))
    found = Translated()
    for node in (each for each in graph.nodes if each not in values):
        args, options = fx.map_arg((node.args, node.kwargs), values.__getitem__)
        name = getattr(node.target, "__name__", str(node.target)).partition(".")[0]
        try:
            if node.op == "output":
                found.outputs = list(map(values.__getitem__, _leaves(node.args)))
            elif node.op == "get_attr":
                values[node] = _constant(getattr(graph.owning_module, name))
            elif name == "copy_" and node.args[0] in placeholders:
                met([args[0].spans, args[1].spans])
                found.updates[placeholders.index(node.args[0])] = args[1].term
            else:
                kept = {key: value for key, value in options.items() if key not in _UNREAD}
                values[node] = _call(node, name.removesuffix("_copy").rstrip("_"), args, kept)
        except Untraceable as stop:
            raise Untraceable(str(stop), node.meta.get("site")) from None
    return found


def _leaves(returned: Any) -> list[fx.Node]:
    leaves: list[fx.Node] = []
    fx.map_arg(returned, leaves.append)
    return leaves


def _constant(tensor: torch.Tensor) -> Spanned:
    if tensor.numel() != 1:
        raise Untraceable("it uses a tensor that the module does not hold")
    return Spanned(Deferred(partial(const, tensor.item())), [[]] * tensor.ndim)


def _call(node: fx.Node, name: str, args: Any, options: dict[str, Any]) -> Any:
    x: Any = args[0] if args else None
    if name == "_to":
        return _cast(x, node)
    if name in _COPIES:
        return x if isinstance(x, Spanned) else _elementwise(lambda value: value, [x], {})
    if name == "getitem" and not isinstance(x, Spanned):
        return x[args[1]]
    if name in ("sym_size", "sym_numel"):
        spanned = atoms(*x.spans) if name == "sym_numel" else x.spans[args[1]]
        return Spanned(Deferred(size, (), spanned), [])
    if (spans := _rearranged(node, name, args)) is not None:
        return Spanned(x.term, spans)
    if name == "copy":
        return Spanned(args[1].term, met([x.spans, args[1].spans]))
    if (kind := name.removesuffix("_like").removeprefix("new_")) in (*_FILLS, "full"):
        spans = x.spans if name.endswith("_like") else new_spans(_shape(node))
        return Spanned(_elementwise(lambda n: n, [_FILLS.get(kind, args[-1])], {}).term, spans)
    if name in ("max", "min") and len(args) == 1:
        # Unlike the one along a dimension, it shares the gradient among ties.
        return _reduction(node, f"a{name}", args, options)
    if name in (*REDUCING, *NORMALISING, "var_mean", "std_mean"):
        return _reduction(node, name, args, options)
    if name == "mul" and (product := _product_of_sizes(args)):
        return product
    if name == "floordiv":
        # The half keeps a rounded quotient of whole numbers from falling short.
        half = 0.5 * isinstance(node.meta["val"], torch.SymInt)
        return _elementwise(lambda a, b: apply("floor", (a + half) / b), args, {})
    if name not in ELEMENTWISE:
        raise Untraceable(f"it uses `{name}`, which a rule cannot express")
    return _elementwise(ELEMENTWISE[name], args, options)


def _cast(x: Spanned, node: Any) -> Spanned:
    source, target = node.args[0].meta["val"].dtype, node.meta["val"].dtype
    if target is torch.bool and source is not torch.bool:
        return _elementwise(ELEMENTWISE["ne"], [x, 0], {})
    if source.is_floating_point and not target.is_floating_point:
        return _elementwise(partial(apply, "trunc"), [x], {})
    return x


def _rearranged(node: Any, name: str, args: Any) -> Spans | None:
    """The dimensions of the result, if the operator computes nothing."""
    if name in _RESHAPES:
        spans = regrouped(args[0].spans, _shape(node))
        for span, length in zip(spans, node.meta["val"].shape, strict=True):
            if len(span) == 1 and isinstance(length, int):
                span[0].is_given = True
        return spans
    if name == "slice" and _shape(node) == _shape(node.args[0]):
        # `x[:100]` is whole only in this example.
        end = node.args[3] if len(node.args) > 3 else None
        is_whole = (
            not isinstance(end, int)
            or end >= 2**62
            or all(a.is_fixed for a in atoms(args[0].spans[args[1]]))
        )
        return list(args[0].spans) if is_whole else None
    if name in ("permute", "transpose", "t"):
        order = list(args[1] if name == "permute" else range(len(args[0].spans)))
        if name != "permute":
            first, second = args[1:] or (0, -1)
            order[first], order[second] = order[second], order[first]
        return [args[0].spans[at] for at in order]
    if name in ("expand", "repeat"):
        wider = new_spans(_shape(node))
        own = [[]] * (len(wider) - len(args[0].spans)) + args[0].spans
        if name == "repeat" and any(span and n != 1 for span, n in zip(own, args[1], strict=True)):
            return None
        return [span or new for span, new in zip(own, wider, strict=True)]
    return None


def _product_of_sizes(args: Any) -> Spanned | None:
    """As one size, so that the axes of `h * w` can still become one run."""
    if not all(isinstance(each, Spanned) and each.term.make is size for each in args):
        return None
    both = atoms(*(each.term.axes for each in args))
    return Spanned(replace(args[0].term, axes=both), []) if len(set(both)) == len(both) else None


def _elementwise(
    make: Callable[..., Node], args: Sequence[Any], options: dict[str, Any]
) -> Spanned:
    given = [*args, *options.values()]
    spans = met([each.spans for each in given if isinstance(each, Spanned)])

    def with_keywords(*nodes: Any) -> Node:
        return make(*nodes[: len(args)], **dict(zip(options, nodes[len(args) :], strict=True)))

    return Spanned(
        Deferred(with_keywords, [e.term if isinstance(e, Spanned) else e for e in given]), spans
    )


def _reduction(node: Any, name: str, args: Any, options: dict[str, Any]) -> Any:
    parameters = [each.name for each in node.target._schema.arguments]
    given = {
        k: v
        for k, v in dict(zip(parameters, args, strict=False), **options).items()
        if v is not None
    }
    x, dims = given.pop("self"), given.pop("dim", ())
    keepdim = given.pop("keepdim", False)
    listed = [dims] if isinstance(dims, int) else dims or range(len(x.spans))
    chosen = {at % len(x.spans) for at in listed if x.spans}
    over = atoms(*(x.spans[at] for at in sorted(chosen)))
    if name in NORMALISING:
        return Spanned(Deferred(NORMALISING[name], [x.term], over), x.spans)
    spans: list[Any] = [
        [] if at in chosen else s for at, s in enumerate(x.spans) if keepdim or at not in chosen
    ]
    first = Spanned(
        Deferred(partial(REDUCING[name.removesuffix("_mean")], **given), [x.term], over), spans
    )
    return (
        [first, Spanned(Deferred(REDUCING["mean"], [x.term], over), spans)]
        if name.endswith("_mean")
        else first
    )
