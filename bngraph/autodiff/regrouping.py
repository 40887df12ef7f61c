"""Linearity splits sums as far as they go. This joins them again wherever that saves work."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import combinations

import sympy

from bngraph.autodiff.cost import FullSize
from bngraph.autodiff.polynomials import Atoms, Polynomial, Total, common_powers, monomial, terms

_TERMS_READ_PER_PRODUCT = 6


class Regrouping:
    """Results, and the definition of each sum that they need, rewritten in place."""

    def __init__(self, atoms: Atoms, results: Sequence[Polynomial], full: FullSize) -> None:
        self.atoms, self.results = atoms, list(results)
        self.totals: dict[sympy.Symbol, Total] = {}
        pending = list(results)
        while pending:
            for symbol in atoms.symbols(pending.pop(0)):
                if symbol in atoms.totals and symbol not in self.totals:
                    self.totals[symbol] = atoms.totals[symbol]
                    pending.append(atoms.totals[symbol].body)
        self._share_partial_sums()
        while self._flatten_one() or self._merge_one():
            pass
        self._align(full)

    def _polynomials(self) -> list[Polynomial]:
        return [*self.results, *(total.body for total in self.totals.values())]

    def _share_partial_sums(self) -> None:
        """sum(f, a b) = sum(sum(f, b), a), where the inner sum is needed anyway."""
        original = dict(self.totals)
        for symbol, total in original.items():
            partials = [
                other
                for other, part in original.items()
                if part.body == total.body and part.axes < total.axes
            ]
            if partials:
                partial = max(partials, key=lambda other: len(original[other].axes))
                self.totals[symbol] = Total(partial, total.axes - original[partial].axes)

    def _align(self, full: FullSize) -> None:
        """sum(f, a b) = sum(sum(f, b), a), where the data is read for a sum over b anyway."""
        domains = {symbol: self.atoms.axes[symbol] | t.axes for symbol, t in self.totals.items()}
        large = {s: total for s, total in self.totals.items() if domains[s] in full}
        for symbol, total in large.items():
            inner = [
                other.axes
                for each, other in large.items()
                if domains[each] == domains[symbol] and other.axes < total.axes
            ]
            if not inner:
                continue
            wanted = Total(total.body, min(inner, key=len))
            partial = self.atoms.of_total(wanted.body, wanted.axes)
            # A merge may have given that symbol another meaning.
            if self.totals.setdefault(partial, wanted) == wanted:
                self.totals[symbol] = Total(partial, total.axes - wanted.axes)

    def _flatten_one(self) -> bool:
        """sum(g * sum(f, b), a) = sum(g * f, a b), where nothing else needs the inner sum."""
        atoms = self.atoms
        uses = Counter(s for polynomial in self._polynomials() for s in atoms.symbols(polynomial))
        for symbol, outer in self.totals.items():
            inside = [each for each in atoms.symbols(outer.body) if each in self.totals]
            if outer.body.is_Add or len(inside) != 1 or uses[inside[0]] > 1:
                continue
            inner, factor = self.totals[inside[0]], outer.body / inside[0]
            if inside[0] in atoms.powers(factor) or inner.axes & atoms.axes_of(outer.body):
                continue
            self.totals[symbol] = Total(atoms.times(factor, inner.body), inner.axes | outer.axes)
            del self.totals[inside[0]]
            return True
        return False

    def _merge_one(self) -> bool:
        """p * sum(f) + q * sum(g) = sum(p * f + q * g), where the two are never used apart."""
        uses: dict[sympy.Symbol, dict[int, list[Polynomial]]] = {s: {} for s in self.totals}
        for index, polynomial in enumerate(self._polynomials()):
            self.atoms.budget.spend(len(terms(polynomial)) // _TERMS_READ_PER_PRODUCT)
            for term in terms(polynomial):
                for symbol in self.atoms.powers(term):
                    if symbol in uses:
                        uses[symbol].setdefault(index, []).append(term)
        alike: dict[object, list[sympy.Symbol]] = {}
        for symbol, total in self.totals.items():
            counts = tuple((index, len(used)) for index, used in uses[symbol].items())
            if counts:
                alike.setdefault((total.axes, self.atoms.axes[symbol], counts), []).append(symbol)
        for group in alike.values():
            for first, second in combinations(group, 2):
                mine, theirs = list(uses[first].values()), list(uses[second].values())
                for weights in self._weights(first, second, mine, theirs):
                    self._merge(first, second, *weights)
                    return True
        return False

    def _weights(
        self,
        first: sympy.Symbol,
        second: sympy.Symbol,
        mine: list[list[Polynomial]],
        theirs: list[list[Polynomial]],
    ) -> Iterator[tuple[Polynomial, Polynomial]]:
        """Each p and q such that the terms come in pairs, r * p * first + r * q * second."""
        atoms = self.atoms
        pairs = list(zip(mine, theirs, strict=True))
        every = [atoms.powers(term) for used in (*mine, *theirs) for term in used]
        if any(abs(powers.get(first, 0)) + abs(powers.get(second, 0)) != 1 for powers in every):
            return
        for partner in theirs[0]:
            atoms.budget.spend(1)
            shared = monomial(common_powers(map(atoms.powers, (mine[0][0], partner))))
            shared *= mine[0][0].as_coeff_Mul()[0]
            p, q = mine[0][0] / shared / first, partner / shared / second
            weights = {*atoms.powers(p), *atoms.powers(q)}
            # A weight that is itself a new sum would make this one wait for it.
            if weights & self.totals.keys() or atoms.gates(p) or atoms.gates(q):
                continue
            if not all(atoms.axes[symbol] <= atoms.axes[first] for symbol in weights):
                continue
            ratio = partner / mine[0][0]
            divisible = all(
                common_powers([atoms.powers(term), atoms.powers(p)]) == atoms.powers(p)
                for used in mine
                for term in used
            )
            if divisible and all({term * ratio for term in a} == set(b) for a, b in pairs):
                yield p, q

    def _merge(
        self, first: sympy.Symbol, second: sympy.Symbol, p: Polynomial, q: Polynomial
    ) -> None:
        times, kept, dropped = self.atoms.times, self.totals[first], self.totals.pop(second)
        self.totals[first] = Total(times(p, kept.body) + times(q, dropped.body), kept.axes)
        rewrite = {first: first / p, second: sympy.S.Zero}
        self.results = [result.xreplace(rewrite) for result in self.results]
        for symbol, total in self.totals.items():
            if symbol != first:
                self.totals[symbol] = Total(total.body.xreplace(rewrite), total.axes)
