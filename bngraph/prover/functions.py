"""Powers, exponentials and other smooth functions of a polynomial."""

import math
from collections.abc import Callable, Iterator
from fractions import Fraction

from bngraph.prover.ring import (
    ONE,
    UNIT,
    Monomial,
    NormalForm,
    Number,
    Pivot,
    Ring,
    add,
    atoms_of,
    common_factor,
    constant,
    frozen,
    inverted,
    merge,
    scaled,
    subtract,
    tidy,
    variable,
)

INFINITY = "inf"
_LARGEST_POWER = 64
_TRIAL_DIVISORS = 200
_MOST_TURNS = 4


def by_cases(
    ring: Ring, operand: NormalForm, function: Callable[[NormalForm], NormalForm]
) -> NormalForm:
    """Applies `function` to each branch of a piecewise operand, so that it sees no boolean."""
    test = next((atom for atom in reversed(atoms_of(operand)) if ring.atoms[atom].boolean), None)
    with ring.nested():
        if test is None:
            return function(operand)
        if_true = ring.restrict(ring.multiply(operand, variable(test)), {test: True})
        if_false = ring.restrict(operand, {test: False})
        branches = (by_cases(ring, branch, function) for branch in (if_true, if_false))
        return ring.select(variable(test), *branches)


def unknown(ring: Ring, name: str, *operands: NormalForm) -> NormalForm:
    """A function of which the prover knows only that equal operands give equal results."""
    axes = set[str]().union(*map(ring.axes, operands))
    return variable(ring.atom(name, tuple(map(frozen, operands)), axes))


def power(ring: Ring, operand: NormalForm, exponent: Fraction) -> NormalForm:
    if abs(exponent) > _LARGEST_POWER:
        return unknown(ring, "pow", operand, constant(exponent))
    if exponent.denominator == 1 and exponent >= 0:
        return ring.product([operand] * exponent.numerator)
    return by_cases(ring, operand, lambda branch: _partial_power(ring, branch, exponent))


def _partial_power(ring: Ring, operand: NormalForm, exponent: Fraction) -> NormalForm:
    if not operand and exponent > 0:
        return {}
    content = _content(ring, operand, whole=exponent.denominator == 1)
    powers = [own * exponent for own in (UNIT, *(own for _, own in content))]
    if not operand or any(each.denominator != 1 for each in powers):
        return unknown(ring, "pow", operand, constant(exponent))
    if content:
        rest = ring.multiply(operand, {inverted(content): 1})
        outside = ring.normal(tuple((atom, int(own * exponent)) for atom, own in content))
        return ring.multiply(outside, power(ring, rest, exponent))
    factor = Fraction(
        math.gcd(*(c.numerator for c in operand.values())),
        math.lcm(*(c.denominator for c in operand.values())),
    )
    primitive = scaled(operand, 1 / factor)
    if exponent.denominator == 1 and (
        primitive == {(): -1} or ring.find("base", frozen(scaled(primitive, -1))) is not None
    ):
        factor, primitive = -factor, scaled(primitive, -1)
    outside = _constant_power(ring, factor, exponent)
    if primitive == ONE:
        return outside
    return ring.multiply(outside, variable(_base(ring, primitive), int(exponent * UNIT)))


def _content(ring: Ring, operand: NormalForm, *, whole: bool) -> Monomial:
    """The factors that may leave a power. The root of a square is not its operand."""
    common = common_factor(operand)
    if whole:
        return common
    safe = tuple(
        (atom, exponent)
        for atom, exponent in common
        if ring.atoms[atom].nonnegative
        or (exponent % UNIT and all((atom, exponent) in monomial for monomial in operand))
    )
    lone = len(operand) == len(common) == 1 and min(operand.values()) > 0
    return common if lone and common[0][1] % (2 * UNIT) else safe


def _prime_powers(number: int) -> Iterator[tuple[int, int]]:
    """What is left after trial division counts as a prime, which loses no soundness."""
    for divisor in range(2, _TRIAL_DIVISORS):
        count = 0
        while number % divisor == 0:
            number, count = number // divisor, count + 1
        if count:
            yield divisor, count
        if number == 1:
            return
    root = math.isqrt(number)
    yield (root, 2) if root * root == number else (number, 1)


def _factors(number: Fraction) -> list[tuple[int, int]]:
    below = [(prime, -count) for prime, count in _prime_powers(number.denominator)]
    return [*_prime_powers(number.numerator), *below]


def _constant_power(ring: Ring, number: Fraction, exponent: Fraction) -> NormalForm:
    if exponent.denominator == 1:
        return constant(number**exponent.numerator)
    result = ONE
    for prime, count in _factors(number):
        whole, part = divmod(int(count * exponent * UNIT), UNIT)
        root = variable(_base(ring, constant(prime)), part) if part else ONE
        result = scaled(ring.multiply(result, root), Fraction(prime) ** whole)
    return result


def _base(ring: Ring, value: NormalForm) -> int:
    known = ring.find("base", frozen(value))
    if known is not None:
        return known
    plain = all(exponent % UNIT == 0 or ring.atoms[a].positive for m in value for a, exponent in m)
    nonnegative = plain and all(c > 0 and ring.is_nonnegative(m) for m, c in value.items())
    positive = nonnegative and any(all(ring.atoms[a].positive for a, _ in m) for m in value)
    axes = ring.axes(value)
    number = ring.atom("base", frozen(value), axes, nonnegative=nonnegative, positive=positive)
    for atom in reversed(atoms_of(value)):
        if len(ring.atoms[atom].axes) == len(axes) and (pivot := _pivot(ring, value, atom)):
            ring.pivots[number] = pivot
            break
    return number


def _pivot(ring: Ring, value: NormalForm, atom: int) -> Pivot | None:
    def only_term(degree: int) -> Monomial | None:
        terms = [monomial for monomial, own in degrees.items() if own == degree]
        if len(terms) == 1 and all(a == atom or ring.atoms[a].positive for a, _ in terms[0]):
            return terms[0]
        return None

    degrees = {monomial: dict(monomial).get(atom, 0) for monomial in value}
    degree = max(degrees.values())
    highest = only_term(degree)
    if highest is None or degree <= 0 or min(degrees.values()) < 0:
        return None
    return Pivot(atom, degree, highest, None if ring.atoms[atom].kind == "base" else only_term(0))


def infinite_part(ring: Ring, operand: NormalForm) -> Number:
    """The coefficient of infinity in a polynomial."""
    infinity = ring.find("special", INFINITY)
    return 0 if infinity is None else operand.get(((infinity, UNIT),), 0)


def exponential(ring: Ring, operand: NormalForm) -> NormalForm:
    def expand(branch: NormalForm) -> NormalForm:
        if infinite_part(ring, branch) < 0:
            return {}
        return ring.product(_exp_term(ring, *term) for term in frozen(branch))

    return by_cases(ring, operand, expand)


def _exp_term(ring: Ring, monomial: Monomial, coefficient: Number) -> NormalForm:
    if len(monomial) == 1 and monomial[0][1] == UNIT:
        atom = ring.atoms[monomial[0][0]]
        if atom.kind == "log":
            return power(ring, dict(atom.data[0]), Fraction(coefficient))
    magnitude = abs(Fraction(coefficient))
    fits = (coefficient * UNIT).denominator == 1 and magnitude <= _LARGEST_POWER
    step = 1 if fits else tidy(magnitude)
    number = ring.atom("exp", (monomial, step), ring.axes([monomial]), positive=True)
    return variable(number, int(Fraction(coefficient) / step * UNIT))


def sigmoid(ring: Ring, operand: NormalForm) -> NormalForm:
    return power(ring, add(ONE, exponential(ring, scaled(operand, -1))), Fraction(-1))


def odd(ring: Ring, name: str, operand: NormalForm) -> NormalForm:
    def signed(branch: NormalForm) -> NormalForm:
        if not branch:
            return {}
        sign = 1 if branch[max(branch)] > 0 else -1
        return scaled(unknown(ring, name, scaled(branch, sign)), sign)

    return by_cases(ring, operand, signed)


def sine_and_cosine(ring: Ring, operand: NormalForm) -> tuple[NormalForm, NormalForm]:
    """Short sums and small multiples of angles are taken apart, by the addition theorems."""

    def both(branch: NormalForm) -> tuple[NormalForm, NormalForm]:
        sine: NormalForm = {}
        cosine = ONE
        terms = [dict([term]) for term in frozen(branch)] if len(branch) <= 3 else [branch]
        for term in terms:
            leading = Fraction(term[max(term)])
            turns = abs(leading.numerator) if abs(leading.numerator) <= _MOST_TURNS else 1
            sign = 1 if leading > 0 else -1
            own_sine, own_cosine = ring.angle(scaled(term, Fraction(sign, turns)))
            own_sine = scaled(own_sine, sign)
            for _ in range(turns):
                sine, cosine = (
                    add(ring.multiply(sine, own_cosine), ring.multiply(cosine, own_sine)),
                    subtract(ring.multiply(cosine, own_cosine), ring.multiply(sine, own_sine)),
                )
        return sine, cosine

    return (
        by_cases(ring, operand, lambda branch: both(branch)[0]),
        by_cases(ring, operand, lambda branch: both(branch)[1]),
    )


def logarithm(ring: Ring, operand: NormalForm) -> NormalForm:
    def expand(branch: NormalForm) -> NormalForm:
        if not branch:
            return unknown(ring, "log of zero")
        content = tuple(f for f in common_factor(branch) if ring.atoms[f[0]].positive)
        rest = {merge(monomial, inverted(content)): c for monomial, c in branch.items()}
        factor = abs(Fraction(rest[max(rest)]))
        rest = scaled(rest, 1 / factor)
        return add(
            *(scaled(_log_atom(ring, atom), Fraction(own, UNIT)) for atom, own in content),
            *(scaled(unknown(ring, "log", constant(p)), count) for p, count in _factors(factor)),
            {} if rest == ONE else unknown(ring, "log", rest),
        )

    return by_cases(ring, operand, expand)


def _log_atom(ring: Ring, number: int) -> NormalForm:
    atom = ring.atoms[number]
    if atom.kind == "exp":
        return {atom.data[0]: atom.data[1]}
    if atom.kind == "base":
        return logarithm(ring, dict(atom.data))
    return unknown(ring, "log", variable(number))
