"""What the grad rule and the forward decomposition have in common."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from bngraph.codegen.blocks import Arranger
from bngraph.codegen.conditions import Conditions, Modes
from bngraph.codegen.names import axis_word, listing
from bngraph.codegen.program import (
    ModeProgram,
    Variable,
    count_reads,
    filling,
    inline,
    load,
    loaded_name,
    merge,
)
from bngraph.codegen.wrapping import CPP_WIDTH
from bngraph.errors import OptionError
from bngraph.graph.node import ZERO, Node, walk
from bngraph.graph.patterns import Item, Pattern
from bngraph.targets.frame import pattern_of
from bngraph.targets.paddle.cases import CaseConditions, CppCase
from bngraph.targets.paddle.catalogue import listed_for
from bngraph.targets.paddle.equality import exact_tests
from bngraph.targets.paddle.geometry import CppGeometry
from bngraph.targets.paddle.numbers import number_codes
from bngraph.targets.paddle.positions import Holder, Positions
from bngraph.targets.paddle.printer import Argument, PirPrinter, PrimPrinter
from bngraph.targets.paddle.schema.attributes import INTEGERS, LISTS, is_number, no_attribute
from bngraph.targets.paddle.schema.entry import Parameter
from bngraph.targets.paddle.schema.operator import Meaning, Operator
from bngraph.targets.paddle.syntax import (
    LOGIC,
    Definitions,
    conditional,
    cpp_identifier,
    cpp_namer,
    declaration,
    enforcement,
    live_definitions,
    value_text,
)

PRINTERS = {printer.api: printer for printer in (PirPrinter, PrimPrinter)}


class CppBody:
    """One C++ function of an operator. `meanings` says what its tensor parameters hold.

    Its own modes are positions in `cases`, of which the default has one for each of the rule's.
    """

    def __init__(
        self,
        operator: Operator,
        api: str,
        parameters: Sequence[Parameter],
        meanings: Mapping[str, Meaning],
        pointers: Sequence[str] = (),
        cases: Sequence[CppCase] = (),
    ) -> None:
        self.operator, self.layer, self.entry = operator, operator.layer, operator.entry
        self.parameters, self.meanings = parameters, meanings
        self.cases = cases or [CppCase(mode) for mode in range(len(self.layer.traces))]
        self.listed = listed_for(self.layer.rule)
        public, theirs = cpp_namer(), [*(each.name for each in parameters), *pointers]
        public.claim(theirs)
        self.names = {name: public[name] for name in theirs}
        # A parameter may hide the primitive `scale`, as in Paddle's own rules; a local may not.
        self.namer = cpp_namer("scale")
        self.namer.taken |= public.taken
        # The options that no attribute gives, with the values that they are fixed at.
        self.constants: dict[str, str] = {}
        self.modes: list[ModeProgram] = []
        self._locals: dict[str, str] = {}
        # A name for each that C++ computes. None of the rule's names has a space.
        self._numbers: dict[str, str] = {}
        self._definitions = Definitions()
        self._anchor: Variable | None = None
        self.conditions = self._conditions()
        self.positions = Positions(
            self.layer, operator.attributes, self._holders(), self.names, self.namer
        )
        self.printer = PRINTERS[api](CppGeometry(self.positions, self._part_sizes, self.namer))
        if self._all_broadcast():
            self.printer.spanning = frozenset(self._broadcasting())
        self.arranger = Arranger(self.conditions, self.printer.code, conditional, CPP_WIDTH)

    def _conditions(self) -> Conditions:
        switches, floats = [], []
        for case in self.cases:
            setting = self.operator.attributes.setting(self.layer.settings[case.mode])
            switches.append({self.names[k]: v for k, v in {**setting, **case.given}.items()})
            floats.append({self._plain_number(k): v for k, v in case.floats.items()})
        conditions = CaseConditions(switches, floats)
        frozen = self._cases_in(self.layer.modes_reading_state())
        if conditions.is_compound(frozen):
            name = self.namer.fresh("use_running_stats")
            test = conditions.abbreviate(name, frozen)
            self._definitions[name] = [f"const bool {name} = {test};"]
        return conditions

    def _cases_in(self, modes: Modes) -> Modes:
        return frozenset(index for index, case in enumerate(self.cases) if case.mode in modes)

    def _plain_number(self, attribute: str) -> str:
        kind = next(each.type for each in self.parameters if each.name == attribute)
        return self.names[attribute] + ".to<double>()" * kind.startswith("Scalar")

    def _broadcasting(self) -> list[str]:
        """The required tensors that hold inputs which broadcast."""
        inputs = [Meaning("input", name) for name in self.layer.signature.broadcasting]
        held = (name for name, meaning in self.meanings.items() if meaning in inputs)
        return [self.names[name] for name in held if name not in self.entry.optional]

    def _all_broadcast(self) -> bool:
        inputs = self.layer.signature.inputs
        return len(self._broadcasting()) == len(inputs) and (
            len({each.pattern for each in inputs.values()}) == 1
        )

    @cached_property
    def _leading(self) -> str:
        """A tensor in the precision of the rule's results."""
        cotangents = [name for name, each in self.meanings.items() if each.kind == "cotangent"]
        inputs = [k for k, v in self.meanings.items() if v == Meaning("input", self.layer.leading)]
        required = (self.names[n] for n in (*cotangents, *inputs) if n not in self.entry.optional)
        masks = [Meaning("input", name) for name in self.layer.with_role("mask", "label")]
        reals = [name for name, each in self.meanings.items() if each not in masks]
        others = (self.names[name] for name in reals if name not in self.entry.optional)
        if found := next(required, None) or next(others, None):
            return found
        # With masks alone, the dtype is that of whichever cotangent is given.
        text = self.positions.reference.name
        for name in reversed(cotangents):
            text = conditional(self.names[name], f"{self.names[name]}.get()", text)
        self._definitions["given"] = [f"const Tensor& given = {text};"]
        return "given"

    def local(self, name: str) -> str:
        """The variable for one of the rule's names, which a parameter may have too."""
        if name not in self._locals:
            is_parameter = (
                cpp_identifier(name) in self.names.values() or name in self.layer.signature.inputs
            )
            self._locals[name] = self.namer.fresh(f"{name}_data" if is_parameter else name)
        return self._locals[name]

    def pattern(self, meaning: Meaning, node: Node) -> Pattern:
        signature = self.layer.signature
        if meaning.kind in ("input", "updated"):
            return signature.inputs[meaning.name].pattern
        return pattern_of(signature, node.axes)

    def _holders(self) -> list[Holder]:
        """The tensors whose shapes can be trusted; first, one that has the first input's."""
        holders, stretched, first = [], self._broadcasting(), self.layer.signature.first
        for name, meaning in self.meanings.items():
            nodes = [self.operator.node(meaning, mode) for mode in range(len(self.layer.traces))]
            patterns = {node and self.pattern(meaning, node) for node in nodes}
            is_statistic = meaning.kind == "value" and meaning.name not in self.layer.outputs
            if meaning.kind == "input" and meaning.name in self.layer.signature.broadcasting:
                continue
            if meaning.name in self.layer.forms and self.layer.forms[meaning.name].keepdims:
                continue
            if len(patterns) == 1 and (pattern := patterns.pop()) and not is_statistic:
                holders.append(Holder(self.names[name], pattern, name in self.entry.optional))
        if len(stretched) == len(self.layer.signature.broadcasting) > 0:
            self._definitions["together"] = [f"const Tensor together = {' + '.join(stretched)};"]
            pattern = self.layer.signature.inputs[self.layer.signature.broadcasting[0]].pattern
            holders.append(Holder("together", pattern, False))
        # Dropout leaves its mask empty in inference.
        holders.sort(key=lambda each: bool(self.listed and each.name == self.listed.byte_mask))
        holders.sort(key=lambda each: each.pattern != first.pattern or each.optional)
        if not holders or holders[0].pattern != first.pattern or holders[0].optional:
            raise OptionError(
                f"{self.entry.name} needs the shape of {first.name}, and the entry lists no "
                f"required tensor that has it: add {first.name} to its args"
            )
        return holders

    def _part_sizes(self, item: Item) -> list[str | None]:
        attributes, given = self.operator.attributes, self.layer.options.sizes
        unread = [each for each in attributes.unread if each.type in INTEGERS]
        sizes: dict[str, str] = {}
        for axis in sorted(
            item, key=lambda axis: (axis not in attributes.sizes, axis not in given)
        )[:-1]:
            if axis in attributes.sizes:
                sizes[axis] = self.names[attributes.sizes[axis]]
            elif axis in given and (axis in self.layer.given or not unread):
                sizes[axis] = self.constants[axis] = str(given[axis][0])
            else:
                raise no_attribute(f"axis size {axis}", axis, unread)
        modes = self._cases_in(self.layer.modes_splitting(item))
        if self.conditions.test(modes) or not modes:
            # A size need not divide its dimension in a mode that does not split it.
            for axis, size in sizes.items():
                sizes[axis] = self.namer[f"{axis_word(axis)} in use"]
                text = conditional(self.conditions.test(modes), size, "1") if modes else "1"
                self._definitions[sizes[axis]] = [f"const int64_t {sizes[axis]} = {text};"]
        return [sizes.get(axis) for axis in item]

    def _float(self, name: str) -> str:
        attributes, value = self.operator.attributes, self.layer.floats[name]
        if name in attributes.floats:
            return self.names[attributes.floats[name]]
        unread = list(filter(is_number, attributes.unread))
        if value is None or (unread and name not in self.layer.given):
            raise no_attribute(f"float {name}", name, unread)
        self.constants[name] = value_text(value)
        return self.constants[name]

    def add_mode(
        self,
        results: Mapping[str, Node],
        named: Mapping[str, Node],
        tensors: Mapping[Node, tuple[str, str]],
    ) -> None:
        """`tensors` has the parameter that holds each value, and the rule's name for the value."""
        trace = self.layer.traces[self.cases[len(self.modes)].mode]
        arguments = {n: (name, self._argument(tensor, n)) for n, (tensor, name) in tensors.items()}
        for name in self.operator.absent_parameters():
            constant = value_text(self.layer.signature.inputs[name].init or 0)
            arguments[trace.inputs[name]] = name, Argument(constant)
        labels = [trace.inputs[name] for name in self.layer.with_role("label")]
        exact = exact_tests([*results.values(), *named.values()], arguments, labels)
        results, named = ({k: exact[node] for k, node in each.items()} for each in (results, named))
        read = walk(results.values(), stop=arguments)
        floats = {}
        for name, node in (each for each in trace.floats.items() if each[1] in read):
            arguments[node] = name, Argument(self._float(name))
            theirs = self.operator.attributes.floats.get(name)
            floats[node] = self._plain_number(theirs) if theirs else self._float(name)
        computed = (node for node in read if node not in arguments)
        for node, code in number_codes(computed, floats).items():
            name = self._numbers.setdefault(code, f"number {len(self._numbers)}")
            arguments[node] = name, Argument(code)
        given, loads = {}, {}
        for node, (name, argument) in arguments.items():
            given[node] = self.local(name)
            loads[given[node]] = load(argument.text, node)
            self.printer.arguments[argument.text, node.axes] = argument
        sizes = [node for node in read if node.op == "size"]
        for node in sizes:
            given[node] = self.local(self._size_name(node, named, is_only=len(sizes) == 1))
            loads[given[node]] = node
        names = {self.local(k): node for k, node in named.items() if node.args or node in given}
        self.modes.append(ModeProgram(results, names, given, loads))

    def _size_name(self, size: Node, named: Mapping[str, Node], is_only: bool) -> str:
        if own := [name for name, node in named.items() if node is size]:
            return own[0]
        if is_only and not any("count" in values for values in self.operator.values):
            return "count"
        # None of the rule's names has a space.
        return " ".join(["count", *map(axis_word, self.positions.frame.sorted(size.attr))])

    def _argument(self, tensor: str, node: Node) -> Argument:
        meaning, optional = self.meanings[tensor], tensor in self.entry.optional
        is_cotangent, signature = meaning.kind == "cotangent", self.layer.signature
        absent = 0.0 if is_cotangent and tensor not in self.cases[0].given else None
        # In a higher order, what arrives for an input's gradient has that input's shape.
        is_stretched = (
            is_cotangent
            and bool(signature.broadcasting)
            and (optional or bool(self.listed and self.listed.shaped_like))
        )
        if meaning.kind == "input" and meaning.name in self.layer.with_role("param"):
            absent = self.layer.signature.inputs[meaning.name].init
        declared = (
            self.layer.signature.inputs.get(meaning.name) if meaning.kind == "input" else None
        )
        return Argument(
            self.names[tensor],
            self.pattern(meaning, node),
            optional,
            absent if optional else None,
            broadcasts=is_stretched or bool(declared and declared.broadcasts),
            is_label=bool(declared and declared.role == "label"),
            is_result=is_cotangent
            or (meaning.kind == "value" and meaning.name in self.layer.outputs),
            is_bytes=bool(self.listed and tensor == self.listed.byte_mask),
        )

    def merge(self, results_are_read: bool) -> list[Variable]:
        variables = merge(self.modes, self.namer, results_are_read)
        goals = {goal for mode in self.modes for goal in mode.results}
        others = [each for each in variables if each.name not in goals]
        self._anchor = next(filter(self._has_working_dtype, others), None)
        uses = count_reads(variables)
        brief = [e for e in others if e is not self._anchor and self._is_brief(e, uses[e.name])]
        variables = inline(variables, brief)
        self.printer.note_shapes(variables)
        return [each for each in variables if each is not self._anchor]

    def _has_working_dtype(self, variable: Variable) -> bool:
        """Whether it is just the leading tensor widened, in every mode."""
        texts = {self.printer.code(value) for value in variable.cases if loaded_name(value)}
        is_plain = texts == {self.printer.widened(self._leading)} and len(variable.cases) == 1
        return self.printer.widens and is_plain and variable.modes == self.conditions.all

    def _is_brief(self, variable: Variable, uses: int) -> bool:
        """A load or a constant whose name would add nothing."""
        value, *others = variable.cases
        if not others and filling(value) is ZERO:
            return True
        if others or not (name := loaded_name(value)):
            return False
        argument = self.printer.arguments[name, value.axes]
        if argument.pattern is None or self.printer.code(value) == name:
            return True
        is_named = not variable.name.endswith("_data") and variable.modes == self.conditions.all
        return uses == 1 and argument.absent is None and not is_named

    def declarations(self) -> list[str]:
        # Paddle's own rules take any list as an IntArray, and pass it on to each other.
        parameters = [
            replace(each, type="IntArray") if self.listed and each.type in LISTS else each
            for each in self.parameters
        ]
        return [
            declaration(each, self.names[each.name], each.name in self.entry.optional)
            for each in parameters
        ]

    def switch_checks(self) -> list[str]:
        lines = []
        for ours, (theirs, _) in self.operator.attributes.switches.items():
            values, name = self.layer.signature.switches[ours].values, self.names[theirs]
            if not isinstance(values[0], bool):
                message = f"{name} must be {listing(map(str, values), 'or')}."
                lines += enforcement(LOGIC.among(name, values), message)
        return lines

    def with_prologue(self, checks: list[str], body: list[str]) -> list[str]:
        """Adds the definitions that `body` uses."""
        precision = self.printer.precision(
            self._leading, self._anchor.name if self._anchor else None
        )
        definitions = self._definitions | precision | self.printer.geometry.definitions()
        prologue = [*checks, *live_definitions(definitions, body)]
        return [*prologue, *[""] * bool(prologue), *body]
