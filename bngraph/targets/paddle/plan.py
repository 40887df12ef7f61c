"""Expresses one mode's gradients in the tensors that an operator's entry lists."""

import itertools
import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace

from bngraph.codegen.names import listing
from bngraph.errors import OptionError
from bngraph.graph.node import ZERO, Node, substitution, walk
from bngraph.targets.paddle.cases import CppCase
from bngraph.targets.paddle.numbers import settled, special_values
from bngraph.targets.paddle.schema.operator import Operator
from bngraph.targets.paddle.shortening import Shortener
from bngraph.targets.rewriting import lacking, rewrite
from bngraph.targets.saving import statistics_among

# Beyond this many in one mode, the branches would be longer to read than they save.
_MOST_BRANCHES = 4


@dataclass(frozen=True)
class CppPlan:
    """The gradients by input, the named values, and the tensor that holds each given value."""

    gradients: dict[str, Node]
    named: dict[str, Node]
    tensors: dict[Node, str]
    conditions: tuple[str, ...]


def make_plans(operator: Operator) -> list[tuple[CppCase, CppPlan]]:
    """What can be decided in C++ is, so that each case appends only the operations it needs."""
    layer, attributes = operator.layer, operator.attributes.floats
    plans = [make_plan(operator, mode) for mode in range(len(layer.traces))]
    floats = {node: attributes[k] for k, node in layer.traces[0].floats.items() if k in attributes}
    special = special_values((node for each in plans for node in each.gradients.values()), floats)
    optional = [name for name in operator.cotangents if name in operator.entry.optional]
    if math.prod(len(each) + 1 for each in special.values()) << len(optional) > _MOST_BRANCHES:
        special, optional = {}, []
    found: list[tuple[CppCase, CppPlan]] = []
    for (mode, plan), presence, values in itertools.product(
        enumerate(plans),
        itertools.product((True, False), repeat=len(optional)),
        itertools.product(*([*each, None] for each in special.values())),
    ):
        given = dict(zip(optional, presence, strict=True))
        chosen = dict(zip(special, values, strict=True))
        tested = {node: chosen[node] for node in special_values(plan.gradients.values(), chosen)}
        fixed = settled([*plan.gradients.values(), *plan.tensors], tested)
        fixed |= {node: ZERO for node, name in plan.tensors.items() if not given.get(name, True)}
        shortener = Shortener(plan.tensors, fixed, list(layer.traces[mode].floats.values()))
        nodes = iter(shortener.shortened([*plan.gradients.values()], [*plan.named.values()]))
        gradients, named = ({k: next(nodes) for k in each} for each in (plan.gradients, plan.named))
        case = CppCase(mode, given, {floats[node]: value for node, value in chosen.items()})
        for earlier in (each for other, each in found if other.mode == mode):
            named = _named_alike(named, gradients, earlier)
        found.append((case, replace(plan, gradients=gradients, named=named)))
    return found


def _named_alike(
    named: Mapping[str, Node], gradients: Mapping[str, Node], earlier: CppPlan
) -> dict[str, Node]:
    """A value that another case has too takes its name there, so that they share the code."""
    used, theirs = set(walk(gradients.values())), set(walk(earlier.gradients.values()))
    shared = {
        name: node
        for name, node in earlier.named.items()
        if node in used & theirs and named.get(name) not in used
    }
    return {name: node for name, node in named.items() if node not in shared.values()} | shared


def make_plan(operator: Operator, mode: int) -> CppPlan:
    layer = operator.layer
    trace, derivative = layer.traces[mode], layer.backwards[mode]
    nodes = {name: operator.node(meaning, mode) for name, meaning in operator.meanings.items()}
    held = {name: node for name, node in nodes.items() if node}
    # An output with no cotangent in the entry has no gradient.
    zeros = {node: ZERO for node in trace.cotangents.values() if node not in held.values()}
    image = substitution(derivative.results.values(), zeros)
    wanted = list(dict.fromkeys(filter(None, operator.gradients.values())))
    roots = [image[derivative.results[name]] for name in wanted]
    named = {k: image.get(node, node) for k, node in layer.value_names(mode, derivative).items()}
    constants = [
        *trace.floats.values(),
        *map(trace.inputs.__getitem__, operator.absent_parameters()),
    ]
    for tensors in _readable(operator, mode, held):
        known = dict.fromkeys([*tensors, *constants])
        if found := rewrite(roots, known, trace):
            gradients = dict(zip(wanted, found.results, strict=True))
            return CppPlan(gradients, named, tensors, found.conditions)
    raise _lack(operator, mode, roots, known)


def _readable(operator: Operator, mode: int, held: dict[str, Node]) -> Iterator[dict[Node, str]]:
    """A forward may leave a statistic unset in a mode that has none, so that is the last resort."""
    trace = operator.layer.traces[mode]
    computed = statistics_among(trace.nodes) | set(trace.outputs.values())
    tensors = {k: node for k, node in held.items() if k not in operator.entry.no_need_buffer}
    certain = [k for k in tensors if operator.meanings[k].kind != "value" or held[k] in computed]
    for names in [tensors] if operator.saves_always else [certain, tensors]:
        holders: dict[Node, str] = {}
        for name in names:
            holders.setdefault(held[name], name)
        yield holders


def _lack(operator: Operator, mode: int, roots: list[Node], known: Collection[Node]) -> OptionError:
    layer, entry = operator.layer, operator.entry
    setting = ", ".join(f"{name}={value}" for name, value in layer.settings[mode].items())
    subject = f"the backward of {layer.rule.name}" + f" ({setting})" * bool(setting)
    needs = listing(node.attr for node in lacking(roots, known))
    names = {node: name for name, node in reversed(operator.values[mode].items()) if node.args}
    read = walk(roots, stop={*known, *names})
    if values := [names[node] for node in read if node in names and lacking([node], known)]:
        needs += f" (for {listing(values)})"
    advice = "add it to the entry's args"
    if unmatched := [name for name in entry.tensors if name not in operator.meanings]:
        advice += f", or say what {unmatched[0]} holds with --bind {unmatched[0]}=NAME"
    return OptionError(
        f"{subject} needs {needs}, which the entry {entry.name} does not give and which cannot "
        f"be recovered from {listing(entry.tensors)}: {advice}"
    )
