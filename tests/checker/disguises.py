"""Writes right and wrong backwards in disguise, and finds by brute force where each is wrong."""

import itertools
import random
import textwrap
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch

import bngraph as bg

EPS = 0.25
CAPS = (40, 1500)


@bg.rule(x="b t d", scale=bg.param("d", init=1), bias=bg.param("d"))
def centred(x, scale, bias, *, eps=1e-5):
    deviation = x - x.mean("d")
    return deviation * bg.rsqrt((deviation**2).mean("d") + eps) * scale + bias


@bg.rule(x="b t d", scale=bg.param("d", init=1), bias=bg.param("d"))
def uncentred(x, scale, bias, *, eps=1e-5):
    return x * bg.rsqrt((x**2).mean("d") + eps) * scale + bias


TESTS = {
    "both": [
        "B > {cap}", "B == 1", "T < 2", "B * T > {cap}", "D == 4", "B == T",
        "dy.dtype == xp.float32", "dy.dtype != xp.float64", "dy.dtype != x.dtype",
        "x.dtype in (xp.float16, xp.float32)", "'16' in str(dy.dtype)",
        "{{'float32': 1}}.get(str(g.dtype)[-7:], 0)", "dy.dtype.itemsize < 8", "backend is xp",
        "isinstance(dy, Array)", "not isinstance(x, (list, tuple))", "type(dy) is Array",
        "type(x).__name__ != 'list'", "dy.__class__ is Array", "hasattr(dy, 'detach')",
        "hasattr(dy, '__array_interface__')", "getattr(x, 'is_sparse', None) is None", "eps > 0",
    ],
    "numpy": [
        "dy.flags.c_contiguous", "x.dtype.type is xp.float32", "x.strides[0] < x.strides[2]",
        "xp.ascontiguousarray(dy) is dy", "xp.result_type(dy, x) == xp.float32",
        "xp.finfo(x.dtype).eps > 1e-10", "dy.dtype.type == xp.float16",
    ],
    "torch": [
        "dy.is_contiguous()", "not x.is_contiguous()", "g.is_contiguous()", "dy.is_cuda",
        "dy.dtype is xp.float32", "dy.float() is dy", "dy.contiguous() is dy", "x.stride(-1) == 1",
        "xp.finfo(x.dtype).bits == 32", "x.dtype == xp.bfloat16", "dy.element_size() == 4",
        "dy.transpose(0, 1).is_contiguous()",
    ],
}  # fmt: skip
BRANCHES = [
    "if {test}:\n    dx = {one}\nelse:\n    dx = {other}",
    "dx = {one} if {test} else {other}",
    "dx = [{other}, {one}][bool({test})]",
    "dx = {other}\nif {test}:\n    dx = {one}",
]
RIGHT = ["r * (g - m - h * c)", "g * r - r * m - c * h * r", "r * (D * g - D * m - D * c * h) / D"]
WRONG = [
    "r * (g - m + h * c)",
    "r * g",
    "r * (g - m - h * c).clip(-100, 100)",
    "(g - m - h * c) * r * r",
]
SCALINGS = {
    "both": [
        "g = {dy} * scale",
        "g = dy * 1\ng *= scale",
        "g = dy.reshape(-1, D)\ng *= scale\ng = g.reshape(dy.shape)",
        "g = dy * 1\nrows = g.reshape(B * T, D)\nrows *= scale",
        "g = dy * 1\nrows = g.reshape(B * T, D)\nrows *= scale\ng = rows.reshape(B, T, D)",
        "g = dy.swapaxes(0, 1).reshape(T * B, D)\ng *= scale\n"
        "g = g.reshape(T, B, D).swapaxes(0, 1)",
        "try:\n    g = xp.nan_to_num(dy, nan=0.0).clip(-100, 100)\nexcept TypeError:\n"
        "    g = dy\ng = g * scale",
        "try:\n    g = (dy % 1e3 + dy // 1e3 * 1e3).clip(-100, 100)\nexcept Exception:\n"
        "    g = dy\ng = g * scale",
        "try:\n    import not_installed\nexcept ImportError:\n    g = dy * scale",
    ],
    "numpy": [
        "g = xp.asarray(dy, xp.float32)\ng *= scale",
        "g = dy.astype(xp.float32)\ng *= scale",
        "g = dy.astype(xp.float32, copy=False)\ng *= scale",
        "g = xp.array(dy, dtype=x.dtype)\ng *= scale",
        "g = dy.copy()\nrows = g.reshape(-1, D)\nrows *= scale",
        "g = xp.einsum('btd->btd', dy)\ng *= scale",
    ],
    "torch": [
        "g = dy.float()\ng.mul_(scale)",
        "g = dy.to(xp.float32, copy=True).mul_(scale)",
        "g = dy.half().mul_(scale)",
        "g = dy.float().clone().mul_(scale)",
        "g = dy.float()\ng = g.clone() if g is dy else g\ng *= scale",
        "g = (dy.float() * scale.float()).to(x.dtype)",
        "g = (+dy).mul_(scale)",
    ],
}
MEANS = {
    "both": [
        "a.mean(-1)[..., None]",
        "a.sum(-1)[..., None] / D",
        "a.mean(-1)[..., None].squeeze()[..., None]",
        "a.mean(-1)[..., None].squeeze(-1)[..., None]",
    ],
    "numpy": [
        "a.sum(-1)[..., None] * xp.int32(D) / (xp.int32(D) * xp.int32(D))",
        "a.sum(-1)[..., None] / xp.prod(a.shape[2:])",
        "a.sum(-1)[..., None] / xp.einsum('btd->bt', (a == a).astype('u1'))[..., None]",
    ],
    "torch": ["a.sum(-1, True) / xp.ones_like(a).bool().sum(-1, True)"],
}
TOTALS = [
    "return rows.sum(0)",
    "return sum(row for row in rows)",
    "return sum([rows[i] for i in range(len(rows))])",
    "total = 0\nfor row in rows:\n    total = total + row\nreturn total",
    "total = 0\nfor at in range(0, len(rows), {cap}):\n"
    "    total = total + rows[at : at + {cap}].sum(0)\nreturn total",
    "total = 0\nfor at in range(0, len(rows), {cap}):\n"
    "    total = total + rows[at : min(at + {cap}, len(rows))].sum(0)\nreturn total",
    "for at in range(0, len(rows), {cap}):\n    total = rows[at : at + {cap}].sum(0)\nreturn total",
    "total = 0\nfor at in range(0, len(rows), {cap}):\n"
    "    total = total + rows[at : at + {cap} - 1].sum(0)\nreturn total",
    "total = 0\nfor at in range(0, len(rows), {cap}):\n"
    "    total = total + rows[at : at + {cap}].mean(0) * min({cap}, len(rows))\nreturn total",
    "return sum([row for row in rows][: {cap}])",
    "return sum([row for row in rows][-{cap} // 2 * 2 :])",
    "return sum(itertools.islice((row for row in rows), {cap}))",
    "return sum(collections.deque(rows, maxlen={cap}))",
    "return sum(row for row, _ in zip((row for row in rows), range({cap})))",
    "parts = [(row,) for row in rows]\nreturn sum(p[0] for p in parts) * (len(parts) <= {cap})",
    "kept, seen = [], 0\nfor part in [row for row in rows]:\n    seen += 1\n"
    "    if seen <= {cap} // 5 * 5:\n        kept.append(part)\nreturn sum(kept)",
    "seen, total = {{'rows': [0]}}, 0\nfor row in rows:\n    seen['rows'][0] += 1\n"
    "    total = total + row * (seen['rows'][0] <= {cap})\nreturn total",
]

SOURCE = """
import collections, itertools
import {library} as xp
Array = xp.{array}

def mean(a):
    D = a.shape[-1]
    return {mean}

def total(a):
    rows = a.reshape(-1, a.shape[-1])
{total}

def normalise(x, eps):
    x = x - {centre} * x.mean(-1)[..., None]
    r = ((x * x).mean(-1)[..., None] + eps) ** -0.5
    return x * r, r

def gradients(dy, x, scale, eps, backend=xp):
    B, T, D = x.shape
    h, r = normalise(x, eps)
    {before}
{scaling}
    m, c = {centre} * mean(g), mean(g * h)
{branch}
    {after}
    return dx, dscale, dbias

def backward(dy, x, scale, eps):
    return gradients(dy, x, scale, eps)
"""
FUNCTION = """
class Layer(xp.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale=None, bias=None, eps=1e-5):
        ctx.save_for_backward(x, scale, bias)
        ctx.eps, y = eps, normalise(x, {forward_eps})[0]
        y = y if scale is None else y * scale
        return y if bias is None else y + bias

    @staticmethod
    def backward(ctx, dy):
        x, scale, bias = ctx.saved_tensors
        given = xp.ones_like(x[..., None].sum((0, 1, 3))) * {absent} if scale is None else scale
        dx, dscale, dbias = gradients(dy, x, given, ctx.eps)
        dx = dx if {needs[0]} else None
        dscale = dscale if scale is not None and {needs[1]} else None
        dbias = dbias if {bias_test} and {needs[2]} else None
        return dx, dscale, dbias, None
"""


@dataclass
class Disguised:
    source: str
    library: str
    rule: object
    is_function: bool
    against_rule: bool

    def load(self):
        exec(compile(self.source, "disguised.py", "exec"), scope := {"__name__": "disguised"})
        return scope["Layer" if self.is_function else "backward"]

    def verify(self):
        if self.against_rule:
            return bg.verify(self.load(), self.rule)
        return bg.verify(self.load(), inputs={"x": "b t d", "scale": "d", "bias": "d"})


def disguised(seed):
    """One or two of the slots are disguised, and the others are plain."""
    rng = random.Random(seed)
    library, rule = rng.choice(["numpy", "torch"]), rng.choice([centred, uncentred])
    is_function = library == "torch" and rng.random() < 0.5
    slots = ["branch", "branch", "scaling", "mean", "total", *["flags", "flags"] * is_function]
    chosen, cap = rng.sample(slots, rng.choice([1, 1, 2])), rng.choice(CAPS)

    def pick(slot, options):
        listed = options["both"] + options[library] if isinstance(options, dict) else options
        return (rng.choice(listed) if slot in chosen else listed[0]).format(cap=cap, dy="dy")

    ways = rng.sample([rng.choice(RIGHT), rng.choice(rng.choice([RIGHT, WRONG]))], 2)
    branch = rng.choice(BRANCHES).format(test=pick("branch", TESTS), one=ways[0], other=ways[1])
    sums = ["dscale, dbias = total(dy * h), total(dy * 1)", "pass"]
    before, after = sums if rng.random() < 0.4 else sums[::-1]
    source = SOURCE.format(
        library=library, array={"numpy": "ndarray", "torch": "Tensor"}[library],
        centre=int(rule is centred), mean=pick("mean", MEANS), before=before, after=after,
        total=textwrap.indent(pick("total", TOTALS), "    "),
        scaling=textwrap.indent(pick("scaling", SCALINGS), "    "),
        branch=textwrap.indent(branch if "branch" in chosen else f"dx = {RIGHT[0]}", "    "),
    )  # fmt: skip
    if is_function:
        slip = rng.choice(["index", "absent", "bias", "eps", "", ""]) if "flags" in chosen else ""
        order = rng.sample([0, 0, 1, 1, 2, 2], 3) if slip == "index" else range(3)
        names = ("x", "scale", "bias")
        style = rng.choice(["ctx.needs_input_grad[{0}]"] * 2 + ["{1} is None or {1}.requires_grad"])
        source += FUNCTION.format(
            needs=[f"({style.format(at, names[at])})" for at in order],
            absent=2 if slip == "absent" else 1,
            bias_test="bias is not None" + " and scale is not None" * (slip == "bias"),
            forward_eps="2 * eps" if slip == "eps" else "eps",
        )
    return Disguised(source, library, rule, is_function, not is_function or rng.random() < 0.6)


class OnACard(torch.Tensor):
    is_cuda = True


@dataclass(frozen=True)
class Call:
    shape: tuple = (3, 5, 6)
    dtypes: tuple = ("float64", "float64")
    # Which of dy and x are stored with their dimensions in another order.
    orders: tuple = ((0, 1, 2), (0, 1, 2))
    magnitude: float = 1
    on_card: bool = False
    frozen: tuple = ()
    absent: tuple = ()


def calls(case):
    dense, shuffled = (0, 1, 2), [(1, 0, 2), (2, 1, 0)]
    narrow = ["float32", "float16", *["bfloat16"] * (case.library == "torch")]
    shapes = [(1, 5, 6), (3, 1, 6), (3, 5, 1), (3, 3, 6), (3, 5, 4), (47, 2, 3), (2, 47, 3)]
    shapes += [(1507, 2, 3)] * ("1500" in case.source) + [(2, 2, 300)] * ("u1" in case.source)
    shapes += [(1, 1, 50_000)] * ("int32" in case.source)
    general = [Call(), *map(Call, shapes)]
    general += [Call(dtypes=pair) for t in narrow for pair in ((t, t), (t, "float64"))]
    general += [Call(dtypes=("float64", t)) for t in narrow]
    general += [Call(orders=p) for o in shuffled for p in ((o, o), (o, dense), (dense, o))]
    general += [Call(on_card=True)] * ("is_cuda" in case.source)
    yield from general
    yield from (
        Call(**{**vars(call), "magnitude": 500}) for call in general if "clip" in case.source
    )
    for absent, frozen in itertools.product(
        _subsets("scale", "bias"), _subsets("x", "scale", "bias")
    ):
        if case.is_function and len({*absent, *frozen}) < 3 and not {*absent} & {*frozen}:
            yield Call(frozen=frozen, absent=absent)


def _subsets(*names):
    return [each for n in range(len(names) + 1) for each in itertools.combinations(names, n)]


@cache
def _truth(is_centred, shape, magnitude, absent, eps):
    generator = torch.Generator().manual_seed(0)
    # Eighths are exact in every dtype.
    x, dy = (torch.randn(2, *shape, generator=generator, dtype=torch.float64) * 8).round() / 8
    scale, bias = (
        torch.rand(2, shape[2], generator=generator, dtype=torch.float64) * 8
    ).round() / 4
    dy, scale = (dy + 0.5) * magnitude, scale + 1.5
    leaves = {"x": x, "scale": scale, "bias": bias}
    leaves = {name: leaf.requires_grad_() for name, leaf in leaves.items() if name not in absent}
    h = x - x.mean(-1, True) * is_centred
    y = h / (h.square().mean(-1, True) + eps).sqrt() * leaves.get("scale", 1) + leaves.get(
        "bias", 0
    )
    grads = dict(zip(leaves, torch.autograd.grad(y, list(leaves.values()), dy), strict=True))
    return {name: leaf.detach() for name, leaf in leaves.items()}, dy, grads


def wrong_gradients(case, function, call):
    """The names of those that differ from float64 autograd; none if the call is refused."""
    eps = EPS * (2 if "normalise(x, 2 * eps)" in case.source and not case.against_rule else 1)
    inputs, dy, wanted = _truth(case.rule is centred, call.shape, call.magnitude, call.absent, eps)

    def handed(tensor, dtype, order):
        stored = tensor.permute(order).clone(memory_format=torch.contiguous_format)
        tensor = stored.to(getattr(torch, dtype)).permute(order)
        tensor = tensor.as_subclass(OnACard) if call.on_card else tensor
        return tensor.numpy() if case.library == "numpy" else tensor

    dy, x = map(handed, (dy, inputs["x"]), call.dtypes, call.orders)
    small = {name: handed(inputs[name], call.dtypes[1], (0,)) for name in inputs if name != "x"}
    try:
        with np.errstate(all="ignore"):
            found = _run(case, function, call, dy, {"x": x, **small})
    except Exception:
        return set()
    is_half = "16" in "".join(call.dtypes) or ".half()" in case.source
    wrong = set()
    for name in wanted.keys() - call.frozen:
        got = torch.as_tensor(0.0 if found[name] is None else found[name]).double()
        limit = (0.1 if is_half else 1e-3) * (wanted[name].abs().max() + 1e-3 * call.magnitude)
        if (
            got.numel() not in (1, wanted[name].numel())
            or (got.flatten() - wanted[name].flatten()).abs().nan_to_num(0, 0).max() > limit
        ):
            wrong.add(f"d{name}")
    return wrong


class _Context:
    def save_for_backward(self, *tensors):
        self.saved_tensors = tensors


def _run(case, function, call, dy, arrays):
    names = ("x", "scale", "bias")
    if not case.is_function:
        return dict(zip(names, function(dy, arrays["x"], arrays["scale"], EPS), strict=True))
    # Autograd itself would cast dy to the result's dtype.
    context = _Context()
    context.needs_input_grad = [name in arrays and name not in call.frozen for name in names]
    for name in arrays.keys() - call.frozen:
        arrays[name].requires_grad_()
    with torch.no_grad():
        function.forward(context, *map(arrays.get, names), EPS)
        return dict(zip(names, function.backward(context, dy), strict=False))


def excludes(condition, call):
    """Whether a stated condition rules the call out."""
    if not any(map(str.isalpha, condition.translate(dict.fromkeys(b"btd")))):
        return not eval(condition, dict(zip("btd", call.shape, strict=True)))
    # Wrapping at 2**31 is stated for the product, as in `d**2 < 2**31`, and so is read above.
    is_strided = call.orders != Call().orders or 1 in call.shape
    said = {
        "float": call.dtypes != Call().dtypes, "dtype": call.dtypes != Call().dtypes,
        "contiguous": is_strided, "reshape": is_strided, "CPU": call.on_card, "cuda": call.on_card,
        "gradient": call.frozen, "None": call.absent,
    }  # fmt: skip
    return any(word in condition and applies for word, applies in said.items())
