import numpy as np

from bngraph import rules
from tests.checker.backwards import right, untraceable, wrong

DENSE = {"x": "n d", "gamma": "d", "beta": "d"}


def course_forward(x, gamma, beta, bn_param):
    mode, eps, momentum = bn_param["mode"], bn_param.get("eps", 1e-5), bn_param.get("momentum", 0.9)
    _, D = x.shape
    running_mean = bn_param.get("running_mean", np.zeros(D, dtype=x.dtype))
    if mode != "train":
        raise ValueError(f"invalid mode {mode}")
    mu, var = x.mean(axis=0), x.var(axis=0)
    std = np.sqrt(var + eps)
    xhat = (x - mu) / std
    bn_param["running_mean"] = momentum * running_mean + (1 - momentum) * mu
    return gamma * xhat + beta, {"xhat": xhat, "std": std, "gamma": gamma}


@right(forward=course_forward, inputs=DENSE, bn_param={"mode": "train"})
def course_backward(dout, cache):
    z, g = cache["xhat"], dout * cache["gamma"]
    return (g - g.mean(0) - z * (g * z).mean(0)) / cache["std"], (dout * z).sum(0), dout.sum(0)


def layer_forward(x, gamma, beta, eps=1e-5):
    mu = x.mean(-1, keepdims=True)
    var = np.mean((x - mu) ** 2, -1, keepdims=True)
    xhat = (x - mu) / np.sqrt(var + eps)
    return gamma * xhat + beta, (xhat, gamma, var, eps)


def _layer_gradients(dout, z, gamma, std):
    g = dout * gamma
    dx = (g - g.mean(-1, keepdims=True) - z * (g * z).mean(-1, keepdims=True)) / std
    return dx, (dout * z).reshape(-1, z.shape[-1]).sum(0), dout.reshape(-1, z.shape[-1]).sum(0)


@right(forward=layer_forward, inputs={**DENSE, "x": "... d"})
@right(rules.layer_norm, forward=layer_forward)
def layer_backward(cache, grad_output):
    z, gamma, var, eps = cache
    return _layer_gradients(grad_output, z, gamma, np.sqrt(var + eps))


@wrong(None, {"dx": "eps is hard-coded"}, forward=layer_forward, inputs=DENSE)
def forgets_its_eps(dout, cache):
    z, gamma, var, _ = cache
    return _layer_gradients(dout, z, gamma, np.sqrt(var + 1e-5))


@wrong(
    None, {"dx": "missing term: the mean term"}, forward=layer_forward, inputs=DENSE, returns="dx"
)
def forgets_the_mean(dout, cache):
    z, gamma, var, eps = cache
    g = dout * gamma
    return (g - z * (g * z).mean(-1, keepdims=True)) / np.sqrt(var + eps)


def group_forward(x, gamma, beta, G, eps=1e-5):
    N, C, H, W = x.shape
    parts = x.reshape(N, G, C // G, H, W)
    std = np.sqrt(parts.var((2, 3, 4), keepdims=True) + eps)
    z = (parts - parts.mean((2, 3, 4), keepdims=True)) / std
    return z.reshape(x.shape) * gamma + beta, (z, std, gamma)


@right(forward=group_forward, inputs={"x": "n c h w", "gamma": "1 c 1 1", "beta": "1 c 1 1"}, G=2)
def group_backward(dout, cache):
    z, std, gamma = cache
    g, axes = (dout * gamma).reshape(z.shape), (2, 3, 4)
    dx = (g - g.mean(axes, keepdims=True) - z * (g * z).mean(axes, keepdims=True)) / std
    dgamma = (dout * z.reshape(dout.shape)).sum((0, 2, 3), keepdims=True)
    return dx.reshape(dout.shape), dgamma, dout.sum((0, 2, 3), keepdims=True)


def affine_relu(x, w, b):
    a = x.dot(w) + b
    return np.maximum(0, a), (x, w, a)


@right(None, ["a != 0"], forward=affine_relu, inputs={"x": "n d", "w": "d m", "b": "m"})
def affine_relu_backward(dout, cache):
    x, w, a = cache
    da = dout * (a > 0)
    return da @ w.T, x.T @ da, da.sum(axis=0)


def gelu(x):
    return 0.5 * x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))), x


@right(forward=gelu, inputs={"x": "n"})
def gelu_backward(dout, x):
    c = np.sqrt(2 / np.pi)
    t = np.tanh(c * (x + 0.044715 * x**3))
    return dout * (0.5 * (1 + t) + 0.5 * x * (1 - t**2) * c * (1 + 3 * 0.044715 * x**2))


def swish(x, beta=1.5):
    s = 1 / (1 + np.exp(-beta * x))
    return x * s, (x, s, beta)


@right(forward=swish, inputs={"x": "n d"})
def swish_backward(dout, x, s, beta):
    return dout * (s + beta * x * s * (1 - s))


@wrong(None, {"dx": "beta"}, forward=swish, inputs={"x": "n d"})
def swish_without_beta(dout, cache):
    x, s, _ = cache
    return dout * (s + x * s * (1 - s))


def log_softmax(x):
    shifted = x - x.max(axis=1, keepdims=True)
    out = shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    return out, out


@right(forward=log_softmax, inputs={"x": "n d"})
def log_softmax_backward(dout, cache):
    return dout - np.exp(cache) * dout.sum(axis=1, keepdims=True)


def scale_norm(x, g, eps=1e-5):
    norm = np.linalg.norm(x, axis=-1, keepdims=True)
    return g * x / (norm + eps), (x, g, norm, eps)


@right(None, ["norm != 0"], forward=scale_norm, inputs={"x": "n d", "g": ""})
def scale_norm_backward(dout, cache):
    x, g, norm, eps = cache
    overlap = (dout * x).sum(-1, keepdims=True)
    dx = g * (dout / (norm + eps) - x * overlap / (norm * (norm + eps) ** 2))
    return dx, (overlap / (norm + eps)).sum()


def squared_error(x, target):
    return np.mean((x - target) ** 2), x - target


@right(forward=squared_error, inputs={"x": "n d", "target": "state: n d"})
def squared_error_backward(dout, cache):
    return 2 * dout * cache / cache.size


def running_total(x):
    return np.cumsum(np.sin(x), axis=1), x


@untraceable(forward=running_total, inputs={"x": "n d"})
def running_total_backward(dout, cache):
    return np.cumsum(dout[:, ::-1], axis=1)[:, ::-1] * np.cos(cache)


@wrong(None, {"dx": "off by"}, forward=running_total, inputs={"x": "n d"})
def running_total_forwards(dout, cache):
    return np.cumsum(dout, axis=1) * np.cos(cache)


@right(inputs={"x": "n d"})
class Centring:
    def forward(self, x):
        self.count = len(x)
        return x - x.mean(0)

    def backward(self, dout):
        return dout - dout.sum(0) / self.count


def returns_its_statistics(x, g):
    mean = x.mean(-1)
    rstd = (np.maximum(0, (x * x).mean(-1) - mean**2) + 1e-5) ** -0.5
    return (x - mean[:, None]) * rstd[:, None] * g, mean, rstd


@right(forward=returns_its_statistics, inputs={"x": "n d", "g": "d"})
def takes_inputs_and_statistics(dy, x, g, mean, rstd):
    return _layer_gradients(dy, (x - mean[:, None]) * rstd[:, None], g, 1 / rstd[:, None])[:2]


def gain(x, g):
    return g * x, (x, g)


@right(forward=gain, inputs={"x": "n d", "g": "d"})
def upstream_named_dy(dy, cache):
    return dy * cache[1], (dy * cache[0]).sum(0)


@right(forward=gain, inputs={"x": "n d", "g": "d"})
def upstream_named_like_an_input(res, g):
    return g * res[1], (g * res[0]).sum(0)
