"""What the emitted forward, backward and JVP have in common."""

from collections.abc import Mapping, Sequence

from bngraph.autodiff import Derivative
from bngraph.codegen.blocks import Arranger, Block, Statement
from bngraph.codegen.names import identifiers_in
from bngraph.codegen.printing import formula_lines, formulas_by_mode
from bngraph.codegen.program import ModeProgram, Variable, load, merge
from bngraph.codegen.wrapping import PYTHON_WIDTH
from bngraph.graph.node import Axes, Node
from bngraph.graph.patterns import Pattern
from bngraph.graph.signature import ResultForm
from bngraph.schedule.safeguards import overflow_made_visible, recentred
from bngraph.support.code import Code
from bngraph.targets.frame import pattern_of
from bngraph.targets.python.module import Module
from bngraph.targets.python.printer import ArrayArgument
from bngraph.targets.python.syntax import (
    INDENT,
    TEXT_WIDTH,
    bare_tuple,
    conditional,
    tuple_text,
    value_text,
)
from bngraph.targets.saving import Handoff


class Saving(Handoff):
    """The keyword arguments that the forward makes for a derivative. All are identifiers."""

    def __init__(self, module: Module, needed: Sequence[Sequence[Node]]) -> None:
        super().__init__(module.layer, needed)
        read = {module.namer[name] for name in (*module.layer.differentiable, *self.arguments)}
        read |= {*module.axes_arguments, *module.static}
        self.inputs = [name for name in module.inputs if name in read]
        self.statistics = [module.namer[name] for name in self.names]
        self.options = [name for name in module.defaults if name in read]


class Body:
    """One function's variables, and the lines that compute them."""

    def __init__(self, module: Module) -> None:
        self.module, self.layer = module, module.layer
        self.dtype, self.leading = module.own("dtype"), module.namer[self.layer.leading]
        self.namer = module.namer.scope()
        self.printer = module.printer_type(module.axes, self.dtype, self.leading)
        self.printer.numbers.update(module.floats)
        width = PYTHON_WIDTH - len(INDENT)
        self.arranger = Arranger(module.conditions, self.printer.code, conditional, width)
        self.modes: list[ModeProgram] = []
        self._as_written: list[ModeProgram] = []
        self._helpers: dict[tuple[str, int], str] = {}

    def pattern(self, axes: Axes) -> Pattern:
        return pattern_of(self.layer.signature, axes)

    def input_arguments(self, mode: int) -> dict[str, tuple[Node, ArrayArgument]]:
        arguments = {}
        for name, each in self.layer.signature.inputs.items():
            absent = each.init if self.layer.is_optional(name) else None
            argument = ArrayArgument(each.pattern, absent, is_state=each.role == "state")
            arguments[self.namer[name]] = self.layer.traces[mode].inputs[name], argument
        return arguments

    def add_mode(
        self,
        results: Mapping[str, Node],
        arguments: Mapping[str, tuple[Node, ArrayArgument]],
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
        self._as_written.append(ModeProgram(results, names, given, loads))
        self.modes.append(self._made_careful(self._as_written[-1]))

    def _made_careful(self, mode: ModeProgram) -> ModeProgram:
        guarded = overflow_made_visible([*mode.results.values(), *mode.names.values(), *mode.given])
        centred, differences = recentred(guarded.values())
        image = {node: centred[new] for node, new in guarded.items()}
        names = {name: image[node] for name, node in mode.names.items()}
        for number, node in enumerate(differences):
            for stem, value in (("rough", centred[node].args[0]), ("centered", centred[node])):
                if value not in names.values():
                    if (stem, number) not in self._helpers:
                        self._helpers[stem, number] = self.namer.fresh(stem)
                    names[self._helpers[stem, number]] = value
        return ModeProgram(
            {name: image[node] for name, node in mode.results.items()},
            names,
            {image[node]: name for node, name in mode.given.items()},
            mode.loads,
        )

    def broadcasting(self, more: Sequence[str] = ()) -> list[str]:
        """Stretches the inputs that broadcast, and `more` arrays with them."""
        names = [*(self.namer[name] for name in self.layer.signature.broadcasting), *more]
        return [f"{bare_tuple(names)} = _broadcast({', '.join(names)})"] * bool(names)

    def result_dtypes(self) -> tuple[dict[str, str], list[str]]:
        """The variable for each output's dtype, and the lines that define them."""
        variables, lines = {}, {}
        for name in self.layer.outputs:
            form = self.layer.forms.get(name, ResultForm())
            named = [*map(self.namer.__getitem__, form.inputs), *map(value_text, form.dtypes)]
            variables[name] = (
                self.namer[f"{name} dtype"] if named else self.module.own("result_dtype")
            )
            usual = f"{self.leading}.dtype"
            lines[variables[name]] = f"_promoted({', '.join([usual, *named])})" if named else usual
        return variables, [f"{variable} = {text}" for variable, text in lines.items()]

    def merge(self, results_are_read: bool = True) -> list[Variable]:
        variables = merge(self.modes, self.namer, results_are_read)
        self.printer.note_numbers(variables)
        for each in variables:
            if each.name in self.module.inputs:
                # Every mode has the inputs, so loading them needs no test.
                each.cases = dict.fromkeys(each.cases, self.module.conditions.all)
                each.needs |= {(m, goal) for m in self.module.conditions.all for goal in each.goals}
        return variables

    def array(self, name: str) -> Code:
        """A variable, as an array even if it may hold a plain number."""
        return self.printer.lift(Code(name)) if name in self.printer.numbers else Code(name)

    def finished(self, result: str, output: str, dtype: str) -> Block:
        """Gives a result its own shape, which may differ from mode to mode, and `dtype`."""
        patterns = [self.pattern(mode.results[result].axes) for mode in self.modes]
        shaped = [self.printer.shaped(self.array(result), pattern) for pattern in patterns]
        if self.layer.forms.get(output, ResultForm()).keepdims:
            kept = (self.module.axes.kept_shape(mode.results[result].axes) for mode in self.modes)
            shaped = [self.printer.method(self.array(result), "reshape", shape) for shape in kept]
        texts = [self.printer.convert(code, dtype) for code in shaped]
        return self.arranger.per_mode([Statement(result, text) for text in texts])

    def formulas(self) -> list[str]:
        axes = self.layer.signature.axes
        formulas = [formula_lines(m.results, m.names, m.given, axes) for m in self._as_written]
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
