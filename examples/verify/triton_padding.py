"""A layer norm backward in Triton that passes every test at widths such as 64 and 4096.

Its padding lanes are loaded as 0, so they hold `-mean` once centred, and enter the variance:

    $ bngraph verify triton_padding.py:backward --rule layer_norm --returns dx
    refuted

With those lanes set to 0 again, it is right for all sizes:

    $ bngraph verify triton_padding.py:backward --rule layer_norm --returns dx --set masked=True
    proved
"""

import torch
import triton
import triton.language as tl


@triton.jit
def kernel(DY, X, W, DX, width, eps, MASKED: tl.constexpr, BLOCK: tl.constexpr):
    lane = tl.arange(0, BLOCK)
    cell, live = tl.program_id(0) * width + lane, lane < width
    x = tl.load(X + cell, mask=live, other=0.0)
    centred = x - tl.sum(x) / width
    if MASKED:
        centred = tl.where(live, centred, 0.0)
    var = tl.sum(centred * centred) / width
    pulled = tl.load(DY + cell, mask=live, other=0.0) * tl.load(W + lane, mask=live, other=0.0)
    away = tl.sum(pulled) + centred * tl.sum(pulled * centred) / (var + eps)
    tl.store(DX + cell, (pulled - away / width) * tl.rsqrt(var + eps), mask=live)


def backward(dy, x, weight, eps, masked=False):
    rows, width = x.shape
    dy, x, weight = dy.contiguous(), x.contiguous(), weight.contiguous()
    dx = torch.empty_like(x)
    kernel[(rows,)](dy, x, weight, dx, width, eps, masked, triton.next_power_of_2(width))
    return dx
