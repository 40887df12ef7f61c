"""Inputs from public bug reports about normalisation layers, each with its right value."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import bngraph as bg
from bngraph import rules
from bngraph.autodiff import jvp_of, second_jvp_of
from bngraph.autodiff.reverse import vjp
from bngraph.backends.libraries import named_library
from tests.autodiff.graphs import Evaluator
from tests.references import NORMS, Case, error, expected, sample
from tests.rules.calls import Call, assert_close, channels_last_in_memory, check, in_dtype, named

X, DY = np.array([1.0, 2, 3, 4]), np.array([1.0, 0, 0, 0])
TRAIN = {"x": [0.268330, -0.357768, -0.089443, 0.178882], "scale": [-1.341635], "bias": [1]}
EVAL = {"x": [0.999995, 0, 0, 0], "scale": [0.999995], "bias": [1]}
X_HAT = [-1.341635, -0.447212, 0.447212, 1.341635]
RMS_DX = np.array([0.352977, -0.024343, -0.036515, -0.048686])


def fresh(x, dy=None, rule="batch_norm", **switches):
    """A batch norm with its initial parameters and state."""
    ones, zeros = (np.full(x.shape[1], value, np.promote_types(x.dtype, "f4")) for value in (1, 0))
    inputs = {"x": x, "scale": ones, "bias": zeros, "running_mean": zeros, "running_var": ones}
    return Case(rule, inputs, (np.ones_like(x) if dy is None else dy,), switches)


def one_channel(dy=DY, **keywords):
    return fresh(X[:, None], dy[:, None], **keywords)


def assert_gradients(found, wanted):
    assert list(found) == list(wanted)
    for name in wanted:
        assert_allclose(found[name].ravel(), wanted[name], rtol=0, atol=1e-6)


def test_the_eval_backward_repeats_and_is_not_the_training_one(library):
    """pytorch/pytorch 586 and 4284."""
    call = Call(one_channel(training=False), library)
    for _ in range(2):
        assert_gradients(call.grads(), EVAL)


def test_frozen_statistics_pass_a_constant_gradient_on(library):
    """apache/mxnet 18209 and 13399."""
    frozen = one_channel(np.ones(4), rule="mxnet_batch_norm", use_global_stats=True)
    for case in (one_channel(np.ones(4), training=False), replace(frozen, floats={"eps": 1e-5})):
        assert_allclose(Call(case, library).grads()["x"], 0.999995, atol=1e-6)


def test_batch_statistics_are_not_constants(library):
    """facebookresearch/CrypTen 143."""
    assert_gradients(Call(one_channel(), library).grads(), TRAIN)


def test_layer_norm_of_a_large_mean(library):
    """microsoft/onnxruntime 28463."""
    x = np.arange(40000, 40004, dtype=np.float32)
    y = Call(Case("layer_norm", {"x": x}, ()), library).outputs[0]
    assert_allclose(y, X_HAT, atol=1e-6)


def test_a_constant_channel_gives_zeros(library):
    """BVLC/caffe 3963."""
    assert not Call(fresh(np.full((1, 1, 3, 3), 100, np.float32)), library).outputs[0].any()


def test_half_precision_sums_beyond_its_range(library):
    """pytorch/pytorch 147303."""
    x, dy = np.random.default_rng(0).random((2, 16, 3, 224, 224), np.float32).astype(np.float16)
    found = check(
        fresh(x, dy), library, 1e-3, arrange=lambda a: channels_last_in_memory(library, a)
    )
    assert_allclose(found.grads["bias"], 4.0e5, rtol=0.01)


@pytest.mark.parametrize("magnitude", [1e-12, 1e-3, 1e4, 1e12])
def test_inputs_of_very_different_magnitudes(magnitude, library):
    """pytorch/pytorch 11291, PaddlePaddle/Paddle 16545."""
    x, dy = np.random.default_rng(0).normal(size=(2, 6, 4, 3, 5)) * magnitude
    check(in_dtype(fresh(x, dy), np.float32), library, 2e-5)


def test_the_gradient_of_a_sum_has_stride_zero(library):
    """pytorch/pytorch 1866."""
    call = Call(fresh(np.random.default_rng(0).normal(size=(4, 10))), library)
    call.cotangents = (library.from_numpy(np.broadcast_to(1.0, (4, 10))),)
    assert_gradients(call.grads(), {"x": np.zeros(40), "scale": np.zeros(10), "bias": [4] * 10})


@pytest.mark.parametrize("x_is_last", [False, True])
def test_x_and_dy_have_independent_memory_orders(x_is_last, library):
    """pytorch/pytorch 64100 and 175189."""
    case = sample("batch_norm", shape=(2, 3, 4, 5))
    arrange = (lambda array: channels_last_in_memory(library, array)) if x_is_last else None
    call = Call(case, library, arrange=arrange)
    for dy in (library.from_numpy(case.dy), channels_last_in_memory(library, case.dy)):
        call.cotangents = (dy,)
        assert_close(call.grads(), expected(case).grads)


@pytest.mark.parametrize("use_global_stats", [False, True])
def test_nhwc_data_is_not_read_as_nchw(use_global_stats, library):
    """PaddlePaddle/Paddle 54703 and 54681."""
    case = sample("paddle_batch_norm", {"use_global_stats": use_global_stats}, shape=(2, 3, 4, 5))

    def moved(array):
        return np.moveaxis(array, 1, -1).copy() if array.ndim == 4 else array.copy()

    call = Call(case, library, arrange=lambda a: library.from_numpy(moved(a)), layout="NHWC")
    assert_close(named(call.everything()), {n: moved(a) for n, a in named(expected(case)).items()})


def test_rms_norm_drops_no_gradient_and_leaves_dy_alone(library):
    """huggingface/candle 2168, unslothai/unsloth 4533, linkedin/Liger-Kernel 376."""
    call = Call(Case("rms_norm", {"x": X, "scale": np.ones(4)}, (DY,)), library)
    assert_gradients(call.grads(), {"x": RMS_DX, "scale": [0.365148, 0, 0, 0]})
    assert_array_equal(library.to_numpy(call.cotangents[0]), DY)


def test_a_residual_branch_around_rms_norm(library):
    """linkedin/Liger-Kernel 376."""

    @bg.rule(x="... *d")
    def block(x):
        return x + rules.rms_norm(x, None)

    call = Call(Case("block", {"x": X}, (DY,)), library, block)
    assert_gradients(call.grads(), {"x": RMS_DX + DY})
    assert_array_equal(library.to_numpy(call.cotangents[0]), DY)


@pytest.mark.parametrize(
    "rule", ["batch_norm", "batch_norm_relu", "darknet_batch_norm", "ghost_batch_norm"]
)
def test_an_unbiased_variance_refuses_one_value(rule, library):
    """tensorflow/tensorflow 34062, pytorch/pytorch 1381."""
    sizes = {"ghost_size": 1} if rule == "ghost_batch_norm" else {}
    running_var = library.from_numpy(np.ones(3))
    op = bg.compile(getattr(rules, rule), layout="NHWC", **sizes)
    with pytest.raises(bg.ShapeError, match="more than one value"):
        op.forward(library.from_numpy(np.ones((1, 1, 1, 3))), running_var=running_var)
    assert_array_equal(library.to_numpy(running_var), 1)


def test_a_biased_variance_of_one_value_is_zero(library):
    """tensorflow/tensorflow 34062."""
    case = replace(fresh(X[None], rule="paddle_batch_norm"), floats={"momentum": 0.99})
    assert_allclose(check(case, library).state["running_var"], 0.99)


@pytest.mark.parametrize("rule", NORMS)
def test_an_empty_batch_changes_nothing(rule):
    """pytorch/pytorch 12013."""
    check_empty_batch(rule, named_library("numpy"))


def test_an_empty_batch_changes_nothing_on_any_back_end(library):
    check_empty_batch("batch_norm", library)


def check_empty_batch(rule, library):
    case = sample(rule, shape=(0, 5, 9), **({"ghost_size": 2} if "ghost" in rule else {}))
    found = Call(case, library).everything()
    assert [y.shape for y in found.outputs] == [(0, 5, 9)] * len(case.cotangents)
    assert_close(found.grads, {n: np.zeros_like(case.inputs[n]) for n in case.differentiable})
    assert_close(found.state, {name: case.inputs[name] for name in found.state}, 0)


@pytest.mark.gpu
@pytest.mark.parametrize("rule", ["layer_norm", "rms_norm"])
def test_rows_beyond_32_bit_offsets(rule):
    """pytorch/pytorch 181555, flashinfer-ai/flashinfer 3391. It takes 9 GB."""
    import cupy

    rows = np.random.default_rng(0).normal(size=(5, 512)).astype(np.float16)
    x = cupy.tile(cupy.asarray(rows), (4194305 // 5, 1))
    y, _ = bg.compile(getattr(rules, rule)).forward(x)
    alone, _ = bg.compile(getattr(rules, rule)).forward(rows)
    for block in (y[:5], y[-5:], y[2_000_000:2_000_005]):
        assert error(block.get(), alone) < 1e-3


@pytest.mark.parametrize("rows", [65535, 65536])
def test_more_rows_than_a_grid_has_in_y(rows, library):
    """NVIDIA/apex 411, pytorch/pytorch 19911."""
    check(in_dtype(sample("layer_norm", shape=(rows, 4)), np.float32), library, 3e-6)
    frozen = sample("batch_norm", {"training": False}, shape=(rows, 1, 1, 1))
    check(in_dtype(frozen, np.float32), library, 3e-6)


def test_nested_forward_mode_differentiates_the_statistics():
    """pytorch/pytorch 196699, where the answer was -2.132438."""
    i, t = np.arange(8.0).reshape(2, 2, 2), -6
    case = fresh((i + 1) * t + (i % 3 - 1) * t**2 + i).with_inputs(scale=np.array([1.5, -0.5]))
    run = Evaluator(rules.batch_norm, replace(case, floats={"eps": 0.25}))
    velocity, acceleration = i + 1 + 2 * (i % 3 - 1) * t, 2 * (i % 3 - 1)
    total = 0
    for derivative, x_dot in [(second_jvp_of, velocity), (jvp_of, acceleration)]:
        tangents = {"x": x_dot, "scale": np.zeros(2), "bias": np.zeros(2)}
        run.give(derivative(run.trace).tangents, tangents)
        total += ((i + 1) * run(derivative(run.trace).results)["y"]).sum()
    assert total == pytest.approx(-0.207030, abs=1e-6)


def test_the_third_derivative_differentiates_the_statistics():
    """pytorch/pytorch 186256, where the answer was 0.321984."""
    run = Evaluator(rules.batch_norm, one_channel())
    value, first_element = run.trace.outputs["y"], run.trace.cotangents["y"]
    for _ in range(3):
        [value] = vjp([(value, first_element)], [run.trace.inputs["x"]])
    assert run({"x": value})["x"][0, 0] == pytest.approx(0.241492, abs=1e-6)


def test_a_bias_without_a_scale_does_not_accumulate(library):
    """apache/mxnet 16297."""
    x = np.ones((1, 3, 1, 1))
    call = Call(Case("mxnet_batch_norm", {"x": x, "bias": np.zeros(3)}, (x,)), library)
    for _ in range(3):
        assert_gradients(call.grads(), {"x": [0, 0, 0], "bias": [1, 1, 1]})


@pytest.mark.parametrize("scale", [0.0, -1.0])
def test_zero_and_negative_scales_are_ordinary(scale, library):
    """ServiceNow/Fast-LLM 220, mapillary/inplace_abn 92."""
    call = Call(one_channel().with_inputs(scale=np.array([scale])), library)
    assert_allclose(call.outputs[0].ravel(), scale * np.array(X_HAT), atol=1e-6)
    assert_gradients(call.grads(), TRAIN | {"x": scale * np.array(TRAIN["x"])})
    call = Call(Case("rms_norm", {"x": X, "scale": np.full(4, scale)}, (DY,)), library)
    assert_gradients(call.grads(), {"x": scale * RMS_DX, "scale": [0.365148, 0, 0, 0]})


@pytest.mark.parametrize(
    ("rule", "wanted"), [("batch_norm", 1.066667), ("paddle_batch_norm", 1.025)]
)
def test_each_rule_has_one_running_variance_on_every_back_end(rule, wanted, library):
    """tensorflow/tensorflow 55545."""
    state = Call(one_channel(rule=rule), library).everything().state
    assert_allclose(state["running_var"], wanted, atol=1e-6)


def test_a_cumulative_average_takes_its_momentum_as_an_array(library):
    """pytorch/pytorch 194579."""
    op = bg.compile(rules.batch_norm)
    mean, var = library.from_numpy(np.zeros(1)), library.from_numpy(np.ones(1))
    for count, batch in enumerate([X, X + 4], 1):
        momentum = library.from_numpy(np.array(1 / count))
        op.forward(library.from_numpy(batch[:, None]), None, None, mean, var, momentum=momentum)
    assert_allclose([library.to_numpy(mean)[0], library.to_numpy(var)[0]], [4.5, 5 / 3])
