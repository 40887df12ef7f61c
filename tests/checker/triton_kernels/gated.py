"""SwiGLU. The forward splits one program id in two, and the backward has a grid of two."""

import torch
import triton
import triton.language as tl

RULE = "swiglu"


@triton.jit
def gate(a_at, b_at, y_at, cols, BLOCK: tl.constexpr):
    blocks = tl.cdiv(cols, BLOCK)
    row = tl.program_id(0) // blocks
    col = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    a = tl.load(a_at + row * cols + col, mask=col < cols, other=0.0)
    b = tl.load(b_at + row * cols + col, mask=col < cols, other=0.0)
    tl.store(y_at + row * cols + col, a * tl.sigmoid(a) * b, mask=col < cols)


@triton.jit
def pull_back(dy_at, a_at, b_at, da_at, db_at, cols, BLOCK: tl.constexpr):
    col = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    cell = tl.program_id(0) * cols + col
    a = tl.load(a_at + cell, mask=col < cols, other=0.0)
    b = tl.load(b_at + cell, mask=col < cols, other=0.0)
    dy = tl.load(dy_at + cell, mask=col < cols, other=0.0)
    opened = 1 / (1 + tl.exp(-a))
    tl.store(da_at + cell, dy * b * opened * (1 + a * (1 - opened)), mask=col < cols)
    tl.store(db_at + cell, dy * a * opened, mask=col < cols)


class Layer(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        a, b, (rows, cols) = a.contiguous(), b.contiguous(), a.shape
        y = torch.empty_like(a)
        gate[(rows * triton.cdiv(cols, 8),)](a, b, y, cols, 8)
        ctx.save_for_backward(a, b)
        return y

    @staticmethod
    def backward(ctx, dy):
        a, b = ctx.saved_tensors
        rows, cols = a.shape
        da, db = torch.empty_like(a), torch.empty_like(b)
        pull_back[rows, triton.cdiv(cols, 16)](dy.contiguous(), a, b, da, db, cols, 16)
        return da, db
