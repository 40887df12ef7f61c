"""What the checker needs of a backward whose names and shapes are settled: to run and trace it."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from bngraph.checker.arrays import Handover, Strides
from bngraph.checker.reference import Reference, Sample
from bngraph.frontends.axes import Dims, Sizes, Value, to_dims
from bngraph.frontends.traces import Site, Traced
from bngraph.graph.evaluation import Array
from bngraph.graph.node import Node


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
    # For a kernel, the statements that stored each gradient.
    origins: Mapping[str, Collection[Site]] = field(default_factory=dict)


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

    def run(self, sample: Sample, handover: Handover) -> Run:
        """Raises `CallError` if the code refuses the sample."""

    def trace(self, hints: Sizes, pinned: Sizes) -> Traced:
        """Takes the way that the sizes `hints` take, or raises `Untraceable`."""

    def probes(self, *, few: bool) -> Iterable[Probe]:
        """Calls to make besides the usual ones. A few do where there is a proof."""


@dataclass(frozen=True)
class Formula:
    reference: Reference
    takes: Mapping[str, Value]
    gradients: Mapping[str, Node]

    @property
    def returns(self) -> Mapping[str, Dims]:
        return {name: self.reference.sources[name].dims for name in self.gradients}

    def run(self, sample: Sample, handover: Handover) -> Run:
        results = sample.evaluate(self.gradients.values())
        return Run(values_of(self.takes, sample), dict(zip(self.gradients, results, strict=True)))

    def trace(self, hints: Sizes, pinned: Sizes) -> Traced:
        return Traced(self.gradients, pinned=pinned)

    def probes(self, *, few: bool) -> Iterable[Probe]:
        return ()


def values_of(takes: Mapping[str, Value], sample: Sample) -> dict[str, Any]:
    arrays = sample.evaluate(value.node for value in takes.values())
    labels = [source.node for source in sample.reference.having("label").values()]
    shaped = (
        to_dims(array.astype(np.int64) if value.node in labels else array, value.dims, sample.sizes)
        for array, value in zip(arrays, takes.values(), strict=True)
    )
    return {name: a if a.ndim else a.item() for name, a in zip(takes, shaped, strict=True)}
