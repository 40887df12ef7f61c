"""Rewrites a C function as statements for the kernel interpreter, with C's own line numbers."""

import ast
import itertools
from collections import ChainMap
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

from pycparser import c_ast

from bngraph.frontends.c.parsing import CSource, CType, descendants
from bngraph.frontends.kernels.session import stop_at
from bngraph.frontends.traces import Site

_STEPS = {"++": "+", "p++": "+", "--": "-", "p--": "-"}
_CALLED = {"/": "divide", "==": "equals"}
# For a loop's test: what to add to its bound so that the bound is never reached.
_ENDS = {"<": 0, "<=": 1, ">": 0, ">=": -1}


class CVariable(NamedTuple):
    name: str
    type: CType


def _changed(node: Any) -> Any:
    """What an assignment or an increment changes."""
    if isinstance(node, c_ast.UnaryOp) and node.op in _STEPS:
        return node.expr
    return getattr(node, "lvalue", None)


def _assigned(*roots: Any) -> set[str]:
    targets = (_changed(node) for root in roots for node in descendants(root))
    return {each.name for each in targets if isinstance(each, c_ast.ID)}


def _listed(node: Any) -> list[Any]:
    if isinstance(node, c_ast.ExprList | c_ast.DeclList):
        return list(node)
    return [] if node is None else [node]


class Translation:
    """Each variable gets a name of its own, since C's blocks may hide one another's."""

    def __init__(self, program: CSource, function: str) -> None:
        self._program, self._numbers = program, itertools.count()
        self._scope = ChainMap[str, CVariable]()
        # The increments inside the present statement, which take effect after it.
        self._later: list[Any] = []
        definition = program.functions[function]
        self.file = definition.coord.file
        if not isinstance(definition, c_ast.FuncDef):
            self._refuse(definition, f"the body of `{function}` is elsewhere, or is no standard C")
        self.result = program.type_of(definition.decl.type.type)
        self.parameters = [self._declare(*each) for each in program.parameters(function).items()]
        self.statements = self._block([definition.body])

    def _refuse(self, node: Any, reason: str) -> NoReturn:
        stop_at(Site(node.coord.file, node.coord.line) if node.coord else None, reason)

    def _declare(self, name: str, type: CType) -> CVariable:
        self._scope[name] = CVariable(f"v{next(self._numbers)}", type)
        return self._scope[name]

    def _python(self, text: str, origin: Any) -> Any:
        statement = ast.parse(text).body[0]
        return ast.increment_lineno(statement, origin.coord.line - 1)

    def _block(self, nodes: Sequence[Any]) -> list[ast.stmt]:
        self._scope = self._scope.new_child()
        statements = [each for node in nodes if node for each in self._statement(node)]
        self._scope = self._scope.parents
        return statements

    def _statement(self, node: Any) -> list[ast.stmt]:
        match node:
            case c_ast.Compound():
                return self._block(node.block_items or ())
            case c_ast.EmptyStatement() | c_ast.Pragma():
                return []
            case c_ast.ExprList() | c_ast.DeclList():
                return [each for part in node for each in self._statement(part)]
            case c_ast.For():
                self._scope = self._scope.new_child()
                statements = self._loop(node)
                self._scope = self._scope.parents
                return statements
            case c_ast.If():
                branch = self._python(f"if truth({self._pure(node.cond)}): pass", node)
                branch.body, branch.orelse = self._block([node.iftrue]), self._block([node.iffalse])
                return [branch]
            case c_ast.Assignment(rvalue=c_ast.Assignment(lvalue=c_ast.ID() as inner)):
                outer = c_ast.Assignment(node.op, node.lvalue, inner, node.coord)
                return [*self._statement(node.rvalue), *self._statement(outer)]
            case c_ast.Return():
                return [self._python(f"return {self._pure(node.expr) if node.expr else ''}", node)]
        self._later = []
        first, later = self._python(self._effect(node), node), self._later
        return [first, *(each for step in later for each in self._statement(step))]

    def _effect(self, node: Any) -> str:
        if isinstance(node, c_ast.Decl):
            type = self._program.type_of(node)
            if (
                not type.kind
                or type.pointers > 1
                or (node.storage not in ([], ["register"]) and not type.is_const)
            ):
                self._refuse(
                    node, f"`{node.name}` is static, or is no number and no pointer to one"
                )
            variable = self._declare(node.name, type)
            value = (
                self._value(node.init) if node.init else f"undefined({node.name!r}, {type.kind!r})"
            )
            if isinstance(node.type, c_ast.ArrayDecl):
                value = f"local_array({self._value(node.type.dim)}, {type.kind!r})"
            return self._assignment(variable, value)
        if (target := _changed(node)) is None:
            return self._value(node)
        is_step = isinstance(node, c_ast.UnaryOp)
        op, value = (_STEPS[node.op], "1") if is_step else (node.op[:-1], self._value(node.rvalue))
        if isinstance(target, c_ast.ID) and target.name in self._scope:
            variable = self._scope[target.name]
            return self._assignment(variable, _binary(op, variable.name, value) if op else value)
        address = self._address(target)
        return f"store({address}, {_binary(op, f'load({address})', value) if op else value})"

    def _assignment(self, variable: CVariable, value: str) -> str:
        kind, pointers, _ = variable.type
        return f"{variable.name} = converted({value}, {kind!r}, {pointers})"

    def _loop(self, node: Any) -> list[ast.stmt]:
        before = self._statement(node.init) if node.init else []
        test, steps = node.cond, _listed(node.next)
        counter = getattr(getattr(test, "left", None), "name", "?")
        own = [each for each in steps if getattr(_changed(each), "name", "") == counter]
        if len(own) != 1 or test.op not in _ENDS or own[0].op not in (*_STEPS, "+=", "-="):
            self._refuse(node, "this loop is not of the form `for (i = a; i < b; i += c)`")
        steps.remove(own[0])
        amount = getattr(own[0], "rvalue", None)
        read = {
            each.name
            for each in (*descendants(test), *descendants(amount))
            if isinstance(each, c_ast.ID)
        }
        sign = _STEPS.get(own[0].op, own[0].op[0])
        variable = self._scope.get(counter)
        if read & _assigned(node.stmt, *steps) or counter in (
            getattr(e, "name", "") for e in (*descendants(test.right), *descendants(amount))
        ):
            self._refuse(node, "this loop changes its own counter or bound")
        if not variable or variable.type.pointers or (sign == "+") != (test.op[0] == "<"):
            self._refuse(node, "this loop does not count towards its bound")
        if variable.type.kind not in ("int32", "int64", *["uint32", "uint64"] * (sign == "+")):
            self._refuse(node, f"this loop's counter is a {variable.type.kind}")
        end, step = (
            f"{self._pure(test.right)} + {_ENDS[test.op]}",
            self._pure(amount) if amount else 1,
        )
        loop = self._python(
            f"for {variable.name} in span({variable.name}, {end}, {sign}{step}): pass", node
        )
        loop.body = [*self._block([node.stmt]), *self._block(steps)]
        spent = self._assignment(variable, f"undefined({counter!r}, {variable.type.kind!r})")
        return [*before, loop, self._python(spent, node)]

    def _address(self, node: Any) -> str:
        if isinstance(node, c_ast.ArrayRef):
            return f"({self._value(node.name)} + {self._value(node.subscript)})"
        if isinstance(node, c_ast.UnaryOp) and node.op == "*":
            return self._value(node.expr)
        self._refuse(node, "it uses a struct, a global variable or the address of a local one")

    def _pure(self, node: Any) -> str:
        if any(map(_changed, descendants(node))):
            self._refuse(node, "a test or a choice also changes something")
        return self._value(node)

    def _value(self, node: Any) -> str:
        match node:
            case c_ast.ID() if node.name in self._scope:
                return self._scope[node.name].name
            case c_ast.ID() if constant := self._program.constants.get(node.name):
                scope, self._scope = self._scope, ChainMap()
                value, self._scope = self._pure(constant.init), scope
                return f"converted({value}, {self._program.type_of(constant).kind!r}, 0)"
            case c_ast.Constant() if (
                node.type in ("float", "double") and "x" not in node.value.lower()
            ):
                return f"number({float(node.value.rstrip('fF'))!r})"
            case c_ast.Constant() if "int" in node.type:
                digits = node.value.rstrip("uUlL")
                value = f"number({int(digits, 8 if digits.isdigit() and digits[0] == '0' else 0)})"
                return f"converted({value}, 'uint64', 0)" if "unsigned" in node.type else value
            case c_ast.Constant() if node.type == "string":
                return "None"
            case c_ast.Cast():
                type = self._program.type_of(node.to_type)
                return f"converted({self._value(node.expr)}, {type.kind!r}, {type.pointers})"
            case c_ast.UnaryOp(op="sizeof") if isinstance(node.expr, c_ast.Typename):
                type = self._program.type_of(node.expr)
                return f"size_of({'' if type.pointers else type.kind!r})"
            case c_ast.UnaryOp(
                op="sizeof",
                expr=c_ast.UnaryOp(op="*", expr=c_ast.ID(name=name))
                | c_ast.ArrayRef(name=c_ast.ID(name=name)),
            ) if name in self._scope:
                return f"size_of({self._scope[name].type.kind!r})"
            case c_ast.UnaryOp(op="p++" | "p--") if isinstance(node.expr, c_ast.ID):
                self._later.append(node)
                return self._value(node.expr)
            case c_ast.UnaryOp(op="&"):
                return self._address(node.expr)
            case c_ast.ArrayRef() | c_ast.UnaryOp(op="*"):
                return f"load({self._address(node)})"
            case c_ast.UnaryOp(op="-" | "+"):
                return f"({node.op}{self._value(node.expr)})"
            case c_ast.UnaryOp(op="!"):
                return f"(not truth({self._value(node.expr)}))"
            case c_ast.BinaryOp(op="&&" | "||"):
                left, right = (f"truth({self._pure(each)})" for each in node)
                if not any(isinstance(each, c_ast.FuncCall) for each in descendants(node.right)):
                    return f"({left} {'and' if node.op == '&&' else 'or'} {right})"
            case c_ast.BinaryOp():
                return _binary(node.op, self._value(node.left), self._value(node.right))
            case c_ast.TernaryOp():
                test, first, second = map(self._pure, node)
                return f"({first} if truth({test}) else {second})"
            case c_ast.FuncCall() if isinstance(node.name, c_ast.ID):
                return (
                    f"call({node.name.name!r}, {', '.join(map(self._value, _listed(node.args)))})"
                )
        what = f"`{node.name}`" if isinstance(node, c_ast.ID) else f"this {_kind_of(node)}"
        self._refuse(node, f"a proof cannot follow {what}")


def _kind_of(node: Any) -> str:
    name = type(node).__name__
    return (
        f"`{name.lower()}`"
        if name in ("While", "Break", "Continue", "Goto", "Switch")
        else "construct"
    )


def _binary(op: str, left: str, right: str) -> str:
    if op == "!=":
        return f"(not equals({left}, {right}))"
    return f"{_CALLED[op]}({left}, {right})" if op in _CALLED else f"({left} {op} {right})"
