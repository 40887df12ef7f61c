"""Layers that need the whole language, each beside a plain PyTorch forward."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.nn import functional

import bngraph as bg
from bngraph import rules

SHIPPED = ["swiglu", "geglu", "cross_entropy", "qk_norm_rope"]
RNG = np.random.default_rng(0)


@dataclass(eq=False)
class Layer:
    rule: bg.Rule
    reference: Any
    inputs: list
    options: dict = field(default_factory=dict)

    def __str__(self):
        shapes = "-".join("x".join(map(str, each.shape)) for each in self.inputs)
        return "-".join([self.rule.name, shapes, *map(str, self.options.values())])

    def arrays(self):
        return self.inputs

    def expected(self):
        """Outputs, cotangents, gradients and new state, by float64 autograd."""
        leaves = [torch.tensor(each, requires_grad=each.dtype == float) for each in self.inputs]
        result = self.reference(*leaves)
        outputs = result if isinstance(result, tuple) else (result,)
        rng = np.random.default_rng(2)
        cotangents = tuple(np.asarray(rng.normal(size=each.shape)) for each in outputs)
        torch.autograd.backward(outputs, list(map(torch.tensor, cotangents)))
        named = zip(self.rule.signature.inputs, leaves, strict=True)
        grads = {name: leaf.grad.numpy() for name, leaf in named if leaf.requires_grad}
        return tuple(each.detach().numpy() for each in outputs), cotangents, grads, {}


def normal(*shape):
    return np.asarray(RNG.normal(0.2, 1.5, shape))


@bg.rule(x="n (two d)")
def packed_swiglu(x, *, two=2):
    a, b = x.unbind("two")
    return bg.silu(a) * b


@bg.rule(x="n (d parts)")
def cycled(x):
    *others, last = x.unbind("parts")
    return bg.stack([last * last, *others], "parts") - x.mean("d parts")


def cycled_by_torch(parts):
    def forward(x):
        *others, last = x.unflatten(1, (-1, parts)).unbind(2)
        return torch.stack([last * last, *others], 2).flatten(1) - x.mean(1, True)

    return forward


@bg.rule(x="n c", index=bg.label("n"))
def picked(x, index):
    return x.take(index, "c") + bg.where(x.position("c") <= index, x * x, 0).sum("c")


def picked_by_torch(x, index):
    positions = torch.arange(x.shape[1])
    return (x * (positions == index[:, None]) + x * x * (positions <= index[:, None])).sum(1)


@bg.rule(x=bg.broadcast("..."), y=bg.broadcast("..."))
def quotient(x, y):
    return x / (y * y + 1) + y


@bg.rule(x="n d")
def products(x):
    return x.prod("d") + x.min("d")


@bg.rule(x="... *d", scale=bg.param("*d", init=1))
def with_statistic(x, scale, *, eps=0.25):
    inv_std = bg.rsqrt((x**2).mean("*d") + eps)
    return bg.result(x * inv_std * scale, dtype=(x, scale)), bg.result(inv_std, keepdims=True)


def with_statistic_by_torch(x, scale):
    inv_std = torch.rsqrt((x**2).mean(tuple(range(-scale.ndim, 0)), True) + 0.25)
    return x * inv_std * scale, inv_std


@bg.rule(x="n c ...", alpha=bg.param("c", init=1), step=bg.param("", init=1))
def quantised_snake(x, alpha, step):
    snake = x + bg.sin(alpha * x) ** 2 / alpha
    levels = snake / step
    return (levels + bg.stop_gradient(bg.round(levels) - levels)) * step


def quantised_snake_by_torch(x, alpha, step):
    levels = (x + torch.sin(alpha[:, None] * x) ** 2 / alpha[:, None]) / step
    return (levels + (levels.round() - levels).detach()) * step


def rope_by_torch(x, scale, cos, sin):
    normalized = functional.rms_norm(x, scale.shape, scale, 0.25)
    first, second = normalized.chunk(2, -1)
    return normalized * cos + torch.cat([-second, first], -1) * sin


def entropy(shape, **options):
    target = RNG.integers(shape[1], size=(shape[0], *shape[2:]))
    target[1] = options.get("ignore_index", -100)
    return Layer(
        rules.cross_entropy,
        lambda x, target: functional.cross_entropy(x, target, **options),
        [normal(*shape), target],
        options,
    )


ZEROS = np.array([[2.0, -3, 0.5, 4], [2, 0, -3, 5], [0, 3, 0, 2], [0, 0, 0, 1], [-1, -1, 2, 3]])
LAYERS = [
    Layer(rules.swiglu, lambda a, b: functional.silu(a) * b, [normal(3, 5, 7), normal(3, 5, 7)]),
    *(
        Layer(
            rules.geglu,
            lambda a, b, kind=kind: functional.gelu(a, approximate=kind) * b,
            [normal(3, 21), normal(3, 21)],
            {"approximate": kind},
        )
        for kind in ("none", "tanh")
    ),
    entropy((6, 37)),
    entropy((6, 5), reduction="none", ignore_index=3, label_smoothing=0.25),
    entropy((4, 5, 3), reduction="sum", label_smoothing=0.125),
    Layer(
        rules.qk_norm_rope,
        rope_by_torch,
        [normal(2, 3, 5, 8), normal(8), normal(5, 8), normal(5, 8)],
        {"eps": 0.25},
    ),
    Layer(packed_swiglu, lambda x: functional.silu(x[:, :21]) * x[:, 21:], [normal(5, 42)]),
    *(Layer(cycled, cycled_by_torch(n), [normal(5, 12)], {"parts": n}) for n in (2, 3)),
    Layer(picked, picked_by_torch, [normal(5, 4), np.array([0, 3, 4, -1, 2], np.int32)]),
    *(
        Layer(quotient, lambda x, y: x / (y * y + 1) + y, [normal(*first), normal(*second)])
        for first, second in [((3, 4), (3, 4)), ((5, 1, 4), (3, 1)), ((), (2, 3)), ((2, 1), (1, 1))]
    ),
    Layer(products, lambda x: x.prod(1) + x.amin(1), [ZEROS]),
    Layer(with_statistic, with_statistic_by_torch, [normal(2, 3, 4, 5), normal(4, 5)]),
    Layer(quantised_snake, quantised_snake_by_torch, [normal(2, 3, 7), normal(3), np.array(0.25)]),
]
