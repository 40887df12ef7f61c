"""Compares two polynomials of one basis, term by term, and puts each difference in words."""

from collections.abc import Iterator, Mapping
from typing import Any

import sympy

from bngraph.autodiff.reverse import vjp
from bngraph.checker.diagnosis.basis import Basis, Polynomial, Symbol, powers, terms
from bngraph.checker.tracing.session import Site
from bngraph.graph.node import Node, apply, substitute, walk

_MOST_SENTENCES = 5
_WORDS = {"var": "variance"}


def differences(basis: Basis, got: Polynomial, of: str, sites: Mapping[Node, Site]) -> list[str]:
    want, found = basis(basis.reference.gradients[of]), []
    for foreign in _foreign_bases(basis, got, want):
        if repair := _repair_base(basis, foreign, want):
            sentence, replacement = repair
            site = sites.get(basis.origins[foreign]) if foreign in basis.origins else None
            found.append(sentence + (f", in {site}" if site else ""))
            got = basis.replaced(got, {foreign: replacement})
    found += _Terms(basis, of).differences(got, want)
    unique = list(dict.fromkeys(found))
    more = len(unique) - _MOST_SENTENCES
    return unique[:_MOST_SENTENCES] + [f"and {more} more terms differ"] * (more > 0)


def _foreign_bases(basis: Basis, got: Polynomial, want: Polynomial) -> list[Symbol]:
    """What the function takes a root of, or divides by, and the rule does not."""

    def rooted(polynomial: Polynomial) -> list[Symbol]:
        return [
            symbol
            for term in terms(polynomial)
            for symbol, exponent in powers(term).items()
            if symbol in basis.bases or not exponent.is_Integer
            if not basis.is_count(symbol)
        ]

    return [symbol for symbol in dict.fromkeys(rooted(got)) if symbol not in rooted(want)]


def _repair_base(basis: Basis, foreign: Symbol, want: Polynomial) -> tuple[str, Any] | None:
    """How a statistic differs from the rule's, and what it would be if it did not."""
    right = [s for s in sorted(want.free_symbols, key=str) if s in basis.bases]
    base = next((symbol for symbol in right if not basis.is_count(symbol)), None)
    if base is None:
        return None
    ours, theirs = basis.bases[base], basis.bases.get(foreign, foreign)
    (spread, eps), (own_spread, own_eps) = _split_eps(basis, ours), _split_eps(basis, theirs)
    exponent = {spread ** sympy.Rational(1, 2): sympy.Rational(1, 2), spread**2: 2}.get(
        own_spread, 1
    )
    ours_rooted = any(not power.is_Integer for power in powers(spread).values())
    if exponent == 1 and ours_rooted != any(not p.is_Integer for p in powers(own_spread).values()):
        exponent = 2 if ours_rooted else sympy.Rational(1, 2)
    floats = basis.reference.having("float")
    name = basis.show(eps) if eps.free_symbols else "eps" if "eps" in floats else "the constant"
    causes = []
    if exponent != 1:
        causes.append(f"{name} is {'inside' if exponent == 2 else 'outside'} the square root")
    if own_eps == 0 and eps != 0:
        causes.append(f"{name} is dropped")
    elif own_eps.is_number and own_eps != eps:
        causes.append(f"{name} is hard-coded, fixed at {float(own_eps):g}")
    if own_spread != spread**exponent:
        causes.append(
            _spread_cause(
                basis, own_spread / spread**exponent, max(exponent, 1) if ours_rooted else 1
            )
        )
    shown = [
        f"sqrt({basis.show(value)})" if under_root else basis.show(value)
        for value, under_root in (
            (theirs, exponent == 2 or (exponent == 1 and not ours_rooted)),
            (ours, not ours_rooted),
        )
    ]
    cause = " and ".join(causes) or f"{name} enters wrongly"
    return f"{cause}: it uses {shown[0]} where the rule has {shown[1]}", base**exponent


def _split_eps(basis: Basis, polynomial: Polynomial) -> tuple[Polynomial, Polynomial]:
    """The terms that vary along some axis, and the others."""
    varying = [term for term in terms(polynomial) if basis.node(term).axes or _has_sum(basis, term)]
    return sympy.Add(*varying), polynomial - sympy.Add(*varying)


def _has_sum(basis: Basis, term: Polynomial) -> bool:
    return any(node.is_reduction for node in walk([basis.node(term)]))


def _spread_cause(basis: Basis, ratio: Any, power: Any) -> str:
    if ratio.free_symbols and all(map(basis.is_count, ratio.free_symbols)):
        theirs, ours = _counts(basis, 1 / ratio)
        unbiased = " (the unbiased N-1 for N)" if theirs.is_Add else " (N for N-1)" * ours.is_Add
        return (
            f"wrong count in the variance, which is divided by {_count_text(basis, theirs)} "
            f"instead of {_count_text(basis, ours)}{unbiased}"
        )
    known = {basis.reference.statistic_axes, ()}
    reduced = {_axes_text(basis, basis.sums[s][1]) for s in ratio.free_symbols if s in basis.sums}
    if wrong := sorted(reduced - {" ".join(axes) for axes in known}):
        return f"wrong axes in a statistic, which is taken over {wrong[0]!r}"
    return "a statistic differs"


def _counts(basis: Basis, ratio: Any) -> tuple[Any, Any]:
    """The numerator and the denominator of a ratio of counts."""
    spelled = ratio.xreplace({s: basis.bases[s] for s in ratio.free_symbols if s in basis.bases})
    above, below = sympy.fraction(sympy.cancel(spelled))
    return above, below


def _count_text(basis: Basis, count: Any) -> str:
    order = basis.reference.axes

    def product(term: Any) -> str:
        axes = {next(iter(basis.nodes[s].attr)): e for s, e in powers(term).items()}
        parts = [a.upper() + f"**{axes[a]}" * (axes[a] != 1) for a in order if a in axes]
        number = abs(term.as_coeff_Mul()[0])
        return "*".join([str(number)] * (number != 1 or not parts) + parts)

    ordered = sorted(terms(sympy.expand(count)), key=lambda t: t.could_extract_minus_sign())
    signs = [" - " if term.could_extract_minus_sign() else " + " for term in ordered]
    return "".join(s + product(t) for s, t in zip(signs, ordered, strict=True)).removeprefix(" + ")


def _axes_text(basis: Basis, axes: frozenset[str]) -> str:
    return " ".join(axis for axis in basis.reference.axes if axis in axes)


class _Terms:
    def __init__(self, basis: Basis, of: str) -> None:
        self.basis, self.of = basis, of

    def _collected(self, polynomial: Polynomial) -> dict[Polynomial, Polynomial]:
        """Like terms, whose coefficients may be any function of the sizes."""
        collected: dict[Polynomial, Polynomial] = {}
        for term in terms(polynomial):
            data = {s: e for s, e in powers(term).items() if not self.basis.is_count(s)}
            key = sympy.Mul(*(symbol**exponent for symbol, exponent in data.items()))
            collected[key] = collected.get(key, 0) + term / key
        return {key: c for key, c in collected.items() if _counts(self.basis, c)[0] != 0}

    def differences(self, got: Polynomial, want: Polynomial) -> Iterator[str]:
        theirs, ours = self._collected(got), self._collected(want)
        missing, extra = [k for k in ours if k not in theirs], [k for k in theirs if k not in ours]
        pairs = {key: key for key in ours if key in theirs} | self._pair(missing, extra)
        faults: dict[str, list[Polynomial]] = {}
        for key, other in pairs.items():
            if fault := self._fault(other, theirs[other], key, ours[key]):
                faults.setdefault(fault, []).append(key)
        for fault, keys in faults.items():
            where = " and ".join(self._term(key, ours[key]) for key in keys)
            yield fault if len(keys) == len(ours) else f"{fault}, in {where}"
        if not theirs and ours:
            yield "it is zero, so every term is missing"
            return
        for key in (key for key in missing if key not in pairs):
            yield f"missing term: {self._term(key, ours[key])}"
        for key in (key for key in extra if key not in pairs.values()):
            yield f"extra term: {self._show(key, theirs[key])}"

    def _show(self, key: Polynomial, coefficient: Polynomial) -> str:
        return self.basis.show(sympy.expand(key * coefficient))

    def _term(self, key: Polynomial, coefficient: Polynomial) -> str:
        shown, path = self._show(key, coefficient), self._path(key)
        return f"the {_WORDS.get(path, path)} term {shown}" if path else shown

    def _path(self, key: Polynomial) -> str | None:
        """The statistic that would have to be a constant for the term to go away."""
        reference = self.basis.reference
        for node in reference.forward:
            if node in reference.labels and any(arg.is_reduction for arg in (node, *node.args)):
                frozen = apply("stop_gradient", node)
                outputs = substitute([output for output, _ in reference.seeds], {node: frozen})
                seeds = [(y, dy) for y, (_, dy) in zip(outputs, reference.seeds, strict=True)]
                gradients = vjp(seeds, [reference.sources[self.of].node])
                if key not in self._collected(self.basis(substitute(gradients, {frozen: node})[0])):
                    return reference.labels[node]
        return None

    def _pair(self, missing: list[Polynomial], extra: list[Polynomial]) -> dict[Any, Any]:
        """Matches each missing term with the extra one that is most like it."""
        pairs: dict[Polynomial, Polynomial] = {}
        scored = [(self._distance(other / key), key, other) for key in missing for other in extra]
        for distance, key, other in sorted(scored, key=lambda entry: entry[0]):
            if distance < 5 and key not in pairs and other not in pairs.values():
                pairs[key] = other
        return pairs

    def _distance(self, ratio: Polynomial) -> float:
        basis = self.basis
        upstream = {s: e for s, e in powers(ratio).items() if basis.has_cotangent(s)}
        plain = [symbol for symbol in powers(ratio) if symbol not in upstream]
        full = sum(basis.nodes[s].axes >= basis.reference.first.node.axes for s in plain)
        if not upstream:
            return len(plain) + full / 2
        if sorted(upstream.values()) != [-1, 1] or not upstream.keys() <= basis.sums.keys():
            return 5
        first, second = (basis.sums[symbol][0] for symbol in upstream)
        return 1 + len(plain) + full + len(powers(first / second)) / 2

    def _fault(self, other: Polynomial, theirs: Any, key: Polynomial, ours: Any) -> str:
        parts = [*self._factors(other, key), *self._coefficient(theirs, ours)]
        wrong_axes = [part for part in parts if part.startswith("wrong axes")]
        return "; ".join(wrong_axes or parts)

    def _factors(self, other: Polynomial, key: Polynomial) -> Iterator[str]:
        basis, ratio = self.basis, powers(other / key)
        sums = sorted(
            (s for s in ratio if s in basis.sums and basis.has_cotangent(s)), key=ratio.__getitem__
        )
        if sums:
            (body, axes), (own_body, own_axes) = (basis.sums[symbol] for symbol in sums)
            shown = f"it has {basis.show(sums[1])} for {basis.show(sums[0])}"
            if axes != own_axes:
                yield f"wrong axes: {shown}"
            elif (own_body / body * other / key * sums[0] / sums[1]) == 1:
                yield f"a factor is on the wrong side of a sum: {shown}"
                return
            else:
                yield f"wrong factor inside a sum: {shown}"
        for symbol in (symbol for symbol in ratio if symbol not in sums):
            yield self._factor(symbol, powers(other).get(symbol, 0), powers(key).get(symbol, 0))

    def _factor(self, symbol: Symbol, theirs: Any, ours: Any) -> str:
        show = self.basis.show
        if theirs == -ours:
            inverted = (
                self.basis.node(symbol**ours).op == "div" and show(symbol**ours)[:4] == "1 / "
            )
            factor = show(symbol ** (theirs if inverted else ours))
            did, should = ("multiplies", "divide") if inverted else ("divides", "multiply")
            return f"wrong factor: it {did} by {factor} where it should {should}"
        if theirs == 0:
            return f"missing factor {show(symbol**ours)}"
        if ours == 0:
            return f"extra factor {show(symbol**theirs)}"
        return f"wrong factor: it has {show(symbol**theirs)} for {show(symbol**ours)}"

    def _coefficient(self, theirs: Any, ours: Any) -> Iterator[str]:
        basis = self.basis
        number, rest = sympy.factor(
            sympy.Mul(_counts(basis, theirs / ours)[0], 1 / _counts(basis, theirs / ours)[1])
        ).as_coeff_Mul()
        if number < 0:
            yield "wrong sign"
        if rest.free_symbols:
            (own_top, own), (top, right) = _counts(basis, theirs / number), _counts(basis, ours)
            if own_top == top:
                own_text = _count_text(basis, own)
                found = "does not divide" if own == 1 else f"divides by {own_text}"
                yield f"wrong count: it {found} where the rule divides by {_count_text(basis, right)}"
            else:
                above, below = (_count_text(basis, part) for part in _counts(basis, rest))
                yield f"wrong count: it is off by ({above}) / ({below})"
        size = abs(number) * (1 if rest.free_symbols else rest)
        if size != 1:
            yield f"wrong factor: it is {float(size):.10g} times what it should be"
