import itertools

import numpy as np
import pytest
import torch

import bngraph as bg
from bngraph.rules import batch_norm, batch_norm_relu, layer_norm


def kernel(x, scale, mean, inv_std, dy):
    """Layer norm as a kernel does it: half arrays in and out, and float32 between."""
    z, g = (x.float() - mean[..., None]) * inv_std[..., None], dy.float() * scale
    dx = (g - g.mean(-1, True) - z * (g * z).mean(-1, True)) * inv_std[..., None]
    return dx.to(x.dtype), (dy.float() * z).flatten(0, -2).sum(0), dy.float().flatten(0, -2).sum(0)


def all_in_dtype(x, scale, dy, eps):
    x, scale, dims = torch.as_tensor(x), scale.to(x.dtype)[:, None, None], (0, 2, 3)
    rstd = (x.var(dims, False, True) + eps).rsqrt()
    z = (x - x.mean(dims, True)) * rstd
    dx = scale * rstd * (dy - dy.mean(dims, True) - z * (dy * z).mean(dims, True))
    return dx, (dy * z).sum(dims), dy.sum(dims)


def aten(x, scale, mean, inv_std, dy, eps):
    return torch.ops.aten.native_batch_norm_backward(
        dy, x, scale, None, None, mean, inv_std, True, eps, [True] * 3
    )


def gate_recomputed(x, scale, bias, mean, inv_std, dy):
    z = (x.astype(np.float32) - mean) * inv_std
    g = np.where(z * scale + bias > 0, dy.astype(np.float32), 0)
    return scale * inv_std * (g - g.mean(0) - z * (g * z).mean(0)), (g * z).sum(0), g.sum(0)


RIGHT = [
    (kernel, layer_norm, "NLC"),
    (all_in_dtype, batch_norm, "NCHW"),
    (aten, batch_norm, "NCHW"),
    (gate_recomputed, batch_norm_relu, "NC"),
]


def check(backward, dtype="float32", **options):
    return bg.verify(backward, layer_norm, layout="NC", device="cpu", dtype=dtype, **options)


@pytest.mark.sample(8)
@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16"])
@pytest.mark.parametrize(("backward", "rule", "layout"), RIGHT)
def test_a_right_kernel_passes(backward, rule, layout, dtype):
    report = bg.verify(backward, rule, layout=layout, device="cpu", dtype=dtype)
    assert (report.verdict, report.warnings) == ("tested", [])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_pytorchs_cuda_kernel_passes(dtype):
    assert (
        bg.verify(aten, batch_norm, layout="NCHW", device="cuda", dtype=dtype).verdict == "tested"
    )


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_stride_bug_is_named(dtype):
    def ignores_strides(x, scale, mean, inv_std, dy):
        return kernel(x, scale, mean, inv_std, dy.as_strided(dy.shape, (dy.size(1), 1)))

    report = check(ignores_strides, dtype)
    assert "dy is non-contiguous (transposed" in report.outputs["dx"].diagnosis
    assert report.counterexample.shape == (2, 2)


def test_a_bug_with_stride_zero_is_named():
    def trusts_the_last_stride(x, scale, mean, inv_std, dy):
        dense = dy.as_strided(dy.shape, (dy.size(1), 1)) if dy.stride(0) == 0 else dy
        return kernel(x, scale, mean, inv_std, dense)

    assert "stride 0" in check(trusts_the_last_stride).outputs["dbias"].diagnosis


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_bug_past_one_block_is_named(dtype):
    def one_block(x, scale, mean, inv_std, dy):
        dx, dscale, _ = kernel(x, scale, mean, inv_std, dy)
        return dx, dscale, dy[:1024].float().sum(0)

    report = check(one_block, dtype)
    assert [each.verdict for each in report.outputs.values()] == ["tested", "tested", "refuted"]
    assert "axis n has length 1025 (it passes at 1024)" in report.outputs["dbias"].diagnosis
    assert report.counterexample.shape == (1025, 1)


def test_a_row_longer_than_the_block_is_named():
    def one_block(x, scale, mean, inv_std, dy):
        z, g = (x.float() - mean[:, None]) * inv_std[:, None], dy.float() * scale
        means = [each[:, :1024].sum(-1, True) / x.size(1) for each in (g, g * z)]
        return ((g - means[0] - z * means[1]) * inv_std[:, None]).to(x.dtype)

    assert (
        "axis d has length 1025"
        in check(one_block, "bfloat16", returns="dx").outputs["dx"].diagnosis
    )


def test_raw_moments_fail_at_a_large_mean():
    def raw_moments(x, scale, dy, eps):
        mean = torch.mean(x, -1)
        return kernel(x, scale, mean, ((x * x).mean(-1) - mean * mean + eps).rsqrt(), dy)

    assert "large mean" in check(raw_moments).outputs["dx"].diagnosis


def test_dividing_by_the_scale_fails_at_zero():
    def from_output(y, scale, bias, dy):
        return torch.sum(dy * (y - bias) / scale, 0)

    diagnosis = check(from_output, returns="dscale").outputs["dscale"].diagnosis
    assert "NaN or infinite where scale = 0" in diagnosis


def test_a_result_that_changes_between_runs_is_refuted():
    calls = itertools.count()

    def racy(x, scale, mean, inv_std, dy):
        dx, dscale, dbias = kernel(x, scale, mean, inv_std, dy)
        return dx, dscale, dbias - dy[0] * (next(calls) % 3 == 2)

    assert "changes between runs" in check(racy).outputs["dbias"].diagnosis


def test_changes_within_rounding_and_overwritten_inputs_are_warnings():
    random = torch.Generator().manual_seed(0)

    def atomics(x, scale, mean, inv_std, dy):
        dx, dscale, _ = kernel(x, scale, mean, inv_std, dy)
        dbias = dy[torch.randperm(len(dy), generator=random)].sum(0)
        return dy.copy_(dx), dscale, dbias

    report = check(atomics)
    assert report.verdict == "tested"
    assert "dbias changes between runs" in str(report.warnings)
    assert "overwrites its input dy" in str(report.warnings)


def test_a_wrong_formula_in_a_kernel_is_diagnosed():
    def no_mean_term(x, scale, mean, inv_std, dy):
        z, g = (x - mean[:, None]) * inv_std[:, None], dy * scale
        return (g - z * torch.mean(g * z, -1, True)) * inv_std[:, None]

    assert "the mean term" in check(no_mean_term, returns="dx").outputs["dx"].diagnosis


def test_a_kernel_for_one_shape_is_tested_at_it():
    def fixed_width(x, scale, mean, inv_std, dy):
        assert x.size(1) == 48 and x.is_contiguous()
        return kernel(x, scale, mean, inv_std, dy)

    with pytest.raises(bg.Error, match="AssertionError"):
        check(fixed_width)
    report = check(fixed_width, shape=(8, 48))
    assert report.verdict == "tested"
    assert "not tested at other sizes of d: the function raises" in report.warnings
    assert any(
        warning.startswith("not tested where x is non-contig") for warning in report.warnings
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "int8"}, "dtype must be one of"),
        ({"shape": (4, 5, 6)}, "rank 3"),
        ({"shape": (0, 5)}, "does not fit"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(bg.Error, match=message):
        check(kernel, **options)


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_a_missing_gpu_is_an_error():
    with pytest.raises(bg.BackendError, match="--device cpu"):
        bg.verify(kernel, layer_norm, device="cuda")


def test_a_bug_past_a_block_of_all_positions_is_named():
    def one_block(dy):
        return np.moveaxis(dy, 1, 0).reshape(dy.shape[1], -1)[:, :1024].sum(1)

    report = bg.verify(one_block, batch_norm, layout="NCHW", returns="dbias", device="cpu")
    assert report.counterexample.shape == (1025, 1, 1, 1)


def test_accumulating_in_half_is_a_warning():
    def half_sums(x, dy, eps):
        return np.sum(dy * (x - x.mean(0)) / np.sqrt(x.var(0) + eps), axis=0)

    report = bg.verify(half_sums, batch_norm, layout="NC", dtype="float16", returns="dscale")
    assert report.verdict == "tested"
    assert "accumulate in float16" in report.warnings[0]
