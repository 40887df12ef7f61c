"""A Python function as a candidate: how it is called on real arrays, and on symbolic ones."""

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, ClassVar

import numpy as np

from bngraph.checker import names
from bngraph.checker.arrays import Handover, rounded, to_library, to_numpy
from bngraph.checker.calling import ResultError, guarded, repeatable
from bngraph.checker.candidates import Probe, Run, values_of
from bngraph.checker.reference import Reference, Sample
from bngraph.checker.subjects import FunctionSubject, Subject, is_array
from bngraph.frontends.axes import Dim, Dims, Sizes, Value, from_dims, shape_of, split_axes
from bngraph.frontends.traces import Circumstance, Jump, Traced, Untraceable
from bngraph.frontends.tracing.numpy_functions import NumpyArray
from bngraph.frontends.tracing.session import Session
from bngraph.frontends.tracing.sizes import symbolic_shape
from bngraph.frontends.tracing.surroundings import user_namespaces
from bngraph.frontends.tracing.tracer import explore, symbolic_argument, traced_node, traced_value
from bngraph.frontends.tracing.watching import watching
from bngraph.graph.evaluation import Array
from bngraph.graph.node import ZERO, Node

_HALF = ("float16", "bfloat16")
_NEEDS_GRADIENT = {"torch": ("requires_grad", True), "paddle": ("stop_gradient", False)}


def _without(dims: Dims, ones: Mapping[str, Dim]) -> Dims:
    return tuple(tuple(axis for axis in dim if axis not in ones) for dim in dims)


_READING_A_CARDS_NUMBER = (
    *({"device", reader} for reader in ("index", "str", "repr")),
    {"current_device"},
    {"get_device"},
)


@dataclass(frozen=True)
class PythonFunction:
    session_type: ClassVar[type[Session]] = Session

    reference: Reference
    subject: Subject
    library: str
    takes: Mapping[str, Value]
    # Parameters that are sizes. One of several dimensions is given as a tuple.
    lengths: Mapping[str, Dim | Dims]
    constants: Mapping[str, Any]
    # The input whose gradient each result is, or `None` for a result to ignore.
    order: Sequence[str | None]
    returns: Mapping[str, Dims]
    # Whether parameters and statistics have a half dtype too, or stay in float32.
    all_half: bool = False
    # Whether its own forward stops some gradients, as a straight-through estimator does.
    stops_gradients: bool = False
    # Where real runs note the instructions that they take.
    steps: set[Jump] | None = None

    @property
    def _cotangents(self) -> list[str]:
        return list(self.reference.having("cotangent")) if self.subject.has_forward else []

    @cached_property
    def _sources(self) -> dict[str, str]:
        """The reference's name for each argument that is one of its inputs."""
        ours = {source.node: name for name, source in self.reference.sources.items()}
        return {name: ours[value.node] for name, value in self.takes.items() if value.node in ours}

    @cached_property
    def freezing(self) -> dict[str, Circumstance]:
        """For each argument that has a gradient, that it needs none."""
        inputs = self.reference.having("data", "param")
        return {
            name: Circumstance(
                f"{name} needs no gradient", f"{name} needs a gradient", frozen=ours, owed=True
            )
            for name, ours in self._sources.items()
            if ours in inputs
        }

    @cached_property
    def omitting(self) -> dict[str, Circumstance]:
        """For each argument that a caller may leave out, that it is `None`."""
        reference, found = self.reference, {}
        for name, ours in self._sources.items():
            source, parameter = reference.sources[ours], self.subject.parameters.get(name)
            declared = parameter is None or parameter.default is None
            if source.role == "cotangent":
                optional = len(reference.having("cotangent")) > 1
            elif reference.is_rule:
                unread = source.role == "state" and source.node not in reference.forward
                optional = source.role == "param" or (unread and declared)
            else:
                optional = source is not reference.first and source.role != "float"
            if optional:
                found[name] = Circumstance(
                    f"{name} is None", f"{name} is not None", absent=ours, owed=declared
                )
        return found

    def dtype_of(self, node: Node, dtype: str) -> str:
        full = node.axes >= self.reference.first.node.axes
        return "float32" if dtype in _HALF and not (full or self.all_half) else dtype

    def real_arguments(self, sample: Sample, handover: Handover) -> tuple[dict[str, Any], ...]:
        """The arguments as NumPy has them, and as the function is to get them."""
        plain, given = values_of(self.takes, sample), {}
        for name, value in self.takes.items():
            if self._sources.get(name) in handover.absent:
                plain[name] = None
            elif self._is_array(value):
                dtype = handover.dtypes.get(name) or self.dtype_of(value.node, handover.dtype)
                strides = handover.strides.get(name, "dense")
                plain[name] = rounded(np.asarray(plain[name]), dtype)
                given[name] = to_library(plain[name], self.library, dtype, handover.device, strides)
                if self._marks_gradients and self._needs(handover, name):
                    setattr(given[name], *_NEEDS_GRADIENT[self.library])
        plain |= self._lengths(lambda dims: shape_of(dims, sample.sizes)) | dict(self.constants)
        return plain, plain | given

    @property
    def _marks_gradients(self) -> bool:
        """Only for code that asks, since a leaf with a gradient refuses much."""
        return _NEEDS_GRADIENT.get(self.library, [""])[0] in self.subject.names_used

    def _needs(self, handover: Handover, name: str) -> bool:
        return (
            name in self.freezing and self._sources[name] not in handover.frozen | handover.absent
        )

    def _is_array(self, value: Value) -> bool:
        floats = [source.node for source in self.reference.having("float").values()]
        return bool(value.dims) or value.node not in floats

    def _lengths(self, measure: Any) -> dict[str, Any]:
        return {
            name: tuple(measure(dims)) if isinstance(dims[0], tuple) else measure((dims,))[0]
            for name, dims in self.lengths.items()
        }

    def calling(self, name: str, sample: Sample, handover: Handover) -> contextlib.ExitStack:
        functions, stack = self.subject.functions, contextlib.ExitStack()
        stack.enter_context(guarded(name, functions, handover.device, sample.shape))
        if self.subject.has_forward:
            stack.enter_context(repeatable())
        if self.steps is not None:
            stack.enter_context(watching(set(map(id, user_namespaces(functions))), self.steps))
        return stack

    def run(self, sample: Sample, handover: Handover) -> Run:
        plain, given = self.real_arguments(sample, handover)
        arrays = [name for name in self.takes if is_array(given[name])]
        subject, upstream = self.subject, self._cotangents
        with self.calling(subject.name, sample, handover):
            subject.faults.clear()
            found, saved = subject.forward(given, len(upstream), partial(self._needs, handover))
            outputs = [
                self._shaped(f"the forward's result for {name}", y, self.takes[name].dims, sample)
                for name, y in zip(upstream, found, strict=False)
            ]
            before = {name: to_numpy(given[name]) for name in arrays} if saved else plain
            returned = subject.backward(given, saved, [given[name] for name in upstream])
            results = self._by_input(returned, handover.frozen | handover.absent)
            gradients, faults = self._gradients(results, sample)
            after = {name: to_numpy(given[name]) for name in arrays}
        changed = {
            name: array
            for name, array in after.items()
            if not np.array_equal(array.ravel(), before[name].ravel(), equal_nan=True)
        }
        missing = [name for name in results if results[name] is None]
        return Run(plain, gradients, changed, missing, outputs, [*subject.faults, *faults])

    def _gradients(
        self, results: Mapping[str, Any], sample: Sample
    ) -> tuple[dict[str, Array], list[str]]:
        gradients, faults = {}, []
        for name, result in results.items():
            dims = self.returns[name]
            zeros = np.zeros(shape_of(dims, sample.sizes))
            try:
                given = zeros if result is None else result
                gradients[name] = self._shaped(f"d{name}", given, dims, sample)
            except ResultError as error:
                if not self.reference.stretched:
                    advice = "correct it, or give the order of the results with --returns"
                    raise ResultError(f"{error}: {advice}") from None
                gradients[name] = from_dims(zeros, dims, sample.sizes)
                faults.append(f"{error}: a gradient is summed over the axes that were broadcast")
        return gradients, faults

    def _shaped(self, what: str, result: Any, dims: Dims, sample: Sample) -> Array:
        wanted, owner = shape_of(dims, sample.sizes), self.subject.name
        try:
            array = to_numpy(result)
        except (TypeError, ValueError):
            raise ResultError(f"{owner} returns a {type(result).__name__} for {what}") from None
        # `squeeze` also drops a real axis of length 1, which loses nothing.
        lenient = 1 in sample.sizes.values() or not what.startswith("d")
        squeezed = array.squeeze().shape == tuple(length for length in wanted if length != 1)
        if array.shape != wanted and not (lenient and squeezed):
            owning = what[1:] if what.startswith("d") else "the rule's"
            raise ResultError(
                f"{owner} returns shape {array.shape} for {what}, but {owning} has shape {wanted}"
            )
        return from_dims(array.reshape(wanted), dims, sample.sizes)

    def symbolic_arguments(self, ones: Mapping[str, Dim]) -> dict[str, Any]:
        """The axes in `ones` have length one, and so broadcast against any other."""
        image = split_axes([value.node for value in self.takes.values()], ones) if ones else {}
        labels = [source.node for source in self.reference.having("label").values()]
        given: dict[str, Any] = {}
        for name, (node, dims) in self.takes.items():
            value = Value(image.get(node, node), _without(dims, ones))
            given[name] = (
                symbolic_argument(name, value, self.library, "int64" if node in labels else None)
                if self._is_array(value)
                else NumpyArray.holding(*value, dtype="float64")
            )
        return given | self._lengths(symbolic_shape) | dict(self.constants)

    def _explore(self, run: Callable[[Session], Traced], hints: Sizes, pinned: Sizes) -> Traced:
        start = partial(
            self.session_type, hints, pinned, self.reference.positive, optional=self.omitting,
            freezing=self.freezing, library=self.library,
        )  # fmt: skip
        return explore(run, start, self.subject.functions)

    def trace(self, hints: Sizes, pinned: Sizes) -> Traced:
        if self.reference.untraced:
            raise Untraceable(self.reference.untraced)
        return self._explore(self._follow, hints, pinned)

    def _follow(self, session: Session) -> Traced:
        subject, upstream = self.subject, self._cotangents
        ones = {axis: () for axis, length in session.pinned.items() if length == 1}
        given = self.symbolic_arguments(ones)
        if any(names <= subject.names_used for names in _READING_A_CARDS_NUMBER):
            session.assume("a card, if one is used, is number 0")

        def omit(chosen: Iterable[str]) -> None:
            optional = (name for name in chosen if name in self.omitting)
            given.update({name: None for name in optional if session.ask(self.omitting[name])})

        def needs(name: str) -> bool:
            has_gradient = name in self.freezing and given[name] is not None
            return has_gradient and not session.ask(self.freezing[name])

        omit([name for name in given if name not in upstream])
        session.stops_gradients = self.stops_gradients
        found, saved = subject.forward(given, len(upstream), needs)
        shapes = [_without(self.takes[name].dims, ones) for name in upstream]
        outputs = [Value(traced_node(y, d), d) for y, d in zip(found, shapes, strict=False)]
        session.stops_gradients = False
        omit(upstream if subject.takes_absent_cotangents(saved) else ())
        session.overwrites.clear()
        session.in_backward = subject.has_forward
        returned = subject.backward(given, saved, [given[name] for name in upstream])
        held = [each for each in session.asked if each in session.circumstances]
        results = self._by_input(returned, {each.frozen or each.absent for each in held})
        gradients = {
            name: ZERO if each is None else traced_node(each, _without(self.returns[name], ones))
            for name, each in results.items()
        }
        return session.traced(gradients, outputs)

    def trace_forward(self, hints: Sizes, pinned: Sizes) -> Traced:
        """The forward alone, to make a reference of."""

        def follow(session: Session) -> Traced:
            if session.circumstances:
                raise Untraceable("the usual call is enough")
            given, session.stops_gradients = self.symbolic_arguments({}), self.stops_gradients
            outputs = self.subject.forward(given, 0, self.freezing.__contains__)[0]
            return session.traced({}, list(map(traced_value, outputs)))

        return self._explore(follow, hints, pinned)

    def probes(self, *, few: bool) -> Iterable[Probe]:
        return ()

    def usual_departures(self) -> list[Circumstance]:
        """What is worth trying on code that could not be traced."""
        omitted = [each for each in self.omitting.values() if each.owed and self.reference.is_rule]
        inputs = [each for each in omitted if self.reference.sources[each.absent].role == "param"]
        several = isinstance(self.subject, FunctionSubject) and len(self.freezing) > 1
        return [*inputs, *(self.freezing.values() if several else ())]

    def _by_input(self, returned: Any, unwanted: Iterable[str]) -> dict[str, Any]:
        listed = ", ".join(f"d{name}" if name else "_" for name in self.order)
        advice = f"where ({listed}) were expected: name what it returns with --returns"
        wanted = [name for name in self.returns if name not in unwanted]
        if isinstance(returned, Mapping):
            inputs = self.reference.having("data", "param")
            found = {names.gradient_of(str(key), inputs): item for key, item in returned.items()}
            if not found.keys() >= set(wanted):
                raise ResultError(f"{self.subject.name} returns {list(returned)} {advice}")
            return {name: found[name] for name in wanted}
        items = list(returned) if isinstance(returned, tuple | list) else [returned]
        last = max((at for at, name in enumerate(self.order) if name in wanted), default=-1)
        surplus = [item for item in items[len(self.order) :] if item is not None]
        if (returned is None and wanted) or len(items) <= last or surplus:
            count = "None" if returned is None else f"{len(items)} result{'s' * (len(items) != 1)}"
            raise ResultError(f"{self.subject.name} returns {count} {advice}")
        pairs = zip(self.order, items, strict=False)
        return {name: item for name, item in pairs if name and name in wanted}
