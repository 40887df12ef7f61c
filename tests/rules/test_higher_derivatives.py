"""The JVP and the double backward are graphs like any other, so the back ends must run them."""

from inspect import Parameter, Signature

import pytest

import bngraph as bg
from bngraph import rules
from bngraph.autodiff import jvp_of, second_order_of
from bngraph.graph.node import ZERO
from tests import references
from tests.rules.calls import GRAPH_IDS, GRAPHS, assert_close


def as_rule(trace, nodes, results):
    """A rule whose inputs are `nodes`, and whose forward computes `results`."""

    def derivative(*arrays, **floats):
        return tuple(bg.stop_gradient(bg.Tensor(result)) for result in results)

    derivative.__signature__ = Signature(
        [Parameter(node.attr, Parameter.POSITIONAL_OR_KEYWORD) for node in nodes]
        + [Parameter(name, Parameter.KEYWORD_ONLY, default=0.0) for name in trace.floats]
    )
    patterns = {node: str(trace.pattern_of(node)) for node in nodes}
    return bg.rule(**{n.attr: bg.mask(p) if n.boolean else p for n, p in patterns.items()})(
        derivative
    )


@pytest.mark.sample(12)
@pytest.mark.parametrize("derivative_of", [jvp_of, second_order_of])
@pytest.mark.parametrize(("name", "switches"), GRAPHS, ids=GRAPH_IDS)
def test_on_each_back_end(name, switches, derivative_of, library):
    case, trace = references.sample(name, switches), getattr(rules, name).trace(switches)
    derivative, tangents = derivative_of(trace), references.sample_tangents(case)
    by_input, by_cotangent = references.expected_second_order(case, tangents)
    values = by_cotangent if derivative_of is jvp_of else (*by_input.values(), *by_cotangent)
    wanted = dict(zip(derivative.results, values, strict=True))
    results = {key: node for key, node in derivative.results.items() if node is not ZERO}

    arrays = {trace.inputs[key]: array for key, array in case.inputs.items()}
    arrays |= {node: tangents[key] for key, node in derivative.tangents.items()}
    arrays |= dict(zip(trace.cotangents.values(), case.cotangents, strict=True))
    op = bg.compile(as_rule(trace, arrays, results.values()), **case.sizes)
    found, _ = op.forward(*map(library.from_numpy, arrays.values()), **case.floats)
    assert_close(
        dict(zip(results, map(library.to_numpy, found), strict=True)),
        {key: array for key, array in wanted.items() if array.any()},
    )
