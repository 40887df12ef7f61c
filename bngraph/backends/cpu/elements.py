"""A sweep's arithmetic: float32 where that is accurate enough, and float64 where it is not."""

import math
from collections.abc import Callable, Collection

from bngraph.backends.cpu.arithmetic import Arithmetic
from bngraph.backends.cpu.function import LlvmFunction
from bngraph.backends.cpu.slab import Variant
from bngraph.backends.cpu.values import DOUBLE, FLOAT, Type, Vector
from bngraph.graph.node import Node, walk
from bngraph.schedule.groups import Group


def wide_terms(group: Group, level: int) -> set[Node]:
    """Moments, whose pivot may be an outlier, and summed powers, which may overflow."""
    wide = set(group.pivots[level])
    cells = set(group.coefficients(level))
    for node in walk(group.sweep_roots(level), stop=cells):
        if not wide.isdisjoint(node.args):
            wide.add(node)
    for each in group.stages[level].accumulators if level < len(group.stages) else ():
        inner = each.term.args[1] if each.term.op == "where" else each.term
        power = inner.op == "pow" or (inner.op == "mul" and inner.args[0] is inner.args[1])
        if each.op == "sum" and power and group.exact.isdisjoint((inner, each.term)):
            wide |= {inner, each.term}
    return wide


def low_part(whole: Vector) -> Vector:
    """What rounding to float32 takes from a float64."""
    high = whole.to(FLOAT)
    return (abs(high) < math.inf).select((whole - high.to(DOUBLE)).to(FLOAT), 0)


class ElementArithmetic(Arithmetic):
    def __init__(
        self,
        function: LlvmFunction,
        width: int,
        leaves: Collection[Node],
        given: Callable[[Node, Type], Vector],
        low: Callable[[Node], Vector | None],
        variant: Variant,
        level: int,
        wide: Collection[Node],
    ) -> None:
        """`low` gives the low part of a value whose cell has worked it out."""
        super().__init__(function, width, leaves, given)
        self.low, self.wide, self.group = low, wide, variant.group
        self.double, self.split = variant.precision.double, variant.precision.split[level]
        self.summing = level < len(variant.group.stages)
        self._two_parts: dict[Node, tuple[Vector, Vector]] = {}

    def type_of(self, node: Node) -> Type:
        # Rounding two small values to compare them could make a tie.
        small = node.boolean and node.axes < self.group.domain
        return DOUBLE if self.double or small or node in self.wide else FLOAT

    def compute(self, node: Node) -> Vector:
        element = self.type_of(node)
        if node in self.split and element is FLOAT:
            small = self.split[node]
            low = self.low(small) or low_part(self.value(small, DOUBLE))
            taken = node.op == "sub" and node.args[1] is small
            high, low = self._two_parts[node] = self._fused(node), -low if taken else low
            return high + low
        if node.op == "mul" and self.summing and element is FLOAT and node not in self.group.exact:
            for parted, factor in (node.args, node.args[::-1]):
                if parted in self._two_parts:
                    # Adding the low part first would round every element the same way.
                    (high, low), weight = self._two_parts[parted], self.value(factor, FLOAT)
                    return high.times_plus(weight, low * weight)
        return self._fused(node)

    def _fused(self, node: Node) -> Vector:
        """Only an addition takes in a product: a difference of equal values must stay zero."""
        element = self.type_of(node)
        if node.op == "add" and node not in self.group.exact:
            for product, addend in (node.args, node.args[::-1]):
                if self._is_product(product, element):
                    return self.plus(self.value(addend, element), product)
        return super().compute(node)

    def _is_product(self, node: Node, element: Type) -> bool:
        if node in self.leaves or node in self.group.exact or self.type_of(node) is not element:
            return False
        if node.op == "pow":
            return node.args[1].is_const(2)
        return node.op == "mul" and not (self.summing and self.split.keys() & node.args)

    def plus(self, total: Vector, node: Node) -> Vector:
        element = total.element
        if not self._is_product(node, element):
            return total + self.value(node, element)
        left, right = node.args if node.op == "mul" else node.args[:1] * 2
        return self.value(left, element).times_plus(self.value(right, element), total)
