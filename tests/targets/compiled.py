"""Emitted C++, built into one library and called by the names in its entry."""

from dataclasses import dataclass

import numpy as np

import bngraph as bg
from bngraph.checker.paddle_rule.library import Library, Unit, build
from bngraph.targets.paddle.entry import parse_entry

# A custom operator on eager tensors; a PIR program; one whose extents are all unknown.
ROUTES = ("eager", "static", "dynamic")


@dataclass(frozen=True)
class Compiled:
    library: Library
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
        attributes = [
            values[each.name] if each.name in values else _default(each)
            for each in parameters
            if not each.is_tensor
        ]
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
        headers = {name[:-2]: text for name, text in files.items() if name.endswith(".h")}
        # Several versions of one rule need a namespace each.
        space = f"version{len(units)}"
        source = "\n".join([f"namespace {space} {{", *headers.values(), "}"])
        functions = tuple(f"{space}::{name}" for name in headers)
        units.append(Unit(source, functions, options.get("paddle_api", "pir")))
    library = Library(build(units, folder))
    return {key: Compiled(library, *each) for key, each in entries.items()}
