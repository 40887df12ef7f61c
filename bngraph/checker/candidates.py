"""The user's backward once its names and shapes are settled: it can be run, and traced."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from bngraph.checker import names
from bngraph.checker.arrays import Storage, Strides, rounded, to_library, to_numpy
from bngraph.checker.calling import ResultError, guarded
from bngraph.checker.reference import Reference
from bngraph.checker.samples import Sample
from bngraph.checker.subjects import Backward, is_array
from bngraph.frontends.axes import Dim, Dims, Sizes, Value, from_dims, shape_of, split_axes, to_dims
from bngraph.frontends.traces import Traced, Untraceable
from bngraph.frontends.tracing.numpy_functions import NumpyArray
from bngraph.frontends.tracing.session import Session
from bngraph.frontends.tracing.sizes import symbolic_shape
from bngraph.frontends.tracing.tracer import symbolic_argument, traced_node, traced_value, tracing
from bngraph.graph.evaluation import Array
from bngraph.graph.node import ZERO, Node

_HALF = ("float16", "bfloat16")


@dataclass(frozen=True)
class Run:
    """One real call. Gradients have one dimension per axis; all else is as the function saw it."""

    arguments: Mapping[str, Any]
    gradients: Mapping[str, Array]
    overwritten: Mapping[str, Array] = field(default_factory=dict)
    # The gradients for which the function returned `None`.
    absent: Sequence[str] = ()
    # The forward's results, if the code has a forward, each with one dimension per axis.
    outputs: Sequence[Array] = ()
    # What refutes the code whatever it returned, such as a write out of bounds.
    faults: Sequence[str] = ()


class Probe(NamedTuple):
    """A call that the code itself suggests, as a threshold in it does."""

    # Those that differ from the usual sizes.
    sizes: Sizes
    condition: str
    strides: Mapping[str, Strides] = {}


class Candidate(Protocol):
    @property
    def reference(self) -> Reference: ...

    @property
    def takes(self) -> Mapping[str, Value]:
        """The arrays and floats that it is given, under its own names."""

    @property
    def returns(self) -> Mapping[str, Dims]:
        """The inputs whose gradients it gives, with the dimensions of those."""

    def run(self, sample: Sample, storage: Storage) -> Run:
        """Raises `CallError` if the code refuses the sample."""

    def trace(self, hints: Sizes, pinned: Sizes) -> Traced:
        """Takes the way that the sizes `hints` take, or raises `Untraceable`."""

    def probes(self) -> Iterable[Probe]:
        """Calls to make besides the usual ones. It is asked after `trace`."""


@dataclass(frozen=True)
class Formula:
    reference: Reference
    takes: Mapping[str, Value]
    gradients: Mapping[str, Node]

    @property
    def returns(self) -> Mapping[str, Dims]:
        return {name: self.reference.sources[name].dims for name in self.gradients}

    def run(self, sample: Sample, storage: Storage) -> Run:
        results = sample.evaluate(self.gradients.values())
        return Run(_values(self.takes, sample), dict(zip(self.gradients, results, strict=True)))

    def trace(self, hints: Sizes, pinned: Sizes) -> Traced:
        return Traced(self.gradients, pinned=pinned)

    def probes(self) -> Iterable[Probe]:
        return ()


def _without(dims: Dims, absent: Mapping[str, Dim]) -> Dims:
    return tuple(tuple(axis for axis in dim if axis not in absent) for dim in dims)


def _values(takes: Mapping[str, Value], sample: Sample) -> dict[str, Any]:
    arrays = sample.evaluate(value.node for value in takes.values())
    shaped = (to_dims(a, v.dims, sample.sizes) for a, v in zip(arrays, takes.values(), strict=True))
    return {name: a if a.ndim else a.item() for name, a in zip(takes, shaped, strict=True)}


@dataclass(frozen=True)
class Function:
    reference: Reference
    subject: Backward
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

    @property
    def _cotangents(self) -> list[str]:
        return list(self.reference.having("cotangent")) if self.subject.has_forward else []

    def dtype_of(self, node: Node, dtype: str) -> str:
        full = node.axes >= self.reference.first.node.axes
        return "float32" if dtype in _HALF and not (full or self.all_half) else dtype

    def real_arguments(self, sample: Sample, storage: Storage) -> tuple[dict[str, Any], ...]:
        """The arguments as NumPy has them, and as the function is to get them."""
        plain, given = _values(self.takes, sample), {}
        for name, value in self.takes.items():
            if self._is_array(value):
                dtype = self.dtype_of(value.node, storage.dtype)
                strides = storage.strides.get(name, "dense")
                plain[name] = rounded(np.asarray(plain[name]), dtype)
                given[name] = to_library(plain[name], self.library, dtype, storage.device, strides)
        plain |= self._lengths(lambda dims: shape_of(dims, sample.sizes)) | dict(self.constants)
        return plain, plain | given

    def _is_array(self, value: Value) -> bool:
        floats = [source.node for source in self.reference.having("float").values()]
        return bool(value.dims) or value.node not in floats

    def _lengths(self, measure: Any) -> dict[str, Any]:
        return {
            name: tuple(measure(dims)) if isinstance(dims[0], tuple) else measure((dims,))[0]
            for name, dims in self.lengths.items()
        }

    def run(self, sample: Sample, storage: Storage) -> Run:
        plain, given = self.real_arguments(sample, storage)
        arrays = [name for name in self.takes if is_array(given[name])]
        subject = self.subject
        with guarded(subject.name, subject.functions, storage.device, sample.shape):
            _, saved = subject.forward(given, len(self._cotangents))
            before = {name: to_numpy(given[name]) for name in arrays} if saved else plain
            returned = subject.backward(given, saved, [given[name] for name in self._cotangents])
            results = self._by_input(returned)
            gradients = {name: self._checked(name, results[name], sample) for name in results}
            after = {name: to_numpy(given[name]) for name in arrays}
        changed = {
            name: array
            for name, array in after.items()
            if not np.array_equal(array.ravel(), before[name].ravel(), equal_nan=True)
        }
        return Run(plain, gradients, changed, [name for name in results if results[name] is None])

    def symbolic_arguments(self, absent: Mapping[str, Dim]) -> dict[str, Any]:
        """`absent` axes have length one, and so broadcast against any other."""
        image = split_axes([value.node for value in self.takes.values()], absent) if absent else {}
        given: dict[str, Any] = {}
        for name, (node, dims) in self.takes.items():
            value = Value(image.get(node, node), _without(dims, absent))
            is_float = not self._is_array(value)
            given[name] = (
                NumpyArray.holding(*value)
                if is_float
                else symbolic_argument(name, value, self.library)
            )
        return given | self._lengths(symbolic_shape) | dict(self.constants)

    def trace(self, hints: Sizes, pinned: Sizes) -> Traced:
        if self.reference.untraced:
            raise Untraceable(self.reference.untraced)
        session, subject = Session(hints, pinned, self.reference.positive), self.subject
        absent = {axis: () for axis, length in pinned.items() if length == 1}
        with tracing(session, subject.functions):
            given = self.symbolic_arguments(absent)
            _, saved = subject.forward(given, len(self._cotangents))
            session.overwrites.clear()
            returned = subject.backward(given, saved, [given[name] for name in self._cotangents])
            gradients = {
                name: ZERO
                if result is None
                else traced_node(result, _without(self.returns[name], absent))
                for name, result in self._by_input(returned).items()
            }
        return session.traced(gradients, ())

    def trace_forward(self, hints: Sizes, pinned: Sizes) -> Traced:
        """The forward alone, to make a reference of."""
        session = Session(hints, pinned, self.reference.positive)
        with tracing(session, self.subject.functions):
            outputs = self.subject.forward(self.symbolic_arguments({}), 0)[0]
            return session.traced({}, list(map(traced_value, outputs)))

    def probes(self) -> Iterable[Probe]:
        return ()

    def _by_input(self, returned: Any) -> dict[str, Any]:
        wanted = ", ".join(f"d{name}" if name else "_" for name in self.order)
        advice = f"where ({wanted}) were expected: name what it returns with --returns"
        if isinstance(returned, Mapping):
            inputs = self.reference.having("data", "param")
            found = {names.gradient_of(str(key), inputs): item for key, item in returned.items()}
            if not found.keys() >= self.returns.keys():
                raise ResultError(f"{self.subject.name} returns {list(returned)} {advice}")
            return {name: found[name] for name in self.returns}
        items = list(returned) if isinstance(returned, tuple | list) else [returned]
        last = max(position for position, name in enumerate(self.order) if name)
        surplus = [item for item in items[len(self.order) :] if item is not None]
        if returned is None or len(items) <= last or surplus:
            count = "None" if returned is None else f"{len(items)} result{'s' * (len(items) != 1)}"
            raise ResultError(f"{self.subject.name} returns {count} {advice}")
        return {name: item for name, item in zip(self.order, items, strict=False) if name}

    def _checked(self, name: str, result: Any, sample: Sample) -> Array:
        wanted = shape_of(self.returns[name], sample.sizes)
        try:
            array = np.zeros(wanted) if result is None else to_numpy(result)
        except (TypeError, ValueError):
            kind = type(result).__name__
            raise ResultError(f"{self.subject.name} returns a {kind} for d{name}") from None
        if array.shape != wanted:
            raise ResultError(
                f"{self.subject.name} returns shape {array.shape} for d{name}, but {name} has "
                f"shape {wanted}: correct it, or give the order of the results with --returns"
            )
        return from_dims(array, self.returns[name], sample.sizes)
