"""Converts between the tracer's sizes and JAX's symbolic dimensions."""

import math
import operator
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest import mock

import sympy
from jax import export

from bngraph.frontends.tracing.session import ACTIVE, stop
from bngraph.frontends.tracing.sizes import Size, as_number, expression_of, size_symbol


class JaxDimensions:
    """Each instance has a scope of its own, so that no `jit` answers from an earlier trace."""

    def __init__(self) -> None:
        axes = list(ACTIVE.get().hints)
        names = [f"axis{number}" for number in range(len(axes) + 1)]
        self._theirs = dict(zip(axes, made := export.symbolic_shape(",".join(names)), strict=False))
        self._ours = dict(zip(names, map(size_symbol, axes), strict=False))
        self._kind = type(made[0])

    def theirs(self, length: Any) -> Any:
        if not isinstance(length, Size):
            return length
        count, axes = length.expression.as_coeff_mul()
        return math.prod((self._theirs[axis.name] for axis in axes), start=int(count))

    def ours(self, length: Any) -> Any:
        if not export.is_symbolic_dim(length):
            return length
        names = {
            "floordiv": lambda a, b: expression_of(Size(a) // Size(b)),
            "mod": lambda a, b: sympy.Integer(Size(a) % Size(b)),
            "max": lambda a, b: a if Size(a) >= Size(b) else b,
            "min": lambda a, b: a if Size(a) <= Size(b) else b,
        }
        return as_number(sympy.parse_expr(str(length).replace("^", "**"), self._ours | names))

    @contextmanager
    def guarding(self) -> Iterator[None]:
        """JAX takes `n == 1` to be false. Where the user's code asks, it is a branch on sizes."""
        answers: dict[str, Callable[..., Any]] = {
            f"__{name}__": partial(self._compare, getattr(operator, name))
            for name in ("eq", "ne", "lt", "le", "gt", "ge")
        }
        answers["__bool__"] = lambda length: self.ours(length) != 0
        answers["__hash__"] = lambda length: stop(f"the size {self.ours(length)} is used as a key")
        with ExitStack() as stack:
            for name, answer in answers.items():
                method = _for_users(answer, getattr(self._kind, name, lambda _: True))
                stack.enter_context(mock.patch.object(self._kind, name, method, create=True))
            yield

    def _compare(self, relation: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
        if not (export.is_symbolic_dim(right) or isinstance(right, int | float)):
            return NotImplemented
        return relation(self.ours(left), self.ours(right))


def _for_users(answer: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        is_users = id(sys._getframe(1).f_globals) in ACTIVE.get().namespaces
        return (answer if is_users else original)(*operands)

    return method
