"""Nests assignments under the tests of modes and of wanted results, so that no work is wasted."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from bngraph.graph.node import Axes, Node, walk
from bngraph.targets.conditions import Conditions, Modes
from bngraph.targets.program import Need, Variable

Block: TypeAlias = "list[Statement | Branch]"


@dataclass(frozen=True)
class Statement:
    """`name = text`, or the text alone if there is no name."""

    name: str
    text: str


@dataclass
class Branch:
    """An `if` chain. The test of its last case is empty if that is an `else`."""

    cases: list[tuple[str, Block]]


# Alternatives of which each mode runs at most one.
Choice: TypeAlias = dict[Modes, list[Statement]]


def statements_in(block: Block) -> Iterator[Statement]:
    for item in block:
        if isinstance(item, Statement):
            yield item
        else:
            for _, body in item.cases:
                yield from statements_in(body)


class Arranger:
    """`conditional` joins a test and two expressions. It is used where that fits in `width`."""

    def __init__(
        self,
        conditions: Conditions,
        show: Callable[[Node], str],
        conditional: Callable[[str, str, str], str],
        width: int,
    ) -> None:
        self.conditions, self.show = conditions, show
        self.conditional, self.width = conditional, width

    def by_mode(self, variables: Sequence[Variable], scope: Modes | None = None) -> Block:
        """All of `variables`, with as few tests of the mode as their order allows."""
        scope = self.conditions.all if scope is None else scope
        pending = {each.name: self._choice(each) for each in variables}
        reads = {each.name: set(each.reads) for each in variables}
        chains: list[Choice] = []
        while pending:
            ready = [name for name in pending if reads[name].isdisjoint(pending)]
            fitting = [name for name in ready if chains and _fits(pending[name], chains[-1])]
            common = [name for name in ready if scope in pending[name]]
            if not fitting:
                chains.append({})
            for modes, body in pending.pop((fitting or common or ready)[0]).items():
                chains[-1].setdefault(modes, []).extend(body)
        return [item for chain in chains for item in self.choose(chain, scope)]

    def _choice(self, variable: Variable) -> Choice:
        return alternatives(
            (modes, Statement(variable.name, self.show(value)))
            for value, modes in variable.cases.items()
        )

    def choose(self, choice: Choice, scope: Modes | None = None) -> Block:
        remaining = self.conditions.all if scope is None else scope
        if remaining in choice:
            return list(choice[remaining])
        cases: list[tuple[str, Block]] = []
        # A test with no negation reads best first.
        for modes in sorted(choice, key=lambda modes: self._is_negative(modes, remaining)):
            cases.append((self.conditions.test(modes, remaining), list(choice[modes])))
            remaining -= modes
        match cases:
            case [(test, [Statement(name, first)]), ("", [Statement(other, second)])]:
                text = self.conditional(test, first, second)
                if name and name == other and len(f"{name} = {text}") <= self.width:
                    return [Statement(name, text)]
        return [Branch(cases)] if cases else []

    def _is_negative(self, modes: Modes, scope: Modes) -> bool:
        return self.conditions.test(modes, scope).startswith(self.conditions.logic.negation)

    def by_goal(
        self, variables: Sequence[Variable], wanted: Mapping[str, str], full_size: Axes
    ) -> tuple[Block, dict[str, Block]]:
        """The work that several results share, and each one's own. `wanted` has their tests."""
        own = {goal: [each for each in variables if each.goals == {goal}] for goal in wanted}
        shared = [each for each in variables if len(each.goals) > 1]
        guarded: dict[frozenset[Need], list[Variable]] = {}
        skippable: set[str] = set()
        for each in shared:
            for_all = each.needs == {(mode, goal) for mode in each.modes for goal in wanted}
            if skippable.intersection(each.reads) or (_is_large(each, full_size) and not for_all):
                skippable.add(each.name)
                guarded.setdefault(frozenset(each.needs), []).append(each)
        block = self.by_mode([each for each in shared if each.name not in skippable])
        block += self._guarded(guarded, wanted)
        return block, {goal: self.by_mode(listed) for goal, listed in own.items()}

    def _guarded(
        self, groups: Mapping[frozenset[Need], list[Variable]], wanted: Mapping[str, str]
    ) -> Block:
        logic, block = self.conditions.logic, list[Statement | Branch]()
        # An operand has every need of its readers, so larger sets of needs come first.
        for needs in sorted(groups, key=len, reverse=True):
            modes = {goal: frozenset(m for m, each in needs if each == goal) for goal in wanted}
            tests = [
                logic.all_of([wanted[goal], self.conditions.test(modes[goal])])
                for goal in sorted(modes, key=lambda goal: -len(modes[goal]))
                if modes[goal]
            ]
            body = self.by_mode(groups[needs], frozenset(mode for mode, _ in needs))
            block.append(Branch([(logic.any_of(tests), body)]))
        return block


def alternatives(statements: Iterable[tuple[Modes, Statement]]) -> Choice:
    """Modes whose statements read the same become one alternative."""
    merged: dict[Statement, Modes] = {}
    for modes, statement in statements:
        merged[statement] = merged.get(statement, frozenset()) | modes
    return {modes: [statement] for statement, modes in merged.items()}


def _fits(choice: Choice, chain: Choice) -> bool:
    return all(modes == other or not modes & other for modes in choice for other in chain)


def _is_large(variable: Variable, full_size: Axes) -> bool:
    operands = (arg for node in walk(variable.cases) for arg in node.args)
    return any(operand.axes >= full_size for operand in operands)
