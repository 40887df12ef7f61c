"""What the grad rule and the forward decomposition have in common."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from bngraph.errors import OptionError
from bngraph.graph.node import Node, substitute, walk
from bngraph.graph.patterns import Item, Pattern
from bngraph.targets.blocks import Arranger
from bngraph.targets.conditions import Conditions
from bngraph.targets.frame import pattern_of
from bngraph.targets.names import axis_word, identifiers_in, listing
from bngraph.targets.paddle.attributes import INTEGERS, is_number, no_attribute
from bngraph.targets.paddle.entry import Parameter
from bngraph.targets.paddle.geometry import Geometry
from bngraph.targets.paddle.operator import Meaning, Operator
from bngraph.targets.paddle.positions import Definitions, Holder, Positions
from bngraph.targets.paddle.printer import Argument, PirPrinter, PrimPrinter
from bngraph.targets.paddle.syntax import (
    LOGIC,
    conditional,
    cpp_identifier,
    cpp_namer,
    declaration,
    enforcement,
    value_text,
)
from bngraph.targets.program import Mode, Variable, load, loaded_name, merge, variable_name
from bngraph.targets.wrapping import CPP_WIDTH

PRINTERS = {printer.api: printer for printer in (PirPrinter, PrimPrinter)}


class Body:
    """One C++ function of an operator. `meanings` says what its tensor parameters hold."""

    def __init__(
        self,
        operator: Operator,
        api: str,
        parameters: Sequence[Parameter],
        meanings: Mapping[str, Meaning],
        pointers: Sequence[str] = (),
    ) -> None:
        self.operator, self.layer, self.entry = operator, operator.layer, operator.entry
        self.parameters, self.meanings = parameters, meanings
        public = cpp_namer()
        own = [*(each.name for each in parameters), *pointers]
        public.claim(own)
        self.names = {name: public[name] for name in own}
        # A parameter may hide the primitive `scale`, as in Paddle's own rules; a local may not.
        self.namer = cpp_namer("scale")
        self.namer.taken |= public.taken
        self.constants: dict[str, str] = {}
        attributes, signature = operator.attributes, self.layer.signature
        self._switch_definitions = Definitions()
        settings = [
            {self.names[k]: v for k, v in attributes.setting(each).items()}
            for each in self.layer.settings
        ]
        self.conditions = Conditions(settings, LOGIC)
        if (modes := self.layer.modes_reading_state()) and self.conditions.is_compound(modes):
            name = self.namer.fresh("use_running_stats")
            self._switch_definitions[name] = [
                f"const bool {name} = {self.conditions.abbreviate(name, modes)};"
            ]
        self._part_definitions = Definitions()
        self.positions = Positions(
            signature,
            self.layer.options.layout,
            attributes,
            self._holders(),
            self.names,
            self.namer,
        )
        self.printer = PRINTERS[api](Geometry(self.positions, self._part_sizes, self.namer))
        self.arranger = Arranger(self.conditions, self.printer.code, conditional, CPP_WIDTH)
        self.modes: list[Mode] = []
        self._locals: dict[str, str] = {}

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
        holders, first = [], self.layer.signature.first
        for name, meaning in self.meanings.items():
            nodes = [self.operator.node(meaning, mode) for mode in range(len(self.layer.traces))]
            patterns = {node and self.pattern(meaning, node) for node in nodes}
            is_statistic = meaning.kind == "value" and meaning.name not in self.layer.outputs
            if len(patterns) == 1 and (pattern := patterns.pop()) and not is_statistic:
                holders.append(Holder(self.names[name], pattern, name in self.entry.optional))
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
        if self.conditions.test(modes := self.layer.modes_splitting(item)) or not modes:
            # A size need not divide its dimension in a mode that does not split it.
            for axis, size in sizes.items():
                sizes[axis] = self.namer[f"{axis_word(axis)} in use"]
                text = conditional(self.conditions.test(modes), size, "1") if modes else "1"
                self._part_definitions[sizes[axis]] = [f"const int64_t {sizes[axis]} = {text};"]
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
        trace, given, loads = self.layer.traces[len(self.modes)], {}, {}
        arguments = {
            node: (name, self._argument(tensor, node)) for node, (tensor, name) in tensors.items()
        }
        for name in self.operator.absent_parameters():
            arguments[trace.inputs[name]] = (
                name,
                Argument(None, absent=self.layer.signature.inputs[name].init),
            )
        read = walk(results.values(), stop=arguments)
        arguments |= {
            n: (name, Argument(self._float(name))) for name, n in trace.floats.items() if n in read
        }
        for node, (name, argument) in arguments.items():
            key = argument.text or name
            given[node] = self.local(name)
            loads[given[node]] = load(key, node)
            self.printer.arguments[key, node.axes] = argument
        sizes = [node for node in read if node.op == "size"]
        for node in sizes:
            words = "_".join(map(axis_word, self.positions.frame.sorted(node.attr)))
            names = (name for name, each in named.items() if each is node)
            given[node] = self.local(next(names, f"count {words}" if len(sizes) > 1 else "count"))
            loads[given[node]] = node
        names = {
            self.local(name): node for name, node in named.items() if node.args or node in given
        }
        self.modes.append(Mode(results, names, given, loads))

    def _argument(self, tensor: str, node: Node) -> Argument:
        meaning, optional = self.meanings[tensor], tensor in self.entry.optional
        absent = 0.0 if meaning.kind == "cotangent" else None
        if meaning.kind == "input" and meaning.name in self.layer.with_role("param"):
            absent = self.layer.signature.inputs[meaning.name].init
        return Argument(
            self.names[tensor], self.pattern(meaning, node), optional, absent if optional else None
        )

    def merge(self, results_are_read: bool) -> list[Variable]:
        variables = merge(self.modes, self.namer, results_are_read)
        goals = {goal for mode in self.modes for goal in mode.results}
        uses = Counter(
            variable_name(node)
            for each in variables
            for value in each.cases
            for node in [
                value,
                *(
                    arg
                    for parent in walk([value])
                    for arg in parent.args * (1 + (parent.op == "pow"))
                ),
            ]
        )
        inlined = {
            each.name: each
            for each in variables
            if uses[each.name] == 1 and each.name not in goals and self._is_brief(each)
        }
        variables = [each for each in variables if each.name not in inlined]
        for each in variables:
            leaves = [leaf for leaf in walk(each.cases) if variable_name(leaf) in inlined]
            values = {leaf: next(iter(inlined[variable_name(leaf) or ""].cases)) for leaf in leaves}
            each.cases = dict(zip(substitute(each.cases, values), each.cases.values(), strict=True))
        self.printer.note_shapes(variables)
        return variables

    def _is_brief(self, variable: Variable) -> bool:
        """A load whose name would add nothing."""
        value, *others = variable.cases
        if others or not (name := loaded_name(value)):
            return False
        argument = self.printer.arguments[name, value.axes]
        is_conditional = argument.optional and argument.absent is not None
        is_named = not variable.name.endswith("_data") and variable.modes == self.conditions.all
        return not is_conditional and not (is_named and argument.pattern)

    def declarations(self) -> list[str]:
        return [
            declaration(each, self.names[each.name], each.name in self.entry.optional)
            for each in self.parameters
        ]

    def switch_checks(self) -> list[str]:
        lines = []
        for ours, (theirs, _) in self.operator.attributes.switches.items():
            values, name = self.layer.signature.switches[ours].values, self.names[theirs]
            if not isinstance(values[0], bool):
                message = f"{name} must be {listing(map(str, values), 'or')}."
                lines += enforcement(LOGIC.among(name, values), message)
        return lines

    def with_prologue(self, checks: list[str], lines: Iterable[str]) -> list[str]:
        """Adds the definitions that `lines` use."""
        leading = next(
            (k for k, v in self.meanings.items() if v == Meaning("input", self.layer.leading)), None
        )
        leading = leading or next(k for k, v in self.meanings.items() if v.kind == "cotangent")
        tensor = self.names[leading] + ".get()" * (leading in self.entry.optional)
        definitions = {
            **self._switch_definitions,
            **self._part_definitions,
            **self.printer.definitions(tensor),
        }
        body, prologue = list(lines), list[str]()
        used = identifiers_in("\n".join(body))
        for name, definition in reversed(definitions.items()):
            if name in used:
                prologue[:0] = definition
                used |= identifiers_in("\n".join(line for line in definition if "//" not in line))
        head = [*checks, *prologue]
        return [*head, *[""] * bool(head), *body]
