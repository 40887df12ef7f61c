"""Plain PyTorch forwards of the shipped rules, and sample calls. None of it uses bngraph.

A forward takes the rule's own arguments, channel first, and returns its outputs and its new state.
Derivatives come from float64 autograd of these composite forwards.
"""

import inspect
import itertools
from dataclasses import dataclass, field, replace

import numpy as np
import torch


def _per_channel(vector, x):
    return vector.reshape(-1, *[1] * (x.ndim - 2))


def _moments(x, dims):
    if not dims:
        return x, x * 0
    mean = x.mean(dims, keepdim=True)
    return mean, ((x - mean) ** 2).mean(dims, keepdim=True)


def _standardized(x, dims, eps):
    mean, var = _moments(x, dims)
    return (x - mean) / torch.sqrt(var + eps)


def _channel_moments(x):
    mean, var = _moments(x, (0, *range(2, x.ndim)))
    return mean.flatten(), var.flatten(), x.numel() // x.shape[1]


def _affine(x, mean, std, scale, bias):
    mean, std, scale, bias = (_per_channel(each, x) for each in (mean, std, scale, bias))
    return (x - mean) / std * scale + bias


def _moved(running_mean, running_var, mean, var, weight):
    return {
        "running_mean": (1 - weight) * running_mean + weight * mean,
        "running_var": (1 - weight) * running_var + weight * var,
    }


def batch_norm(x, scale, bias, running_mean, running_var, *, training=True, eps=1e-5, momentum=0.1):
    if not training:
        return _affine(x, running_mean, torch.sqrt(running_var + eps), scale, bias), {}
    mean, var, n = _channel_moments(x)
    state = _moved(running_mean, running_var, mean, var * n / (n - 1), momentum)
    return _affine(x, mean, torch.sqrt(var + eps), scale, bias), state


def paddle_batch_norm(
    x, scale, bias, running_mean, running_var, *,
    is_test=False, use_global_stats=False, trainable_statistics=False, eps=1e-5, momentum=0.9,
):  # fmt: skip
    if use_global_stats or (is_test and not trainable_statistics):
        return batch_norm(x, scale, bias, running_mean, running_var, training=False, eps=eps)
    mean, var, _ = _channel_moments(x)
    state = _moved(running_mean, running_var, mean, var, 1 - momentum)
    return _affine(x, mean, torch.sqrt(var + eps), scale, bias), state


def mxnet_batch_norm(
    x, scale, bias, running_mean, running_var, *,
    is_train=True, use_global_stats=False, fix_gamma=True, eps=1e-3, momentum=0.9,
):  # fmt: skip
    gamma = torch.ones_like(scale) if fix_gamma else scale
    frozen = use_global_stats or not is_train
    return paddle_batch_norm(
        x, gamma, bias, running_mean, running_var, is_test=frozen, eps=eps, momentum=momentum
    )


def darknet_batch_norm(
    x, scale, bias, running_mean, running_var, *, train=True, eps=1e-6, momentum=0.99
):
    if not train:
        return _affine(x, running_mean, torch.sqrt(running_var) + eps, scale, bias), {}
    mean, var, n = _channel_moments(x)
    var = var * n / (n - 1)
    # A constant channel has a derivative, though the root alone has none there.
    std = torch.where(var > 0, torch.sqrt(torch.where(var > 0, var, 1)), 0)
    state = _moved(running_mean, running_var, mean, var, 1 - momentum)
    return _affine(x, mean, std + eps, scale, bias), state


def per_activation_norm(
    x, scale, bias, running_mean, running_var, *, training=True, eps=1e-5, momentum=0.1
):
    vectors = (each.flatten() for each in (scale, bias, running_mean, running_var))
    y, state = batch_norm(x.flatten(1), *vectors, training=training, eps=eps, momentum=momentum)
    return y.reshape(x.shape), {name: new.reshape(scale.shape) for name, new in state.items()}


def layer_norm(x, scale, bias, *, eps=1e-5):
    return _standardized(x, tuple(range(-scale.ndim, 0)), eps) * scale + bias, {}


def rms_norm(x, scale, *, eps=1e-5):
    mean_square = (x * x).mean(tuple(range(-scale.ndim, 0)), keepdim=True)
    return x / torch.sqrt(mean_square + eps) * scale, {}


def group_norm(x, scale, bias, *, groups=32, eps=1e-5):
    x_hat = _standardized(x.reshape(len(x), groups, -1), (2,), eps).reshape(x.shape)
    return x_hat * _per_channel(scale, x) + _per_channel(bias, x), {}


def instance_norm(x, scale, bias, *, eps=1e-5):
    return group_norm(x, scale, bias, groups=x.shape[1], eps=eps)


def batch_norm_relu(x, scale, bias, running_mean, running_var, *, training=True, **floats):
    y, state = batch_norm(x, scale, bias, running_mean, running_var, training=training, **floats)
    return torch.relu(y), state


def batch_norm_add_relu(
    x, scale, bias, running_mean, running_var, residual, *, training=True, **floats
):
    y, state = batch_norm(x, scale, bias, running_mean, running_var, training=training, **floats)
    return torch.relu(y + residual), state


def add_rms_norm(x, scale, residual, *, eps=1e-5):
    total = x + residual
    return (rms_norm(total, scale, eps=eps)[0], total), {}


def ghost_batch_norm(
    x, scale, bias, running_mean, running_var, *, training=True, ghost_size=32, **floats
):
    ys, states = zip(
        *(
            batch_norm(chunk, scale, bias, running_mean, running_var, training=training, **floats)
            for chunk in x.split(ghost_size)
        ),
        strict=True,
    )
    return torch.cat(ys), {name: sum(each[name] for each in states) / len(ys) for name in states[0]}


def masked_batch_norm(x, scale, bias, running_mean, running_var, mask, *, training=True, **floats):
    """Batch norm of the valid positions gathered into rows. It needs at least two."""
    rows = x.movedim(1, -1)
    y, state = batch_norm(
        rows[mask], scale, bias, running_mean, running_var, training=training, **floats
    )
    return torch.zeros_like(rows).index_put((mask,), y).movedim(-1, 1), state


def batch_renorm(
    x, scale, bias, running_mean, running_std, *,
    training=True, eps=1e-5, momentum=0.01, r_max=3.0, d_max=5.0,
):  # fmt: skip
    if not training:
        return _affine(x, running_mean, running_std, scale, bias), {}
    mean, var, _ = _channel_moments(x)
    std = torch.sqrt(var + eps)
    r = (std / running_std).clamp(1 / r_max, r_max).detach()
    d = ((mean - running_mean) / running_std).clamp(-d_max, d_max).detach()
    state = {
        "running_mean": running_mean + momentum * (mean - running_mean),
        "running_std": running_std + momentum * (std - running_std),
    }
    return _affine(x, mean, std, r * scale, d * scale + bias), state


def adaptive_layer_norm(x, scale, bias, *, eps=1e-5):
    x_hat = _standardized(x, tuple(range(1 - scale.ndim, 0)), eps)
    shape = (len(x), *[1] * (x.ndim - scale.ndim), *scale.shape[1:])
    return x_hat * scale.reshape(shape) + bias.reshape(shape), {}


def weight_standardization(x, *, eps=1e-5):
    return _standardized(x, tuple(range(1, x.ndim)), eps), {}


def softmax(x):
    weight = torch.exp(x - x.amax(-1, keepdim=True).detach())
    return weight / weight.sum(-1, keepdim=True), {}


FORWARDS = {
    forward.__name__: forward
    for forward in (
        adaptive_layer_norm, add_rms_norm, batch_norm, batch_norm_add_relu, batch_norm_relu,
        batch_renorm, darknet_batch_norm, ghost_batch_norm, group_norm, instance_norm, layer_norm,
        masked_batch_norm, mxnet_batch_norm, paddle_batch_norm, per_activation_norm, rms_norm,
        softmax, weight_standardization,
    )
}  # fmt: skip


def _parameters(rule):
    return inspect.signature(FORWARDS[rule]).parameters.values()


def modes(rule):
    """Every setting of a rule's switches."""
    switches = [each.name for each in _parameters(rule) if isinstance(each.default, bool)]
    settings = itertools.product([True, False], repeat=len(switches))
    return [dict(zip(switches, setting, strict=True)) for setting in settings]


def mode_id(rule, switches):
    return "-".join([rule, *(f"{name}={value}" for name, value in switches.items())])


# The shipped rules that `sample` makes cases for. The others are in `tests/graph/layers.py`.
NORMS = list(FORWARDS)
MODES = [(rule, switches) for rule in FORWARDS for switches in modes(rule)]
MODE_IDS = [mode_id(*mode) for mode in MODES]


@dataclass(frozen=True)
class Case:
    """One call: `bg.compile(rule, **options).forward(*inputs.values(), **floats)`."""

    rule: str
    inputs: dict
    cotangents: tuple
    switches: dict = field(default_factory=dict)
    sizes: dict = field(default_factory=dict)
    floats: dict = field(default_factory=dict)

    @property
    def options(self):
        return self.switches | self.sizes

    @property
    def dy(self):
        """As `backward` takes it: a tuple only for a rule with several outputs."""
        return self.cotangents if len(self.cotangents) > 1 else self.cotangents[0]

    @property
    def differentiable(self):
        return [name for name in self.inputs if name != "mask" and not name.startswith("running")]

    def with_inputs(self, **inputs):
        return replace(self, inputs=self.inputs | inputs)

    def forward(self, **tensors):
        outputs, state = FORWARDS[self.rule](**tensors, **self.options, **self.floats)
        return (outputs if isinstance(outputs, tuple) else (outputs,)), state


def sample(rule, switches=None, *, shape=(6, 4, 3, 5), seed=0, trailing=1, **sizes):
    """Random float64 arrays and a large eps. `trailing` counts the axes of a layer norm's scale."""
    rng = np.random.default_rng(seed)
    parameter_shape = {
        "per_activation_norm": shape[1:],
        "adaptive_layer_norm": (shape[0], *shape[-trailing:]),
        **dict.fromkeys(["layer_norm", "rms_norm", "add_rms_norm"], shape[-trailing:]),
    }.get(rule, shape[1:2])
    arrays = {
        "x": rng.normal(0.5, 2, shape),
        "residual": rng.normal(size=shape),
        "mask": rng.random((shape[0], *shape[2:])) < 0.7,
        **{name: rng.normal(size=parameter_shape) for name in ("scale", "bias", "running_mean")},
        **{name: rng.uniform(0.5, 2, parameter_shape) for name in ("running_var", "running_std")},
    }
    arrays["mask"].reshape(-1)[:2] = True
    inputs = {each.name: arrays[each.name] for each in _parameters(rule) if each.name in arrays}
    floats = {} if rule == "softmax" else {"eps": 0.3}
    if "running_mean" in inputs:
        floats["momentum"] = 0.25
    if rule == "batch_renorm":
        floats |= {"r_max": 1.6, "d_max": 0.7}
    if rule == "group_norm":
        sizes.setdefault("groups", 2 if shape[1] % 2 == 0 else 1)
    if rule == "ghost_batch_norm":
        sizes.setdefault("ghost_size", shape[0] // 2 if shape[0] % 2 == 0 else shape[0])
    cotangents = tuple(rng.normal(size=shape) for _ in range(2 if rule == "add_rms_norm" else 1))
    return Case(rule, inputs, cotangents, dict(switches or {}), sizes, floats)


@dataclass(frozen=True)
class Expected:
    """`state` holds every state input as it should be after the forward."""

    outputs: tuple
    state: dict
    grads: dict


def _tensor(array, requires_grad=False):
    array = np.array(array, None if array.dtype == bool else np.float64, order="C")
    return torch.from_numpy(array).requires_grad_(requires_grad)


def _leaves(case):
    tensors = {name: _tensor(a, name in case.differentiable) for name, a in case.inputs.items()}
    return tensors, {name: tensors[name] for name in case.differentiable}


def _pull_back(outputs, cotangents, wrt):
    pairs = zip(outputs, cotangents, strict=True)
    total = sum((output * cotangent).sum() for output, cotangent in pairs)
    if not total.requires_grad:
        return {name: torch.zeros_like(leaf) for name, leaf in wrt.items()}
    grads = torch.autograd.grad(total, [*wrt.values()], create_graph=True, materialize_grads=True)
    return dict(zip(wrt, grads, strict=True))


def _arrays(tensors):
    return {name: tensor.detach().numpy() for name, tensor in tensors.items()}


def expected(case):
    """Outputs, state and every gradient in float64, from inputs of any float dtype."""
    tensors, wrt = _leaves(case)
    outputs, state = case.forward(**tensors)
    old_state = {name: tensor for name, tensor in tensors.items() if name.startswith("running")}
    grads = _pull_back(outputs, map(_tensor, case.cotangents), wrt)
    return Expected(
        tuple(y.detach().numpy() for y in outputs), _arrays(old_state | state), _arrays(grads)
    )


def sample_tangents(case, seed=1):
    rng = np.random.default_rng(seed)
    return {name: rng.normal(size=case.inputs[name].shape) for name in case.differentiable}


def expected_second_order(case, tangents):
    """The gradient of <tangents, gradients>: by input name, and a tuple by cotangent.

    The backward is linear in its cotangents, so that tuple is also the JVP along `tangents`.
    """
    tensors, wrt = _leaves(case)
    cotangents = {i: _tensor(dy, requires_grad=True) for i, dy in enumerate(case.cotangents)}
    grads = _pull_back(case.forward(**tensors)[0], cotangents.values(), wrt)
    directions = [_tensor(tangents[name]) for name in grads]
    second = _arrays(_pull_back(grads.values(), directions, wrt | cotangents))
    return {name: second[name] for name in wrt}, tuple(second[i] for i in cotangents)


def error(found, wanted):
    """The largest difference, relative to the largest wanted value, or absolute if that is 0."""
    found, wanted = np.asarray(found, np.float64), np.asarray(wanted, np.float64)
    assert found.shape == wanted.shape, (found.shape, wanted.shape)
    difference = np.abs(found - wanted).max(initial=0)
    return np.inf if np.isnan(difference) else difference / (np.abs(wanted).max(initial=0) or 1)
