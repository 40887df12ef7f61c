"""A layer with no rule: its backward is checked against its own forward.

$ bngraph verify own_forward.py --input "x=... d" --input "gain=d"
proved
"""

import numpy as np


def forward(x, gain, eps=1e-6):
    rms = np.sqrt(np.mean(x**2, axis=-1, keepdims=True) + eps)
    return gain * x / rms, (x / rms, gain, rms)


def backward(dout, cache):
    unit, gain, rms = cache
    g = dout * gain
    dx = (g - unit * np.mean(g * unit, axis=-1, keepdims=True)) / rms
    return dx, (dout * unit).reshape(-1, len(gain)).sum(axis=0)
