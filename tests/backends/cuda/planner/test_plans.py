"""What plans fuse, save and move. None of this runs a kernel."""

import random
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest

import bngraph as bg
from bngraph import rules
from bngraph.backends.cuda import kernel_source as writing
from bngraph.backends.cuda.arguments import large_divisor_words
from bngraph.backends.cuda.kernel_source import kernel_source
from bngraph.backends.cuda.planner import plan as planner
from bngraph.backends.cuda.planner.device import DEVICES
from bngraph.backends.cuda.planner.plan import plan_call
from bngraph.backends.cuda.planner.tiling import blocks_per_sm
from bngraph.backends.cuda.planner.traffic import launch_traffic
from bngraph.schedule.dry_run import input_forms, plan_passes
from bngraph.schedule.setting import Setting
from bngraph.schedule.traffic import floor_traffic

NHWC = {"layout": "NHWC"}


def setting_of(rule, shape, dtype="float16", **options):
    op = bg.compile(rule, **options)
    return Setting(op.trace, op.options, input_forms(op.trace, op.options, {"x": shape}, dtype))


def plans(rule, shape, dtype="float16", device=DEVICES["h100"], wrt=None, **options):
    return plan_passes(
        setting_of(rule, shape, dtype, **options), partial(plan_call, device=device), wrt
    )


def times_read(plan, name):
    read = sum(launch_traffic(plan, launch).reads.get(name, 0) for launch in plan.launches)
    return read / plan.nbytes(name)


def test_batch_norm_takes_one_launch_and_one_round_of_sums_each_way():
    for plan in plans(rules.batch_norm, (128, 256, 56, 56)):
        [launch] = plan.launches
        assert (launch.kind, len(launch.group.stages), launch.geometry.vector) == ("fused", 1, 8)
        assert (
            launch_traffic(plan, launch).total < 1.01 * floor_traffic(plan.call, plan.storage).total
        )


def test_a_variance_written_any_way_shares_the_pass_of_its_mean():
    @bg.rule(x="n d")
    def skewness(x):
        centred = x - x.sum("d") / x.size("d")
        return (centred**3).mean("d") / (centred * centred).mean("d") ** 1.5

    assert [len(each.group.stages) for each in plans(skewness, (64, 512))[0].launches] == [1]


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize(
    ("rule", "shape", "options"),
    [
        (rules.batch_norm, (128, 64, 112, 112), {}),
        (rules.batch_norm, (128, 14, 14, 1024), NHWC),
        (rules.batch_norm, (128, 256, 56, 56), {"training": False}),
        (rules.batch_norm_add_relu, (128, 256, 56, 56), {}),
        (rules.layer_norm, (16384, 1024), {}),
        (rules.layer_norm, (8, 512, 12288), {}),
        (rules.rms_norm, (16384, 4096), {}),
        (rules.group_norm, (32, 320, 64, 64), {}),
        (rules.group_norm, (32, 64, 64, 320), NHWC),
        (rules.instance_norm, (128, 256, 28, 28), {}),
        (rules.softmax, (4096, 2048), {}),
    ],
)
def test_the_backward_reads_each_input_once_where_it_fits(rule, shape, options, dtype):
    backward = plans(rule, shape, dtype, **options)[1]
    assert times_read(backward, "x") == times_read(backward, "dy") == 1


def test_what_does_not_fit_is_read_again_but_no_more():
    backward = plans(rules.batch_norm, (128, 112, 112, 64), **NHWC)[1]
    assert 1.5 < times_read(backward, "x") < 2


def test_work_that_the_wanted_gradients_do_not_need_is_dropped():
    only_bias = plans(rules.batch_norm, (64, 32, 28, 28), wrt=("bias",))[1]
    assert {name for each in only_bias.launches for name in each.group.loads.values()} == {"dy"}
    frozen = plans(rules.batch_norm, (64, 32, 28, 28), wrt=("x",), training=False)[1]
    assert [launch.kind for launch in frozen.launches] == ["elementwise"]
    assert "x" not in floor_traffic(frozen.call).reads


@pytest.mark.parametrize(
    ("rule", "saved"),
    [
        (rules.batch_norm, {"x", "scale", "mean", "inv_std"}),
        # Its mask follows from x, which the backward reads anyway.
        (rules.batch_norm_relu, {"x", "scale", "bias", "mean", "inv_std"}),
        # This mask would need the residual too.
        (rules.batch_norm_add_relu, {"x", "scale", "mean", "inv_std", "gate"}),
    ],
)
def test_the_forward_saves_the_fewest_bytes(rule, saved):
    assert set(setting_of(rule, (8, 16, 4, 4)).passes.saved) == saved


def test_a_saved_mask_takes_one_bit_for_each_element():
    forward = plans(rules.batch_norm_add_relu, (8, 16, 32, 32))[0]
    assert forward.nbytes("gate") == 8 * 16 * 32 * 32 // 8


def test_state_that_the_output_reads_is_written_after_it():
    *early, last = plans(rules.batch_renorm, (128, 64, 56, 56))[0].schedule.groups
    state = {"running_mean", "running_std"}
    assert {store.name for store in last.stores} == state
    assert not state & {store.name for group in early for store in group.stores}


def test_new_batch_and_image_sizes_need_few_new_kernels():
    shapes = [(n, 64, side, side) for n in (3, 8, 17, 64, 100) for side in (16, 28, 32, 56, 100)]
    names = {
        kernel_source(plan, launch).name
        for shape in shapes
        for plan in plans(rules.batch_norm, shape)
        for launch in plan.launches
    }
    assert len(names) <= 4


def test_a_nearby_shape_writes_no_source_and_compares_few_tilings(monkeypatch):
    def prepare(length):
        priced.reset_mock()
        for plan in plans(rules.batch_norm, (24, 96, length), "float32"):
            for launch in plan.launches:
                kernel_source(plan, launch)
        return priced.call_count

    monkeypatch.setattr(planner, "load_of", priced := mock.Mock(wraps=planner.load_of))
    monkeypatch.setattr(planner, "_models", {})
    first = prepare(1300)
    monkeypatch.setattr(writing, "_KernelWriter", None)
    assert prepare(1332) < first / 4


def test_what_is_remembered_changes_no_plan_and_no_kernel(monkeypatch):
    def prepared(rule, shape, options):
        both = plans(rule, shape, **options)
        return [(each.tiling, kernel_source(p, each)) for p in both for each in p.launches]

    rng = random.Random(0)
    cases = [
        (rule, tuple(rng.choices([1, 2, 3, 8, 24, 33, 35, 70], k=4)), options)
        for rule, options in [(rules.batch_norm, {}), (rules.batch_norm_add_relu, NHWC)] * 12
    ]
    for case, remembered in [(case, prepared(*case)) for case in cases]:
        monkeypatch.setattr(planner, "_models", {})
        monkeypatch.setattr(writing, "_written", {})
        assert prepared(*case) == remembered


@pytest.mark.parametrize("name", DEVICES)
def test_every_device_gets_launches_that_it_can_hold(name):
    device, rng = DEVICES[name], random.Random(name)
    for rule in [rules.batch_norm, rules.layer_norm, rules.instance_norm] * 3:
        shape = (
            rng.choice([2, 31, 256]),
            rng.choice([3, 64, 1000]),
            *rng.choices([7, 48, 129], k=2),
        )
        layout = NHWC if rule is not rules.layer_norm and rng.random() < 0.5 else {}
        for plan in plans(rule, shape, rng.choice(["bfloat16", "float32"]), device, **layout):
            for launch in plan.launches:
                tiling, threads = launch.tiling, launch.tiling.shape.threads
                per_sm = blocks_per_sm(threads, tiling.shared_bytes, launch.demands, device)
                assert tiling.shared_bytes <= device.shared_per_block
                assert per_sm * device.sm_count >= (tiling.blocks if tiling.barrier else 1)


def test_a_device_without_cooperative_launches_gets_no_barrier():
    device = replace(DEVICES["h100"], cooperative=False)
    for plan in plans(rules.batch_norm, (128, 56, 56, 64), device=device, **NHWC):
        assert [launch.phase for launch in plan.launches] == ["sweep", "merge", "sweep"]


@pytest.mark.parametrize("bits", [32, 64])
def test_division_by_an_extent_is_exact_up_to_the_largest_index(bits):
    top = 2 ** (bits - 1) - 1
    for divisor in [*range(2, 300), 3136, 2**30 - 1, 2**30, 2**30 + 1, top]:
        magic, shift = large_divisor_words(divisor, bits)
        assert magic < 2**bits
        for dividend in 0, divisor - 1, divisor, top, top - top % divisor, top - top % divisor - 1:
            assert dividend * magic >> bits >> shift == dividend // divisor
