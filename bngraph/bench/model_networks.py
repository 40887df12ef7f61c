"""The networks that `bench --model` trains."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bngraph.errors import BackendError

CLASSES = 1000


def _convolve(inputs: int, outputs: int, size: int, stride: int = 1) -> list[nn.Module]:
    convolution = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)
    return [convolution, nn.BatchNorm2d(outputs)]


def _activate(inputs: int, outputs: int, size: int, stride: int = 1) -> list[nn.Module]:
    return [*_convolve(inputs, outputs, size, stride), nn.ReLU(inplace=True)]


class ResidualBlock(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int, bottleneck: bool) -> None:
        super().__init__()
        self.outputs = 4 * width if bottleneck else width
        if bottleneck:
            first = [*_activate(inputs, width, 1), *_activate(width, width, 3, stride)]
        else:
            first = _activate(inputs, width, 3, stride)
        self.body = nn.Sequential(*first, *_convolve(width, self.outputs, 1 if bottleneck else 3))
        self.downsample: nn.Module | None = None
        if stride != 1 or inputs != self.outputs:
            self.downsample = nn.Sequential(*_convolve(inputs, self.outputs, 1, stride))
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x: Tensor) -> Tensor:
        shortcut = x if self.downsample is None else self.downsample(x)
        total = self.body(x)
        total += shortcut
        activated: Tensor = self.relu(total)
        return activated


def resnet(depths: tuple[int, ...], bottleneck: bool) -> nn.Module:
    """He et al., 2015, laid out as torchvision's are."""
    layers, channels = [*_activate(3, 64, 7, stride=2), nn.MaxPool2d(3, stride=2, padding=1)], 64
    for stage, depth in enumerate(depths):
        for position in range(depth):
            block = ResidualBlock(
                channels, 64 << stage, 2 if stage and not position else 1, bottleneck
            )
            layers.append(block)
            channels = block.outputs
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, CLASSES)
    return nn.Sequential(*layers, *head)


def _library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise BackendError(f"this model needs {name}: install the `bench` extra") from error


def _llama() -> Any:
    transformers = _library("transformers")
    config = transformers.LlamaConfig(
        vocab_size=CLASSES, hidden_size=256, intermediate_size=688, num_hidden_layers=4,
        num_attention_heads=4, use_cache=False,
    )  # fmt: skip
    return transformers.LlamaForCausalLM(config)


def _convnext() -> Any:
    transformers = _library("transformers")
    config = transformers.ConvNextConfig(
        hidden_sizes=[40, 80, 160, 320], depths=[2, 2, 6, 2], num_labels=CLASSES
    )
    return transformers.ConvNextForImageClassification(config)


def _vae() -> Any:
    return _library("diffusers").AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 3, up_block_types=("UpDecoderBlock2D",) * 3,
        block_out_channels=(32, 64, 128), norm_num_groups=16,
    )  # fmt: skip


def _images(batch: int, side: int) -> Tensor:
    return torch.randn(batch, 3, side, side)


def _tokens(batch: int, length: int) -> Tensor:
    return torch.randint(CLASSES, (batch, length))


def _classifying(model: nn.Module, images: Tensor) -> Tensor:
    returned = model(images)
    labels = torch.arange(len(images), device=images.device) % CLASSES
    return nn.functional.cross_entropy(getattr(returned, "logits", returned), labels)


class Network(NamedTuple):
    build: Callable[[], nn.Module]
    loss: Callable[[nn.Module, Tensor], Tensor] = _classifying
    inputs: Callable[[int, int], Tensor] = _images
    # The batch, and an image's side or a sequence's length.
    on_card: tuple[int, int] = (128, 224)
    on_cpu: tuple[int, int] = (16, 128)


NETWORKS = {
    "resnet18": Network(partial(resnet, (2, 2, 2, 2), bottleneck=False)),
    "resnet50": Network(partial(resnet, (3, 4, 6, 3), bottleneck=True)),
    "llama": Network(_llama, lambda m, x: m(x, labels=x).loss, _tokens, (64, 1024), (8, 256)),
    "convnext": Network(_convnext),
    "vae": Network(_vae, lambda m, x: (m(x).sample - x).abs().mean(), _images, (16, 256), (4, 64)),
}  # fmt: skip
