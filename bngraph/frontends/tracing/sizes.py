"""Symbolic Python numbers: sizes, what is computed from them, and the indices of loops."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable
from functools import cache, lru_cache
from numbers import Integral, Real
from typing import Any, NoReturn, SupportsIndex

import numpy as np
import sympy

from bngraph.frontends.axes import Dim, Dims, exact
from bngraph.frontends.tracing.integers import HIGHEST_DEGREE
from bngraph.frontends.tracing.observables import is_undecided
from bngraph.frontends.tracing.quotients import Quotient
from bngraph.frontends.tracing.session import ACTIVE, stop
from bngraph.graph.node import Node, size, sum_over
from bngraph.graph.symbolic import to_node


@cache
def size_symbol(axis: str) -> sympy.Symbol:
    return sympy.Symbol(axis, integer=True, positive=True)


def extent(axes: Iterable[str]) -> Any:
    """The number of elements that `axes` span, as a sympy expression."""
    session, listed = ACTIVE.get(), list(axes)
    masked = {axis for name in listed if name[0] == "?" for axis in session.selections[name][1]}
    known = {**session.pinned, **session.derived}
    lengths = (known.get(a) or size_symbol(a) for a in listed if a not in masked)
    return sympy.Mul(*lengths)


def expression_of(number: object) -> Any:
    """A number or a size as a sympy expression; `None` for anything else."""
    if isinstance(number, Size):
        return number.expression
    if isinstance(number, np.ndarray) and not number.ndim:
        number = number.item()
    if isinstance(number, Integral):
        return sympy.Integer(int(number))
    if isinstance(number, Real) and math.isfinite(number):
        return sympy.Rational(exact(float(number)))
    return None


def as_number(expression: Any) -> Any:
    if expression.free_symbols:
        return Size(expression)
    return int(expression) if expression.is_Integer else float(expression)


def node_of_size(expression: Any) -> Node:
    session = ACTIVE.get()
    selections, symbols = session.selections, {}
    foreign = {symbol.name for symbol in expression.free_symbols} - session.hints.keys()
    if session.on_card and (foreign or expression.atoms(sympy.Function)):
        stop(f"a result depends on {expression}, which is no size of the rule's")
    for symbol in expression.free_symbols:
        if symbol.is_Dummy:
            stop("a loop's index is used as a number")
        if symbol.name.startswith("?block"):
            stop("the length of a loop's block is used as a number")
        counted = selections.get(symbol.name)
        symbols[symbol] = sum_over(*counted) if counted else size([symbol.name])
    # A product of sizes is one node, as it is in a rule.
    for product in expression.atoms(sympy.Mul):
        axes = [each for each in product.args if each.is_Symbol and symbols[each].op == "size"]
        if len(axes) > 1:
            others = node_of_size(product / sympy.Mul(*axes))
            symbols[product] = others * size(each.name for each in axes)
    return to_node(expression, symbols)


def axes_spanning(length: object) -> Dim:
    """The axes whose sizes multiply to `length`, in the order of the rule."""
    expression, session = expression_of(length), ACTIVE.get()
    names = {symbol.name for symbol in getattr(expression, "free_symbols", ())}
    free = [axis for axis in session.hints if axis in names]
    for extra in ((), *((axis,) for axis, length in session.pinned.items() if length > 1)):
        if extent([*free, *extra]) == expression:
            return tuple(axis for axis in session.hints if axis in (*free, *extra))
    return session.other_axes(length if expression is None else expression)


@lru_cache(maxsize=4096)
def _compared(relation: Callable[..., Any], left: Any, right: Any) -> tuple[Any, ...]:
    """Its symbols, the comparison itself, and its answer if all sizes give the same."""
    difference = sympy.expand(left - right)
    from_zero = {
        s: 1 + sympy.Dummy(integer=True, nonnegative=True) for s in difference.free_symbols
    }
    always = relation(sympy.expand(difference.xreplace(from_zero)), 0)
    known = bool(always) if always in (sympy.true, sympy.false) else None
    return difference.free_symbols, relation(left, right, evaluate=False), known


@lru_cache(maxsize=4096)
def _guard_at(relation: Any, hints: tuple[tuple[str, int], ...]) -> tuple[Any, bool]:
    guard, sizes = relation.func(*relation.args), dict(hints)
    taken = bool(guard.subs({symbol: sizes[symbol.name] for symbol in guard.free_symbols}))
    return guard if taken else ~guard, taken


def holds(relation: Callable[..., Any], left: Any, right: Any) -> bool:
    """Decides a comparison for all sizes if it can, and otherwise records a guard."""
    session, (symbols, claim, always) = ACTIVE.get(), _compared(relation, left, right)
    if any(symbol.is_Dummy or symbol.name[0] == "?" for symbol in symbols):
        stop("a branch depends on a loop's index, or on how many elements a mask selects")
    known = session.settled(claim) if symbols else None
    if known is not None or always is not None:
        return bool(always if known is None else known)
    guard, taken = _guard_at(claim, tuple(session.hints.items()))
    session.guard(guard)
    return taken


@lru_cache(maxsize=4096)
def _fraction(left: Any, right: Any) -> tuple[Any, Any, Any]:
    """In lowest terms, and as a numerator and a denominator."""
    quotient = sympy.cancel(left / right)
    top, bottom = map(sympy.expand, sympy.fraction(sympy.together(quotient)))
    return quotient, top, bottom


def _whole_quotient(left: Any, right: Any) -> Any:
    quotient, top, bottom = _fraction(left, right)
    if quotient.is_integer:
        return quotient
    is_ratio = ACTIVE.get().on_card and top.is_integer and bottom.is_integer
    if not (is_ratio and holds(sympy.Gt, bottom, 0)):
        stop(
            f"{left} may not be a multiple of {right}; if a dimension is split, declare its "
            "parts, as in '(groups k)'"
        )
    return Quotient(top, bottom)


def _arithmetic(combine: Callable[[Any, Any], Any], *, reflected: bool = False) -> Any:
    def method(self: Size, other: object) -> Any:
        ACTIVE.get().count()
        operands = [self.expression, expression_of(other)]
        if operands[1] is None:
            return NotImplemented
        result = as_number(combine(*(reversed(operands) if reflected else operands)))
        own = other.dtype if isinstance(other, Size) else getattr(other, "dtype", None)
        widths = [str(each) for each in (self.dtype, own) if "int" in str(each)]
        whole = isinstance(result, Size) and isinstance(other, Size | Integral)
        if widths and whole and combine is not operator.truediv:
            return result.astype(max(widths, key=lambda name: np.dtype(name).itemsize))
        return result

    return method


def _comparison(relation: Callable[[Any, Any], Any]) -> Any:
    def method(self: Size, other: object) -> Any:
        ACTIVE.get().account_for_operation()
        right = expression_of(other)
        return NotImplemented if right is None else holds(relation, self.expression, right)

    return method


class Size:
    """Not an `int`: Python would read the value of a subclass without a trace."""

    __array_ufunc__: Any = None

    def __init__(self, expression: Any, dtype: str | None = None) -> None:
        """`dtype` is that of a NumPy integer. Python's own cannot wrap around."""
        self.expression, self.dtype = expression, dtype

    __add__ = __radd__ = _arithmetic(operator.add)
    __mul__ = __rmul__ = _arithmetic(operator.mul)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, reflected=True)
    __truediv__ = _arithmetic(operator.truediv)
    __rtruediv__ = _arithmetic(operator.truediv, reflected=True)
    __floordiv__ = _arithmetic(_whole_quotient)
    __rfloordiv__ = _arithmetic(_whole_quotient, reflected=True)
    __mod__ = _arithmetic(
        lambda left, right: sympy.expand(left - right * _whole_quotient(left, right))
    )
    __pow__ = _arithmetic(operator.pow)
    __eq__, __ne__ = _comparison(sympy.Eq), _comparison(sympy.Ne)
    __lt__, __le__ = _comparison(sympy.Lt), _comparison(sympy.Le)
    __gt__, __ge__ = _comparison(sympy.Gt), _comparison(sympy.Ge)

    def __neg__(self) -> Size:
        return Size(-self.expression, self.dtype)

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __index__(self) -> NoReturn:
        stop(f"the size {self} is used as a plain number, so a proof would hold for one size only")

    __int__ = __float__ = __hash__ = __index__

    def __repr__(self) -> str:
        return str(self.expression)

    def __format__(self, _: str) -> str:
        return repr(self)

    def item(self) -> Size:
        return Size(self.expression)

    def astype(self, dtype: Any) -> Size:
        real = np.dtype(dtype.usual if is_undecided(dtype) else dtype)
        if real.kind == "f":
            return self.item()
        whole = self.whole().expression
        if real.kind != "i" or not whole.is_polynomial():
            stop(f"a size as {real} may wrap around")
        degree = max((sympy.degree(whole, symbol) for symbol in whole.free_symbols), default=0)
        if real.itemsize < 8 or degree > HIGHEST_DEGREE:
            shown = whole if whole.is_positive else abs(whole)
            ACTIVE.get().assume(f"{shown} < 2**{8 * real.itemsize - 1}")
        return Size(whole, real.name)

    @property
    def is_whole(self) -> bool:
        return bool(self.expression.is_integer)

    def whole(self) -> Size:
        """What `int` gives."""
        if not self.is_whole and ACTIVE.get().on_card and self < 0:
            return -(-self).whole()
        return Size(_whole_quotient(self.expression, 1))

    def rounded(self, *, up: bool) -> Any:
        _, top, bottom = _fraction(self.expression, 1)
        is_ratio = top.is_integer and bottom.is_integer
        return as_number(_whole_quotient(top + bottom - 1 if up and is_ratio else top, bottom))


class SymbolicShape(tuple[Any, ...]):
    """A tuple of sizes that can also stand in for a `torch.Size`."""

    def __getitem__(self, index: SupportsIndex | slice) -> Any:
        item = super().__getitem__(index)
        if isinstance(index, slice):
            ACTIVE.get().account_for_operation()
        return SymbolicShape(item) if isinstance(index, slice) else item

    def numel(self) -> Any:
        return math.prod(self)


def symbolic_shape(dims: Dims) -> SymbolicShape:
    return SymbolicShape(as_number(extent(dim)) for dim in dims)


def assume_room_in_32_bits(expression: Any) -> None:
    """A product of different sizes is no more than an offset. A square can be much more."""
    sizes = all(each.name in ACTIVE.get().hints for each in expression.free_symbols)
    if sizes and any(power.exp > 1 for power in expression.atoms(sympy.Pow)):
        ACTIVE.get().assume(f"{expression} < 2**31")
