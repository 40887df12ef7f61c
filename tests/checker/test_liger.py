"""The kernels of the installed `liger-kernel`, unchanged."""

import pytest

import bngraph as bg
from bngraph import rules
from bngraph.testing import assert_backward

ops = pytest.importorskip("liger_kernel.ops")


@pytest.mark.parametrize(
    ("function", "rule", "verdict"),
    [
        ("LigerLayerNormFunction", rules.layer_norm, "proved"),
        ("LigerRMSNormFunction", rules.rms_norm, "proved"),
        ("LigerGroupNormFunction", rules.group_norm, "proved"),
        ("LigerSiLUMulFunction", rules.swiglu, "proved"),
        ("LigerSoftmaxFunction", rules.softmax, "tested"),
    ],
)
def test_liger_gets_its_verdict(function, rule, verdict):
    assert assert_backward(getattr(ops, function), rule).verdict == verdict


def test_cross_entropy_is_right_for_logits_whose_rows_are_dense():
    class Dense(ops.LigerCrossEntropyFunction):
        @staticmethod
        def forward(ctx, x, target, ignore_index, label_smoothing, reduction):
            logits = x.contiguous().requires_grad_()
            return ops.LigerCrossEntropyFunction.forward(
                ctx, logits, target, None, int(ignore_index), 0.0, label_smoothing, reduction
            )

    assert assert_backward(Dense, rules.cross_entropy).verdict == "tested"


def test_cross_entropy_loses_its_gradient_for_transposed_logits():
    """Its copy of them needs no gradient, so the kernel computes none."""
    report = bg.verify(ops.LigerCrossEntropyFunction, rules.cross_entropy, weight=None)
    assert report.verdict == "refuted"
    assert report.counterexample.condition == "_input is non-contiguous (transposed strides)"
