"""The truth that a backward is checked against, at one rank: a forward and its gradients."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Literal

from bngraph.autodiff import backward_of
from bngraph.autodiff.reverse import vjp
from bngraph.errors import ShapeError
from bngraph.frontends.axes import Dim, Dims, Sizes, Value, dims_text, flat, shape_of, split_axes
from bngraph.graph.definition import Options, Rule
from bngraph.graph.evaluation import Array, evaluate
from bngraph.graph.formulas import formula
from bngraph.graph.node import Node, input_node, substitution, walk
from bngraph.graph.patterns import Pattern, is_run
from bngraph.graph.trace import Trace, unused_name

SourceRole = Literal["data", "param", "state", "mask", "label", "cotangent", "float"]
_RANKS = range(2, 6)
_MOST_OTHER_MODES = 32
_LARGEST_EPS = 1e-3
_SPATIAL_NAMES = ("", "l", "hw", "dhw", "tdhw")
_LEADING_NAMES = ("", "n", "bt", "bst", "brst")


@dataclass(frozen=True)
class Drawn:
    """A value that samples draw. `nominal` is a float's value, or an array's initial one.

    One that is usually `positive` is drawn so. A proof that needs that says so in a condition.
    """

    node: Node
    dims: Dims
    role: SourceRole
    nominal: float = 0.0
    positive: bool = False
    # Where it is drawn from, if the forward is not defined everywhere.
    span: tuple[float, float] | None = None


@dataclass(frozen=True, eq=False)
class Reference:
    axes: Dim
    sources: Mapping[str, Drawn]
    # What the forward computes, by name.
    named: Mapping[str, Value]
    # Each output with its cotangent.
    seeds: Sequence[tuple[Node, Node]]
    updates: Mapping[str, Node] = field(default_factory=dict)
    # Switches and the like, which a function may take as they are.
    constants: Mapping[str, Any] = field(default_factory=dict)
    # The axes that each name of a size spans.
    lengths: Mapping[str, Dim] = field(default_factory=dict)
    requirements: Sequence[Callable[[Sizes], bool]] = ()
    # What a proof is subject to before the backward is looked at.
    conditions: Sequence[str] = ()
    # The relations between sizes under which the user's own forward was traced.
    guards: Sequence[Any] = ()
    fixed_sizes: Sizes = field(default_factory=dict)
    # Those of the fixed sizes that the rule cannot do without.
    short_axes: Sizes = field(default_factory=dict)
    # The parameters that the code's forward does not take, and which have their initial values.
    untaken: frozenset[str] = frozenset()
    # For inputs that broadcast: which of them lacks which axes here.
    stretched: str = ""
    fixed_floats: Mapping[str, float] = field(default_factory=dict)
    # A rule fixes the derivative at a kink; a user's own forward leaves it open.
    is_rule: bool = True
    other_modes: Callable[[], Iterable[tuple[str, Reference]]] = tuple
    # Other forms of the gradients, which are proved equal to them already.
    simplified: Callable[[], Mapping[str, Node]] = dict
    # For a forward that has no graph: why, and each gradient with its error by differences.
    untraced: str = ""
    measure: Callable[[Sample], dict[str, tuple[Array, Array]]] | None = None

    @property
    def first(self) -> Drawn:
        return next(iter(self.sources.values()))

    def having(self, *roles: SourceRole) -> dict[str, Drawn]:
        return {name: source for name, source in self.sources.items() if source.role in roles}

    @cached_property
    def gradients(self) -> dict[str, Node]:
        """Plain reverse mode, so that a verdict does not rest on the simplifier."""
        wrt = self.having("data", "param")
        return dict(zip(wrt, vjp(self.seeds, [each.node for each in wrt.values()]), strict=True))

    @cached_property
    def values(self) -> dict[str, Value]:
        drawn = {name: Value(source.node, source.dims) for name, source in self.sources.items()}
        return {**drawn, **{name: v for name, v in self.named.items() if name not in drawn}}

    @cached_property
    def labels(self) -> dict[Node, str]:
        return {value.node: name for name, value in reversed(self.values.items())}

    @cached_property
    def forward(self) -> list[Node]:
        return walk(output for output, _ in self.seeds)

    @cached_property
    def statistics(self) -> list[Node]:
        """The named sums and means that the forward takes."""
        return [
            node
            for node in self.forward
            if node in self.labels and node.axes < self.first.node.axes
            if any(each.is_reduction for each in (node, *node.args))
        ]

    @cached_property
    def positive(self) -> frozenset[Node]:
        return frozenset(s.node for s in self.having("float", "state").values() if s.positive)

    @cached_property
    def epsilons(self) -> frozenset[Node]:
        """Floats so small that they are there to keep something from 0. Proofs take them to."""
        floats = self.having("float").values()
        return frozenset(each.node for each in floats if 0 < each.nominal <= _LARGEST_EPS)

    @cached_property
    def statistic_axes(self) -> Dim:
        """What the forward's first statistic is taken over; in a mode with none, another's."""
        references = itertools.chain([self], (other for _, other in self.other_modes()))
        reduced = (node.attr for each in references for node in each.forward if node.is_reduction)
        chosen = next(reduced, ())
        return tuple(axis for axis in self.axes if axis in chosen)

    def constants_for(self, absent: Iterable[str]) -> dict[str, float]:
        """What the inputs that are left out stand for."""
        return {name: self.sources[name].nominal for name in (*self.untaken, *absent)}

    def with_outputs(self, outputs: Sequence[Value]) -> Reference:
        """For a forward of the user's own, where it takes another way."""
        upstream = (cotangent for _, cotangent in self.seeds)
        seeds = [(output.node, dy) for output, dy in zip(outputs, upstream, strict=False)]
        return self if seeds == list(self.seeds) else replace(self, seeds=seeds)

    def allows(self, sizes: Sizes) -> bool:
        return all(holds(sizes) for holds in self.requirements)

    def show(self, node: Node) -> str:
        return formula(node, self.labels, self.axes)


@dataclass(frozen=True, eq=False)
class Sample:
    """Each value has one dimension per axis, as `evaluate` takes it."""

    reference: Reference
    sizes: Sizes
    values: Mapping[str, Array]

    @property
    def by_node(self) -> dict[Node, Array]:
        return {self.reference.sources[name].node: value for name, value in self.values.items()}

    @property
    def shape(self) -> tuple[int, ...]:
        return shape_of(self.reference.first.dims, self.sizes)

    def evaluate(self, nodes: Iterable[Node]) -> list[Array]:
        return evaluate(nodes, self.by_node, self.sizes)


def run_spellings(
    patterns: Sequence[Pattern], rank: int | None, lengths: Mapping[str, Sequence[int]]
) -> list[list[dict[str, Dim]]]:
    """The ways to give each run of axes a rank, in groups: named runs are shortest in the first."""
    first = patterns[0]
    axes = dict.fromkeys(axis for pattern in patterns for axis in pattern.axes)
    runs = [axis for axis in axes if is_run(axis)]
    groups = []
    flexible = "..." in first.axes and len(first.items) <= max(_RANKS)
    for named in range(1, 5):
        group = []
        for dots in range((rank or max(_RANKS)) + 1 if flexible else 3 if "..." in runs else 1):
            ranks = {run: dots if run == "..." else named for run in runs}
            ranks |= {run: len(lengths[run]) for run in runs if run in lengths}
            total = sum(ranks.get(item[0], 1) if item else 1 for item in first.items)
            fits = total == rank if rank else total in _RANKS or not flexible
            if fits and (named == 1 or dots or not flexible):
                group.append(_spell(ranks, first, set(axes)))
        groups += [group] if group and group not in groups else []
    if not groups:
        raise ShapeError(f"the axes '{first}' cannot have rank {rank}: check the layout or shape")
    return groups


def _spell(ranks: Mapping[str, int], first: Pattern, taken: set[str]) -> dict[str, Dim]:
    spelling: dict[str, Dim] = {}
    for run, rank in ranks.items():
        usual = _LEADING_NAMES if first.axes[:1] == (run,) else _SPATIAL_NAMES
        stem = run[1:] if run != "..." else "s"
        numbered = [stem] if rank == 1 else [f"{stem}{position}" for position in range(rank)]
        spelling[run] = ()
        for name in usual[rank] if run == "..." and rank < len(usual) else numbered:
            spelling[run] += (unused_name(name, taken | {r[1:] for r in ranks if r != run}),)
            taken = taken | set(spelling[run])
    return spelling


def spelled_dims(pattern: Pattern, runs: Mapping[str, Dim]) -> Dims:
    return tuple(
        dim
        for item in pattern.items
        for dim in ([(axis,) for axis in runs[item[0]]] if item and item[0] in runs else [item])
    )


def spelled_sizes(lengths: Mapping[str, Sequence[int]], runs: Mapping[str, Dim]) -> dict[str, int]:
    return {
        part: length
        for axis, given in lengths.items()
        for part, length in zip(runs.get(axis, (axis,)), given, strict=True)
    }


def spelled_node(node: Node, reference: Reference, rule: Rule) -> Node:
    """A node of the rule's trace, over the reference's axes."""
    runs = {a: reference.lengths[a.removeprefix("*")] for a in rule.signature.axes if is_run(a)}
    return split_axes([node], runs)[node]


def rule_references(rule: Rule, options: Options, rank: int | None) -> list[list[Reference]]:
    """One reference for each rank that the options leave open, grouped as `run_spellings` does."""
    trace, layout = rule.trace({**options.plain_sizes, **options.switches}), options.layout
    if rank is not None and layout.rank not in (None, rank):
        raise ShapeError(f"the shape has rank {rank}, but layout {layout.name} has {layout.rank}")
    patterns = [layout.arrange(each.pattern) for each in rule.signature.inputs.values()]
    groups = run_spellings(patterns, rank or layout.rank, options.sizes)
    useful = [[runs for runs in group if not _is_degenerate(trace, runs)] for group in groups]
    return [
        [
            each
            for runs in group
            for each in _stretchings(_from_rule(rule, trace, options, runs), rule)
        ]
        for group in (useful if any(useful) else groups)
    ]


def _stretchings(reference: Reference, rule: Rule) -> Iterator[Reference]:
    """With inputs of one shape; and at rank 2, with each input broadcast in each way."""
    names = rule.signature.broadcasting
    if len(names) < 2:
        yield reference
        return
    reference = replace(reference, conditions=[f"{' and '.join(names)} have one shape"])
    yield reference
    for name in names if len(reference.sources[names[0]].dims) == 2 else ():
        outer, inner = reference.sources[name].dims
        for dims in (((), inner), (outer, ()), (inner,)):
            yield stretch(reference, name, dims)


def stretch(reference: Reference, name: str, dims: Dims) -> Reference:
    """With an input that has only these dimensions, and is broadcast along the others."""
    source = reference.sources[name]
    node = input_node(name, flat(dims), boolean=source.node.boolean)
    image = substitution([value.node for value in reference.named.values()], {source.node: node})
    return replace(
        reference,
        sources={**reference.sources, name: replace(source, node=node, dims=dims)},
        named={label: Value(image[v.node], v.dims) for label, v in reference.named.items()},
        seeds=[(image[output], image.get(dy, dy)) for output, dy in reference.seeds],
        simplified=dict,
        stretched=f"{name} has the axes {dims_text(dims)}",
    )


def reference_at(rule: Rule, trace: Trace, options: Options, ranks: Mapping[str, int]) -> Reference:
    """`ranks` has the number of dimensions of each run."""
    first = options.layout.arrange(rule.signature.first.pattern)
    return _from_rule(rule, trace, options, _spell(ranks, first, set(rule.signature.axes)))


def _is_degenerate(trace: Trace, runs: Mapping[str, Dim]) -> bool:
    """Whether a statistic would be taken over no axes at all."""
    empty = {run for run, axes in runs.items() if not axes}
    return any(node.is_reduction and node.attr <= empty for node in trace.nodes)


def _from_rule(rule: Rule, trace: Trace, options: Options, runs: Mapping[str, Dim]) -> Reference:
    conditions = [requirement.condition for requirement in trace.requirements]
    roots = [*trace.named.values(), *trace.cotangents.values(), *trace.updates.values()]
    image = split_axes([*roots, *conditions], runs)

    def dims(pattern: Pattern) -> Dims:
        return spelled_dims(options.layout.arrange(pattern), runs)

    sources = {}
    for name, each in trace.signature.inputs.items():
        start, node = each.init or 0.0, image[trace.inputs[name]]
        positive = each.role == "state" and start > 0
        sources[name] = Drawn(node, dims(each.pattern), each.role, start, positive)
    kept = {trace.outputs[name] for name, form in trace.forms.items() if form.keepdims}

    def result_dims(node: Node) -> Dims:
        if node not in kept:
            return dims(trace.pattern_of(node))
        first = dims(trace.signature.first.pattern)
        return tuple(tuple(axis for axis in dim if axis in image[node].axes) for dim in first)

    for name, node in trace.cotangents.items():
        sources[node.attr] = Drawn(image[node], result_dims(trace.outputs[name]), "cotangent")
    for name, node in trace.floats.items():
        nominal = options.floats.get(name, trace.signature.floats[name])
        nominal = 0.5 if nominal is None else nominal
        sources[name] = Drawn(node, (), "float", nominal, nominal > 0)
    lengths = {axis.removeprefix("*"): runs.get(axis, (axis,)) for axis in trace.signature.axes}
    return Reference(
        axes=tuple(dict.fromkeys(flat(flat(each.dims) for each in sources.values()))),
        sources=sources,
        named={
            name: Value(image[node], result_dims(node))
            for name, node in trace.named.items()
            if name not in trace.signature.size_keywords
        },
        seeds=[(image[node], image[trace.cotangents[y]]) for y, node in trace.outputs.items()],
        updates={name: image[node] for name, node in trace.updates.items()},
        constants={**trace.switches, "layout": options.layout.name},
        lengths=lengths,
        requirements=[partial(_holds, image[condition]) for condition in conditions],
        fixed_sizes={**spelled_sizes(options.sizes, runs), **trace.short_axes},
        short_axes=trace.short_axes,
        other_modes=partial(_other_modes, rule, trace, options, runs),
        simplified=partial(_simplified, trace, runs),
    )


def _simplified(trace: Trace, runs: Mapping[str, Dim]) -> dict[str, Node]:
    results = backward_of(trace).results
    image = split_axes(results.values(), runs)
    return {name: image[node] for name, node in results.items()}


def _holds(condition: Node, sizes: Sizes) -> bool:
    return bool(evaluate([condition], {}, sizes)[0].all())


def _other_modes(
    rule: Rule, trace: Trace, options: Options, runs: Mapping[str, Dim]
) -> Iterator[tuple[str, Reference]]:
    """The nearest modes first, each under the switches in which it differs."""
    others = {
        name: [value for value in switch.values if value != trace.switches[name]]
        for name, switch in rule.signature.switches.items()
    }
    changes = (
        dict(zip(names, values, strict=True))
        for count in range(1, len(others) + 1)
        for names in itertools.combinations(others, count)
        for values in itertools.product(*map(others.__getitem__, names))
    )
    for change in itertools.islice(changes, _MOST_OTHER_MODES):
        other = rule.trace({**options.plain_sizes, **trace.switches, **change})
        yield switches_text(change), _from_rule(rule, other, options, runs)


def switches_text(switches: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in switches.items())
