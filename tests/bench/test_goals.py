"""Sums and verdicts, from made-up times."""

import pytest

from bngraph.bench.cases import SUITES, suite_cases
from bngraph.bench.goals import cpu_goals, goals, step_goals
from bngraph.bench.problem import Problem
from bngraph.bench.records import CaseRecord, Measurement, Times, total


def measured(suite, dtype="float16", nbytes=30e6, floor=(8, 8), **contenders):
    def passes(times):
        return {"forward": Times(times[0], 99), "backward": Times(times[1], 99)}

    times = {"bngraph": (10, 10), **contenders}
    return [
        Measurement(
            case,
            nbytes,
            copies=3,
            floor=passes(floor),
            entries={name: CaseRecord("timed", times=passes(each)) for name, each in times.items()},
        )
        for case in suite_cases(suite, (dtype,), on_card=True)
    ]


def verdicts(measurements, what=""):
    return [(g.against, g.needed, g.met) for g in goals(measurements) if what in g.what]


@pytest.mark.parametrize("on_card", [False, True])
@pytest.mark.parametrize("suite", SUITES)
def test_every_case_fits_its_rule(suite, on_card):
    for case in suite_cases(suite, ("float16",), on_card):
        problem = Problem(case, "cpu")
        if on_card and suite in ("eval", "norms"):
            assert problem.nbytes >= 25e6


def test_the_best_peer_is_chosen_for_each_layer_and_pass():
    layers = measured("resnet50", cudnn=(12, 30), aten=(40, 16))[:12]
    assert total(layers, "best") == 53 * (12 + 16)
    assert total(layers, "cudnn") == 53 * 42
    layers[0].entries["cudnn"] = CaseRecord("failed")
    assert total(layers, "cudnn") is None
    assert total(layers, "best") == 52 * 28 + 56


@pytest.mark.parametrize(
    ("dtype", "layout", "best", "floor"),
    [
        ("float16", "NCHW", (1.5, False), (0.8, False)),
        ("bfloat16", "NHWC", (1.35, False), (0.68, True)),
        ("float32", "NHWC", (1.2, True), (0.68, True)),
    ],
)
def test_each_layout_and_dtype_has_its_own_targets(dtype, layout, best, floor):
    layers = measured("resnet50", dtype, floor=(7, 7), cudnn=(13, 13))
    assert verdicts(layers, f"53 layers, {layout}") == [
        ("cuDNN", 1, True),
        ("the best peer", *best),
        ("the floor", *floor),
    ]
    assert not verdicts(layers[1:-1], "53 layers"), "a part of the network proves nothing"


def test_one_slow_pass_misses_the_target_and_is_named():
    layers = measured("odd", aten=(9.6, 30))
    assert [each.met for each in goals(layers)] == [True]
    layers[3].entries["xla"] = CaseRecord(
        "timed", times={"forward": Times(20, 1), "backward": Times(9.4, 1)}
    )
    (goal,) = goals(layers)
    assert (goal.met, goal.measured) == (False, pytest.approx(0.94))
    assert f"{layers[3].case} backward" in goal.what


def test_the_other_suites_targets():
    assert verdicts(measured("eval", floor=(9, 8.4))) == [("the floor", 0.85, False)]
    assert verdicts(measured("eval", nbytes=1e6)) == []
    assert verdicts(measured("fused", aten=(99, 99))) == []
    compiled = {"torch.compile": (12, 15)}
    assert verdicts(measured("fused", **compiled)) == [("torch.compile", 1.3, True)]
    assert verdicts(measured("norms", floor=(7, 8), **compiled)) == [
        ("the best peer", 1, True),
        ("the floor", 0.8, False),
    ]


def test_a_training_steps_targets():
    rows = {
        "eager": {"step_ms": 26, "peak_bytes": 99},
        "torch.compile": {"step_ms": None, "peak_bytes": None},
        "bngraph": {"step_ms": 20, "peak_bytes": 100},
    }
    assert [(goal.what, goal.met) for goal in step_goals(rows)] == [
        ("a training step", True),
        ("peak memory", False),
    ]
    rows["eager"]["graph_ms"], rows["bngraph"]["graph_ms"] = 22, 20
    assert step_goals(rows)[0].measured == 1.1


def test_a_cpus_targets_take_the_better_of_pytorchs_two_and_depend_on_the_allocator():
    layers = measured("cpu", aten=(17, 17), xla=(1, 1), **{"torch.compile": (10, 30)})
    usual, kept = cpu_goals(layers, memory_kept=False), cpu_goals(layers, memory_kept=True)
    assert usual[0].measured == kept[0].measured == pytest.approx(1.7)
    assert (usual[0].met, kept[0].met) == (False, True)
    assert [goal.measured for goal in kept if goal.against == "the floor"] == [0.8]
    assert not [goal for goal in usual if goal.against == "the floor"]
