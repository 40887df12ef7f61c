"""A trace's backward, JVP and double backward: simplified where that is proved, else plain."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, wraps
from weakref import WeakKeyDictionary

from bngraph.autodiff.forward import pushforward
from bngraph.autodiff.naming import FormulaNamer
from bngraph.autodiff.reverse import adjoints
from bngraph.autodiff.simplification import Status, simplify
from bngraph.autodiff.steps import Step, Working, explain
from bngraph.graph.node import ZERO, Node, input_node, sum_over
from bngraph.graph.trace import Trace, unused_name


@dataclass(frozen=True, eq=False)
class Derivative:
    """`results` and `plain` are equal in value. Either may lack axes, or be `ZERO`.

    Only `plain` may be differentiated again: under `stop_gradient`, equal values need not have
    equal derivatives. `names` gives each result's key a name to show, such as `dx` for `x`.
    """

    results: dict[str, Node]
    plain: dict[str, Node]
    names: dict[str, str]
    tangents: dict[str, Node]
    labels: dict[Node, str]
    status: Status
    _working: Working = field(repr=False)

    @property
    def proved(self) -> bool:
        return self.status in (Status.SIMPLIFIED, Status.PLAIN_IS_CHEAPER)

    @cached_property
    def steps(self) -> tuple[Step, ...]:
        return explain(self._working)


def _per_trace(build: Callable[[Trace], Derivative]) -> Callable[[Trace], Derivative]:
    built: WeakKeyDictionary[Trace, Derivative] = WeakKeyDictionary()

    @wraps(build)
    def cached(trace: Trace) -> Derivative:
        return built.get(trace) or built.setdefault(trace, build(trace))

    return cached


@_per_trace
def backward_of(trace: Trace) -> Derivative:
    """The gradient of each differentiable input, from `trace.cotangents`."""
    found = _reverse_sweep(trace)
    plain = {name: found.get(trace.inputs[name], ZERO) for name in trace.differentiable}
    names = _fresh_names(trace, {name: f"d{name}" for name in plain})
    return _finish(trace, plain, names, {}, _stages(trace, found, "d{}"))


@_per_trace
def jvp_of(trace: Trace) -> Derivative:
    """The tangent of each output, from `tangents`, which has one per differentiable input."""
    return _pushed_forward(trace, trace.outputs, "{}_dot")


@_per_trace
def second_jvp_of(trace: Trace) -> Derivative:
    """The second derivative of each output along a straight line in the direction `tangents`."""
    return _pushed_forward(trace, jvp_of(trace).plain, "{}_ddot")


@_per_trace
def second_order_of(trace: Trace) -> Derivative:
    """The backward of the backward: the gradients of the sum of each `tangent * gradient`.

    Results are keyed by the names of the differentiable inputs, then of the cotangents.
    """
    tangents, first = _tangents(trace, "dd{}"), _reverse_sweep(trace)
    seeds = []
    for name, tangent in tangents.items():
        gradient = first.get(trace.inputs[name], ZERO)
        seeds.append((gradient, sum_over(tangent, tangent.axes - gradient.axes)))
    wrt = [*(trace.inputs[name] for name in trace.differentiable), *trace.cotangents.values()]
    found = adjoints(seeds, wrt)
    plain = {node.attr: found.get(node, ZERO) for node in wrt}
    wanted = {name: f"d2{name}" if name in tangents else f"d{name}" for name in plain}
    names = _fresh_names(trace, wanted, tangents.values())
    return _finish(trace, plain, names, tangents, _stages(trace, found, "d2{}"))


def _pushed_forward(trace: Trace, values: Mapping[str, Node], form: str) -> Derivative:
    tangents = _tangents(trace, "{}_dot")
    moving = {trace.inputs[name]: tangent for name, tangent in tangents.items()}
    found = pushforward(list(values.values()), moving)
    plain = {name: found.get(node, ZERO) for name, node in values.items()}
    names = _fresh_names(trace, {name: form.format(name) for name in plain}, tangents.values())
    return _finish(trace, plain, names, tangents, _stages(trace, found, "{}_dot"))


def _reverse_sweep(trace: Trace) -> dict[Node, Node]:
    seeds = [(node, trace.cotangents[name]) for name, node in trace.outputs.items()]
    return adjoints(seeds, [trace.inputs[name] for name in trace.differentiable], trace.labels)


def _taken_names(trace: Trace, tangents: Iterable[Node] = ()) -> set[str]:
    return {*trace.named, *(node.attr for node in (*trace.cotangents.values(), *tangents))}


def _fresh_names(
    trace: Trace, wanted: Mapping[str, str], tangents: Iterable[Node] = ()
) -> dict[str, str]:
    taken, names = _taken_names(trace, tangents), {}
    for key, name in wanted.items():
        names[key] = unused_name(name, taken)
        taken.add(names[key])
    return names


def _tangents(trace: Trace, form: str) -> dict[str, Node]:
    names = _fresh_names(trace, {name: form.format(name) for name in trace.differentiable})
    return {key: input_node(name, trace.inputs[key].axes) for key, name in names.items()}


def _stages(trace: Trace, found: Mapping[Node, Node], form: str) -> dict[str, Node]:
    """The plain derivative of each value that the rule names, as in `dvar` and `dmean`."""
    return {
        form.format(trace.labels[node]): derivative
        for node, derivative in found.items()
        if node.args and node in trace.labels and node not in trace.outputs.values()
    }


def _finish(
    trace: Trace,
    plain: dict[str, Node],
    names: dict[str, str],
    tangents: dict[str, Node],
    stages: dict[str, Node],
) -> Derivative:
    simplified = simplify(list(plain.values()), trace)
    results, candidate = dict(zip(plain, simplified.results, strict=True)), simplified.candidate
    taken = _taken_names(trace, tangents.values()) | set(names.values())
    namer = FormulaNamer(trace.labels, taken)
    forward = dict(namer.name_shared([*trace.outputs.values(), *trace.updates.values()], {}))
    labels = namer.name_shared(
        (), {names[key]: results[key] for key in plain}, candidate.coefficients if candidate else ()
    )
    shown = {names[key]: node for key, node in plain.items()}
    working = Working(forward, labels, taken, stages, shown, candidate)
    return Derivative(results, plain, names, tangents, labels, simplified.status, working)
