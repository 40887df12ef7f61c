"""MXNet's mistake (issue 13399): with frozen statistics, the training backward was called.

$ bngraph verify mxnet_frozen_statistics.py --rule batch_norm --mode eval --layout NCHW
refuted
$ bngraph verify mxnet_frozen_statistics.py:frozen_backward --rule batch_norm --mode eval
proved
"""

import numpy as np

AXES = (0, 2, 3)


def backward(x, gamma, moving_mean, moving_var, dy, eps):
    """What cuDNN's one backward computes, given the moving statistics as its saved ones."""
    inv_std = 1 / np.sqrt(moving_var + eps)[:, None, None]
    x_hat = (x - moving_mean[:, None, None]) * inv_std
    batch_terms = dy.mean(AXES, keepdims=True) + x_hat * (dy * x_hat).mean(AXES, keepdims=True)
    dx = gamma[:, None, None] * inv_std * (dy - batch_terms)
    return dx, (dy * x_hat).sum(AXES), dy.sum(AXES)


def frozen_backward(x, gamma, moving_mean, moving_var, dy, eps):
    inv_std = 1 / np.sqrt(moving_var + eps)[:, None, None]
    x_hat = (x - moving_mean[:, None, None]) * inv_std
    return dy * gamma[:, None, None] * inv_std, (dy * x_hat).sum(AXES), dy.sum(AXES)
