"""Darknet's three stages: `mean_delta`, `variance_delta` and `normalize_delta`.

They are the backward of a forward with the biased variance. The report shows why the term that
`mean_delta` seems to omit is zero:

    $ bngraph verify darknet_stages.py --rule batch_norm --layout NCL
    proved

Darknet's own forward divides the variance by N - 1, and adds eps outside the root:

    $ bngraph verify darknet_stages.py --rule darknet_batch_norm --layout NCL
    refuted
"""

import numpy as np


def mean_delta(delta, variance, eps):
    return -delta.sum((0, 2)) / np.sqrt(variance + eps)


def variance_delta(x, delta, mean, variance, eps):
    return -0.5 * (delta * (x - mean[:, None])).sum((0, 2)) * (variance + eps) ** (-3 / 2)


def normalize_delta(x, mean, variance, d_mean, d_variance, delta, eps):
    batch, _, spatial = x.shape
    return (
        delta / np.sqrt(variance + eps)[:, None]
        + d_variance[:, None] * 2 * (x - mean[:, None]) / (spatial * batch)
        + d_mean[:, None] / (spatial * batch)
    )


def backward(x, x_norm, scale, mean, variance, delta, eps):
    bias_updates = delta.sum((0, 2))
    scale_updates = (delta * x_norm).sum((0, 2))
    delta = delta * scale[:, None]
    d_mean = mean_delta(delta, variance, eps)
    d_variance = variance_delta(x, delta, mean, variance, eps)
    dx = normalize_delta(x, mean, variance, d_mean, d_variance, delta, eps)
    return dx, scale_updates, bias_updates
