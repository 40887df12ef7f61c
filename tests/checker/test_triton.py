"""Triton kernels with no card: what is proved, what is refuted and how, and what is only tested."""

import subprocess
import sys

import pytest

import bngraph as bg
from bngraph import rules
from bngraph.testing import assert_backward
from tests.checker import mutation

pytest.importorskip("triton")

SOURCES = {path.stem: path.read_text() for path in mutation.KERNELS}
CARD = "torch.cuda.get_device_properties(x.device).multi_processor_count"


def edited(kernel, *edits):
    text = SOURCES[kernel]
    for old, new in zip(edits[::2], edits[1::2], strict=True):
        assert old in text, old
        text = text.replace(old, new)
    return text


@pytest.fixture
def check(tmp_path):
    def checked(kernel, *edits, **options):
        path = tmp_path / "kernels.py"
        path.write_text(edited(kernel, *edits))
        module = mutation.load(path)
        return bg.verify(module.Layer, getattr(rules, module.RULE), **options)

    return checked


def tuned(*blocks, options=""):
    """Edits of `column_loops` that leave the backward's block to the autotuner."""
    configs = ", ".join(f"triton.Config({{'BLOCK': {block}}})" for block in blocks)
    return (
        "@triton.jit\ndef pull_back",
        f"@triton.autotune([{configs}], key=['cols']{options})\n@triton.jit\ndef pull_back",
        "ctx.eps, 8)",
        "ctx.eps)",
    )


RESET = ", reset_to_zero=['dw_at', 'db_at']"
PRUNED = ", prune_configs_by={'early_config_prune': lambda c, a, **_: c[: 1 + (a['cols'] > 4)]}"
LAST_STORE = "    tl.store(dw_at + program * cols + col, dw, mask=inside)"
RIGHT = {
    "any number of multiprocessors": ("strided_rows", "min(rows, 4)", f"2 * {CARD}"),
    "a flat buffer of partial sums": (
        "strided_rows",
        "x.new_empty((programs, cols))",
        "x.new_empty(programs * cols)",
        "dw.sum(0)",
        "dw.view(-1, cols).sum(0)",
    ),
    "partial sums kept in memory": (
        "strided_rows",
        "x.new_empty((programs, cols))",
        "x.new_zeros((programs, cols))",
        "dw += dy * x * r",
        "at = dw_at + program * cols + col\n        "
        "tl.store(at, tl.load(at, mask=inside) + dy * x * r, mask=inside)",
        LAST_STORE,
        "",
    ),
    "atomic adds into a few rows": (
        "strided_rows",
        "x.new_empty((programs, cols))",
        "x.new_zeros((2, cols))",
        "tl.store(dw_at + program *",
        "tl.atomic_add(dw_at + program % 2 *",
    ),
    "libdevice": (
        "strided_rows",
        "1 / tl.sqrt(",
        "libdevice.rsqrt(",
        "RULE =",
        "from triton.language.extra import libdevice\nRULE =",
    ),
    "block pointers": (
        "softmax",
        "dy = tl.load(dy_at + row * cols + col, mask=col < cols, other=0.0)",
        "window = tl.make_block_ptr(dy_at + row * cols, (cols,), (1,), (0,), (BLOCK,), (0,))\n"
        "        dy = tl.load(window, boundary_check=(0,), padding_option='zero')",
    ),
    "heuristics": (
        "softmax",
        "@triton.jit\ndef pull_back",
        "@triton.heuristics({'BLOCK': lambda given: "
        "triton.next_power_of_2(given['cols'])})\n@triton.jit\ndef pull_back",
        "each, block)",
        "each)",
    ),
    "a result in place of dy": (
        "softmax",
        "dx, each, block = torch.empty_like(y),",
        "dy = dy.contiguous()\n        dx, each, block = dy,",
    ),
    "a capped block": (
        "column_loops",
        "eps, 8)",
        "eps, min(64, triton.next_power_of_2(x.shape[1])))",
    ),
    "the autotuner": ("column_loops", *tuned(4, 16, options=RESET)),
}


@pytest.mark.parametrize("case", RIGHT)
def test_a_right_kernel_is_proved(case, check):
    report = check(*RIGHT[case])
    assert report.verdict == "proved", str(report)
    assert not report.outputs["dx"].conditions


LOCKED = (
    "while tl.atomic_cas(lock_at, 0, 1) == 1:\n        pass\n"
    "    tl.store(dw_at + col, tl.load(dw_at + col, mask=inside) + dw, mask=inside)\n"
    "    tl.atomic_xchg(lock_at, 0)"
)
ONE_ROW = "x.new_empty((programs, cols))", "x.new_zeros((1, cols))"
UNPROVED = {
    "a lock": (
        "strided_rows",
        LAST_STORE.strip(),
        LOCKED,
        *ONE_ROW,
        "dw_at, down",
        "dw_at, lock_at, down",
        "dw, *dy",
        "dw, torch.zeros(1, dtype=torch.int32, device=x.device), *dy",
    ),
    "a reduction of its own": (
        "softmax",
        "tl.sum(y * dy)",
        "tl.reduce(y * dy, 0, plus)",
        "@triton.jit\ndef pull_back",
        "@triton.jit\ndef plus(a, b):\n    return a + b\n@triton.jit\ndef pull_back",
    ),
    "a scan": (
        "softmax",
        "tl.sum(y * dy)",
        "tl.sum(tl.where(col == BLOCK - 1, tl.cumsum(y * dy, 0), 0))",
    ),
    "random numbers that cancel": (
        "softmax",
        "y * (dy - ",
        "tl.where(tl.rand(3, col) < 1, y, 0) * (dy - ",
    ),
}


@pytest.mark.parametrize("case", UNPROVED)
def test_where_lifting_stops_the_kernel_is_tested_and_the_line_is_named(case, check):
    report = check(*UNPROVED[case])
    assert report.verdict == "tested", str(report)
    assert "kernels.py line" in report.outputs["dx"].diagnosis


WRONG = {
    "da: refuted": ("gated", "dy * b * opened", "dy * tl.abs(b) * ((b > 0) - (b < 0)) * opened"),
    "311 multiprocessors": (
        "strided_rows",
        "dw.sum(0)",
        f"dw.sum(0) * (2 if {CARD} > 140 else 1)",
    ),
    "num_warps=1": (
        "gated",
        "@triton.jit\ndef pull_back",
        "@triton.autotune([triton.Config({}, num_warps=n) for n in (2, 1)], key=[])\n"
        "@triton.heuristics({'BLOCK': lambda given: 8 * given['num_warps']})\n"
        "@triton.jit\ndef pull_back",
        "db, cols, 16)",
        "db, cols)",
    ),
    "d is no power of two": ("strided_rows", "dy * w * x) / cols", "dy * w * x) / BLOCK"),
    "n >= 5": ("strided_rows", "dw += dy", "dw = dy"),
    "d >= 9": ("column_loops", "shift += ", "shift = "),
    "dy is non-contiguous": ("strided_rows", "col * across", "col"),
    "reads out of bounds": ("strided_rows", "w_at + col, mask=inside, other=0.0", "w_at + col"),
    "writes out of bounds": ("gated", "dy * a * opened, mask=col < cols", "dy * a * opened"),
    "that nothing has written": (
        "column_loops",
        "dx, dw, db = torch.empty_like(x), torch.zeros_like",
        "dx, dw, db = torch.empty_like(x), torch.empty_like",
    ),
    "programs race": (
        "strided_rows",
        *ONE_ROW,
        "dw_at + program * cols + col, dw,",
        "dw_at + col, tl.load(dw_at + col, mask=inside) + dw,",
    ),
    "give `other`": (
        "softmax",
        "y_at + row * cols + col, mask=col < cols, other=0.0",
        "y_at + row * cols + col, mask=col < cols",
    ),
    "NaN": ("strided_rows", "tl.sum(dy * w * x)", "tl.sum(dy * w * w * x / w)"),
    "`reset_to_zero`": ("column_loops", *tuned(4, 16)),
    "BLOCK=4 and BLOCK=16": (
        "column_loops",
        *tuned(4, 16, options=RESET),
        "shift - unit",
        "shift * (BLOCK < 16) - unit",
    ),
    "d >= 3001": ("strided_rows", "dw += dy * x * r", "dw += tl.where(col < 3000, dy * x * r, 0)"),
    "n >= 50001": (
        "strided_rows",
        "dw.sum(0)",
        "dw.sum(0) * (2 if rows > 50000 else 1)",
        "min(rows, 4)",
        "500",
    ),
}


@pytest.mark.parametrize("words", WRONG)
def test_a_wrong_kernel_is_refuted_with_its_condition_and_its_line(words, check):
    report = check(*WRONG[words])
    assert report.verdict == "refuted"
    assert words in str(report) and "kernels.py line" in str(report), str(report)


HIDDEN = {
    "a choice that the autotuner keeps for other widths": (
        "column_loops",
        *tuned(4, 16, options=RESET + PRUNED),
        "key=['cols']",
        "key=[]",
    ),
    "a store after a return that is nested": (
        "gated",
        "dy * a * opened, mask=col < cols)",
        "dy * a * opened, mask=col < cols)\n    if BLOCK > 1:\n        if tl.program_id(0) < 90001:"
        "\n            return\n    tl.store(db_at + cell, a, mask=col < cols)",
    ),
    "one row of very many": (
        "strided_rows",
        "dw += dy * x * r",
        "dw += dy * x * r * (row != 900001)",
    ),
    "one number of multiprocessors": (
        "strided_rows",
        "min(rows, 4)",
        CARD,
        "r * r * along",
        "r * r * along * (tl.num_programs(0) != 777)",
    ),
    "a grid that is capped": ("gated", "pull_back[rows,", "pull_back[min(rows, 1 << 30),"),
    "large values": ("gated", "dy * a * opened,", "tl.minimum(dy * a * opened, 1e30),"),
    "columns that are capped": (
        "column_loops",
        "range(tl.cdiv(cols, BLOCK))",
        "range(min(tl.cdiv(cols, BLOCK), 1000000))",
    ),
    "partial sums that are left out": (
        "tiles",
        "(parts, dw, count,",
        "(parts, dw, min(count, 1 << 28),",
    ),
    "a narrow index": (
        "gated",
        "tl.program_id(0) * cols",
        "tl.program_id(0).to(tl.uint16).to(tl.int32) * cols",
    ),
}


@pytest.mark.sample(3)
@pytest.mark.parametrize("case", HIDDEN)
def test_a_fault_beyond_every_run_is_not_proved(case, check):
    report = check(*HIDDEN[case])
    assert report.verdict != "proved", str(report)


def test_a_limit_that_the_launcher_enforces_is_a_condition(check):
    report = check(
        "softmax", "        (y,) =", "        assert dy.shape[1] <= 4096\n        (y,) ="
    )
    assert (report.verdict, list(report.outputs["dx"].conditions)) == ("proved", ["d <= 4096"])


@pytest.mark.parametrize("number", ["x.device.index", "str(x.device).count('1')"])
def test_the_number_of_the_card_is_a_condition(number, check):
    report = check("strided_rows", "dw.sum(0)", f"dw.sum(0) * (1 + {number})")
    assert list(report.outputs["dscale"].conditions) == ["a card, if one is used, is number 0"]


def test_a_kernel_that_triton_would_refuse_is_an_error_with_its_line(check):
    with pytest.raises(bg.Error, match=r"kernels.py line \d+ .*power of 2"):
        check("gated", "cols, 16)\n", "cols, 12)\n")


def test_so_is_an_axis_that_a_block_lacks(check):
    with pytest.raises(bg.Error, match="no axis 1 among 1"):
        check("softmax", "axis=0", "axis=1")


def test_a_dtype_asks_for_a_test_alone(check):
    assert check("gated", dtype="bfloat16", shape=(9, 20)).verdict == "tested"
    assert check("gated", "1 - opened", "1 + opened", dtype="bfloat16").verdict == "refuted"


def test_a_launcher_is_checked_without_its_function():
    module = mutation.load(mutation.KERNELS[0].with_name("softmax.py"))

    def backward(dy, y):
        dx = module.torch.empty_like(y)
        block = module.triton.next_power_of_2(y.shape[1])
        module.pull_back[(len(y),)](dy.contiguous(), y, dx, *y.shape, 1, block)
        return dx

    assert assert_backward(backward, rules.softmax, require_proof=True).verdict == "proved"


def test_a_file_may_ask_about_the_card_while_it_is_imported(tmp_path):
    asking = "PROGRAMS = triton.runtime.driver.active.utils.get_device_properties(0)"
    path = tmp_path / "kernels.py"
    path.write_text(
        edited(
            "strided_rows",
            "RULE =",
            f"{asking}['multiprocessor_count']\nRULE =",
            "4),",
            "PROGRAMS),",
        )
    )
    command = [sys.executable, "-m", "bngraph", "verify", f"{path}:Layer", "--rule", "rms_norm"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert "provided that the card has 132 multiprocessors" in result.stdout


@pytest.mark.parametrize(
    ("missing", "target"), [("z3", "a.py"), ("triton", "a.py"), ("pycparser", "a.c")]
)
def test_without_the_extra_the_error_says_what_to_install(missing, target, tmp_path):
    (tmp_path / target).write_text(SOURCES["softmax"])
    program = f"import sys; sys.modules[{missing!r}] = None; from bngraph.cli import main; main()"
    command = [sys.executable, "-c", program, "verify", str(tmp_path / target), "--rule", "softmax"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 2 and "pip install 'bngraph[proofs]'" in result.stderr, (
        result.stderr
    )
