"""The bodies of the forward, the backward and the JVP."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from bngraph.autodiff import Derivative
from bngraph.graph.node import Axes, Node, walk
from bngraph.graph.patterns import Pattern
from bngraph.targets.blocks import Arranger, Block, Branch, Statement, alternatives
from bngraph.targets.frame import pattern_of
from bngraph.targets.names import identifiers_in, listing
from bngraph.targets.printing import Code, formula_lines, formulas_by_mode
from bngraph.targets.program import Mode, Variable, filled, load, merge
from bngraph.targets.python.module import Module
from bngraph.targets.python.printer import Argument, SizePrinter
from bngraph.targets.python.syntax import (
    TEXT_WIDTH,
    bare_tuple,
    conditional,
    dict_text,
    docstring,
    function,
    refusal,
    render,
    sections,
    tuple_text,
    value_text,
)


@dataclass(frozen=True)
class Saving:
    """What the forward hands to a derivative, as its keyword arguments. All are identifiers."""

    # For each mode, its saved outputs and statistics, under the rule's names.
    values: list[dict[str, Node]]
    inputs: list[str]
    statistics: list[str]
    options: list[str]


def plan_saving(module: Module, needed: Sequence[Sequence[Node]]) -> Saving:
    """`needed` has, for each mode, all that will be computed from what is saved."""
    layer, namer = module.layer, module.namer
    values = layer.choose_saved(needed)
    read = {*module.axes_arguments, *(namer[name] for name in layer.differentiable)}
    for trace, roots, saved in zip(layer.traces, needed, values, strict=True):
        stop = set(saved.values())
        leaves = set(walk(roots, stop)) - stop
        given = {**trace.inputs, **trace.floats}
        read |= {namer[name] for name, node in given.items() if node in leaves}
    return Saving(
        values,
        [name for name in module.inputs if name in read],
        [namer[name] for name in dict.fromkeys(name for saved in values for name in saved)],
        [name for name in module.defaults if name in read or name in module.static],
    )


class Body:
    """One function's variables, and the lines that compute them."""

    def __init__(self, module: Module) -> None:
        self.module, self.layer = module, module.layer
        self.dtype, self.leading = module.own("dtype"), module.namer[self.layer.leading]
        self.namer = module.namer.scope()
        self.printer = module.printer_type(module.axes, self.dtype, self.leading)
        self.printer.numbers.update(module.floats)
        self.arranger = Arranger(module.conditions, self.printer.code, conditional)
        self.modes: list[Mode] = []

    def pattern(self, axes: Axes) -> Pattern:
        return pattern_of(self.layer.signature, axes)

    def input_arguments(self, mode: int) -> dict[str, tuple[Node, Argument]]:
        nodes = self.layer.traces[mode].inputs
        return {
            self.namer[name]: (
                nodes[name],
                Argument(
                    each.pattern,
                    each.init if self.layer.is_optional(name) else None,
                    each.role == "state",
                ),
            )
            for name, each in self.layer.signature.inputs.items()
        }

    def add_mode(
        self,
        results: Mapping[str, Node],
        arguments: Mapping[str, tuple[Node, Argument]],
        derivative: Derivative | None = None,
        holders: Mapping[str, str] | None = None,
    ) -> None:
        """An argument is loaded into a variable of its own name, unless `holders` has another."""
        mode = len(self.modes)
        given = {node: self.namer[name] for name, node in self.layer.traces[mode].floats.items()}
        loads = {}
        for name, (node, argument) in arguments.items():
            given[node] = (holders or {}).get(name, name)
            loads[given[node]] = load(name, node)
            self.printer.arguments[name, node.axes] = argument
        named = self.layer.value_names(mode, derivative)
        names = {self.namer[name]: node for name, node in named.items() if node.op != "size"}
        self.modes.append(Mode(results, names, given, loads))

    def merge(self, results_are_read: bool = True) -> list[Variable]:
        variables = merge(self.modes, self.namer, results_are_read)
        self.printer.note_numbers(variables)
        for each in variables:
            if each.name in self.module.inputs:
                # Every mode has the inputs, so loading them needs no test.
                each.cases = dict.fromkeys(each.cases, self.module.conditions.all)
                each.needs |= {(m, goal) for m in self.module.conditions.all for goal in each.goals}
        return variables

    def by_mode(self, statements: Iterable[tuple[int, Statement]]) -> Block:
        """What to do with one result, which may have other axes in each mode."""
        choice = alternatives((frozenset([mode]), each) for mode, each in statements)
        return self.arranger.choose(choice)

    def output(self, name: str, node: Node, dtype: str) -> Statement:
        value = Code(name)
        value = self.printer.lift(value) if name in self.printer.numbers else value
        shaped = self.printer.shaped(value, self.pattern(node.axes))
        return Statement(name, self.printer.convert(shaped, dtype))

    def formulas(self) -> list[str]:
        axes = self.layer.signature.axes
        formulas = [formula_lines(m.results, m.names, m.given, axes) for m in self.modes]
        return formulas_by_mode(formulas, self.module.switch_conditions, TEXT_WIDTH)

    def prologue(self, lines: Sequence[str]) -> list[str]:
        """Defines those of the common variables that `lines` read."""
        module, used = self.module, identifiers_in("\n".join(lines))
        axes = module.own("axes")
        construction = f"_Axes({', '.join(module.axes_arguments)})"
        return [
            *(line for line in module.abbreviation if line.partition(" ")[0] in used),
            f"{axes} = {construction}" if axes in used else construction,
            *[f"{self.dtype} = _working_dtype({self.leading})"] * (self.dtype in used),
        ]


def tuple_or_one(names: Sequence[str], is_tuple: bool) -> str:
    return tuple_text(names) if is_tuple else names[0]


class Forward(Body):
    """Leaves the outputs in their variables, and the dictionary of `saving` in `saved`."""

    def __init__(self, module: Module, saving: Saving) -> None:
        self.saved, self.result_dtype = module.own("saved"), module.own("result_dtype")
        super().__init__(module)
        self.saving, layer, namer = saving, self.layer, self.namer
        states = [namer[name] for name in layer.with_role("state")]
        self.old = {name: namer.fresh(f"old_{name}") for name in states}
        self.new = {name: namer.fresh(f"new_{name}") for name in states}
        for mode, trace in enumerate(layer.traces):
            results = {namer[k]: filled(v, v.axes) for k, v in layer.output_nodes(mode).items()}
            results = {namer[k]: v for k, v in saving.values[mode].items()} | results
            for name, value in trace.updates.items():
                results[self.new[namer[name]]] = filled(value, trace.inputs[name].axes)
            self.add_mode(results, self.input_arguments(mode), holders=self.old)
        self.computation = render(self.arranger.by_mode(self.merge()))
        self.result = tuple_or_one([namer[k] for k in layer.outputs], layer.traces[0].returns_tuple)

    def write(self, description: Sequence[str], ending: Sequence[str]) -> list[str]:
        states = set(self.old) & set(self.saving.inputs)
        kept = [
            (n, self.module.old_state(n) if n in states else n)
            for n in (*self.saving.inputs, *self.saving.options)
        ]
        start = [f"{self.result_dtype} = {self.leading}.dtype", f"{self.saved} = {dict_text(kept)}"]
        rest = sections(self._checks(), [*start, *self.computation], self._results(), ending)
        lines = [*self.prologue(rest), *rest]
        return function(self.module.forward_name, self.module.parameters(), description, lines)

    def _results(self) -> list[str]:
        layer, namer, block = self.layer, self.namer, list[Statement | Branch]()
        modes = range(len(layer.traces))
        for name in layer.outputs:
            block += self.by_mode(
                (mode, self.output(namer[name], layer.output_nodes(mode)[name], self.result_dtype))
                for mode in modes
            )
        for name in dict.fromkeys(name for saved in self.saving.values for name in saved):
            entry = f'{self.saved}["{namer[name]}"]'
            block += self.by_mode(
                (mode, Statement(entry, self._saved(mode, name))) for mode in modes
            )
        return render(block)

    def _saved(self, mode: int, name: str) -> str:
        node, value = self.saving.values[mode].get(name), Code(self.namer[name])
        if node is None or name in self.layer.outputs:
            return "None" if node is None else value
        value = self.printer.lift(value) if value in self.printer.numbers else value
        return self.printer.shaped(value, self.pattern(node.axes))

    def updates(self) -> list[tuple[str, Code, str]]:
        """Each state, its new value, and the test for whether that is to be kept."""
        found = []
        for name in self.layer.with_role("state"):
            state, pattern = self.namer[name], self.layer.signature.inputs[name].pattern
            for reduced, modes in self.layer.update_modes(name).items():
                # A statistic of no elements must not reach the state.
                has_elements = f"{self.module.axes.count(reduced)} > 0" if reduced else ""
                tests = [self.module.conditions.test(modes), has_elements]
                tests += [f"{state} is not None"] * self.layer.is_optional(name)
                value = Code(self.new[state])
                value = self.printer.lift(value) if value in self.printer.numbers else value
                test = self.module.conditions.logic.all_of(tests)
                found.append((state, self.printer.shaped(value, pattern), test))
        return found

    def _checks(self) -> list[str]:
        layer, conditions = self.layer, self.module.conditions
        lines = []
        for name, switch in layer.signature.switches.items():
            fixed = layer.options.switches.get(name)
            values = [value_text(v) for v in (switch.values if fixed is None else [fixed])]
            if fixed is not None or switch.values != (True, False):
                message = f"{self.namer[name]} must be {listing(values, 'or')}".replace('"', "'")
                reason = ", as this code was emitted for that mode alone" * (fixed is not None)
                lines += refusal(
                    f"{self.namer[name]} not in {tuple_text(values)}", message + reason
                )
        for name, each in layer.signature.inputs.items():
            if name != layer.signature.first.name or self.module.axes.may_misfit:
                shape = self.module.axes.shape(each.pattern)
                lines.append(f'_check_shape("{self.namer[name]}", {self.namer[name]}, {shape})')
        sizes = SizePrinter(self.module.axes, self.dtype, self.leading)
        for requirement, modes in layer.requirements().items():
            if not requirement.condition.is_const(1):
                failure = sizes.failure(requirement.condition)
                lines += refusal(
                    conditions.logic.all_of([conditions.test(modes), failure]), requirement.message
                )
        return lines + self._state_checks()

    def _state_checks(self) -> list[str]:
        conditions, lines = self.module.conditions, []
        for (reader, modes), names in self.layer.state_readers().items():
            if absent := [f"{self.namer[n]} is None" for n in names if self.layer.is_optional(n)]:
                tests = [conditions.test(modes), conditions.logic.any_of(absent)]
                tests += [f"{self.namer[reader]} is not None"] if reader else []
                user = f"the update of {self.namer[reader]}" if reader else "this mode"
                message = f"{user} needs {listing(self.namer[name] for name in names)}"
                lines += refusal(conditions.logic.all_of(tests), message)
        return lines


class Linear(Body):
    """A function of what the forward saved, and of cotangents or tangents."""

    def __init__(self, module: Module, saving: Saving) -> None:
        super().__init__(module)
        self.saving = saving

    def saved_arguments(self, mode: int) -> dict[str, tuple[Node, Argument]]:
        inputs = self.input_arguments(mode)
        return {name: inputs[name] for name in self.saving.inputs} | {
            self.namer[name]: (node, Argument(self.pattern(node.axes)))
            for name, node in self.saving.values[mode].items()
        }

    def parameters(self, first: Sequence[str]) -> list[str]:
        saving = self.saving
        return [*first, *saving.inputs, *saving.statistics, *self.module.keywords(saving.options)]


class Backward(Linear):
    def __init__(
        self, module: Module, saving: Saving, gradients: Sequence[Mapping[str, Node]]
    ) -> None:
        self.inputs = module.own("inputs")
        super().__init__(module, saving)
        layer, namer = self.layer, self.namer
        self.goals = {name: namer[layer.backwards[0].names[name]] for name in layer.differentiable}
        self.cotangents = [namer[name] for name in layer.cotangents]
        # Of several cotangents, any may be left out.
        absent = 0 if len(self.cotangents) > 1 else None
        for mode, (trace, own) in enumerate(zip(layer.traces, gradients, strict=True)):
            results = {self.goals[k]: filled(own[k], trace.inputs[k].axes) for k in self.goals}
            cotangents = {
                namer[name]: (node, Argument(self.pattern(node.axes), absent))
                for name, node in layer.cotangent_nodes(mode).items()
            }
            self.add_mode(results, cotangents | self.saved_arguments(mode), layer.backwards[mode])

    def write(self, selector: str | None = None) -> list[str]:
        """`selector` names a parameter that says which gradients are wanted."""
        arrays = [self.namer[name] for name in self.goals]
        summary = f"The gradient{'s' * (len(arrays) > 1)} of {listing(arrays)}, as a tuple."
        usage = f"Call it as {self.module.backward_name}({', '.join(self.cotangents)}, **saved)."
        if any(map(self.layer.is_optional, self.goals)):
            usage += " An input that is None has the gradient None."
        parameters = self.parameters(self.cotangents)
        if selector:
            usage += f" {selector} says which gradients to compute; the others are None."
            parameters.append(f"{selector}={tuple_text(['True'] * len(arrays))}")
        computation = (
            self._selective(selector) if selector else render(self.arranger.by_mode(self.merge()))
        )
        gradients = tuple_text(map(self._gradient, self.goals))
        lines = [f"{self.inputs} = {bare_tuple(arrays)}", *computation]
        lines.append(f"return _like_inputs({gradients}, {self.inputs})")
        description = docstring(summary, usage, self.formulas())
        return function(
            self.module.backward_name, parameters, description, self.prologue(lines), lines
        )

    def _selective(self, selector: str) -> list[str]:
        wanted = {goal: self.namer.fresh(f"needs_{goal}") for goal in self.goals.values()}
        full_size = frozenset(self.layer.signature.first.pattern.axes)
        shared, own = self.arranger.by_goal(self.merge(results_are_read=False), wanted, full_size)
        branches: Block = [Branch([(wanted[goal], body)]) for goal, body in own.items()]
        unpacking = f"{bare_tuple(list(wanted.values()))} = {selector}"
        return sections(
            [unpacking, *render(shared)], [f"{' = '.join(wanted)} = None", *render(branches)]
        )

    def _gradient(self, name: str) -> str:
        goal = value = Code(self.goals[name])
        value = self.printer.lift(value) if goal in self.printer.numbers else value
        value = self.printer.ordered(value, self.layer.signature.inputs[name].pattern)
        return goal if value == goal else conditional(f"{goal} is None", "None", value)
