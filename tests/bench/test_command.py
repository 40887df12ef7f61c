"""`bngraph bench`, without a card and on a mock one."""

import importlib.util
import json
from types import SimpleNamespace
from unittest.mock import create_autospec

import pytest
import torch

from bngraph import rules
from bngraph.bench import cases, clocks, contenders, measuring, selection
from bngraph.bench.records import PEERS
from tests.bench.mock_card import L2_BYTES, install_stock_kernels

SMALL = "batch_norm --shape 4,6,5,3"


@pytest.fixture
def small_suites(monkeypatch):
    def small(suite, dtypes, on_card):
        return [
            cases.Case(rules.batch_norm, (8, 8, 8, 8), each.dtype, each.options, suite, each.layers)
            for each in cases.suite_cases(suite, dtypes, on_card)
        ]

    monkeypatch.setattr(selection, "suite_cases", small)


@pytest.mark.usefixtures("no_card")
def test_without_a_gpu_it_says_so_and_times_the_cpu_kernels_beside_pytorch(bench, small_suites):
    report, messages = bench("--quick --layout nchw --json")
    assert "No GPU" in messages
    assert "[12/12] batch_norm NCHW float32" in messages
    assert (report["gpu"], report["backend"], report["targets"]) == (False, "cpu", [])
    for case in report["cases"]:
        assert list(case["contenders"]) == ["bngraph", "aten"]
        ours, theirs = (each["backward"] for each in case["contenders"].values())
        assert ours["device_us"] is None
        assert case["against_best_peer"]["backward"] == theirs["wall_us"] / ours["wall_us"]


@pytest.mark.usefixtures("no_card", "quick_compiler")
def test_a_users_rule_runs_beside_eager_and_compiled_pytorch(bench, tmp_path):
    source = tmp_path / "my rules.py"
    source.write_text(
        "import bngraph as bg\n"
        "@bg.rule(x='n d', gain=bg.param('d', init=1))\n"
        "def mad(x, gain, *, eps: float):\n"
        "    return x / (bg.abs(x - x.mean('d')).mean('d') + eps) * gain\n"
    )
    plot, saved = tmp_path / "plot.svg", tmp_path / "results.json"
    text, _ = bench("--shape 9,16 --set eps=0.1", f"{source}:mad", "--plot", plot, "-o", saved)
    assert "mad eps=0.1 float32: wall time" in text
    (case,) = json.loads(saved.read_text())["cases"]
    timed = [name for name, each in case["contenders"].items() if each["status"] == "timed"]
    assert timed == ["bngraph", "eager", "torch.compile", "xla"]
    assert all(name in plot.read_text() for name in [*timed, "floor"])
    assert "--set eps=VALUE" in bench("--shape 9,16", source, status=2)[1]


@pytest.mark.usefixtures("no_card")
def test_inductor_itself_compiles_a_composite(bench, full):
    if not full:
        pytest.skip("Inductor's first compile takes half a minute")
    report, _ = bench("batch_renorm --shape 4,6,5 --peer torch.compile --json")
    assert report["cases"][0]["contenders"]["torch.compile"]["status"] == "timed"


@pytest.mark.parametrize("more", ["", "--layout NHWC --dtype float32", "--mode eval"])
def test_on_a_card_every_peer_is_checked_and_timed(bench, mock_card, monkeypatch, more):
    from bngraph.bench import xla

    install_stock_kernels(monkeypatch)
    monkeypatch.setattr(xla, "_kernel_microseconds", lambda run, copies, repeats: 5.0)
    peers = [name for name in PEERS if name != "torch.compile"]
    report, _ = bench(f"batch_norm --shape 8,12,16,10 {more} --json --peer", ",".join(peers))
    (case,) = report["cases"]
    assert (report["device"], report["backend"]) == ("Mock card", "cuda")
    assert {n: each["note"] for n, each in case["contenders"].items()} == dict.fromkeys(
        ["bngraph", *peers], ""
    )
    assert case["floor"]["forward"]["device_us"] == pytest.approx(case["bytes"] / 1000)
    assert case["rotated_past_l2"]
    for step in ("forward", "backward"):
        times = {name: each[step]["device_us"] for name, each in case["contenders"].items()}
        ours = times.pop("bngraph")
        assert case["against_best_peer"][step] == pytest.approx(min(times.values()) / ours)
        assert case["share_of_floor"][step] == pytest.approx(case["bytes"] / 1000 / ours)


def test_inputs_and_outputs_rotate_past_l2(mock_card):
    clock = clocks.CardClock()
    copies = clock.copies(8000)
    assert (copies * 8000, clock.copies(10**9)) == (4 * L2_BYTES, 3)
    xs = torch.randn(copies, 2000)
    with clock.session():
        assert clock.device_microseconds(lambda i: xs[i] + 1, copies) == pytest.approx(8)
    assert len(set(mock_card.graphs[0].capture.addresses)) == copies


def test_xlas_time_is_that_of_its_kernels_on_the_card(monkeypatch):
    import jax

    from bngraph.bench import xla

    def run(i):
        return jax.numpy.ones(3) + i

    real = jax.profiler.ProfileData

    def with_a_card(path):
        host = list(real.from_file(path).planes)
        events = [SimpleNamespace(duration_ns=3000)] * 4
        lines = [SimpleNamespace(name=name, events=events) for name in ("Stream #9", "XLA Ops")]
        return SimpleNamespace(planes=[*host, SimpleNamespace(name="/device:GPU:0", lines=lines)])

    if jax.default_backend() != "cpu":
        pytest.skip("a real card's kernels would be added to the mock's")
    with pytest.raises(RuntimeError, match="saw no GPU kernel"):
        xla._kernel_microseconds(run, copies=2, repeats=2)
    monkeypatch.setattr(jax.profiler, "ProfileData", SimpleNamespace(from_file=with_a_card))
    assert xla._kernel_microseconds(run, copies=2, repeats=2) == 3


def test_the_quick_run_on_a_card_sums_resnet50(bench, mock_card, small_suites, tmp_path):
    saved = tmp_path / "results.json"
    text, _ = bench("--quick --layout NHWC -o", saved, "--plot", tmp_path / "plot.png")
    report = json.loads(saved.read_text())
    (network,) = report["resnet50"]
    assert network["total_us"]["floor"] == pytest.approx(53 * 2 * 8192 / 1000)
    assert [each["against"] for each in report["targets"][:3]] == [
        "cuDNN",
        "the best peer",
        "the floor",
    ]
    for words in ("NHWC float16", "eager wall", "Targets", "torch.compile was not run"):
        assert words in text


def test_a_peer_that_fails_ends_only_its_own_turn(bench, mock_card, monkeypatch):
    def waits(x, *others):
        x.sum().item()
        return torch.native_batch_norm(x, *others)

    monkeypatch.setattr(torch, "cudnn_batch_norm", waits)
    text, _ = bench(f"{SMALL} --quick")
    assert "cudnn failed on batch_norm float16 4x6x5x3: RuntimeError: operation not" in text
    assert "aten failed" not in text
    assert "too small to be rotated" not in text
    assert "too small to be rotated" in bench("batch_norm --shape 4,6 --peer aten")[0]


@pytest.mark.usefixtures("no_card")
def test_a_wrong_result_of_our_own_is_a_failed_check(bench, monkeypatch):
    backward = contenders.Autograd.backward

    def halved(self, copy, forwarded):
        return [each / 2 for each in backward(self, copy, forwarded)]

    monkeypatch.setattr(contenders.Autograd, "backward", halved)
    report, _ = bench(f"{SMALL} --quick --json", status=1)
    assert not report["correct"]
    assert report["cases"][0]["against_best_peer"] == {"forward": None, "backward": None}


@pytest.mark.usefixtures("no_card")
def test_an_interrupt_keeps_what_was_measured(bench, monkeypatch):
    def aten(problem):
        if problem.case.shape == (5, 2):
            raise KeyboardInterrupt
        return contenders.aten(problem)

    monkeypatch.setitem(measuring.MAKERS, "aten", aten)
    report, _ = bench(f"{SMALL} --shape 5,2 --quick --json", status=130)
    assert (report["interrupted"], len(report["cases"])) == (True, 1)


@pytest.mark.usefixtures("no_card")
@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("batchnorm", "did you mean batch_norm"),
        ("--shape 4,x,?", "whole numbers"),
        ("--shape 4,0,3", "no elements"),
        ("--shape 1,3", "more than one value"),
        ("--shape 4,3 --layout NCHW", "rank 4"),
        ("group_norm --shape 4,6,3", "groups=32"),
        ("rms_norm --shape 4,6 --set eps=-99", "not finite"),
        ("layer_norm --mode eval", "lacks"),
        ("--dtype int8", "--dtype takes float16"),
        ("--peer triton", "--peer takes cudnn"),
        ("--suite vgg", "--suite takes resnet50"),
        ("--layout CHWN", "choose from NCHW, NHWC"),
        ("softmax --suite norms", "--suite does not go with RULE"),
        ("--model resnet50 --shape 2,3", "--model does not go with --shape"),
        ("--backend cuda", "needs a GPU"),
        ("--model vgg", "resnet50"),
        ("--model resnet18 --layout NLC", "NCHW or NHWC"),
        ("--batch 4", "--batch goes with --model"),
        ("--plot plot.txt", ".svg or .png"),
        ("-o no/such/folder/results.json", "cannot write"),
    ],
)
def test_bad_input_is_named(bench, line, message):
    text, messages = bench(line, status=2)
    assert (text, message in messages) == ("", True), messages


def test_a_model_on_a_card_is_judged_in_half_precision_and_channels_last(
    bench, mock_card, monkeypatch
):
    from bngraph.bench import model

    def measure_model(name, **given):
        rows = [("eager", 30), ("torch.compile", 19), ("bngraph", 20)]
        return given | {"rows": [{"name": n, "step_ms": ms, "peak_bytes": 9} for n, ms in rows]}

    monkeypatch.setattr(
        model, "measure_model", create_autospec(model.measure_model, side_effect=measure_model)
    )
    monkeypatch.setattr(model, "render_model", lambda record: "the table")
    report, _ = bench("--model resnet50 --batch 64 --json")
    assert (report["dtype"], report["channels_last"], report["batch"]) == ("float16", True, 64)
    assert [each["met"] for each in report["targets"]] == [True, False, True]
    assert "missed" in bench("--model resnet50")[0]
    assert bench("--model resnet50 --dtype float32")[0] == "the table\n"


def test_a_missing_pytorch_is_named(bench, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert "pip install 'bngraph[bench]'" in bench("", status=2)[1]


@pytest.mark.gpu
def test_on_a_real_card(bench):
    report, _ = bench("batch_norm --shape 32,64,28,28 --peer cudnn,aten,eager,cupy --json")
    for name, each in report["cases"][0]["contenders"].items():
        assert each["status"] == "timed", (name, each["note"])
        assert each["backward"]["device_us"] > 0
