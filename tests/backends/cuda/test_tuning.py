"""Autotuning, on a mock card where the plan with the fewest threads is the fastest."""

from ctypes import memmove

import numpy as np
import pytest

import bngraph as bg
from bngraph.backends.libraries import named_library
from bngraph.rules import batch_norm
from tests import references

CASE = references.sample("batch_norm", shape=(9, 6, 400))


@pytest.fixture(autouse=True)
def tuning(monkeypatch, tmp_path):
    from bngraph.backends.cuda import tuning
    from bngraph.support.cache import DiskCache

    def elsewhere(section):
        cache = DiskCache(section)
        cache.folder = tmp_path
        return cache

    monkeypatch.setattr(tuning, "DiskCache", elsewhere)
    monkeypatch.setenv("BNGRAPH_AUTOTUNE", "1")


def forward(library, reverse=False):
    """Returns a function that checks the output, and that state was updated just once."""
    inputs = {name: np.float32(each) for name, each in CASE.inputs.items()}
    if reverse:
        inputs["x"] = inputs["x"][::-1].copy()[::-1]
    arrays = {name: library.from_numpy(each) for name, each in inputs.items()}
    y, _ = bg.compile(batch_norm).forward(**arrays, **CASE.floats)

    def check():
        expected = references.expected(CASE)
        assert references.error(library.to_numpy(y), expected.outputs[0]) < 2e-5
        for name, wanted in expected.state.items():
            assert references.error(library.to_numpy(arrays[name]), wanted) < 2e-5

    return check


def threads(launches):
    return sum(each.blocks * each.threads for each in launches)


@pytest.mark.parametrize("sign", [1, -1])
def test_the_fastest_plan_is_taken_and_remembered(mock_cuda, sign):
    timed, launches = [], mock_cuda.emulator.launches
    mock_cuda.milliseconds = lambda some: timed.append(threads(some)) or timed[-1] ** sign
    forward(named_library("cuda"), reverse=True)()
    assert len(set(timed)) > 1
    assert set(mock_cuda.events.values()) == {"destroyed"}
    best, count = min(timed, key=lambda each: each**sign), len(timed)
    launches.clear()
    forward(named_library("cuda"), reverse=True)()
    assert (threads(launches), len(timed)) == (best, count)


def test_nothing_is_timed_during_a_capture(mock_cuda, monkeypatch):
    library = named_library("cuda")
    monkeypatch.setattr(mock_cuda, "streamSynchronize", lambda stream: None)
    monkeypatch.setattr(
        mock_cuda, "memcpyAsync", lambda to, source, size, *_: memmove(to, source, size)
    )
    with mock_cuda.capturing(7) as graph:
        check = forward(library)
    for node in graph:
        node()
    check()
    assert not mock_cuda.events


def test_with_no_memory_for_scratch_the_call_still_runs(mock_cuda):
    mock_cuda.emulator.memory = 430_000
    forward(named_library("cuda"))()
    assert not mock_cuda.events


def test_it_is_off_unless_asked_for(mock_cuda, monkeypatch):
    monkeypatch.delenv("BNGRAPH_AUTOTUNE")
    forward(named_library("cuda"))()
    assert not mock_cuda.events


@pytest.mark.gpu
def test_on_a_card(tmp_path):
    forward(named_library("cuda"))()
    assert len(list(tmp_path.iterdir())) == 1
