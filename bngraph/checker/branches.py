"""Follows each way in which a function branches on sizes, so that a proof covers all sizes."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import sympy

from bngraph.checker.arrays import Handover
from bngraph.checker.calling import CallError
from bngraph.checker.candidates import Candidate
from bngraph.checker.proof import Proof, SizeBranch, prove_path
from bngraph.checker.reference import Reference
from bngraph.checker.samples import Recipe, draw, usual_sizes
from bngraph.frontends.axes import Sizes
from bngraph.frontends.traces import Traced, Untraceable
from bngraph.frontends.tracing.quotients import PowerOfTwo

_MOST_BRANCHES = 40
_FEW_ELEMENTS, _MOST_ELEMENTS = 20_000, 2_000_000


def first_trace(candidate: Candidate) -> Traced:
    """For all sizes if that can be done, or else at those that options fix."""
    reference = candidate.reference
    try:
        return candidate.trace(usual_sizes(reference), reference.short_axes)
    except Untraceable:
        if reference.fixed_sizes == reference.short_axes or reference.untraced:
            raise
    return candidate.trace(usual_sizes(reference), reference.fixed_sizes)


def prove(candidate: Candidate, traced: Traced) -> Proof:
    pinned = traced.pinned
    proof = prove_path(candidate.reference, traced)
    for name in proof.conditions:
        chosen = [axis for axis in pinned if axis not in candidate.reference.short_axes]
        proof.require(name, (f"{axis} == {pinned[axis]}" for axis in chosen))
    pending, explored = [traced.guards], set[tuple[Any, ...]]()
    for guards in pending:
        for position, guard in enumerate(guards):
            explored.add((*guards[:position], guard))
            if (path := (*guards[:position], ~guard)) not in explored:
                explored.add(path)
                pending += _explore(candidate, path, pinned, proof)
    return proof


def _explore(
    candidate: Candidate, path: Sequence[Any], pinned: Sizes, proof: Proof
) -> list[list[Any]]:
    """Proves the branch that `path` leads to, and returns the guards met on the way."""
    reference, names = candidate.reference, list(proof.conditions)
    if len(proof.branches) >= _MOST_BRANCHES:
        proof.give_up(names, f"the function has more than {_MOST_BRANCHES} branches on sizes")
        return []
    sizes, ones = _sizes_for(path, reference), _forced_to_one(path[-1])
    allowed = sizes is not None and reference.allows(sizes)
    if sizes is not None and ones and not allowed:
        return []
    other = _prove_at(candidate, sizes, {**pinned, **ones}) if sizes and allowed else None
    # A real run at great sizes is slow, and is worth it only where the proof fails.
    limit = _MOST_ELEMENTS if other is None or other.obstacles else _FEW_ELEMENTS
    runnable = sizes is not None and math.prod(sizes.values()) <= limit
    if sizes is None or other is None or (runnable and _refuses(candidate, sizes)):
        for name in names:
            proof.require(name, [guard_text(~path[-1])])
        return []
    general = None if ones else other.traced
    proof.branches.append(SizeBranch(guard_text(path[-1]), sizes if runnable else None, general))
    proof.overwritten += other.overwritten
    if runnable:
        stopped = [e.circumstances for e in proof.departures if e.traced is None and not e.sizes]
        unproved = [
            each
            for each in other.departures
            if not each.is_proved and (each.traced or each.circumstances not in stopped)
        ]
        proof.departures += [
            each._replace(sizes=sizes, traced=None if ones else each.traced) for each in unproved
        ]
    is_forwards = any(~guard in reference.guards for guard in path)
    for name in names:
        if name in other.conditions:
            proof.require(name, other.conditions[name])
        elif is_forwards or (runnable and (ones or isinstance(path[-1], sympy.Eq))):
            proof.require(name, [guard_text(~path[-1])])
        else:
            proof.give_up([name], f"where {guard_text(path[-1])}: {other.obstacles[name]}")
    if other.traced is None:
        return []
    # An axis of length one is gone from the trace, and its guards with it.
    met = other.traced.guards
    return [[*path, *(guard for guard in met if guard not in path)] if ones else list(met)]


def _prove_at(candidate: Candidate, sizes: Sizes, pinned: Sizes) -> Proof:
    try:
        return prove_path(candidate.reference, candidate.trace(sizes, pinned))
    except Untraceable as stop:
        return Proof(obstacles=dict.fromkeys(candidate.returns, str(stop)))


def _forced_to_one(guard: Any) -> dict[str, int]:
    """The axes of a guard such as `n * h == 1` or `n < 2`."""
    product, bound = guard.lhs, guard.rhs
    plain = product == sympy.Mul(*product.free_symbols)
    forced = plain and (guard.rel_op, bound) in (("==", 1), ("<=", 1), ("<", 2))
    return {symbol.name: 1 for symbol in product.free_symbols} if forced else {}


def _refuses(candidate: Candidate, sizes: Sizes) -> bool:
    try:
        candidate.run(draw(candidate.reference, sizes, Recipe()), Handover())
    except CallError:
        return True
    return False


def guard_holds(guard: Any, sizes: Sizes) -> bool:
    return bool(guard.xreplace({s: sympy.Integer(sizes[s.name]) for s in guard.free_symbols}))


def guard_text(guard: Any) -> str:
    guard = guard.reversed if guard.lhs.is_number else guard
    return f"{guard.lhs} {guard.rel_op} {guard.rhs}"


def _sizes_for(path: Sequence[Any], reference: Reference) -> Sizes | None:
    """Sizes that take `path`, if possible such as the forward allows."""
    usual = usual_sizes(reference)
    numbers = {abs(int(number)) for guard in path for number in guard.atoms(sympy.Number)}
    near = sorted({length for n in numbers for length in (n - 1, n, n + 1) if length > 0})
    near += [n // 2 + 1 for n in numbers if any(guard.has(PowerOfTwo) for guard in path)]
    axes = sorted({symbol.name for guard in path for symbol in guard.free_symbols})
    choices = [dict.fromkeys([usual[a], 2, 1, *near, *map(usual.__getitem__, axes)]) for a in axes]
    tried = sorted(itertools.islice(itertools.product(*choices), 5000), key=_oddness)
    candidates = ({**usual, **dict(zip(axes, lengths, strict=True))} for lengths in tried)
    fitting = (s for s in candidates if all(guard_holds(guard, s) for guard in reversed(path)))
    found = list(itertools.islice(fitting, 8))
    others = [axis for axis in usual if axis not in (*axes, *reference.fixed_sizes)]
    short = dict.fromkeys(others, 1) | dict.fromkeys([*others[:1], *others[-1:]], 2)
    found[:0] = [each | short for each in found if math.prod(each.values()) > _FEW_ELEMENTS]
    return next(filter(reference.allows, found), found[0] if found else None)


def _oddness(lengths: tuple[int, ...]) -> int:
    """Short axes are quick, but one of length 1 hides mistakes."""
    return math.prod(3 if length == 1 else length for length in lengths)
