"""Imports emitted Python, and calls it on NumPy arrays whatever its framework."""

import functools
import sys
import types

import jax
import numpy as np
import torch

import bngraph as bg
from bngraph.codegen.names import ascii_identifier

jax.config.update("jax_enable_x64", True)

TARGETS = ("numpy", "torch", "jax")


@functools.cache
def module_of(rule, target, **options):
    ((name, text),) = bg.emit(rule, to=target, **options).items()
    # torch.compile looks a function's module up by name.
    module = types.ModuleType(f"emitted_{len(sys.modules)}")
    sys.modules[module.__name__] = module
    exec(compile(text, name, "exec"), vars(module))
    return module


def function_of(rule, target, suffix="", **options):
    return getattr(module_of(rule, target, **options), rule.name + suffix)


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


def tensors_of(rule, arrays):
    declared = rule.signature.inputs.values()
    return [
        None if array is None else torch.tensor(array, requires_grad=each.differentiable)
        for each, array in zip(declared, arrays, strict=True)
    ]


def run(rule, target, arrays, cotangents, fixed=None, /, **options):
    """The outputs, and the gradients and new state by name. `fixed` is given at emission."""
    options = {ascii_identifier(name): value for name, value in options.items()}
    inputs = dict(zip(rule.signature.inputs, arrays, strict=True))
    roles = {name: each.role for name, each in rule.signature.inputs.items()}
    wrt = [name for name in inputs if roles[name] in ("data", "param")]
    runner = {"numpy": _run_numpy, "torch": _run_torch, "jax": _run_jax}[target]
    outputs, grads, after = runner(
        functools.partial(function_of, rule, target, **fixed or {}),
        rule,
        inputs,
        wrt,
        cotangents,
        options,
    )
    state = {name: after[name] for name in inputs if roles[name] == "state"}
    return as_tuple(outputs), {k: v for k, v in grads.items() if v is not None}, state


def _run_numpy(emitted, rule, inputs, wrt, cotangents, options):
    copies = {name: None if array is None else array.copy() for name, array in inputs.items()}
    result, saved = emitted("_forward")(*copies.values(), **options)
    grads = emitted("_backward")(*cotangents, **saved)
    return result, dict(zip(wrt, grads, strict=True)), copies


def _run_torch(emitted, rule, inputs, wrt, cotangents, options):
    tensors = dict(zip(inputs, tensors_of(rule, inputs.values()), strict=True))
    outputs = as_tuple(emitted()(*tensors.values(), **options))
    torch.autograd.backward(outputs, [torch.tensor(each) for each in cotangents])
    grads = {name: tensors[name].grad for name in wrt if tensors[name] is not None}
    return tuple(each.detach() for each in outputs), grads, tensors


def _run_jax(emitted, rule, inputs, wrt, cotangents, options):
    has_state = any(each.role == "state" for each in rule.signature.inputs.values())

    def forward(given):
        result = emitted()(*(inputs | given).values(), **options)
        outputs, state = result if has_state else (result, {})
        return as_tuple(outputs), state

    @jax.jit
    def both(given):
        outputs, pull_back, state = jax.vjp(forward, given, has_aux=True)
        return outputs, pull_back(tuple(cotangents))[0], state

    return both({name: inputs[name] for name in wrt})


def assert_close(found, wanted, tolerance=1e-11):
    """Arrays, or tuples or dictionaries of them."""
    if isinstance(wanted, dict):
        assert set(found) == set(wanted)
        found, wanted = tuple(found[name] for name in wanted), tuple(wanted.values())
    if isinstance(wanted, tuple):
        for each, other in zip(found, wanted, strict=True):
            assert_close(each, other, tolerance)
        return
    found, wanted = np.asarray(found, np.float64), np.asarray(wanted, np.float64)
    assert found.shape == wanted.shape
    limit = tolerance * np.abs(wanted).max(initial=1)
    np.testing.assert_allclose(found, wanted, rtol=0, atol=limit, equal_nan=False)
