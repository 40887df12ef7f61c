"""Sums, moments and contractions."""

import operator
import string
from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any

from numpy.lib.array_utils import normalize_axis_tuple

from bngraph.frontends.axes import flat
from bngraph.frontends.tracing.array import Symbolic, common_dim, kind_of, lift, primitive
from bngraph.frontends.tracing.integers import result_dtype
from bngraph.frontends.tracing.session import ACTIVE, stop
from bngraph.frontends.tracing.shapes import flatten, gather
from bngraph.frontends.tracing.sizes import extent, node_of_size
from bngraph.graph import node as graph
from bngraph.graph.node import Node, apply

Reducer = Callable[[Node, Iterable[str]], Node]


def _unmasked(node: Node, axes: Iterable[str], filler: Node) -> tuple[Node, list[str]]:
    """A reduction over what a mask selects, as one over all elements."""
    selections, listed = ACTIVE.get().selections, list(axes)
    for name in selections.keys() & listed:
        mask = selections[name][0]
        if mask.boolean or mask.op == "const":
            node = apply("where", mask, node, filler)
        elif filler is graph.ZERO and not mask.axes <= node.axes:
            node = apply("mul", node, mask)
        else:
            stop("a statistic is taken within a block of a loop")
    return node, [axis for axis in listed if axis not in selections]


def _count(axes: Iterable[str]) -> Node:
    listed = list(axes)
    plain = ACTIVE.get().selections.keys().isdisjoint(listed)
    return graph.size(listed) if plain else node_of_size(extent(listed))


def sum_over(node: Node, axes: Iterable[str]) -> Node:
    return graph.sum_over(*_unmasked(node, axes, graph.ZERO))


def mean_over(node: Node, axes: Iterable[str]) -> Node:
    return sum_over(node, axes) / _count(axes)


def max_over(node: Node, axes: Iterable[str]) -> Node:
    return graph.max_over(*_unmasked(node, axes, -graph.INFINITY))


def reduced(reducer: Reducer, value: Any, axis: Any, keepdims: bool) -> Symbolic:
    array = gather(value) if isinstance(value, list | tuple) else lift(value)
    everything = axis is None or not array.dims
    chosen = normalize_axis_tuple(range(array.ndim) if everything else axis, array.ndim)
    axes = flat(array.dims[position] for position in chosen)
    dims = [
        () if i in chosen else d for i, d in enumerate(array.dims) if keepdims or i not in chosen
    ]
    order = tuple(each for each in array.order if each not in axes)
    node = reducer(array.node, axes)
    dtype = result_dtype(node, []) if array.buffer.integral else None
    return array.holding(node, tuple(dims), order, dtype=dtype)


def prod_over(node: Node, axes: Iterable[str]) -> Node:
    return graph.reduce_over("prod", *_unmasked(node, axes, graph.ONE))


def min_over(node: Node, axes: Iterable[str]) -> Node:
    return -max_over(-node, axes)


def variance(correction: Any) -> Reducer:
    def over(node: Node, axes: Iterable[str]) -> Node:
        squares = sum_over((node - mean_over(node, axes)) ** 2, axes)
        return squares / (_count(axes) - lift(correction).node)

    return over


def deviation(correction: Any) -> Reducer:
    return lambda node, axes: apply("sqrt", variance(correction)(node, axes))


def norm(order: Any) -> Reducer:
    if order not in (None, 2, "fro"):
        stop(f"a norm has the order {order!r}")
    return lambda node, axes: apply("norm_root", sum_over(node**2, axes))


def softmax(array: Symbolic, axis: int = -1) -> Symbolic:
    weight = primitive("exp")(array - reduced(max_over, array, axis, True))
    return primitive("div")(weight, reduced(sum_over, weight, axis, True))


def logsumexp(array: Symbolic, axis: Any = None, keepdims: bool = False) -> Symbolic:
    return primitive("log")(reduced(sum_over, primitive("exp")(array), axis, keepdims))


def einsum(equation: str, *operands: Any) -> Symbolic:
    packed = len(operands) == 1 and isinstance(operands[0], list | tuple)
    arrays = [lift(operand) for operand in (operands[0] if packed else operands)]
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    spans = [array.ndim - len(term) + 3 for term, array in zip(terms, arrays, strict=True)]
    width = max((n for term, n in zip(terms, spans, strict=True) if "..." in term), default=0)
    dots = string.digits[:width]
    if not arrow:
        right = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    spelled = [term.replace("...", dots[width - n :]) for term, n in zip(terms, spans, strict=True)]
    return _contract(arrays, spelled, right.replace("...", dots))


def _contract(arrays: list[Symbolic], terms: list[str], result: str) -> Symbolic:
    pairs = list(zip(terms, arrays, strict=True))
    dims = {
        label: common_dim([(a.dims[term.index(label)], a) for term, a in pairs if label in term])
        for label in "".join(terms)
    }
    axes = flat(dims.values())
    if len(set(axes)) < len(axes) or any(len(set(term)) < len(term) for term in terms):
        stop("a product runs over one axis twice, as a Jacobian does")
    product = reduce(operator.mul, (array.node for array in arrays))
    summed = flat(dim for label, dim in dims.items() if label not in result)
    node, kept, dtype = sum_over(product, summed), tuple(dims[c] for c in result), None
    if len(arrays) == 1 and sorted(result) == sorted(terms[0]):
        return arrays[0].viewed(kept)
    if all(array.buffer.boolean for array in arrays):
        stop("a product of boolean arrays does not count")
    if all(array.buffer.integral for array in arrays):
        dtype = result_dtype(node, [str(array.buffer.dtype) for array in arrays])
    return kind_of(arrays).holding(node, kept, dtype=dtype)


def matmul(left: Any, right: Any) -> Symbolic:
    rows, columns = "i" * (lift(left).ndim > 1), "k" * (lift(right).ndim > 1)
    return einsum(f"...{rows}j,...j{columns}->...{rows}{columns}", left, right)


def tensordot(left: Symbolic, right: Symbolic, axes: Any = 2, *, axis: Any = None) -> Symbolic:
    axes = axes if axis is None else axis
    ours, theirs = (range(-axes, 0), range(axes)) if isinstance(axes, int) else axes
    first, second = string.ascii_lowercase[: left.ndim], list(string.ascii_uppercase[: right.ndim])
    positions = normalize_axis_tuple(ours, left.ndim), normalize_axis_tuple(theirs, right.ndim)
    for own, other in zip(*positions, strict=True):
        second[other] = first[own]
    labels = first + "".join(second)
    kept = "".join(label for label in labels if labels.count(label) == 1)
    return _contract([left, right], [first, "".join(second)], kept)


def dot(left: Any, right: Any) -> Symbolic:
    first, second = lift(left), lift(right)
    if not (first.dims and second.dims):
        return primitive("mul")(first, second)
    return tensordot(first, second, (-1, -min(second.ndim, 2)))


def outer(left: Symbolic, right: Symbolic) -> Symbolic:
    return einsum("i,j->ij", flatten(left), flatten(right))


def vecdot(left: Symbolic, right: Symbolic, axis: int = -1, keepdims: bool = False) -> Symbolic:
    return reduced(sum_over, left * right, axis, keepdims)
