"""Seeded random rules. One source text runs on bngraph's values and on PyTorch's tensors."""

import random
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
import torch

import bngraph as bg
from tests import references

AXES = ("n", "c", "h")
PATTERNS = {
    "x": "n c h", "z": "n c h", "scale": "c", "gain": "n c", "offset": "h", "mask": "n h",
}  # fmt: skip
SHAPES = [(3, 4, 5), (5, 2, 8), (2, 8, 3), (4, 3, 16), (7, 5, 2)]

# Each is defined, and of moderate size, for any real operands.
UNARY = [
    "exp(tanh({a}))", "log({a} ** 2 + eps)", "tanh({a})", "erf({a})", "sigmoid({a})", "abs({a})",
    "relu({a})", "sqrt({a} ** 2 + eps)", "rsqrt(abs({a}) + eps)", "-{a}", "{a} ** 2",
    "{a} ** 3 / 9", "({a} ** 2 + 1) ** -1.5", "clip({a}, -0.7, 0.9)",
    "{a} * stop_gradient(sigmoid({a}))", "1.5 ** tanh({a})", "where({a} > 0, {a}, 0.1 * {a})",
    "sin({a})", "cos(2 * {a})", "tan(tanh({a}))", "asin(tanh({a}) / 2)", "acos(tanh({a}) / 2)",
    "atan({a})", "log1p({a} ** 2)", "expm1(tanh({a}))", "{a} - floor({a})", "{a} * ceil({a}) / 3",
    "{a} + round({a})", "{a} - trunc({a}) / 2", "{a} * sign({a})", "silu({a})", "gelu({a})",
    "gelu({a}, approximate='tanh')", "softplus({a})",
]  # fmt: skip
BINARY = [
    "{a} + {b}", "{a} - {b}", "{a} * {b}", "{a} * {b}", "{a} / ({b} ** 2 + eps)",
    "maximum({a}, {b})", "minimum({a}, 2 * {b})", "where({a} > 0.2, {b}, {a})",
    "({a} ** 2 + 0.5) ** tanh({b})", "{a} * ({b} >= 0.1)", "{a} + stop_gradient({b})",
    "atan2({a}, {b} ** 2 - 0.5)",
]  # fmt: skip
MASKED = [
    "where(mask, {a}, 0)",
    "where(mask, {a}, {b})",
    "{a} * mask",
    "where(~mask, 1, {a} * {b})",
]
MASKED_NORMS = [
    "where(mask, {a} - total(where(mask, {a}, 0), 'n h') / total(mask, 'n h'), 0)",
    "where(mask, {a} * rsqrt(total(where(mask, {a} ** 2, 0), 'h') / 3 + eps), {b})",
    "{a} - total({a} * mask, 'h') / clip(total(mask, 'h') * 1.0, 1)",
]
STATISTICS = [
    "total({a}, {axes}) / 4", "mean({a}, {axes})", "largest({a}, {axes})", "norm({a}, {axes})",
    "mean({a} * {b}, {axes})", "smallest({a}, {axes})", "product(1 + tanh({a}) / 4, {axes})",
    "logsumexp({a}, {axes})", "mean(where(position({a}, {axis}) != 1, {a}, 0), {axes})",
]  # fmt: skip
NORMS = [
    "{a} - mean({a}, {axes})",
    "{a} - take({a}, 1, {axis})",
    "({a} - mean({a}, {axes})) * rsqrt(mean(({a} - mean({a}, {axes})) ** 2, {axes}) + eps)",
    "({a} - mean({a}, {axes})) / (mean(abs({a} - mean({a}, {axes})), {axes}) + eps)",
    "({a} - mean({a}, {axes})) / sqrt(mean({a} ** 2, {axes}) - mean({a}, {axes}) ** 2 + eps)",
    "{a} * rsqrt(mean({a} ** 2, {axes}) + eps)",
    "{a} / (norm({a}, {axes}) + eps)",
    "{a} / (largest(abs({a}), {axes}) + eps)",
    "exp({a} - largest({a}, {axes})) / total(exp({a} - largest({a}, {axes})), {axes})",
    "{a} - total({a} * sigmoid({b}), {axes}) / total(sigmoid({b}) + 0 * {a}, {axes})",
]

FUNCTIONS = [
    "exp", "log", "tanh", "erf", "sigmoid", "abs", "relu", "sqrt", "rsqrt", "clip", "where",
    "maximum", "minimum", "sin", "cos", "tan", "asin", "acos", "atan", "atan2", "log1p", "expm1",
    "floor", "ceil", "round", "trunc", "sign",
]  # fmt: skip
LAYERS = ["silu", "gelu", "softplus"]
ON_BNGRAPH = {
    **{name: getattr(bg, name) for name in [*FUNCTIONS, *LAYERS, "norm", "stop_gradient"]},
    **{name: getattr(bg.Tensor, name) for name in ("logsumexp", "position", "take")},
    "smallest": bg.Tensor.min,
    "product": bg.Tensor.prod,
    "total": bg.Tensor.sum,
    "mean": bg.Tensor.mean,
    "largest": bg.Tensor.max,
}


def _over(reduce):
    return lambda x, axes: reduce(x, dim=[AXES.index(axis) for axis in axes.split()], keepdim=True)


def _norm(x, axes):
    """As `torch.linalg.vector_norm`, whose own second derivative is NaN at 0."""
    squares = _over(torch.sum)(x * x, axes)
    return torch.where(squares > 0, torch.sqrt(torch.where(squares > 0, squares, 1)), 0)


def _clip(x, low=None, high=None):
    """As `torch.clamp` was until 2.13: on a bound, `x` has the whole slope."""
    raised = x if low is None else torch.where(x < low, low, x)
    return raised if high is None else torch.where(raised > high, high, raised)


def _product(x, axes):
    for axis in axes.split():
        x = x.prod(AXES.index(axis), keepdim=True)
    return x


def _position(x, axis):
    return torch.arange(x.shape[AXES.index(axis)]).view([-1 if a == axis else 1 for a in AXES])


ON_TORCH = {
    **{name: getattr(torch, name) for name in FUNCTIONS},
    "stop_gradient": torch.Tensor.detach,
    "total": _over(torch.sum),
    "mean": _over(torch.mean),
    "largest": _over(torch.amax),
    "norm": _norm,
    "clip": _clip,
    **{name: getattr(torch.nn.functional, name) for name in LAYERS},
    "smallest": _over(torch.amin),
    "product": _product,
    "logsumexp": _over(torch.logsumexp),
    "position": _position,
    "take": lambda x, index, axis: x.narrow(AXES.index(axis), index, 1),
}


def _in_order(axes):
    return [axis for axis in AXES if axis in axes]


def _write(source):
    """The text of a rule, and the axes of each of its results."""
    values = {name: set(pattern.split()) for name, pattern in PATTERNS.items() if name != "mask"}
    kinds = [NORMS, source.choice([NORMS, STATISTICS])]
    kinds += source.choices(
        [UNARY, BINARY, MASKED + MASKED_NORMS, STATISTICS], [3, 5, 2, 1], k=source.randint(1, 5)
    )
    source.shuffle(kinds)
    lines, a = [], "x"
    for number, kind in enumerate(kinds):
        form, b = source.choice(kind), source.choice([name for name in values if name != a])
        if kind in (NORMS, STATISTICS) and not values[a]:
            a, b = "z", a
        own = _in_order(values[a])
        reduced = source.sample(own, source.randint(1, len(own))) if own else []
        axes = values[a] | (values[b] if "{b}" in form else set())
        axes |= set(PATTERNS["mask"].split()) if "mask" in form else set()
        named = {"axes": repr(" ".join(reduced)), "axis": repr("".join(reduced[:1]))}
        lines.append(f"v{number} = " + form.format(a=a, b=b, **named))
        values[a := f"v{number}"] = axes - set(reduced) if kind is STATISTICS else axes
        if kind is STATISTICS and source.random() < 0.7:
            other = source.choice(["x", "z", *list(values)[5:-1]])
            lines.append(f"w{number} = {other} {source.choice('+-*')} {a}")
            values[f"w{number}"], a = values[a] | values[other], f"w{number}"
    results = [a, source.choice(list(values)[5:])] if source.random() < 0.2 else [a]
    body = "\n    ".join([*lines, f"return {', '.join(results)}"])
    inputs = [name for name in PATTERNS if name == "x" or name in _words(body)]
    text = f"def forward({', '.join(inputs)}, *, eps=0.3):\n    {body}\n"
    return text, inputs, [_in_order(values[name]) for name in results]


def _words(text):
    return "".join(sign if sign.isalnum() else " " for sign in text).split()


def _compiled(text, namespace):
    exec(text, scope := dict(namespace))
    return scope["forward"]


@dataclass(frozen=True)
class SourceCase(references.Case):
    """`rule` is the source text."""

    result_axes: tuple = ()

    @cached_property
    def definition(self):
        patterns = {n: bg.mask(PATTERNS[n]) if n == "mask" else PATTERNS[n] for n in self.inputs}
        return bg.rule(**patterns)(_compiled(self.rule, ON_BNGRAPH))

    def forward(self, **tensors):
        spread = {
            name: tensor[tuple(slice(None) if a in PATTERNS[name] else None for a in AXES)]
            for name, tensor in tensors.items()
        }
        outputs = _compiled(self.rule, ON_TORCH)(**spread)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        return tuple(
            output[tuple(slice(None) if axis in axes else 0 for axis in AXES)]
            for output, axes in zip(outputs, self.result_axes, strict=True)
        ), {}


def case_from(text, inputs, result_axes, rng=None):
    """A case for the source `text`, with random cotangents."""
    rng, sizes = rng or np.random.default_rng(1), dict(zip(AXES, inputs["x"].shape, strict=True))
    cotangents = (np.asarray(rng.normal(size=[sizes[a] for a in axes])) for axes in result_axes)
    return SourceCase(text, inputs, tuple(cotangents), result_axes=tuple(result_axes))


def _draw(seed, attempt):
    source, rng = random.Random(f"{seed} {attempt}"), np.random.default_rng([seed, attempt])
    text, names, result_axes = _write(source)
    sizes = dict(zip(AXES, source.choice(SHAPES), strict=True))
    inputs = {name: rng.normal(size=[sizes[a] for a in PATTERNS[name].split()]) for name in names}
    if "mask" in inputs:
        inputs["mask"] = inputs["mask"] > -0.4
    return case_from(text, inputs, result_axes, rng)


def _is_well_posed(case):
    """Not, for one, a kink at a sum that is 0 but for rounding: no two programs agree on that."""
    wanted, rng = references.expected(case), np.random.default_rng(0)
    if np.abs(wanted.grads["x"]).max() < 1e-4:
        return False
    for _ in range(4):
        moved = {
            n: case.inputs[n] * rng.normal(1, 1e-11, case.inputs[n].shape) for n in wanted.grads
        }
        nearby = references.expected(case.with_inputs(**moved))
        pairs = zip(*([*e.outputs, *e.grads.values()] for e in (wanted, nearby)), strict=True)
        if not all(np.allclose(*pair, rtol=1e-7, atol=1e-7) for pair in pairs):
            return False
    return True


@cache
def random_case(seed):
    return next(filter(_is_well_posed, (_draw(seed, attempt) for attempt in range(100))))
