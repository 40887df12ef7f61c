"""Evaluates derived graphs node by node, with no scheduler or back end in between."""

from bngraph.graph.binding import bind
from bngraph.graph.evaluation import evaluate


class Evaluator:
    def __init__(self, rule, case):
        options = rule.options(case.options)
        self.trace = trace = rule.trace(options.switches)
        shapes = {name: array.shape for name, array in case.inputs.items()}
        self.binding = bind(trace, options.layout, shapes, options.sizes)
        self.patterns = {name: each.pattern for name, each in trace.signature.inputs.items()}
        floats = {**trace.signature.floats, **case.floats}
        self.values = {node: floats[name] for name, node in trace.floats.items()}
        self.give(trace.inputs, case.inputs)
        for name, cotangent in trace.cotangents.items():
            self.patterns[name] = self.patterns[cotangent.attr] = self.binding.output_pattern(name)
        self.give(trace.cotangents, dict(zip(trace.outputs, case.cotangents, strict=True)))

    def give(self, nodes, arrays):
        for name, node in nodes.items():
            self.values[node] = self.binding.to_axes(arrays[name], self.patterns[name])

    def __call__(self, nodes):
        """Each node, shaped like the input, output or cotangent that its key names."""
        arrays = evaluate(nodes.values(), self.values, self.binding.sizes)
        return {
            name: self.binding.from_axes(array, self.patterns[name])
            for name, array in zip(nodes, arrays, strict=True)
        }
