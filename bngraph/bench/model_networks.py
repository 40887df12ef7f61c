"""The ResNets that `bench --model` trains (He et al., 2015), laid out as torchvision's are."""

from collections.abc import Callable
from functools import partial

from torch import Tensor, nn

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


NETWORKS: dict[str, Callable[[], nn.Module]] = {
    "resnet18": partial(resnet, (2, 2, 2, 2), bottleneck=False),
    "resnet50": partial(resnet, (3, 4, 6, 3), bottleneck=True),
}
