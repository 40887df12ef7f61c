"""The kernels under abuse: repetition, streams, graphs, huge arrays, no memory, bad caches."""

import os
import subprocess
import sys

import numpy as np
import pytest

import bngraph as bg
from bngraph.backends.emulator import Emulator
from bngraph.backends.interface import Form
from bngraph.backends.libraries import gpu_available, named_library
from bngraph.rules import batch_norm
from bngraph.schedule.arrays import contiguous
from tests import references
from tests.backends.cuda import every_skeleton, kernels
from tests.backends.cuda.skeletons import SKELETONS

NUMPY = named_library("numpy")
WITH_BARRIER, BARRIER_FREE = SKELETONS[1:3]


def bits(library, results):
    return {name: library.to_numpy(each).tobytes() for name, each in results.items()}


@pytest.mark.parametrize("skeleton", SKELETONS, ids=str)
def test_the_sanitizers_cases_take_the_paths_that_they_name(skeleton):
    assert skeleton.plans()


@pytest.mark.sample(5)
@pytest.mark.parametrize("skeleton", SKELETONS, ids=str)
def test_every_order_of_threads_and_blocks_gives_the_same_bits(skeleton):
    first, *others = (skeleton.results(Emulator(skeleton.device, seed)) for seed in range(4))
    skeleton.check(first, skeleton.results(NUMPY))
    assert all(bits(NUMPY, other) == bits(NUMPY, first) for other in others)


def test_the_sanitizers_script_runs_on_a_mock_card(mock_cuda, monkeypatch, capsys):
    allocators = []
    monkeypatch.setattr("cupy.cuda.set_allocator", allocators.append)
    every_skeleton.main("cuda", [WITH_BARRIER])
    assert capsys.readouterr().out == f"ok  {WITH_BARRIER}\n"
    assert (allocators, len(mock_cuda.launches)) == ([None], 2)


@pytest.mark.parametrize("skeleton", [WITH_BARRIER, BARRIER_FREE], ids=str)
def test_both_passes_can_be_captured_at_first_use_and_replayed(mocked, mock_cuda, skeleton):
    op = bg.compile(batch_norm)
    inputs, dy = skeleton.arrays(op)
    arrays, on_card = [mocked.from_numpy(each) for each in inputs], mocked.from_numpy(dy)
    with skeleton.planned(), mock_cuda.capturing(7) as graph:
        y, saved = op.forward(*arrays)
        dx = op.backward(saved, on_card)["x"]
    assert set(mock_cuda.launches) == {7}
    np.testing.assert_array_equal(mocked.to_numpy(arrays[3]), inputs[3])
    for node in graph * 3:
        node()
    for _ in range(3):
        expected, saved = op.forward(*inputs)
    found = {"y": y, "dx": dx, "running_var": arrays[4]}
    wanted = {"y": expected, "dx": op.backward(saved, dy)["x"], "running_var": inputs[4]}
    skeleton.check({name: mocked.to_numpy(each) for name, each in found.items()}, wanted)


@pytest.mark.parametrize("skeleton", [WITH_BARRIER, BARRIER_FREE], ids=str)
def test_whichever_allocation_fails_nothing_has_been_written(mocked, mock_cuda, skeleton):
    op, emulator = bg.compile(batch_norm), mock_cuda.emulator
    inputs, dy = skeleton.arrays(op)
    *arrays, dy, total = map(mocked.from_numpy, [*inputs, dy, np.ones_like(inputs[1])])
    allocate, written = mock_cuda.allocate, dict(enumerate([*arrays, total]))

    def with_ever_more_memory(call):
        before = bits(mocked, written)
        for allowed in range(20):
            turns = iter(range(allowed, -1, -1))

            def rationed(size, turns=turns):
                emulator.memory = None if next(turns, 0) else 0
                return allocate(size)

            mock_cuda.allocate = rationed
            try:
                return allowed, call()
            except bg.BackendError as error:
                assert "out of memory" in str(error)
                assert bits(mocked, written) == before
        pytest.fail("it never had enough")

    with skeleton.planned():
        failures, (_, saved) = with_ever_more_memory(lambda: op.forward(*arrays))
        more, _ = with_ever_more_memory(lambda: op.backward(saved, dy, add_to={"scale": total}))
    assert min(failures, more) >= 3


def assert_matches(case, library, y, dx):
    expected = references.expected(case)
    assert references.error(library.to_numpy(y), expected.outputs[0]) < 2e-3
    assert references.error(library.to_numpy(dx), expected.grads["x"]) < 2e-3


@pytest.mark.parametrize("axis", [0, 1])
def test_offsets_beyond_32_bits(axis):
    """The emulator's memory is committed only where it is touched."""
    emulator, op = Emulator(), bg.compile(batch_norm)
    case = references.sample("batch_norm", shape=(3, 3, 40))
    strides = [40, 40, 1]
    strides[axis] = 2**31 + 8
    x, dy = (emulator.empty(Form((3, 3, 40), tuple(strides), "float32")) for _ in range(2))
    x.host[...], dy.host[...] = case.inputs["x"], case.dy
    parameters = [emulator.from_numpy(np.float32(case.inputs[n])) for n in ("scale", "bias")]
    y, saved = op.forward(x, *parameters, **case.floats)
    assert_matches(case, emulator, y, op.backward(saved, dy)["x"])


def check_both_ends(library, layout, elements):
    """The array repeats a block whose size is odd, so that a wrapped offset finds other values."""
    case = references.sample("batch_norm", shape=(3, 8, 1001))
    block = np.float16(case.inputs["x"])
    case = references.Case("batch_norm", case.with_inputs(x=block).inputs, (np.roll(block, -1, 0),))
    order = (0, 1, 2) if layout == "NCL" else (0, 2, 1)
    block = block.transpose(order)
    count = 3 * (elements // block.size + 1)
    both = library.empty(contiguous((count + 3, *block.shape[1:]), "float16"))
    if isinstance(library, Emulator):
        both.host.reshape(-1, *block.shape)[...] = block
    else:
        both.reshape(-1, *block.shape)[...] = library.from_numpy(block)
    parameters = [library.from_numpy(np.float32(case.inputs[n])) for n in ("scale", "bias")]
    op, expected = bg.compile(batch_norm, layout=layout), references.expected(case)

    def check(found, wanted):
        for end in (found[:3], found[-3:]):
            assert references.error(library.to_numpy(end), wanted.transpose(order)) < 2e-3

    y, saved = op.forward(both[:count], *parameters)
    check(y, expected.outputs[0])
    del y
    check(op.backward(saved, both[1 : count + 1])["x"], expected.grads["x"])


@pytest.mark.sample(1)
@pytest.mark.parametrize("layout", ["NCL", "NLC"])
def test_the_64_bit_kernels_on_a_dense_array(monkeypatch, layout):
    """So many elements would take the emulator too long, so the limit comes down instead."""
    monkeypatch.setattr("bngraph.backends.cuda.planner.geometry._INT32_LIMIT", 100_000)
    check_both_ends(Emulator(), layout, 100_000)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["NCL", "NLC"])
def test_more_than_2_to_the_31_elements(layout):
    import cupy

    if cupy.cuda.runtime.memGetInfo()[0] < 20e9:
        pytest.skip("needs 20 GB of free memory on the card")
    check_both_ends(named_library("cuda"), layout, 2**31)
    cupy.get_default_memory_pool().free_all_blocks()


def real_layer(shape, **options):
    """Both passes as the card's own plans run them, on CuPy's current stream."""
    import cupy

    op, random = bg.compile(batch_norm, **options), np.random.default_rng(0)
    x, dy = (cupy.asarray(np.float16(random.normal(1, 2, shape))) for _ in range(2))
    scale = cupy.ones(shape[-1 if options else 1], "float32")

    def run():
        y, saved = op.forward(x, scale)
        return [y, *op.backward(saved, dy).values()]

    def differs():
        return sum((each != wanted).any() for each, wanted in zip(run(), first, strict=True))

    first = run()
    cupy.cuda.runtime.deviceSynchronize()
    return differs


LAYERS = [((64, 16, 56, 56), {}), ((64, 28, 28, 128), {"layout": "NHWC"})]


@pytest.mark.gpu
@pytest.mark.parametrize(("shape", "options"), LAYERS)
def test_ten_thousand_launches_give_the_same_bits(shape, options):
    differs = real_layer(shape, **options)
    assert int(sum(differs() for _ in range(10_000))) == 0


@pytest.mark.gpu
def test_two_streams_of_barriers_beside_a_long_kernel():
    import cupy

    library, layers = named_library("cuda"), [real_layer(s, **options) for s, options in LAYERS]
    busy = kernels.kernel("busy", "for (long long at = clock64(); clock64() - at < args.n;) {}")
    held = cupy.zeros(1, "float32")
    streams = [cupy.cuda.Stream(non_blocking=True) for _ in range(3)]
    counts = []
    for turn in range(300):
        if turn % 30 == 0:
            with streams[2]:
                grid = {"blocks": library.gpu.device.sm_count // 2, "shared": 40 << 10}
                kernels.launch(library, busy, held, held, threads=256, n=50_000_000, **grid)
        for stream, differs in zip(streams, layers, strict=False):
            with stream:
                counts.append(differs())
    cupy.cuda.runtime.deviceSynchronize()
    assert not any(map(int, counts))


@pytest.mark.gpu
@pytest.mark.parametrize("skeleton", SKELETONS, ids=str)
def test_every_path_on_a_card(skeleton):
    skeleton.check(skeleton.results(named_library("cuda")), skeleton.results(NUMPY))


@pytest.mark.gpu
def test_a_card_out_of_memory_leaves_state_alone():
    import cupy

    state = [cupy.full(8, 3, "float32") for _ in range(2)]
    x = cupy.broadcast_to(cupy.ones((1, 8, 1), "float32"), (1 << 20, 8, 1 << 20))
    with pytest.raises(bg.BackendError, match="out of memory"):
        bg.compile(batch_norm).forward(x, None, None, *state)
    assert all((each == 3).all() for each in state)


def test_two_processes_fill_one_cache_and_then_find_it_damaged(tmp_path, full):
    if not (full or gpu_available()):
        pytest.skip("builds the emulator three times")
    backend = "cuda" if gpu_available() else "emulator"
    command = [sys.executable, "-m", "bngraph", "run", "batch_norm", "--shape", "8,4,6,5"]
    environment = os.environ | {"BNGRAPH_CACHE_DIR": str(tmp_path)}

    def statuses(count):
        line = [*command, "--backend", backend]
        return [each.wait() for each in [subprocess.Popen(line, env=environment) for _ in count]]

    assert statuses(range(2)) == [0, 0]
    entries = list(tmp_path.glob("*/*"))
    assert len(entries) >= 2
    for path in entries:
        path.write_bytes(path.read_bytes()[:-7])
    assert statuses(range(1)) == [0]
