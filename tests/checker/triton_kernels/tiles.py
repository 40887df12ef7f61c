"""RMS norm. Blocks have two dimensions, and a second kernel adds up the partial sums."""

import torch
import triton
import triton.language as tl

RULE = "rms_norm"


@triton.jit
def pull_back(
    dy_at, x_at, w_at, dx_at, parts_at, rows, cols, eps, R: tl.constexpr, C: tl.constexpr
):
    row = tl.program_id(0) * R + tl.arange(0, R)
    col = tl.arange(0, C)
    inside = (row[:, None] < rows) & (col[None, :] < cols)
    cell = row[:, None] * cols + col[None, :]
    x = tl.load(x_at + cell, mask=inside, other=0.0)
    dy = tl.load(dy_at + cell, mask=inside, other=0.0)
    r = tl.rsqrt(tl.sum(x * x, axis=1) / cols + eps)[:, None]
    pulled = dy * tl.load(w_at + col, mask=col < cols, other=0.0)[None, :]
    along = tl.sum(pulled * x * r, axis=1, keep_dims=True) / cols
    tl.store(dx_at + cell, r * (pulled - x * r * along), mask=inside)
    tl.store(parts_at + tl.program_id(0) * cols + col, tl.sum(dy * x * r, axis=0), mask=col < cols)


@triton.jit
def add_up(parts_at, dw_at, parts, cols, R: tl.constexpr, C: tl.constexpr):
    col = tl.program_id(0) * C + tl.arange(0, C)
    total = tl.zeros((R, C), dw_at.dtype.element_ty)
    for start in range(0, parts, R):
        part = start + tl.arange(0, R)
        inside = (part < parts)[:, None] & (col < cols)[None, :]
        total += tl.load(parts_at + part[:, None] * cols + col, mask=inside, other=0.0)
    tl.store(dw_at + col, tl.sum(total, axis=0), mask=col < cols)


class Layer(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale, eps):
        ctx.save_for_backward(x.contiguous(), scale.contiguous())
        ctx.eps = eps
        return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + eps) * scale

    @staticmethod
    def backward(ctx, dy):
        x, scale = ctx.saved_tensors
        rows, cols = x.shape
        count, block = triton.cdiv(rows, 4), triton.next_power_of_2(cols)
        dx, dw, parts = torch.empty_like(x), torch.empty_like(scale), x.new_empty((count, cols))
        pull_back[(count,)](dy.contiguous(), x, scale, dx, parts, rows, cols, ctx.eps, 4, block)
        add_up[(triton.cdiv(cols, 8),)](parts, dw, count, cols, 2, 8)
        return dx, dw, None
