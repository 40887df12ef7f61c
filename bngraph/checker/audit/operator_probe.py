"""Calls one of Paddle's operators. A finding's script is a function's source and one call."""

from typing import Any

import numpy as np


def static_gradients(
    call: str,
    inputs: dict[str, Any],
    declared: dict[str, list[int]],
    attributes: dict[str, Any],
    seeds: list[Any],
    wanted: list[str],
    composite: bool,
) -> tuple[dict[str, Any], list[str]]:
    """The gradients from a static graph, and the names of its operations."""
    import paddle

    paddle.enable_static()
    paddle.base.core._set_prim_backward_enabled(composite)
    feed = {name: np.array(value) for name, value in inputs.items()}
    seeds = [np.array(each) for each in seeds]
    program = paddle.static.Program()
    with paddle.static.program_guard(program):
        tensors = {k: paddle.static.data(k, declared[k], v.dtype) for k, v in feed.items()}
        for name in wanted:
            tensors[name].stop_gradient = False
        out = eval(call, {"paddle": paddle, "seeds": seeds, **tensors, **attributes})
        seed = paddle.static.data("out_grad", out.shape, out.dtype)
        gradients = paddle.static.gradients([out], [tensors[name] for name in wanted], [seed])
    made = {name: each for name, each in zip(wanted, gradients, strict=True) if each is not None}
    feed["out_grad"] = seeds[0]
    executor = paddle.static.Executor(paddle.CPUPlace())
    results = executor.run(program, feed, list(made.values()), scope=paddle.static.Scope())
    operations = [each.name() for each in program.global_block().ops]
    return dict(zip(made, results, strict=True)), operations


def eager_gradients(
    call: str,
    inputs: dict[str, Any],
    attributes: dict[str, Any],
    seeds: list[Any],
    wanted: list[str],
    composite: bool,
) -> tuple[dict[str, Any], list[str]]:
    """`call` may be a gradient itself. A result whose seed is `None` gets no cotangent."""
    import paddle

    paddle.disable_static()
    paddle.base.core.set_prim_eager_enabled(False)
    tensors = {name: paddle.to_tensor(np.array(value)) for name, value in inputs.items()}
    for tensor in tensors.values():
        tensor.stop_gradient = not tensor.is_floating_point()
    seeds = [None if each is None else paddle.to_tensor(np.array(each)) for each in seeds]
    given = [i for i, each in enumerate(seeds) if each is not None]
    # A backward that raises leaves gradients switched off.
    with paddle.set_grad_enabled(True):
        results = eval(call, {"paddle": paddle, "seeds": seeds, **tensors, **attributes})
        results = results if isinstance(results, list | tuple) else [results]
        paddle.base.core.set_prim_eager_enabled(composite)
        gradients = paddle.grad(
            [results[i] for i in given],
            [tensors[name] for name in wanted],
            [seeds[i] for i in given],
            allow_unused=True,
        )
    pairs = zip(wanted, gradients, strict=True)
    return {name: each.numpy() for name, each in pairs if each is not None}, []
