"""Batch norm as it is written by hand with CuPy's `ReductionKernel` and `ElementwiseKernel`."""

import math
from types import SimpleNamespace
from typing import Any

import cupy
import torch

from bngraph.bench.contenders import Contender
from bngraph.bench.problem import BenchSample, Problem, Results


def _total(parameters: str, term: str, name: str) -> Any:
    return cupy.ReductionKernel(parameters, "float32 total", term, "a + b", "total = a", "0", name)


def _floats(names: str) -> str:
    return ", ".join(f"float32 {name}" for name in names.split())


def _kernels() -> SimpleNamespace:
    each = cupy.ElementwiseKernel
    return SimpleNamespace(
        mean=_total("T x, float32 share", "float(x) * share", "stock_mean"),
        var=_total(
            f"T x, {_floats('mean share')}",
            "(float(x) - mean) * (float(x) - mean) * share",
            "stock_var",
        ),
        update=each(
            _floats("mean var momentum unbias"),
            _floats("running_mean running_var"),
            "running_mean = running_mean + momentum * (mean - running_mean);"
            "running_var = running_var + momentum * (var * unbias - running_var)",
            "stock_update",
        ),
        inv_std=each(
            _floats("var eps"), "float32 inv_std", "inv_std = rsqrtf(var + eps)", "stock_inv_std"
        ),
        y=each(
            f"T x, {_floats('mean inv_std scale bias')}",
            "T y",
            "y = T((float(x) - mean) * inv_std * scale + bias)",
            "stock_y",
        ),
        dbias=_total("T dy", "float(dy)", "stock_dbias"),
        dscale=_total(
            f"T dy, T x, {_floats('mean inv_std')}",
            "float(dy) * (float(x) - mean) * inv_std",
            "stock_dscale",
        ),
        dx=each(
            f"T dy, T x, {_floats('mean inv_std scale dscale dbias share')}",
            "T dx",
            "dx = T(scale * inv_std * "
            "(float(dy) - share * (dbias + (float(x) - mean) * inv_std * dscale)))",
            "stock_dx",
        ),
    )


class StockCuPy(Contender):
    """Its outputs are allocated beforehand, because CuPy's pool knows nothing of a capture."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self._kernels = _kernels()
        self._training = problem.trace.switches["training"]
        self._order = problem.memory_order(problem.input_patterns["x"])
        self._axes = tuple(at for at, dim in enumerate(self._order) if dim != 1)
        self._count = math.prod(problem.case.shape) // problem.binding.sizes["c"]
        handle = torch.cuda.current_stream().cuda_stream
        self._stream = cupy.cuda.Stream.from_external(
            SimpleNamespace(__cuda_stream__=lambda: (0, handle))
        )
        self._tensors = [self._buffers(sample) for sample in problem.samples]
        with self._stream:
            self._arrays = [
                SimpleNamespace(**{name: self._view(each) for name, each in tensors.items()})
                for tensors in self._tensors
            ]

    def _buffers(self, sample: BenchSample) -> dict[str, torch.Tensor]:
        given = {**sample.inputs, "dy": sample.cotangents[0]}
        like = {"y": "x", "dx": "x"} | dict.fromkeys(("inv_std", "dscale", "dbias"), "scale")
        made = {name: torch.empty_like(given[model]) for name, model in like.items()}
        for name in ("mean", "var"):
            running = given[f"running_{name}"]
            made[name] = torch.empty_like(running) if self._training else running
        return given | made

    def _view(self, tensor: torch.Tensor) -> Any:
        if tensor.ndim == 1:
            return cupy.from_dlpack(tensor.view([-1 if dim == 1 else 1 for dim in self._order]))
        return cupy.from_dlpack(tensor.permute(self._order))

    def forward(self, copy: int) -> None:
        run, a, floats = self._kernels, self._arrays[copy], self.problem.floats
        count = self._count
        with self._stream:
            if self._training:
                run.mean(a.x, 1 / count, a.mean, axis=self._axes, keepdims=True)
                run.var(a.x, a.mean, 1 / count, a.var, axis=self._axes, keepdims=True)
                unbias = count / (count - 1)
                run.update(a.mean, a.var, floats["momentum"], unbias, a.running_mean, a.running_var)
            run.inv_std(a.var, floats["eps"], a.inv_std)
            run.y(a.x, a.mean, a.inv_std, a.scale, a.bias, a.y)

    def backward(self, copy: int, forwarded: None) -> None:
        run, a = self._kernels, self._arrays[copy]
        share = 1 / self._count if self._training else 0.0
        with self._stream:
            run.dbias(a.dy, a.dbias, axis=self._axes, keepdims=True)
            run.dscale(a.dy, a.x, a.mean, a.inv_std, a.dscale, axis=self._axes, keepdims=True)
            run.dx(a.dy, a.x, a.mean, a.inv_std, a.scale, a.dscale, a.dbias, share, a.dx)

    def results(self, forwarded: None, gradients: None) -> Results:
        made = self._tensors[0]
        return super().results([made["y"]], [made["dx"], made["dscale"], made["dbias"]])
