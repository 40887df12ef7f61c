"""Small models written the way torchvision's, timm's and other people's are."""

import torch
from torch import nn
from torch.nn import functional


class TorchvisionBlock(nn.Module):
    def __init__(self, inputs=4, outputs=4):
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.relu = nn.ReLU(inplace=True)
        self.conv2 = nn.Conv2d(outputs, outputs, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.downsample = None
        if inputs != outputs:
            self.downsample = nn.Sequential(nn.Conv2d(inputs, outputs, 1), nn.BatchNorm2d(outputs))

    def forward(self, x):
        identity = x
        out = self.relu(self.bn1(self.conv1(x)))
        out = self.bn2(self.conv2(out))
        if self.downsample is not None:
            identity = self.downsample(x)
        out += identity
        return self.relu(out)


class TimmBlock(TorchvisionBlock):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.drop_block, self.act2, self.drop_path = nn.Identity(), nn.ReLU(inplace=True), None

    def forward(self, x):
        shortcut = x
        x = self.relu(self.drop_block(self.bn1(self.conv1(x))))
        x = self.bn2(self.conv2(x))
        if self.drop_path is not None:
            x = self.drop_path(x)
        if self.downsample is not None:
            shortcut = self.downsample(shortcut)
        x += shortcut
        return self.act2(x)


class BatchNormAct2d(nn.BatchNorm2d):
    """Stands in for timm's class of this name."""

    def __init__(self, features, act=nn.ReLU, drop=nn.Identity):
        super().__init__(features)
        self.drop, self.act = drop(), act()

    def forward(self, x):
        return self.act(self.drop(super().forward(x)))


class LayerNorm2d(nn.LayerNorm):
    """Stands in for timm's class of this name."""

    def forward(self, x):
        x = x.permute(0, 2, 3, 1)
        x = functional.layer_norm(x, self.normalized_shape, self.weight, self.bias, self.eps)
        return x.permute(0, 3, 1, 2)


def as_timms(kind):
    namespace = {"__module__": "timm.layers.norm", "forward": kind.forward}
    return type(kind.__name__, (kind,), namespace)


class Network(nn.Module):
    """A stem, a block of each style, a head, and every other kind of norm."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4, momentum=None), nn.ReLU())
        self.blocks = nn.ModuleList([TorchvisionBlock(4, 6), TimmBlock(6, 6)])
        self.norms = nn.Sequential(
            nn.GroupNorm(2, 6), nn.InstanceNorm2d(6, track_running_stats=True)
        )
        self.head = nn.Sequential(nn.LayerNorm(6), nn.Linear(6, 5), nn.RMSNorm(5, eps=0.1))

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x)
        n, c, _, _ = x.shape
        return self.head(torch.tanh(self.norms(x)).reshape(n, c, -1).mean(2))
