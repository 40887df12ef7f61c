"""Writes the composite grad rule."""

from collections.abc import Mapping

from bngraph.codegen.blocks import Block, Branch, Statement
from bngraph.codegen.names import ascii_identifier, ascii_text, listing, paragraph
from bngraph.codegen.printing import formula_lines, formulas_by_mode
from bngraph.codegen.program import Variable, filled, filling, loaded_name, variable, variable_name
from bngraph.errors import OptionError
from bngraph.graph.node import Node, walk
from bngraph.targets.paddle.body import CppBody
from bngraph.targets.paddle.plan import CppPlan, make_plans
from bngraph.targets.paddle.positions import Holder
from bngraph.targets.paddle.schema.entry import Parameter
from bngraph.targets.paddle.schema.operator import Operator
from bngraph.targets.paddle.syntax import (
    LOGIC,
    TEXT_WIDTH,
    comment,
    enforcement,
    function,
    render,
    value_text,
)

# With only these, and with small whole numbers, a half type gives the same as float32.
_EXACT = ("input", "where", "neg", "gt", "ge", "eq", "ne", "and", "or", "not")


class GradRule(CppBody):
    def __init__(self, operator: Operator, api: str) -> None:
        entry = operator.entry
        cases, self.plans = zip(*make_plans(operator), strict=True)
        super().__init__(operator, api, entry.arguments, operator.meanings, entry.outputs, cases)
        self.printer.widens = not self._is_exact()
        self.pointers = {name: self.names[k] for k, name in operator.gradients.items() if name}
        self.gradient_names = self.layer.backwards[0].names
        self.goals = {name: self.local(self.gradient_names[name]) for name in self.pointers}
        for case, plan in zip(self.cases, self.plans, strict=True):
            inputs = self.layer.traces[case.mode].inputs
            results = {g: filled(plan.gradients[k], inputs[k].axes) for k, g in self.goals.items()}
            tensors = {n: (k, self._name_of(n, case.mode, k)) for n, k in plan.tensors.items()}
            self.add_mode(results, plan.named, tensors)

    def _is_exact(self) -> bool:
        """Whether the rule has one dtype, and rounds nothing."""
        signature = self.layer.signature
        if len(signature.inputs) > 1 or signature.floats or self.layer.forms:
            return False
        nodes = (n for each in self.plans for n in walk(each.gradients.values(), each.tensors))
        held = {node for each in self.plans for node in each.tensors}
        return all(
            node in held or node.op in _EXACT or (node.op == "const" and node.attr in range(-8, 9))
            for node in nodes
        ) and all(
            e.kind == "cotangent" or e.name in (*signature.inputs, *self.layer.outputs)
            for e in self.meanings.values()
        )

    def _name_of(self, node: Node, mode: int, tensor: str) -> str:
        """The rule's name for a value. For state that stands in for a statistic, the latter's."""
        values = self.layer.cotangent_nodes(mode) | self.operator.values[mode]
        names = [name for name, each in values.items() if each is node]
        computed = {n for values in self.operator.values for n, each in values.items() if each.args}
        preferred = [name for name in names if name in computed]
        return [*preferred, *names, f"{tensor} data"][0]

    def lines(self) -> list[str]:
        checks = [*self.switch_checks(), *self._presence_checks()]
        body = self.with_prologue(checks, render(self._computation()))
        pointers = [f"Tensor* {self.names[name]}" for name in self.entry.outputs]
        definition = function("void", self.entry.name, [*self.declarations(), *pointers], body)
        return [*self._comment(), *definition]

    def _computation(self) -> Block:
        variables = {each.name: each for each in self.merge(results_are_read=False)}
        values, passed_on = {}, {e for e in self.goals.values() if _may_be_shared(e, variables)}
        for goal in self.goals.values():
            value, *others = variables[goal].cases
            values[goal] = variable(goal, value) if others or value.args else value
            if values[goal] is value:
                # Another variable holds it already.
                del variables[goal]
        wanted = {goal: self.pointers[name] for name, goal in self.goals.items()}
        full_size = frozenset(self.layer.signature.first.pattern.axes)
        block, own = self.arranger.by_goal(list(variables.values()), wanted, full_size)
        for name, goal in self.goals.items():
            tensor = self.operator.tensor_of(name)
            is_given = self.names[tensor] if tensor and tensor in self.entry.optional else ""
            body = [*own[goal], self._store(name, values[goal], goal in passed_on)]
            block.append(Branch([(LOGIC.all_of([wanted[goal], is_given]), body)]))
        return block

    def _store(self, name: str, value: Node, may_be_shared: bool) -> Statement:
        tensor, pattern = self.operator.tensor_of(name), self.layer.signature.inputs[name].pattern
        holder = self.names[tensor] if tensor else self._leading
        like = Holder(holder, pattern, tensor in self.entry.optional)
        model = like.name + ".get()" * like.optional if tensor else None
        shaped = self.printer.shaped(value, pattern, model)
        # `set_output` takes a tensor over, so one that is also something else is copied.
        is_shared = variable_name(value) != self.goals[name] and shaped == self.printer.code(value)
        # The older system renames it, so there it is copied if it is shared in any case.
        is_shared |= may_be_shared and self.printer.api == "prim"
        if self.layer.signature.inputs[name].broadcasts:
            if model is None:
                raise OptionError(f"the gradient of {name} needs its shape: add it to the args")
            shaped = self.printer.summed_to(shaped, model)
        is_narrow = not self.printer.widens and holder == self._leading
        result = shaped if is_narrow else self.printer.narrowed(shaped, like.member("dtype()"))
        store = "by_pass" if is_shared else "set_output"
        return Statement("", f"{store}<T>({result}, {self.pointers[name]})")

    def _presence_checks(self) -> list[str]:
        lines, data = [], self.layer.with_role("data", "mask", "label")
        for name in (name for name in self.entry.tensors if name in self.entry.optional):
            own = self.names[name]
            if name in self.operator.foreign_inputs():
                lines += enforcement(f"!{own}", f"This rule does not support {own}.")
            elif self.operator.inputs.get(name) in data:
                lines += enforcement(f"static_cast<bool>({own})", f"This rule needs {own}.")
        for each in self._required_defaults():
            own = self.names[each.name]
            lines += enforcement(f"{own} == -1", f"This rule needs {own} = -1.")
        return lines

    def _required_defaults(self) -> list[Parameter]:
        """With another `axis` than -1, an operator does not broadcast as NumPy does."""
        unread = self.operator.attributes.unread if self.layer.signature.broadcasting else []
        return [each for each in unread if (each.name, each.default) == ("axis", "-1")]

    def _comment(self) -> list[str]:
        first = self.layer.signature.first
        notes = [f'{ascii_identifier(first.name)} has the axes "{first.pattern}"']
        formulas = []
        for case, plan in zip(self.cases, self.plans, strict=True):
            names = {n: self._name_of(n, case.mode, k) for n, k in plan.tensors.items()}
            given = {node: ascii_identifier(name) for node, name in names.items()}
            formulas.append(self._formulas(plan, given, self.layer.traces[case.mode].floats))
            for node in walk(plan.gradients.values(), stop=given):
                if node in given and given[node] not in (tensor := self.names[plan.tensors[node]]):
                    notes.append(f"{tensor} holds {given[node]}")
        legend = paragraph(ascii_text(f"{'; '.join(dict.fromkeys(notes))}."), TEXT_WIDTH)
        modes = formulas_by_mode(formulas, self.conditions, TEXT_WIDTH)
        return comment([*legend, *modes], *self.caveats())

    def _formulas(
        self, plan: CppPlan, given: dict[Node, str], floats: Mapping[str, Node]
    ) -> list[str]:
        leaves = given | {node: ascii_identifier(name) for name, node in floats.items()}
        named = {ascii_identifier(name): node for name, node in plan.named.items()}
        results = {ascii_identifier(self.gradient_names[k]): v for k, v in plan.gradients.items()}
        return formula_lines(results, named, leaves, self.layer.signature.axes)

    def caveats(self) -> list[str]:
        """What a reader must know before relying on the rule. Call this after `lines`."""
        notes = []
        switches = {name: value_text(value) for name, value in self.layer.options.switches.items()}
        if fixed := [f"{name} = {value}" for name, value in (switches | self.constants).items()]:
            notes.append(f"Fixed at emission: {', '.join(fixed)}.")
        ignored = (e for e in self.operator.attributes.unread if e not in self._required_defaults())
        reasons = self.listed.idle if self.listed else {}
        names = [each.name for each in ignored]
        notes += [f"{self.names[name]} {reasons[name]}." for name in names if name in reasons]
        if unread := [self.names[name] for name in names if name not in reasons]:
            notes.append(
                f"The rule has nothing that matches {listing(unread)}, and assumes no effect."
            )
        if conditions := dict.fromkeys(each for plan in self.plans for each in plan.conditions):
            notes.append(f"Rewritten in the tensors at hand: {'; '.join(conditions)}.")
        return list(map(ascii_text, notes))


def _may_be_shared(name: str | None, variables: Mapping[str, Variable]) -> bool:
    """Whether a variable may hold an argument, or a tensor that another gradient is too."""
    if name is None or name not in variables or len(variables[name].goals) > 1:
        return name is not None
    values = (filling(each) or each for each in variables[name].cases)
    return any(
        loaded_name(each) or _may_be_shared(variable_name(each), variables) for each in values
    )
