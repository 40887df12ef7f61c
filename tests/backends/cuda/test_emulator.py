"""The emulator catches planted bugs, keeps a device's limits, and counts traffic."""

import dataclasses
import gc
import resource

import numpy as np
import pytest

import bngraph as bg
from bngraph.backends.emulator import TINY, Emulator, KernelFault, Traffic, compiler, prewarm
from bngraph.backends.interface import Form, Source
from bngraph.backends.libraries import library_of
from tests.backends.cuda.kernels import (
    CENTRE,
    CENTRE_BODY,
    COPY,
    ROUNDS,
    ROUNDS_BODY,
    kernel,
    launch,
)

MEETING = {"blocks": 4, "cooperative": True}
FAULTS = {
    "overrun": ("store(y + t + 1, 1.f);", {}, "thread 63: a 4-byte store at byte 256 is outside"),
    "underrun": ("store(y, load(x - 1));", {}, "load at byte -4 is outside its array of 256"),
    "parked_overrun": ("park(slots, (const Four*)x + 16);", {"shared": 16}, "load at byte 256"),
    "null": ("store(y, load((float*)args.n));", {}, "outside every array"),
    "misaligned": ("store((Four*)(y + 1), Four{});", {}, "16-byte store at .* is misaligned"),
    "plain_overrun": ("y[t + 1] = 1;", {}, "plain access at .* is outside every array"),
    "shared_overrun": ("shared[t] = 1;", {"shared": 240}, "byte 240 is outside the 240 bytes"),
    "shared_misaligned": ("*(Four*)(shared + t) = Four{};", {"shared": 512}, "misaligned"),
    "slot_overrun": ("park(slots + t, (const Four*)x);", {"shared": 32}, "slot at byte 32"),
    "slot_misaligned": ("park((Four*)(shared + 1), (const Four*)x);", {"shared": 32}, "misalig"),
    "input_written": ("store((float*)x, 1.f);", {}, "read-only"),
    "zero_divisor": ("store(y, float(t / args.n));", {}, "divided by zero"),
    "early_return": ("if (t < 60) __syncthreads();", {}, "only 60 of 64 threads"),
    "split_barrier": ("if (t < 32) __syncthreads();\nelse __syncthreads();", {}, "different"),
    "lone_shuffle": ("if (t != 40) shuffle_xor(1.f, 1);", {}, "only 31 threads of warp 1"),
    "part_warp": ("shuffle_xor(1.f, 1);", {"threads": 48}, "only 16 threads of warp 1"),
    "plain_launch": ("meet(args.counters, 1, !blockIdx.x);", {}, "needs a cooperative launch"),
    "absent_block": (
        "if (blockIdx.x) meet(args.counters, 4, !blockIdx.x);",
        MEETING,
        "deadlock: 3 blocks",
    ),
    "wrong_parties": (
        "meet(args.counters, 3, blockIdx.x % 3 == 0);",
        MEETING,
        "deadlock: 1 blocks",
    ),
    "no_counter": (
        "meet(args.counters + 64, 4, !blockIdx.x);",
        MEETING,
        "atomic at byte 256 is outside",
    ),
}
FAULTY = {name: kernel(name, body) for name, (body, _, _) in FAULTS.items()}
RACY = {
    "no_barrier": kernel("no_barrier", CENTRE_BODY.replace("__syncthreads();", "")),
    "no_wait": kernel("no_wait", CENTRE_BODY.replace("wait_parked();", "")),
    "no_meeting": kernel(
        "no_meeting", ROUNDS_BODY.replace("meet(args.counters, gridDim.x, !blockIdx.x);", "")
    ),
    "reused_row": kernel("reused_row", ROUNDS_BODY.replace("y + round * gridDim.x", "y")),
}
UNSET = kernel("unset", "if (t < 4) store(y + t, shared[t]); __syncthreads(); shared[t % 4] = 1;")
ORDER = kernel("order", "store(y + i, load(x)); store((float*)x, load(x) + 1);")
FAR = kernel("far", "store(y + t * args.n, load(x + t * args.n) + 1);")


@pytest.fixture(scope="module", autouse=True)
def compiled():
    prewarm([*FAULTY.values(), *RACY.values(), UNSET, ORDER, FAR, CENTRE, ROUNDS, COPY[4]])


def floats(emulator, count):
    return emulator.empty(Form((count,), (1,), "float32"))


def counted(emulator, count):
    return emulator.from_numpy(np.arange(count, dtype=np.float32))


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_a_clean_error_and_the_emulator_lives_on(name):
    emulator, (_, grid, message) = Emulator(), FAULTS[name]
    values = np.arange(64, dtype=np.float32)
    values.flags.writeable = False
    x, y = emulator.from_numpy(values), floats(emulator, 64)
    with pytest.raises(KernelFault, match=f"{name}: .*{message}"):
        launch(emulator, FAULTY[name], x, y, **grid)
    launch(emulator, ROUNDS, x, y, n=2, **MEETING)
    assert y.host[4:8].tolist() == [1.5, 2.5, 3.5, 4.5]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("name", RACY)
def test_a_race_changes_the_result_in_every_order(name, seed):
    def result(source):
        emulator = Emulator(seed=seed)
        y = floats(emulator, 1024)
        launch(emulator, source, counted(emulator, 1024), y, shared=1040, n=3, **MEETING)
        return y.host

    if name in ("no_barrier", "no_wait"):
        assert not np.array_equal(result(RACY[name]), result(CENTRE))
    else:
        last_round = slice(0, 4) if name == "reused_row" else slice(8, 12)
        assert not np.array_equal(result(RACY[name])[last_round], result(ROUNDS)[8:12])


def test_the_seed_fixes_the_order_of_threads_and_blocks():
    def order(seed):
        emulator = Emulator(seed=seed)
        y = floats(emulator, 5 * 64)
        launch(emulator, ORDER, counted(emulator, 1), y, blocks=5)
        return y.host.tolist()

    assert order(0) == list(range(320)) == order(1)[::-1] == sorted(order(2))
    assert order(2) == order(2) != order(3)


def test_outputs_and_each_blocks_shared_memory_start_as_nan():
    emulator = Emulator()
    y = counted(emulator, 4)
    launch(emulator, UNSET, y, y, blocks=2, shared=16)
    assert np.isnan(y.host).all()
    assert np.isnan(floats(emulator, 3).host).all()


def test_a_freed_array_cannot_be_read():
    emulator = Emulator()
    y, gone = floats(emulator, 1), counted(emulator, 1)
    address = emulator.address(gone)
    launch(emulator, FAULTY["null"], y, y, n=address)
    del gone
    gc.collect()
    with pytest.raises(KernelFault, match="outside every array"):
        launch(emulator, FAULTY["null"], y, y, n=address)


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ({"blocks": 9, "cooperative": True, "threads": 256}, "only 8 of its 9 blocks"),
        ({"blocks": 33, "cooperative": True}, "only 32 of its 33 blocks"),
        ({"blocks": 5, "cooperative": True, "shared": 12 << 10}, "only 4 of its 5 blocks"),
        ({"shared": 24 << 10}, "23552 bytes of shared memory"),
        ({"threads": 288}, "1 to 256 threads"),
        ({"blocks": 0}, "cannot have 0 blocks"),
    ],
)
def test_a_launch_beyond_the_devices_limits_is_refused(grid, message):
    emulator = Emulator()
    with pytest.raises(KernelFault, match=message):
        launch(emulator, ROUNDS, floats(emulator, 9), floats(emulator, 9), **grid)


def test_other_refused_launches():
    (loaded,) = Emulator(dataclasses.replace(TINY, cooperative=False)).load([ROUNDS])
    with pytest.raises(KernelFault, match="takes 32 bytes of arguments, not 24"):
        loaded.launch(1, 32, 0, bytes(24), 0, False)
    with pytest.raises(KernelFault, match="no cooperative launch"):
        loaded.launch(1, 32, 0, bytes(32), 0, True)


def test_traffic_is_counted_for_each_array():
    emulator = Emulator()
    x, y = counted(emulator, 1000), floats(emulator, 1000)
    launch(emulator, COPY[4], x, y, blocks=2, shared=256)
    launch(emulator, CENTRE, x, y, shared=1040)
    assert emulator.traffic(x) == emulator.traffic(x[5:]) == Traffic(loaded=3072, stored=0)
    assert emulator.traffic(y) == Traffic(loaded=0, stored=3072)
    assert emulator.traffic() == (3072, 3072)
    assert [(each.name, each.loaded) for each in emulator.launches] == [
        ("copy_4", 2048),
        ("centre", 1024),
    ]
    emulator.reset_traffic()
    assert emulator.traffic() == emulator.traffic(x) == (0, 0)


def test_huge_strides_take_no_memory():
    emulator, form = Emulator(), Form((3,), (2**31 + 1,), "float32")
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    x, y = emulator.empty(form), emulator.empty(form)
    x.host[:] = [1, 2, 3]
    launch(emulator, FAR, x, y, threads=3, n=2**31 + 1)
    assert y.host.tolist() == emulator.to_numpy(y).tolist() == [2, 3, 4]
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 100_000


def test_arrays_keep_any_strides_and_misalignment():
    emulator, base = Emulator(), np.arange(60, dtype=np.float32).reshape(3, 4, 5)
    for view in (base[::-1, 1:, ::2], base.T, np.broadcast_to(base[0, 0], (2, 5)), base[:0]):
        array = emulator.from_numpy(view, misalign=4)
        assert library_of(array) is emulator
        assert emulator.form(array) == library_of(view).form(view)
        assert emulator.address(array) % 16 == 4
        np.testing.assert_array_equal(emulator.to_numpy(array), view)
    with pytest.raises(ValueError, match="must not copy"):
        emulator.from_numpy(base).view(np.copy)


def test_memory_runs_out_and_comes_back():
    emulator = Emulator(memory=1000)
    held = floats(emulator, 200)
    with pytest.raises(bg.BackendError, match="out of memory"):
        floats(emulator, 51)
    del held
    assert floats(emulator, 250).shape == (250,)
    with pytest.raises(bg.BackendError, match="out of memory"):
        floats(Emulator(), 1 << 60)


def test_two_kernels_may_share_a_name():
    emulator, twins = Emulator(), [kernel("twin", f"store(y, {n}.f);") for n in (1, 2)]
    prewarm(twins)
    y = floats(emulator, 1)
    for expected, twin in enumerate(twins, start=1):
        launch(emulator, twin, y, y)
        assert y.host[0] == expected


def test_a_compile_error_names_the_kernel_and_line():
    with pytest.raises(bg.BackendError, match=r"broken\.cu:13:.*nonsense"):
        prewarm([kernel("broken", "nonsense();")])
    with pytest.raises(bg.BackendError, match=r"defines no .* function absent"):
        prewarm([Source("absent", ROUNDS.text)])


def test_kernels_come_back_from_the_disk_and_damage_is_rebuilt(tmp_path, monkeypatch):
    monkeypatch.setenv("BNGRAPH_CACHE_DIR", str(tmp_path))
    builds, build = [], compiler._build
    monkeypatch.setattr(compiler, "_build", lambda *given: builds.append(1) or build(*given))
    sources = [kernel(f"stored_{n}", f"store(y, {n}.f);") for n in (1, 2)]

    def as_a_new_process(source):
        monkeypatch.setattr(compiler, "_entries", {})
        monkeypatch.setattr(compiler, "_libraries", {})
        emulator = Emulator()
        y = floats(emulator, 1)
        launch(emulator, source, y, y)
        return y.host[0], len(builds)

    prewarm(sources)
    assert as_a_new_process(sources[1]) == (2, 1)
    largest = max(tmp_path.glob("*/*"), key=lambda path: path.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:5000])
    assert as_a_new_process(sources[0]) == (1, 2)
