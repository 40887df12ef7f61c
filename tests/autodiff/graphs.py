"""Evaluates derived graphs node by node, with no scheduler or back end in between."""

from bngraph.autodiff import backward_of, jvp_of, second_order_of
from bngraph.graph.binding import bind
from bngraph.graph.evaluation import evaluate
from tests import references
from tests.references import error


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


def check_all_orders(rule, case, tolerance=1e-11):
    run = Evaluator(rule, case)
    trace = run.trace
    wanted = references.expected(case)
    tangents = references.sample_tangents(case)
    by_input, by_cotangent = references.expected_second_order(case, tangents)
    cotangents = [node.attr for node in trace.cotangents.values()]

    def compare(nodes, arrays):
        assert list(nodes) == list(arrays)
        for name, found in run(nodes).items():
            assert error(found, arrays[name]) < tolerance, name

    compare(trace.outputs, dict(zip(trace.outputs, wanted.outputs, strict=True)))
    compare({k: trace.updates.get(k, trace.inputs[k]) for k in wanted.state}, wanted.state)
    for derivative, arrays in [
        (backward_of(trace), wanted.grads),
        (jvp_of(trace), dict(zip(trace.outputs, by_cotangent, strict=True))),
        (second_order_of(trace), by_input | dict(zip(cotangents, by_cotangent, strict=True))),
    ]:
        run.give(derivative.tangents, tangents)
        compare(derivative.plain, arrays)
        compare(derivative.results, arrays)
