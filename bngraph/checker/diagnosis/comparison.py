"""Compares two polynomials of one basis, term by term, and puts each difference in words."""

import textwrap
from collections.abc import Iterator, Mapping
from typing import Any

import sympy

from bngraph.autodiff.reverse import vjp
from bngraph.checker.diagnosis.basis import TermBasis
from bngraph.checker.diagnosis.counts import count_faults, count_fraction
from bngraph.checker.diagnosis.spreads import compare_spreads, spreads, wrong_axes
from bngraph.checker.diagnosis.vocabulary import Expanded, Symbol, powers, terms
from bngraph.frontends.traces import Site
from bngraph.graph.node import Node, apply, substitute

_MOST_SENTENCES = 5
_LONGEST_SENTENCE = 400
# Terms that are further apart than this count as one missing and one extra.
_UNLIKE = 5
_TERM_NAMES = {"mean": "mean", "mu": "mean", "var": "variance", "variance": "variance"}


def differences(basis: TermBasis, got: Expanded, of: str, sites: Mapping[Node, Site]) -> str:
    want, found = basis(basis.reference.gradients[of]), []
    right = spreads(basis, want)
    for foreign in (symbol for symbol in spreads(basis, got) if symbol not in right):
        site = sites.get(basis.origins[foreign]) if foreign in basis.origins else None
        place = f", in {site}" if site else ""
        if sentence := wrong_axes(basis, foreign):
            return sentence + place
        if right:
            sentence, replacement = compare_spreads(basis, foreign, right[0])
            found.append(sentence + place)
            got = basis.replaced(got, {foreign: replacement})
    unique = list(dict.fromkeys([*found, *_Terms(basis, of).differences(got, want)]))
    unique = [
        textwrap.shorten(sentence, _LONGEST_SENTENCE, placeholder=" ...") for sentence in unique
    ]
    more = len(unique) - _MOST_SENTENCES
    return "\n".join(unique[:_MOST_SENTENCES] + [f"and {more} more terms differ"] * (more > 0))


class _Terms:
    """A term is a key, which is a product of data, and a coefficient, a function of the counts."""

    def __init__(self, basis: TermBasis, of: str) -> None:
        self.basis, self.of = basis, of

    def _collected(self, polynomial: Expanded) -> dict[Expanded, Expanded]:
        collected: dict[Expanded, Expanded] = {}
        for term in terms(polynomial):
            data = {s: e for s, e in powers(term).items() if not self.basis.is_count(s)}
            key = sympy.Mul(*(symbol**exponent for symbol, exponent in data.items()))
            collected[key] = collected.get(key, 0) + term / key
        return {key: c for key, c in collected.items() if count_fraction(self.basis, c)[0] != 0}

    def differences(self, got: Expanded, want: Expanded) -> Iterator[str]:
        theirs, ours = self._collected(got), self._collected(want)
        missing, extra = [k for k in ours if k not in theirs], [k for k in theirs if k not in ours]
        pairs = {key: key for key in ours if key in theirs} | self._pair(missing, extra)
        faults: dict[str, list[Expanded]] = {}
        for key, other in pairs.items():
            if fault := self._fault(other, theirs[other], key, ours[key]):
                faults.setdefault(fault, []).append(key)
        for fault, keys in faults.items():
            where = " and ".join(self._term(key, ours[key]) for key in keys)
            yield fault if len(keys) == len(ours) else f"{fault}, in {where}"
        for key in (key for key in missing if key not in pairs):
            yield f"missing term: {self._term(key, ours[key])}"
        for key in (key for key in extra if key not in pairs.values()):
            yield f"extra term: {self.basis.show(sympy.expand(key * theirs[key]))}"

    def _term(self, key: Expanded, coefficient: Expanded) -> str:
        shown, path = self.basis.show(sympy.expand(key * coefficient)), self._path(key)
        if path in _TERM_NAMES:
            return f"the {_TERM_NAMES[path]} term {shown}"
        return f"the term {shown}, which comes through {path}" if path else shown

    def _path(self, key: Expanded) -> str | None:
        """The statistic that would have to be a constant for the term to go away."""
        reference = self.basis.reference
        for statistic in reference.statistics:
            frozen = apply("stop_gradient", statistic)
            outputs = substitute([output for output, _ in reference.seeds], {statistic: frozen})
            seeds = [(y, dy) for y, (_, dy) in zip(outputs, reference.seeds, strict=True)]
            gradient = substitute(
                vjp(seeds, [reference.sources[self.of].node]), {frozen: statistic}
            )
            if key not in self._collected(self.basis(gradient[0])):
                return reference.labels[statistic]
        return None

    def _pair(self, missing: list[Expanded], extra: list[Expanded]) -> dict[Any, Any]:
        """Matches each missing term with the extra one that is most like it."""
        pairs: dict[Expanded, Expanded] = {}
        scored = [(self._distance(other / key), key, other) for key in missing for other in extra]
        for distance, key, other in sorted(scored, key=lambda entry: entry[0]):
            if distance < _UNLIKE and key not in pairs and other not in pairs.values():
                pairs[key] = other
        return pairs

    def _distance(self, ratio: Expanded) -> float:
        basis = self.basis
        upstream = {s: e for s, e in powers(ratio).items() if basis.has_cotangent(s)}
        plain = [symbol for symbol in powers(ratio) if symbol not in upstream]
        full = sum(basis.nodes[s].axes >= basis.reference.first.node.axes for s in plain)
        if not upstream:
            return len(plain) + full / 2
        if sorted(upstream.values()) != [-1, 1] or not upstream.keys() <= basis.sums.keys():
            return _UNLIKE
        first, second = (basis.sums[symbol][0] for symbol in upstream)
        return 1 + len(plain) + full + len(powers(first / second)) / 2

    def _fault(self, other: Expanded, theirs: Any, key: Expanded, ours: Any) -> str:
        basis, ratio = self.basis, powers(other / key)
        sums = sorted(filter(basis.has_cotangent, ratio), key=ratio.__getitem__)
        parts = [
            self._factor(symbol, powers(other).get(symbol, 0), powers(key).get(symbol, 0))
            for symbol in ratio
            if symbol not in sums
        ]
        if sums:
            (body, axes), (own_body, own_axes) = (basis.sums[symbol] for symbol in sums)
            shown = f"it has {basis.show(sums[1])} for {basis.show(sums[0])}"
            if axes != own_axes:
                return f"wrong axes: {shown}"
            if own_body * other / sums[1] == body * key / sums[0]:
                parts = [f"a factor is on the wrong side of a sum: {shown}"]
            else:
                inner = powers(own_body), powers(body)
                named = (
                    self._factor(s, *(p.get(s, 0) for p in inner)) for s in powers(own_body / body)
                )
                parts.insert(0, f"{' and '.join(named)} inside a sum ({shown})")
        return "; ".join([*parts, *count_faults(basis, theirs, ours)])

    def _factor(self, symbol: Symbol, theirs: Any, ours: Any) -> str:
        own, right = (self.basis.show(symbol**exponent) for exponent in (theirs, ours))
        own, right = (f"({t})" if self.basis.nodes[symbol].boolean else t for t in (own, right))
        if theirs == -ours and own.startswith("1 / "):
            return f"wrong factor: it divides by {right} where it should multiply"
        if theirs == -ours:
            return f"wrong factor: it multiplies by {own} where it should divide"
        if theirs == 0:
            return f"missing factor {right}"
        return f"extra factor {own}" if ours == 0 else f"wrong factor: it has {own} for {right}"
