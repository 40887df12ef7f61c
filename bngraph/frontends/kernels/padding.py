"""What a term is worth on the lanes past an array's end, which a reduction takes in too."""

import math
from collections.abc import Collection
from typing import Any

import numpy as np
import sympy

from bngraph.frontends.kernels.conditions import Facts, compare
from bngraph.frontends.kernels.session import active
from bngraph.frontends.kernels.terms import (
    Fold,
    IndexTerm,
    Read,
    Unknown,
    content_of,
    free_iterators,
)
from bngraph.graph.evaluation import apply_numpy, evaluate
from bngraph.graph.node import Node
from bngraph.graph.primitives import REDUCTIONS
from bngraph.prover.domain import ROOTS, Sign, divisor_of, sign_of, signs

# A number, or the sign of one that is finite. NaN stands for all that may not be.
Worth = float | Sign
# The functions that some arguments leave undefined, with the sign that is safe, if any is.
_NOT_EVERYWHERE = {
    **dict.fromkeys((*ROOTS, "pow", "log1p"), Sign.NONNEGATIVE),
    "log": Sign.POSITIVE,
    **dict.fromkeys(("asin", "acos"), None),
}


def _sign(worth: Worth) -> Sign:
    if isinstance(worth, Sign):
        return worth
    return Sign.POSITIVE if worth > 0 else Sign.NONNEGATIVE if worth == 0 else Sign.UNKNOWN


def _is_finite(worth: Worth) -> bool:
    return isinstance(worth, Sign) or math.isfinite(worth)


def _is(worth: Worth, number: float) -> bool:
    return not isinstance(worth, Sign) and worth == number


def _either(first: Worth, second: Worth) -> Worth:
    if not isinstance(first, Sign) and _is(second, first):
        return first
    return (
        min(_sign(first), _sign(second)) if _is_finite(first) and _is_finite(second) else math.nan
    )


class Padding:
    """What does not depend on `variables` is computed for the real lanes too, and judged there."""

    def __init__(self, variables: Collection[Any]) -> None:
        self._variables = variables
        self._known: dict[tuple[Node, Facts], Worth] = {}

    def leaves_unchanged(self, fold: Fold, facts: Facts) -> bool:
        return _is(self._worth(fold.body, facts), REDUCTIONS[fold.op].identity)

    def _is_shared(self, term: Node) -> bool:
        return free_iterators(term).isdisjoint(self._variables)

    def _worth(self, term: Node, facts: Facts) -> Worth:
        if (term, facts) not in self._known:
            found = self._found(term, facts)
            is_judged = term.op != "input" or not isinstance(term.attr, Unknown)
            if found != found and is_judged and self._is_shared(term):
                found = Sign.UNKNOWN
            self._known[term, facts] = found
        return self._known[term, facts]

    def _found(self, term: Node, facts: Facts) -> Worth:
        session = active()
        match content_of(term):
            case IndexTerm(expression) if term.boolean:
                known = session.decides(facts, expression)
                return Sign.NONNEGATIVE if known is None else float(known)
            case IndexTerm(expression):
                positive = session.proves(facts, compare(sympy.Gt, expression, 0))
                return Sign.POSITIVE if positive else Sign.UNKNOWN
            case Read(array):
                return signs([array], session.positive)[array]
            case Unknown(is_finite=is_finite):
                return Sign.UNKNOWN if is_finite else math.nan
            case Fold(op, _, domain, body):
                each = self._worth(body, (*facts, *domain))
                if _is(each, REDUCTIONS[op].identity):
                    return each
                return min(_sign(each), Sign.NONNEGATIVE) if _is_finite(each) else math.nan
        if not term.args:
            return float(evaluate([term], {}, {})[0])
        if term.op == "where":
            test = self._worth(term.args[0], facts)
            if not isinstance(test, Sign) and test == test:
                return self._worth(term.args[1 if test else 2], facts)
            return _either(*(self._worth(arm, facts) for arm in term.args[1:]))
        return self._applied(term, [self._worth(each, facts) for each in term.args])

    def _applied(self, term: Node, operands: list[Worth]) -> Worth:
        if not any(isinstance(each, Sign) for each in operands):
            with np.errstate(all="ignore"):
                return float(apply_numpy(term.op, operands))
        if not all(map(_is_finite, operands)):
            return self._with_infinity(term, operands)
        for arg, worth in zip(term.args, operands, strict=True):
            divides = arg is divisor_of(term)
            if divides or (arg is term.args[0] and term.op in _NOT_EVERYWHERE):
                lowest = Sign.POSITIVE if divides else _NOT_EVERYWHERE[term.op]
                is_safe = (lowest and _sign(worth) >= lowest) or self._is_shared(arg)
                if not is_safe or (divides and _is(worth, 0)):
                    return math.nan
        zeros = [_is(each, 0) for each in operands]
        if (term.op in ("mul", "and") and any(zeros)) or (term.op == "div" and zeros[0]):
            return 0.0
        return sign_of(term, list(map(_sign, operands)))

    def _with_infinity(self, term: Node, operands: list[Worth]) -> Worth:
        """It stays what it is if every finite value of the others would leave it so."""
        examples = {
            Sign.POSITIVE: [1.0],
            Sign.NONNEGATIVE: [0.0, 1.0],
            Sign.UNKNOWN: [-1.0, 0.0, 1.0],
        }
        if term.op not in ("add", "sub", "mul", "div"):
            return math.nan
        choices = [examples[each] if isinstance(each, Sign) else [each] for each in operands]
        with np.errstate(all="ignore"):
            results = np.unique(apply_numpy(term.op, np.meshgrid(*choices)))
        return float(results[0]) if len(results) == 1 else math.nan
