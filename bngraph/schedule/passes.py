"""The forward and backward programs of one mode, joined by what the forward saves."""

from collections.abc import Collection, Iterable
from functools import cache

from bngraph.autodiff import backward_of
from bngraph.errors import ArrayError
from bngraph.graph.node import ZERO, Node, const, input_node, substitute, substitution, walk
from bngraph.graph.trace import Trace, unused_name
from bngraph.schedule.hoisting import hoist
from bngraph.schedule.program import Program, Result, relabel
from bngraph.schedule.saving import cheapest_cut
from bngraph.schedule.thrift import gates_in


class Passes:
    """`absent` names the parameters and state that the call gives as `None`.

    `Thrift` explains the last two arguments.
    """

    def __init__(
        self,
        trace: Trace,
        absent: frozenset[str],
        redone: frozenset[Node] = frozenset(),
        keeps_outputs: bool = False,
    ) -> None:
        self.trace = trace
        declared = trace.signature.inputs
        derivative = backward_of(trace)
        updates = {name: node for name, node in trace.updates.items() if name not in absent}
        gradients = {n: derivative.results[n] for n in trace.differentiable if n not in absent}
        roots = [*trace.outputs.values(), *updates.values(), *gradients.values()]
        constants = {
            trace.inputs[name]: const(declared[name].init or 0)
            for name in absent
            if declared[name].role == "param"
        }
        filled = substitution(roots, constants)
        hoisted = hoist(filled[root] for root in roots)
        image = {node: hoisted.get(new, new) for node, new in filled.items()}
        self.outputs = {name: image[node] for name, node in trace.outputs.items()}
        self.updates = {name: image[node] for name, node in updates.items()}
        self.gradients = {name: image[node] for name, node in gradients.items()}
        self.labels = relabel({**trace.labels, **derivative.labels}, image)

        forward = walk([*self.outputs.values(), *self.updates.values()])
        for name in declared:
            if name in absent and trace.inputs[name] in forward:
                raise ArrayError(f"{name} is None, but {trace.name} reads it in this mode")
        self.given = {n: node for n, node in trace.inputs.items() if n not in absent}
        self.given |= trace.floats
        self._taken = {*self.given, *(node.attr for node in trace.cotangents.values())}
        self.output_names = {name: self._claim(name) for name in self.outputs}
        self.gradient_names = {name: self._claim(f"d{name}") for name in self.gradients}
        state = [self.given[n] for n in declared if declared[n].role == "state" and n not in absent]
        cut = cheapest_cut(
            self.gradients.values(),
            forward,
            list(self.given.values()),
            state,
            trace.short_axes,
            {image[node] for node in redone if node in image},
        )
        gates = gates_in(self.outputs.values(), cut) if keeps_outputs else {}
        # State is copied, because another forward may update it before this backward runs.
        self.saved = {
            node.attr if node.op == "input" and node not in state else self._saved_name(node): node
            for node in cut
            if node not in gates
        }
        # How the backward's arrays, by name, give each value that it does not compute.
        self.recalled = {
            node: input_node(name, node.axes, boolean=node.boolean)
            for name, node in self.saved.items()
        }
        for gate, (output, test) in gates.items():
            name = next(self.output_names[y] for y, node in self.outputs.items() if node is output)
            self.saved[name] = output
            (self.recalled[gate],) = substitute([test], {output: input_node(name, output.axes)})
        if gates:
            tests = {node: gates[node][1] if node in gates else node for node in cut}
            tested = substitute(self.gradients.values(), tests)
            self.gradients = dict(zip(self.gradients, tested, strict=True))
        self.forward = cache(self._forward)
        self.backward = cache(self._backward)

    def _claim(self, name: str) -> str:
        name = unused_name(name, self._taken)
        self._taken.add(name)
        return name

    def _saved_name(self, node: Node) -> str:
        if node.op == "input":
            return self._claim(f"old_{node.attr}")
        return self._claim(self.labels.get(node, "gate" if node.boolean else "saved"))

    def _forward(self, updated: frozenset[str], saving: bool) -> Program:
        trace = self.trace
        results = [
            Result(self.output_names[name], node, trace.outputs[name].axes)
            for name, node in self.outputs.items()
        ]
        results += [
            Result(name, node, node.axes)
            for name, node in self.saved.items()
            if saving and name not in self.given and name not in self.output_names.values()
        ]
        results += [
            Result(name, node, trace.inputs[name].axes)
            for name, node in self.updates.items()
            if name in updated
        ]
        given = self.given | _positions(result.node for result in results)
        return Program(f"{trace.name} forward", given, tuple(results), self.labels)

    def _backward(
        self, wrt: tuple[str, ...], added: Collection[str], silent: Collection[str]
    ) -> Program:
        """`added` gradients accumulate in place. The outputs in `silent` send back nothing."""
        trace = self.trace
        nodes = [self.gradients[name] for name in wrt]
        if len(silent) == len(trace.outputs):
            nodes = [ZERO] * len(wrt)
        elif silent:
            nodes = substitute(nodes, {trace.cotangents[name]: ZERO for name in silent})
        available = self.saved | {node.attr: node for node in trace.cotangents.values()}
        read = set(walk(nodes, stop=set(available.values())))
        given = {name: node for name, node in available.items() if node in read}
        given |= _positions(node for node in walk(nodes, stop=set(given.values())) if not node.args)
        results = []
        for name, node in zip(wrt, nodes, strict=True):
            axes, target = trace.inputs[name].axes, self.gradient_names[name]
            if name in added:
                given[target] = input_node(f"#{target}", axes)
            results.append(Result(target, given[target] + node if name in added else node, axes))
        return Program(f"{trace.name} backward", given, tuple(results), self.labels)


def _positions(roots: Iterable[Node]) -> dict[str, Node]:
    """Kernels read them from small arrays, which the call path supplies."""
    return {f"#position of {node.attr}": node for node in walk(roots) if node.op == "position"}
