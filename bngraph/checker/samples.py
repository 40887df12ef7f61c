"""The sizes and values on which a function is run. All are seeded."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np

from bngraph.checker.reference import Drawn, Reference, Sample
from bngraph.frontends.axes import Sizes
from bngraph.graph.evaluation import Array
from bngraph.graph.node import Node
from bngraph.graph.samples import random_values
from bngraph.graph.slicing import counted_axis

# Unequal, and such that products of a few rarely coincide.
_LENGTHS = (3, 5, 4, 2, 7, 6)
_LARGE_EPS = 0.3
TINY = 1e-2
_SPANS = ((0.5, 2.0), (0.1, 0.9), (1.5, 3.0), (-2.0, -0.5))


@dataclass(frozen=True)
class Recipe:
    """`condition` says how a sample departs from ordinary random values."""

    condition: str = ""
    seed: int = 0
    vary_floats: bool = False
    integers: bool = False
    spread: float = 1.0
    mean: float = 0.0
    cotangent_spread: float = 1.0
    zeros: tuple[str, ...] = ()
    # An axis whose last slice gets a large cotangent, so that leaving it out of a sum shows.
    marked: str | None = None
    # Inputs that are the same along their first dimension, so that it can have stride 0.
    repeated: tuple[str, ...] = ()
    # Whether some labels equal a float, as those do that are to be ignored.
    special_labels: bool = False


def usual_sizes(reference: Reference, shift: int = 0) -> dict[str, int]:
    """Small unequal sizes, as near to the usual ones as the forward's requirements allow."""
    taken = set(reference.fixed_sizes.values())
    lengths = [length for length in _LENGTHS if length not in taken] or list(_LENGTHS)
    candidates = [
        {
            axis: reference.fixed_sizes.get(axis) or scale * lengths[(i + shift) % len(lengths)]
            for i, axis in enumerate(reference.axes)
        }
        for scale in (1, 2, 3, 4, 8, 16, 32)
    ]
    return next(filter(reference.allows, candidates), candidates[0])


def is_eps_like(source: Drawn) -> bool:
    return source.role == "float" and 0 <= source.nominal <= TINY


def draw(reference: Reference, sizes: Sizes, recipe: Recipe) -> Sample:
    random, values = np.random.default_rng(recipe.seed), {}
    for name, source in reference.sources.items():
        shape = [length if axis in source.node.axes else 1 for axis, length in sizes.items()]
        if source.role == "float":
            value = np.full(shape, reference.fixed_floats.get(name, _float(source, recipe)))
        elif source.role == "mask":
            value = random_values("mask", shape, random)
        elif source.role == "label":
            value = _labels(source, reference, sizes, recipe, shape, random)
        else:
            value = (_integers if recipe.integers else _reals)(source, shape, random)
            value = _adjusted(value, source, reference, recipe) * (name not in recipe.zeros)
        if source.role == "cotangent" and recipe.marked in source.node.axes:
            last = np.moveaxis(value, reference.axes.index(recipe.marked), 0)[-1:]
            last[...] = (1 + np.abs(last)) * min(1 + sizes[recipe.marked] / 16, 128)
        if name in recipe.repeated:
            first = tuple(slice(1 if axis in source.dims[0] else None) for axis in sizes)
            value = np.broadcast_to(value[first], shape)
        values[name] = value
    return Sample(reference, sizes, values)


def _labels(
    source: Drawn, reference: Reference, sizes: Sizes, recipe: Recipe, shape: list[int],
    random: np.random.Generator,
) -> Array:  # fmt: skip
    counted = counted_axis(source.node, reference.forward)
    others = [length for axis, length in sizes.items() if axis not in source.node.axes]
    classes = sizes[counted] if counted else min(others, default=2)
    labels = random_values("label", shape, random, classes=classes)
    if recipe.special_labels:
        floats = {each.node: each.nominal for each in reference.having("float").values()}
        compared = (arg for test in label_tests(reference.forward, reference) for arg in test.args)
        special = [
            floats.get(arg, arg.attr) for arg in compared if arg in floats or arg.op == "const"
        ]
        labels.flat[1::2] = special[0] if special else labels.flat[1::2]
    return labels


def label_tests(nodes: Iterable[Node], reference: Reference) -> list[Node]:
    """Those that ask whether a label has one special value."""
    labels = {source.node for source in reference.having("label").values()}
    tests = (node for node in nodes if node.op in ("eq", "ne") and labels.intersection(node.args))
    return [test for test in tests if not all(arg.axes for arg in test.args)]


def inside_domain(reference: Reference, is_defined: Callable[[Sample], bool]) -> Reference | None:
    """With inputs that are drawn from where the forward is defined, if any of a few ranges is."""
    inputs = list(reference.having("data", "param", "state"))
    choices = [(names, span) for span in _SPANS for names in (*([n] for n in inputs), inputs)]
    for names, span in [([], None), *choices]:
        moved = {name: replace(reference.sources[name], span=span) for name in names}
        narrowed = replace(reference, sources={**reference.sources, **moved})
        if is_defined(draw(narrowed, usual_sizes(narrowed), Recipe())):
            return narrowed
    return None


def _float(source: Drawn, recipe: Recipe) -> float:
    if not recipe.vary_floats or recipe.special_labels:
        return source.nominal
    if is_eps_like(source):
        return (3.0, 1.0)[recipe.seed % 2] if recipe.integers else _LARGE_EPS
    return source.nominal if recipe.integers else 0.7 * source.nominal


def _reals(source: Drawn, shape: list[int], random: np.random.Generator) -> Array:
    span = source.span or (_SPANS[0] if source.positive else None)
    return random_values(
        source.role, shape, random, span=span, mean=0.3 * (source.role != "cotangent")
    )


def _integers(source: Drawn, shape: list[int], random: np.random.Generator) -> Array:
    low = 1 if source.positive or source.span or source.nominal else -1
    return random.integers(low, 4, shape).astype(float)


def _adjusted(value: Array, source: Drawn, reference: Reference, recipe: Recipe) -> Array:
    if source.role == "cotangent":
        return value * recipe.cotangent_spread
    if source.role == "state" and source.positive:
        return value * recipe.spread**2
    if source is reference.first or source.role == "state":
        return value * recipe.spread + recipe.mean
    return value
