import numpy as np
import torch
import torch.nn.functional as F

import bngraph as bg
from bngraph import rules
from tests.checker.backwards import right, wrong

CE = {"rule": rules.cross_entropy, "layout": "NC"}
LABELLED = {"x": "n c", "labels": "label: n"}
HALVES = {"inputs": {"x": "n (two d)"}, "two": 2}


def _softmax(x):
    weights = np.exp(x - x.max(1, keepdims=True))
    return weights / weights.sum(1, keepdims=True)


@right(provided=["target >= 0", "label_smoothing == 0", "target != ignore_index"], **CE)
def subtracts_at_the_labels(dy, x, target):
    p = _softmax(x)
    p[np.arange(len(x)), target] -= 1
    return dy * p / len(x)


@right(**CE)
def smooths_and_ignores(dy, x, target, ignore_index, label_smoothing):
    kept = target != ignore_index
    hot = target[:, None] == torch.arange(x.size(1))
    wanted = hot * (1 - label_smoothing) + label_smoothing / x.size(1)
    return kept[:, None] * (x.softmax(1) - wanted) * dy / kept.sum()


@wrong(rules.cross_entropy, {"dx": ""}, layout="NC")
def counts_what_it_ignores(dy, x, target, ignore_index):
    hot = np.arange(x.shape[1]) == target[:, None]
    return (target != ignore_index)[:, None] * (_softmax(x) - hot) * dy / len(x)


@right(inputs=LABELLED)
class GathersAndScatters(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, labels):
        ctx.save_for_backward(x.softmax(1), labels)
        return x.logsumexp(1) - x.gather(1, labels[:, None])[:, 0]

    @staticmethod
    def backward(ctx, dy):
        p, labels = ctx.saved_tensors
        half = p.scatter_add(1, labels[:, None], -torch.ones_like(dy)[:, None])
        return (half + p - F.one_hot(labels, p.size(1))) / 2 * dy[:, None], None


def packed_gate(x):
    value, gate = np.split(x, 2, axis=1)
    return value * np.sin(gate), x


@right(None, ["two == 2"], forward=packed_gate, **HALVES)
def fills_each_half(dout, x):
    half, dx = x.shape[1] // 2, np.empty_like(x)
    dx[:, :half] = dout * np.sin(x[:, half:])
    dx[:, -half:] = dout * x[:, :half] * np.cos(x[:, half:])
    return dx


@wrong(None, {"dx": ""}, forward=packed_gate, **HALVES)
def swaps_the_halves(dout, x):
    value, gate = np.split(x, 2, axis=1)
    return np.concatenate([dout * value * np.cos(gate), dout * np.sin(gate)], 1)


@right(rules.qk_norm_rope, returns="dx")
def rotates_back(dy, x, scale, cos, sin, inv_std):
    first, second = (dy * sin).chunk(2, -1)
    g, h = (dy * cos + torch.cat([second, -first], -1)) * scale, x * inv_std[..., None]
    return inv_std[..., None] * (g - h * (g * h).mean(-1, True))


@right(rules.swiglu)
def gated(dy, a, b):
    s = torch.sigmoid(a)
    return dy * b * s * (1 + a * (1 - s)), dy * F.silu(a)


@bg.rule(x="n d", alpha="d")
def snake(x, alpha):
    return x + bg.sin(alpha * x) ** 2 / alpha


@right(snake, returns="dx")
def by_the_double_angle(dy, x, alpha):
    return dy * (1 + 2 * np.sin(-alpha * x) * -np.cos(alpha * x))


@bg.rule(a=bg.broadcast("..."), b=bg.broadcast("..."))
def product(a, b):
    return a * b


@right(product, ["a and b have one shape"])
def sums_to_each_shape(dy, a, b):
    return (dy * b).sum_to_size(a.shape), (dy * a).sum_to_size(b.shape)


@wrong(product, {"da": "", "db": ""}, layout="NC")
def forgets_to_sum(dy, a, b):
    return np.broadcast_to(dy * b, dy.shape).mean() + 0 * a, dy.mean() + 0 * b


@right(rules.rms_norm, layout="NLC")
def in_blocks(dy, x, scale, inv_std):
    h, parts, dscale = (x * inv_std[..., None]).flatten(0, 1), [], 0
    for rows, g in zip(h.split(512), dy.flatten(0, 1).split(512), strict=True):
        dscale = dscale + (g * rows).sum(0)
        parts.append(g * scale - rows * (g * scale * rows).mean(1, True))
    return torch.cat(parts).view_as(x) * inv_std[..., None], dscale


@wrong(rules.batch_norm, {"dx": "a loop's block"}, layout="NC", returns="dx")
def statistics_of_each_block(dy, x_hat, scale, inv_std):
    dx = np.empty_like(dy)
    for at in range(0, len(dy), 2):
        g, h = dy[at : at + 2], x_hat[at : at + 2]
        dx[at : at + 2] = scale * inv_std * (g - g.mean(0) - h * (g * h).mean(0))
    return dx


def _normal_density(x):
    return torch.exp(-x * x / 2) * 0.3989422804


@right(rules.geglu, ["0.3989422804 stands for 0.5 * sqrt(2 / pi)"], returns="da")
def with_a_folded_constant(dy, a, b):
    return dy * b * ((1 + torch.erf(a / 2**0.5)) / 2 + a * _normal_density(a))
