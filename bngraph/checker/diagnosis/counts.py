"""Counts, such as N*H*W - 1: the factors of a term that are no data."""

from typing import Any

import sympy

from bngraph.checker.diagnosis.basis import TermBasis
from bngraph.checker.diagnosis.vocabulary import Expanded, powers, terms


def count_fraction(basis: TermBasis, ratio: Any) -> tuple[Expanded, Expanded]:
    """The numerator and the denominator of a ratio of counts, in lowest terms."""
    spelled = ratio.xreplace({s: basis.bases[s] for s in ratio.free_symbols if s in basis.bases})
    above, below = sympy.fraction(sympy.cancel(spelled))
    return above, below


def count_text(basis: TermBasis, count: Expanded) -> str:
    ordered = sorted(terms(sympy.expand(count)), key=lambda term: term.could_extract_minus_sign())
    signed = (
        f" {'-' if term.could_extract_minus_sign() else '+'} {_product_text(basis, term)}"
        for term in ordered
    )
    return "".join(signed).removeprefix(" + ").strip()


def _product_text(basis: TermBasis, term: Expanded) -> str:
    axes, parts = basis.reference.axes, []
    for symbol, exponent in powers(term).items():
        node = basis.nodes[symbol]
        axis = min(node.attr) if node.op == "size" else None
        text = axis.upper() if axis else basis.reference.show(node)
        parts.append((axes.index(axis) if axis else -1, text + f"**{exponent}" * (exponent != 1)))
    number = abs(term.as_coeff_Mul()[0])
    return "*".join([str(number)] * (number != 1 or not parts) + [t for _, t in sorted(parts)])


def count_faults(basis: TermBasis, theirs: Any, ours: Any) -> list[str]:
    """How one term's coefficient differs from the right one."""
    above, below = count_fraction(basis, theirs / ours)
    number, rest = sympy.factor(above / below).as_independent(*basis.nodes, as_Add=False)
    faults = ["wrong sign"] if number < 0 else []
    if rest != 1:
        faults.append(f"wrong count: {_divisors(basis, theirs / number, ours)}")
    if abs(number) != 1:
        faults.append(f"wrong factor: it is {float(abs(number)):.10g} times what it should be")
    return faults


def _divisors(basis: TermBasis, theirs: Any, ours: Any) -> str:
    (own_top, own), (top, right) = count_fraction(basis, theirs), count_fraction(basis, ours)
    if own_top != top:
        above, below = count_fraction(basis, theirs / ours)
        if below == 1:
            return f"it has an extra factor {count_text(basis, above)}"
        return f"it is off by ({count_text(basis, above)}) / ({count_text(basis, below)})"
    did = "does not divide" if own == 1 else f"divides by {count_text(basis, own)}"
    should = "does not" if right == 1 else f"divides by {count_text(basis, right)}"
    return f"it {did} where the rule {should}"
