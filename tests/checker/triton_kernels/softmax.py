"""Softmax. Each program takes a run of rows, and the last may have fewer or none."""

import torch
import triton
import triton.language as tl

RULE = "softmax"


@triton.jit
def normalise(x_at, y_at, cols, BLOCK: tl.constexpr):
    col = tl.arange(0, BLOCK)
    x = tl.load(x_at + tl.program_id(0) * cols + col, mask=col < cols, other=-float("inf"))
    weight = tl.exp(x - tl.max(x, axis=0))
    tl.store(y_at + tl.program_id(0) * cols + col, weight / tl.sum(weight), mask=col < cols)


@triton.jit
def pull_back(dy_at, y_at, dx_at, rows, cols, each, BLOCK: tl.constexpr):
    col = tl.arange(0, BLOCK)
    first = tl.program_id(0) * each
    if first >= rows:
        return
    for row in range(first, tl.minimum(first + each, rows)):
        y = tl.load(y_at + row * cols + col, mask=col < cols, other=0.0)
        dy = tl.load(dy_at + row * cols + col, mask=col < cols, other=0.0)
        tl.store(dx_at + row * cols + col, y * (dy - tl.sum(y * dy)), mask=col < cols)


class Layer(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        x, (rows, cols) = x.contiguous(), x.shape
        y = torch.empty_like(x)
        normalise[(rows,)](x, y, cols, triton.next_power_of_2(cols))
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx, dy):
        (y,) = ctx.saved_tensors
        rows, cols = y.shape
        dx, each, block = torch.empty_like(y), (rows + 2) // 3, triton.next_power_of_2(cols)
        pull_back[(3,)](dy.contiguous(), y, dx, rows, cols, each, block)
        return dx
