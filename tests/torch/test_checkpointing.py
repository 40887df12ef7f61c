import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

import bngraph.torch as bt
from bngraph import rules
from tests.torch import models
from tests.torch.comparing import assert_same_steps, pair, rand, randomized, step

each_kind = pytest.mark.parametrize("reentrant", [True, False])


def renorm_twins(device="cpu"):
    renorm = bt.module(rules.batch_renorm, c=4, momentum=0.5)
    model = nn.Sequential(nn.Linear(4, 4), renorm, nn.Tanh(), renorm, bt.BatchNorm1d(4), nn.Tanh())
    model = randomized(model).to(device, torch.float64)
    return model, copy.deepcopy(model)


@each_kind
def test_state_updates_once(reentrant, any_device):
    """PyTorch's own gives 0.475 and 2 (pytorch/pytorch issue 96136)."""
    layer = bt.BatchNorm1d(1, device=any_device)
    x = torch.arange(1.0, 5, device=any_device)[:, None].requires_grad_()
    checkpoint(layer, x, use_reentrant=reentrant)[0].backward()
    assert (layer.running_mean.item(), layer.num_batches_tracked.item()) == (0.25, 1)


@each_kind
def test_a_fused_model(reentrant, device):
    stock, ours = pair(models.Network(), device, fuse=True)
    x = rand(3, 3, 4, 5, device=device)
    assert_same_steps(stock, ours, x, call=lambda x: checkpoint(ours, x, use_reentrant=reentrant))


@each_kind
def test_recomputation_reads_what_the_first_forward_read(reentrant, device):
    """The layer runs four times, in two regions, before any backward."""
    plain, ours = renorm_twins(device)

    def twice(x):
        return checkpoint(
            ours, checkpoint(ours, x, use_reentrant=reentrant), use_reentrant=reentrant
        )

    for _ in range(2):
        x = rand(6, 4, device=device)
        torch.testing.assert_close(
            step(ours, x, call=twice), step(plain, x, call=lambda x: plain(plain(x)))
        )


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("outer", [True, False])
@pytest.mark.parametrize("inner", [True, False])
def test_nested_regions(outer, inner):
    plain, ours = renorm_twins()

    def region(x):
        return ours[3:](checkpoint(ours[1:3], ours[0](x), use_reentrant=inner))

    assert_same_steps(
        plain, ours, rand(6, 4), call=lambda x: checkpoint(region, x, use_reentrant=outer)
    )


@each_kind
def test_a_second_backward_through_the_same_region(reentrant):
    results, x = [], rand(6, 4).requires_grad_()
    plain, ours = renorm_twins()
    for model, y in ((plain, plain(x)), (ours, checkpoint(ours, x, use_reentrant=reentrant))):
        for power in (2, 3):
            y.pow(power).sum().backward(retain_graph=True)
        results.append(([each.grad for each in model.parameters()], model.state_dict()))
    torch.testing.assert_close(*results)


def test_selective_checkpointing():
    def policy(context, operator, *args, **kwargs):
        saved = operator is torch.ops.aten.addmm.default
        return CheckpointPolicy.MUST_SAVE if saved else CheckpointPolicy.PREFER_RECOMPUTE

    plain, ours = renorm_twins()
    options = {
        "use_reentrant": False,
        "context_fn": lambda: create_selective_checkpoint_contexts(policy),
    }
    assert_same_steps(plain, ours, rand(6, 4), call=lambda x: checkpoint(ours, x, **options))


def test_the_composable_checkpoint():
    from torch.distributed._composable import checkpoint as composable

    plain, ours = renorm_twins()
    assert_same_steps(plain, composable(ours), rand(6, 4))


def test_offloading_is_no_recomputation():
    plain, ours = renorm_twins()
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda tensor: tensor):
        assert_same_steps(plain, ours, rand(6, 4))


def test_a_forward_inside_a_backward_hook_updates_state():
    layer, x = bt.BatchNorm1d(4), torch.randn(6, 4, requires_grad=True)
    x.register_hook(lambda gradient: layer(gradient))
    x.square().sum().backward()
    assert layer.num_batches_tracked == 1
