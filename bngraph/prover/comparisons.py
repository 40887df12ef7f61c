"""Comparisons as boolean atoms, and the test for zero that reasons about their ties.

A value has two atoms, above and below a threshold. Equality is one minus both, so `>`, `>=`, `==`
and their negations cannot disagree.
"""

from fractions import Fraction

from bngraph.prover.functions import INFINITY, by_cases, infinite_part
from bngraph.prover.ring import (
    COMPARISONS,
    ONE,
    UNIT,
    Monomial,
    NormalForm,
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
    variable,
)


def is_positive(ring: Ring, operand: NormalForm) -> NormalForm:
    """1 where the operand is above zero, and 0 elsewhere."""
    return by_cases(ring, operand, lambda branch: _positive_branch(ring, branch))


def _positive_branch(ring: Ring, operand: NormalForm) -> NormalForm:
    if _is_never_negative(ring, scaled(operand, -1)):
        return {}
    if _is_never_negative(ring, operand) and any(
        coefficient > 0 and ring.is_positive(monomial) for monomial, coefficient in operand.items()
    ) and all(coefficient > 0 for coefficient in operand.values()):  # fmt: skip
        return ONE
    if (infinite := infinite_part(ring, operand)) and _is_otherwise_finite(ring, operand):
        return ONE if infinite > 0 else {}
    common = common_factor(operand)
    # A divisor that is no true factor is multiplied out only if that keeps the sign.
    content = tuple(f for f in common if f[1] > 0 or len(operand) == 1 or ring.is_positive((f,)))
    if not content:
        return _comparison(ring, operand)
    rest = ring.multiply(operand, {inverted(content): 1})
    above, below = is_positive(ring, rest), is_positive(ring, scaled(rest, -1))
    for factor in content:
        up, down = _signs_of_factor(ring, factor)
        above, below = (
            add(ring.multiply(above, up), ring.multiply(below, down)),
            add(ring.multiply(above, down), ring.multiply(below, up)),
        )
    return above


def _is_never_negative(ring: Ring, operand: NormalForm) -> bool:
    if all(c > 0 and ring.is_nonnegative(monomial) for monomial, c in operand.items()):
        return True
    for number in atoms_of(operand):
        atom, coefficient = ring.atoms[number], operand.get(((number, UNIT),), 0)
        if atom.kind == "max" and coefficient > 0:
            margin = subtract(variable(number), dict(atom.data[0]))
            if operand == scaled(margin, coefficient):
                return True
    return False


def _is_otherwise_finite(ring: Ring, operand: NormalForm) -> bool:
    """Only atoms made after infinity can hold it, and of those a sum or a maximum passes it on."""
    infinity = ring.find("special", INFINITY) or 0
    return all(
        monomial == ((infinity, UNIT),) or not any(_holds(ring, a, infinity) for a, _ in monomial)
        for monomial in operand
    )


def _holds(ring: Ring, number: int, wanted: int) -> bool:
    atom = ring.atoms[number]
    if number <= wanted or atom.boolean or atom.kind in ("free", "size", "special"):
        return number == wanted
    ring.spend(1)
    if atom.kind == "sum":
        members = [member for member, _, _ in atom.data]
    elif atom.kind == "exp":
        members = atoms_of([atom.data[0]])
    else:
        operands = {"base": (atom.data,), "max": atom.data[:1]}.get(atom.kind, atom.data)
        members = atoms_of(monomial for terms in operands for monomial, _ in terms)
    return any(_holds(ring, member, wanted) for member in members)


def _signs_of_factor(ring: Ring, factor: tuple[int, int]) -> tuple[NormalForm, NormalForm]:
    if ring.is_positive((factor,)):
        return ONE, {}
    number, exponent = factor
    atom = ring.atoms[number]
    if atom.kind == "base":
        above, below = (is_positive(ring, scaled(dict(atom.data), sign)) for sign in (1, -1))
    else:
        above, below = (_comparison(ring, scaled(variable(number), sign)) for sign in (1, -1))
    if atom.nonnegative or exponent % UNIT:
        return above, {}
    return (above, below) if exponent % (2 * UNIT) else (add(above, below), {})


def _comparison(ring: Ring, operand: NormalForm) -> NormalForm:
    leading = Fraction(operand[max(operand)])
    body = dict(scaled(operand, 1 / leading))
    threshold = -body.pop((), 0)
    kind = "above" if leading > 0 or not ring.ties else "below"
    test = variable(ring.atom(kind, (frozen(body), threshold), ring.axes(body), boolean=True))
    return test if leading > 0 or ring.ties else subtract(ONE, test)


def is_zero(ring: Ring, polynomial: NormalForm) -> bool:
    if any(ring.atoms[atom].kind in COMPARISONS for atom in atoms_of(polynomial)):
        return _is_zero_in_every_case(ring, polynomial, ())
    return not ring.clear_denominators(polynomial)


def _is_zero_in_every_case(
    ring: Ring, polynomial: NormalForm, zeros: tuple[NormalForm, ...]
) -> bool:
    """Every boolean is settled first: only then is each divisor that is left known not to be 0."""
    tests = [atom for atom in atoms_of(polynomial) if ring.atoms[atom].boolean]
    if not tests:
        if not ring.clear_denominators(polynomial):
            return True
        for zero in zeros:
            polynomial = _remainder(ring, polynomial, zero)
        return bool(zeros) and not ring.clear_denominators(polynomial)
    with ring.nested():
        return all(
            _is_zero_in_every_case(ring, ring.restrict(polynomial, truths), (*zeros, *tie))
            for truths, tie in _cases(ring, tests)
        )


def _cases(ring: Ring, tests: list[int]) -> list[tuple[dict[int, bool], list[NormalForm]]]:
    """The ways in which the last test and its kin can fall, each with what it makes zero."""
    last = ring.atoms[tests[-1]]
    if last.kind not in COMPARISONS:
        return [({tests[-1]: truth}, []) for truth in (True, False)]
    body = last.data[0]
    kin = {
        number: atom
        for number in tests
        if (atom := ring.atoms[number]).kind in COMPARISONS and atom.data[0] == body
    }
    ties = sorted({Fraction(atom.data[1]) for atom in kin.values()})
    between = [(low + high) / 2 for low, high in zip(ties, ties[1:], strict=False)]  # noqa: RUF007
    return [
        (
            {
                number: value > atom.data[1] if atom.kind == "above" else value < atom.data[1]
                for number, atom in kin.items()
            },
            [subtract(dict(body), constant(value))] if value in ties else [],
        )
        for value in (ties[-1] + 1, ties[0] - 1, *between, *ties)
    ]


def _remainder(ring: Ring, polynomial: NormalForm, zero: NormalForm) -> NormalForm:
    """Takes multiples of `zero` away, to remove an atom that just one of its terms holds."""
    nonzero = {atom for monomial in polynomial for atom, exponent in monomial if exponent < 0}
    nonzero.update(atom for atom in atoms_of(zero) if ring.atoms[atom].positive)

    def divides(lead: Monomial, pivot: int, monomial: Monomial) -> bool:
        own = dict(monomial)
        return all((a in nonzero and a != pivot) or own.get(a, 0) >= e for a, e in lead)

    for pivot in reversed(atoms_of(zero)):
        holders = [monomial for monomial in zero if pivot in dict(monomial)]
        lead = holders[0]
        if len(holders) > 1 or ring.atoms[pivot].kind == "base" or min(e for _, e in lead) < 0:
            continue
        while multiples := {
            merge(monomial, inverted(lead)): Fraction(coefficient) / zero[lead]
            for monomial, coefficient in polynomial.items()
            if divides(lead, pivot, monomial)
        }:
            reduced = subtract(polynomial, ring.multiply(multiples, zero))  # type: ignore[arg-type]
            if reduced == polynomial:
                break
            polynomial = reduced
        break
    return polynomial
