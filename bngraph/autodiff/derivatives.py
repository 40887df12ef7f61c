"""A trace's backward, JVP and double backward."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import wraps
from weakref import WeakKeyDictionary

from bngraph.autodiff.forward import jvp
from bngraph.autodiff.reverse import vjp
from bngraph.graph.node import Node, input_node
from bngraph.graph.trace import Trace, unused_name


@dataclass(frozen=True, eq=False)
class Derivative:
    results: dict[str, Node]
    plain: dict[str, Node]
    names: dict[str, str]
    tangents: dict[str, Node]
    labels: dict[Node, str]
    proved: bool = False
    steps: tuple[object, ...] = ()


def _per_trace(build: Callable[[Trace], Derivative]) -> Callable[[Trace], Derivative]:
    built: WeakKeyDictionary[Trace, Derivative] = WeakKeyDictionary()

    @wraps(build)
    def cached(trace: Trace) -> Derivative:
        return built.get(trace) or built.setdefault(trace, build(trace))

    return cached


def _tangents(trace: Trace, form: str) -> dict[str, Node]:
    return {
        name: input_node(unused_name(form.format(name), trace.named), trace.inputs[name].axes)
        for name in trace.differentiable
    }


def _plain_backward(trace: Trace) -> dict[str, Node]:
    seeds = [(node, trace.cotangents[name]) for name, node in trace.outputs.items()]
    wrt = [trace.inputs[name] for name in trace.differentiable]
    return dict(zip(trace.differentiable, vjp(seeds, wrt), strict=True))


def _finish(
    trace: Trace, plain: dict[str, Node], form: str, tangents: Mapping[str, Node]
) -> Derivative:
    names = {key: form.format(key) for key in plain}
    return Derivative(plain, plain, names, dict(tangents), dict(trace.labels))


@_per_trace
def backward_of(trace: Trace) -> Derivative:
    return _finish(trace, _plain_backward(trace), "d{}", {})


@_per_trace
def jvp_of(trace: Trace) -> Derivative:
    tangents = _tangents(trace, "{}_dot")
    found = jvp(list(trace.outputs.values()), {trace.inputs[k]: t for k, t in tangents.items()})
    return _finish(trace, dict(zip(trace.outputs, found, strict=True)), "{}_dot", tangents)


@_per_trace
def second_order_of(trace: Trace) -> Derivative:
    from bngraph.graph.node import sum_over

    tangents = _tangents(trace, "dd{}")
    seeds = [
        (node, sum_over(tangents[k], tangents[k].axes - node.axes))
        for k, node in _plain_backward(trace).items()
    ]
    wrt = [*(trace.inputs[name] for name in trace.differentiable), *trace.cotangents.values()]
    plain = {node.attr: found for node, found in zip(wrt, vjp(seeds, wrt), strict=True)}
    return _finish(trace, plain, "d2{}", tangents)
