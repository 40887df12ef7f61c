"""RMS norm. Programs stride over the rows, and PyTorch adds up their partial sums."""

import torch
import triton
import triton.language as tl

RULE = "rms_norm"


@triton.jit
def normalise(x_at, w_at, y_at, r_at, cols, eps, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    col = tl.arange(0, BLOCK)
    x = tl.load(x_at + row * cols + col, mask=col < cols, other=0.0)
    r = 1 / tl.sqrt(tl.sum(x * x) / cols + eps)
    tl.store(r_at + row, r)
    w = tl.load(w_at + col, mask=col < cols, other=0.0)
    tl.store(y_at + row * cols + col, x * r * w, mask=col < cols)


@triton.jit
def pull_back(dy_at, x_at, w_at, r_at, dx_at, dw_at, down, across, rows, cols, BLOCK: tl.constexpr):
    program = tl.program_id(0)
    col = tl.arange(0, BLOCK)
    inside = col < cols
    w = tl.load(w_at + col, mask=inside, other=0.0)
    dw = w * 0
    for row in range(program, rows, tl.num_programs(0)):
        x = tl.load(x_at + row * cols + col, mask=inside, other=0.0)
        dy = tl.load(dy_at + row * down + col * across, mask=inside, other=0.0)
        r = tl.load(r_at + row)
        along = tl.sum(dy * w * x) / cols
        tl.store(dx_at + row * cols + col, r * (dy * w - x * r * r * along), mask=inside)
        dw += dy * x * r
    tl.store(dw_at + program * cols + col, dw, mask=inside)


class Layer(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale, eps):
        x, scale, (rows, cols) = x.contiguous(), scale.contiguous(), x.shape
        y, r = torch.empty_like(x), x.new_empty(rows)
        normalise[(rows,)](x, scale, y, r, cols, eps, triton.next_power_of_2(cols))
        ctx.save_for_backward(x, scale, r)
        return y

    @staticmethod
    def backward(ctx, dy):
        x, scale, r = ctx.saved_tensors
        rows, cols = x.shape
        programs, block = min(rows, 4), triton.next_power_of_2(cols)
        dx, dw = torch.empty_like(x), x.new_empty((programs, cols))
        pull_back[(programs,)](dy, x, scale, r, dx, dw, *dy.stride(), rows, cols, block)
        return dx, dw.sum(0), None
