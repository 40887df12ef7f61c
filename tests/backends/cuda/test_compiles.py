"""Generated kernels compile with NVRTC 12 and 13, for each architecture, and keep to registers."""

import itertools
from functools import cache, partial

import pytest

import bngraph as bg
from bngraph import rules
from bngraph.backends.cuda.kernel_source import kernel_source
from bngraph.backends.cuda.nvrtc import find_nvrtc
from bngraph.backends.cuda.planner.device import DEVICES
from bngraph.backends.cuda.planner.plan import plan_call
from bngraph.bench.cases import SUITES, default_shape, suite_cases
from bngraph.schedule.dry_run import model_forms, plan_passes
from bngraph.schedule.setting import Setting
from tests.backends.cuda.skeletons import SKELETONS

TARGETS = [(13, 90), (12, 80), (12, 90), (13, 80)]
OTHER_TARGETS = [(12, 70), (13, 75), (13, 89), (13, 100), (13, 120)]
DTYPES = ["float16", "float32", "bfloat16", "float64"]


@cache
def compiled(source, major, arch):
    return find_nvrtc(major).compile(source, arch)


def assert_no_spills(plans, major, arch):
    launches = [(plan, launch) for plan in plans for launch in plan.launches]
    assert launches
    for plan, launch in launches:
        source = kernel_source(plan, launch).source
        cubin = compiled(source, major, arch)
        assert (cubin.spilled_bytes, cubin.stack_bytes) == (0, 0), source.name
        assert cubin.registers <= launch.demands.registers, "its blocks might not all be resident"


def plans_of(rule, options, shape, dtype, arch):
    op, device = bg.compile(rule, **options), DEVICES["a100" if arch < 90 else "h100"]
    forms = model_forms(op.trace, op.options, {rule.signature.first.name: shape}, dtype)
    return plan_passes(Setting(op.trace, op.options, forms), partial(plan_call, device=device))


def with_targets(cases):
    """The compilers take turns, because every case with every compiler would take too long."""
    return list(zip(cases, itertools.cycle(TARGETS + OTHER_TARGETS)))


@pytest.mark.sample(6)
@pytest.mark.parametrize("target", TARGETS + OTHER_TARGETS, ids=str)
@pytest.mark.parametrize("skeleton", SKELETONS, ids=str)
def test_every_path_through_the_skeleton(skeleton, target):
    assert_no_spills(skeleton.plans(), *target)


@pytest.mark.sample(2)
@pytest.mark.parametrize("target", OTHER_TARGETS, ids=str)
@pytest.mark.parametrize(
    ("rule", "options", "shape"),
    [
        (rules.batch_norm, {"layout": "NHWC"}, (128, 56, 56, 256)),
        (rules.batch_norm, {"layout": "NCHW"}, (128, 256, 56, 56)),
        (rules.batch_norm, {"layout": "NCHW"}, (128, 1024, 14, 14)),
        (rules.layer_norm, {}, (16384, 4096)),
    ],
    ids=["NHWC", "NCHW", "narrow", "rows"],
)
def test_older_and_newer_architectures(rule, options, shape, target):
    assert_no_spills(plans_of(rule, options, shape, "float16", 90), *target)


@pytest.mark.sample(4)
@pytest.mark.parametrize(
    "case", [case for suite in SUITES for case in suite_cases(suite, DTYPES[:2], True)], ids=str
)
def test_the_benchmarks_kernels(case):
    assert_no_spills(plans_of(case.rule, case.options, case.shape, case.dtype, 90), 13, 90)


@pytest.mark.sample(4)
@pytest.mark.parametrize(
    ("case", "target"), with_targets(itertools.product(rules.__all__, DTYPES)), ids=str
)
def test_every_shipped_rule(case, target):
    rule, dtype = getattr(rules, case[0]), case[1]
    shape = default_shape(rule, {}, on_card=True)
    assert_no_spills(plans_of(rule, {}, shape, dtype, target[1]), *target)


@pytest.mark.parametrize("name", rules.__all__)
def test_no_large_16_bit_array_is_swept_in_float64(name):
    rule = getattr(rules, name)
    for plan in plans_of(rule, {}, default_shape(rule, {}, on_card=True), "bfloat16", 90):
        for launch in (each for each in plan.launches if each.precision.double):
            assert all(plan.nbytes(array) < 1 << 24 for array in launch.group.readers)


@bg.rule(x="n c ...", scale=bg.param("c", init=1))
def norm_and_gelu(x, scale):
    centred = x - x.mean("n ...")
    y = centred * bg.rsqrt((centred**2).mean("n ...") + 1e-5) * scale
    return y * (1 + bg.erf(y / 2**0.5)) / 2


@pytest.mark.sample(2)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("layout", "side"), [("NCHW", 27), ("NCHW", 28), ("NHWC", 28)])
def test_long_arithmetic_keeps_to_registers_too(layout, side, dtype):
    shape = (64, 96, side, side) if layout == "NCHW" else (64, side, side, 96)
    assert_no_spills(plans_of(norm_and_gelu, {"layout": layout}, shape, dtype, 90), 12, 90)


@pytest.mark.sample(1)
@pytest.mark.parametrize("target", TARGETS, ids=str)
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_64_bit_offsets(layout, target):
    plans = plans_of(rules.batch_norm, {"layout": layout}, (160, 256, 256, 256), "float16", 90)
    assert all(plan.launches[0].geometry.wide_index for plan in plans)
    assert_no_spills(plans, *target)
