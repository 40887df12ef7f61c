"""The cases that a C++ rule tells apart before it appends anything, and the tests for them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from bngraph.codegen.conditions import Clause, Conditions, Modes
from bngraph.graph.signature import Switches, SwitchValue
from bngraph.targets.paddle.syntax import LOGIC, value_text

_OTHER = ""


@dataclass(frozen=True)
class CppCase:
    """A mode, with the optional cotangents that are given, and the special values of floats.

    Names are the entry's. A float that has none of its special values has `None`.
    """

    mode: int
    given: Mapping[str, bool] = field(default_factory=dict)
    floats: Mapping[str, float | None] = field(default_factory=dict)


class CaseConditions(Conditions):
    """Each case has its switches and its floats, both under their C++ expressions."""

    def __init__(
        self, switches: Sequence[Switches], floats: Sequence[Mapping[str, float | None]]
    ) -> None:
        texts = [{name: _text(value) for name, value in each.items()} for each in floats]
        self._special = {name: dict.fromkeys(each[name] for each in texts) for name in texts[0]}
        settings = [{**one, **other} for one, other in zip(switches, texts, strict=True)]
        super().__init__(settings, replace(LOGIC, among=self._among))

    def _among(self, name: str, values: Sequence[SwitchValue]) -> str:
        if name not in self._special:
            return LOGIC.among(name, values)
        if _OTHER in values:
            return LOGIC.all_of(f"{name} != {e}" for e in self._special[name] if e not in values)
        return LOGIC.any_of(f"{name} == {each}" for each in values)

    def cover(self, modes: Modes, within: Modes) -> list[Clause]:
        """Without the values of a float that an earlier test has ruled out."""
        clauses = super().cover(modes, within)
        for clause in clauses:
            for name in (k for k in self._special if _OTHER not in clause.get(k, [_OTHER])):
                possible = {self.settings[mode][name] for mode in within}
                clause[name] = [each for each in clause[name] if each in possible]
        return clauses


def _text(value: float | None) -> str:
    if value is None:
        return _OTHER
    return "-" * (value < 0) + "INFINITY" if math.isinf(value) else value_text(value)
