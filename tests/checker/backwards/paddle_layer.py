"""A layer norm for `test_paddle_mutants.py` to spoil."""

import paddle


class Layer(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx, x, scale, bias, eps):
        mean = x.mean(-1, keepdim=True)
        inv_std = paddle.rsqrt(x.var(-1, unbiased=False, keepdim=True) + eps)
        ctx.save_for_backward(x, scale, mean, inv_std)
        return (x - mean) * inv_std * scale + bias

    @staticmethod
    def backward(ctx, dy):
        x, scale, mean, inv_std = ctx.saved_tensor()
        width = x.shape[-1]
        x_hat = ((x - mean) * inv_std).reshape([-1, width])
        rows = dy.flatten(0, -2).clone()
        dbias = paddle.sum(rows, axis=[0])
        dscale = paddle.dot(rows.transpose([1, 0]), x_hat.t())
        g = rows
        g *= scale.unsqueeze(0)
        slope = paddle.matmul(g * x_hat, paddle.ones([width, 1], g.dtype)) / width
        g.subtract_(g.mean(1, True) + x_hat * slope)
        return g.reshape(x.shape).scale(1.0) * inv_std, dscale, dbias
