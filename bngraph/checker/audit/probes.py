"""The calls into each framework. A finding's script is made of this text, so each stands alone.

Arrays come and go in NCHW order. eps is 0.25, and the new statistics get a weight of 0.25.
"""

from typing import Any

import numpy as np


def arrays(seed: int = 0) -> dict[str, Any]:
    random = np.random.default_rng(seed)
    full = {name: random.normal(size=(2, 3, 4, 5)) for name in ("x", "dy", "x_dot")}
    small = ("scale", "bias", "running_mean", "running_var", "scale_dot", "bias_dot")
    return full | {name: random.uniform(0.5, 2, 3) for name in small}


def torch_gradients(
    engine: str, layout: str, wrt: list[str], seed: int, training: bool, track_running_stats: bool,
    affine: bool,
) -> dict[str, Any]:  # fmt: skip
    import torch

    device = "cpu" if engine == "cpu" else "cuda"
    order = torch.channels_last if layout == "NHWC" else torch.contiguous_format
    given = {name: torch.tensor(array, device=device) for name, array in arrays(seed).items()}
    x, dy = (given[name].contiguous(memory_format=order) for name in ("x", "dy"))
    layer = torch.nn.BatchNorm2d(3, 0.25, 0.25, affine, track_running_stats, device, x.dtype)
    layer.train(training).load_state_dict(given | {"weight": given["scale"]}, strict=False)
    inputs = {"x": x, "scale": layer.weight, "bias": layer.bias, "dy": dy}
    state = {"running_mean": layer.running_mean, "running_var": layer.running_var}
    for name, parameter in inputs.items():
        if parameter is not None:
            parameter.requires_grad_(name in wrt)
    with torch.backends.cudnn.flags(enabled=engine == "cudnn"):
        y = layer(x)
        seen = {"y": y} | {f"new {n}": t.clone() for n, t in state.items() if t is not None}
        gradients = torch.autograd.grad(y, [inputs[name] for name in wrt], dy, allow_unused=True)
    after = inputs | state | {f"d{name}": g for name, g in zip(wrt, gradients, strict=True)}
    return {name: t.numpy(force=True) for name, t in (seen | after).items() if t is not None}


def torch_second_derivative(
    engine: str, layout: str, method: str, training: bool, track_running_stats: bool, affine: bool
) -> dict[str, Any]:
    """Of sum(y * dy), as x, scale and bias move along straight lines."""
    import torch

    device = "cpu" if engine == "cpu" else "cuda"
    given = {name: torch.tensor(array, device=device) for name, array in arrays().items()}

    def loss(t: Any) -> Any:
        x, *parameters = (given[n] + t * given[f"{n}_dot"] for n in ("x", "scale", "bias"))
        mean, var = (
            given[n].clone() if track_running_stats else None
            for n in ("running_mean", "running_var")
        )
        scale, bias = parameters if affine else (None, None)
        x = x.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2) if layout == "NHWC" else x
        batch = training or not track_running_stats
        y = torch.nn.functional.batch_norm(x, mean, var, scale, bias, batch, 0.25, 0.25)
        return (y * given["dy"]).sum()

    def forward(f: Any) -> Any:
        return lambda t: torch.func.jvp(f, (t,), (torch.ones_like(t),))[1]

    outer, inner = (
        forward if way == "forward" else torch.func.grad for way in method.split(" over ")
    )
    with torch.backends.cudnn.flags(enabled=engine == "cudnn"):
        return {"second derivative": outer(inner(loss))(given["x"].new_zeros(())).item()}


def paddle_gradients(
    engine: str, layout: str, wrt: list[str], seed: int, **flags: bool
) -> dict[str, Any]:
    import paddle

    axes = (0, 2, 3, 1) if layout == "NHWC" else (0, 1, 2, 3)
    given = {n: a.transpose(axes).copy() if a.ndim == 4 else a for n, a in arrays(seed).items()}
    place = paddle.CUDAPlace(0) if "gpu" in engine else paddle.CPUPlace()
    t = {n: paddle.to_tensor(a, place=place, stop_gradient=n not in wrt) for n, a in given.items()}
    paddle.base.core.set_prim_eager_enabled("composite" in engine)
    try:
        y = paddle._C_ops.batch_norm(
            t["x"], t["running_mean"], t["running_var"], t["scale"], t["bias"], flags["is_test"],
            0.75, 0.25, layout, flags["use_global_stats"], flags["trainable_statistics"],
        )[0]  # fmt: skip
        seen = {"y": y} | {f"new {n}": t[n].clone() for n in ("running_mean", "running_var")}
        gradients = paddle.grad([y], [t[name] for name in wrt], [t["dy"]], allow_unused=True)
    finally:
        paddle.base.core.set_prim_eager_enabled(False)
    seen |= t | {f"d{name}": g for name, g in zip(wrt, gradients, strict=True) if g is not None}
    found = {name: each.numpy() for name, each in seen.items() if each._is_initialized()}
    return {n: a.transpose(np.argsort(axes)) if a.ndim == 4 else a for n, a in found.items()}


def paddle_static_gradients(
    engine: str, layout: str, wrt: list[str], seed: int, **flags: bool
) -> dict[str, Any]:
    import paddle

    axes = (0, 2, 3, 1) if layout == "NHWC" else (0, 1, 2, 3)
    given = {n: a.transpose(axes).copy() if a.ndim == 4 else a for n, a in arrays(seed).items()}
    paddle.enable_static()
    paddle.base.core._set_prim_backward_enabled("composite" in engine)
    try:
        with paddle.static.program_guard(program := paddle.static.Program()):
            t = {name: paddle.static.data(name, a.shape, "float64") for name, a in given.items()}
            for name in t:
                t[name].stop_gradient = name not in wrt
            y, mean, var, *_ = paddle._C_ops.batch_norm(
                t["x"], t["running_mean"], t["running_var"], t["scale"], t["bias"],
                flags["is_test"], 0.75, 0.25, layout, flags["use_global_stats"],
                flags["trainable_statistics"],
            )  # fmt: skip
            gradients = paddle.static.gradients([y], [t[name] for name in wrt], [t["dy"]])
        seen = {"y": y, "new running_mean": mean, "new running_var": var}
        seen |= {f"d{name}": g for name, g in zip(wrt, gradients, strict=True) if g is not None}
        results = paddle.static.Executor(paddle.CPUPlace()).run(program, given, [*seen.values()])
    finally:
        paddle.base.core._set_prim_backward_enabled(False)
        paddle.disable_static()
    found = zip(seen, results, strict=True)
    return {name: a.transpose(np.argsort(axes)) if a.ndim == 4 else a for name, a in found}


def paddle_second_derivative(
    engine: str, layout: str, method: str, **flags: bool
) -> dict[str, Any]:
    """Of sum(y * dy), as x, scale and bias move along straight lines."""
    import paddle

    axes = (0, 2, 3, 1) if layout == "NHWC" else (0, 1, 2, 3)
    given = {n: a.transpose(axes).copy() if a.ndim == 4 else a for n, a in arrays().items()}
    place = paddle.CUDAPlace(0) if "gpu" in engine else paddle.CPUPlace()
    moving = ["x", "scale", "bias"]
    t = {
        n: paddle.to_tensor(a, place=place, stop_gradient=n not in [*moving, "dy"])
        for n, a in given.items()
    }
    y = paddle._C_ops.batch_norm(
        t["x"], t["running_mean"], t["running_var"], t["scale"], t["bias"], flags["is_test"],
        0.75, 0.25, layout, flags["use_global_stats"], flags["trainable_statistics"],
    )[0]  # fmt: skip
    inputs, directions = [t[name] for name in moving], [t[f"{name}_dot"] for name in moving]
    first = paddle.grad([y], inputs, [t["dy"]], create_graph=True)
    second = paddle.grad(first, [*inputs, t["dy"]], directions, allow_unused=True)
    pairs = zip(second, directions, strict=False)
    return {"second derivative": sum(float((g * v).sum()) for g, v in pairs if g is not None)}
