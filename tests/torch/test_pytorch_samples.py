"""PyTorch's own sample and error inputs, with its stock layers in float64 as the reference."""

import copy

import pytest
import torch
from torch.nn import functional as stock_functional
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map_only

import bngraph.torch as bt

DTYPES = {torch.float64: 1e-9, torch.float32: 2e-4, torch.float16: 4e-3, torch.bfloat16: 4e-2}
LAYERS = [name for name in bt.__all__ if "Norm" in name and name != "SyncBatchNorm"]


@pytest.fixture(scope="module")
def databases():
    # Importing them freezes PyTorch's global flags, which other tests may want to set.
    with torch.backends.__allow_nonbracketed_mutation():
        from torch.testing._internal.common_methods_invocations import op_db
        from torch.testing._internal.common_modules import module_db
    operators = {op.name: op for op in op_db if not op.variant_test_name}
    return operators, {info.module_cls.__name__: info for info in module_db}


def copied(tree, dtype=None):
    def leaf(tensor):
        wide = dtype if dtype and tensor.is_floating_point() else tensor.dtype
        return tensor.detach().to(wide, copy=True).requires_grad_(tensor.requires_grad)

    return tree_map_only(torch.Tensor, leaf, tree)


def outcome(function, args, kwargs, held=()):
    """The output, every gradient, and every tensor as the call leaves it."""
    tensors = [each for each in (*tree_leaves((args, kwargs)), *held) if torch.is_tensor(each)]
    y = function(*args, **kwargs)
    dy = torch.arange(y.numel(), device=y.device).remainder(7).sub(3).view(y.shape).to(y.dtype)
    leaves = [each for each in tensors if each.requires_grad]
    return y, torch.autograd.grad(y, leaves, dy, materialize_grads=True) if leaves else (), tensors


def assert_near(found, wanted, dtype):
    assert found[0].dtype == dtype
    for ours, theirs in zip(tree_leaves(found), tree_leaves(wanted), strict=True):
        scale = max(theirs.nan_to_num(0, 0, 0).abs().max().item(), 1) if theirs.numel() else 1
        tolerance = DTYPES[dtype] * scale
        assert_close(ours, theirs, rtol=0, atol=tolerance, check_dtype=False, equal_nan=True)


def check_operator(operator, name, device, dtype):
    samples = list(operator.reference_inputs(device, dtype, requires_grad=True))
    by_rule = 0
    for sample in samples:
        call = (sample.input, *sample.args), sample.kwargs
        if name == "rms_norm" and "eps" not in sample.kwargs:
            call = call[0], {"eps": 1e-7}
        found = outcome(getattr(bt.functional, name), *copied(call))
        wanted = outcome(getattr(stock_functional, name), *copied(call, torch.float64))
        if not sample.input.numel():
            # PyTorch's gradients of an empty batch may be NaN, where a sum of no terms is 0.
            wanted = tree_map_only(torch.Tensor, torch.nan_to_num, wanted)
        assert_near(found, wanted, dtype)
        by_rule += found[0].grad_fn.name() == "BngraphBackward"
    # Batch norm's two inputs of shape (0,) have no channel axis.
    assert by_rule >= len(samples) - 2 * (name == "batch_norm") > 0


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", bt.functional.__all__)
def test_operator_samples(databases, name, dtype, device):
    check_operator(databases[0][f"nn.functional.{name}"], name, device, dtype)


@pytest.mark.sample(0)
@pytest.mark.parametrize("name", ["batch_norm", "layer_norm"])
def test_operator_samples_on_kernels(databases, name, launches):
    check_operator(databases[0][f"nn.functional.{name}"], name, "cpu", torch.float32)
    assert launches


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("name", LAYERS)
def test_module_samples(databases, name, training, dtype, device):
    info = databases[1][name]
    options = {"device": device, "dtype": dtype, "requires_grad": True, "training": training}
    samples = info.module_inputs_func(info, **options)
    assert samples
    for sample in samples:
        made, called = sample.constructor_input, sample.forward_input
        ours = getattr(bt, name)(*made.args, **made.kwargs).to(device, dtype).train(training)
        stock = bt.revert(copy.deepcopy(ours)).double()
        call = called.args, called.kwargs
        found = outcome(ours, *copied(call), ours.state_dict(keep_vars=True).values())
        held = stock.state_dict(keep_vars=True).values()
        wanted = outcome(stock, *copied(call, torch.float64), held)
        if not called.args[0].numel():
            wanted = tree_map_only(torch.Tensor, torch.nan_to_num, wanted)
        assert_near(found, wanted, dtype)


@pytest.mark.parametrize("name", ["group_norm", "rms_norm"])
def test_operator_errors(databases, name, device):
    errors = list(databases[0][f"nn.functional.{name}"].error_inputs(device))
    assert errors
    for error in errors:
        sample = error.sample_input
        with pytest.raises(error.error_type):
            getattr(bt.functional, name)(sample.input, *sample.args, **sample.kwargs)


def test_module_errors(databases):
    raised = 0
    for name in LAYERS:
        info = databases[1][name]
        options = {
            "device": "cpu",
            "dtype": torch.float32,
            "requires_grad": False,
            "training": True,
        }
        for error in (
            info.module_error_inputs_func(info, **options) if info.module_error_inputs_func else ()
        ):
            made, called = (
                getattr(error.module_error_input, f"{n}_input") for n in ("constructor", "forward")
            )
            with pytest.raises(error.error_type):
                getattr(bt, name)(*made.args, **made.kwargs)(*called.args, **called.kwargs)
            raised += 1
    assert raised
