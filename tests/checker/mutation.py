"""Single edits of the Triton kernels, and a judge of them that owes nothing to bngraph.

The judge is this file as a program. It runs each source file that it is told of in Triton's own
interpreter, with a check of bounds, and compares it with float64 autograd of a plain forward.
"""

import ast
import contextlib
import copy
import importlib.util
import sys
from pathlib import Path

KERNELS = sorted(Path(__file__).with_name("triton_kernels").glob("[a-z]*.py"))
SHAPES = [(1, 1), (3, 5), (4, 8), (2, 37), (21, 3), (9, 18), (1, 16), (2, 2), (5, 17), (3, 9)]
_OPERATORS = {
    ast.Add: ast.Sub, ast.Sub: ast.Add, ast.Mult: ast.Add, ast.Div: ast.Mult,
    ast.BitAnd: ast.BitOr, ast.Lt: ast.LtE, ast.GtE: ast.Gt, ast.Mod: ast.FloorDiv,
}  # fmt: skip
_NAMES = {
    "cols": "rows", "rows": "cols", "BLOCK": "cols", "x": "dy", "dy": "x", "a": "b", "unit": "r",
    "shift": "tilt", "across": "down", "R": "C", "y": "dy", "parts": "cols",
}  # fmt: skip


def _edits(node):
    """What a node may be replaced with."""
    edited = copy.copy(node)
    match node:
        case ast.BinOp(left, op, right):
            yield left
            if type(op) in _OPERATORS:
                yield ast.BinOp(left, _OPERATORS[type(op)](), right)
        case ast.Compare(left, [op], rights):
            yield ast.Compare(left, [_OPERATORS[type(op)]()], rights)
        case ast.AugAssign(target, _, value):
            yield ast.Assign([target], value, lineno=0)
        case ast.Constant(int() | float() as number) if number is not True:
            yield ast.Constant(number + 1)
        case ast.Name(name, ast.Load()) if name in _NAMES:
            yield ast.Name(_NAMES[name])
        case ast.Call(ast.Attribute(owner, "contiguous")) if ast.unparse(owner) == "dy":
            yield owner
        case ast.Call(ast.Attribute(owner, "zeros_like" | "atomic_add" as name)):
            edited.func = ast.Attribute(owner, "store" if "add" in name else "empty_like")
            yield edited
        case ast.Call(ast.Attribute(_, "load" | "store"), _, [_, *_]):
            edited.keywords = []
            yield edited


class _Replacing(ast.NodeTransformer):
    def __init__(self, old, new):
        self.old, self.new = old, new

    def visit(self, node):
        return self.new if node is self.old else self.generic_visit(node)


def mutants(files=KERNELS):
    """The source of each, by a name that says where the edit is."""
    found = {}
    for file in files:
        text = file.read_text()
        for position, node in enumerate(ast.walk(ast.parse(text))):
            for number, edit in enumerate(_edits(node)):
                tree = ast.parse(text)
                old = list(ast.walk(tree))[position]
                name = f"{file.stem}_{node.lineno}_{node.col_offset}_{position}_{number}"
                found[name] = ast.unparse(_Replacing(old, edit).visit(tree))
    return found


def load(path):
    # Under its own name the file would hide any installed package of that name from later tests.
    spec = importlib.util.spec_from_file_location(f"loaded_{len(sys.modules)}", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@contextlib.contextmanager
def _checking_bounds():
    from unittest import mock

    import numpy as np
    import torch
    from triton.runtime import interpreter

    spans, builder = [], interpreter.InterpreterBuilder

    def launch(executor, *given, real=interpreter.GridExecutor.__call__, **named):
        storages = [each.untyped_storage() for each in given if torch.is_tensor(each)]
        spans[:] = [(each.data_ptr(), each.nbytes()) for each in storages]
        return real(executor, *given, **named)

    def checked(name, pointer_at, mask_at):
        real = getattr(builder, name)

        def method(self, *given):
            addresses = given[pointer_at].data[given[mask_at].data.astype(bool)].astype(np.int64)
            inside = [(start <= addresses) & (addresses < start + n) for start, n in spans]
            if not any(each.all() for each in inside):
                raise IndexError("outside its array")
            return real(self, *given)

        return mock.patch.object(builder, name, method)

    with (
        mock.patch.object(interpreter.GridExecutor, "__call__", launch),
        checked("create_masked_load", 0, 1),
        checked("create_masked_store", 0, 2),
        checked("create_atomic_rmw", 1, 3),
    ):
        yield


def _agrees(module, shape, transposed):
    import torch

    def drawn(*lengths):
        return torch.randn(lengths, dtype=torch.float64, requires_grad=True)

    x, scale, bias, eps = drawn(*shape), drawn(shape[1]), drawn(shape[1]), 0.25
    centred = x - x.mean(-1, keepdim=True) * (module.RULE == "layer_norm")
    scaled = centred / ((centred**2).mean(-1, keepdim=True) + eps).sqrt() * scale
    other = drawn(*shape)
    given, expected = {
        "rms_norm": ((x, scale, eps), scaled),
        "layer_norm": ((x, scale, bias, eps), scaled + bias),
        "softmax": ((x,), x.exp() / x.exp().sum(-1, keepdim=True)),
        "swiglu": ((x, other), x / (1 + (-x).exp()) * other),
    }[module.RULE]
    dy = (drawn(*shape[::-1]).T if transposed else drawn(*shape)).detach()
    inputs, actual = list(filter(torch.is_tensor, given)), module.Layer.apply(*given)
    wanted, found = ((y, *torch.autograd.grad(y, inputs, dy)) for y in (expected, actual))
    return all(torch.allclose(*pair, 1e-5, 1e-6) for pair in zip(wanted, found, strict=True))


def _judgement(path):
    """A mutant that raises at some shapes only is judged by the others."""
    module, answers = load(path), []
    for number, shape in enumerate(SHAPES):
        try:
            answers.append(_agrees(module, shape, transposed=number % 2))
        except Exception as error:
            answers.append(False if "outside its array" in repr(error) else None)
        if answers[-1] is False:
            return "wrong"
    return "right" if all(answers) else "raises"


if __name__ == "__main__":
    import torch

    # `empty` then gives NaN.
    torch.use_deterministic_algorithms(True)
    torch.manual_seed(0)
    with _checking_bounds():
        for line in sys.stdin:
            print(_judgement(line.strip()), flush=True)
