"""Rewrites a backward in the values that are at hand, such as softmax's in its output alone.

The forward is undone step by step from each value at hand. Statistics that are not at hand stay as
unknowns, and the attempt succeeds if they then cancel.
"""

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import sympy

from bngraph.graph.evaluation import evaluate
from bngraph.graph.node import Node, apply, input_node, rebuild, substitute, substitution, walk
from bngraph.graph.primitives import PRIMITIVES, RESULT
from bngraph.graph.samples import random_values
from bngraph.graph.symbolic import to_node
from bngraph.graph.trace import Trace
from bngraph.targets.cancellation import cancelled

_ATTEMPTS = 48
_LARGEST_GRAPH = 400
_SPREADS = (0.3, 3, 10, 300)
_AT_BOUNDS = "where the output lies exactly on a bound, the slope is taken as 0"


def _undone(op: str, result: Node, _: Node) -> Node:
    inverse: Any = PRIMITIVES[op].inverse
    return to_node(sympy.logcombine(inverse.rewrite(sympy.log), force=True), {RESULT: result})


# The operand, from the result and the other operand.
_INVERSES: dict[tuple[str, int], Callable[[Node, Node], Node]] = {
    ("add", 0): lambda result, other: result - other,
    ("add", 1): lambda result, other: result - other,
    ("sub", 0): lambda result, other: result + other,
    ("sub", 1): lambda result, other: other - result,
    ("mul", 0): lambda result, other: result / other,
    ("mul", 1): lambda result, other: result / other,
    ("div", 0): lambda result, other: result * other,
    ("div", 1): lambda result, other: other / result,
    ("pow", 0): lambda result, other: result ** (1 / other),
    ("pow", 1): lambda result, other: apply("log", result) / apply("log", other),
    ("neg", 0): lambda result, _: -result,
    ("log", 0): lambda result, _: apply("exp", result),
    **{(op, 0): partial(_undone, op) for op, row in PRIMITIVES.items() if row.inverse is not None},
    ("stop_gradient", 0): lambda result, _: result,
}
# These pass an operand on unchanged wherever it has a slope.
_BOUNDED = {"relu": (0,), "clip": (0,), "maximum": (0, 1), "minimum": (0, 1)}


@dataclass(frozen=True)
class Rewritten:
    results: list[Node]
    conditions: tuple[str, ...] = ()


@dataclass(frozen=True)
class _Solution:
    values: Mapping[Node, Node] = field(default_factory=dict)
    # The primitives that were undone only where they have a slope.
    bounded: tuple[Node, ...] = ()

    def __or__(self, other: "_Solution") -> "_Solution":
        return _Solution({**self.values, **other.values}, self.bounded + other.bounded)


def lacking(roots: Sequence[Node], known: Collection[Node]) -> list[Node]:
    """The inputs that `roots` need and that are not at hand."""
    return [node for node in walk(roots, stop=known) if node.op == "input" and node not in known]


def rewrite(roots: Sequence[Node], known: Collection[Node], trace: Trace) -> Rewritten | None:
    """`roots` in terms of `known` alone, or `None` if no such form is found."""
    if not lacking(roots, known):
        return Rewritten(list(roots))
    if len(walk(roots)) > _LARGEST_GRAPH:
        return None
    return _Search(roots, known, trace).run()


class _Search:
    """Works on a copy of the graph in which known values and unknown statistics are leaves."""

    def __init__(self, roots: Sequence[Node], known: Collection[Node], trace: Trace) -> None:
        self.roots, self.trace = list(roots), trace
        statistics = [n for n in trace.nodes if n.is_reduction and lacking([n], known)]
        self.leaves = {
            node: input_node(f"leaf {index}", node.axes, boolean=node.boolean)
            for index, node in enumerate([*known, *statistics])
        }
        self.known = {self.leaves[node] for node in known}
        self.originals = {leaf: node for node, leaf in self.leaves.items()}
        computed = [node for node in known if node.args and not node.is_reduction]
        self.image = substitution(
            [*roots, *(arg for node in computed for arg in node.args)], self.leaves
        )
        self.equations = [
            (rebuild(node, (self.image[arg] for arg in node.args)), self.leaves[node])
            for node in computed
        ]

    def run(self) -> Rewritten | None:
        choices = [
            [*itertools.islice(self._solve(*each), _ATTEMPTS), _Solution()]
            for each in self.equations
        ]
        for solutions in itertools.islice(itertools.product(*choices), _ATTEMPTS):
            if found := self._attempt(solutions):
                return found
        return None

    def _solve(self, node: Node, value: Node) -> Iterator[_Solution]:
        """Each way to carry `node == value` down to a leaf that is lacking."""
        here = _Solution({node: value})
        if not node.args:
            yield here
        elif node.op == "where":
            yield from (here | each for each in self._solve_selection(node, value))
        for position, operand in enumerate(node.args):
            if not lacking([operand], self.known):
                continue
            if inverse := _INVERSES.get((node.op, position)):
                inner = inverse(value, node.args[position - 1])
                yield from (here | each for each in self._solve(operand, inner))
            elif position in _BOUNDED.get(node.op, ()):
                bounded = here | _Solution(bounded=(node,))
                yield from (bounded | each for each in self._solve(operand, value))
        if node.args:
            yield here

    def _solve_selection(self, node: Node, value: Node) -> Iterator[_Solution]:
        """The test is asked of the value that the first branch would have come from."""
        test, if_true, if_false = node.args
        if not lacking([test], self.known):
            for branch in (each for each in (if_true, if_false) if lacking([each], self.known)):
                yield from self._solve(branch, value)
            return
        second = (
            next(self._solve(if_false, value)) if lacking([if_false], self.known) else _Solution()
        )
        for first in self._solve(if_true, value):
            (asked,) = substitute([test], first.values)
            shared = {
                each: apply("where", asked, first.values[each], second.values[each])
                for each in first.values
                if each in second.values
            }
            yield first | second | _Solution({**shared, test: asked}, (node,))

    def _attempt(self, solutions: Sequence[_Solution]) -> Rewritten | None:
        solution, results = _Solution(), [self.image[root] for root in self.roots]
        for each in solutions:
            solution |= each
            results = substitute(results, each.values)
        on_bounds = any(node.op not in ("relu", "where") for node in solution.bounded)
        results = _with_strict_tests(results) if on_bounds else results
        forms = [
            each
            for each in (results, list(map(cancelled, results)))
            if not lacking(each, self.known)
        ]
        for form in sorted(forms, key=lambda each: len(walk(each))):
            restored = substitute(form, self.originals)
            if self._agrees(restored, substitute(solution.bounded, self.originals)):
                return Rewritten(
                    restored, (*[_AT_BOUNDS] * on_bounds, *self._conditions(form, solution))
                )
        return None

    def _conditions(self, form: list[Node], solution: _Solution) -> Iterator[str]:
        def divisors(roots: Iterable[Node]) -> list[Node]:
            return [node.args[1] for node in walk(roots) if node.op == "div"]

        before = divisors(self.image[root] for root in self.roots)
        added = walk(node for node in divisors(form) if node not in before)
        for name, node in self.trace.inputs.items():
            if self.leaves.get(node) in added:
                yield f"{name} must not be zero"
        if self.trace.floats and any(node.op != "relu" for node in solution.bounded):
            yield "each float attribute must have the sign of the rule's default"

    def _agrees(self, results: list[Node], bounded: list[Node]) -> bool:
        """Undoing a primitive is right only on part of its range, so the outcome is tested."""
        rng = np.random.default_rng(0)
        sizes = {axis: 3 + index for index, axis in enumerate(self.trace.signature.axes)}
        sizes[next(iter(sizes), "")] = 12
        untouched, compared = set(bounded), 0
        for spread, _ in itertools.product(_SPREADS, range(4)):
            inputs = [
                node for node in walk([*self.roots, *results, *bounded]) if node.op == "input"
            ]
            values = {node: self._sample(node, sizes, spread, rng) for node in inputs}
            untouched -= {node for node in untouched if _acts(node, values, sizes)}
            for wanted, found in zip(
                *(evaluate(each, values, sizes) for each in (self.roots, results)), strict=True
            ):
                wanted, found = np.broadcast_arrays(wanted, found)
                # At the largest spread, rounding loses what a saturated output came from.
                valid = np.isfinite(wanted) & (np.isfinite(found) | (spread < _SPREADS[-1]))
                compared += valid.sum()
                if not np.allclose(found[valid], wanted[valid], rtol=1e-6, atol=1e-7):
                    return False
        return bool(compared) and not untouched

    def _sample(
        self, node: Node, sizes: Mapping[str, int], spread: float, rng: np.random.Generator
    ) -> object:
        shape = [size if axis in node.axes else 1 for axis, size in sizes.items()]
        if node in self.trace.floats.values():
            default = self.trace.signature.floats[node.attr]
            return rng.uniform(0.5, 1.5) * (1 if default is None else default)
        declared = self.trace.signature.inputs.get(node.attr)
        role = "mask" if node.boolean else declared.role if declared else "cotangent"
        values = random_values(role, shape, rng, span=(0.5, 2) if role == "state" else None)
        return values * spread if role == "data" else values


def _acts(node: Node, values: Mapping[Node, object], sizes: Mapping[str, int]) -> bool:
    """Whether a sample reaches the part of a primitive's range that could not be undone."""
    if node.op == "where":
        return not evaluate([node.args[0]], values, sizes)[0].all()
    result, *operands = evaluate([node, *(node.args[i] for i in _BOUNDED[node.op])], values, sizes)
    return all((result != operand).any() for operand in operands)


def _with_strict_tests(roots: list[Node]) -> list[Node]:
    """A bounded output lies on its bound also where the operand went beyond it."""
    image: dict[Node, Node] = {}
    for node in walk(roots):
        args = [image[arg] for arg in node.args]
        image[node] = apply("gt", *args) if node.op == "ge" else rebuild(node, args)
    return [image[root] for root in roots]
