"""Emitted C++, built into one library and called by the names in its entry."""

import re
from dataclasses import dataclass

import numpy as np

import bngraph as bg
from bngraph.checker.paddle_rule.library import CompiledRules, Unit, build
from bngraph.targets.paddle.schema.entry import parse_entry
from tests.targets.emitted import assert_close

# A custom operator on eager tensors, or a PIR program with no, the first or all extents unknown.
ROUTES = ("eager", "static", "batch", "dynamic")
RENAMED = {"float": "float_value", "dtype": "dtype_value", "new": "new_value", "ε": "epsilon"}


@dataclass(frozen=True)
class Compiled:
    library: CompiledRules
    entry: object
    number: int

    def grad(self, values, route="eager", wanted=None):
        """The gradients that were set, by name."""
        asked = [wanted is None or name in wanted for name in self.entry.outputs]
        results = self._call(self.number, self.entry.arguments, values, asked, route)
        pairs = zip(self.entry.outputs, results, strict=False)
        return {name: result for name, result in pairs if result is not None}

    def forward(self, values, route="eager"):
        forward = self.entry.forward
        results = self._call(self.number + 1, forward.parameters, values, [], route)
        return dict(zip(forward.results, results, strict=False))

    def _call(self, number, parameters, values, asked, route):
        tensors = [values[each.name] for each in parameters if each.is_tensor]
        tensors = [each if each is None else np.array(each, order="C") for each in tensors]
        values = {each.name: _default(each) for each in parameters if each.default} | values
        attributes = [values[each.name] for each in parameters if not each.is_tensor]
        return self.library.call(number, tensors, [*attributes, *asked], route)


def _default(parameter):
    text = parameter.default
    return text.strip('"') if parameter.type == "str" else {"true": 1, "false": 0}.get(text, text)


def compile_all(emissions, folder):
    """`emissions` has, under any keys, a rule and the keywords to emit it with."""
    units, entries = [], {}
    for key, (rule, options) in emissions.items():
        files = bg.emit(rule, to="paddle", **options)
        (text,) = (text for name, text in files.items() if name.endswith("_backward.yaml"))
        entries[key] = parse_entry(text, ""), sum(len(unit.functions) for unit in units)
        headers = {
            name[:-2]: re.sub("#include.*", "", text)
            for name, text in files.items()
            if name.endswith(("_grad.h", "_decomp.h"))
        }
        # Several versions of one rule need a namespace each.
        space = f"version{len(units)}"
        source = "\n".join([f"namespace {space} {{", *headers.values(), "}"])
        functions = tuple(f"{space}::{name}" for name in headers)
        units.append(Unit(source, functions, options.get("paddle_api", "pir")))
    library = CompiledRules(build(units, folder))
    return {key: Compiled(library, *each) for key, each in entries.items()}


def check_operator(operator, call, route, tolerance=1e-11):
    """A generated operator's forward, and then its gradients, against the NumPy back end."""
    outputs, cotangents, grads, state = call.expected()
    forward = operator.entry.forward
    names = dict(zip(call.rule.signature.inputs, forward.tensors, strict=True))
    values = {each.name: _default(each) for each in forward.parameters if each.default}
    values |= zip(names.values(), call.arrays(), strict=True)
    values |= {RENAMED.get(name, name): value for name, value in call.options.items()}
    values["data_format"] = call.options.get("layout", "NCHW")
    results = operator.forward(values, route)
    assert_close(tuple(results.values())[: len(outputs)], outputs, tolerance)
    assert_close({name: results.get(f"{name}_out", values[name]) for name in state}, state)
    values |= results | dict(zip((f"{name}_grad" for name in results), cotangents, strict=False))
    wanted = {f"{names[name]}_grad": grad for name, grad in grads.items()}
    assert_close(operator.grad(values, route), wanted, tolerance)
    for name in wanted if route == "eager" else ():
        assert_close(operator.grad(values, wanted=[name]), {name: wanted[name]}, tolerance)
