"""`bngraph run`, `plan` and `rules`."""

import json
import re
import subprocess
import sys
from unittest import mock
from xml.etree import ElementTree

import numpy as np
import pytest

from bngraph import rules
from bngraph.backends.cuda.nvrtc import find_nvrtc
from bngraph.backends.interface import Source
from bngraph.cli import main
from bngraph.op import Op
from tests import references


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Runs a command line in an empty folder. Returns its exit code and what it printed."""
    monkeypatch.chdir(tmp_path)

    def call(line):
        with pytest.raises(SystemExit) as stopped:
            main(line.split())
        printed = capsys.readouterr()
        return stopped.value.code, printed.out + printed.err

    return call


def test_run_shows_the_derivation_the_back_end_and_the_check(command):
    code, text = command("run batch_norm --shape 8,4,6,5 --backend numpy")
    assert code == 0
    for part in ("dscale = ", "proved", "Back end: numpy", "running_var", "All results match"):
        assert part in text


@pytest.mark.parametrize("name", rules.__all__)
def test_every_shipped_rule_passes_its_check(command, name):
    sizes = {"group_norm": "--set groups=2", "ghost_batch_norm": "--set ghost_size=4"}
    code, text = command(
        f"run {name} --shape 8,4,6,{6 if 'rope' in name else 5} {sizes.get(name, '')} --json"
    )
    assert code == 0 and json.loads(text)["proved"]


@pytest.mark.parametrize(
    "arguments",
    [
        "batch_norm --shape 0,4,6",
        "batch_norm --shape 2,40 --backend emulator",
        "batch_norm --shape 8,6,5,4 --layout nhwc --mode eval --dtype bf16",
        "batch_norm_relu --shape 32,16,28,28 --backend emulator",
    ],
)
def test_rounding_and_empty_batches_fail_no_check(command, arguments):
    assert command(f"run {arguments}")[0] == 0


@pytest.mark.parametrize("factor", [1.0001, np.nan])
def test_a_wrong_gradient_fails_the_check(command, factor):
    right = Op.backward

    def wrong(op, saved, dy):
        grads = right(op, saved, dy)
        return grads | {"scale": grads["scale"] * np.float32(factor)}

    with mock.patch.object(Op, "backward", wrong):
        code, text = command("run batch_norm --shape 8,4,6,5 --backend numpy --json")
    assert code == 1
    assert [n for n, check in json.loads(text)["checks"].items() if not check["passed"]] == [
        "dscale"
    ]


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_run_reads_and_writes_archives(command, save):
    case = references.sample("batch_norm")
    x = np.asfortranarray(case.inputs["x"]).astype(">f8")
    save("in.npz", **case.inputs | {"x": x}, dy=case.dy, **case.floats)
    assert command("run batch_norm --input in.npz --output out.npz")[0] == 0
    wanted = references.expected(case)
    expected = {"y": wanted.outputs[0], **wanted.state}
    expected |= {f"d{name}": grad for name, grad in wanted.grads.items()}
    with np.load("out.npz") as found:
        assert set(found) == set(expected)
        assert all(references.error(found[name], expected[name]) < 1e-12 for name in expected)


def test_run_says_what_an_archive_lacks_and_what_it_left_unused(command):
    np.savez("in.npz", x=np.arange(12.0).reshape(4, 3), gamma=np.ones(3))
    code, text = command("run batch_norm --input in.npz")
    assert code == 0
    assert "no scale: it is 1" in text and "no dy: it is random" in text and "input: gamma" in text


DAMAGE = {
    "empty": lambda whole: b"",
    "cut short": lambda whole: whole[: len(whole) // 2],
    "flipped": lambda whole: whole[:300] + bytes([whole[300] ^ 1]) + whole[301:],
    "bad header": lambda whole: whole.replace(b"'shape'", b"'shapo'"),
    "text": lambda whole: b"x,dy\n1,2\n",
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_archive(command, tmp_path, damage):
    np.savez("in.npz", x=np.ones((40, 3)))
    file, kept = tmp_path / "in.npz", tmp_path / "out.npz"
    file.write_bytes(DAMAGE[damage](file.read_bytes()))
    kept.write_bytes(b"earlier results")
    code, text = command("run batch_norm --input in.npz --output out.npz")
    assert (code, kept.read_bytes()) == (2, b"earlier results")
    assert "in.npz is damaged" in text


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"input": np.ones((4, 3))}, "no array 'x'"),
        ({"x": np.array([{}], object)}, "other than arrays of numbers"),
        ({"x": np.ones((4, 3), int)}, "x has dtype int64"),
        ({"x": np.full((4, 3), "a")}, "x has dtype str"),
        ({"x": np.ones((4, 3)), "dy": np.ones((3, 4))}, "dy has shape (3, 4)"),
        ({"x": np.ones((4, 3)), "scale": np.ones(4)}, "length 4 in scale"),
        ({"x": np.ones((4, 3)), "eps": np.ones(2)}, "eps in in.npz must be one number"),
    ],
)
def test_an_archive_with_the_wrong_arrays(command, arrays, cause):
    np.savez("in.npz", **arrays)
    code, text = command("run batch_norm --input in.npz")
    assert code == 2 and cause in text


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("run batch_norm", "either --shape"),
        ("run batchnorm --shape 4,3", "did you mean batch_norm"),
        ("run batch_norm --shape 4,-3", "--shape takes whole numbers"),
        ("run batch_norm --shape 1,3", "more than one value"),
        ("run batch_norm --shape 4,3 --dtype int8", "--dtype must be one of"),
        ("run batch_norm --shape 4,3 --set eps", "NAME=VALUE"),
        ("run batch_norm --shape 4,3 --output missing/out.npz", "cannot write"),
        ("run batch_norm --shape 9999999,9999999,9999999", "memory"),
        ("run batch_norm --input missing.npz", "cannot read missing.npz"),
        ("run layer_norm --shape 4,3 --mode eval", "which layer_norm lacks"),
        ("plan batch_norm --shape 4", "rank 1"),
        ("plan batch_norm --shape 4,3 --device v100", "--device is one of"),
        ("plan batch_norm --shape 4,3 --wrt weight", "no gradient for 'weight'"),
        ("plan batch_norm --shape 4,3 --picture plan.png", "ends in .svg"),
        ("plan missing.py:norm --shape 4,3", "no such file"),
    ],
)
def test_bad_arguments(command, line, cause):
    code, text = command(line)
    assert code == 2 and cause in text


def test_run_does_not_overwrite_its_input(command):
    np.savez("in.npz", x=np.arange(12.0).reshape(4, 3))
    assert command("run batch_norm --input in.npz --output ./in.npz")[0] == 2
    assert list(np.load("in.npz")) == ["x"]


def test_plan_counts_bytes_against_the_floor(command):
    report = json.loads(command("plan batch_norm --shape 128,256,56,56 --dtype fp16 --json")[1])
    unit = 128 * 256 * 56 * 56 * 2
    assert report["forward"]["floor"] == pytest.approx(2 * unit, rel=1e-3)
    assert report["backward"]["bytes"] == pytest.approx(3 * unit, rel=1e-3)
    assert report["backward"]["times_read"] == {"x": 1, "dy": 1}
    assert "x once, dy once" in command("plan batch_norm --shape 128,256,56,56")[1]


def test_the_printed_source_compiles(command):
    report = json.loads(command("plan softmax --shape 64,256 --source --json")[1])
    cubin = find_nvrtc().compile(Source("softmax", report["source"]), 90).image
    for way in ("forward", "backward"):
        assert all(kernel["name"].encode() in cubin for kernel in report[way]["kernels"])


def test_the_picture_frames_each_group_of_a_users_rule(command, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import bngraph as bg\n"
        "@bg.rule(x='n d', gain=bg.param('d'))\n"
        "def mine(x, gain):\n"
        "    peak = bg.abs(x).max('d')\n"
        "    return bg.where(x > 0, x / peak, 0) * gain\n"
    )
    assert command("plan mine.py:mine --shape 4096,512 --picture plan.svg")[0] == 0
    texts = list(ElementTree.parse("plan.svg").getroot().itertext())
    assert "peak: max over d" in texts and "dgain" in texts
    assert sum(text.startswith("mine forward, group") for text in texts) == 1


def test_rules_lists_them_all(command):
    code, text = command("rules")
    assert code == 0 and all(name in text for name in rules.__all__)


def test_version(command):
    code, text = command("--version")
    assert code == 0 and re.fullmatch(r"bngraph \d+\.\d+\.\d+\n", text)


@pytest.mark.parametrize(
    ("line", "code", "said"),
    [
        ("run batch_norm --shape 4,3", 0, "Back end: cpu"),
        ("plan batch_norm --shape 4,3 --source", 0, "__global__"),
        ("emit batch_norm --to jax", 0, "custom_vjp"),
        ("run batch_norm --shape 4,3 --backend cuda", 2, "cuda13"),
        ("audit paddle", 2, "install paddlepaddle"),
        ("bench", 2, "not installed"),
    ],
)
def test_with_no_optional_library_installed(line, code, said):
    script = (
        "import sys; sys.modules.update(dict.fromkeys(['cupy', 'torch', 'jax', 'paddle']))"
        "\nfrom bngraph.__main__ import start; start()"
    )
    command = [sys.executable, "-c", script, *line.split()]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == code and said in result.stdout + result.stderr, result.stderr
