"""Recognises a wrong gradient by its values alone, so this also serves code that is not traced."""

import itertools
import math
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import sympy

from bngraph.checker.diagnosis.basis import TermBasis, TooLargeError
from bngraph.checker.diagnosis.vocabulary import Expanded, terms
from bngraph.checker.formula import Reader, derived_names
from bngraph.checker.reference import Reference, Sample
from bngraph.checker.samples import is_eps_like
from bngraph.graph.evaluation import Array
from bngraph.graph.node import ZERO, Node, apply, const, size, substitute, walk

CLOSE = 2e-5


def matches(actual: Array, value: Array, closeness: float = CLOSE) -> bool:
    with np.errstate(all="ignore"):
        return bool(np.abs(actual - value).max() <= closeness * np.abs(actual).max())


def other_formulas(probe: Sample, of: str) -> Iterator[tuple[str, Node]]:
    """Gradients that are right, but for something else."""
    reference = probe.reference
    for name, node in reference.gradients.items():
        if name != of and reference.sources[name].dims == reference.sources[of].dims:
            yield f"this is d{name}: if the results are in another order, use --returns", node
    for switches, other in reference.other_modes():
        kind = _kind(other) if _kind(other) != _kind(reference) else ""
        label = f"the {kind} formula ({switches})" if kind else f"the formula for {switches}"
        constant = ", which treats the statistics as constants" * (kind == "inference")
        yield f"another mode's formula: this is {label}{constant}", other.gradients[of]
        if kind:
            yield from _on_these_statistics(probe, other, of, label)
            wrong, right = ("running", "batch")[:: 1 if kind == "inference" else -1]
            text = f"the {wrong} statistics are used where this mode has the {right} statistics"
            yield from ((text, node) for node in _transplanted(probe, reference, other, of))


def _kind(reference: Reference) -> str:
    return "training" if any(node.is_reduction for node in reference.forward) else "inference"


def _on_these_statistics(
    probe: Sample, other: Reference, of: str, label: str
) -> Iterator[tuple[str, Node]]:
    text = (
        f"{label} is applied to the running statistics: they are constants in this mode, so the "
        "mean and variance terms are extra"
        if _kind(other) == "training"
        else f"{label} is applied to the batch statistics: they depend on the input in this mode, "
        "so the mean and variance terms are missing"
    )
    return ((text, node) for node in _transplanted(probe, other, probe.reference, of))


def _transplanted(probe: Sample, source: Reference, target: Reference, of: str) -> Iterator[Node]:
    """One mode's formula, by the chain rule and simplified, on another mode's statistics."""
    swaps = {
        value.node: target.values[name].node
        for name, value in source.named.items()
        if name in target.values and value.node.axes < source.first.node.axes
    }
    yield substitute([source.gradients[of]], swaps)[0]
    with suppress(TooLargeError):
        basis = TermBasis(Sample(source, probe.sizes, probe.values))
        yield substitute([basis.node(basis(source.gradients[of]))], swaps)[0]


def wrong_operand(basis: TermBasis, graph: Node, of: str) -> str:
    """Whether one named value, put in the place of another, makes the function right."""
    reference = basis.reference
    named = {name: Reader(reference, {}).expression(name) for name in derived_names(reference)}
    named |= {name: node for node, name in reference.labels.items()}
    for old in walk([graph], stop=reference.labels):
        for name, new in named.items() if old in reference.labels else ():
            if new.axes == old.axes and new is not old:
                # What the forward computes from the old value stays as it is.
                kept = {node: node for node in reference.labels}
                if basis.coincide(
                    substitute([graph], kept | {old: new})[0], reference.gradients[of]
                ):
                    return f"wrong operand: it uses {reference.labels[old]} where {name} is needed"
    return ""


def other_statistics(basis: TermBasis, of: str) -> Iterator[tuple[str, Node]]:
    """The right formula, on a spread that was computed in one of the usual wrong ways."""
    reference = basis.reference
    right, count = basis.node(basis(reference.gradients[of])), size(reference.statistic_axes)
    for name, source in reference.having("float").items():
        if not is_eps_like(source):
            continue
        eps = source.node
        yield f"{name} is dropped", substitute([right], {eps: ZERO})[0]
        for fixed in dict.fromkeys([source.nominal, 1e-5, 1e-3]):
            text = f"{name} is hard-coded, fixed at about {fixed:g}"
            yield text, substitute([right], {eps: const(fixed)})[0]
        for node in (node for node in reference.forward if node.op == "add" and eps in node.args):
            spread = node.args[node.args[0] is eps]
            variants = {
                f"{name} is outside the square root": (apply("sqrt", spread) + eps) ** 2,
                "wrong count in the variance (the unbiased N-1 for N)": (
                    spread * count / (count - 1) + eps
                ),
            }
            yield from ((text, substitute([right], {node: v})[0]) for text, v in variants.items())


def fitted(basis: TermBasis, actual: Array, of: str) -> Expanded | None:
    """The right terms with other coefficients, or one factor more or less, if that is `actual`."""
    reference = basis.reference
    parts = terms(basis(reference.gradients[of]))
    named = [
        basis(v.node) for v in reference.values.values() if v.node.axes < reference.first.node.axes
    ]
    factors = [f**power for f in named if len(terms(f)) == 1 for power in (-1, 1, -2)]
    for factor in dict.fromkeys([sympy.S.One, *factors]):
        values = [basis.value(basis.node(part * factor)) for part in parts]
        arrays = [array.ravel() for array in np.broadcast_arrays(actual, *values)]
        if not parts or len(parts) >= actual.size or not np.isfinite(arrays).all():
            continue
        columns = np.transpose(arrays[1:])
        weights = np.linalg.lstsq(columns, arrays[0])[0]
        if matches(arrays[0], columns @ weights):
            scaled = (_recognised(w, basis) * p for w, p in zip(weights, parts, strict=True))
            return sympy.expand(factor * sympy.Add(*scaled))
    return None


def _recognised(weight: float, basis: TermBasis) -> Expanded:
    """A weight as a small number, or as the ratio of counts that it is at these sizes."""
    axes = basis.reference.statistic_axes
    subsets = [size(c) for n in range(len(axes) + 1) for c in itertools.combinations(axes, n)]
    counts = [*subsets, subsets[-1] / (subsets[-1] - 1), *(size([a]) for a in basis.sizes)]
    for number, count, power in itertools.product((1, -1), counts, (1, -1)):
        if math.isclose(weight, number * basis.value(count).item() ** power, rel_tol=1e-4):
            return number * basis(count**power)
    return sympy.Rational(f"{weight:.4f}")
