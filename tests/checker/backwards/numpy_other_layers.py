import math

import numpy as np

from bngraph import rules
from tests.checker.backwards import right, untraceable, wrong

LN, GN = rules.layer_norm, rules.group_norm


def _normalised(g, z, axes):
    return g - g.mean(axes, keepdims=True) - z * (g * z).mean(axes, keepdims=True)


@right(LN)
def layer_norm_2d(dout, x, gamma, eps):
    x, g = x.T, (dout * gamma).T
    std = np.sqrt(x.var(axis=0) + eps)
    z = (x - x.mean(axis=0)) / std
    return (_normalised(g, z, 0) / std).T, (dout * z.T).sum(axis=0), dout.sum(axis=0)


@right(LN)
def layer_norm_with_kept_statistics(dout, x, w, mean, rstd):
    norm = (x - mean) * rstd
    return _normalised(dout * w, norm, -1) * rstd, (dout * norm).sum((0, 1)), dout.sum((0, 1))


@right(LN)
def layer_norm_with_flat_statistics(dy, x, weight, mean, rstd):
    rows, g = x.reshape(-1, x.shape[-1]), dy.reshape(-1, x.shape[-1])
    z = (rows - mean[:, None]) * rstd[:, None]
    return (
        (_normalised(g * weight, z, 1) * rstd[:, None]).reshape(x.shape),
        (g * z).sum(0),
        g.sum(0),
    )


@right(LN)
def layer_norm_over_three_axes(dy, x, gamma, eps):
    rstd = 1 / np.sqrt(x.var((1, 2, 3), keepdims=True) + eps)
    z = (x - x.mean((1, 2, 3), keepdims=True)) * rstd
    return _normalised(dy * gamma, z, (1, 2, 3)) * rstd, (dy * z).sum(0), dy.sum(0)


@right(LN)
def layer_norm_like_c(dout, inp, weight, mean, rstd):
    B, T, C = inp.shape
    dinp, dweight, dbias = np.zeros((B, T, C)), np.zeros(C), np.zeros(C)
    for b in range(B):
        for t in range(T):
            dout_bt, inp_bt, dinp_bt = dout[b, t], inp[b, t], dinp[b, t]
            dnorm_mean = dnorm_norm_mean = 0.0
            for i in range(C):
                norm = (inp_bt[i] - mean[b, t]) * rstd[b, t]
                dnorm_mean += weight[i] * dout_bt[i]
                dnorm_norm_mean = dnorm_norm_mean + weight[i] * dout_bt[i] * norm
            dnorm_mean /= C
            dnorm_norm_mean /= C
            for i in range(C):
                norm = (inp_bt[i] - mean[b, t]) * rstd[b, t]
                dbias[i] += dout_bt[i]
                dweight[i] += norm * dout_bt[i]
                dval = weight[i] * dout_bt[i]
                dval -= dnorm_mean
                dval -= norm * dnorm_norm_mean
                dinp_bt[i] += dval * rstd[b, t]
    return dinp, dweight, dbias


@right(rules.rms_norm)
def rms_by_norm(x, g, grad_out, eps):
    d = x.shape[-1]
    rms = np.sqrt((np.linalg.norm(x, axis=-1, keepdims=True) / math.sqrt(d)) ** 2 + eps)
    dx = g * grad_out / rms - x * np.einsum("...i,...i->...", x, g * grad_out)[..., None] / (
        d * rms**3
    )
    return dx, (grad_out * x / rms).reshape(-1, d).sum(0)


@right(rules.add_rms_norm)
def fused_residual(total, weight, rstd, dy, dtotal):
    z, g = total * rstd[..., None], dy * weight
    dx = (g - z * (g * z).mean(-1, keepdims=True)) * rstd[..., None] + dtotal
    return dx, (dy * z).sum(tuple(range(dy.ndim - 1))), dx


@right(rules.adaptive_layer_norm)
def modulated(x_hat, scale, inv_std, dy):
    return (
        _normalised(dy * scale[:, None], x_hat, -1) * inv_std[..., None],
        (dy * x_hat).sum(1),
        dy.sum(1),
    )


@right(GN)
@right(GN, groups=2, layout="NCHW")
def group_norm_reshaped(dout, x, gamma, G, eps):
    N, C, H, W = x.shape
    assert C % G == 0
    rows = x.reshape(N * G, C // G * H * W)
    rstd = 1 / np.sqrt(rows.var(1, keepdims=True) + eps)
    z = (rows - rows.mean(1, keepdims=True)) * rstd
    g = (dout * gamma.reshape(1, C, 1, 1)).reshape(N * G, -1)
    dx = (_normalised(g, z, 1) * rstd).reshape(x.shape)
    return dx, (dout * z.reshape(N, C, H, W)).sum((0, 2, 3)), dout.sum((0, 2, 3))


@right(GN, ["groups == 2"], groups=2, layout="NCL")
def two_groups_written_in(dy, x, scale, mean, inv_std):
    n, c, length = x.shape
    z = (x.reshape(n, 2, c // 2, length) - mean[..., None, None]) * inv_std[..., None, None]
    dx = _normalised((dy * scale[:, None]).reshape(z.shape), z, (2, 3)) * inv_std[..., None, None]
    return dx.reshape(x.shape), (dy * z.reshape(x.shape)).sum((0, 2)), dy.sum((0, 2))


@right(GN, layout="NHWC")
def group_norm_by_repeating(dy, x, scale, mean, inv_std):
    n, groups = mean.shape
    size = int(x.shape[-1] / groups)

    def spread(a):
        return np.repeat(a, size, axis=1)[:, None, None, :]

    def average(a):
        return spread(a.mean((1, 2)).reshape(n, groups, size).mean(-1))

    z, g = (x - spread(mean)) * spread(inv_std), dy * scale
    dx = spread(inv_std) * (g - average(g) - z * average(g * z))
    return dx, (dy * z).sum((0, 1, 2)), dy.sum((0, 1, 2))


@right(GN, layout="NCHW")
def group_norm_in_a_loop(dy, x, scale, num_groups, eps):
    size, parts, dscale = x.shape[1] // num_groups, [], np.zeros(x.shape[1])
    for group in range(num_groups):
        own = slice(group * size, (group + 1) * size)
        rstd = (x[:, own].var((1, 2, 3), keepdims=True) + eps) ** -0.5
        z = (x[:, own] - x[:, own].mean((1, 2, 3), keepdims=True)) * rstd
        parts.append(_normalised(dy[:, own] * scale[own, None, None], z, (1, 2, 3)) * rstd)
        dscale[own] = (dy[:, own] * z).sum((0, 2, 3))
    return np.concatenate(parts, axis=1), dscale, dy.sum((0, 2, 3))


@right(rules.instance_norm)
def instance_norm_as_batch_norm(dy, x, scale, eps):
    n, c = x.shape[:2]
    rows, g = x.reshape(n * c, -1), dy.reshape(n * c, -1)
    rstd = (rows.var(1, keepdims=True) + eps) ** -0.5
    z = (rows - rows.mean(1, keepdims=True)) * rstd
    dx = _normalised(g, z, 1) * rstd * np.tile(scale, n)[:, None]
    return dx.reshape(x.shape), (g * z).sum(1).reshape(n, c).sum(0), g.reshape(n, c, -1).sum((0, 2))


@right(rules.weight_standardization)
def standardised_weights(y, inv_std, dy):
    return _normalised(dy, y, (1, 2, 3)) * inv_std.reshape(-1, 1, 1, 1)


@right(rules.softmax)
def softmax_from_output(y, dy):
    return y * (dy - (dy * y).sum(-1, keepdims=True))


@right(rules.softmax, ["the rank is 2"])
def softmax_of_rows(x, dout):
    e = np.exp(x - np.max(x, axis=1, keepdims=True))
    p = e / e.sum(axis=1, keepdims=True)
    return p * dout - p * np.sum(p * dout, axis=1, keepdims=True)


@right(rules.softmax)
def softmax_unshifted(x, dy):
    p = np.exp(x - np.log(np.exp(x).sum(-1, keepdims=True)))
    return p * (dy - (p[..., None, :] @ dy[..., None])[..., 0])


@untraceable(rules.softmax)
def softmax_jacobian(y, dy):
    return np.stack([(np.diag(p) - np.outer(p, p)) @ g for p, g in zip(y, dy, strict=True)])


@wrong(rules.softmax, {"dx": "missing term"})
def softmax_diagonal(y, dy):
    return y * dy


@wrong(rules.softmax, {"dx": "wrong axes"})
def softmax_over_the_batch(y, dy):
    return y * (dy - (dy * y).sum(0, keepdims=True))


@wrong(LN, {"dx": "wrong side of a sum"}, returns="dx")
def scale_outside_the_sums(x_hat, scale, inv_std, dy):
    return scale * inv_std[..., None] * _normalised(dy, x_hat, -1)


@wrong(LN, {"dx": "divides by N where the rule divides by D"}, returns="dx")
def batch_size_for_width(x_hat, scale, inv_std, dy):
    N, _ = dy.shape
    g = dy * scale
    inner = N * g - g.sum(1, keepdims=True) - x_hat * (g * x_hat).sum(1, keepdims=True)
    return inv_std[:, None] * inner / N


@wrong(rules.rms_norm, {"dx": "extra term"}, returns="dx")
def rms_with_a_mean_term(x, scale, rstd, dy):
    return _normalised(dy * scale, x * rstd, -1) * rstd


@wrong(rules.add_rms_norm, {"dx": "missing term: dtotal"}, returns="dx")
def residual_gradient_dropped(total, weight, rstd, dy):
    z, g = total * rstd[..., None], dy * weight
    return (g - z * (g * z).mean(-1, keepdims=True)) * rstd[..., None]


@wrong(GN, {"dx": "wrong"}, layout="NCL", returns="dx")
def groups_interleaved(dy, x, scale, groups, eps):
    n, c, length = x.shape
    parts = x.reshape(n, c // groups, groups, length)
    rstd = (parts.var((1, 3), keepdims=True) + eps) ** -0.5
    z = (parts - parts.mean((1, 3), keepdims=True)) * rstd
    return (_normalised((dy * scale[:, None]).reshape(z.shape), z, (1, 3)) * rstd).reshape(x.shape)


@wrong(rules.instance_norm, {"dx": "wrong axes"}, layout="NCL", returns="dx")
def instance_statistics_over_the_batch(dy, x, scale, eps):
    rstd = (x.var((0, 2), keepdims=True) + eps) ** -0.5
    z = (x - x.mean((0, 2), keepdims=True)) * rstd
    return _normalised(dy, z, (0, 2)) * rstd * scale[:, None]


@right(rules.instance_norm, layout="NCHW", bind={"area": "H * W", "rows": "NC"}, returns="dx")
def takes_its_sizes(dy, x_hat, weight, rstd, N, C, H, W, rows, area):
    g, z = (dy * weight[:, None, None]).reshape(rows, H * W), x_hat.reshape(N * C, -1)
    inner = g - (g.sum(1, keepdims=True) + z * (g * z).sum(1, keepdims=True)) / area
    return (inner * rstd.reshape(-1, 1)).reshape(N, C, H, W)
