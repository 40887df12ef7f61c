"""Mistakes in what a function divides by: its eps, its variance, the axes of its statistics."""

from collections.abc import Iterator
from typing import Any

import sympy

from bngraph.checker.diagnosis.basis import TermBasis
from bngraph.checker.diagnosis.counts import count_fraction, count_text
from bngraph.checker.diagnosis.vocabulary import Expanded, Symbol, powers, terms
from bngraph.graph.node import walk

_HALF = sympy.Rational(1, 2)


def spreads(basis: TermBasis, polynomial: Expanded) -> list[Symbol]:
    """The data that a polynomial takes a root of, and the sums of terms that it divides by."""
    found = (
        symbol
        for term in terms(polynomial)
        for symbol, exponent in powers(term).items()
        if (symbol in basis.bases or not exponent.is_Integer) and not basis.is_count(symbol)
    )
    return sorted(set(found), key=lambda symbol: (symbol not in basis.bases, symbol.name))


def wrong_axes(basis: TermBasis, foreign: Symbol) -> str:
    """Whether a spread holds sums over axes that none of the forward's statistics has."""
    reference = basis.reference
    inside = (basis.bases.get(foreign) or foreign).free_symbols
    summed = {axis for symbol in inside if symbol in basis.sums for axis in basis.sums[symbol][1]}
    right = [node.attr for node in reference.forward if node.is_reduction]
    if not summed or not right or summed in right:
        return ""
    theirs = " ".join(axis for axis in reference.axes if axis in summed)
    ours = " ".join(reference.statistic_axes)
    return f"wrong axes: its statistics are taken over {theirs!r}, and the rule's over {ours!r}"


def compare_spreads(basis: TermBasis, foreign: Symbol, right: Symbol) -> tuple[str, Any]:
    """How `foreign` differs from `right`, and the power of `right` that it stands for."""
    theirs, ours = basis.bases.get(foreign, foreign), basis.bases.get(right, right)
    own_rooted, rooted = (_is_deviation(_split(basis, each)[0]) for each in (theirs, ours))
    exponent = 1 if own_rooted == rooted else _HALF if own_rooted else 2
    causes = " and ".join(_causes(basis, theirs, ours, exponent)) or "a statistic differs"
    used, wanted = (
        basis.show(value) if is_rooted else f"sqrt({basis.show(value)})"
        for value, is_rooted in ((theirs, own_rooted), (ours, rooted))
    )
    return f"{causes}: it uses {used} where the rule has {wanted}", right**exponent


def _is_deviation(spread: Expanded) -> bool:
    """Whether the root has been taken already, as it has where eps is added outside it."""
    return any(not power.is_Integer for term in terms(spread) for power in powers(term).values())


def _split(basis: TermBasis, polynomial: Expanded) -> tuple[Expanded, Expanded]:
    """The terms that hold data, and the others: eps."""
    data = [t for t in terms(polynomial) if any(node.axes for node in walk([basis.node(t)]))]
    return sympy.Add(*data), polynomial - sympy.Add(*data)


def _causes(basis: TermBasis, theirs: Expanded, ours: Expanded, exponent: Any) -> Iterator[str]:
    (own_spread, own_eps), (spread, eps) = _split(basis, theirs), _split(basis, ours)
    name = basis.show(eps) if eps.is_Symbol else "eps"
    if exponent != 1:
        yield f"{name} is {'inside' if exponent == 2 else 'outside'} the square root"
    if own_eps == 0 and eps != 0:
        used = basis.node(eps) in walk([basis.node(theirs)])
        yield f"{name} is not added" if used else f"{name} is dropped"
    elif own_eps.is_number and own_eps != eps:
        yield f"{name} is hard-coded, fixed at {float(own_eps):g}"
    elif own_eps != eps:
        yield f"{name} enters as {basis.show(own_eps)}"
    ratio = sympy.expand((own_spread / spread**exponent) ** (2 if _is_deviation(own_spread) else 1))
    if ratio.free_symbols and all(map(basis.is_count, ratio.free_symbols)):
        right, own = count_fraction(basis, ratio)
        hint = " (the unbiased N-1 for N)" if own.is_Add else " (N for N-1)" * right.is_Add
        yield (
            f"wrong count in the variance, which is divided by {count_text(basis, own)} instead "
            f"of {count_text(basis, right)}{hint}"
        )
