"""The host's time for a layer's call on a card: `python -m tests.backends.cuda.host_time`.

The driver is a stub that launches nothing, and tensors lie in host memory. Planning, allocation,
the checks and autograd are real. PyTorch's layer runs its CPU kernel on as few elements.
"""

import os
import statistics
import time
from functools import partial
from types import SimpleNamespace

import torch
from torch import nn

import bngraph.torch
from bngraph.backends.cuda import card, counters, preparing
from bngraph.backends.cuda.planner.device import DEVICES
from bngraph.backends.libraries import pytorch
from bngraph.torch import prepared

LAYERS = {
    "BatchNorm2d": ((16,), (2, 16, 4, 4)),
    "LayerNorm": ((64,), (2, 4, 64)),
    "RMSNorm": ((64,), (2, 4, 64)),
    "GroupNorm": ((4, 16), (2, 16, 4, 4)),
}
VARYING = {
    "BatchNorm1d": ((256,), lambda length: (8, 256, length)),
    "LayerNorm": ((768,), lambda length: (2, length, 768)),
}


class Idle:
    """Each of the driver's and the runtime's functions succeeds at once."""

    def __getattr__(self, name):
        answer = {"runtimeGetVersion": 13000, "funcGetAttribute": 0}.get(name, 32)
        setattr(self, name, lambda *_: answer)
        return getattr(self, name)


def stub_the_card():
    os.environ["BNGRAPH_STRICT"] = "1"
    library = pytorch.layer_library(torch.device("cuda", 0))
    library.device, guards = torch.device("cpu"), torch._C._dynamo.guards
    for owner, name, value in (
        (card, "cupy_cuda", lambda: SimpleNamespace(driver=Idle(), runtime=Idle())),
        (card, "_describe", lambda *_: DEVICES["h100"]),
        (counters, "call_driver", lambda *_: None),
        (preparing, "check_new_kernels", lambda *_: None),
        (prepared, "layer_library", lambda _: library),
        (torch._C, "_cuda_getCurrentRawStream", int),
        (torch._C, "_cuda_getDevice", int),
        (guards, "_empty_strided_cuda", guards._empty_strided_cpu),
    ):  # fmt: skip
        setattr(owner, name, value)


def step(model, x, dy):
    model(x).backward(dy)


def microseconds(*steps, rounds=150, repeats=20):
    """The steps take turns. The thread's own clock leaves out what else the machine does."""
    times = [[] for _ in steps]
    for _ in range(rounds):
        for run, own in zip(steps, times, strict=True):
            start = time.thread_time()
            for _ in range(repeats):
                run()
            own.append((time.thread_time() - start) / repeats * 1e6)
    return [statistics.median(own) for own in times]


def warm(name, arguments, shape, count):
    x, dy = torch.randn(shape, requires_grad=True), torch.randn(shape)
    models = [
        nn.Sequential(*(getattr(library, name)(*arguments) for _ in range(count)))
        for library in (nn, bngraph.torch)
    ]
    steps = [partial(step, model, x, dy) for model in models]
    return [each / count for each in microseconds(*steps, repeats=max(20 // count, 2))]


def new_shapes(name, arguments, shape_of):
    """Milliseconds for the forward and the backward at each length from 513 to 1024."""
    layer, times = getattr(bngraph.torch, name)(*arguments), []
    for length in [*range(257, 513), *range(513, 1025)]:
        x = torch.empty(shape_of(length), requires_grad=True)
        start = time.thread_time()
        y = layer(x)
        middle = time.thread_time()
        torch.autograd.grad(y, [x, *layer.parameters()], y)
        times.append((1e3 * (middle - start), 1e3 * (time.thread_time() - middle)))
    return zip(*times[256:], strict=True)


def main():
    torch.set_num_threads(1)
    stub_the_card()
    for name, (arguments, shape) in LAYERS.items():
        for count in (1, 20):
            stock, ours = warm(name, arguments, shape, count)
            print(f"{name}, each of {count}: {ours:.0f} us, stock {stock:.0f}, {ours / stock:.2f}x")
    for name, varying in VARYING.items():
        for which, times in zip(("forward", "backward"), new_shapes(name, *varying), strict=True):
            median, mean = statistics.median(times), statistics.mean(times)
            print(f"{name}, a new shape's {which}: median {median:.2f} ms, mean {mean:.2f}")


if __name__ == "__main__":
    main()
