"""A converted model beside the stock one that it came from."""

import copy

import torch
from torch.testing import assert_close

import bngraph.torch as bt


def randomized(model):
    """Norm layers start as the identity, which would hide a misplaced scale or statistic."""
    with torch.no_grad():
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            if name.endswith(("running_var", "running_std")):
                tensor.uniform_(0.5, 2)
            elif tensor.is_floating_point() and ("conv" not in name or tensor.dim() == 1):
                tensor.normal_(0.3, 0.5 if tensor.dim() < 4 else 0.1)
    return model


def pair(stock, device="cpu", dtype=torch.float64, **options):
    stock = randomized(stock).to(device, dtype)
    return stock, bt.convert(copy.deepcopy(stock), **options)


def step(model, *inputs, call=None):
    """All that one forward and backward leave behind."""
    leaves = [x.detach().clone().requires_grad_(x.is_floating_point()) for x in inputs]
    model.zero_grad()
    torch.manual_seed(1)
    y = (model if call is None else call)(*leaves)
    dy = torch.randn(y.shape, generator=torch.Generator().manual_seed(2), dtype=torch.float64)
    y.backward(dy.to(y))
    return {
        "y": y.detach(),
        "dx": [leaf.grad for leaf in leaves],
        "grads": {name: parameter.grad for name, parameter in model.named_parameters()},
        "state": {name: buffer.clone() for name, buffer in model.named_buffers()},
    }


def assert_same_steps(stock, ours, *inputs, call=None, modes=(True, True, False), **tolerances):
    tolerances = tolerances or {"rtol": 1e-9, "atol": 1e-9}
    for training in modes:
        stock.train(training)
        ours.train(training)
        assert_close(step(ours, *inputs, call=call), step(stock, *inputs), **tolerances)


def backward_nodes(output):
    """The names of the autograd nodes under `output`."""
    seen, pending = set(), [output.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return [node.name() for node in seen]


def rand(*shape, device="cpu", dtype=torch.float64):
    return (torch.randn(shape, dtype=torch.float64) * 2 + 0.5).to(device, dtype)
