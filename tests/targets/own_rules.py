"""Rules such as users write, each awkward for a target in some way, and calls of them."""

import math
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

import bngraph as bg


@bg.rule(x="n c ...", gain=bg.param("c", init=2), mask=bg.mask("n ..."))
def every_primitive(x, gain, mask, *, low=-0.7, power=1.5):
    smooth = bg.tanh(x) + bg.erf(x / 3) * bg.sigmoid(gain * x) - bg.exp(-(x**2)) / 3
    positive = bg.abs(x) + 1
    roots = bg.sqrt(positive) + bg.rsqrt(positive) + bg.log(positive) + positive**power + 2**x
    kinks = bg.relu(x) + bg.maximum(x, gain) + bg.minimum(0.5, x) + bg.clip(x, low, 1)
    chosen = bg.where((mask & (x > 0)) | ~(x >= -1), bg.clip(x, high=2), low)
    flags = (x == gain) + (x != 0) * (1 - mask) + bg.where(mask, 1, 2) * (x <= 1)
    statistics = bg.norm(x, "c") + x.max("n ...") + gain.sum("c") * mask.mean("n")
    return smooth * roots + kinks * chosen + flags * x + statistics * bg.sqrt(x.size("c") + power)


@bg.rule(x="n d", centres=bg.param("e d"), temperature=bg.param("", init=0))
def distances(x, centres, temperature):
    squared = ((x - centres) ** 2).sum("d")
    weight = bg.exp(-squared * bg.exp(temperature) / 20)
    return weight / weight.sum("e")


@bg.rule(x="n *d", basis="*e *d", bias=bg.param("*d"), keep=bg.mask("*d n"))
def transposed(x, basis, bias, keep):
    return bg.tanh(bg.where(keep, (x + bias) * basis, 0).sum("d"))


@bg.rule(x="n (heads k) ...", gain=bg.param("heads", init=1), shift=bg.param("(heads k)"))
def head_norm(x, gain, shift, *, eps=0.1):
    length = bg.sqrt((x**2).sum("k") + eps)
    return x / length * gain + shift, length


@bg.rule(x="(a b) (groups k) t")
def two_splits(x, *, b=2, groups=3):
    mean = x.mean("b k")
    return bg.tanh(x - mean) * groups, (x**2).mean("t"), mean.max("a t")


@bg.rule(x="n c ...", unused=bg.param("c"), other="n c ...")
def many_outputs(x, unused, other):
    total = (x * x).sum()
    per_sample = x.mean("c ...")
    return other, total, per_sample, x > 0, x / total


@bg.rule(x="n c ...", level=bg.state("c", init=1), steps=bg.state(""))
def by_kind(
    x, level, steps, *, kind: Literal["l1", "l2", 'odd "one"'] = "l2", frozen=False, rate=0.25
):
    if frozen:
        spread = level
    elif kind == "l1":
        spread = bg.abs(x).mean("n ...")
    else:
        spread = bg.norm(x, "n ...") if kind == "l2" else x.max("n ...") ** 2
    if not frozen:
        bg.require((x.size("n") > 1) | (x.size("c") > 5), 'needs 100% of a "batch"\\')
        level.update(level + rate * (spread - level))
        steps.update(steps + 1)
    return x / (spread + level + 1)


@bg.rule(inputs="in lambda ...", sum=bg.param("lambda", init=1), β=bg.param("lambda"))
def awkward(inputs, sum, β, *, float=0.5, dtype=2.0, new=True, ε=0.1, NULL=1.0):
    """Ends a comment */ or a docstring \"\"\" ; #include <nothing> and é \\"""
    scale = inputs.mean("in ...")
    np = (inputs - scale) ** 2
    μ = np.mean("in ...")
    l = bg.rsqrt(μ + ε)  # noqa: E741
    saved = axes = T = int = (inputs - scale) * l  # noqa: F841
    dims = len = sum * float if new else sum * dtype * NULL  # noqa: F841
    return int * dims + β


@bg.rule(x="n 1 d", gain=bg.param("1 d", init=1), offset="n 1")
def with_ones(x, gain, offset):
    return x * gain / bg.sqrt((x**2).mean("d") + offset**2)


@bg.rule(x="n d")
def straight_through(x):
    scale = bg.stop_gradient(bg.abs(x).max("d"))
    return bg.tanh(x / scale) * scale + x**2 * bg.stop_gradient(x) - x * bg.stop_gradient(x**2)


@bg.rule(x="n d")
def either_order(x, *, squash_first=True):
    if squash_first:
        squashed = bg.tanh(x)
        centred = squashed - squashed.mean("d")
        return centred * squashed
    centred = x - x.mean("n")
    squashed = bg.tanh(centred)
    return (centred * squashed).sum("d")


@bg.rule(x="n d", keep=bg.mask("n d"))
def own_count(x, keep):
    count = keep.sum("n") + 1
    return bg.tanh(bg.where(keep, x, 0).sum("n") / count - x.mean("d")) * x


@bg.rule(keep=bg.mask("n"), gain="c", x="n c ...", table=bg.param("(rows c)", init=1))
def small_first(keep, gain, x, table, *, rows=2):
    is_large = x > 1
    return bg.where(keep & is_large, x * gain, -x) * table.sum("rows"), is_large


@bg.rule(x="...")
def gelu(x, *, approximate=False):
    if approximate:
        return 0.5 * x * (1 + bg.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return 0.5 * x * (1 + bg.erf(x / math.sqrt(2)))


@bg.rule(x="... d")
def log_softmax(x):
    shifted = x - x.max("d")
    return shifted - bg.log(bg.exp(shifted).sum("d"))


@dataclass(frozen=True)
class Call:
    """A shape of `None` leaves that input out."""

    rule: bg.Rule
    shapes: list
    options: dict = field(default_factory=dict)

    def __str__(self):
        return "-".join([self.rule.name, *(f"{k}={v}" for k, v in self.options.items())])

    def arrays(self):
        rng = np.random.default_rng(1)
        draws = {
            "mask": lambda shape: rng.random(shape) < 0.7,
            "state": lambda shape: rng.uniform(1, 2, shape),
            **dict.fromkeys(["data", "param"], lambda shape: rng.normal(0.2, 1.5, shape)),
        }
        pairs = zip(self.rule.signature.inputs.values(), self.shapes, strict=True)
        return [None if shape is None else np.asarray(draws[e.role](shape)) for e, shape in pairs]

    def expected(self):
        """Outputs, cotangents, gradients and new state, from the NumPy back end."""
        op, arrays = bg.compile(self.rule, **self.options), self.arrays()
        result, saved = op.forward(*arrays)
        outputs = result if isinstance(result, tuple) else (result,)
        rng = np.random.default_rng(2)
        cotangents = tuple(np.asarray(rng.normal(size=each.shape)) for each in outputs)
        grads = op.backward(saved, cotangents if isinstance(result, tuple) else cotangents[0])
        inputs = zip(self.rule.signature.inputs.values(), arrays, strict=True)
        state = {each.name: array for each, array in inputs if each.role == "state"}
        return outputs, cotangents, grads, state


CALLS = [
    Call(every_primitive, [(3, 4, 5), (4,), (3, 5)], {"low": -0.5}),
    Call(every_primitive, [(3, 2, 5, 4), None, (3, 2, 5)], {"layout": "NHWC", "low": -0.5}),
    Call(distances, [(3, 4), (5, 4), ()]),
    Call(distances, [(3, 4), (5, 4), None]),
    Call(transposed, [(3, 4, 2), (5, 6, 4, 2), (4, 2), (4, 2, 3)]),
    Call(head_norm, [(2, 6, 5), (3,), (6,)], {"heads": 3, "eps": 0.25}),
    Call(head_norm, [(2, 5, 4, 6), None, None], {"heads": 2, "layout": "NHWC", "eps": 0.25}),
    Call(two_splits, [(4, 15, 7)]),
    Call(many_outputs, [(3, 4, 5), (4,), (3, 4, 5)]),
    Call(many_outputs, [(3, 4), None, (3, 4)]),
    *(Call(by_kind, [(3, 4, 5), (4,), ()], {"kind": kind}) for kind in ("l1", "l2", 'odd "one"')),
    Call(by_kind, [(3, 5, 4), (4,), ()], {"frozen": True, "layout": "NLC"}),
    *(Call(awkward, [(3, 4, 5), (4,), (4,)], {"new": new, "ε": 0.25}) for new in (True, False)),
    Call(with_ones, [(3, 1, 4), (1, 4), (3, 1)]),
    Call(straight_through, [(3, 4)]),
    *(Call(either_order, [(3, 4)], {"squash_first": first}) for first in (True, False)),
    Call(own_count, [(3, 4), (3, 4)]),
    Call(small_first, [(3,), (4,), (3, 4, 5, 2), (8,)]),
    Call(gelu, [(3, 4)]),
    Call(gelu, [()], {"approximate": True}),
    Call(log_softmax, [(3, 4, 5)]),
]
