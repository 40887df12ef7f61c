"""A graph as PyTorch operations, on any device.

Every tensor here has one dimension for each dim of the call, of length 1 where its node lacks the
axis. Full-size values are computed in float32 unless the data is float64; sums, and the small
values that come from them, are float64 where the device has it.
"""

import math
import operator
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bngraph.graph.evaluation import apply_numpy, leaf_value
from bngraph.graph.node import Axes, Node
from bngraph.graph.primitives import STANDARD
from bngraph.graph.tape import Tape
from bngraph.schedule.arrays import Lengths, dims_of
from bngraph.schedule.program import full_sizes


def _norm_root(squares: Tensor) -> Tensor:
    zero = squares == 0
    return torch.where(zero, 0, torch.where(zero, 1, squares).sqrt())


def _clip(value: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """The slope of `torch.clamp` on a bound depends on PyTorch's version."""
    raised = torch.where((value < low) | (low != low), low, value)
    return torch.where((raised > high) | (high != high), high, raised)


def _detached(tensor: Tensor) -> Tensor:
    # `is_grads_batched` cannot detach its cotangents, which no rule's own `stop_gradient` reaches.
    return tensor if torch._C._functorch.is_legacy_batchedtensor(tensor) else tensor.detach()


# These take a Python number on either side, and can write over an operand.
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": torch.add,
    "sub": torch.sub,
    "mul": torch.mul,
    "div": torch.div,
}
_WITH_NUMBERS: dict[str, Callable[..., Any]] = {
    **_ARITHMETIC,
    **{op: getattr(operator, op) for op in ("pow", "gt", "ge", "eq", "ne")},
}
TENSORS_ONLY: dict[str, Callable[..., Any]] = {
    **{op: getattr(torch, op) for op in ("neg", *STANDARD, "rsqrt", "erf")},
    **{op: getattr(torch, op) for op in ("sigmoid", "abs", "relu", "maximum", "minimum", "where")},
    "norm_root": _norm_root,
    "clip": _clip,
    "stop_gradient": _detached,
    "and": torch.logical_and,
    "or": torch.logical_or,
    "not": torch.logical_not,
}
_TRUTH_OPERANDS = {"where": 1, "and": 2, "or": 2, "not": 1}


def widest_dtype(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


class Space:
    """The dimensions, device and precision of one call."""

    def __init__(self, lengths: Lengths, dtype: str, device: torch.device) -> None:
        self.lengths, self.device = lengths, device
        self.dims = dims_of(list(lengths), lengths)
        self.sizes = {axis: math.prod(each) for axis, each in lengths.items()}
        self.wide = widest_dtype(device)
        self.element = self.wide if dtype == "float64" else torch.float32

    def completed(self, node: Node, value: Any) -> Any:
        """A reduction or a size, with what other processes hold of its axes."""
        return value

    def shape(self, axes: Collection[str]) -> list[int]:
        return [self.lengths[axis][i] if axis in axes else 1 for axis, i in self.dims]

    def tensor(self, value: Any, dtype: torch.dtype) -> Tensor:
        if isinstance(value, Tensor):
            return value if value.dtype is dtype else value.to(dtype)
        return torch.full([1] * len(self.dims), value, dtype=dtype, device=self.device)


class TensorTape(Tape):
    def __init__(self, roots: Iterable[Node], known: Collection[Node]) -> None:
        super().__init__(roots, known)
        self.full = full_sizes(node.axes for node in (*self.steps, *known))

    def __call__(self, known: Mapping[Node, Any], space: Space, *, reuse: bool) -> list[Any]:
        """A value with no axes may be a number. `reuse` overwrites values that are finished."""

        def compute(node: Node, operands: list[Any]) -> Any:
            if node.is_reduction:
                return space.completed(node, _reduce(node, operands[0], space))
            if not node.args:
                return space.completed(node, _leaf(node, space))
            finished = (arg for arg in self.steps[node] if arg.axes == node.axes)
            scratch = [operands[node.args.index(arg)] for arg in finished]
            return _apply(node, operands, space, self.full, scratch if reuse else None)

        return self.run(known, compute)


def _leaf(node: Node, space: Space) -> Any:
    if node.op == "position":
        counted = torch.arange(space.sizes[node.attr], dtype=space.element, device=space.device)
        return counted.reshape(space.shape(node.axes))
    if node.op == "size":
        count = math.prod(space.sizes[axis] for axis in node.attr)
        # A symbolic length would be fixed at its present value by `float`.
        return float(count) if isinstance(count, int) else space.tensor(count, space.wide)
    return leaf_value(node, {})


def _reduce(node: Node, operand: Tensor, space: Space) -> Tensor:
    dims = [at for at, (axis, _) in enumerate(space.dims) if axis in node.attr]
    if not dims:
        return operand.to(space.wide, copy=True)
    if node.op == "max":
        if any(space.sizes[axis] == 0 for axis in node.attr):
            return operand.sum(dims, keepdim=True, dtype=space.wide) - math.inf
        return operand.amax(dims, keepdim=True).to(space.wide)
    if node.op == "prod":
        return reduce(lambda each, dim: each.prod(dim, keepdim=True), dims, operand.to(space.wide))
    if node.op != "sum":
        raise NotImplementedError(f"PyTorch has no spelling for the reduction {node.op}")
    if node.args[0].op in ("mul", "pow"):
        return operand.sum(dims, keepdim=True).to(space.wide)
    # Widening first costs a pass. It makes the mean of a constant channel exact.
    return operand.sum(dims, keepdim=True, dtype=space.wide)


def _apply(
    node: Node,
    operands: Sequence[Any],
    space: Space,
    full: Collection[Axes],
    scratch: list[Any] | None,
) -> Any:
    op, dtypes = node.op, [each.dtype for each in operands if isinstance(each, Tensor)]
    if not dtypes:
        with np.errstate(all="ignore"):
            return float(apply_numpy(op, operands))
    statistic = space.wide in dtypes or set(dtypes) == {torch.bool}
    dtype = space.wide if statistic and node.axes not in full else space.element
    truths = _TRUTH_OPERANDS.get(op, 0)
    cast = [
        space.tensor(each, torch.bool if position < truths else dtype)
        if isinstance(each, Tensor) or op in TENSORS_ONLY
        else each
        for position, each in enumerate(operands)
    ]
    if op not in _ARITHMETIC:
        return (_WITH_NUMBERS.get(op) or TENSORS_ONLY[op])(*cast)
    out = next((each for each in scratch or () if getattr(each, "dtype", None) is dtype), None)
    result = _ARITHMETIC[op](*cast) if out is None else _ARITHMETIC[op](*cast, out=out)
    if op == "sub" and dtype is not space.wide and getattr(operands[1], "dtype", 0) is space.wide:
        # What rounding took from a mean matters when the mean dwarfs the deviation.
        low = _detached(operands[1] - cast[1]).nan_to_num(0, 0, 0).to(dtype)
        return result - low if scratch is None else result.sub_(low)
    return result
