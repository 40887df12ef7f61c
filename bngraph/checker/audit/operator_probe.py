"""Calls one of Paddle's operators. A finding's script is this function's source and one call."""

from typing import Any

import numpy as np


def operator_gradients(
    call: str,
    inputs: dict[str, Any],
    declared: dict[str, list[int]],
    attributes: dict[str, Any],
    out_grad: Any,
    wanted: list[str],
    composite: bool,
) -> tuple[dict[str, Any], list[str]]:
    """The gradients from a static graph, and the names of its operations."""
    import paddle

    paddle.enable_static()
    paddle.base.core._set_prim_backward_enabled(composite)
    feed = {name: np.array(value) for name, value in inputs.items()}
    program = paddle.static.Program()
    with paddle.static.program_guard(program):
        tensors = {k: paddle.static.data(k, declared[k], v.dtype) for k, v in feed.items()}
        for name in wanted:
            tensors[name].stop_gradient = False
        out = eval(call, {"paddle": paddle, **tensors, **attributes})
        seed = paddle.static.data("out_grad", out.shape, out.dtype)
        gradients = paddle.static.gradients([out], [tensors[name] for name in wanted], [seed])
    made = {name: each for name, each in zip(wanted, gradients, strict=True) if each is not None}
    feed["out_grad"] = np.array(out_grad)
    executor = paddle.static.Executor(paddle.CPUPlace())
    results = executor.run(program, feed, list(made.values()), scope=paddle.static.Scope())
    operations = [each.name() for each in program.global_block().ops]
    return dict(zip(made, results, strict=True)), operations
