"""Checks each new cubin once against float64, on small scratch arrays, and keeps the verdict."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from bngraph.backends.cuda.card import CardKernel
from bngraph.backends.cuda.driver import driver_version
from bngraph.backends.cuda.kernel_source import kernel_source
from bngraph.backends.cuda.planner.device import KB
from bngraph.backends.cuda.planner.plan import Plan, plan_like
from bngraph.backends.cuda.runner import KernelRunner
from bngraph.backends.interface import Library, Runner
from bngraph.backends.libraries.host import NUMPY
from bngraph.backends.libraries.on_card import CardLibrary
from bngraph.backends.libraries.strided import numpy_dtype
from bngraph.backends.numpy_backend import NumpyRunner
from bngraph.errors import BackendError
from bngraph.schedule.arrays import FLOATS, VECTOR_BYTES, Call, Lengths, Storage, contiguous
from bngraph.schedule.resizing import resized
from bngraph.support.cache import DiskCache, cache_key

# Lengths are cut to about these, in turn, until the kernels are those of the real call.
_LONGEST_AXES = (16, 48, 256, 2048)
# Lengths keep their remainders by this, and so their vectors and alignment.
_PERIOD = 16
_FEW_SMS, _LITTLE_SHARED = 4, 48 * KB
# Of a result's largest value. A broken kernel is far off, and random data may be ill-conditioned.
_TOLERANCES = {"float16": 2**-8, "bfloat16": 2**-6}
_TOLERANCE, _SMALLEST_SCALE = 2e-4, 1e-2
# Rounding may put an element on the other side of a kink, but not with each seed.
_SEEDS = 3
_RIGHT = b"right"

_verdicts: dict[str, bytes] = {}


def check_new_kernels(runner: KernelRunner, library: CardLibrary) -> None:
    """Raises if a kernel is wrong. A capture allows no trial, so only stored verdicts count."""
    disk, card, driver = DiskCache("verdicts"), library.gpu.device.name, driver_version()
    # With a barrier, a cubin runs code that it otherwise skips.
    keys = [
        cache_key(cast(CardKernel, step.kernel).digest, step.barrier, card, driver)
        for step in runner.steps
    ]
    for key in keys:
        if key not in _verdicts and (stored := disk.read(key)):
            _verdicts[key] = stored
    new = [key for key in keys if key not in _verdicts]
    if new and not library.capturing():
        plan = _small_plan(runner.plan)
        wrong = wrong_result(plan.call, partial(planned_runner, plan), library)
        for key in new:
            _verdicts[key] = wrong.encode() if wrong else _RIGHT
            disk.write(key, _verdicts[key])
    for key, step in zip(keys, runner.steps, strict=True):
        if (verdict := _verdicts.get(key, _RIGHT)) != _RIGHT:
            raise BackendError(
                f"{step.name} failed its check against float64 on the {card}: {verdict.decode()}. "
                "Please report that, with the output of `bngraph doctor`"
            )


def planned_runner(plan: Plan, call: Call, library: Library) -> Runner:
    assert library.gpu is not None
    return KernelRunner(call, library, library.gpu, plan.device, replace(plan, call=call))


def _small_plan(plan: Plan) -> Plan:
    """The same kernels at small sizes, on so few SMs that blocks share slabs and take several."""
    whole, wanted = plan.device, _kernels(plan)
    device = replace(
        whole,
        sm_count=min(whole.sm_count, _FEW_SMS),
        shared_per_sm=min(whole.shared_per_sm, _LITTLE_SHARED),
        cooperative=whole.cooperative and whole.sm_count > whole.reserved_sms,
        reserved_sms=0,
    )
    for longest in _LONGEST_AXES:
        call = _shrunk(plan.call, longest)
        for each in (device, whole):
            small = plan_like(plan, call, each)
            if small and _kernels(small) == wanted:
                return small
    return plan


def _kernels(plan: Plan) -> list[tuple[str, bool]]:
    return [(kernel_source(plan, each).name, each.tiling.barrier) for each in plan.launches]


def _shrunk(call: Call, longest: int) -> Call:
    return resized(call, lambda length: min(length, longest + length % _PERIOD))


def wrong_result(
    call: Call, make: Callable[[Call, Library], Runner], library: Library
) -> str | None:
    """Runs the call on random arrays. Says which result is not that of float64, if any."""
    arrays = {name: _Scratch(each, call.lengths) for name, each in call.storage.items()}
    written = [result.name for result in call.program.results]
    new = [name for name in written if name not in call.program.given]
    flat = {name: contiguous([arrays[name].span], call.storage[name].dtype) for name in new}
    call = replace(call, forms=flat)
    runner, reference = make(call, library), NumpyRunner(call.unpacked(), NUMPY)
    for seed in range(_SEEDS):
        random = np.random.default_rng(seed)
        numbers = {name: 0.5 for name in call.program.given if name not in arrays}
        host = {n: arrays[n].random(random) for n in call.program.given if n in arrays}
        for name in (each for each in host if each.startswith("#position")):
            host[name][:] = np.arange(len(host[name]))  # or none would equal a label
        sent = {name: library.from_numpy(arrays[name].staged(host[name])) for name in host}
        addresses = {n: library.address(sent[n]) + arrays[n].first_byte for n in sent}
        found = sent | runner(numbers | sent, addresses)
        expected = {name: values[arrays[name].first :] for name, values in host.items()}
        expected |= reference(numbers | expected, {})
        errors = {}
        for name in written:
            values = library.to_numpy(found[name])
            if name in runner.packed:
                bits = np.arange(runner.packed[name].packing, dtype=np.uint8)
                values = (values[:, None] >> bits & 1).ravel()
            start = arrays[name].first if name in host else 0
            errors[name] = _error(*map(arrays[name].view, (values[start:], expected[name])))
        if not (wrong := _beyond_tolerance(errors, call)):
            break
    return wrong


def _beyond_tolerance(errors: Mapping[str, float], call: Call) -> str | None:
    for name, error in errors.items():
        if error > _TOLERANCES.get(call.storage[name].dtype, _TOLERANCE):
            return f"{name} is off by {error:.1e} of its largest value"
    return None


def _error(found: NDArray[Any], expected: NDArray[Any]) -> float:
    with np.errstate(all="ignore"):
        found, expected = found.astype(float), expected.astype(float)
        defined = np.isfinite(expected)
        gaps = np.nan_to_num(np.abs(found - expected), nan=math.inf, posinf=math.inf)
    scale = np.abs(expected).max(initial=_SMALLEST_SCALE, where=defined)
    return float(gaps.max(initial=0, where=defined)) / float(scale)


class _Scratch:
    """Flat memory for an array, whose first element lies `first` in, with the same alignment."""

    def __init__(self, storage: Storage, lengths: Lengths) -> None:
        self.storage, self.shape = storage, [lengths[axis][i] for axis, i in storage.strides]
        steps = zip(self.shape, storage.strides.values(), strict=True)
        reaches = [max(length - 1, 0) * stride for length, stride in steps]
        before = -sum(min(each, 0) for each in reaches)
        skipped = storage.alignment % VECTOR_BYTES // storage.item_bytes
        self.first = before + -before % _PERIOD + skipped
        self.first_byte = self.first * storage.item_bytes
        self.span = 1 + sum(max(each, 0) for each in reaches)

    def random(self, random: np.random.Generator) -> NDArray[Any]:
        """Floats are positive, since any of them may be a variance."""
        count, dtype = (self.first + self.span) // _PERIOD * _PERIOD + _PERIOD, self.storage.dtype
        values = (
            random.uniform(0.5, 1.5, count) if dtype in FLOATS else random.integers(4, size=count)
        )
        return values.astype(numpy_dtype(dtype))

    def staged(self, values: NDArray[Any]) -> NDArray[Any]:
        """A copy, as the runner reads it."""
        if self.storage.packing == 1:
            return values.copy()
        return np.packbits(values.reshape(-1, self.storage.packing), 1, bitorder="little").ravel()

    def view(self, values: NDArray[Any]) -> NDArray[Any]:
        strides = [stride * values.itemsize for stride in self.storage.strides.values()]
        return as_strided(values, self.shape, strides)
