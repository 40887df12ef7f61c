"""`torch.cuda` and CuPy's stock kernels over CPU tensors, so that the card's path can be run.

The mock card writes one byte in a nanosecond. Like a real one it captures only its own side
stream, and refuses to wait or to hand a value to the host during a capture.
"""

import inspect
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from bngraph.bench import clocks, session

L2_BYTES = 20_000


class Capture(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.written, self.addresses = 0, []

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        if operation is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        result = operation(*arguments, **(keywords or {}))
        if not operation.is_view:
            tensors = [each for each in tree_leaves(result) if isinstance(each, torch.Tensor)]
            self.written += sum(each.nbytes for each in tensors)
            self.addresses += [each.data_ptr() for each in tensors]
        return result


class MockCard:
    def __init__(self):
        self.milliseconds, self.current, self.capture = 0.0, None, None
        self.graphs = []

    def is_available(self):
        return True

    def current_device(self):
        return 0

    def get_device_properties(self, device):
        return SimpleNamespace(name="Mock card", L2_cache_size=L2_BYTES)

    def Stream(self):
        return SimpleNamespace(cuda_stream=7)

    def current_stream(self):
        return self.current

    @contextmanager
    def stream(self, stream):
        previous, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = previous

    def synchronize(self):
        assert self.capture is None

    def empty_cache(self):
        assert self.capture is None

    def CUDAGraph(self):
        def replay():
            self.milliseconds += 1e-6 * max(graph.capture.written, 1)

        graph = SimpleNamespace(replay=replay)
        self.graphs.append(graph)
        return graph

    @contextmanager
    def graph(self, graph, stream, capture_error_mode):
        assert stream is self.current, "the forwards that autograd follows ran on another stream"
        graph.capture = self.capture = Capture()
        try:
            with self.capture:
                yield
        finally:
            self.capture = None

    def Event(self, enable_timing):
        event = SimpleNamespace(elapsed_time=lambda end: end.time - event.time)
        event.record = lambda: setattr(event, "time", self.milliseconds)
        return event


def _with_signature_of(real, mock):
    def call(*arguments, **keywords):
        inspect.signature(real).bind(*arguments, **keywords)
        return mock(*arguments, **keywords)

    return call


def install(monkeypatch):
    card = MockCard()
    cuda = SimpleNamespace(
        **{
            name: _with_signature_of(getattr(torch.cuda, name), getattr(card, name))
            for name in vars(MockCard)
            if not name.startswith("_")
        }
    )
    on_the_cpu = SimpleNamespace(cuda=cuda, device=lambda *_: torch.device("cpu"))
    on_the_cpu.get_num_threads = torch.get_num_threads
    monkeypatch.setattr(clocks, "torch", on_the_cpu)
    monkeypatch.setattr(clocks, "_FEWEST_ROTATED_BYTES", 0)
    monkeypatch.setattr(clocks.CardClock.__init__, "__defaults__", (1,))
    monkeypatch.setattr(session, "why_no_card", lambda: None)
    monkeypatch.setattr(torch.cuda, "current_stream", cuda.current_stream)
    monkeypatch.setattr(torch, "cudnn_batch_norm", torch.native_batch_norm)
    return card


class StockKernel:
    """Runs a CuPy kernel's C expressions as Python, which they also are."""

    def __init__(self, real, code, reduces):
        self.real, self.code, self.reduces = real, code, reduces

    def __call__(self, *arrays, axis=None, keepdims=False):
        parameters = [*self.real.in_params, *self.real.out_params]
        scope = dict(zip((each.name for each in parameters), arrays, strict=True))
        for parameter, array in zip(parameters, arrays, strict=True):
            assert parameter.dtype is None or isinstance(array, float) or array.dtype == "float32"
        scope |= {"float": np.float32, "T": np.asarray, "rsqrtf": lambda value: value**-0.5}
        if self.reduces:
            total = eval(self.code, scope).sum(axis, keepdims=keepdims)
            assert total.shape == arrays[-1].shape
            arrays[-1][...] = total
            return
        exec(self.code, scope)
        for parameter, array in zip(parameters, arrays, strict=True):
            if parameter in self.real.out_params:
                array[...] = scope[parameter.name]


def install_stock_kernels(monkeypatch):
    import cupy

    from bngraph.bench import stock_cupy

    def elementwise(*arguments):
        real = cupy.ElementwiseKernel(*arguments)
        return StockKernel(real, real.operation, reduces=False)

    def reduction(*arguments):
        real = cupy.ReductionKernel(*arguments)
        assert (real.reduce_expr, real.identity) == ("a + b", "0")
        return StockKernel(real, real.map_expr, reduces=True)

    def from_external(owner):
        assert cupy.cuda.Stream.from_external(owner).ptr == 7
        return torch.no_grad()  # any context that can be entered again

    mock = SimpleNamespace(
        ElementwiseKernel=elementwise,
        ReductionKernel=reduction,
        from_dlpack=np.from_dlpack,
        cuda=SimpleNamespace(Stream=SimpleNamespace(from_external=from_external)),
    )
    monkeypatch.setattr(stock_cupy, "cupy", mock)
