"""Short descriptions that tell some cases from others."""

from collections.abc import Container, Iterable, Sequence, Set
from typing import TypeVar

_Fact = TypeVar("_Fact")


def shortest_clauses(
    cases: Iterable[list[_Fact]], rivals: Sequence[Set[_Fact]], kept: Container[_Fact] = ()
) -> list[list[_Fact]]:
    """Lists of few facts, one of which holds of each case, and none of any rival."""
    clauses: list[list[_Fact]] = []
    for facts in cases:
        if not any(set(clause) <= set(facts) for clause in clauses):
            for fact in facts[::-1]:
                if fact not in kept and not any(set(facts) - {fact} <= rival for rival in rivals):
                    facts.remove(fact)
            clauses.append(facts)
    return clauses
