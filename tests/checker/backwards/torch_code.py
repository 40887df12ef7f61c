import math

import torch
import torch.nn.functional as F
from torch._decomp import decompositions

from bngraph import rules
from tests.checker.backwards import right, untraceable, wrong

BN, LN = rules.batch_norm, rules.layer_norm
ALL = [True] * 3


@right(BN, training=True)
@right(BN, training=False)
def decomposed_batch_norm(dy, x, scale, running_mean, running_var, mean, inv_std, training, eps):
    return decompositions.native_batch_norm_backward(
        dy, x, scale, running_mean, running_var, mean, inv_std, training, eps, ALL
    )


@right(LN)
@right(LN, d=(3, 4))
def decomposed_layer_norm(dy, x, scale, bias, mean, inv_std):
    return decompositions.native_layer_norm_backward(
        dy, x, list(scale.shape), mean, inv_std, scale, bias, ALL
    )


@right(rules.group_norm, layout="NCHW")
def decomposed_group_norm(dy, x, scale, mean, inv_std, groups):
    n, c, h, w = x.shape
    return decompositions.native_group_norm_backward(
        dy, x, mean, inv_std, scale, n, c, h * w, groups, ALL
    )


@right(rules.softmax)
def decomposed_softmax(dy, y):
    return decompositions._softmax_backward_data(dy, y, -1, y.dtype)


@untraceable(BN, layout="NCHW")
def aten_kernel(dy, x, scale, mean, inv_std, eps):
    return torch.ops.aten.native_batch_norm_backward(
        dy, x, scale, None, None, mean, inv_std, True, eps, ALL
    )


@untraceable(LN)
def by_autograd(dy, x, scale, bias, eps):
    leaves = [each.detach().requires_grad_() for each in (x, scale, bias)]
    return torch.autograd.grad(F.layer_norm(leaves[0], scale.shape, *leaves[1:], eps), leaves, dy)


@right(BN, layout="NCHW")
@torch.no_grad()
def in_place_methods(grad_output: torch.Tensor, input: torch.Tensor, weight, eps: float):
    var, mean = torch.var_mean(input, dim=(0, 2, 3), unbiased=False, keepdim=True)
    rstd = (var + eps).rsqrt_()
    z = input.sub(mean).mul_(rstd)
    m = input.numel() // input.size(1)
    dbias, dweight = grad_output.sum(dim=[0, 2, 3]), torch.sum(grad_output * z, axis=(0, 2, 3))
    dx = torch.addcmul(grad_output, z, dweight.view(1, -1, 1, 1), value=-1 / m)
    dx.sub_(dbias[:, None, None].expand(-1, *input.shape[2:]), alpha=1.0 / m)
    return dx.mul_(rstd * weight.view_as(rstd)).to(input.dtype), dweight, dbias


@right(BN, layout="NCL")
def through_rows(x, gamma, dy, eps):
    def rows(t):
        return t.transpose(1, 2).contiguous().view(-1, t.size(1)).float()

    a, g = rows(x), rows(dy)
    rstd = torch.rsqrt(torch.std(a, 0, correction=0).pow(2) + torch.tensor(eps))
    z = (a - a.mean(0)) * rstd
    ones = torch.ones(a.size(0), dtype=a.dtype, device=a.device)
    dgamma, dbeta = ones @ (g * z), torch.mv(g.t(), ones)
    dx = gamma * rstd * (g - (dbeta + z * dgamma) / len(a))
    return dx.unflatten(0, (x.size(0), -1)).permute(0, 2, 1).type_as(x), dgamma, dbeta


@right(BN, layout="NCHW", training=False)
def channel_by_channel(x, weight, running_mean, running_var, grad_out, eps):
    dx, dweight = torch.zeros_like(x), x.new_zeros(x.size(1))
    for c in range(x.size(1)):
        k = 1 / math.sqrt(running_var[c].item() + eps)
        dx[:, c] = grad_out[:, c] * weight[c] * k
        dweight[c] += (grad_out[:, c] * (x[:, c] - running_mean[c])).sum() * k
    return dx, dweight, torch.stack([g.sum() for g in grad_out.unbind(1)])


@right(rules.batch_norm_relu, layout="NC")
def masked_fill(y, x_hat, weight, invstd, dy):
    g = dy.masked_fill(y.eq(0), 0.0)
    dx = weight * invstd * (g - g.mean(0) - x_hat * (g * x_hat).mean(0))
    return dx, (g * x_hat).sum_to_size(weight.shape), g.sum(0)


@right(rules.softmax)
def recomputed_softmax(x, dy):
    p = F.softmax(x, dim=-1)
    q = (x - x.max(dim=-1, keepdim=True).values).exp()
    return p * (dy - torch.linalg.vecdot(q / q.sum(-1, True), dy).unsqueeze(-1))


@right(inputs={"x": "... d", "weight": "d"})
@right(rules.rms_norm)
class RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, eps=1e-6):
        rstd = torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + eps)
        ctx.save_for_backward(x, weight, rstd)
        return (x * rstd).to(x.dtype) * weight

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, grad):
        x, weight, rstd = ctx.saved_tensors
        z, g, dx, dweight = x * rstd, grad * weight, None, None
        if ctx.needs_input_grad[0]:
            dx = rstd * (g - z * (g * z).mean(-1, keepdim=True))
        if ctx.needs_input_grad[1]:
            dweight = (grad * z).flatten(0, -2).sum(0)
        return dx, dweight, None


STATEFUL = {"input": "n c h w", "weight": "c", "bias": "c", "running_mean": "c", "running_var": "c"}


@right(inputs=STATEFUL, training=True)
@wrong(None, {"dinput": "extra term"}, inputs=STATEFUL, training=False)
class BatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, input, running_mean, running_var, weight, bias, training, eps, momentum=0.1):
        mean, var = running_mean, running_var
        if training:
            mean, var = input.mean((0, 2, 3)), input.var((0, 2, 3), False)
            running_mean.lerp_(mean.detach(), momentum)
            running_var.mul_(1 - momentum).add_(momentum * var.data)
        ctx.z = (input - mean[:, None, None]) / torch.sqrt(var[:, None, None] + eps)
        ctx.k = (weight / torch.sqrt(var + eps))[:, None, None]
        return ctx.z * weight[:, None, None] + bias[:, None, None]

    @staticmethod
    def backward(ctx, dy):
        z, dims = ctx.z, (0, 2, 3)
        dx = ctx.k * (dy - dy.mean(dims, True) - z * (dy * z).mean(dims, True))
        return dx, None, None, (dy * z).sum(dims), dy.sum(dims), None, None, None


@right(None, ["norm != 0"], inputs={"x": "n d"})
class WithSetupContext(torch.autograd.Function):
    @staticmethod
    def forward(x):
        norm = x.norm(dim=1, keepdim=True)
        return x / norm, norm

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.mark_non_differentiable(output[1])
        ctx.save_for_backward(*output)

    @staticmethod
    def backward(ctx, dy, _):
        y, norm = ctx.saved_tensors
        return (dy - y * (dy * y).sum(1, keepdim=True)) / norm


@right(None, ["x != 0"], inputs={"x": "n"})
class Rectifier(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.clamp(min=0)

    @staticmethod
    def backward(ctx, grad_output):
        grad = grad_output.clone()
        grad[ctx.saved_tensors[0] <= 0] = 0
        return grad


@wrong(None, {"dx": "wrong count"}, inputs={"x": "n d"})
class UnbiasedForward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, eps=1e-5):
        rstd = (x.var(-1, keepdim=True) + eps).rsqrt()
        y = (x - x.mean(-1, keepdim=True)) * rstd
        ctx.save_for_backward(y, rstd)
        return y

    @staticmethod
    def backward(ctx, dy):
        y, rstd = ctx.saved_tensors
        return rstd * (dy - dy.mean(-1, keepdim=True) - y * (dy * y).mean(-1, keepdim=True)), None


@right(inputs={"x": "n d", "weight": "d", "bias": "d"})
class FunctionalForward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, bias, eps=1e-5):
        ctx.save_for_backward(x, weight)
        ctx.eps = eps
        return F.layer_norm(x, weight.shape, weight, bias, eps)

    @staticmethod
    def backward(ctx, dy):
        x, weight = ctx.saved_tensors
        rstd = (x.var(1, unbiased=False, keepdim=True) + ctx.eps) ** -0.5
        z, g = (x - x.mean(1, keepdim=True)) * rstd, dy * weight
        dx = rstd * (g - g.mean(1, keepdim=True) - z * (g * z).mean(1, keepdim=True))
        return dx, (dy * z).sum(0), dy.sum(0), None


@right(inputs={"x": "n d"})
class ExactGelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return F.gelu(x)

    @staticmethod
    def backward(ctx, dy):
        (x,) = ctx.saved_tensors
        density = torch.exp(-x * x / 2) / math.sqrt(2 * math.pi)
        return dy * (0.5 * (1 + torch.erf(x * 2**-0.5)) + x * density)


@right(inputs={"x": "n d", "residual": "n d"})
class TwoOutputs(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, residual, eps):
        total = x + residual
        ctx.save_for_backward(total, torch.rsqrt(total.square().mean(-1, keepdim=True) + eps))
        return F.rms_norm(total, total.shape[-1:], eps=eps), total

    @staticmethod
    def backward(ctx, dy, dtotal):
        total, rstd = ctx.saved_tensors
        dx = rstd * dy - total * rstd**3 * (dy * total).mean(-1, keepdim=True) + dtotal
        return dx, dx.clone(), None


@untraceable(BN, layout="NCHW")
def functional_by_autograd(dy, x, scale, bias, eps):
    def layer(*leaves):
        return F.batch_norm(leaves[0], None, None, *leaves[1:], True, 0.1, eps)

    return torch.func.vjp(layer, x, scale, bias)[1](dy)
