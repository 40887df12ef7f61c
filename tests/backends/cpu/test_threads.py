"""The kernels' threads: the same bits from any number, from several callers, and after a fork."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import bngraph as bg
from bngraph import rules
from bngraph.backends.cpu import threads


def both_passes(name, layout, shape, convert=np.asarray):
    rng = np.random.default_rng(0)
    x, dy = rng.standard_normal((2, *shape), np.float32)
    scale = rng.standard_normal(shape[1 if layout == "NCL" else -1], np.float32)
    op = bg.compile(getattr(rules, name), layout=layout)
    y, saved = op.forward(convert(x), convert(scale))
    return [np.asarray(each).tobytes() for each in (y, *op.backward(saved, convert(dy)).values())]


@pytest.mark.parametrize(
    "case",
    [
        ("batch_norm", "NCL", (9, 40, 1001)),
        ("batch_norm", "NCL", (9, 3, 20001)),
        ("batch_norm", "NLC", (9, 1001, 40)),
        ("layer_norm", None, (1001, 333)),
        ("rms_norm", None, (3, 200001)),
    ],
    ids=str,
)
def test_the_bits_depend_on_no_thread_count(case, monkeypatch):
    found, before = [], torch.get_num_threads()
    try:
        for count in (1, 2, 7):
            monkeypatch.setattr(threads, "thread_count", lambda count=count: count)
            torch.set_num_threads(count)
            found += [both_passes(*case), both_passes(*case, torch.from_numpy)]
    finally:
        torch.set_num_threads(before)
    with ThreadPoolExecutor(4) as callers:
        found += callers.map(lambda _: both_passes(*case), range(8))
    assert all(each == found[0] for each in found)


@pytest.mark.parametrize(("asked", "count"), [("", 3), ("2", 2), ("2,1", 2), ("9", 3), ("many", 3)])
def test_the_pool_respects_affinity_and_omp_num_threads(asked, count, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 4, 5}, raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", asked)
    assert threads.thread_count() == count


def test_a_forked_child_runs_on_threads_of_its_own():
    script = """
import os, numpy as np, torch, bngraph as bg, bngraph.rules as rules
torch.set_num_threads(2)
x = np.random.default_rng(0).standard_normal((2000, 300), np.float32)
op = bg.compile(rules.layer_norm)
run = lambda: [np.asarray(op.forward(each)[0]).tobytes() for each in (x, torch.from_numpy(x))]
before = run()
if not os.fork():
    os._exit(int(run() != before or bg.compile(rules.softmax).forward(x)[0].min() <= 0))
print(os.wait()[1])
"""
    environment = {**os.environ, "OMP_NUM_THREADS": "2"}
    command = [sys.executable, "-c", script]
    assert subprocess.check_output(command, env=environment, text=True, timeout=120) == "0\n"
