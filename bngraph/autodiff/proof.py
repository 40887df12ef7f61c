"""Has the prover check a simplification, which it knows nothing about.

Opened down to its inputs, a deep forward has too many terms. So the proof goes by three links:

1. the plain derivative equals its expansion, in which the identities are not yet used;
2. each identity holds, which the oracle has proved already;
3. that expansion, with the identities put in, equals the result.

The first and last hold whatever the forward's values are, so the prover need not look inside them.
"""

from collections.abc import Collection, Container, Sequence

from bngraph.autodiff.assembly import Assembly, product_of
from bngraph.autodiff.cost import FullSize
from bngraph.autodiff.expansion import Expansion
from bngraph.autodiff.polynomials import Budget, OverBudgetError
from bngraph.graph.node import Node, max_over, substitute, walk
from bngraph.prover import Prover
from bngraph.prover.domain import Sign, divisor_of, signs, vanishing_factors

_TERMS_TO_EXPAND, _TERMS_PER_QUESTION = 8_000, 60_000


def is_proved(
    results: Sequence[Node], plain: Sequence[Node], expansion: Expansion, full: FullSize
) -> bool:
    """`expansion` is the one that `results` came from."""
    literal = expansion.without_identities(Budget(_TERMS_TO_EXPAND))
    try:
        polynomials = [literal(node) for node in plain]
    except OverBudgetError:
        return False
    expanded = list(map(Assembly(full, literal, literal.atoms.totals), polynomials))
    with_identities = substitute(expanded, literal.identities)
    return all_equal([*plain, *with_identities], [*expanded, *results], literal.opaque())


def all_equal(lefts: Sequence[Node], rights: Sequence[Node], opaque: Collection[Node]) -> bool:
    """Whether each pair is proved equal, whatever the values in `opaque` are."""
    prover, scale = Prover(opaque, budget=_TERMS_PER_QUESTION), _harmless_divisors(lefts, opaque)
    pairs = zip(lefts, rights, strict=True)
    return all(prover.equal(left / scale, right / scale) for left, right in pairs)


def _harmless_divisors(roots: Sequence[Node], opaque: Container[Node]) -> Node:
    """The product of the divisors that the proof may take to be other than 0.

    A maximum is reached at least once. No condition depends on an opaque value, so two sides that
    are both defined where it is 0 are continuous there, and equal if they are equal nearby.
    """
    divisors = filter(None, map(divisor_of, walk(roots, stop=opaque)))
    factors = dict.fromkeys(factor for each in divisors for factor in vanishing_factors(each))
    known = signs(factors)
    return product_of(
        factor
        for factor in factors
        if known[factor] is Sign.POSITIVE
        or counts_maxima(factor)
        or (factor in opaque and not factor.boolean)
    )


def counts_maxima(node: Node) -> bool:
    if node.op != "sum" or node.args[0].op != "eq":
        return False
    value, largest = node.args[0].args
    return largest.op == "max" and largest is max_over(value, node.attr)
