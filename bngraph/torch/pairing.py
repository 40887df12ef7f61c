"""Finds `act(self.norm(x))` in a method's source, whatever else the method does.

Nothing but the pair is rewritten, and what it calls is looked at only when it runs. So this needs
no guard, and reaches the forwards that cannot be recorded.
"""

import ast
import copy
import inspect
from collections.abc import Callable, Collection
from functools import cache, update_wrapper
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple

from bngraph.frontends.tracing.surroundings import codes_in

_HELPER = "_bngraph_pair"


class Paired(NamedTuple):
    function: Callable[..., Any]
    # The attribute that holds each norm, and the source of what is applied to its result.
    pairs: tuple[tuple[str, str], ...]


class _Pairing(ast.NodeTransformer):
    def __init__(self, norms: Collection[str]) -> None:
        self.norms, self.pairs = norms, list[tuple[str, str]]()

    def _norm_called(self, node: ast.AST) -> str | None:
        match node:
            case ast.Call(ast.Attribute(ast.Name("self"), name), [argument], []):
                return name if name in self.norms and type(argument) is not ast.Starred else None
        return None

    def _paired(self, outer: ast.Call, inner: Any) -> ast.Call | None:
        """The activation and its settings are now read before the norm runs, so must be plain."""
        settings = [*outer.args[1:], *(each.value for each in outer.keywords)]
        parts = (node for each in (outer.func, *settings) for node in ast.walk(each))
        is_plain = all(
            isinstance(n, ast.Name | ast.Attribute | ast.Constant | ast.Load) for n in parts
        )
        if not (is_plain and (name := self._norm_called(inner))):
            return None
        self.pairs.append((name, ast.unparse(outer.func)))
        arguments = [outer.func, inner.func, inner.args[0], *outer.args[1:]]
        return ast.copy_location(
            ast.Call(ast.Name(_HELPER, ast.Load()), arguments, outer.keywords), inner
        )

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        return (node.args and self._paired(node, node.args[0])) or node

    def generic_visit(self, node: ast.AST) -> ast.AST:
        super().generic_visit(node)
        for block in (getattr(node, name, None) for name in ("body", "orelse")):
            for at in reversed(range(1, len(block))) if isinstance(block, list) else ():
                if self._merge(block, at - 1, block[at]):  # type: ignore[index, arg-type]
                    del block[at]  # type: ignore[union-attr]
        return node

    def _merge(self, block: list[ast.stmt], at: int, following: ast.stmt) -> bool:
        """Takes `h = act(h)` or `return act(h)` into the `h = self.norm(...)` before it."""
        match following:
            case ast.Assign([ast.Name(target)], ast.Call(args=[ast.Name(name), *_]) as outer):
                if target != name:
                    return False
            case ast.Return(ast.Call(args=[ast.Name(name), *_]) as outer):
                pass
            case _:
                return False
        if sum(isinstance(n, ast.Name) and n.id == name for n in ast.walk(outer)) > 1:
            return False
        match block[at]:
            case ast.Assign([ast.Name(own)], inner) if own == name:
                if call := self._paired(outer, inner):
                    block[at] = merged = copy.copy(following)
                    merged.value = call
                return call is not None
            case ast.If(body=body, orelse=others):
                merged_in = [
                    bool(b) and self._merge(b, len(b) - 1, following) for b in (body, others)
                ]
                for branch, is_merged in zip((body, others), merged_in, strict=True):
                    branch.extend([following] if any(merged_in) and not is_merged else [])
                return any(merged_in)
        return False


def _compiled(definition: ast.stmt, original: CodeType) -> CodeType:
    """Inside a function that has its free variables."""
    holder: Any = ast.parse(f"def holder({', '.join([_HELPER, *original.co_freevars])}): pass")
    holder.body[0].body = [definition]
    module = compile(ast.fix_missing_locations(holder), original.co_filename, "exec")
    return next(code for code in codes_in(module) if code.co_name == original.co_name)


def _essence(code: CodeType) -> list[object]:
    """A call's bytes depend on whether its module imports the name, so they are left out."""
    return [
        (
            each.co_names,
            each.co_varnames,
            [c for c in each.co_consts if not isinstance(c, CodeType | str)],
        )
        for each in codes_in(code)
    ]


def _decorated_like(wrapper: Any, inner: Paired) -> Paired | None:
    """A copy of a decorator's wrapper, which calls the rewritten function."""
    written, cells = wrapper.__wrapped__, wrapper.__closure__ or ()
    holds = [_holds(cell, written) for cell in cells]
    if not any(holds):
        return None
    own = CellType(update_wrapper(inner.function, written))
    closure = tuple(own if is_it else cell for cell, is_it in zip(cells, holds, strict=True))
    new = FunctionType(wrapper.__code__, wrapper.__globals__, None, wrapper.__defaults__, closure)
    new.__kwdefaults__ = wrapper.__kwdefaults__
    return Paired(new, inner.pairs)


def _holds(cell: CellType, value: object) -> bool:
    try:
        return cell.cell_contents is value
    except ValueError:
        return False


@cache
def paired(function: Any, norms: frozenset[str], helper: Callable[..., Any]) -> Paired | None:
    """`function`, with each pair as `helper(act, norm, x, ...)`. `None` if it has none."""
    if isinstance(function, FunctionType) and hasattr(function, "__wrapped__"):
        inner = paired(function.__wrapped__, norms, helper)
        return inner and _decorated_like(function, inner)
    code = getattr(function, "__code__", None)
    if not isinstance(function, FunctionType) or code is None or norms.isdisjoint(code.co_names):
        return None
    try:
        lines, first = inspect.getsourcelines(code)
        tree: Any = ast.parse("if True:\n" * lines[0][0].isspace() + "".join(lines))
    except (OSError, SyntaxError):
        return None
    ast.increment_lineno(tree, first - 1 - lines[0][0].isspace())
    definition = tree.body[0].body[0] if isinstance(tree.body[0], ast.If) else tree.body[0]
    # The file may have been edited since it was imported.
    if getattr(definition, "name", "") != code.co_name or _essence(
        _compiled(definition, code)
    ) != _essence(code):
        return None
    pairing = _Pairing(norms)
    new = _compiled(pairing.visit(definition), code)
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    closure = tuple(cells.get(name, CellType(helper)) for name in new.co_freevars)
    rewritten = FunctionType(new, function.__globals__, None, function.__defaults__, closure)
    rewritten.__kwdefaults__ = function.__kwdefaults__
    return Paired(rewritten, tuple(pairing.pairs)) if pairing.pairs else None
