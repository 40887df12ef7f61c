"""A trace of code that launches kernels. It knows more about sizes than one of array code."""

from dataclasses import dataclass, field
from typing import Any, NoReturn, cast

import sympy

from bngraph.frontends.axes import Dim
from bngraph.frontends.kernels.conditions import Facts, follows, negated
from bngraph.frontends.traces import Circumstance, Site, Untraceable
from bngraph.frontends.tracing.layout import Stride
from bngraph.frontends.tracing.quotients import exact_ratio
from bngraph.frontends.tracing.session import ACTIVE, Session
from bngraph.frontends.tracing.sizes import size_symbol

# The first character of an axis that is none of the rule's, such as one with a row per program.
PARTS = "%"


@dataclass
class KernelSession(Session):
    on_card = True

    # What the launcher has found out about strides and about the card.
    facts: list[Any] = field(default_factory=list)
    # Those of them, and of the guards, that claims have been shown with.
    relied_on: set[Any] = field(default_factory=set)

    def proves(self, facts: Facts, claim: Any) -> bool:
        for known in dict.fromkeys([(), tuple(self.guards), (*self.guards, *self.facts)]):
            if follows((*known, *facts), claim):
                self.relied_on.update(known)
                return True
        return False

    def decides(self, facts: Facts, claim: Any) -> bool | None:
        if self.proves(facts, claim):
            return True
        return False if self.proves(facts, negated(claim)) else None

    def settled(self, relation: Any) -> bool | None:
        if (known := self.decides((), relation)) is not None:
            return known
        if all(symbol.name in self.hints for symbol in relation.free_symbols):
            return None
        # The usual call is taken to fail it; either answer is followed in some run.
        strided = relation.has(Stride)
        holds = self.ask(Circumstance(_words(relation), _words(~relation), strides=strided))
        self.facts.append(relation if holds else ~relation)
        return holds

    def with_known_values(self, expression: Any) -> Any:
        equations = (each.args for each in self.facts if isinstance(each, sympy.Eq))
        pairs = (pair for sides in equations for pair in (sides, sides[::-1]))
        known = {a: b for a, b in pairs if isinstance(a, Stride) and not b.has(Stride)}
        return expression.xreplace(known)

    def other_axes(self, length: Any) -> Dim:
        """One new axis for what is left of a length once the rule's axes are divided out."""
        own: list[str] = []
        for axis in (each for each in self.hints if each not in self.pinned):
            if (rest := exact_ratio(length, size_symbol(axis))) is not None:
                length, own = rest, [*own, axis]
        self.derived[name := f"{PARTS}{length}"] = length
        return (name, *own)


def _words(relation: Any) -> str:
    return f"{relation.lhs} {relation.rel_op} {relation.rhs}"


def active() -> KernelSession:
    return cast(KernelSession, ACTIVE.get())


def stop_at(site: Site | None, reason: str, *, suspect: bool = False) -> NoReturn:
    session = active()
    session.stopped = session.stopped or Untraceable(reason, site, suspect=suspect)
    raise session.stopped
