"""PyTorch's normalisation layers, with the same arguments and `state_dict`, run by bngraph."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.instancenorm import _InstanceNorm

from bngraph.backends.operations.evaluation import widest_dtype
from bngraph.errors import ArrayError, OptionError, ShapeError
from bngraph.graph.node import Node
from bngraph.torch import functional
from bngraph.torch.activations import followed_by
from bngraph.torch.checkpointing import may_be_checkpointed
from bngraph.torch.collectives import group_to_sync
from bngraph.torch.dispatch import ONE, exporting, run
from bngraph.torch.eager import again
from bngraph.torch.stock_calls import BATCH_NORM, autocast, laid_out, ordinary_batch_norm
from bngraph.torch.subclassing import CONVERTED, ORIGINALS, Converted


def leaf_call(module: nn.Module, *inputs: Any) -> Any:
    """`torch.fx` keeps only the layers of `torch.nn` whole, unless a layer records itself."""
    tracer = inputs[0].tracer
    return tracer.create_proxy("call_module", tracer.path_of_module(module), inputs, {})


def defers_to_the_compiler(layer: nn.Module) -> bool:
    """A compiler cannot fuse or recompute through a kernel, so it gets the model's own code."""
    is_compiled = CONVERTED in layer.__dict__ and torch.compiler.is_compiling()
    # PyTorch's own layers fail under a compiled `jvp`.
    return is_compiled and not torch._C._are_functorch_transforms_active()


def normalize(layer: _BatchNorm, input: Tensor, then: Node | None = None, *residual: Tensor) -> Any:
    """A batch norm layer's forward. With an activation, `None` if no rule takes the call."""
    layer._check_input_dim(input)  # type: ignore[no-untyped-call]
    training, group = layer.training, None
    if isinstance(layer, nn.SyncBatchNorm):
        layer._check_non_zero_input_channels(input)
        group = group_to_sync(layer.process_group) if training else None
    weight, bias = _held(layer, "weight"), _held(layer, "bias")
    mean = var = counter = None
    if layer.track_running_stats or not training:
        mean, var = _held(layer, "running_mean"), _held(layer, "running_var")
        counter = _held(layer, "num_batches_tracked") if training else None
    from_batch = bool(training) or (mean is None and var is None)
    mode, eps, momentum = BATCH_NORM[from_batch], layer.eps, layer.momentum
    if then:
        mode = followed_by(mode, then, adds=bool(residual))
    usual = group is None and eps > 0 and not (is_dynamo_compiling() or may_be_checkpointed())
    arguments = input, weight, bias, mean, var, *residual, eps, momentum
    if usual and (outputs := again(mode, arguments)):
        if counter is not None:
            counter.add_(ONE)
        return outputs[0]
    tensors = weight, bias, mean, var
    # PyTorch's own forward cannot be compiled with `momentum=None`.
    defers = defers_to_the_compiler(layer) and momentum is not None
    if group is not None or (not defers and ordinary_batch_norm(input, tensors, from_batch, eps)):
        x = laid_out(autocast("batch_norm", input))
        arguments = (x, *tensors, *residual, eps, _momentum(momentum, counter))
        try:
            return run(mode, arguments, (), group, counter, optional=group is None)[0]
        except (ArrayError, OptionError, ShapeError):
            if group is not None:
                raise
    return None if then else _by_pytorch(layer, input, counter)


def _library(layer: nn.Module) -> Any:
    return nn.functional if defers_to_the_compiler(layer) else functional


def _as_stock_reads(layer: nn.Module, input: Tensor) -> Tensor:
    """PyTorch's layer and instance norms undo channels-last, and a model may `view` the result."""
    notes = layer.__dict__.get(CONVERTED)
    is_image = notes and notes.keeps_stock_strides and type(input) is Tensor and input.dim() > 3
    return input.contiguous() if is_image and not input.is_nested else input


def _held(layer: nn.Module, name: str) -> Any:
    """`getattr` finds a module's tensors only after a failed look-up, which takes a microsecond."""
    held = layer._parameters if name in layer._parameters else layer._buffers
    return held[name] if name in held else getattr(layer, name)


def _momentum(momentum: float | None, counter: Tensor | None) -> float | Tensor:
    if momentum is not None or counter is None:
        return 0.0 if momentum is None else momentum
    # A tensor, because reading the counter would wait for the device and break a compiled graph.
    return (counter + 1).to(widest_dtype(counter.device)).reciprocal()


def _by_pytorch(layer: _BatchNorm, input: Tensor, counter: Tensor | None) -> Tensor:
    if counter is None or torch.compiler.is_compiling() or exporting():
        return _BatchNorm.forward(layer, input)
    before = counter.clone()
    try:
        return _BatchNorm.forward(layer, input)
    except Exception:
        # PyTorch counts a batch before it checks it.
        counter.copy_(before)
        raise


class BatchNorm(Converted, _BatchNorm):
    """What the batch norms share."""

    def forward(self, input: Tensor) -> Any:
        return leaf_call(self, input) if isinstance(input, Proxy) else normalize(self, input)

    def activated(self, x: Tensor, activation: Node) -> Any:
        return normalize(self, x, activation)


class BatchNorm1d(BatchNorm, nn.BatchNorm1d):
    """As `torch.nn.BatchNorm1d`."""


class BatchNorm2d(BatchNorm, nn.BatchNorm2d):
    """As `torch.nn.BatchNorm2d`."""


class BatchNorm3d(BatchNorm, nn.BatchNorm3d):
    """As `torch.nn.BatchNorm3d`."""


class SyncBatchNorm(BatchNorm, nn.SyncBatchNorm):
    """As `torch.nn.SyncBatchNorm`, on any device: the batch norm rule with its batch sharded."""

    @classmethod
    def convert_sync_batchnorm(cls, module: nn.Module, process_group: Any = None) -> nn.Module:
        """Synchronises every batch norm. Unlike PyTorch's, it keeps hooks and fusion."""
        from bngraph.torch.conversion import synchronize

        return synchronize(module, process_group)


class InstanceNorm(Converted, _InstanceNorm):
    """What the instance norms share."""

    def forward(self, input: Tensor) -> Any:
        return leaf_call(self, input) if isinstance(input, Proxy) else super().forward(input)

    def _apply_instance_norm(self, input: Tensor) -> Any:
        return _library(self).instance_norm(_as_stock_reads(self, input), *self._arguments())

    def _arguments(self) -> tuple[Any, ...]:
        tensors = self.running_mean, self.running_var, self.weight, self.bias
        return (
            *tensors,
            self.training or not self.track_running_stats,
            self.momentum or 0.0,
            self.eps,
        )

    def activated(self, x: Tensor, activation: Node) -> Tensor | None:
        is_batch = x.dim() == self._get_no_batch_dim() + 1  # type: ignore[no-untyped-call]
        if not is_batch or x.shape[1] != self.num_features:
            return None
        x = _as_stock_reads(self, x)
        return functional.try_instance_norm(x, *self._arguments(), activation)  # type: ignore[call-arg]


class InstanceNorm1d(InstanceNorm, nn.InstanceNorm1d):
    """As `torch.nn.InstanceNorm1d`."""


class InstanceNorm2d(InstanceNorm, nn.InstanceNorm2d):
    """As `torch.nn.InstanceNorm2d`."""


class InstanceNorm3d(InstanceNorm, nn.InstanceNorm3d):
    """As `torch.nn.InstanceNorm3d`."""


class GroupNorm(Converted, nn.GroupNorm):
    """As `torch.nn.GroupNorm`."""

    def forward(self, input: Tensor) -> Any:
        if isinstance(input, Proxy):
            return leaf_call(self, input)
        weight, bias = _held(self, "weight"), _held(self, "bias")
        return _library(self).group_norm(input, self.num_groups, weight, bias, self.eps)

    def activated(self, x: Tensor, activation: Node) -> Tensor | None:
        return functional.try_group_norm(
            x, self.num_groups, self.weight, self.bias, self.eps, activation
        )


class LayerNorm(Converted, nn.LayerNorm):
    """As `torch.nn.LayerNorm`."""

    def forward(self, input: Tensor) -> Any:
        if isinstance(input, Proxy):
            return leaf_call(self, input)
        weight, bias = _held(self, "weight"), _held(self, "bias")
        input = _as_stock_reads(self, input)
        return _library(self).layer_norm(input, self.normalized_shape, weight, bias, self.eps)

    def activated(self, x: Tensor, activation: Node) -> Tensor | None:
        x, shape = _as_stock_reads(self, x), self.normalized_shape
        return functional.try_layer_norm(x, shape, self.weight, self.bias, self.eps, activation)


class RMSNorm(Converted, nn.RMSNorm):
    """As `torch.nn.RMSNorm`."""

    def forward(self, x: Tensor) -> Any:
        if isinstance(x, Proxy):
            return leaf_call(self, x)
        return _library(self).rms_norm(x, self.normalized_shape, _held(self, "weight"), self.eps)

    def activated(self, x: Tensor, activation: Node) -> Tensor | None:
        return functional.try_rms_norm(x, self.normalized_shape, self.weight, self.eps, activation)


DROP_INS: dict[type[nn.Module], type[Converted]] = {
    nn.BatchNorm1d: BatchNorm1d,
    nn.BatchNorm2d: BatchNorm2d,
    nn.BatchNorm3d: BatchNorm3d,
    nn.SyncBatchNorm: SyncBatchNorm,
    nn.InstanceNorm1d: InstanceNorm1d,
    nn.InstanceNorm2d: InstanceNorm2d,
    nn.InstanceNorm3d: InstanceNorm3d,
    nn.GroupNorm: GroupNorm,
    nn.LayerNorm: LayerNorm,
    nn.RMSNorm: RMSNorm,
    _BatchNorm: BatchNorm,
    _InstanceNorm: InstanceNorm,
}
ORIGINALS.update({drop_in: stock for stock, drop_in in DROP_INS.items()})
