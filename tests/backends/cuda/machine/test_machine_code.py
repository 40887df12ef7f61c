"""The real sm_90 code is right, and has not grown."""

import json
from types import SimpleNamespace

import numpy as np
import pytest

from bngraph.backends.cuda.nvrtc import find_nvrtc
from bngraph.backends.emulator import Emulator
from bngraph.backends.libraries import named_library
from tests.backends.cuda import kernels
from tests.backends.cuda.machine import gauge
from tests.backends.cuda.machine.grid import Grid
from tests.backends.cuda.machine.listing import disassembler, instructions
from tests.backends.cuda.skeletons import SKELETONS

pytestmark = pytest.mark.skipif(not disassembler(), reason="needs nvdisasm")


class MachineCard(Emulator):
    """The emulator's arrays, under kernels that run as cubins."""

    def load(self, sources):
        def kernel(image):
            def launch(blocks, threads, shared_bytes, arguments, stream, cooperative):
                Grid(instructions(image), blocks, threads, shared_bytes, arguments, memory).run()

            return SimpleNamespace(launch=launch, resident_blocks=lambda *_: 1 << 20)

        def store(places, values):
            np.put(*self.holder(places), values)

        memory = SimpleNamespace(load=lambda places: np.take(*self.holder(places)), store=store)
        return [kernel(image) for image in find_nvrtc(13).cached_images(sources, 90)]

    def holder(self, places):
        for allocation in (*self._allocations, *self._counters):
            start = allocation.record.start
            if start <= places[0, 0] < start + allocation.size:
                assert start <= places.min() <= places.max() < start + allocation.size
                return np.asarray(allocation), places - start
        raise AssertionError("an access outside every array")


@pytest.mark.sample(2)
@pytest.mark.parametrize("skeleton", SKELETONS, ids=str)
def test_every_path_through_the_skeleton(skeleton):
    found = skeleton.results(MachineCard(skeleton.device))
    skeleton.check(found, skeleton.results(named_library("numpy")))


@pytest.mark.parametrize("waits", [True, False])
def test_a_copy_lands_only_when_it_is_waited_for(waits):
    body = kernels.CENTRE_BODY if waits else kernels.CENTRE_BODY.replace("wait_parked();", "")
    card, values = MachineCard(), np.arange(256, dtype=np.float32)
    x, y = card.from_numpy(values), card.from_numpy(values)
    kernels.launch(card, kernels.kernel("centre", body), x, y, shared=16 * 64 + 8)
    assert np.array_equal(card.to_numpy(y), values - values.sum()) == waits


@pytest.mark.sample(1)
@pytest.mark.parametrize("case", gauge.CASES, ids=str)
def test_no_more_instructions_are_issued_than_recorded(case):
    recorded = json.loads(gauge.RECORD.read_text())[str(case)]
    for plan, count in zip(gauge.plans_of(case), recorded, strict=True):
        assert gauge.count_of(plan).instructions <= 1.05 * count
