"""The CPU kernels at the sizes and on the targets where their tiling and their code differ."""

import ctypes
import mmap
import subprocess
import sys
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import bngraph as bg
from bngraph import rules
from bngraph.backends import fallback
from bngraph.backends.cpu import jit, plan, runner, tiling
from bngraph.backends.cpu.host import Host, this_host
from bngraph.backends.cpu.kernel import kernel_text
from bngraph.backends.libraries import named_library, numpy_dtype
from bngraph.backends.libraries.host import NumPyLibrary
from bngraph.backends.libraries.strided import byte_strides, extent
from bngraph.schedule.dry_run import input_forms, plan_passes
from bngraph.schedule.setting import Setting
from tests import references
from tests.references import sample
from tests.rules.calls import GRAPH_IDS, GRAPHS, channels_last_in_memory, check, in_dtype

CPU = named_library("cpu")
AVX2 = frozenset(["+avx2", "+fma", "+f16c"])
every_graph = pytest.mark.parametrize(("name", "switches"), GRAPHS, ids=GRAPH_IDS)


def plans(name, shape, host, dtype="float32", **options):
    op = bg.compile(getattr(rules, name), **options)
    forms = input_forms(op.trace, op.options, {"x": shape}, dtype)
    return plan_passes(Setting(op.trace, op.options, forms), partial(plan.plan_cpu, host=host))


@pytest.fixture
def tiny_caches(monkeypatch):
    """Small arrays are then cut into slabs and parts, and streamed, as large ones are."""
    host = replace(this_host(), core_cache_bytes=2048, shared_cache_bytes=2048)
    monkeypatch.setattr(runner, "this_host", lambda: host)
    for name, value in [("_SMALL_TASK_BYTES", 256), ("_TASK_BYTES", 512), ("_SLAB_BYTES", 512)]:
        monkeypatch.setattr(tiling, name, value)
    monkeypatch.setattr(tiling, "_FEWEST_PER_PART", 4)
    monkeypatch.setattr(tiling, "_TERMS", 8)
    monkeypatch.setattr(plan, "_SHORTEST_STREAM_BYTES", 16)


def guarded(form, at_end):
    """An array that touches a page which faults on any access."""
    nbytes = extent(form)[1]
    room = -(-nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * mmap.PAGESIZE), np.uint8)
    for offset in (0, mmap.PAGESIZE + room):
        page = ctypes.c_void_p(memory.ctypes.data + offset)
        assert ctypes.CDLL(None).mprotect(page, mmap.PAGESIZE, 0) == 0
    start = mmap.PAGESIZE + (room - nbytes) * at_end
    return np.ndarray(form.shape, numpy_dtype(form.dtype), memory, start, byte_strides(form))


@pytest.mark.sample(40)
@pytest.mark.usefixtures("tiny_caches")
@pytest.mark.parametrize("shape", [(4, 6, 9, 21), (2, 2, 3, 148), (6, 38, 11, 7)], ids=str)
@pytest.mark.parametrize("at_end", [True, False])
@pytest.mark.parametrize("last", [False, True])
@every_graph
def test_cut_into_parts_between_guard_pages(name, switches, last, at_end, shape, monkeypatch):
    def arrange(array):
        model = channels_last_in_memory(CPU, array) if last else array.copy()
        placed = guarded(CPU.form(model), at_end)
        placed[...] = array
        return placed

    monkeypatch.setattr(NumPyLibrary, "empty", lambda _, form: guarded(form, at_end))
    check(in_dtype(sample(name, switches, shape=shape), np.float32), CPU, 2e-5, arrange=arrange)


@pytest.mark.usefixtures("tiny_caches")
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("length", [8, 24, 131])
def test_a_streamed_result_is_the_same_wherever_it_lies(length, dtype, monkeypatch):
    """Its place in a cache line sets the first steps, and that beside `x` whether it streams."""
    op, rows = bg.compile(rules.rms_norm), 200
    x, scale = guarded(CPU.form(np.empty((rows, length), dtype)), False), np.ones(length, dtype)
    x[...] = np.random.default_rng(0).normal(size=x.shape)
    wanted, _ = op.forward(x, scale)
    assert (
        plans("rms_norm", x.shape, runner.this_host(), dtype)[0]
        .kernels[0]
        .launches[0]
        .words["streams",]
    )
    memory, empty = guarded(CPU.form(np.empty(2 * x.size + 4096, dtype)), False), NumPyLibrary.empty

    def placed(library, form):
        is_result = form.shape == x.shape
        return memory[start:][: x.size].reshape(x.shape) if is_result else empty(library, form)

    monkeypatch.setattr(NumPyLibrary, "empty", placed)
    for start in [*range(40), *range(2048 // x.itemsize, 2048 // x.itemsize + 40)]:
        memory[:] = 7
        y, _ = bg.compile(rules.rms_norm).forward(x, scale)
        assert np.shares_memory(y, memory)
        np.testing.assert_array_equal(y, wanted)
        assert (np.delete(memory, np.s_[start : start + x.size]) == 7).all()


@pytest.mark.sample(8)
@pytest.mark.skipif(not this_host().features >= AVX2, reason="needs AVX2")
@pytest.mark.parametrize("features", [AVX2, frozenset(["+sse2"])], ids=["avx2", "sse2"])
@every_graph
def test_narrower_vectors_run(name, switches, features, monkeypatch):
    host = replace(this_host(), cpu="x86-64", features=features)
    monkeypatch.setattr(runner, "this_host", lambda: host)
    check(in_dtype(sample(name, switches, shape=(4, 6, 3, 37)), np.float32), CPU, 2e-5)


@pytest.mark.parametrize("name", ["batch_norm", "softmax"])
@pytest.mark.parametrize(
    ("host", "dtype", "present", "absent"),
    [
        (
            Host("aarch64-unknown-linux-gnu", "generic", frozenset(["+neon"])),
            "float16",
            ".4s",
            "mm",
        ),
        (Host("x86_64-unknown-linux-gnu", "x86-64", AVX2), "bfloat16", "ymm", "zmm"),
        (Host("x86_64-unknown-linux-gnu", "x86-64", AVX2 | {"+avx512f"}), "float32", "zmm", ".4s"),
    ],
)
def test_each_target_gets_its_own_vectors_and_calls_nothing(name, host, dtype, present, absent):
    for each in plans(name, (8, 16, 40), host, dtype):
        code = jit.assembly(kernel_text(each.kernels[0].variant).text, host)
        assert present in code
        assert absent not in code
        assert "\tcall" not in code
        assert "\tbl\t" not in code


def test_a_channels_last_group_norm_reads_whole_vectors():
    forward, backward = plans("group_norm", (4, 16, 16, 96), this_host(), layout="NHWC")
    assert forward.kernels[0].layout.folded
    assert backward.kernels[0].layout.cells == 96


@pytest.mark.parametrize("name", ["batch_norm", "layer_norm", "adaptive_layer_norm", "group_norm"])
def test_each_pass_reads_its_inputs_once(name):
    for each in plans(name, (32, 64, 1024), this_host()):
        assert sum(kernel.traffic.reads.get("x", 0) for kernel in each.kernels) == 4 * 2**21


@pytest.mark.parametrize("name", ["batch_norm", "layer_norm", "group_norm", "softmax"])
def test_a_new_shape_compiles_nothing(name, monkeypatch):
    check(sample(name, shape=(4, 6, 5, 8)), CPU)
    monkeypatch.setattr(jit, "load", None)
    for shape in [(2, 4, 3, 3), (3, 10, 40, 67), (16, 4, 2, 300)]:
        check(sample(name, shape=shape), CPU)


def test_kernels_come_from_the_disk_cache_and_a_damaged_one_is_rebuilt(tmp_path, monkeypatch):
    def run(compiler):
        script = (
            f"import bngraph.backends.cpu.jit as jit; jit.object_code = {compiler}\n"
            "import numpy as np, bngraph as bg, bngraph.rules as rules\n"
            "print(bg.compile(rules.softmax).forward(np.zeros((3, 4), 'f4'))[0].max())"
        )
        return subprocess.check_output([sys.executable, "-c", script], text=True)

    monkeypatch.setenv("BNGRAPH_CACHE_DIR", str(tmp_path))
    assert run("jit.object_code") == run("None") == "0.25\n"
    (stored,) = (tmp_path / "cpu").iterdir()
    stored.write_bytes(stored.read_bytes()[:-9])
    assert run("jit.object_code") == "0.25\n"


def test_without_llvm_it_falls_back_to_numpy_with_one_warning(monkeypatch):
    monkeypatch.setenv("BNGRAPH_STRICT", "0")
    monkeypatch.setattr(fallback, "_warned", set())
    monkeypatch.setitem(sys.modules, "bngraph.backends.cpu.runner", None)
    with pytest.warns(UserWarning, match="runs on numpy, not cpu") as caught:
        check(sample("batch_norm"), CPU)
    assert len(caught) == 1


@pytest.mark.parametrize("shape", [(2**27, 1), (2**14, 1, 2**13), (2**23, 16)], ids=str)
def test_long_sums_at_a_large_mean(shape, full):
    if not full:
        shape = (shape[0] // 32, *shape[1:])
    rng = np.random.default_rng(0)
    x, dy = (rng.standard_normal(shape, np.float32) + np.float32(mean) for mean in (1e4, 5))
    op, ones = bg.compile(rules.batch_norm), np.ones(shape[1], np.float32)
    y, saved = op.forward(x, ones, ones)
    grads, axes = op.backward(saved, dy), (0, *range(2, len(shape)))
    x_hat = x - x.mean(axes, np.float64, keepdims=True)
    x_hat /= np.sqrt(np.square(x_hat).mean(axes, keepdims=True) + 1e-5)
    assert references.error(y[:64], x_hat[:64] + 1) < 2e-5
    assert references.error(grads["bias"], dy.sum(axes, np.float64)) < 2e-5
    assert references.error(grads["scale"], (x_hat * dy).sum(axes)) < 2e-5


@bg.rule(x="n c t", scale=bg.param("c", init=1))
def _norm_and_gate(x, scale):
    centred = x - x.mean("n t")
    y = centred * bg.rsqrt((centred**2).mean("n t") + 0.1) * scale
    return y * bg.sigmoid(y)


@pytest.mark.parametrize("cut_up", [False, True])
@pytest.mark.parametrize(
    ("dtype", "bound"), [("float64", 1e-12), ("float32", 3e-6), ("float16", 2e-3)]
)
def test_an_activations_slope_is_worked_out_once(request, cut_up, dtype, bound):
    torch = pytest.importorskip("torch")
    if cut_up:
        request.getfixturevalue("tiny_caches")
    random, op = np.random.default_rng(0), bg.compile(_norm_and_gate)
    x, dy = random.normal(1, 2, (2, 5, 3, 77)).astype(dtype)
    scale = random.normal(size=3).astype(dtype)
    found = op.backward(op.forward(x, scale)[1], dy)
    leaves = [torch.tensor(each).double().requires_grad_() for each in (x, scale)]
    y = torch.nn.functional.batch_norm(leaves[0], None, None, leaves[1], training=True, eps=0.1)
    wanted = torch.autograd.grad(torch.nn.functional.silu(y), leaves, torch.tensor(dy).double())
    for name, each in zip(("x", "scale"), wanted, strict=True):
        assert references.error(found[name], each.numpy()) < bound

    forms = input_forms(op.trace, op.options, {"x": x.shape}, dtype)
    planner = partial(plan.plan_cpu, host=this_host())
    group = plan_passes(Setting(op.trace, op.options, forms), planner)[1].kernels[0].variant.group
    # A float16 result cannot hold the slope without rounding it.
    assert group.readers["dy"] == ([0, 1] if dtype == "float16" else [0])
