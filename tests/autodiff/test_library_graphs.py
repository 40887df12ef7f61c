"""Every shipped rule's derived graphs against float64 autograd."""

import pytest

from bngraph import rules
from bngraph.autodiff import backward_of, jvp_of, second_order_of
from tests import references
from tests.autodiff.graphs import Evaluator
from tests.references import MODE_IDS, MODES, error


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


def test_every_shipped_rule_has_a_reference():
    assert sorted(references.FORWARDS) == sorted(rules.__all__)


@pytest.mark.parametrize(("name", "switches"), MODES, ids=MODE_IDS)
def test_forward_backward_jvp_and_double_backward(name, switches):
    check_all_orders(getattr(rules, name), references.sample(name, switches))
