"""Writes `<rule>_forward`."""

from collections.abc import Callable, Sequence

from bngraph.codegen.blocks import Block, Statement
from bngraph.codegen.names import listing
from bngraph.codegen.program import filled
from bngraph.support.code import Code
from bngraph.targets.python.body import Body, Saving, tuple_or_one
from bngraph.targets.python.module import Module
from bngraph.targets.python.printer import SizePrinter
from bngraph.targets.python.syntax import (
    dict_text,
    docstring,
    function,
    guarded,
    refusal,
    render,
    sections,
    tuple_text,
    value_text,
)


class Forward(Body):
    """Leaves the outputs in their variables, and the dictionary of `saving` in `saved`."""

    def __init__(self, module: Module, saving: Saving) -> None:
        self.saved = module.own("saved")
        module.own("result_dtype")
        super().__init__(module)
        self.dtypes, self._dtype_lines = self.result_dtypes()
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
        self.result = tuple_or_one([namer[k] for k in layer.outputs], layer.returns_tuple)

    def write(self, description: Sequence[str], ending: Sequence[str]) -> list[str]:
        states = set(self.old) & set(self.saving.inputs)
        kept = [
            (n, self.module.old_state(n) if n in states else n)
            for n in (*self.saving.inputs, *self.saving.options)
        ]
        keeping, stretching = [f"{self.saved} = {dict_text(kept)}"], self.broadcasting()
        head = [*keeping, *stretching] if stretching else []
        start = [*self._dtype_lines, *keeping * (not stretching)]
        rest = sections(self._checks(), [*start, *self.computation], self._results(), ending)
        lines = [*head, *self.prologue(rest), *rest]
        return function(self.module.forward_name, self.module.parameters(), description, lines)

    def write_in_place(self, store: Callable[[str, Code], str]) -> tuple[list[str], list[str]]:
        """For arrays that can be written: the rule's docstring, and the forward."""
        updates = self.updates(store)
        in_place = "State is updated in place." * bool(updates)
        summary = f"The result, and the keywords for {self.module.backward_name}."
        ending = [*updates, f"return {self.result}, {self.saved}"]
        return self.module.description(in_place), self.write(docstring(summary, in_place), ending)

    def _results(self) -> list[str]:
        block: Block = []
        modes = range(len(self.modes))
        for name in self.layer.outputs:
            block += self.finished(self.namer[name], name, self.dtypes[name])
        for name in dict.fromkeys(name for saved in self.saving.values for name in saved):
            entry = f'{self.saved}["{self.namer[name]}"]'
            block += self.arranger.per_mode([Statement(entry, self._saved(m, name)) for m in modes])
        return render(block)

    def _saved(self, mode: int, name: str) -> str:
        node, own = self.saving.values[mode].get(name), self.namer[name]
        if node is None or name in self.layer.outputs:
            return "None" if node is None else own
        return self.printer.shaped(self.array(own), self.pattern(node.axes))

    def updates(self, store: Callable[[str, Code], str]) -> list[str]:
        """`store` makes the statement that keeps a state's new value. All are checked first."""
        checks, lines, conditions = [], [], self.module.conditions
        for name in self.layer.with_role("state"):
            state, pattern = self.namer[name], self.layer.signature.inputs[name].pattern
            for reduced, modes in self.layer.update_modes(name).items():
                # A statistic of no elements must not reach the state.
                has_elements = f"{self.module.axes.count(reduced)} > 0" if reduced else ""
                is_given = f"{state} is not None" * self.layer.is_optional(name)
                test = conditions.logic.all_of([conditions.test(modes), has_elements, is_given])
                value = self.printer.shaped(self.array(self.new[state]), pattern)
                checks += guarded(test, [f'_check_state("{state}", {state})'])
                lines += guarded(test, [store(state, value)])
        return checks + lines

    def _checks(self) -> list[str]:
        switches = [
            line for name in self.layer.signature.switches for line in self._switch_check(name)
        ]
        return [*switches, *self._shape_checks(), *self._requirements(), *self._state_checks()]

    def _switch_check(self, name: str) -> list[str]:
        fixed, own = self.layer.options.switches.get(name), self.module.parameter(name)
        values = self.layer.signature.switches[name].values if fixed is None else (fixed,)
        if values == (True, False):
            return []
        message = f"{own} must be {listing(map(repr, values), 'or')}"
        reason = ", as this code was emitted for that mode alone" * (fixed is not None)
        return refusal(f"{own} not in {tuple_text(map(value_text, values))}", message + reason)

    def _shape_checks(self) -> list[str]:
        axes, inputs = self.module.axes, self.layer.signature.inputs
        return [
            f'_check_shape("{self.namer[name]}", {self.namer[name]}, {axes.shape(each.pattern)})'
            for name, each in list(inputs.items())[axes.checks_first_input :]
        ]

    def _requirements(self) -> list[str]:
        conditions, lines = self.module.conditions, []
        sizes = SizePrinter(self.module.axes)
        for requirement, modes in self.layer.requirements().items():
            if not requirement.condition.is_const(1):
                failure = self.module.failing(sizes.failure(requirement.condition))
                tests = [conditions.test(modes), failure]
                lines += refusal(conditions.logic.all_of(tests), requirement.message)
        return lines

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
