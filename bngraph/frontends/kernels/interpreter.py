"""Runs a kernel's syntax tree on a machine. What is known before a launch stays plain Python."""

import ast
import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from bngraph.frontends.kernels.machine import KernelError, Machine, Tile
from bngraph.frontends.traces import Site

# For each operator: Python's function, and the machine's operation.
_OPERATORS: dict[type, tuple[Callable[..., Any], str]] = {
    ast.Add: (operator.add, "add"), ast.Sub: (operator.sub, "sub"),
    ast.Mult: (operator.mul, "mul"), ast.Div: (operator.truediv, "div"),
    ast.FloorDiv: (operator.floordiv, "quotient"), ast.Mod: (operator.mod, "remainder"),
    ast.Pow: (operator.pow, "pow"), ast.LShift: (operator.lshift, "left_shift"),
    ast.RShift: (operator.rshift, "right_shift"), ast.BitAnd: (operator.and_, "and"),
    ast.BitOr: (operator.or_, "or"), ast.BitXor: (operator.xor, "bitwise_xor"),
    ast.Gt: (operator.gt, "gt"), ast.GtE: (operator.ge, "ge"), ast.Eq: (operator.eq, "eq"),
    ast.NotEq: (operator.ne, "ne"), ast.USub: (operator.neg, "neg"),
    ast.Invert: (operator.invert, "not"), ast.Not: (operator.not_, ""),
    ast.UAdd: (operator.pos, "stop_gradient"), ast.Is: (operator.is_, ""),
    ast.IsNot: (operator.is_not, ""), ast.In: (lambda item, items: item in items, ""),
    ast.NotIn: (lambda item, items: item not in items, ""),
}  # fmt: skip
_MIRRORED = {ast.Lt: ast.Gt, ast.LtE: ast.GtE}
_MOST_ROUNDS = 20_000


class Span(NamedTuple):
    """What a loop runs over. The index of an `unrolled` one is known before the launch."""

    start: Any
    stop: Any
    step: Any
    unrolled: bool = False


class Returned(NamedTuple):
    value: Any


@dataclass
class Interpreter:
    """One call of one function. A language says what names, attributes and calls mean."""

    machine: Machine
    # Empty for a library's function, whose statements are to be blamed on its caller.
    file: str
    variables: dict[str, Any]
    scope: Mapping[str, Any]

    def outer(self, value: Any) -> Any:
        """A value from outside the kernel, as the kernel sees it."""
        return value

    def attribute(self, owner: Any, name: str) -> Any:
        return self.outer(getattr(owner, name))

    def call(self, function: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        return function(*arguments, **keywords)

    def run(self, statements: Sequence[ast.stmt]) -> Returned | None:
        for position, statement in enumerate(statements):
            self._at(statement)
            if not isinstance(statement, ast.If):
                returned = self._execute(statement)
            elif _returns(statement):
                # What follows is reached on some ways only, so it joins each of them.
                return self._branch(statement, statements[position + 1 :])
            else:
                returned = self._branch(statement, [])
            if returned:
                return returned
        return None

    def _branch(self, statement: ast.If, rest: Sequence[ast.stmt]) -> Returned | None:
        ways = [*statement.body, *rest], [*statement.orelse, *rest]
        truth = self._truth(test := self.value(statement.test))
        return self._both(test, *ways) if truth is None else self.run(ways[not truth])

    def _at(self, node: ast.stmt | ast.expr) -> None:
        if self.file:
            self.machine.site = Site(self.file, node.lineno)

    def _execute(self, statement: ast.stmt) -> Returned | None:
        match statement:
            case ast.Assign(targets, value):
                found = self._at_run_time(self.value(value))
                for target in targets:
                    self._bind(target, found)
            case ast.AnnAssign(target, annotation, ast.expr() as value):
                known = "constexpr" in ast.unparse(annotation)
                found = self.value(value)
                self._bind(target, found if known else self._at_run_time(found))
            case ast.AugAssign(target, op, value):
                self._bind(target, self.operate(type(op), self.value(target), self.value(value)))
            case ast.Expr(value):
                self.value(value)
            case ast.Return(value):
                return Returned(value and self.value(value))
            case ast.For(target, over, body, []):
                self._for(target, self.value(over), body)
            case ast.While(test, body, []):
                self._while(test, body)
            case ast.Assert() | ast.Pass():
                pass
            case _:
                self.machine.refuse(
                    f"a statement of the kind {type(statement).__name__} is not known"
                )
        return None

    def _at_run_time(self, value: Any) -> Any:
        is_number = isinstance(value, float) or self.machine.is_integer(value)
        return self.machine.block(value) if is_number else value

    def _bind(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Name):
            self.variables[target.id] = value
        elif isinstance(target, ast.Tuple | ast.List):
            for part, item in zip(target.elts, value, strict=True):
                self._bind(part, self._at_run_time(item))
        else:
            raise KernelError(f"{ast.unparse(target)} cannot be assigned to")

    def _truth(self, value: Any) -> bool | None:
        if not isinstance(value, Tile):
            return bool(value)
        return self.machine.truth(self._condition(value))

    def _condition(self, value: Any) -> Tile:
        block = self.machine.block(value)
        return block if block.kind == "bool" else self.machine.apply("ne", block, 0)

    def _ways(self, test: Tile, *ways: Callable[[], Any]) -> Iterator[Any]:
        holds = self._condition(test)
        for condition, way in zip((holds, self.machine.apply("not", holds)), ways, strict=True):
            with self.machine.assuming(condition):
                found = way()
            yield found

    def _both(self, test: Tile, *bodies: Sequence[ast.stmt]) -> Returned | None:
        before, site = self.variables, self.machine.site

        def take(body: Sequence[ast.stmt]) -> tuple[Returned | None, dict[str, Any]]:
            self.variables = dict(before)
            return self.run(body), self.variables

        (first, ours), (second, theirs) = self._ways(
            test, lambda: take(bodies[0]), lambda: take(bodies[1])
        )
        self.machine.site = site
        if first or second:
            return Returned(self._either(test, *(each and each.value for each in (first, second))))
        self.variables = {n: self._either(test, ours[n], theirs[n]) for n in ours if n in theirs}
        return None

    def _either(self, test: Tile, first: Any, second: Any) -> Any:
        if first is second:
            return first
        if isinstance(first, tuple):
            parts = [self._either(test, *pair) for pair in zip(first, second, strict=True)]
            return getattr(first, "_make", tuple)(parts)
        return self.machine.apply("where", self._condition(test), first, second)

    def _for(self, target: ast.expr, span: Any, body: Sequence[ast.stmt]) -> None:
        if isinstance(span, Span) and span.unrolled and all(type(n) is int for n in span[:3]):
            span = range(*span[:3])
        if not isinstance(span, Span):
            for item in span:
                self._bind(target, item)
                self.run(body)
            return
        assigned = {
            node.id
            for node in ast.walk(ast.Module(list(body), []))
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
        }
        before, site = self.variables, self.machine.site
        names = sorted(assigned & before.keys())
        pattern = tuple(self._at_run_time(before[name]) for name in names)

        def resume(blocks: list[Tile]) -> None:
            self.variables = before | dict(zip(names, _filled(pattern, iter(blocks)), strict=True))

        def round_of(index: Tile, blocks: list[Tile]) -> list[Tile]:
            resume(blocks)
            self._bind(target, index)
            if self.run(body):
                self.machine.refuse("it returns from inside a loop")
            self.machine.site = site
            after = _blocks_in(tuple(self.variables[name] for name in names))
            if len(after) != len(blocks):
                raise KernelError("a variable changes its type in a loop")
            return after

        start, stop, step = map(self.machine.block, span[:3])
        resume(self.machine.loop(start, stop, step, round_of, _blocks_in(pattern)))

    def _while(self, test: ast.expr, body: Sequence[ast.stmt]) -> None:
        for _ in range(_MOST_ROUNDS):
            self._at(test)
            truth = self._truth(self.value(test))
            if truth is None:
                self.machine.refuse("it is not known how often this `while` runs")
            if not truth:
                return
            self.run(body)
        raise KernelError(f"a loop does not end within {_MOST_ROUNDS:,} rounds")

    def value(self, node: ast.expr) -> Any:
        match node:
            case ast.Name(name) if name in self.variables:
                return self.variables[name]
            case ast.Name(name):
                if name not in self.scope:
                    raise KernelError(f"`{name}` is not defined")
                return self.outer(self.scope[name])
            case ast.Constant(constant):
                return constant
            case ast.BinOp(left, op, right):
                return self.operate(type(op), self.value(left), self.value(right))
            case ast.Call(function, arguments, keywords):
                callee, named = self.value(function), {k.arg: self.value(k.value) for k in keywords}
                named |= named.pop(None, {})
                return self.call(callee, self._items(arguments), {str(k): named[k] for k in named})
            case ast.Attribute(owner, name):
                return self.attribute(self.value(owner), name)
            case ast.Compare(left, [op], [right]):
                return self.operate(type(op), self.value(left), self.value(right))
            case ast.UnaryOp(op, operand):
                return self.operate(type(op), self.value(operand))
            case ast.BoolOp(op, values):
                return self._connected(values, isinstance(op, ast.And))
            case ast.IfExp(test, body, orelse):
                if (truth := self._truth(condition := self.value(test))) is not None:
                    return self.value(body if truth else orelse)
                ways = self._ways(condition, lambda: self.value(body), lambda: self.value(orelse))
                return self._either(condition, *ways)
            case ast.Tuple(items) | ast.List(items):
                return tuple(self._items(items))
            case ast.Slice(lower, upper, step):
                return slice(*(part and self.value(part) for part in (lower, upper, step)))
            case ast.Subscript(owner, index):
                return self._indexed(self.value(owner), self.value(index))
            case ast.ListComp(item, [ast.comprehension(target, over, [])]):
                return self._listed(item, target, self.value(over))
            case ast.JoinedStr():
                return ast.unparse(node)
        self.machine.refuse(f"`{ast.unparse(node)}` is an expression of a kind that is not known")

    def _items(self, nodes: Sequence[ast.expr]) -> list[Any]:
        groups = (
            self.value(n.value) if isinstance(n, ast.Starred) else [self.value(n)] for n in nodes
        )
        return [item for group in groups for item in group]

    def _listed(self, item: ast.expr, target: ast.expr, over: Any) -> tuple[Any, ...]:
        inner = type(self)(self.machine, self.file, dict(self.variables), self.scope)
        found = []
        for each in range(*over[:3]) if isinstance(over, Span) else over:
            inner._bind(target, each)
            found.append(inner.value(item))
        return tuple(found)

    def operate(self, op: type, *operands: Any) -> Any:
        if op in _MIRRORED:
            op, operands = _MIRRORED[op], operands[::-1]
        function, name = _OPERATORS[op]
        blocks = [each for each in operands if isinstance(each, Tile)]
        if blocks and op is ast.Not:
            return self.machine.apply("not", self._condition(blocks[0]))
        if blocks and op is ast.UAdd:
            return blocks[0]
        if not blocks or not name or any(each is None for each in operands):
            return function(*operands)
        return self.machine.apply(name, *operands)

    def _connected(self, nodes: Sequence[ast.expr], is_and: bool) -> Any:
        """Only what is known before the launch cuts it short."""
        joined, found = None, None
        for node in nodes:
            if isinstance(found := self.value(node), Tile):
                found = self._condition(found)
                joined = found if joined is None else (joined & found if is_and else joined | found)
            elif bool(found) != is_and:
                return found
        return found if joined is None else joined

    def _indexed(self, owner: Any, index: Any) -> Any:
        if not isinstance(owner, Tile):
            return self.outer(owner[index])
        for axis, item in enumerate(index if isinstance(index, tuple) else (index,)):
            if item is None:
                owner = self.machine.expanded(owner, axis)
            elif item != slice(None):
                raise KernelError("a block is indexed with nothing but `:` and `None`")
        return owner


@functools.lru_cache(maxsize=1024)
def _returns(statement: ast.stmt) -> bool:
    return any(isinstance(node, ast.Return) for node in ast.walk(statement))


def _blocks_in(value: Any) -> list[Tile]:
    if isinstance(value, tuple):
        return [block for item in value for block in _blocks_in(item)]
    return [value] if isinstance(value, Tile) else []


def _filled(pattern: Any, blocks: Iterator[Tile]) -> Any:
    if isinstance(pattern, tuple):
        return getattr(pattern, "_make", tuple)([_filled(item, blocks) for item in pattern])
    return next(blocks) if isinstance(pattern, Tile) else pattern
