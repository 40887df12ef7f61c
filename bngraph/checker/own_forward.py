"""Makes a reference from the user's own forward: by tracing it, or else by finite differences."""

import inspect
import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from bngraph.checker import names
from bngraph.checker.arrays import Handover, names_used
from bngraph.checker.assumptions import idle_floors
from bngraph.checker.calling import CallError
from bngraph.checker.differences import forward_outputs, measuring
from bngraph.checker.function import PythonFunction
from bngraph.checker.matching import match_function, natural_dims
from bngraph.checker.reference import (
    Drawn,
    Reference,
    Sample,
    SourceRole,
    spelled_dims,
    spelled_sizes,
)
from bngraph.checker.request import Wiring
from bngraph.checker.samples import Recipe, draw, inside_domain, usual_sizes
from bngraph.checker.subjects import Pair, Subject
from bngraph.errors import OptionError, RuleError
from bngraph.frontends.axes import Dim, Dims, Sizes, Value, flat, from_dims, shape_of
from bngraph.frontends.traces import Untraceable
from bngraph.frontends.tracing.surroundings import reached
from bngraph.graph.evaluation import Array
from bngraph.graph.node import ZERO, input_node, substitution, walk
from bngraph.graph.patterns import Pattern, parse_pattern
from bngraph.graph.signature import Declaration, Input
from bngraph.graph.trace import unused_name

_ROLES = ("data", "param", "state", "mask", "label")
_STATE = re.compile("running|moving")
_SPREAD = re.compile("var|std")
_STOPS = {
    "torch": {"detach", "detach_", "data", "no_grad"},
    "paddle": {"detach", "detach_", "data", "no_grad", "stop_gradient", "set_grad_enabled"},
}
_DEFAULT_EPS = 1e-5


def read_inputs(given: Mapping[str, str | Declaration]) -> dict[str, Input]:
    """A pattern may start with its role, as in `state: c`; the name tells of masks and state."""
    inputs = {}
    for name, declared in given.items():
        if isinstance(declared, Declaration):
            role, text = declared.role, declared.pattern
        else:
            prefix, _, text = str(declared).rpartition(":")
            usual = "mask" if "mask" in name else "state" if _STATE.search(name) else "data"
            role = prefix.strip() or usual  # type: ignore[assignment]
        if role not in _ROLES:
            raise OptionError(
                f"the role of {name} must be one of {', '.join(_ROLES)}, not {role!r}"
            )
        try:
            inputs[name] = Input(name, role, parse_pattern(text), None)
        except RuleError as error:
            raise OptionError(f"input {name}: {error}") from None
    if not any(each.differentiable for each in inputs.values()):
        raise OptionError("none of the inputs has a gradient: declare one as in 'x=n d'")
    return inputs


class OwnForward:
    """`options` are the forward's other arguments, and the sizes of axes."""

    def __init__(
        self, subject: Subject, inputs: Mapping[str, Input], options: Mapping[str, Any],
        wiring: Wiring, kind: type[PythonFunction],
    ) -> None:  # fmt: skip
        self.subject, self.inputs, self.wiring, self.kind = subject, inputs, wiring, kind
        self.axes = {a.removeprefix("*"): a for each in inputs.values() for a in each.pattern.axes}
        for name in options.keys() - subject.parameters.keys() - self.axes.keys():
            takes = ", ".join(subject.parameters)
            raise OptionError(f"the forward has no option {name!r}: it takes {takes}")
        self.options = {**dict(self._defaults()), **options}
        known = [*inputs, *self.options, *self.axes]
        for name in (n for n in subject.parameters if n not in wiring.bind):
            if names.meaning(name, known, ()) is None:
                raise OptionError(
                    f"the forward takes `{name}`: give its axes with --input '{name}=...' if it is "
                    f"an array, and else its value with --set {name}=VALUE"
                )
        self.lengths = {
            self.axes[name]: _lengths(name, value)
            for name, value in self.options.items()
            if name in self.axes
        }

    def _defaults(self) -> Iterator[tuple[str, Any]]:
        for name, parameter in self.subject.parameters.items():
            if name in self.inputs or name in self.wiring.bind:
                continue
            if parameter.default is not inspect.Parameter.empty:
                alias = parameter.default is None and names.meaning(name, self.inputs, ())
                if not alias or alias in self.subject.parameters:
                    yield name, parameter.default
            elif names.meaning(name, ["eps"], ()):
                yield name, _DEFAULT_EPS

    def splits(self) -> Iterator["OwnForward"]:
        """The same forward, with an axis split by an integer option such as a number of groups."""
        counts = [
            n for n, v in self.options.items() if type(v) is int and v > 1 and n not in self.axes
        ]
        plain = [item for item in next(iter(self.inputs.values())).pattern.items if len(item) == 1]
        for count, (axis,) in itertools.product(counts, plain):
            inner = unused_name(f"{axis}_per_{count}", self.axes)
            for parts in ((count, inner), (inner, count)) if axis.isidentifier() else ():
                inputs = {name: _split(each, axis, parts) for name, each in self.inputs.items()}
                yield OwnForward(self.subject, inputs, self.options, self.wiring, self.kind)

    def candidate(
        self, runs: Mapping[str, Dim], library: str, handover: Handover
    ) -> PythonFunction:
        """Raises `CallError` if the forward does not run at this rank, on this library."""
        others = {name: value for name, value in self.options.items() if name not in self.axes}
        floats = {name: value for name, value in others.items() if isinstance(value, float)}
        constants = {name: value for name, value in others.items() if name not in floats}
        wiring = replace(self.wiring, constants=constants)
        bare = self._inputs_only(runs, floats)
        forward = replace(match_function(self.subject, bare, wiring, self.kind), library=library)
        if unused := bare.sources.keys() - {value.node.attr for value in forward.takes.values()}:
            takes = ", ".join(self.subject.parameters)
            raise OptionError(f"the forward has no argument {min(unused)!r}: it takes {takes}")
        # In a Function nothing is recorded, so `detach` means nothing there.
        used = {name for each in reached(self.subject.functions[:1]) for name in names_used(each)}
        stops = isinstance(self.subject, Pair) and not used.isdisjoint(_STOPS.get(library, ()))
        plain = Handover(device=handover.device)
        reference = _completed(replace(forward, stops_gradients=stops), plain)
        if stops and reference.untraced and "numpy" not in used:
            raise OptionError(
                f"the forward stops gradients, which finite differences cannot see, and it cannot "
                f"be traced ({reference.untraced}): write it as a rule"
            )
        # A forward that stops every gradient only meant to keep autograd out of the way.
        if stops and all(gradient is ZERO for gradient in reference.gradients.values()):
            stops, reference = False, _completed(forward, plain)
        function = match_function(self.subject, reference, wiring, self.kind)
        return replace(function, library=library, stops_gradients=stops)

    def _inputs_only(self, runs: Mapping[str, Dim], floats: Mapping[str, float]) -> Reference:
        sources: dict[str, Drawn] = {}
        for name, each in self.inputs.items():
            dims, scales = spelled_dims(each.pattern, runs), names.meaning(name, ["scale"], ())
            role: SourceRole = "param" if scales and each.role == "data" and sources else each.role
            node = input_node(name, flat(dims), boolean=role == "mask")
            positive = bool(_SPREAD.search(name))
            sources[name] = Drawn(node, dims, role, float(role == "param" or positive), positive)
        for name, value in floats.items():
            sources[name] = Drawn(input_node(name), (), "float", value, value > 0)
        return Reference(
            axes=tuple(dict.fromkeys(flat(flat(each.dims) for each in sources.values()))),
            sources=sources,
            named={},
            seeds=(),
            lengths={name: runs.get(axis, (axis,)) for name, axis in self.axes.items()},
            fixed_sizes=spelled_sizes(self.lengths, runs),
            is_rule=False,
        )


def _split(declared: Input, axis: str, parts: Dim) -> Input:
    items = (parts if item == (axis,) else item for item in declared.pattern.items)
    return replace(declared, pattern=Pattern(tuple(items)))


def _lengths(name: str, value: Any) -> tuple[int, ...]:
    lengths = tuple(value) if isinstance(value, tuple | list) else (value,)
    if not all(type(length) is int and length > 0 for length in lengths):
        raise OptionError(f"axis size {name} must be a positive integer, not {value!r}")
    return lengths


def _completed(forward: PythonFunction, handover: Handover) -> Reference:
    @cache
    def runs_at(lengths: tuple[int, ...]) -> bool:
        sizes = dict(zip(bare.axes, lengths, strict=True))
        try:
            return math.prod(lengths) > 1e6 or bool(
                forward_outputs(forward, draw(bare, sizes, Recipe()), handover)
            )
        except CallError:
            return False

    bare = forward.reference
    bare = replace(bare, requirements=[lambda sizes: runs_at(tuple(sizes.values()))])
    sample, outputs = _defined_sample(forward, bare, handover)
    again = forward_outputs(forward, sample, handover)
    if not all(np.allclose(a, b, 1e-4, 1e-6) for a, b in zip(outputs, again, strict=True)):
        raise OptionError(
            "the forward gives another result each time: draw its random numbers from NumPy's, "
            "PyTorch's or Paddle's global generator, or pass them in as an input"
        )
    try:
        reference = _traced(replace(forward, reference=sample.reference), sample.sizes)
        values = sample.evaluate(output for output, _ in reference.seeds)
        for real, value, dy in zip(
            outputs, values, reference.having("cotangent").values(), strict=True
        ):
            if not np.allclose(from_dims(real, dy.dims, sample.sizes), value, 0.05, 0.05):
                raise Untraceable("it does not do on symbolic values what it does on real ones")
        return reference
    except Untraceable as stop:
        shapes = [_dims_of(output.shape, sample) for output in outputs]
        return replace(
            _with_cotangents(sample.reference, shapes),
            untraced=f"in the forward, {stop}",
            measure=measuring(forward, handover),
        )


def _defined_sample(
    forward: PythonFunction, bare: Reference, handover: Handover
) -> tuple[Sample, list[Array]]:
    def is_defined(sample: Sample) -> bool:
        return all(np.isfinite(y).all() for y in forward_outputs(forward, sample, handover))

    reference = inside_domain(bare, is_defined)
    sample = draw(reference or bare, usual_sizes(bare), Recipe())
    if reference is None:
        raise CallError(f"the forward is NaN or infinite on random inputs of shape {sample.shape}")
    return sample, forward_outputs(forward, sample, handover)


def _with_cotangents(reference: Reference, shapes: Sequence[Dims]) -> Reference:
    sources = dict(reference.sources)
    for dims in shapes:
        name = unused_name("dy", sources)
        sources[name] = Drawn(input_node(name, flat(dims)), dims, "cotangent")
    return replace(reference, sources=sources)


def _traced(forward: PythonFunction, hints: Sizes) -> Reference:
    bare = forward.reference
    try:
        traced = forward.trace_forward(hints, {})
    except Untraceable:
        if not bare.fixed_sizes:
            raise
        traced = forward.trace_forward(hints, bare.fixed_sizes)
    outputs = traced.outputs
    reference = _with_cotangents(bare, [output.dims for output in outputs])
    upstream = [source.node for source in reference.having("cotangent").values()]
    named: dict[str, Value] = {}
    nodes = walk(output.node for output in outputs)
    image = substitution(nodes, idle_floors(nodes))
    for node in nodes:
        if node in traced.names and any(each.op == "input" for each in walk(node.args)):
            name = unused_name(traced.names[node], {*reference.sources, *named})
            named[name] = Value(image[node], natural_dims(node, reference))
    return replace(
        reference,
        named=named,
        seeds=list(zip((image[output.node] for output in outputs), upstream, strict=True)),
        guards=traced.guards,
    )


def _dims_of(shape: tuple[int, ...], sample: Sample) -> Dims:
    known = [dim for source in sample.reference.sources.values() for dim in source.dims]
    if shape == sample.shape:
        return sample.reference.first.dims
    by_length = {shape_of((dim,), sample.sizes)[0]: dim for dim in reversed([(), *known])}
    if not by_length.keys() >= set(shape):
        raise CallError(
            f"the forward's output has shape {shape}, which its inputs' axes do not give"
        )
    return tuple(by_length[length] for length in shape)
