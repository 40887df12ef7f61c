"""The formulas in the text of Paddle's PR 51283. Its `d_scale` divides where it must multiply.

    $ bngraph verify paddle_composite_rule.py --rule batch_norm --layout NHWC --bind inv_var=inv_std
    refuted

Its `d_x` is right, in both modes and both layouts:

    $ bngraph verify paddle_composite_rule.py:d_x --rule batch_norm --returns dx --layout NCHW
    proved
    $ bngraph verify paddle_composite_rule.py:d_x --rule batch_norm --returns dx --layout NHWC
    proved
    $ bngraph verify paddle_composite_rule.py:d_x --rule batch_norm --returns dx --layout NCHW \
        --mode eval
    proved
    $ bngraph verify paddle_composite_rule.py:d_x --rule batch_norm --returns dx --layout NHWC \
        --mode eval
    proved
"""

import numpy as np

NHW = (0, 1, 2)


def d_x(x, scale, mean, var, out_grad, epsilon, training, data_layout):
    if data_layout == "NCHW":
        x, out_grad = x.transpose(0, 2, 3, 1), out_grad.transpose(0, 2, 3, 1)
    inv_var = 1 / np.sqrt(var + epsilon)
    if training:
        nhw = x.size // x.shape[-1]
        centred = (x - mean) * inv_var**2 * np.sum(out_grad * (x - mean), NHW)
        x_grad = scale * inv_var / nhw * (nhw * out_grad - np.sum(out_grad, NHW) - centred)
    else:
        x_grad = scale * inv_var * out_grad
    return x_grad.transpose(0, 3, 1, 2) if data_layout == "NCHW" else x_grad


def backward(x, scale, mean, var, inv_var, out_grad, epsilon, training):
    d_scale = np.sum((x - mean) / inv_var * out_grad, NHW)
    x_grad = d_x(x, scale, mean, var, out_grad, epsilon, training, "NHWC")
    return x_grad, d_scale, np.sum(out_grad, NHW)
