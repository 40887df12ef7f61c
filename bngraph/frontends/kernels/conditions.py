"""Asks Z3 what follows about indices and sizes, which are sympy expressions everywhere else."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import sympy
import z3

from bngraph.frontends.tracing.quotients import Greatest, Least, PowerOfTwo, Quotient, Remainder

Facts = tuple[Any, ...]

# In steps of the solver rather than in seconds, so that a verdict does not depend on the machine.
_EFFORT = 400_000
_TRANSLATIONS: dict[Any, Callable[..., Any]] = {
    sympy.Add: z3.Sum, sympy.Mul: z3.Product, sympy.And: z3.And, sympy.Or: z3.Or,
    sympy.Not: z3.Not, sympy.ITE: z3.If, sympy.Eq: operator.eq, sympy.Ne: operator.ne,
    sympy.Lt: operator.lt, sympy.Le: operator.le, sympy.Gt: operator.gt, sympy.Ge: operator.ge,
    Least: lambda a, b: z3.If(a < b, a, b), Greatest: lambda a, b: z3.If(a > b, a, b),
}  # fmt: skip


@functools.lru_cache(maxsize=8192)
def _translated(expression: Any) -> tuple[Any, tuple[Any, ...]]:
    """With the constraints that define the unknowns in it. Anything strange is such an unknown."""
    if expression in (sympy.true, sympy.false):
        return z3.BoolVal(bool(expression)), ()
    if expression.is_Integer:
        return z3.IntVal(int(expression)), ()
    if expression.is_Pow and expression.exp.is_Integer and expression.exp > 0:
        base, defining = _translated(expression.base)
        return z3.Product([base] * int(expression.exp)), defining
    if expression.func is Remainder:
        top, bottom = expression.args
        return _translated(top - bottom * Quotient(top, bottom))
    own = (z3.Int if expression.is_integer else z3.Real)(sympy.srepr(expression))
    if expression.is_Symbol:
        lowest = 1 if expression.is_positive else 0 if expression.is_nonnegative else None
        return own, () if lowest is None else (own >= lowest,)
    if expression.func not in (*_TRANSLATIONS, Quotient, PowerOfTwo):
        return own, ()
    parts = list(map(_translated, expression.args))
    args, defining = [part[0] for part in parts], tuple(c for part in parts for c in part[1])
    if expression.func is Quotient:
        top, bottom = args
        between = z3.And(bottom * own <= top, top < bottom * own + bottom)
        return own, (*defining, z3.Implies(bottom > 0, between))
    if expression.func is PowerOfTwo:
        return own, (*defining, z3.Implies(args[0] > 0, z3.And(args[0] <= own, own < 2 * args[0])))
    return _TRANSLATIONS[expression.func](*args), defining


@functools.lru_cache(maxsize=16384)
def follows(facts: Facts, claim: Any) -> bool:
    """False also where Z3 cannot tell."""
    if claim == sympy.true or claim in facts:
        return True
    if isinstance(claim, sympy.And):
        return all(follows(facts, part) for part in claim.args)
    solver = z3.SimpleSolver()
    solver.set(rlimit=_EFFORT)
    for formula, defining in map(_translated, (*facts, negated(claim))):
        solver.add(formula, *defining)
    return bool(solver.check() == z3.unsat)


@functools.lru_cache(maxsize=16384)
def compare(relation: Any, left: Any, right: Any) -> Any:
    """sympy's own attempts to decide a relation are slow, and Z3 makes them needless."""
    difference = sympy.expand(left - right)
    return (
        relation(difference, 0) if difference.is_Number else relation(left, right, evaluate=False)
    )


@functools.lru_cache(maxsize=16384)
def negated(claim: Any) -> Any:
    return sympy.Not(claim)


def below(index: Any, length: Any) -> Any:
    return compare(sympy.Lt, index, length)


def equal(left: Any, right: Any) -> Any:
    return compare(sympy.Eq, left, right)
