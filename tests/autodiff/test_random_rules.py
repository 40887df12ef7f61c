"""Rules that nobody has seen: several statistics, over different axes, nested."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose

from bngraph import use_backend
from bngraph.autodiff import backward_of, jvp_of, second_order_of
from bngraph.autodiff.forward import pushforward
from bngraph.backends.cuda.kernel_source import kernel_source
from bngraph.backends.cuda.planner.plan import plan_call
from bngraph.backends.emulator import prewarm
from bngraph.backends.libraries import named_library
from bngraph.graph.node import ZERO, input_node
from bngraph.schedule.dry_run import input_forms, plan_passes
from bngraph.schedule.setting import Setting
from tests import references
from tests.autodiff.graphs import Evaluator
from tests.autodiff.random_rules import random_case
from tests.rules.calls import Call, named
from tests.runtime.views import rearranged

SEEDS = range(200)
BATCHES = [SEEDS[start : start + 10] for start in SEEDS[::10]]


def assert_agree(found, wanted, case):
    assert list(found) == list(wanted)
    for name, array in wanted.items():
        message = f"{name} of\n{case.rule}"
        assert_allclose(found[name], array, 1e-7, 1e-7, False, message, strict=True)


def check_back_end(case, library):
    found = Call(case, library, case.definition).everything()
    assert_agree(named(found), named(references.expected(case)), case)
    return found


@pytest.mark.parametrize("seed", SEEDS)
def test_numpy_matches_autograd_and_the_jvp_is_the_backward_transposed(seed):
    case = random_case(seed)
    with use_backend("numpy"):
        grads = check_back_end(case, named_library("numpy")).grads
    run, tangents = Evaluator(case.definition, case), references.sample_tangents(case)
    inputs, outputs = run.trace.inputs, run.trace.outputs
    nodes = {name: input_node(f"{name}_dot", inputs[name].axes) for name in tangents}
    run.give(nodes, tangents)
    moved = pushforward([*outputs.values()], {inputs[name]: node for name, node in nodes.items()})
    pushed = [moved.get(output, ZERO) for output in outputs.values()]
    moved = run(dict(zip(outputs, pushed, strict=True))).values()
    left = sum(np.vdot(dy, y_dot) for dy, y_dot in zip(case.cotangents, moved, strict=True))
    right = sum(np.vdot(grads[name], tangent) for name, tangent in tangents.items())
    assert left == pytest.approx(right, rel=1e-7, abs=1e-7), case.rule


@pytest.mark.sample(40)
@pytest.mark.parametrize("seed", SEEDS)
def test_cpu_kernels_match_autograd(seed):
    case, rng = random_case(seed), np.random.default_rng(seed)
    arrange = partial(rearranged, rng=rng) if seed % 2 else None
    found = Call(case, named_library("cpu"), case.definition, arrange).everything()
    assert_agree(named(found), named(references.expected(case)), case)


def kernels_of(case, device):
    trace, options = case.definition.trace(), case.definition.options({})
    forms = input_forms(trace, options, {n: a.shape for n, a in case.inputs.items()}, "float64")
    plans = plan_passes(Setting(trace, options, forms), partial(plan_call, device=device))
    return [kernel_source(plan, launch).source for plan in plans for launch in plan.launches]


@pytest.mark.sample(2)
@pytest.mark.parametrize("seeds", BATCHES, ids=str)
def test_emulated_kernels_match_autograd(seeds):
    emulator, cases = named_library("emulator"), list(map(random_case, seeds))
    prewarm(source for case in cases for source in kernels_of(case, emulator.device))
    for case in cases:
        check_back_end(case, emulator)


@pytest.mark.gpu
@pytest.mark.sample(20)
@pytest.mark.parametrize("seed", SEEDS)
def test_kernels_on_the_card_match_autograd(seed):
    check_back_end(random_case(seed), named_library("cuda"))


@pytest.mark.sample(5)
@pytest.mark.parametrize("seed", SEEDS[:25])
def test_the_simplified_jvp_and_double_backward_match_autograd(seed):
    case = random_case(seed)
    run, tangents = Evaluator(case.definition, case), references.sample_tangents(case)
    by_input, by_cotangent = references.expected_second_order(case, tangents)
    cotangents = [node.attr for node in run.trace.cotangents.values()]
    for derivative, wanted in [
        (jvp_of(run.trace), dict(zip(run.trace.outputs, by_cotangent, strict=True))),
        (second_order_of(run.trace), by_input | dict(zip(cotangents, by_cotangent, strict=True))),
    ]:
        run.give(derivative.tangents, tangents)
        assert_agree(run(derivative.results), wanted, case)


@pytest.mark.parametrize("seeds", BATCHES, ids=str)
def test_simplifying_changes_no_value_at_zeros_ties_or_empty_masks(seeds):
    for seed in seeds:
        case, rng = random_case(seed), np.random.default_rng(seed)
        derivative = backward_of(case.definition.trace())
        for density in (0, 0.2, 0.7):
            inputs = {
                name: ((rng.random(a.shape) < density) * np.sign(a + 0.0)).astype(a.dtype)
                for name, a in case.inputs.items()
            }
            run = Evaluator(case.definition, case.with_inputs(**inputs))
            assert_agree(run(derivative.results), run(derivative.plain), case)


def test_nine_backwards_in_ten_are_proved():
    assert sum(backward_of(random_case(seed).definition.trace()).proved for seed in SEEDS) >= 180
