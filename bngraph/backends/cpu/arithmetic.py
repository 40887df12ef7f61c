"""Computes elementwise nodes as vectors."""

import operator
from collections.abc import Callable, Collection, Iterable
from functools import reduce

from bngraph.backends.cpu.elementary import elementary
from bngraph.backends.cpu.function import LlvmFunction
from bngraph.backends.cpu.values import DOUBLE, TRUTH, Type, Vector
from bngraph.graph.evaluation import leaf_value
from bngraph.graph.node import Node, walk
from bngraph.graph.primitives import STANDARD
from bngraph.support.code import COMPARISON, OPERATORS

_LONGEST_PRODUCT = 8


def _maximum(left: Vector, right: Vector) -> Vector:
    return right.is_nan().select(right, left.at_least(right))


def _minimum(left: Vector, right: Vector) -> Vector:
    return right.is_nan().select(right, left.at_most(right))


INSTRUCTIONS: dict[str, Callable[..., Vector]] = {
    **{op: getattr(operator, op) for op in ("add", "sub", "mul", "neg", "abs")},
    "div": operator.truediv,
    "sign": lambda x: (x > 0).to(x.element) - (x < 0).to(x.element),
    "norm_root": lambda x: x.intrinsic("sqrt"),
    "rsqrt": lambda x: 1 / x.intrinsic("sqrt"),
    "relu": lambda x: x.at_least(0),
    "maximum": _maximum,
    "minimum": _minimum,
    "clip": lambda x, low, high: _minimum(_maximum(x, low), high),
    "stop_gradient": lambda x: x,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
}


class Arithmetic:
    """In float64. `given(node, type)` supplies each of `leaves`, as near that type as it has it."""

    def __init__(
        self,
        function: LlvmFunction,
        width: int,
        leaves: Collection[Node],
        given: Callable[[Node, Type], Vector],
    ) -> None:
        self.function, self.width, self.leaves, self.given = function, width, leaves, given
        self._given: dict[tuple[Node, Type], Vector] = {}
        self._computed: dict[Node, Vector] = {}

    def type_of(self, node: Node) -> Type:
        """The type of the node's operands, if they are numbers."""
        return DOUBLE

    def value(self, node: Node, element: Type) -> Vector:
        if node in self.leaves:
            if (node, element) not in self._given:
                self._given[node, element] = self.given(node, element).to(element)
            return self._given[node, element]
        if not node.args:
            return self.function.constant(leaf_value(node, {}), element, self.width)
        if node not in self._computed:
            for each in walk([node], stop=self._at_hand):
                if not self._at_hand(each):
                    self._computed[each] = self.compute(each)
        return self._computed[node].to(element)

    def values(self, nodes: Iterable[Node]) -> list[Vector]:
        return [self.value(node, TRUTH if node.boolean else self.type_of(node)) for node in nodes]

    def _at_hand(self, node: Node) -> bool:
        return node in self._computed or node in self.leaves or not node.args

    def compute(self, node: Node) -> Vector:
        op, element = node.op, self.type_of(node)
        if op == "where":
            test, *choices = node.args
            return self.value(test, TRUTH).select(*(self.value(each, element) for each in choices))
        if op in OPERATORS and OPERATORS[op][1] == COMPARISON:
            left, right = (self.value(arg, element) for arg in node.args)
            return left.compare(OPERATORS[op][0], right)
        operands = [self.value(arg, TRUTH if node.boolean else element) for arg in node.args]
        if op in INSTRUCTIONS:
            return INSTRUCTIONS[op](*operands)
        if op == "sigmoid" and element is DOUBLE:
            return 1 / (elementary(self.function, "exp", -operands[0]) + 1)
        if op == "pow" and node.args[1].op == "const":
            exponent = node.args[1].attr
            if exponent.denominator <= 2 and 0 < abs(exponent) <= _LONGEST_PRODUCT:
                whole, half = divmod(abs(exponent), 1)
                factors = [operands[0]] * whole + [operands[0].intrinsic("sqrt")] * bool(half)
                product: Vector = reduce(operator.mul, factors)
                return product if exponent > 0 else 1 / product
        if op not in (*STANDARD, "pow", "erf", "sigmoid"):
            raise NotImplementedError(f"the CPU kernels have no code for {op}")
        return elementary(self.function, op, *operands)
