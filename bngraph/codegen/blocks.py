"""Nests assignments under the tests of modes and of wanted results, so that no work is wasted."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from bngraph.codegen.conditions import Conditions, Modes, group_modes
from bngraph.codegen.program import Need, Variable
from bngraph.graph.node import Axes, Node, walk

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
        return [item for chain in chains for item in self._choose(chain, scope)]

    def _choice(self, variable: Variable) -> Choice:
        """Modes whose values print the same become one alternative."""
        merged: dict[str, Modes] = {}
        for value, modes in variable.cases.items():
            text = self.show(value)
            merged[text] = merged.get(text, frozenset()) | modes
        merged.pop(variable.name, None)
        return {modes: [Statement(variable.name, text)] for text, modes in merged.items()}

    def per_mode(self, statements: Sequence[Statement]) -> Block:
        """One statement for each mode in turn."""
        return self._choose({modes: [each] for each, modes in group_modes(statements).items()})

    def _choose(self, choice: Choice, scope: Modes | None = None) -> Block:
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
        shared = _shared(variables)
        always: list[Variable] = []
        groups: list[list[Variable]] = []
        for each in shared:
            for_all = each.needs == {(mode, goal) for mode in each.modes for goal in wanted}
            read = [i for i, group in enumerate(groups) if any(v.name in each.reads for v in group)]
            later = (
                group for group in groups[max(read, default=0) :] if group[0].needs == each.needs
            )
            if not read and (for_all or not _is_large(each, full_size)):
                always.append(each)
            elif group := next(later, None):
                group.append(each)
            else:
                groups.append([each])
        block = self.by_mode(always)
        for group in groups:
            body = self.by_mode(group, group[0].modes)
            block.append(Branch([(self._needed(group[0].needs, wanted), body)]))
        private = [each for each in variables if each not in shared]
        return block, {
            g: self.by_mode([each for each in private if g in each.goals]) for g in wanted
        }

    def _needed(self, needs: set[Need], wanted: Mapping[str, str]) -> str:
        logic = self.conditions.logic
        modes = {goal: frozenset(m for m, each in needs if each == goal) for goal in wanted}
        return logic.any_of(
            logic.all_of([wanted[goal], self.conditions.test(modes[goal])])
            for goal in sorted(modes, key=lambda goal: -len(modes[goal]))
            if modes[goal]
        )


def _shared(variables: Sequence[Variable]) -> list[Variable]:
    """Those that serve several results, and their operands, which may serve one in each mode."""
    names: set[str] = set()
    for each in reversed(variables):
        if len(each.goals) > 1 or each.name in names:
            names.update([each.name, *each.reads])
    return [each for each in variables if each.name in names]


def _fits(choice: Choice, chain: Choice) -> bool:
    return all(modes == other or not modes & other for modes in choice for other in chain)


def _is_large(variable: Variable, full_size: Axes) -> bool:
    operands = (arg for node in walk(variable.cases) for arg in node.args)
    return any(operand.axes >= full_size for operand in operands)
