"""A first meeting with a card: what is installed, what may fail, and what happens then."""

import json
import subprocess
import sys
import warnings
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import bngraph as bg
from bngraph import rules
from bngraph.backends import fallback
from bngraph.backends.cuda import driver, preparing, trial
from bngraph.backends.cuda.planner.device import DEVICES
from bngraph.backends.cuda.planner.plan import family_plans, plan_call
from bngraph.backends.emulator import Emulator
from bngraph.backends.emulator.gpu import KernelFault
from bngraph.backends.libraries import named_library
from bngraph.bench.cases import SUITES, Case, suite_cases
from bngraph.cli import main
from bngraph.schedule.dry_run import model_forms, plan_passes
from bngraph.schedule.setting import Setting
from bngraph.support.cache import DiskCache
from tests import references
from tests.backends.cuda import kernels

H200 = DEVICES["h200"]
# Two channels on four SMs: blocks must share them.
MEETING = references.sample("batch_norm", shape=(16, 2, 2400))


def plans_of(case, planner):
    trace, options = case.rule.trace(case.options), case.rule.options(case.options)
    forms = model_forms(trace, options, {trace.signature.first.name: case.shape}, case.dtype)
    return plan_passes(Setting(trace, options, forms), planner)


def step(library, op=None, case=MEETING):
    """Both passes, checked, with the state updated just once."""
    op = op or bg.compile(rules.batch_norm)
    arrays = {name: library.from_numpy(np.float32(each)) for name, each in case.inputs.items()}
    y, saved = op.forward(**arrays, **case.floats)
    grads = op.backward(saved, library.from_numpy(np.float32(case.cotangents[0])))
    wanted = references.expected(case)
    pairs = [(y, wanted.outputs[0]), *((grads[n], each) for n, each in wanted.grads.items())]
    for found, expected in [*pairs, *((arrays[n], each) for n, each in wanted.state.items())]:
        assert references.error(library.to_numpy(found), expected) < 2e-5


def barriers(mock_cuda):
    return sum(each.cooperative for each in mock_cuda.emulator.launches)


@pytest.fixture
def lenient(monkeypatch):
    monkeypatch.setenv("BNGRAPH_STRICT", "0")
    monkeypatch.setattr(fallback, "_warned", set())


@pytest.mark.parametrize(
    ("version", "arch", "release"),
    [(13010, 90, 13), (14000, 120, 13), (13000, 70, 12), (12040, 90, 12), (11080, 80, None)],
)
def test_the_release_suits_the_driver_and_the_card(mock_cuda, version, arch, release):
    mock_cuda.version, mock_cuda.arch = version, arch
    assert driver.suitable_release() == release


def test_make_asks_the_driver_with_nothing_installed():
    root = Path(__file__).parents[3]
    script = Path(driver.__file__).relative_to(root)
    assert f"$(PYTHON) -I {script}" in (root / "Makefile").read_text()
    printed = subprocess.check_output([sys.executable, "-I", "-S", script], cwd=root, text=True)
    assert printed.strip() == str(driver.suitable_release() or "")


@pytest.mark.parametrize("arch", [61, 70])
def test_an_old_card_gets_a_compiler_and_a_barrier_that_it_supports(mock_cuda, arch):
    mock_cuda.arch = arch
    step(named_library("cuda"))
    assert barriers(mock_cuda)


def test_in_a_process_group_barriers_leave_room_for_collectives(monkeypatch):
    group = SimpleNamespace(is_available=lambda: 1, is_initialized=lambda: 1)
    group.get_world_size = lambda: 2
    monkeypatch.setitem(sys.modules, "torch.distributed", group)
    planner, met = partial(plan_call, device=preparing.usable(H200)), 0
    for case in suite_cases("resnet50", ("float16",), True):
        for launch in (each for plan in plans_of(case, planner) for each in plan.launches):
            if launch.tiling.barrier:
                threads, shared = launch.tiling.shape.threads, launch.tiling.shared_bytes
                per_sm = min(
                    H200.shared_per_sm // shared, 65536 // launch.demands.registers // threads
                )
                assert launch.tiling.blocks <= per_sm * (H200.sm_count - 32)
                met += 1
    assert met > 10


def test_one_switch_turns_barriers_off(mock_cuda, monkeypatch):
    monkeypatch.setenv("BNGRAPH_BARRIERS", "0")
    step(named_library("cuda"))
    assert not barriers(mock_cuda)


def test_a_barrier_that_waits_too_long_traps():
    emulator, impatient = (
        Emulator(),
        kernels.kernel("impatient", "meet<0>(args.counters, 2, !blockIdx.x);"),
    )
    x = emulator.from_numpy(np.zeros(1, np.float32))
    with pytest.raises(KernelFault, match="trapped"):
        kernels.launch(emulator, impatient, x, x, blocks=2, cooperative=True)


@pytest.mark.parametrize("warm", [False, True])
def test_a_refused_barrier_is_planned_away_with_one_warning(mock_cuda, lenient, warm):
    library, op = named_library("cuda"), bg.compile(rules.batch_norm)
    if warm:
        step(library, op)
        assert barriers(mock_cuda) == 2
    mock_cuda.refused = {True}
    with pytest.warns(UserWarning, match="no grid barrier, not cuda.*TOO_LARGE") as caught:
        step(library, op)
        step(library, op)
    assert len(caught) == 1


def test_strict_mode_never_falls_back(mock_cuda, lenient):
    mock_cuda.refused = {True}
    with fallback.strictly(), pytest.raises(bg.BackendError, match="TOO_LARGE"):
        step(named_library("cuda"))


def test_with_no_memory_for_the_pool_barriers_still_work(mock_cuda, monkeypatch):
    monkeypatch.setattr(mock_cuda, "malloc", lambda _: mock_cuda.require(False, "out of memory"))
    step(named_library("cuda"))
    assert barriers(mock_cuda) == 2


def test_plan_gives_row_norms_the_parameters_that_models_have(capsys):
    for rule, shape, dtype in [
        ("layer_norm", "64,256", "bn::bfloat"),
        ("batch_norm", "8,4", "float"),
    ]:
        with pytest.raises(SystemExit, match="0"):
            main(["plan", rule, "--shape", shape, "--dtype", "bfloat16", "--source"])
        assert f"{dtype}* scale" in capsys.readouterr().out


def test_tuning_compares_plans_with_and_without_barriers():
    for case in suite_cases("resnet50", ("float16",), True)[::6]:
        for plans in plans_of(case, partial(family_plans, device=H200)):
            firsts = [plan.launches[0] for plan in plans]
            assert {each.tiling.barrier for each in firsts} == {True, False}
            assert {each.phase for each in firsts} == {"whole", "sweep"}


@pytest.fixture
def trials(mock_cuda, monkeypatch, tmp_path):
    """The calls that were tried against float64."""
    tried, wrong_result = [], trial.wrong_result
    monkeypatch.setattr(preparing, "check_new_kernels", trial.check_new_kernels)
    monkeypatch.setattr(trial, "_verdicts", {})
    verdicts = DiskCache("verdicts")
    verdicts.folder = tmp_path
    monkeypatch.setattr(trial, "DiskCache", lambda _: verdicts)
    monkeypatch.setattr(
        trial, "wrong_result", lambda call, *rest: tried.append(call) or wrong_result(call, *rest)
    )
    return tried


def test_a_cubin_is_checked_once_for_each_driver(mock_cuda, trials):
    for version, count in [(13000, 2), (13000, 2), (13010, 4)]:
        mock_cuda.version = version
        trial._verdicts.clear()
        step(named_library("cuda"))
        assert len(trials) == count


def test_nothing_is_checked_during_a_capture(mock_cuda, trials):
    library = named_library("cuda")
    x = library.from_numpy(np.float32(MEETING.inputs["x"]))
    with mock_cuda.capturing(7):
        bg.compile(rules.batch_norm).forward(x)
    assert not trials


def test_a_wrong_cubin_never_sees_the_callers_arrays(mock_cuda, trials, lenient, monkeypatch):
    launch = mock_cuda.launchCooperativeKernel
    monkeypatch.setattr(mock_cuda, "launchCooperativeKernel", lambda *_: None)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        step(named_library("cuda"))
    assert ["failed its check against float64" in str(each.message) for each in caught] == [True]
    monkeypatch.setattr(mock_cuda, "launchCooperativeKernel", launch)
    trial._verdicts.clear()
    with fallback.strictly(), pytest.raises(bg.BackendError, match="failed its check"):
        step(named_library("cuda"))


@pytest.mark.sample(5)
@pytest.mark.parametrize(
    "case",
    [each for suite in SUITES[:-1] for each in suite_cases(suite, ("float16",), True)],
    ids=str,
)
def test_a_trial_is_small_and_passes(case):
    for plan in plans_of(case, partial(plan_call, device=H200)):
        small = trial._small_plan(plan)
        assert max(map(small.nbytes, small.call.storage)) < 8 << 20
        assert small.launches[0].tiling.parts > 1 or not plan.launches[0].tiling.barrier
        make = partial(trial.planned_runner, small)
        assert trial.wrong_result(small.call, make, Emulator(small.device)) is None


def test_a_trial_takes_labels():
    case = Case(rules.cross_entropy, (512, 3000), "bfloat16")
    small = trial._small_plan(plans_of(case, partial(plan_call, device=H200))[0])
    make = partial(trial.planned_runner, small)
    assert trial.wrong_result(small.call, make, Emulator(small.device)) is None


def doctor(capsys, code=0):
    with pytest.raises(SystemExit, match=str(code)):
        main(["doctor", "--quick", "--json"])
    return json.loads(capsys.readouterr().out)


def test_doctor_reports_on_the_cpu_without_a_card(capsys, monkeypatch):
    monkeypatch.setattr("bngraph.cli.doctor_report.gpu_available", lambda: False)
    report = doctor(capsys)
    assert (report["backend"], set(report["checks"].values())) == ("cpu", {"ok"})
    assert "floor" in next(iter(report["times"].values()))


def test_doctor_names_the_card_and_what_fails_on_it(mock_cuda, capsys):
    mock_cuda.refused = {True}
    report = doctor(capsys, code=1)
    assert "tiny (sm_90)" in report["found"]["Cards"]
    assert (report["found"]["Driver"], report["found"]["NVRTC"]) == ("for CUDA 13.0", "NVRTC 13.0")
    for name, text in report["checks"].items():
        assert "TOO_LARGE" in text if "barrier" in name else text == "ok"
