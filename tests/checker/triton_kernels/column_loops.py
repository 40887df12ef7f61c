"""Layer norm. Loops go over blocks of columns, and the parameters' gradients are atomic."""

import torch
import triton
import triton.language as tl

RULE = "layer_norm"


@triton.jit
def fetch(at, col, cols):
    return tl.load(at + col, mask=col < cols, other=0.0)


@triton.jit
def statistics(x_at, cols, eps, BLOCK: tl.constexpr):
    total = tl.zeros([BLOCK], x_at.dtype.element_ty)
    for start in range(0, cols, BLOCK):
        total += fetch(x_at, start + tl.arange(0, BLOCK), cols)
    mean = tl.sum(total, axis=0) / cols
    squares = mean * 0
    for block in range(tl.cdiv(cols, BLOCK)):
        col = block * BLOCK + tl.arange(0, BLOCK)
        centred = tl.where(col < cols, fetch(x_at, col, cols) - mean, 0.0)
        squares += tl.sum(centred * centred)
    return mean, tl.rsqrt(squares / cols + eps)


@triton.jit
def normalise(x_at, w_at, b_at, y_at, cols, eps, BLOCK: tl.constexpr):
    x_at += tl.program_id(0) * cols
    y_at += tl.program_id(0) * cols
    mean, r = statistics(x_at, cols, eps, BLOCK)
    col = tl.arange(0, BLOCK)
    for _ in range(0, cols, BLOCK):
        y = (fetch(x_at, col, cols) - mean) * r * fetch(w_at, col, cols) + fetch(b_at, col, cols)
        tl.store(y_at + col, y, mask=col < cols)
        col += BLOCK


@triton.jit
def pull_back(dy_at, x_at, w_at, dx_at, dw_at, db_at, cols, eps, BLOCK: tl.constexpr):
    first = tl.program_id(0) * cols
    mean, r = statistics(x_at + first, cols, eps, BLOCK)
    shift, tilt = mean * 0, mean * 0
    for start in range(0, cols, BLOCK):
        col = start + tl.arange(0, BLOCK)
        unit = (fetch(x_at + first, col, cols) - mean) * r
        dy = fetch(dy_at + first, col, cols)
        shift += tl.sum(dy * fetch(w_at, col, cols)) / cols
        tilt += tl.sum(dy * fetch(w_at, col, cols) * unit) / cols
        tl.atomic_add(dw_at + col, dy * unit, mask=col < cols)
        tl.atomic_add(db_at + col, dy, mask=col < cols)
    for start in range(0, cols, BLOCK):
        col = start + tl.arange(0, BLOCK)
        unit = (fetch(x_at + first, col, cols) - mean) * r
        pulled = fetch(dy_at + first, col, cols) * fetch(w_at, col, cols)
        tl.store(dx_at + first + col, r * (pulled - shift - unit * tilt), mask=col < cols)


class Layer(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale, bias, eps):
        x, scale, (rows, cols) = x.contiguous(), scale.contiguous(), x.shape
        y = torch.empty_like(x)
        normalise[(rows,)](x, scale, bias.contiguous(), y, cols, eps, 8)
        ctx.save_for_backward(x, scale)
        ctx.eps = eps
        return y

    @staticmethod
    def backward(ctx, dy):
        x, scale = ctx.saved_tensors
        dx, dw, db = torch.empty_like(x), torch.zeros_like(scale), torch.zeros_like(scale)
        pull_back[(len(x),)](dy.contiguous(), x, scale, dx, dw, db, x.shape[1], ctx.eps, 8)
        return dx, dw, db, None
