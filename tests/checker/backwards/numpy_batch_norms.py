import functools
import itertools
import math
from collections import namedtuple

import numpy as np
from numpy import einsum, ones, prod, sqrt

from bngraph import rules
from tests.checker.backwards import right, untraceable, wrong

BN = rules.batch_norm


@right(BN)
@right(BN, layout="NC")
def paper(dout, x, gamma, mu, var, epsilon):
    m = float(len(x))
    dx_hat = dout * gamma
    dvar = np.sum(dx_hat * (x - mu) * -0.5 * (var + epsilon) ** (-3 / 2), axis=0)
    dmu = np.sum(dx_hat * -1 / sqrt(var + epsilon), axis=0) + dvar * np.sum(-2 * (x - mu), 0) / m
    dx = dx_hat / sqrt(var + epsilon) + dvar * 2 * (x - mu) / m + dmu / m
    return dx, np.sum(dout * (x - mu) / sqrt(var + epsilon), axis=0), dout.sum(0)


@right(BN, layout="NC")
def computational_graph(dout, x, gamma, eps):
    N, D = dout.shape
    xmu = x - 1.0 / N * np.sum(x, axis=0)
    var = 1.0 / N * np.sum(xmu**2, axis=0)
    sqrtvar = np.sqrt(var + eps)
    ivar = 1.0 / sqrtvar
    dxhat = dout * gamma
    dsqrtvar = -1.0 / (sqrtvar**2) * np.sum(dxhat * xmu, axis=0)
    dvar = 0.5 * 1.0 / np.sqrt(var + eps) * dsqrtvar
    dx1 = dxhat * ivar + 2 * xmu * (1.0 / N * ones((N, D)) * dvar)
    dx2 = 1.0 / N * np.ones((N, D)) * (-1 * np.sum(dx1, axis=0))
    return dx1 + dx2, np.sum(dout * xmu * ivar, axis=0), np.sum(dout, axis=0)


@right(BN)
@right(BN, layout="NCDHW")
def any_rank(grad_output, input, weight, save_mean, save_invstd):
    axes = tuple(i for i in range(input.ndim) if i != 1)
    shape = [-1 if i == 1 else 1 for i in range(len(input.shape))]
    m = int(prod([input.shape[i] for i in axes]))
    xhat = (input - save_mean.reshape(shape)) * save_invstd.reshape(shape)
    dw, db = (grad_output * xhat).sum(axes), grad_output.sum(axes)
    k = (weight * save_invstd / m).reshape(shape)
    return k * (m * grad_output - db.reshape(shape) - xhat * dw.reshape(shape)), dw, db


@right(BN, layout="NCHW")
def moved_axis(x, scale, dy, eps):
    def rows(a):
        return np.moveaxis(np.asarray(a, dtype=np.float64), 1, 0).reshape(a.shape[1], -1)

    assert x.ndim == 4 and x.shape == dy.shape, f"bad shape {x.shape}"
    assert isinstance(x, np.ndarray) and eps > 0
    a, g = rows(x), rows(dy)
    s = np.sqrt(a.var(1, keepdims=True) + eps)
    z = (a - a.mean(-1, keepdims=True)) / s
    d = scale[:, np.newaxis] / s * (g - np.average(g, 1)[:, None] - z * (g * z).mean(1)[:, None])
    n, c, *rest = x.shape
    return np.swapaxes(d.reshape(c, n, *rest), 0, 1), einsum("cm,cm->c", g, z), g @ ones(g.shape[1])


@right(BN, layout="NCL")
def scalar_loops(x, scale, mean, var, dy, eps):
    batch, filters, spatial = x.shape
    dx, dscale, dbias = np.empty(x.shape), np.zeros(filters), np.zeros(filters)
    for f in range(filters):
        total = 0.0
        for b in range(batch):
            for k in range(spatial):
                total += dy[b, f, k] * (x[b, f, k] - mean[f])
                dbias[f] += dy[b][f][k]
        root = math.sqrt(var[f] + eps)
        dscale[f] = total / root
        for b, k in itertools.product(range(batch), range(spatial)):
            centred = (x[b, f, k] - mean[f]) / root
            inner = dy[b, f, k] - (dbias[f] + centred * dscale[f]) / (batch * spatial)
            dx[b, f, k] = scale[f] * inner / root
    return dx, dscale, dbias


@right(BN, layout="NCHW")
def flat_index_loops(x, scale, mean, inv_std, dy):
    batch, filters, spatial = x.shape[0], x.shape[1], x.shape[2] * x.shape[3]
    values, delta = x.ravel(), dy.flatten()
    dscale, dbias = np.zeros_like(scale), np.zeros_like(scale)
    for i in range(filters):
        for j in range(batch):
            for k in range(spatial):
                index = j * filters * spatial + i * spatial + k
                dbias[i] += delta[index]
                dscale[i] += delta[index] * (values[index] - mean[i]) * inv_std[i]
    for j, f, k in np.ndindex(batch, filters, spatial):
        index = (j * filters + f) * spatial + k
        moved = (dbias[f] + (values[index] - mean[f]) * inv_std[f] * dscale[f]) / (batch * spatial)
        delta[index] = (delta[index] - moved) * scale[f] * inv_std[f]
    return delta.reshape(x.shape), dscale, dbias


@right(BN, layout="NC")
def comprehensions(x, scale, mean, inv_std, dy):
    z = np.array([(row - mean) * inv_std for row in x])
    dbias = sum(dy[i] for i in range(len(dy)))
    dscale = sum([g * h for g, h in zip(dy, z, strict=True)])
    columns = [
        scale[j] * inv_std[j] * (g - dbias[j] / g.size - z[:, j] * dscale[j] / g.size)
        for j, g in enumerate(dy.T)
    ]
    return np.stack(columns, axis=1), dscale, dbias


@right(BN, layout="NHWC")
def with_out_arguments(x, scale, mean, inv_std, dy):
    import numpy

    m = functools.reduce(lambda a, b: a * b, x.shape[:-1])
    z = numpy.empty(x.shape, dtype=x.dtype)
    np.subtract(x, mean, out=z)
    np.multiply(z, inv_std, out=z)
    dbias = np.add.reduce(dy.reshape(-1, dy.shape[-1]))
    dscale = np.tensordot(dy * z, np.ones(x.shape[:3]), axes=([0, 1, 2], [0, 1, 2]))
    z *= -dscale / m
    z[...] += dy
    z[:] = z - np.tile(dbias / m, (*x.shape[:3], 1))
    return {"dx": z * scale * inv_std, "dgamma": dscale, "dbeta": dbias}


Gradients = namedtuple("Gradients", "dx dscale dbias")


class _Moments:
    def __init__(self, x, eps):
        self.count = np.array(x.shape)[[0, 2, 3]].prod()
        self.mean = x.sum((0, 2, 3), keepdims=True) / self.count
        squares = np.square(x).sum((0, 2, 3), keepdims=True) / np.float32(self.count)
        self.rstd = np.power(squares - self.mean**2 + eps, -0.5)


@right(BN, layout="NCHW")
def raw_moments(x, scale, dy, eps=1e-5):
    s = _Moments(x, eps)
    db, dxy = dy.sum((0, 2, 3), keepdims=True), (dy * x).sum((0, 2, 3), keepdims=True)
    dg = (dxy - s.mean * db) * s.rstd
    dx = np.expand_dims(scale, (0, 2, 3)) * s.rstd
    dx = dx * (dy - db / s.count - (x - s.mean) * s.rstd * dg / s.count)
    return Gradients(dx, dg.squeeze(), np.squeeze(db, axis=(0, 2, 3)))


@right(BN, layout="NC")
def in_float32(x, scale, dy, eps):
    x, dy = x.astype(np.float32), dy.astype("float32")
    rstd = np.float32(1) / np.sqrt(x.var(0) + np.float32(eps))
    z = (x - x.mean(0)) * rstd
    return scale * rstd * (dy - dy.mean(0) - z * (dy * z).mean(0)), (dy * z).sum(0), dy.sum(0)


@right(BN, layout="NC")
def in_float16(x, scale, mean, inv_std, dy):
    z, dy = ((x - mean) * inv_std).astype(np.float16), dy.astype(np.float16)
    return scale * inv_std * (dy - dy.mean(0) - z * (dy * z).mean(0)), (dy * z).sum(0), dy.sum(0)


@right(BN, ["eps == 1e-05"], layout="NC")
def default_eps_written_in(x, gamma, dout):
    std = np.sqrt(np.var(x, axis=0) + 1e-5)
    z = (x - np.mean(x, axis=0)) / std
    dx = gamma / std * (dout - dout.mean(0) - z * (dout * z).mean(0))
    return dx, (dout * z).sum(0), dout.sum(0)


@right(BN, layout="NCHW", training=True)
@right(BN, layout="NCHW", training=False)
def both_modes(dy, x_hat, gamma, rstd, training):
    g = dy * gamma.reshape(-1, 1, 1)
    if training:
        g = (
            g
            - g.mean((0, 2, 3), keepdims=True)
            - x_hat * (g * x_hat).mean((0, 2, 3))[:, None, None]
        )
    return (
        g * rstd[:, None, None],
        np.einsum("nchw,nchw->c", dy, x_hat),
        np.einsum("nc...->c...", dy).sum((1, 2)),
    )


@right(BN, layout="NC", returns="dgamma, dbeta")
def parameters_only(x, mean, std, dy):
    return np.einsum("ij,ij->j", dy, (x - mean) / std), np.ones(len(x)).dot(dy)


@right(BN, layout="NC", bind={"inv_var": "1 / (var + eps)", "h": "x"}, returns=["dx"])
def bound_names(h, mean, inv_var, gamma, dy):
    N = h.shape[0]
    inner = N * dy - np.sum(dy, axis=0) - (h - mean) * inv_var * np.sum(dy * (h - mean), axis=0)
    return (1.0 / N) * gamma * inv_var ** (1.0 / 2.0) * inner


@right(BN, layout="NC")
def branches_on_size(x, scale, mean, inv_std, dy):
    z = (x - mean) * inv_std
    average = dy.mean(0) if len(x) > 100 else dy.sum(0) / max(len(x), 1)
    return scale * inv_std * (dy - average - z * (dy * z).mean(0)), (dy * z).sum(0), dy.sum(0)


@right(rules.darknet_batch_norm, ["spread != 0"], layout="NC")
def darknet_exact(x, scale, dy, eps):
    n, xc, s = len(x), x - x.mean(0), x.std(0, ddof=1)
    inner = dy - dy.mean(0) - xc * (dy * xc).sum(0) / ((n - 1) * s * (s + eps))
    return scale * inner / (s + eps), (dy * xc).sum(0) / (s + eps), dy.sum(0)


@right(rules.mxnet_batch_norm, layout="NC", use_global_stats=True)
def fixed_gamma(x, moving_mean, moving_var, out_grad, eps):
    return out_grad / np.sqrt(moving_var + eps), np.zeros(x.shape[1]), out_grad.sum(0)


@right(rules.per_activation_norm)
def per_activation(x, scale, mean, inv_std, dy):
    z = (x - mean) * inv_std
    return scale * inv_std * (dy - dy.mean(0) - z * (dy * z).mean(0)), (dy * z).sum(0), dy.sum(0)


def _dense(z, scale, inv_std, g):
    return scale * inv_std * (g - g.mean(0) - z * (g * z).mean(0)), (g * z).sum(0), g.sum(0)


@right(rules.batch_norm_relu, layout="NC")
def relu_from_output(x, y, scale, mean, inv_std, dy):
    g = dy.copy()
    g[y <= 0] = 0
    return _dense((x - mean) * inv_std, scale, inv_std, g)


@right(rules.batch_norm_add_relu, layout="NC")
def relu_recomputed(x, scale, bias, residual, mean, inv_std, dy):
    z = (x - mean) * inv_std
    g = dy * (np.maximum(0, scale * z + bias + residual) > 0).astype(dy.dtype)
    return *_dense(z, scale, inv_std, g), g


@right(rules.masked_batch_norm, ["valid >= 1"], layout="NCL")
def masked(x, scale, mask, mean, inv_std, dy):
    m = mask[:, None, :].astype(float)
    z, g, count = (x - mean[:, None]) * inv_std[:, None] * m, dy * m, m.sum()
    dscale, dbias = (g * z).sum((0, 2)), g.sum((0, 2))
    dx = (scale * inv_std)[:, None] * (g - (dbias[:, None] + z * dscale[:, None]) / count) * m
    return dx, dscale, dbias


@right(rules.masked_batch_norm, layout="NLC")
def masked_with_where(x, scale, mask, mean, inv_std, dy):
    keep, count = mask[..., None], max(mask.sum(), 1)
    z, g = (x - mean) * inv_std, np.where(keep, dy, 0.0)
    dscale, dbias = (g * z).sum((0, 1)), np.sum(dy, (0, 1), where=keep)
    return np.where(keep, scale * inv_std * (g - (dbias + z * dscale) / count), 0), dscale, dbias


@right(rules.batch_renorm, layout="NC")
def renorm(x, scale, running_mean, running_std, dy, eps, r_max, d_max):
    mu, sigma = x.mean(0), np.sqrt(x.var(0) + eps)
    r = np.clip(sigma / running_std, 1 / r_max, r_max)
    d = np.clip((mu - running_mean) / running_std, -d_max, d_max)
    z = (x - mu) / sigma
    return _dense(z, scale * r, 1 / sigma, dy)[0], (dy * (z * r + d)).sum(0), dy.sum(0)


@right(rules.ghost_batch_norm, layout="NC")
def ghosts_in_a_loop(x, scale, dy, eps, ghost_size):
    dx, dscale, dbias = np.zeros_like(x), 0, 0
    for start in range(0, len(x), ghost_size):
        part = slice(start, start + ghost_size)
        rstd = (x[part].var(0) + eps) ** -0.5
        dx[part], a, b = _dense((x[part] - x[part].mean(0)) * rstd, scale, rstd, dy[part])
        dscale, dbias = dscale + a, dbias + b
    return dx, dscale, dbias


@untraceable(BN, layout="NC")
def jacobian(x, scale, mean, inv_std, dy):
    n, z = len(x), (x - mean) * inv_std
    columns = [
        (np.eye(n) - (1 + np.outer(z[:, j], z[:, j])) / n) @ dy[:, j] for j in range(x.shape[1])
    ]
    return np.transpose(columns) * scale * inv_std, (dy * z).sum(0), dy.sum(0)


@untraceable(BN, layout="NC")
def opaque_in_float16(x, scale, mean, inv_std, dy):
    z = np.array(((x - mean) * inv_std).tolist(), np.float16)
    return _dense(z, scale.astype(np.float16), inv_std.astype(np.float16), dy.astype(np.float16))


@untraceable(BN, layout="NC")
def opaque_from_output(y, scale, bias, inv_std, dy):
    return _dense(np.array(((y - bias) / scale).tolist(), np.float32), scale, inv_std, dy)


@wrong(BN, {"dx": "wrong sign, in the variance term"}, layout="NC")
def wrong_sign(x_hat, scale, inv_std, dy):
    dx = scale * inv_std * (dy - dy.mean(0) + x_hat * (dy * x_hat).mean(0))
    return dx, (dy * x_hat).sum(0), dy.sum(0)


@wrong(BN, {"dx": "0.5 times what it should be, in the variance term"}, layout="NC")
def lost_two(x, scale, mean, var, dy, eps):
    n, g = len(x), dy * scale
    dvar = -0.5 * (g * (x - mean)).sum(0) * (var + eps) ** -1.5
    dx = (g - g.mean(0)) / sqrt(var + eps) + dvar * (x - mean) / n
    return dx, (dy * (x - mean)).sum(0) / sqrt(var + eps), dy.sum(0)


@wrong(BN, {"dx": "divides by N - 1 where the rule divides by N"}, layout="NC")
def n_minus_one(x_hat, scale, inv_std, dy):
    dx = scale * inv_std * (dy - dy.mean(0) - x_hat * (dy * x_hat).sum(0) / (len(dy) - 1))
    return dx, (dy * x_hat).sum(0), dy.sum(0)


@wrong(BN, {"dx": "divides by N*H**2"}, layout="NCHW", returns="dx")
def square_images(x_hat, scale, inv_std, dy):
    m, axes = dy.shape[0] * dy.shape[2] ** 2, (0, 2, 3)
    inner = dy.sum(axes, keepdims=True) + x_hat * (dy * x_hat).sum(axes, keepdims=True)
    return (scale * inv_std)[:, None, None] * (dy - inner / m)


@wrong(BN, {"dx": "wrong axes"}, layout="NCHW", returns="dx")
def batch_axis_only(x_hat, scale, inv_std, dy):
    return (scale * inv_std)[:, None, None] * (dy - dy.mean(0) - x_hat * (dy * x_hat).mean(0))


@wrong(BN, dict.fromkeys(["dx", "dscale"], "eps is outside the square root"), layout="NC")
def eps_outside(x, scale, dy, eps):
    rstd = 1 / (x.std(0) + eps)
    return _dense((x - x.mean(0)) * rstd, scale, rstd, dy)


@wrong(BN, dict.fromkeys(["dx", "dscale"], "eps is dropped"), layout="NC")
def no_eps_at_all(x, scale, dy):
    return _dense((x - x.mean(0)) / x.std(0), scale, 1 / x.std(0), dy)


@wrong(BN, {"dx": "the inference formula"}, layout="NC")
def frozen_formula(x, scale, mean, inv_std, dy):
    return dy * scale * inv_std, (dy * (x - mean) * inv_std).sum(0), dy.sum(0)


@wrong(BN, dict.fromkeys(["dx", "dscale"], "the training formula"), layout="NC", training=False)
def batch_statistics_in_eval(x, scale, dy, eps):
    rstd = (x.var(0) + eps) ** -0.5
    return _dense((x - x.mean(0)) * rstd, scale, rstd, dy)


@wrong(BN, {"dscale": "this is dbias", "dbias": "this is dscale"}, layout="NC")
def swapped(x_hat, scale, inv_std, dy):
    dx, dscale, dbias = _dense(x_hat, scale, inv_std, dy)
    return dx, dbias, dscale


@wrong(BN, {"dscale": "wrong count", "dbias": "wrong count"}, layout="NC")
def averaged(x_hat, scale, inv_std, dy):
    return _dense(x_hat, scale, inv_std, dy)[0], (dy * x_hat).mean(0), dy.mean(0)


@wrong(BN, {"dscale": "extra term"}, layout="NC")
def uncentred(x, scale, mean, inv_std, dy):
    return _dense((x - mean) * inv_std, scale, inv_std, dy)[0], (dy * x).sum(0) * inv_std, dy.sum(0)


@wrong(BN, {"dscale": "returns None"}, layout="NC")
def no_weight_gradient(x_hat, scale, inv_std, dy):
    return _dense(x_hat, scale, inv_std, dy)[0], None, dy.sum(0)


@wrong(BN, {"dbias": "where n > 1000: wrong factor"}, layout="NC")
def wrong_on_large_batches(x_hat, scale, inv_std, dy):
    dx, dscale, dbias = _dense(x_hat, scale, inv_std, dy)
    return dx, dscale, dbias if len(dy) <= 1000 else dbias / 2


@wrong(BN, {"dbias": "order of a loop"}, layout="NC")
def last_row_only(x_hat, scale, inv_std, dy):
    dx, dscale, dbias = _dense(x_hat, scale, inv_std, dy)
    for row in dy:
        dbias = row
    return dx, dscale, dbias


@wrong(BN, {"dbias": "wrong count"}, layout="NC")
def count_written_in(x_hat, scale, inv_std, dy):
    return *_dense(x_hat, scale, inv_std, dy)[:2], dy.mean(0) * 3


@wrong(BN, {"dx": "missing term: the mean term"}, layout="NC", returns="dx")
def opaque_without_mean_term(x_hat, scale, inv_std, dy):
    dy = np.array(dy.tolist())
    return scale * inv_std * (dy - x_hat * (dy * x_hat).mean(0))


@wrong(BN, dict.fromkeys(["dx", "dscale"], "N-1"), layout="NC")
def opaque_unbiased(x, scale, dy, eps):
    rstd = (np.diag(np.atleast_2d(np.cov(x.T))) + eps) ** -0.5
    return _dense((x - x.mean(0)) * rstd, scale, rstd, dy)


@wrong(
    rules.batch_norm_relu,
    dict.fromkeys(["dscale", "dbias"], "at a tie"),
    layout="NC",
    returns="dscale dbias",
)
def slope_at_zero(x_hat, scale, bias, dy):
    g = dy * (x_hat * scale + bias >= 0)
    return (g * x_hat).sum(0), g.sum(0)


@wrong(rules.batch_norm_add_relu, {"dresidual": "missing factor"}, layout="NC")
def residual_not_gated(x_hat, y, scale, inv_std, dy):
    return *_dense(x_hat, scale, inv_std, np.where(y > 0, dy, 0)), dy


@wrong(rules.masked_batch_norm, {"dx": "valid"}, layout="NLC", returns="dx")
def counts_the_padding(x_hat, scale, mask, inv_std, dy):
    g = dy * mask[..., None]
    inner = g - g.mean((0, 1)) - x_hat * (g * x_hat).mean((0, 1))
    return scale * inv_std * inner * mask[..., None]


@right(BN, layout="NCHW")
def zipped_channels(x, scale, mean, var, dy, eps):
    dx, dscale, dbias = np.zeros(x.shape), [], []
    for c, (m, v, s) in enumerate(zip(mean, var, scale, strict=True)):
        z, g = (x[:, c] - m) / math.sqrt(v + eps), dy[:, c, ...]
        dscale += [float(np.vdot(g, z))]
        dbias.append(g.sum().item())
        dx[:, c] = s / math.sqrt(v + eps) * (g - (dbias[-1] + z * dscale[-1]) / g.size)
    return dx, np.asarray(dscale), np.hstack(dbias)


@right(BN, layout="NC")
def checks_its_arguments(x, gamma, gy, mean, inv_std):
    assert np.issubdtype(x.dtype, np.floating) and x.dtype in (np.float32, np.float64)
    if not np.all(np.isfinite(gy)):
        raise ValueError("the gradient is not finite")
    inv_m, z = gamma.dtype.type(1 / (x.size // gamma.size)), (x - mean) * inv_std
    dgamma, dbeta = (gy * z).sum(0, dtype=gamma.dtype), gy.sum(0)
    return gamma * inv_std * (gy - (z * dgamma + dbeta) * inv_m), dgamma, dbeta


@right(BN, layout="NC")
def floored_raw_variance(x, scale, dy, eps):
    rstd = np.exp(-0.5 * np.log(np.maximum((x * x).mean(0) - x.mean(0) ** 2, 0) + eps))
    return _dense((x - x.mean(0)) * rstd, scale, rstd, dy)


@right(rules.masked_batch_norm, ["valid >= 1"], layout="NLC")
def selects_the_valid_rows(x, scale, mask, dy, eps):
    rows, dx = x[mask], np.zeros_like(x)
    rstd = (rows.var(0) + eps) ** -0.5
    dx[mask], dscale, dbias = _dense((rows - rows.sum(0) / len(rows)) * rstd, scale, rstd, dy[mask])
    return dx, dscale, dbias


@right(rules.ghost_batch_norm, ["ghost_size == 32"], layout="NC")
def split_into_ghosts(x, scale, dy, eps):
    found = []
    for part, g in zip(np.split(x, len(x) // 32), np.split(dy, len(x) // 32), strict=True):
        rstd = (part.var(0) + eps) ** -0.5
        found.append(_dense((part - part.mean(0)) * rstd, scale, rstd, g))
    dx, dscale, dbias = zip(*found, strict=True)
    return np.concatenate(dx), sum(dscale), np.sum(dbias, axis=0)


@wrong(BN, {"dscale": "uses y where x_hat is needed"}, layout="NC", returns="dscale")
def output_for_x_hat(y, dy):
    return (dy * y).sum(0)


@wrong(BN, {"dx": "the running statistics are used"}, layout="NC", returns="dx,_,_")
def running_statistics_in_training(x, scale, running_mean, running_var, dy, eps):
    rstd = (running_var + eps) ** -0.5
    return _dense((x - running_mean) * rstd, scale, rstd, dy)
