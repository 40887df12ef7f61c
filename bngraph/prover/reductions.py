"""Sums and maxima over axes of symbolic size."""

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from fractions import Fraction
from typing import Any, TypeAlias

from bngraph.prover.ring import UNIT, Monomial, NormalForm, Ring, add, frozen, scaled, variable

# An atom, one index for each of its axes, and an exponent. Index 0 is free; equal indices on the
# same axis are bound together.
Factor: TypeAlias = tuple[int, tuple[Any, ...], int]


def size(ring: Ring, axes: Iterable[str]) -> NormalForm:
    listed = sorted(axes)
    atoms = [ring.atom("size", a, positive=True) for a in listed if a not in ring.lengths]
    known = math.prod(ring.lengths.get(axis, 1) for axis in listed)
    return {tuple((atom, UNIT) for atom in sorted(atoms)): known}


def total(ring: Ring, polynomial: NormalForm, axes: Sequence[str]) -> NormalForm:
    if not axes:
        return polynomial
    parts = []
    for monomial, coefficient in polynomial.items():
        key = (monomial, tuple(axes))
        if key not in ring.sums:
            ring.sums[key] = _sum_monomial(ring, monomial, axes)
        ring.spend(len(ring.sums[key]))
        parts.append(scaled(ring.sums[key], coefficient))
    return add(*parts)


def _sum_monomial(ring: Ring, monomial: Monomial, axes: Sequence[str]) -> NormalForm:
    """Innermost axes first, so that an inner sum can cancel against a divisor outside it."""
    dependent = {
        axis: tuple(factor for factor in monomial if axis in ring.atoms[factor[0]].axes)
        for axis in axes
    }
    inner = min(dependent.values(), key=len)
    summed = [axis for axis in axes if dependent[axis] == inner]
    if inner:
        atom = ring.atom(
            "sum",
            _canonical(ring, _network(ring, inner, summed)),
            ring.axes([inner]).difference(summed),
            nonnegative=all(_is_never_negative(ring, factor) for factor in inner),
            positive=all(ring.atoms[atom].positive for atom, _ in inner),
        )
        reduced = variable(atom)
    else:
        reduced = size(ring, summed)
    outer = tuple(factor for factor in monomial if factor not in inner)
    rest = [axis for axis in axes if axis not in summed]
    return total(ring, ring.multiply({outer: 1}, reduced), rest)


def _is_never_negative(ring: Ring, factor: tuple[int, int]) -> bool:
    return ring.atoms[factor[0]].nonnegative or factor[1] % (2 * UNIT) == 0


def _network(ring: Ring, factors: Monomial, summed: Sequence[str]) -> list[Factor]:
    """Inner sums are opened, each copy with indices of its own, so that their order is lost."""
    network: list[Factor] = []
    for number, exponent in factors:
        atom = ring.atoms[number]
        if atom.kind != "sum" or exponent < 0 or exponent % UNIT:
            network.append((number, tuple(int(axis in summed) for axis in atom.axes), exponent))
            continue
        ring.spend(exponent // UNIT * len(atom.data))
        for copy in range(exponent // UNIT):
            for member, indices, power in atom.data:
                renamed = tuple(
                    (number, copy, index) if index else int(axis in summed)
                    for axis, index in zip(ring.atoms[member].axes, indices, strict=True)
                )
                network.append((member, renamed, power))
    return network


def _canonical(ring: Ring, network: list[Factor]) -> tuple[Factor, ...]:
    """Numbers the bound indices by colour refinement. Any one-to-one numbering is sound."""
    slots = [list(zip(ring.atoms[atom].axes, indices, strict=True)) for atom, indices, _ in network]
    colours: dict[Hashable, int] = {slot: 1 for row in slots for slot in row if slot[1]}
    axis_of = {slot: slot[0] for row in slots for slot in row if slot[1]}
    while True:
        classes = Counter((axis, colours[slot]) for slot, axis in axis_of.items())
        coloured = [
            (atom, tuple(colours.get(slot, 0) for slot in row), exponent)
            for (atom, _, exponent), row in zip(network, slots, strict=True)
        ]
        if len(classes) == len(colours):
            return tuple(sorted(coloured))
        ring.spend(len(network))
        signatures = {
            slot: (colours[slot], *sorted(f for f, r in zip(coloured, slots) if slot in r))  # noqa: B905
            for slot in axis_of
        }
        distinct = sorted({(axis, signatures[slot]) for slot, axis in axis_of.items()})
        if len(distinct) == len(classes):
            tied = min(key for key, count in classes.items() if count > 1)
            chosen = next(slot for slot, axis in axis_of.items() if (axis, colours[slot]) == tied)
            colours[chosen] = max(colours.values()) + 1
            continue
        for slot, axis in axis_of.items():
            rivals = [signature for other, signature in distinct if other == axis]
            colours[slot] = rivals.index(signatures[slot]) + 1


def largest(ring: Ring, polynomial: NormalForm, axes: Sequence[str]) -> NormalForm:
    """Terms that are constant along `axes`, and a positive factor, move out of the maximum."""
    varying = {m: c for m, c in polynomial.items() if not ring.axes([m]).isdisjoint(axes)}
    steady = {m: c for m, c in polynomial.items() if m not in varying}
    if not varying:
        return steady
    factor = abs(Fraction(varying[max(varying)]))
    body = frozen(scaled(varying, 1 / factor))
    reduced = ring.axes(varying).intersection(axes)
    kept = ring.axes(varying) - reduced
    if len(body) == 1 and body[0][1] == 1 and [e for _, e in body[0][0]] == [UNIT]:
        inner = ring.atoms[body[0][0][0][0]]
        if inner.kind == "max":
            body, reduced = inner.data[0], reduced.union(inner.data[1])
    atom = ring.atom("max", (body, tuple(sorted(reduced))), kept)
    return add(steady, scaled(variable(atom), factor))
