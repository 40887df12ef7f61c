"""Writes graphs as the source of a rule, for a person to keep and edit."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from bngraph.codegen.wrapping import indented, wrap_python
from bngraph.graph.formulas import TextPrinter, as_mean
from bngraph.graph.node import Node, walk
from bngraph.graph.signature import Input, ResultForm
from bngraph.graph.trace import unused_name
from bngraph.support.code import ATOM, COMPARISON, PRODUCT, Code


class RuleBody(NamedTuple):
    """One mode."""

    outputs: tuple[Node, ...]
    forms: tuple[ResultForm, ...]
    updates: tuple[tuple[str, Node], ...]
    requirements: tuple[Node, ...]

    @property
    def roots(self) -> list[Node]:
        return [*self.requirements, *(node for _, node in self.updates), *self.outputs]


class _RulePrinter(TextPrinter):
    NOT = "~"

    def __init__(self, labels: Mapping[Node, str], inputs: Sequence[Input]) -> None:
        super().__init__(labels, [axis for each in inputs for axis in each.pattern.axes])
        self.order, self._inputs = list(dict.fromkeys(self.order)), inputs

    def infix(self, node: Node) -> Code:
        if node.op not in ("and", "or"):
            return super().infix(node)
        sign = " & " if node.op == "and" else " | "
        return Code(sign.join(self.operand(arg, ATOM) for arg in node.args), COMPARISON)

    def special(self, node: Node) -> str:
        return f"math.{node.attr}"

    def size(self, axes: list[str]) -> str:
        owner = next(each for each in self._inputs if axes[0] in each.pattern.axes)
        own = [axis for axis in axes if axis in owner.pattern.axes]
        text, others = f'{owner.name}.size("{" ".join(own)}")', [a for a in axes if a not in own]
        return f"({text} * {self.size(others)})" if others else text

    def reduction(self, kind: str, operand: Node, axes: list[str]) -> Code:
        return Code(f'{self.operand(operand, ATOM)}.{kind}("{" ".join(axes)}")')

    def call(self, node: Node) -> Code:
        if node.op != "norm_root":
            return Code(f"bg.{super().call(node)}")
        # The same value, and the slope 0 at 0, for any operand.
        value = self.operand(node.args[0], PRODUCT)
        return Code(f"bg.where({value} == 0, 0, bg.sqrt({value}))")


def _wish(node: Node) -> str | None:
    """The usual name of a statistic."""
    if total := as_mean(node):
        summand = total.args[0]
        is_square = summand.op == "pow" and summand.args[1].is_const(2)
        if not is_square:
            return "mean"
        return "var" if summand.args[0].op == "sub" else "mean_square"
    return {"rsqrt": "inv_std", "norm_root": "norm"}.get(node.op)


def _body_lines(body: RuleBody, inputs: Sequence[Input], taken: set[str]) -> list[str]:
    nodes, labels = walk(body.roots), dict[Node, str]()
    uses = Counter([*(arg for node in nodes for arg in node.args), *body.roots])
    uses.update(node.args[0] for node in nodes if node.op == "norm_root")
    for node in nodes:
        wish = _wish(node) or ("value" if node.args and uses[node] > 1 else None)
        if wish and any(each.op == "input" for each in walk([node])):
            labels[node] = unused_name(wish, {*taken, *labels.values()})
    printer = _RulePrinter(labels, inputs)
    lines = [
        f'bg.require({printer.show(each)}, "the module takes another way at these sizes")'
        for each in body.requirements
    ]
    lines += [f"{name} = {printer.define(node)}" for node, name in labels.items()]
    lines += [f"{name}.update({printer.show(node)})" for name, node in body.updates]
    results = map(_result, map(printer.show, body.outputs), body.forms)
    return [*lines, f"return {', '.join(results)}"]


def _result(value: str, form: ResultForm) -> str:
    dtypes = [*form.inputs, *(f'"{name}"' for name in form.dtypes)]
    listed = dtypes[0] if len(dtypes) == 1 else f"({', '.join(dtypes)})"
    options = [f"dtype={listed}"] * bool(dtypes) + ["keepdims=True"] * form.keepdims
    return f"bg.result({value}, {', '.join(options)})" if options else value


def _declaration(each: Input) -> str:
    start = "" if each.init is None else f", init={each.init:g}"
    plain = f'"{each.pattern}"'
    return f"{each.name}={plain if each.role == 'data' else f'bg.{each.role}({plain}{start})'}"


def rule_source(
    name: str, inputs: Sequence[Input], options: Mapping[str, float], bodies: Sequence[RuleBody]
) -> str:
    """`options` are floats and sizes. Of two `bodies`, the first is for training."""
    options = {"training": True, **options} if len(bodies) > 1 else options
    taken = {"bg", "math", "y", *options, *(each.name for each in inputs)}
    *first, lines = (_body_lines(body, inputs, taken) for body in bodies)
    lines = ["if training:", *indented(first[0]), *lines] if first else lines
    keywords = [f"{key}={value!r}" for key, value in options.items()]
    parameters = [*(each.name for each in inputs), *["*"] * bool(keywords), *keywords]
    head = [
        *["import math", ""] * any("math." in line for line in lines),
        *["import bngraph as bg", "", ""],
        f"@bg.rule({', '.join(map(_declaration, inputs))})",
        f"def {name}({', '.join(parameters)}):",
    ]
    return "".join(f"{part}\n" for line in (*head, *indented(lines)) for part in wrap_python(line))
