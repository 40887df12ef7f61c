"""Turns an address into positions along axes, and a position into the digits that count it."""

import functools
import itertools
import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import sympy

from bngraph.frontends.axes import Dim
from bngraph.frontends.kernels.conditions import Facts, below, compare, equal
from bngraph.frontends.kernels.session import active
from bngraph.frontends.kernels.terms import Whereabouts, iterators_in
from bngraph.frontends.tracing.quotients import Quotient, Remainder, exact_ratio
from bngraph.frontends.tracing.sizes import extent

# An array's axes with their strides, from the outermost.
AxisStrides = tuple[tuple[str, Any], ...]
_MOST_DIGITS = 5


class Digit(NamedTuple):
    """An iterator's part in a position. The leading digit has no `base`."""

    variable: Any
    weight: Any
    base: Any


@functools.lru_cache(maxsize=4096)
def _shares(address: Any, layout: AxisStrides) -> tuple[Any, ...] | None:
    """Each term goes to the outermost axis whose stride divides it."""
    shares = [sympy.S.Zero] * len(layout)
    rest = sympy.expand(address)
    for position, (_, stride) in enumerate(layout):
        if stride.is_Add:
            shares[position] = sympy.div(rest, stride)[0]
        else:
            ratios = (exact_ratio(term, stride) for term in sympy.Add.make_args(rest))
            shares[position] = sympy.Add(*(each for each in ratios if each is not None))
        rest = sympy.expand(rest - shares[position] * stride)
    return tuple(shares) if rest == 0 and all(each.is_integer for each in shares) else None


def place_of(address: Any, layout: AxisStrides, facts: Facts) -> Whereabouts | None:
    """The shortest runs within which the address stays; `None` if it may leave the array."""
    if (shares := _shares(address, layout)) is None:
        return None
    place, run, index, reach = list[tuple[Dim, Any]](), tuple[str, ...](), sympy.S.Zero, None
    for (axis, stride), share in reversed(list(zip(layout, shares, strict=True))):
        if run and sympy.expand(stride - reach) != 0:
            return None
        index, run = sympy.expand(share * extent(run) + index), (axis, *run)
        reach = stride * extent([axis])
        if active().proves(facts, compare(sympy.Ge, index, 0) & below(index, extent(run))):
            place, run, index = [(run, index), *place], (), sympy.S.Zero
    return None if run else _rejoined(tuple(place))


def _rejoined(place: Whereabouts) -> Whereabouts:
    """Positions that are the quotient and the remainder of one index count as that index."""
    for outer, inner in itertools.permutations(place, 2):
        index, length = outer[1].args if isinstance(outer[1], Quotient) else (None, None)
        if length == extent(inner[0]) and inner[1] in (
            Remainder(index, length),
            sympy.expand(index - length * outer[1]),
        ):
            others = (each for each in place if each not in (outer, inner))
            return _rejoined((*others, (outer[0] + inner[0], index)))
    return place


def position_along(run: Dim, bound: Mapping[Dim, Any]) -> Any:
    """Given the positions along other runs; `None` if those lack one of its axes."""
    total = sympy.S.Zero
    while run:
        if not (home := next((each for each in bound if run[0] in each), None)):
            return None
        start = home.index(run[0])
        count = sum(1 for _ in itertools.takewhile(bool, map(str.__eq__, run, home[start:])))
        index = Quotient(bound[home], extent(home[start + count :]))
        if start:
            index = Remainder(index, extent(run[:count]))
        total, run = total * extent(run[:count]) + index, run[count:]
    return sympy.expand(total)


@functools.lru_cache(maxsize=4096)
def _readings(index: Any) -> list[tuple[Digit, ...]]:
    """The ways to read an index as a number in a mixed base, from its last digit."""
    weights = {each: index.coeff(each) for each in sorted(iterators_in(index), key=str)}
    is_linear = sympy.expand(index - sum(map(math.prod, weights.items()))) == 0
    if not is_linear or any(map(iterators_in, weights.values())) or len(weights) > _MOST_DIGITS:
        return []
    found = []
    for order in itertools.permutations(weights):
        bases = [exact_ratio(weights[b], weights[a]) for a, b in itertools.pairwise(order)]
        if order and weights[order[0]] == 1 and not any(base is None for base in bases):
            found.append(tuple(map(Digit, order, map(weights.get, order), [*bases, None])))
    return found


def readings(index: Any) -> Iterator[tuple[Digit, ...]]:
    """With positive bases, each position has just one set of digits."""
    for digits in _readings(index):
        if all(active().proves((), compare(sympy.Gt, each.base, 0)) for each in digits[:-1]):
            yield digits


def in_range(digits: Collection[Digit]) -> Facts:
    return tuple(below(each.variable, each.base) for each in digits if each.base is not None)


def digits_of(index: Any, facts: Facts) -> tuple[Digit, ...] | None:
    """A reading by which no two values of the iterators that satisfy `facts` share a position."""
    fitting = (
        each for each in readings(index) if active().proves(facts, sympy.And(*in_range(each)))
    )
    return next(fitting, None)


def boxes(place: Whereabouts, variables: Collection[Any]) -> Iterator[Facts]:
    """Conditions on `variables` under which they meet each position of `place` exactly once."""
    used = [each for _, index in place for each in iterators_in(index)]
    if len(set(used)) == len(used):
        spare = tuple(equal(each, 0) for each in variables if each not in used)
        inside = tuple(below(index, extent(run)) for run, index in place)
        for choice in itertools.product(*(readings(index) for _, index in place)):
            yield (*inside, *in_range(list(itertools.chain(*choice))), *spare)
