"""A backward that updates the running statistics, as MXNet's did before PR 18644.

All three gradients are right, and the write refutes it:

    $ bngraph verify writes_running_statistics.py --rule batch_norm --layout NC
    refuted
"""


def backward(x, gamma, moving_mean, moving_var, mean, var, dy, eps, momentum):
    moving_mean += momentum * (mean - moving_mean)
    moving_var += momentum * (var - moving_var)
    inv_std = (var + eps) ** -0.5
    x_hat = (x - mean) * inv_std
    dx = gamma * inv_std * (dy - dy.mean(0) - x_hat * (dy * x_hat).mean(0))
    return dx, (dy * x_hat).sum(0), dy.sum(0)
