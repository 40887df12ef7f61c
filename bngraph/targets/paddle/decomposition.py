"""Writes the forward of a generated operator in primitives."""

from bngraph.codegen.blocks import Block, Statement
from bngraph.codegen.program import filled, variable
from bngraph.errors import OptionError
from bngraph.graph.node import Node, apply, size
from bngraph.graph.signature import ResultForm
from bngraph.targets.layer import reduced_axes
from bngraph.targets.paddle.body import CppBody
from bngraph.targets.paddle.schema.entry import ForwardEntry
from bngraph.targets.paddle.schema.operator import Meaning, Operator
from bngraph.targets.paddle.syntax import comment, conditional, function, render


class Decomposition(CppBody):
    def __init__(self, operator: Operator, forward: ForwardEntry, api: str) -> None:
        meanings = {theirs: Meaning("input", ours) for theirs, ours in operator.inputs.items()}
        super().__init__(operator, api, forward.parameters, meanings)
        self.forward = forward
        self.results = {
            name: meaning for name in forward.results if (meaning := operator.meaning(name))
        }
        self.goals = {
            name: self.local(f"new {each.name}" if each.kind == "updated" else each.name)
            for name, each in self.results.items()
        }
        for mode, trace in enumerate(self.layer.traces):
            values = {
                self.goals[name]: self._value(each, mode) for name, each in self.results.items()
            }
            tensors = {
                trace.inputs[ours]: (theirs, ours) for theirs, ours in operator.inputs.items()
            }
            self.add_mode(
                {k: v for k, v in values.items() if v}, self.layer.value_names(mode), tensors
            )

    def _value(self, meaning: Meaning, mode: int) -> Node | None:
        node = self.operator.node(meaning, mode)
        if node and meaning.kind == "updated":
            old = self.layer.traces[mode].inputs[meaning.name]
            # A statistic of no elements must not reach the state.
            return filled(
                apply("where", apply("gt", size(reduced_axes(node)), 0), node, old), old.axes
            )
        return filled(node, node.axes) if node and meaning.name in self.layer.outputs else node

    def lines(self) -> list[str]:
        block: Block = self.arranger.by_mode(self.merge(results_are_read=True))
        returned = []
        for name in self.results:
            texts = [self._result(name, mode) for mode in range(len(self.modes))]
            if len(set(texts)) == 1 and (texts[0].isidentifier() or len(self.results) == 1):
                returned.append(texts[0])
            else:
                returned.append(self.namer.fresh(name))
                block += self.arranger.per_mode([Statement(returned[-1], text) for text in texts])
        result, value = "Tensor", ", ".join(returned)
        if len(returned) > 1:
            result = f"std::tuple<{', '.join([result] * len(returned))}>"
            value = f"std::make_tuple({value})"
        block.append(Statement("", f"return {value}"))
        body = self.with_prologue(self.switch_checks(), render(block))
        definition = function(result, f"{self.forward.name}_decomp", self.declarations(), body)
        return [*comment(self.layer.summary), *definition]

    def _in_dtype(self, code: str, form: ResultForm, owners: dict[str, str]) -> str:
        """Of several dtypes that differ, the working one holds all."""
        required = [name for name in form.inputs if not self.layer.is_optional(name)]
        dtypes = [f"{owners[name]}.dtype()" for name in required]
        dtypes += [f"DataType::{name.upper()}" for name in form.dtypes]
        first, *others = dtypes or [f"{owners[self.layer.leading]}.dtype()"]
        others += [
            f"({owners[n]} ? {owners[n]}->dtype() : {first})"
            for n in form.inputs
            if n not in required
        ]
        if not (form.dtypes or others):
            return self.printer.narrowed(code, first)
        same = " && ".join(f"{first} == {other}" for other in others)
        widest = "DataType::FLOAT64" if "float64" in form.dtypes else "dtype"
        return f"cast<T>({code}, {conditional(same, first, widest) if same else first})"

    def _result(self, name: str, mode: int) -> str:
        meaning, node = self.results[name], self.modes[mode].results.get(self.goals[name])
        if node is None:
            # This mode's backward does not read it.
            return self.printer.scalar("0")
        pattern, value = self.pattern(meaning, node), variable(self.goals[name], node)
        owners = {ours: self.names[theirs] for theirs, ours in self.operator.inputs.items()}
        if meaning.kind == "updated":
            state = owners[meaning.name]
            return self.printer.narrowed(
                self.printer.shaped(value, pattern, state), f"{state}.dtype()"
            )
        if meaning.name in self.layer.outputs:
            form = self.layer.forms.get(meaning.name, ResultForm())
            if form.keepdims and self.positions.frame.is_direct(self.layer.signature.first.pattern):
                shaped = self.printer.whole(value, self.printer.code(value), node.axes)
            elif form.keepdims:
                raise OptionError(
                    "for Paddle, keepdims needs a first input with no split dimension"
                )
            else:
                shaped = self.printer.shaped(value, pattern, None)
            return self._in_dtype(shaped, form, owners)
        if not self.positions.frame.is_ordered(pattern):
            return self.printer.shaped(value, pattern, None)
        # The backward only reshapes a statistic, so it keeps its dimensions of length one.
        return self.printer.whole(value, self.printer.code(value), node.axes)
