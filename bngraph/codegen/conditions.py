"""Tests on a rule's switches that pick out a set of its modes."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

from bngraph.graph.signature import Switches, SwitchValue

# Positions in a list of settings.
Modes: TypeAlias = frozenset[int]
# A conjunction: for each switch that it names, the values that it allows.
Clause: TypeAlias = dict[str, list[SwitchValue]]
_Key = TypeVar("_Key")


def group_modes(keys: Iterable[_Key | None]) -> dict[_Key, Modes]:
    """The modes that have each key, given one key or `None` for each mode in turn."""
    groups: dict[_Key, Modes] = {}
    for mode, key in enumerate(keys):
        if key is not None:
            groups[key] = groups.get(key, frozenset()) | {mode}
    return groups


@dataclass(frozen=True)
class Logic:
    """How a language spells `and`, `or`, `not`, and a test for one of several values."""

    both: str
    either: str
    negation: str
    among: Callable[[str, Sequence[SwitchValue]], str]

    def all_of(self, tests: Iterable[str]) -> str:
        return self._join(tests, self.both, self.either)

    def any_of(self, tests: Iterable[str]) -> str:
        return self._join(tests, self.either, self.both)

    @staticmethod
    def _join(tests: Iterable[str], sign: str, other: str) -> str:
        listed = [test for test in tests if test]
        return sign.join(f"({t})" if len(listed) > 1 and other in t else t for t in listed)


class Conditions:
    """The keys of `settings` are the switches' names in the emitted code."""

    def __init__(self, settings: Sequence[Switches], logic: Logic) -> None:
        self.settings = [dict(setting) for setting in settings]
        self.logic = logic
        self.all = frozenset(range(len(settings)))

    def abbreviate(self, name: str, modes: Modes) -> str:
        """From now on `name` may stand for `modes`. Returns its definition."""
        definition = self.test(modes)
        for mode, setting in enumerate(self.settings):
            setting[name] = mode in modes
        return definition

    def is_compound(self, modes: Modes) -> bool:
        return sum(map(len, self.cover(modes, self.all))) > 1

    def test(self, modes: Modes, within: Modes | None = None) -> str:
        """True in `modes` and false in the rest of `within`. Empty if there is no rest."""
        clauses = self.cover(modes, self.all if within is None else within)
        return self.logic.any_of(
            self.logic.all_of(self._allows(name, values) for name, values in clause.items())
            for clause in clauses
        )

    def cover(self, modes: Modes, within: Modes) -> list[Clause]:
        clauses: list[Clause] = []
        for mode in sorted(modes):
            if not any(self._holds(clause, mode) for clause in clauses):
                clauses.append(self._widest(mode, within - modes))
        for clause in list(clauses):
            others = [other for other in clauses if other is not clause]
            if all(any(self._holds(other, mode) for other in others) for mode in modes):
                clauses = others
        return sorted(clauses, key=len)

    def _widest(self, mode: int, excluded: Modes) -> Clause:
        clause = {name: [value] for name, value in self.settings[mode].items()}
        for name in self.settings[mode]:
            values = list(dict.fromkeys(setting[name] for setting in self.settings))
            allowed = [
                value
                for value in values
                if not any(self._holds(clause | {name: [value]}, other) for other in excluded)
            ]
            if allowed == values:
                del clause[name]
            else:
                clause[name] = allowed
        return clause

    def _holds(self, clause: Clause, mode: int) -> bool:
        return all(self.settings[mode][name] in values for name, values in clause.items())

    def _allows(self, name: str, values: list[SwitchValue]) -> str:
        if all(isinstance(setting[name], bool) for setting in self.settings):
            return name if values[0] else f"{self.logic.negation}{name}"
        return self.logic.among(name, values)
