"""Runs a call as PyTorch operations."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from bngraph.backends.libraries.pytorch import TensorLibrary
from bngraph.backends.operations.evaluation import Space, TensorTape, widest_dtype
from bngraph.schedule.arrays import Call, Form, Storage


def form_of(tensor: Tensor) -> Form:
    return Form(tuple(tensor.shape), tensor.stride(), str(tensor.dtype).removeprefix("torch."))


def dtype_of(form: Form, device: torch.device) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, form.dtype)
    return widest_dtype(device) if dtype is torch.float64 else dtype


def allocate(form: Form, device: torch.device) -> Tensor:
    return torch.empty_strided(
        form.shape, form.strides, dtype=dtype_of(form, device), device=device
    )


def view_of(storage: Storage, space: Space) -> tuple[list[int], list[int]]:
    """The shape and strides that give an array the dimensions of `space`."""
    axes = {axis for axis, _ in storage.strides}
    return space.shape(axes), [storage.strides.get(dim, 0) for dim in space.dims]


def _bit_numbers(packing: int, beside: Tensor) -> Tensor:
    return torch.arange(packing, dtype=torch.uint8, device=beside.device)


def _as_bits(mask: Tensor, packing: int) -> Tensor:
    """As the kernels store a mask, where these operations take over from them."""
    rows = mask.as_strided((mask.numel() // packing, packing), (packing, 1))
    return (rows.to(torch.uint8) << _bit_numbers(packing, mask)).sum(1, dtype=torch.uint8)


class OperationsRunner:
    """A call as PyTorch operations, outside autograd."""

    def __init__(self, call: Call, library: TensorLibrary) -> None:
        self.call, self.device = call, library.device
        self.packed = {n: call.storage[n] for n in call.forms if call.storage[n].packing > 1}
        self.space = Space(call.lengths, call.dtype, self.device)
        self.views = {name: view_of(each, self.space) for name, each in call.storage.items()}
        program = call.program
        self.tape = TensorTape(
            (result.node for result in program.results), set(program.given.values())
        )
        self.read = {
            name: node
            for name, node in program.given.items()
            if node in self.tape.roots or any(node in step.args for step in self.tape.steps)
        }
        # A value that is new, and is not needed twice, can be handed out without a copy.
        self.new = {
            result.name
            for result in program.results
            if result.node not in self.read.values() and self.tape.roots.count(result.node) == 1
        }

    def __call__(self, given: Mapping[str, Any], addresses: Mapping[str, int]) -> dict[str, Any]:
        known = {node: self._load(name, given[name]) for name, node in self.read.items()}
        with torch.no_grad():
            values = self.tape(known, self.space, reuse=True)
        results, overwrites = {}, []
        for result, value in zip(self.call.program.results, values, strict=True):
            name = result.name
            if name in self.call.forms:
                results[name] = self._stored(name, value)
            else:
                overwrites.append((name, value if name in self.new else self._copied(value)))
        for name, storage in self.packed.items():
            results[name] = _as_bits(results[name], storage.packing)
        for name, value in overwrites:
            # Like a kernel, PyTorch's own batch norm leaves the version of its state alone.
            self._fill(given[name].data, name, value)
        return results

    def _load(self, name: str, value: Any) -> Any:
        if name not in self.views:
            return value
        if (packing := self.call.storage[name].packing) > 1:
            value = (value[:, None] >> _bit_numbers(packing, value) & 1).bool()
        view = value.as_strided(*self.views[name])
        narrow = view.is_floating_point() and view.itemsize < self.space.element.itemsize
        return view.to(self.space.element) if narrow else view

    def _copied(self, value: Any) -> Any:
        return value.clone() if isinstance(value, Tensor) else value

    def _stored(self, name: str, value: Any) -> Tensor:
        form = self.call.forms[name]
        if name in self.new and isinstance(value, Tensor) and self._lies_as(name, value):
            # Detached, because autograd forbids changing a custom function's view in place.
            typed = value.to(dtype_of(form, self.device))
            return typed.as_strided(form.shape, form.strides).detach()
        return self._fill(allocate(form, self.device), name, value)

    def _lies_as(self, name: str, value: Tensor) -> bool:
        shape, strides = self.views[name]
        steps = zip(shape, strides, value.stride(), strict=True)
        return list(value.shape) == shape and all(n == 1 or a == b for n, a, b in steps)

    def _fill(self, target: Tensor, name: str, value: Any) -> Tensor:
        view = target.as_strided(*self.views[name])
        view.copy_(value) if isinstance(value, Tensor) else view.fill_(value)
        return target
