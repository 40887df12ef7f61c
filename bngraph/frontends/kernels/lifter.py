"""Runs a kernel once for all sizes, and leaves a graph in each array that it writes.

A value is a sympy expression while it depends on iterators and sizes alone, and otherwise a term.
"""

import contextlib
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import sympy

from bngraph.frontends.axes import constant
from bngraph.frontends.kernels.accesses import Accesses, Region, Situation
from bngraph.frontends.kernels.conditions import Facts, below, compare
from bngraph.frontends.kernels.lowering import truth_of
from bngraph.frontends.kernels.machine import LoopBody, Machine, Tile, TileShape, is_one
from bngraph.frontends.kernels.session import active, stop_at
from bngraph.frontends.kernels.terms import (
    Fold,
    IndexTerm,
    Read,
    Unknown,
    content_of,
    iterator,
    iterators_in,
    lane,
    leaf,
    renamed,
)
from bngraph.frontends.traces import Site
from bngraph.frontends.tracing.array import Symbolic, lift
from bngraph.frontends.tracing.quotients import (
    Greatest,
    Least,
    Quotient,
    Remainder,
    exact_ratio,
    is_power_of_two,
)
from bngraph.frontends.tracing.sizes import Size, assume_room_in_32_bits, expression_of
from bngraph.graph.node import Node, apply, const, walk
from bngraph.graph.primitives import PRIMITIVES, REDUCTIONS

_ON_INDICES: dict[str, Callable[..., Any]] = {
    "add": operator.add, "sub": operator.sub, "mul": operator.mul, "neg": operator.neg,
    "minimum": Least, "maximum": Greatest,
}  # fmt: skip
_ON_TRUTHS = {"and": sympy.And, "or": sympy.Or, "not": sympy.Not}
_RELATIONS = {"gt": sympy.Gt, "ge": sympy.Ge, "eq": sympy.Eq, "ne": sympy.Ne}
_UNDEFINED = "the lanes that this load masks out are undefined, and may reach a result"
_CARRIED = "a value passes from one round of this loop to the next, and is no plain sum or maximum"


class Lifter(Machine):
    """`splits` has a divisor for each axis of the grid whose id is to be taken as two."""

    def __init__(self, grid: Sequence[Any] = (), splits: Mapping[int, Any] | None = None) -> None:
        self._grid, self._numbers = list(map(self._expression, grid)), itertools.count()
        self._ids, self._facts = list[Any](), list[Any]()
        for axis, length in enumerate(self._grid):
            own = sympy.S.Zero if length == 1 else iterator(f"program{axis}")
            if divisor := (splits or {}).get(axis):
                self._facts.append(below(own, divisor))
                own += divisor * iterator(f"group{axis}")
            self._ids.append(own)
            self._facts.append(below(own, length))
        self._loops: list[Any] = []
        # What the kernel has divided each program id by.
        self.divisors: dict[int, Any] = {}
        # How many branches on values are open, and whether a loop's body is only being tried out.
        self._on_values, self._is_trial = 0, False
        self._sites: dict[Node, Site] = {}
        self.accesses = Accesses(self._sites)

    def _expression(self, number: Any) -> Any:
        if (found := expression_of(number)) is None:
            self.refuse("a length is computed from the values in an array")
        return active().with_known_values(found)

    @property
    def is_in_loop(self) -> bool:
        return bool(self._loops)

    def pointer(self, region: Region) -> Tile:
        return Tile(self, sympy.S.Zero, (), "int64", region)

    def refuse(self, reason: str) -> NoReturn:
        stop_at(self.site, reason)

    def observe_dtypes(self) -> None:
        active().assume("the arrays are float32")

    def is_integer(self, value: Any) -> bool:
        return value.is_whole if isinstance(value, Size) else super().is_integer(value)

    def unknown(self, reason: str, shape: TileShape, *, is_finite: bool = False) -> Node:
        key = sympy.Tuple(next(self._numbers), *self._lanes(shape))
        return leaf(Unknown(reason, self.site, key, is_finite))

    def _constant(self, value: Any, kind: str) -> Any:
        if kind == "bool":
            return sympy.true if value else sympy.false
        if "int" in kind:
            return self._expression(value)
        if isinstance(value, Size):
            return leaf(IndexTerm(value.expression, self.site))
        if isinstance(value, Symbolic):
            return leaf(Read(lift(value).node, (), -1, self.site))
        return (
            self.unknown("it computes with NaN", ())
            if math.isnan(value)
            else constant(float(value))
        )

    def _term(self, data: Any) -> Node:
        if isinstance(data, Node):
            return data
        if data.is_Integer or data in (sympy.true, sympy.false):
            return const(int(data) if data.is_Integer else int(bool(data)))
        return leaf(IndexTerm(data, self.site), boolean=not isinstance(data, sympy.Expr))

    def _lanes(self, shape: TileShape) -> dict[Any, Any]:
        lengths = enumerate(reversed(shape))
        return {lane(n): self._expression(length) for n, length in lengths if not is_one(length)}

    def _known(self, shape: TileShape) -> Facts:
        return (*self._facts, *itertools.starmap(below, self._lanes(shape).items()))

    def _compute(self, op: str, operands: Sequence[Tile], shape: TileShape, kind: str) -> Any:
        data = [each.data for each in operands]
        if all(isinstance(each, sympy.Expr) for each in data) and "float" not in kind:
            unsigned = any(each.kind[0] == "u" for each in operands)
            signs = [compare(sympy.Ge, each, 0) for each in data if unsigned]
            if not active().proves(self._known(shape), sympy.And(*signs)):
                return self.unknown("a negative number may be taken as unsigned", shape)
            if op in _RELATIONS:
                return compare(_RELATIONS[op], *data)
            if (found := self._index(op, data, self._known(shape))) is not None:
                return self._fitting(found, kind, shape)
        if op in _ON_TRUTHS and not any(isinstance(each, Node) for each in data):
            return _ON_TRUTHS[op](*data)
        chooses = op == "where" and not isinstance(data[0], Node) and "float" not in kind
        if chooses and (known := active().decides(self._known(shape), data[0])) is not None:
            return self.cast(operands[1 if known else 2], kind).data
        if op not in PRIMITIVES or (kind[0] == "u" and op in ("sub", "neg")):
            return self.unknown(f"a proof cannot follow this {op.replace('_', ' ')}", shape)
        term = apply(op, *map(self._term, data))
        if self.site:
            self._sites.setdefault(term, self.site)
        return term

    def _index(self, op: str, data: list[Any], facts: Facts) -> Any:
        if op in _ON_INDICES:
            return sympy.expand(_ON_INDICES[op](*data))
        if op in ("left_shift", "right_shift") and data[1].is_Integer and data[1] >= 0:
            op = "mul" if op == "left_shift" else "quotient"
            return self._index(op, [data[0], 2 ** data[1]], facts)
        if op not in ("quotient", "remainder"):
            return None
        top, bottom = data
        if not active().proves(facts, compare(sympy.Ge, top, 0) & compare(sympy.Gt, bottom, 0)):
            return None
        if top.is_Symbol and top in self._ids and not iterators_in(bottom):
            self.divisors.setdefault(self._ids.index(top), bottom)
        ratios = (exact_ratio(term, bottom) for term in sympy.Add.make_args(top))
        whole = sympy.Add(*(each for each in ratios if each is not None))
        rest = sympy.expand(top - whole * bottom)
        if not active().proves(facts, compare(sympy.Ge, rest, 0) & below(rest, bottom)):
            return (Quotient if op == "quotient" else Remainder)(top, bottom)
        return whole if op == "quotient" else sympy.expand(top - whole * bottom)

    def _fitting(self, index: Any, kind: str, shape: TileShape) -> Any:
        """32 bits are taken to be enough. Fewer are not, and a sign must have room."""
        bits, claims = int(kind.lstrip("uint")), [compare(sympy.Ge, index, 0)] * (kind[0] == "u")
        claims += [below(index, 2 ** (bits - 1)), below(-index, 2 ** (bits - 1))] * (bits < 32)
        if bits == 32:
            assume_room_in_32_bits(index)
        fits = not claims or active().proves(self._known(shape), sympy.And(*claims))
        return index if fits else self.unknown(f"an {kind} may wrap around", shape)

    def _renamed(self, data: Any, names: Mapping[Any, Any]) -> Any:
        return renamed(data, names) if isinstance(data, Node) else data.xreplace(names)

    def _moved(self, block: Tile, order: Sequence[int | None]) -> Any:
        last = len(block.shape) - 1
        moves = ((last - axis, n) for n, axis in enumerate(reversed(order)) if axis is not None)
        return self._renamed(block.data, {lane(old): lane(new) for old, new in moves if old != new})

    def cast(self, block: Tile, kind: str) -> Tile:
        data = block.data
        if kind == block.kind:
            return block
        if kind == "bool":
            return self.apply("ne", block, 0)
        if "float" in kind:
            active().uses_half |= kind.endswith("16")
            data = self._term(data)
        elif isinstance(data, sympy.Expr):
            data = self._fitting(data, kind, block.shape)
        elif block.kind == "bool" or (not block.is_float and kind in ("int32", "int64")):
            data = self._term(data)
        else:
            data = self.unknown(f"a cast to {kind} rounds", block.shape)
        return replace(block, data=data, kind=kind)

    def lanes(self, length: Any) -> Tile:
        if not is_power_of_two(self._expression(length)):
            self.refuse(f"a block's length, {length}, may be no power of two")
        return Tile(self, sympy.S.Zero if is_one(length) else lane(0), (length,), "int32")

    def program(self, axis: int) -> Tile:
        return Tile(self, (*self._ids, sympy.S.Zero, sympy.S.Zero)[axis], (), "int32")

    def programs(self, axis: int) -> Tile:
        return Tile(self, (*self._grid, sympy.S.One, sympy.S.One)[axis], (), "int32")

    def reduce(self, op: str, block: Tile, axis: int) -> Tile:
        at, own = len(block.shape) - 1 - axis, iterator(f"element{next(self._numbers)}")
        names = {lane(at): own} | {lane(n): lane(n - 1) for n in range(at + 1, len(block.shape))}
        term = renamed(self._term(block.data), names)
        if not is_one(length := block.shape[axis]):
            term = leaf(Fold(op, (own,), (below(own, self._expression(length)),), term, self.site))
        kind = "int32" if block.kind == "bool" else block.kind
        return Tile(self, term, block.shape[:axis] + block.shape[axis + 1 :], kind)

    def on_numbers(self, name: str, function: Callable[..., Any], *blocks: Tile) -> Tile:
        self.refuse(f"a proof cannot follow {name}")

    def _situation(self, pointer: Tile, mask: Tile) -> Situation:
        if isinstance(pointer.data, Node):
            unknown = next(
                (n.attr for n in walk([pointer.data]) if isinstance(n.attr, Unknown)), None
            )
            self.refuse(
                unknown.reason if unknown else "an address is chosen, or read from an array"
            )
        programs = sorted({each for own in self._ids for each in iterators_in(own)}, key=str)
        facts = (*self._known(pointer.shape), *_conditions_in(mask.data))
        facts = tuple(dict.fromkeys(each for each in facts if each != sympy.true))
        lanes = tuple(self._lanes(pointer.shape))
        return Situation(tuple(programs), tuple(self._loops), lanes, facts, self.site)

    def _is_idle(self, at: Situation) -> bool:
        return active().proves(at.facts, sympy.false)

    def load(self, pointer: Tile, mask: Tile, other: Tile | None) -> Tile:
        region, shape = pointer.memory, pointer.shape
        found = rest = self.unknown(_UNDEFINED, shape, is_finite=True)
        if not self._is_trial:
            found = self.accesses.load(region, pointer.data, self._situation(pointer, mask))
        term = apply(
            "where", self._term(mask.data), found, self._term(other.data) if other else rest
        )
        return Tile(self, term, shape, region.kind)

    def _write(self, pointer: Tile, value: Tile, mask: Tile, *, atomic: bool) -> None:
        if self._is_trial or self._is_idle(at := self._situation(pointer, mask)):
            return
        if self._on_values or isinstance(mask.data, Node):
            self.refuse("whether it stores depends on the values in an array")
        self.accesses.store(pointer.memory, pointer.data, self._term(value.data), at, atomic=atomic)

    def store(self, pointer: Tile, value: Tile, mask: Tile) -> None:
        self._write(pointer, value, mask, atomic=False)

    def atomic(self, op: str, pointer: Tile, mask: Tile, *operands: Tile) -> Tile:
        if op != "add":
            self.refuse(f"a proof cannot follow an atomic {op}")
        self._write(pointer, operands[0], mask, atomic=True)
        before = self.unknown("what an atomic add returns depends on the order", pointer.shape)
        return Tile(self, before, pointer.shape, pointer.memory.kind)

    def truth(self, condition: Tile) -> bool | None:
        if isinstance(condition.data, Node):
            return bool(condition.data.attr) if condition.data.op == "const" else None
        return truth_of(condition.data, tuple(self._facts))

    @contextlib.contextmanager
    def assuming(self, condition: Tile) -> Iterator[None]:
        facts, on_values = self._facts, self._on_values
        self._facts = [*facts, *_conditions_in(condition.data)]
        self._on_values += isinstance(condition.data, Node)
        try:
            yield
        finally:
            self._facts, self._on_values = facts, on_values

    def loop(
        self, start: Tile, stop: Tile, step: Tile, body: LoopBody, carried: list[Tile]
    ) -> list[Tile]:
        if any(isinstance(each.data, Node) for each in (start, stop, step)):
            self.refuse("the length of this loop is not known from the sizes")
        first, end, stride = start.data, stop.data, step.data
        if stride == -1:
            # Only a loop whose rounds could run in any order is lifted.
            first, end, stride = end + 1, first + 1, -stride
        session, facts = active(), tuple(self._facts)
        if not session.proves(facts, compare(sympy.Gt, stride, 0)):
            self.refuse("it is not shown that this loop's step is positive")
        if session.proves(facts, ~below(first, end)):
            return carried
        if session.proves(facts, below(first, end) & ~below(first + stride, end)):
            return body(start, carried)
        counter = iterator(f"round{next(self._numbers)}")
        index = replace(start, data=sympy.expand(first + stride * counter))
        runs, rounds = below(index.data, end), Quotient(end - first + stride - 1, stride)
        rounds = rounds if session.proves(facts, ~below(rounds, 0)) else Greatest(rounds, 0)
        done = rounds - 1 - counter if step.data == -1 else counter

        def once(blocks: list[Tile]) -> list[Tile]:
            self._loops.append(counter)
            with self.assuming(Tile(self, runs, (), "bool")):
                after = body(index, blocks)
            self._loops.pop()
            return after

        steps = self._steps(once, carried, counter)
        before = [
            replace(
                each,
                data=self.unknown(_CARRIED, each.shape)
                if n is None
                else sympy.expand(each.data + done * n),
            )
            for each, n in zip(carried, steps, strict=True)
        ]
        after = once(before)
        return [
            self._gathered(old, mark.data, new, Fold("", (counter,), (runs,), mark.data, self.site))
            if n is None
            else replace(old, data=sympy.expand(old.data + rounds * n))
            for old, mark, new, n in zip(carried, before, after, steps, strict=True)
        ]

    def _steps(
        self, once: Callable[[list[Tile]], list[Tile]], carried: list[Tile], counter: Any
    ) -> list[Any]:
        """For each index that grows by the same amount in every round, that amount."""
        marks = [iterator(f"carried{next(self._numbers)}") for _ in carried]
        # Unlike other iterators these may be negative.
        marks = [sympy.Symbol(each.name, integer=True) for each in marks]
        counts = [isinstance(each.data, sympy.Expr) for each in carried]
        if not any(counts):
            return [None] * len(carried)
        was_trial, self._is_trial = self._is_trial, True
        after = once(
            [
                replace(each, data=mark if is_index else self.unknown(_CARRIED, each.shape))
                for each, mark, is_index in zip(carried, marks, counts, strict=True)
            ]
        )
        self._is_trial = was_trial
        steps = []
        for old, mark, new in zip(carried, marks, after, strict=True):
            is_index = all(isinstance(each.data, sympy.Expr) for each in (old, new))
            is_alike = new.memory is old.memory and len(new.shape) == len(old.shape)
            step = sympy.expand(new.data - mark) if is_index and is_alike else counter
            steps.append(None if step.has(counter, *marks) else step)
        return steps

    def _gathered(self, old: Tile, mark: Node, new: Tile, over: Fold) -> Tile:
        for op, row in REDUCTIONS.items():
            step = _step(self._term(new.data), mark, row.combine, const(row.identity))
            if step is not None:
                total = leaf(replace(over, op=op, body=step))
                start = self._term(old.data)
                is_empty = start is const(row.identity)
                return replace(new, data=total if is_empty else apply(row.combine, start, total))
        return replace(new, data=self.unknown(_CARRIED, new.shape))


def _value_of(term: Node) -> object:
    """Two loads of one element are one value."""
    return (read.array, read.place) if isinstance(read := content_of(term), Read) else term


def _step(term: Node, total: Node, combine: str, identity: Node) -> Node | None:
    """What `term` combines with `total`, if that is all it does with it."""
    if term is total:
        return identity
    if term.op == "where" and term.args[0].op in ("gt", "ge") and total in term.args[0].args:
        test, arms = (tuple(map(_value_of, pair)) for pair in (term.args[0].args, term.args[1:]))
        if {test: "maximum", test[::-1]: "minimum"}.get(arms) == combine:
            return term.args[0].args[term.args[0].args[0] is total]
    if term.op == "where":
        first, second = (_step(arm, total, combine, identity) for arm in term.args[1:])
        return first and second and apply("where", term.args[0], first, second)
    subtracts = term.op == "sub" and combine == "add"
    for side in (0,) if subtracts else (0, 1) if term.op == combine else ():
        if (inner := _step(term.args[side], total, combine, identity)) is not None:
            other = term.args[1 - side]
            return other if inner is identity and not subtracts else apply(term.op, inner, other)
    return None


def _conditions_in(truth: Any) -> list[Any]:
    """What it says about iterators and sizes."""
    if not isinstance(truth, Node):
        return list(sympy.And.make_args(truth))
    if isinstance(content := content_of(truth), IndexTerm):
        return _conditions_in(content.expression)
    return (
        [fact for each in truth.args for fact in _conditions_in(each)] if truth.op == "and" else []
    )
