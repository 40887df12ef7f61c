"""No single edit of a right kernel gets a false verdict."""

import os
import random
import subprocess
import sys

import pytest

import bngraph as bg
from bngraph import rules
from tests.checker import mutation

pytest.importorskip("triton")

MUTANTS = mutation.mutants()


@pytest.fixture(scope="module")
def judge():
    command, pipe = [sys.executable, "-W", "ignore", mutation.__file__], subprocess.PIPE
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=environment) as process:

        def judged(path):
            print(path, file=process.stdin, flush=True)
            return process.stdout.readline().strip()

        yield judged


def verdict_on(path):
    module = mutation.load(path)
    try:
        return bg.verify(module.Layer, getattr(rules, module.RULE)).verdict
    except bg.Error:
        return "error"


@pytest.mark.parametrize("path", mutation.KERNELS, ids=lambda path: path.stem)
def test_each_kernel_is_right_and_is_proved(path, judge):
    assert (judge(path), verdict_on(path)) == ("right", "proved")


@pytest.mark.sample(16)
@pytest.mark.parametrize("name", random.Random(0).sample(sorted(MUTANTS), 400))
def test_a_mutant_gets_no_false_verdict(name, judge, tmp_path, record_property):
    path = tmp_path / f"{name}.py"
    path.write_text(MUTANTS[name])
    truth, verdict = judge(path), verdict_on(path)
    record_property("mutant", f"{truth} {verdict}")
    allowed = {
        "right": ("proved", "tested"),
        "wrong": ("refuted", "error"),
        "raises": ("error", "refuted", "tested"),
    }
    assert verdict in allowed[truth]
