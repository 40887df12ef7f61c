"""`derive`: a rule's forward and one of its derivatives, for each mode, as equations."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from bngraph.autodiff.cost import cost_of
from bngraph.autodiff.derivatives import (
    Derivative,
    backward_of,
    jvp_of,
    second_jvp_of,
    second_order_of,
)
from bngraph.autodiff.modes import conditions, distinct_modes
from bngraph.autodiff.pages import Page, Section, as_latex, as_text, text_lines
from bngraph.autodiff.steps import Equation
from bngraph.errors import OptionError
from bngraph.graph.definition import Rule, as_rule
from bngraph.graph.formulas import assignments
from bngraph.graph.node import Node, walk
from bngraph.graph.signature import Switches
from bngraph.graph.trace import Trace, unused_name

_DOUBLE_BACKWARD = "Double backward"
_KINDS = {
    (False, 1): ("Backward", backward_of),
    (False, 2): (_DOUBLE_BACKWARD, second_order_of),
    (True, 1): ("JVP", jvp_of),
    (True, 2): ("Second-order JVP", second_jvp_of),
}


@dataclass(frozen=True, eq=False, repr=False)
class DerivedMode:
    """One graph of a rule, and every setting of the switches that gives it."""

    settings: tuple[Switches, ...]
    heading: str
    kind: str
    trace: Trace
    derivative: Derivative

    @property
    def switches(self) -> Switches:
        return self.settings[0]

    @property
    def proved(self) -> bool:
        return self.derivative.proved

    @property
    def reductions(self) -> int:
        """The derivative's full-size sums."""
        return cost_of(self.derivative.results.values(), self.trace).reductions

    @property
    def passes(self) -> int:
        """The longest chain of those sums, each waiting for the one before."""
        return cost_of(self.derivative.results.values(), self.trace).passes

    @property
    def formulas(self) -> dict[str, str]:
        """The forward, then the derivative. Each formula uses only inputs and earlier names."""
        blocks = (self._forward(), self._result())
        return dict(line for block in blocks for line in text_lines(block))

    def page(self, steps: bool, notes: Sequence[str] = ()) -> Page:
        working = [
            self._block(f"Step {number}. {step.title}", step.equations, step.labels)
            for number, step in enumerate(self.derivative.steps if steps else (), 1)
        ]
        required = [f"Checked first: {each.message}." for each in self.trace.requirements]
        verdict = f"{self.kind}: {self.derivative.status}."
        blocks = [self._forward(), *working, self._result()]
        remarks = [*self._legend(), verdict, self._cost(), *notes, *dict.fromkeys(required)]
        return Page(self.heading, blocks, remarks)

    def _block(
        self, title: str, equations: Sequence[Equation], labels: Mapping[Node, str] | None = None
    ) -> Section:
        return Section(
            title, equations, labels or self.derivative.labels, self.trace.signature.axes
        )

    def _forward(self) -> Section:
        trace, derivative = self.trace, self.derivative
        taken = {*trace.named, *derivative.labels.values(), *derivative.names.values()}
        new = {unused_name(f"new_{name}", taken): node for name, node in trace.updates.items()}
        return self._block("Forward", assignments({**trace.outputs, **new}, derivative.labels))

    def _result(self) -> Section:
        derivative, forward = self.derivative, set(self.trace.nodes)
        results = {derivative.names[key]: node for key, node in derivative.results.items()}
        named = [n for n in walk(results.values(), stop=forward) if n in derivative.labels]
        # The sums lead, the simplest first, as they would on paper.
        sums = [node for node in named if node.is_reduction and node not in forward]
        sums.sort(key=lambda node: len(walk([node])))
        lines = {derivative.labels[node]: node for node in sums} | results
        seeds = [*self.trace.cotangents.values()] if "JVP" not in self.kind else []
        given = ", ".join(node.attr for node in (*seeds, *derivative.tangents.values()))
        title = f"{self.kind}, given {given}" if given else self.kind
        return self._block(title, assignments(lines, derivative.labels, forward))

    def _legend(self) -> list[str]:
        if self.kind != _DOUBLE_BACKWARD or not self.derivative.tangents:
            return []
        gradients, tangents = backward_of(self.trace).names, self.derivative.tangents
        total = " + ".join(f"sum({node.attr} * {gradients[key]})" for key, node in tangents.items())
        return [f"These are the gradients of {total} by {', '.join(self.derivative.names)}."]

    def _cost(self) -> str:
        plain = cost_of(self.derivative.plain.values(), self.trace)
        own, before = _sums(self.reductions, self.passes), _sums(plain.reductions, plain.passes)
        return f"It takes {own}" + ("." if own == before else f"; the chain rule gave {before}.")

    def __repr__(self) -> str:
        return as_text([self.page(steps=False)])


def _sums(reductions: int, passes: int) -> str:
    if not reductions:
        return "no full-size sum"
    return (
        f"{reductions} full-size sum{'s' * (reductions > 1)} in {passes} pass{'es' * (passes > 1)}"
    )


@dataclass(frozen=True, eq=False, repr=False)
class Derivation:
    """Prints as formulas, and renders in Jupyter."""

    modes: tuple[DerivedMode, ...]
    steps: bool = False

    def __repr__(self) -> str:
        return as_text([mode.page(self.steps) for mode in self.modes])

    def latex(self) -> str:
        """Text and displayed equations, for a document that loads amsmath."""
        return as_latex([mode.page(self.steps) for mode in self.modes])

    def _repr_latex_(self) -> str:
        return as_latex([mode.page(self.steps) for mode in self.modes], notebook=True)


def derive(rule: Rule, /, **options: Any) -> Derivation:
    """The backward of `rule`, simplified and proved, for each value of the switches left open.

    `jvp=True` gives the forward-mode derivative, `order=2` the second one, and `steps=True` the
    working, unless the rule has an option of that name itself. Floats, sizes and the layout stay
    symbolic: one derivation serves them all.
    """
    signature = as_rule(rule).signature
    own = {*signature.switches, *signature.floats, *signature.axes}
    asked = {name: options.pop(name) for name in {"jvp", "order", "steps"} - own if name in options}
    modes = derive_modes(rule, options, asked.get("jvp", False), asked.get("order", 1))
    return Derivation(modes, bool(asked.get("steps")))


def derive_modes(
    rule: Rule, options: Mapping[str, Any], jvp: bool, order: int
) -> tuple[DerivedMode, ...]:
    if not isinstance(jvp, bool):
        raise OptionError(f"jvp must be True or False, not {jvp!r}")
    if order not in (1, 2):
        raise OptionError(f"order must be 1 or 2, not {order!r}")
    kind, differentiate = _KINDS[jvp, order]
    fixed = rule.options(options).switches
    every = rule.settings(fixed)
    modes = []
    for trace, settings in distinct_modes(rule, every, rule.options(options).plain_sizes):
        cases = " or ".join(conditions(settings, every, fixed))
        heading = f"{rule.name} with {cases}" if cases else rule.name
        modes.append(DerivedMode(settings, heading, kind, trace, differentiate(trace)))
    return tuple(modes)
