"""Writes the composite grad rule."""

from collections.abc import Mapping
from dataclasses import dataclass

from bngraph.errors import OptionError
from bngraph.graph.node import ZERO, Node, substitution, walk
from bngraph.targets.blocks import Block, Branch, Statement
from bngraph.targets.layer import statistics_among
from bngraph.targets.names import ascii_identifier, ascii_text, listing, paragraph
from bngraph.targets.paddle.body import Body
from bngraph.targets.paddle.operator import Operator
from bngraph.targets.paddle.syntax import (
    LOGIC,
    TEXT_WIDTH,
    comment,
    enforcement,
    function,
    render,
    value_text,
)
from bngraph.targets.printing import formula_lines, formulas_by_mode
from bngraph.targets.program import Variable, filled, loaded_name, variable, variable_name
from bngraph.targets.rewriting import Rewritten, lacking, rewrite


@dataclass(frozen=True)
class _Plan:
    """One mode's gradients by input, its named values, and the tensors that it reads."""

    gradients: dict[str, Node]
    named: dict[str, Node]
    tensors: dict[Node, str]
    conditions: tuple[str, ...]


class GradRule(Body):
    def __init__(self, operator: Operator, api: str) -> None:
        entry = operator.entry
        self.plans = [_plan(operator, mode) for mode in range(len(operator.layer.traces))]
        super().__init__(operator, api, entry.arguments, operator.meanings, entry.outputs)
        self.pointers = {name: pointer for pointer, name in operator.gradients.items() if name}
        self.gradient_names = self.layer.backwards[0].names
        self.goals = {name: self.local(self.gradient_names[name]) for name in self.pointers}
        for mode, (trace, plan) in enumerate(zip(self.layer.traces, self.plans, strict=True)):
            results = {
                g: filled(plan.gradients[n], trace.inputs[n].axes) for n, g in self.goals.items()
            }
            tensors = {
                node: (tensor, self._name_of(node, mode)) for node, tensor in plan.tensors.items()
            }
            self.add_mode(results, plan.named, tensors)

    def _name_of(self, node: Node, mode: int) -> str:
        """The rule's name for a value. For state that stands in for a statistic, the latter's."""
        values = self.layer.cotangent_nodes(mode) | self.operator.values[mode]
        names = [name for name, each in values.items() if each is node]
        computed = {n for values in self.operator.values for n, each in values.items() if each.args}
        preferred = [name for name in names if name in computed]
        return [*preferred, *names, f"{self.plans[mode].tensors[node]} data"][0]

    def lines(self) -> list[str]:
        variables = self.merge(results_are_read=False)
        wanted = {goal: self.names[self.pointers[name]] for name, goal in self.goals.items()}
        results = {each.name: each for each in variables if each.name in wanted}
        direct = {goal for goal, each in results.items() if self._is_inlined(each)}
        full_size = frozenset(self.layer.signature.first.pattern.axes)
        shared, own = self.arranger.by_goal(
            [v for v in variables if v.name not in direct], wanted, full_size
        )
        stores: Block = []
        for name, goal in self.goals.items():
            value = next(iter(results[goal].cases))
            store = self._store(name, value if goal in direct else variable(goal, value))
            tensor = self.operator.tensor_of(name)
            present = self.names[tensor] if tensor and tensor in self.entry.optional else ""
            stores.append(Branch([(LOGIC.all_of([wanted[goal], present]), [*own[goal], store])]))
        checks = [*self.switch_checks(), *self._presence_checks()]
        body = self.with_prologue(checks, render([*shared, *stores]))
        pointers = [f"Tensor* {self.names[name]}" for name in self.entry.outputs]
        return [
            *self._comment(),
            *function("void", self.entry.name, [*self.declarations(), *pointers], body),
        ]

    def _is_inlined(self, result: Variable) -> bool:
        """A gradient that another variable already holds needs no name."""
        value, *others = result.cases
        return not others and not value.args

    def _store(self, name: str, value: Node) -> Statement:
        tensor, pattern = self.operator.tensor_of(name), self.layer.signature.inputs[name].pattern
        optional = tensor in self.entry.optional
        holder = self.names[tensor] if tensor else self.positions.reference.name
        shaped = self.printer.shaped(
            value, pattern, holder + ".get()" * optional if tensor else None
        )
        result = self.printer.narrowed(shaped, f"{holder}{'->' if optional else '.'}dtype()")
        # `set_output` takes a tensor over, so one that is also something else is copied.
        is_shared = loaded_name(value) or variable_name(value) not in self.goals.values()
        store = "by_pass" if is_shared and shaped == self.printer.code(value) else "set_output"
        return Statement("", f"{store}<T>({result}, {self.names[self.pointers[name]]})")

    def _presence_checks(self) -> list[str]:
        lines, data = [], self.layer.with_role("data", "mask")
        for name in (name for name in self.entry.tensors if name in self.entry.optional):
            own = self.names[name]
            if name in self.operator.foreign_inputs():
                lines += enforcement(f"!{own}", f"This rule does not support {own}.")
            elif self.operator.inputs.get(name) in data:
                lines += enforcement(f"static_cast<bool>({own})", f"This rule needs {own}.")
        return lines

    def _comment(self) -> list[str]:
        formulas, renamed = [], {}
        for mode, plan in enumerate(self.plans):
            given = {node: ascii_identifier(self._name_of(node, mode)) for node in plan.tensors}
            given |= {
                node: ascii_identifier(name)
                for name, node in self.layer.traces[mode].floats.items()
            }
            named = {ascii_identifier(name): node for name, node in plan.named.items()}
            results = {
                ascii_identifier(self.gradient_names[n]): plan.gradients[n] for n in self.goals
            }
            formulas.append(formula_lines(results, named, given, self.layer.signature.axes))
            read = walk(results.values(), stop=given)
            renamed |= {
                self.names[tensor]: given[node]
                for node, tensor in plan.tensors.items()
                if node in read
            }
        first = self.layer.signature.first
        notes = [f"{tensor} holds {name}" for tensor, name in renamed.items() if name not in tensor]
        notes = [
            f'{ascii_identifier(first.name)} has the axes "{ascii_text(str(first.pattern))}"',
            *notes,
        ]
        return comment(
            [
                *paragraph(f"{'; '.join(notes)}.", TEXT_WIDTH),
                *formulas_by_mode(formulas, self.conditions, TEXT_WIDTH),
            ],
            *self.caveats(),
        )

    def caveats(self) -> list[str]:
        """What a reader must know before relying on the rule. Call this after `lines`."""
        attributes, layer = self.operator.attributes, self.layer
        fixed = {name: value_text(value) for name, value in layer.options.switches.items()}
        constants = [f"{name} = {value}" for name, value in {**fixed, **self.constants}.items()]
        conditions = dict.fromkeys(each for plan in self.plans for each in plan.conditions)
        unread = [self.names[each.name] for each in attributes.unread]
        notes = [
            f"Fixed at emission: {', '.join(constants)}." if constants else "",
            f"The rule has nothing that matches {listing(unread)}, and assumes no effect."
            if unread
            else "",
            f"Rewritten in the tensors at hand: {'; '.join(conditions)}." if conditions else "",
        ]
        return [ascii_text(note) for note in notes if note]


def _plan(operator: Operator, mode: int) -> _Plan:
    layer, entry = operator.layer, operator.entry
    trace, derivative = layer.traces[mode], layer.backwards[mode]
    held = {
        name: node
        for name, each in operator.meanings.items()
        if (node := operator.node(each, mode))
    }
    # An output with no cotangent in the entry has no gradient.
    image = substitution(
        derivative.results.values(),
        {n: ZERO for n in trace.cotangents.values() if n not in held.values()},
    )
    wanted = list(dict.fromkeys(filter(None, operator.gradients.values())))
    roots = [image[derivative.results[name]] for name in wanted]
    named = {
        name: image.get(node, node) for name, node in layer.value_names(mode, derivative).items()
    }
    held = {name: node for name, node in held.items() if name not in entry.no_need_buffer}
    # A forward may leave a saved statistic unset in a mode that does not compute one.
    computed = statistics_among(trace.nodes) | set(trace.outputs.values())
    sure = {
        name: node
        for name, node in held.items()
        if operator.meanings[name].kind != "value" or node in computed
    }
    constants = [
        *trace.floats.values(),
        *(trace.inputs[name] for name in operator.absent_parameters()),
    ]
    found: Rewritten | None = None
    for tensors in (held,) if operator.saves_always else (sure, held):
        known = dict.fromkeys([*tensors.values(), *constants])
        if found := rewrite(roots, known, trace):
            holders = {node: name for name, node in reversed(tensors.items())}
            ordered = {node: holders[node] for node in tensors.values()}
            return _Plan(
                dict(zip(wanted, found.results, strict=True)), named, ordered, found.conditions
            )
    raise _lack(operator, mode, roots, known)


def _lack(
    operator: Operator, mode: int, roots: list[Node], known: Mapping[Node, None]
) -> OptionError:
    layer, entry = operator.layer, operator.entry
    inputs = [node.attr for node in lacking(roots, known)]
    values = {
        node: name
        for name, node in reversed(operator.values[mode].items())
        if node.args and node not in known
    }
    through = [
        values[node]
        for node in walk(roots, stop={*known, *values})
        if node in values and lacking([node], known)
    ]
    setting = ", ".join(f"{name}={value}" for name, value in layer.settings[mode].items())
    unmatched = [name for name in entry.tensors if name not in operator.meanings]
    advice = (
        f", or say what {unmatched[0]} holds with --bind {unmatched[0]}=NAME" if unmatched else ""
    )
    return OptionError(
        f"the backward of {layer.rule.name}{f' ({setting})' * bool(setting)} needs {listing(inputs)}"
        f"{f' (for {listing(through)})' if through else ''}, which the entry {entry.name} does not "
        f"give and which cannot be recovered from {listing(entry.tensors)}: add it to the entry's args{advice}"
    )
