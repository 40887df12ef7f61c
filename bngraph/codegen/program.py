"""Merges the graphs of a rule's modes into one list of variables.

Each mode's named values become variables. An assignment that then reads the same in several modes
is made once, and so is any expression that several assignments share.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import networkx as nx

from bngraph.codegen.conditions import Modes
from bngraph.codegen.names import Namer
from bngraph.graph.formulas import as_mean
from bngraph.graph.node import Axes, Node, apply, input_node, rebuild, substitute, walk

# Something that a variable is needed for: a mode, and a result's name.
Need: TypeAlias = tuple[int, str]
Assignments: TypeAlias = dict[str, Node]

# Leaves are inputs whose names start with a mark that no identifier has.
_VARIABLE, _LOAD, _ONES = "$", "@", "#"
# An expression of more operations than this is split.
_LONGEST = 12


def variable(name: str, like: Node) -> Node:
    """What the emitted code holds under `name`, ready to compute with."""
    return input_node(_VARIABLE + name, like.axes, boolean=like.boolean)


def load(name: str, like: Node) -> Node:
    """An argument that must be brought into shape first."""
    return input_node(_LOAD + name, like.axes, boolean=like.boolean)


def filled(value: Node, axes: Axes) -> Node:
    """`value` as a number, repeated along those of `axes` that it lacks."""
    if value.axes == axes and not value.boolean and value.op != "const":
        return value
    return apply("maximum", value, input_node(_ONES, axes))


def _marked(node: Node, mark: str) -> str | None:
    return str(node.attr[1:]) if node.op == "input" and node.attr[0] == mark else None


def variable_name(node: Node) -> str | None:
    return _marked(node, _VARIABLE)


def loaded_name(node: Node) -> str | None:
    return _marked(node, _LOAD)


def filling(node: Node) -> Node | None:
    """The value that `filled` was given, if it made `node`."""
    return node.args[0] if node.args and _marked(node.args[-1], _ONES) == "" else None


@dataclass(frozen=True)
class ModeProgram:
    """One mode's work. The keys of `results` and `names` are identifiers.

    `given` has the variable that holds each value that need not be computed, and `loads` defines
    those of them that are not arguments themselves.
    """

    results: Mapping[str, Node]
    names: Mapping[str, Node]
    given: Mapping[Node, str]
    loads: Mapping[str, Node]


@dataclass(eq=False)
class Variable:
    name: str
    cases: dict[Node, Modes] = field(default_factory=dict)
    needs: set[Need] = field(default_factory=set)

    @property
    def modes(self) -> Modes:
        return frozenset(mode for mode, _ in self.needs)

    @property
    def goals(self) -> frozenset[str]:
        return frozenset(goal for _, goal in self.needs)

    @property
    def reads(self) -> list[str]:
        return [name for node in walk(self.cases) if (name := variable_name(node))]


def merge(
    modes: Sequence[ModeProgram], namer: Namer, results_are_read: bool = True
) -> list[Variable]:
    """The variables of all modes, operands first. Each result is in the one named after it.

    Unless `results_are_read`, no result is computed from another, so each can be left out.
    """
    private = () if results_are_read else {goal for mode in modes for goal in mode.results}
    attempt = namer.scope()
    variables = _link(modes, _share(_assignments(modes), attempt, private))
    if variables is None:
        # The modes compute the same names in opposite orders, so they cannot share those names.
        apart = [
            replace(mode, names={attempt.fresh(name): node for name, node in mode.names.items()})
            for mode in modes
        ]
        everything = {goal for mode in modes for goal in mode.results}
        variables = _link(apart, _share(_assignments(apart), attempt, everything)) or []
    namer.taken |= attempt.taken
    return variables


def _assignments(modes: Sequence[ModeProgram]) -> list[Assignments]:
    computed = Counter(
        name
        for mode in modes
        for name, node in mode.names.items()
        if node.args and node not in mode.given
    )
    return [_assign(mode, _labels(mode, computed)) for mode in modes]


def _labels(mode: ModeProgram, computed: Counter[str]) -> dict[Node, str]:
    """Where a value has two names, the one that more modes compute serves best to merge them."""
    labels: dict[Node, str] = {}
    holders = set(mode.given.values())
    for name in sorted(mode.names, key=lambda name: -computed[name]):
        node = mode.names[name]
        is_free = name not in holders or mode.given.get(node) == name
        if computed[name] and is_free and mode.results.get(name, node) is node:
            labels.setdefault(node, name)
    return labels


def _assign(mode: ModeProgram, labels: Mapping[Node, str]) -> Assignments:
    image: dict[Node, Node] = {}
    assigned = dict(mode.loads)
    for node in walk(mode.results.values(), stop=mode.given):
        if node in mode.given:
            image[node] = variable(mode.given[node], node)
        else:
            image[node] = rebuild(node, (image[arg] for arg in node.args))
        if node in labels and variable_name(image[node]) != labels[node]:
            assigned[labels[node]] = image[node]
            image[node] = variable(labels[node], node)
    for goal, result in mode.results.items():
        if variable_name(image[result]) != goal:
            assigned[goal] = image[result]
    return assigned


def _share(
    assigned: list[Assignments], namer: Namer, private: Collection[str]
) -> list[Assignments]:
    """Adds a variable for each expression that is used twice, or is too long to read."""
    distinct = list(dict.fromkeys(pair for each in assigned for pair in each.items()))
    meanings = Counter(name for name, _ in distinct)
    own_names = {
        v: name for name, v in reversed(distinct) if meanings[name] == 1 and name not in private
    }
    nodes = walk(value for _, value in distinct)
    uses = Counter([*(arg for node in nodes for arg in node.args), *(v for _, v in distinct)])
    image: dict[Node, Node] = {}
    weight: dict[Node, int] = {}
    shared: Assignments = {}

    def set_aside(node: Node) -> None:
        name = own_names.get(node) or namer.fresh(describe(image[node]))
        shared[name] = image[node]
        image[node], weight[node] = variable(name, node), 0

    for node in nodes:
        for arg in sorted(node.args, key=lambda arg: -weight[arg]):
            if sum(weight[each] for each in node.args) >= _LONGEST:
                set_aside(arg)
        image[node] = rebuild(node, (image[arg] for arg in node.args))
        weight[node] = sum(weight[arg] for arg in node.args) + bool(node.args)
        if uses[node] > 1 and _is_worth_a_name(node):
            set_aside(node)
    return [{name: image[value] for name, value in each.items()} | shared for each in assigned]


def _is_worth_a_name(node: Node) -> bool:
    """Short arithmetic on numbers, such as `1 - momentum`, reads better where it is used."""
    parts = walk([node])
    return bool(node.args or node.op == "position") and (
        len(parts) > 3 or any(part.axes for part in parts)
    )


def describe(node: Node) -> str:
    """A name for a value that the rule left unnamed."""
    parts = walk([node])
    words = [name.removesuffix("_data") for leaf in parts if (name := variable_name(leaf))]
    stem = "_".join(words) if len(words) <= 3 and sum(map(len, words)) <= 22 else ""
    if as_mean(node):
        return f"mean_{stem or 'term'}"
    if node.boolean:
        return "selected"
    if node.op == "position":
        return f"{node.attr}_position"
    if len(node.args) == 1 and node.op not in ("neg", "norm_root", "stop_gradient"):
        return f"{node.op}_{stem or 'term'}"
    if node.op == "sub" and len(words) == 2 and node.args[1].axes < node.args[0].axes:
        return "centered"
    if node.op == "where" and (kept := variable_name(node.args[1])):
        return f"selected_{kept.removesuffix('_data')}"
    if node.op == "mul" and len(words) == 2 and len(parts) == 3 and stem:
        return stem
    return "factor" if node.op in ("mul", "div", "pow") else "term"


def _link(modes: Sequence[ModeProgram], assigned: list[Assignments]) -> list[Variable] | None:
    """Notes what each assignment is needed for. `None` if no order suits every mode."""
    variables: dict[str, Variable] = {}
    for index, (mode, values) in enumerate(zip(modes, assigned, strict=True)):
        reads: nx.DiGraph[str] = nx.DiGraph()
        reads.add_nodes_from(values)
        for name, value in values.items():
            read = (variable_name(leaf) for leaf in walk([value]))
            reads.add_edges_from((name, other) for other in read if other and other in values)
        for goal in (goal for goal in mode.results if goal in values):
            for name in nx.dfs_postorder_nodes(reads, goal):
                each = variables.setdefault(name, Variable(name))
                each.cases[values[name]] = each.cases.get(values[name], frozenset()) | {index}
                each.needs.add((index, goal))
    order: nx.DiGraph[str] = nx.DiGraph()
    order.add_nodes_from(variables)
    order.add_edges_from(
        (r, name) for name, v in variables.items() for r in v.reads if r in variables
    )
    if not nx.is_directed_acyclic_graph(order):
        return None
    loads = [name for mode in modes for name in mode.loads]
    rank = {name: position for position, name in enumerate(dict.fromkeys([*loads, *variables]))}
    return [variables[name] for name in nx.lexicographical_topological_sort(order, rank.get)]


def count_reads(variables: Iterable[Variable]) -> Counter[str | None]:
    """How often each variable is read. The base of a power may be printed twice."""
    values = [value for each in variables for value in each.cases]
    parents = [node for value in values for node in walk([value])]
    operands = [arg for node in parents for arg in node.args * (2 if node.op == "pow" else 1)]
    return Counter(map(variable_name, (*values, *operands)))


def inline(variables: Sequence[Variable], chosen: Sequence[Variable]) -> list[Variable]:
    """Replaces the chosen variables, each of which is a single load, by their values."""
    values = {variable(each.name, value): value for each in chosen for value in each.cases}
    kept = [each for each in variables if each not in chosen]
    for each in kept:
        cases: dict[Node, Modes] = {}
        for value, modes in zip(substitute(each.cases, values), each.cases.values(), strict=True):
            cases[value] = cases.get(value, frozenset()) | modes
        each.cases = cases
    return kept
