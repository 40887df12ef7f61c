"""Polynomials over atoms, with the side relations that keep them in normal form.

A polynomial maps monomials to rational coefficients, and is never changed once built. A monomial
is a sorted tuple of (atom number, exponent). Exponents are integers that count `1 / UNIT`, because
hashing a `Fraction` would take most of the prover's time.

| Kind of atom | Its data |
|---|---|
| `free`, `size` | a node that is not looked into; an axis |
| `base` | a polynomial, which the atom equals: it carries negative and fractional powers |
| `sum` | a network of factors with bound indices |
| `above`, `below` | a polynomial and the threshold that it is compared with |
| `exp` | a monomial and its coefficient |
| `sin`, `cos` | an angle; a squared sine is rewritten in its cosine |
| others | the operands of a function about which nothing more is known |
"""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, TypeAlias

UNIT = 2**6 * 3**2 * 5**2 * 7
_MAX_DEPTH = 100

Number: TypeAlias = int | Fraction
Monomial: TypeAlias = tuple[tuple[int, int], ...]
NormalForm: TypeAlias = dict[Monomial, Number]

ONE: NormalForm = {(): 1}
COMPARISONS = ("above", "below")


class BudgetError(Exception):
    """The proof needs more terms than it was allowed."""


@dataclass(frozen=True, slots=True)
class Atom:
    kind: str
    data: Any
    axes: tuple[str, ...]
    boolean: bool
    nonnegative: bool
    positive: bool


@dataclass(frozen=True, slots=True)
class Pivot:
    """How a base's relation removes one of its atoms from terms that divide by the base.

    `highest` is the only term with the atom to the power `degree`. `lowest`, if there is one, is
    the only term without the atom. Neither holds another atom that could be zero.
    """

    atom: int
    degree: int
    highest: Monomial
    lowest: Monomial | None


def tidy(number: Number) -> Number:
    return number.numerator if number.denominator == 1 else number


def constant(number: Number) -> NormalForm:
    return {(): tidy(number)} if number else {}


def variable(atom: int, exponent: int = UNIT) -> NormalForm:
    return {((atom, exponent),): 1}


def scaled(polynomial: NormalForm, factor: Number) -> NormalForm:
    if factor == 1:
        return polynomial
    return {monomial: tidy(c * factor) for monomial, c in polynomial.items()} if factor else {}


def add(*polynomials: NormalForm) -> NormalForm:
    total: NormalForm = {}
    for polynomial in polynomials:
        for monomial, coefficient in polynomial.items():
            total[monomial] = total.get(monomial, 0) + coefficient
    return {monomial: c for monomial, c in total.items() if c}


def subtract(left: NormalForm, right: NormalForm) -> NormalForm:
    return add(left, scaled(right, -1))


def merge(left: Monomial, right: Monomial) -> Monomial:
    """The product of two monomials, before any side relation is applied."""
    if not left or not right:
        return left or right
    exponents = dict(left)
    for atom, exponent in right:
        if total := exponents.get(atom, 0) + exponent:
            exponents[atom] = total
        else:
            del exponents[atom]
    return tuple(sorted(exponents.items()))


def inverted(monomial: Monomial) -> Monomial:
    return tuple((atom, -exponent) for atom, exponent in monomial)


def atoms_of(polynomial: Iterable[Monomial]) -> list[int]:
    return sorted({atom for monomial in polynomial for atom, _ in monomial})


def common_factor(polynomial: NormalForm) -> Monomial:
    """Each atom to the lowest power that it has in any term."""
    terms = [dict(monomial) for monomial in polynomial]
    lowest = ((atom, min(term.get(atom, 0) for term in terms)) for atom in atoms_of(polynomial))
    return tuple((atom, exponent) for atom, exponent in lowest if exponent)


def frozen(polynomial: NormalForm) -> tuple[tuple[Monomial, Number], ...]:
    return tuple(sorted(polynomial.items()))


class Ring:
    """The atoms of one prover. They are numbered as they appear, so nothing depends on hashing."""

    def __init__(self, *, ties: bool, lengths: Mapping[str, int]) -> None:
        self.ties, self.lengths = ties, lengths
        self.atoms: list[Atom] = []
        self.pivots: dict[int, Pivot] = {}
        self.remaining = 0
        self.sums: dict[tuple[Monomial, tuple[str, ...]], NormalForm] = {}
        self._numbers: dict[Hashable, int] = {}
        self._rewritable: set[int] = set()
        self._normal: dict[Monomial, NormalForm] = {}
        self._depth = 0

    def spend(self, terms: int) -> None:
        self.remaining -= terms
        if self.remaining < 0:
            raise BudgetError

    @contextmanager
    def nested(self) -> Iterator[None]:
        """Bounds recursion, since relations of several bases can rewrite each other in a circle."""
        if self._depth >= _MAX_DEPTH:
            raise BudgetError
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1

    def find(self, kind: str, data: Hashable) -> int | None:
        return self._numbers.get((kind, data))

    def atom(
        self,
        kind: str,
        data: Hashable,
        axes: Iterable[str] = (),
        *,
        boolean: bool = False,
        nonnegative: bool = False,
        positive: bool = False,
    ) -> int:
        number = self._numbers.setdefault((kind, data), len(self.atoms))
        if number == len(self.atoms):
            nonnegative = nonnegative or positive or boolean
            self.atoms.append(Atom(kind, data, tuple(sorted(axes)), boolean, nonnegative, positive))
            if boolean or kind in ("base", "sin"):
                self._rewritable.add(number)
        return number

    def angle(self, operand: NormalForm) -> tuple[NormalForm, NormalForm]:
        """Its sine and its cosine."""
        data, axes = (frozen(operand),), self.axes(operand)
        cosine = variable(self.atom("cos", data, axes))
        return variable(self.atom("sin", data, axes)), cosine

    def axes(self, polynomial: Iterable[Monomial]) -> set[str]:
        return {axis for atom in atoms_of(polynomial) for axis in self.atoms[atom].axes}

    def is_nonnegative(self, monomial: Monomial) -> bool:
        """A fractional power is defined only where it is not negative."""
        return all(self.atoms[atom].nonnegative or e % (2 * UNIT) != UNIT for atom, e in monomial)

    def is_positive(self, monomial: Monomial) -> bool:
        return self.is_nonnegative(monomial) and all(
            self.atoms[atom].positive or exponent < 0 for atom, exponent in monomial
        )

    def multiply(self, left: NormalForm, right: NormalForm) -> NormalForm:
        self.spend(len(left) * len(right))
        total: NormalForm = {}
        for first, a in left.items():
            for second, b in right.items():
                coefficient = a * b
                terms = self.normal(merge(first, second))
                if len(terms) > 1:
                    self.spend(len(terms))
                for monomial, c in terms.items():
                    term = coefficient if c == 1 else coefficient * c
                    total[monomial] = total[monomial] + term if monomial in total else term
        return {monomial: tidy(c) for monomial, c in total.items() if c}

    def product(self, factors: Iterable[NormalForm]) -> NormalForm:
        result = ONE
        for factor in factors:
            result = factor if result is ONE else self.multiply(result, factor)
        return result

    def select(self, test: NormalForm, if_true: NormalForm, if_false: NormalForm) -> NormalForm:
        return add(if_false, self.multiply(test, subtract(if_true, if_false)))

    def normal(self, monomial: Monomial) -> NormalForm:
        known = self._normal.get(monomial)
        if known is None:
            special = [factor for factor in monomial if factor[0] in self._rewritable]
            rewrite = self._rewrite(special, monomial) if special else None
            if rewrite is None:
                known = {monomial: 1}
            else:
                removed, replacement = rewrite
                with self.nested():
                    known = self.multiply({merge(monomial, inverted(removed)): 1}, replacement)
            self._normal[monomial] = known
        return known

    def _rewrite(
        self, special: list[tuple[int, int]], monomial: Monomial
    ) -> tuple[Monomial, NormalForm] | None:
        """A factor of `monomial` and a simpler polynomial that it equals."""
        compared: dict[Hashable, int] = {}
        for number, exponent in special:
            atom = self.atoms[number]
            if atom.boolean and exponent != UNIT:
                return ((number, exponent),), variable(number)
            if atom.kind == "base" and exponent >= UNIT:
                return ((number, UNIT),), dict(atom.data)
            if atom.kind == "sin" and exponent >= 2 * UNIT and not exponent % UNIT:
                squared_cosine = variable(self._numbers["cos", atom.data], 2 * UNIT)
                return ((number, 2 * UNIT),), subtract(ONE, squared_cosine)
            if atom.kind in COMPARISONS:
                earlier = compared.setdefault(atom.data[0], number)
                if earlier != number:
                    return ((earlier, UNIT), (number, UNIT)), self._both(earlier, number)
        for number, exponent in reversed(special):
            divides = exponent < 0 and self.atoms[number].kind == "base"
            if divides and (rewrite := self._divide_out(number, monomial)):
                return rewrite
        return None

    def _both(self, first: int, second: int) -> NormalForm:
        """Two comparisons of one value with constants, both holding."""
        low, high = sorted((first, second), key=lambda number: self.atoms[number].data[1])
        lower, upper = self.atoms[low], self.atoms[high]
        if lower.kind == upper.kind:
            return variable(high if lower.kind == "above" else low)
        if lower.kind == "below" or lower.data[1] == upper.data[1]:
            return {}
        return add(variable(low), variable(high), constant(-1))

    def _divide_out(self, base: int, monomial: Monomial) -> tuple[Monomial, NormalForm] | None:
        terms: NormalForm = dict(self.atoms[base].data)
        pivot = self.pivots.get(base)
        if list(terms) == [()]:
            removed: Monomial = ()
        elif pivot is None:
            return None
        elif (exponent := dict(monomial).get(pivot.atom, 0)) >= pivot.degree:
            removed = pivot.highest
        elif exponent < 0 and pivot.lowest is not None:
            removed = pivot.lowest
        else:
            return None
        coefficient = terms.pop(removed)
        return removed, scaled(subtract(variable(base), terms), 1 / Fraction(coefficient))

    def restrict(self, polynomial: NormalForm, truths: dict[int, bool]) -> NormalForm:
        """The polynomial once some boolean atoms are known."""
        self.spend(len(polynomial))
        return add(
            *(
                {tuple(factor for factor in monomial if factor[0] not in truths): coefficient}
                for monomial, coefficient in polynomial.items()
                if all(truths.get(atom, True) for atom, _ in monomial)
            )
        )

    def clear_denominators(self, polynomial: NormalForm) -> NormalForm:
        """A multiple of the polynomial that divides by no base and no sine."""
        while divisors := [
            (atom, -exponent)
            for monomial in polynomial
            for atom, exponent in monomial
            if exponent < 0 and self.atoms[atom].kind in ("base", "sin")
        ]:
            base, exponent = max(divisors)
            polynomial = self.multiply(polynomial, variable(base, -(-exponent // UNIT) * UNIT))
        return polynomial
