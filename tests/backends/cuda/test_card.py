"""The launcher and the GPU libraries, over a mock driver."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import bngraph as bg
from bngraph.backends.cuda.card import card
from bngraph.backends.interface import Form
from bngraph.backends.libraries import gpu_available, library_of, named_library, numpy_dtype
from tests.backends.cuda import kernels
from tests.backends.cuda.mock_cuda import CONTEXTS, DEVICE


def on_new_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def rounds(library, blocks=4):
    """Returns a function that launches a kernel with barriers, and one that checks its result."""
    x = library.from_numpy(np.arange(blocks, dtype=np.float32))
    y = library.empty(Form((2, blocks), (blocks, 1), "float32"))

    def done():
        return np.array_equal(library.to_numpy(y)[1], np.arange(blocks) + (blocks - 1) / 2)

    grid = {"blocks": blocks, "n": 2, "cooperative": True}
    return lambda **more: kernels.launch(library, kernels.ROUNDS, x, y, **grid, **more), done


def test_the_device_is_read_from_the_card(mock_cuda):
    assert gpu_available()
    assert named_library("cuda").gpu.device == DEVICE


def test_a_cupy_array_belongs_to_its_own_device(mock_cuda):
    first = named_library("cuda")
    mock_cuda.setDevice(1)
    second = named_library("cuda")
    form = Form((2, 3), (1, 2), "bfloat16")
    assert (first.name, second.name) == ("CuPy on cuda:0", "CuPy on cuda:1")
    assert library_of(first.empty(form)) is first
    assert library_of(second.empty(form)) is second
    assert first.form(first.empty(form)) == form
    assert mock_cuda.getDevice() == 1


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64", "bool"])
def test_copies_keep_values_strides_and_misalignment(mocked, dtype):
    base = np.random.default_rng(0).integers(0, 3, (5, 6, 7)).astype(numpy_dtype(dtype))
    numpy = named_library("numpy")
    views = [base.transpose(2, 0, 1), base[1:, ::2, 1:], np.broadcast_to(base[0, 0], (3, 7))]
    for view in [*views, base[1, 2, 3, ...]]:
        array = mocked.from_numpy(view)
        assert mocked.form(array) == numpy.form(view) == numpy.form(mocked.to_numpy(array))
        assert mocked.address(array) % 16 == numpy.address(view) % 16
        assert mocked.writable(array) == numpy.writable(view)
    for view in [*views, base[::-1, :, ::-2], base[:0]]:
        np.testing.assert_array_equal(mocked.to_numpy(mocked.from_numpy(view)), view)


def test_a_launch_goes_to_the_callers_stream(mocked, mock_cuda):
    run, done = rounds(mocked)
    with mock_cuda.on_stream(77):
        run()
    assert done()
    assert mock_cuda.launches == [77]


def test_shared_memory_may_pass_48_kb(mocked):
    run, done = rounds(mocked)
    run(shared=90 << 10)
    assert done()
    (kernel,) = mocked.gpu.load([kernels.ROUNDS])
    assert [kernel.resident_blocks(64, kb << 10) for kb in (0, 90, 100)] == [32, 4, 0]


def test_an_oversized_cooperative_grid_is_refused_not_shrunk(mocked, mock_cuda):
    with pytest.raises(bg.BackendError, match=r"rounds as 33 blocks.*TOO_LARGE"):
        rounds(mocked, blocks=33)[0]()
    assert mock_cuda.launches == []


def test_a_thread_with_no_context_can_load_and_launch(mocked, mock_cuda):
    run, done = rounds(mocked)
    assert on_new_thread(lambda: (run(), mock_cuda.ctxGetCurrent())) == (None, 0)
    assert done()


def test_another_current_device_is_left_current(mocked, mock_cuda):
    mock_cuda.setDevice(1)
    run, done = rounds(mocked)
    run()
    assert done()
    assert mock_cuda.ctxGetCurrent() == CONTEXTS[1]


def test_opening_a_card_leaves_the_current_one_current(mock_cuda):
    mock_cuda.setDevice(0)
    assert card(1).context == CONTEXTS[1]
    assert mock_cuda.getDevice() == 0
    with pytest.raises(bg.BackendError, match="open device 2"):
        card(2)


def test_a_kernel_is_loaded_once(mocked, mock_cuda):
    first, again = mocked.gpu.load([kernels.ROUNDS, kernels.ROUNDS])
    assert first is again is mocked.gpu.load([kernels.ROUNDS])[0]
    assert len(mock_cuda.modules) == 2


def test_counters_are_shared_only_by_launches_that_run_in_turn(mocked, mock_cuda):
    def on(stream):
        with mock_cuda.on_stream(stream):
            return mocked.counters(8, 0)

    addresses = [on(0), on(7), on(8), on(2), on_new_thread(lambda: on(2))]
    for _ in range(2):
        with mock_cuda.capturing(7):
            addresses.append(on(7))
            assert on(7) == addresses[-1]
            assert on(0) == addresses[0]
    assert len(set(addresses)) == len(addresses)
    assert [on(0), on(7), on(2)] == [addresses[0], addresses[1], addresses[3]]


def test_a_stream_with_a_destroyed_ones_handle_has_its_own_counters(mocked, mock_cuda):
    with mock_cuda.on_stream(7):
        first = mocked.counters(8, 0)
        mock_cuda.destroyed_streams.append(7)
        assert mocked.counters(8, 0) != first


def test_counters_grow_and_start_as_zeros(mocked, mock_cuda):
    small, large = mocked.counters(1, 0), mocked.counters(10_000, 0)
    assert small != large == mocked.counters(5, 0)
    assert not any(ctypes.string_at(small, 4) + ctypes.string_at(large, 40_000))


def test_captures_allocate_nothing_and_outlast_the_pool(mocked, mock_cuda):
    spare = mocked.from_numpy(np.ones(8, np.uint32))
    for _ in range(40):
        with mock_cuda.capturing(7) as graph:
            address = mocked.counters(8, mocked.address(spare))
    assert len(mock_cuda.allocations) == 1
    assert address == mocked.address(spare)
    graph[0]()
    assert not mocked.to_numpy(spare).any()


def test_the_first_use_may_be_inside_a_capture(mocked, mock_cuda):
    run, done = rounds(mocked)
    with mock_cuda.capturing(7) as graph:
        run()
        run()
    assert mock_cuda.thread.capture_mode == 0
    assert len(graph) == 3, "one node zeroes the counters for both launches"
    assert not done()
    for node in graph * 2:
        node()
    assert done()


def test_lack_of_memory_is_a_clean_error(mocked, mock_cuda):
    mock_cuda.emulator.memory = 1000
    with pytest.raises(bg.BackendError, match="cuda:0 is out of memory: it cannot allocate 4,000"):
        mocked.empty(Form((1000,), (1,), "float32"))
