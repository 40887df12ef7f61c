"""A plain ResNet-18 (He et al., 2015), its ImageNet weights, and photographs to run it on.

The weights are `timm/resnet18.a1_in1k` (Wightman et al., "ResNet strikes back", Apache-2.0). The
photographs ship with scikit-learn: china.jpg by danielbuechele and flower.jpg by vultilion, both
CC BY 2.0.
"""

import numpy as np
import torch
from torch import nn

WEIGHTS = "timm/resnet18.a1_in1k"
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class BasicBlock(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.relu = nn.ReLU()
        self.downsample = nn.Identity()
        if stride != 1:
            self.downsample = nn.Sequential(
                nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)
            )

    def forward(self, x):
        hidden = self.relu(self.bn1(self.conv1(x)))
        return self.relu(self.bn2(self.conv2(hidden)) + self.downsample(x))


def stage(inputs, outputs, stride):
    return nn.Sequential(BasicBlock(inputs, outputs, stride), BasicBlock(outputs, outputs, 1))


class ResNet18(nn.Module):
    """Its parameters have timm's and torchvision's names."""

    def __init__(self, classes=1000):
        super().__init__()
        self.conv1 = nn.Conv2d(3, 64, 7, stride=2, padding=3, bias=False)
        self.bn1 = nn.BatchNorm2d(64)
        self.relu = nn.ReLU()
        self.maxpool = nn.MaxPool2d(3, stride=2, padding=1)
        self.layer1 = stage(64, 64, 1)
        self.layer2 = stage(64, 128, 2)
        self.layer3 = stage(128, 256, 2)
        self.layer4 = stage(256, 512, 2)
        self.fc = nn.Linear(512, classes)

    def forward(self, x):
        x = self.maxpool(self.relu(self.bn1(self.conv1(x))))
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(x.mean((2, 3)))


def weights_file():
    """Downloads 47 MB from the Hugging Face Hub the first time."""
    from huggingface_hub import hf_hub_download

    return hf_hub_download(WEIGHTS, "model.safetensors")


def pretrained(path=None):
    from safetensors.torch import load_file

    model = ResNet18()
    model.load_state_dict(load_file(path or weights_file()))
    return model


def photographs(count=8, side=224, seed=0):
    """Random square crops of the two photographs in turn, normalised as the weights expect."""
    from sklearn.datasets import load_sample_images

    images, random = load_sample_images().images, np.random.default_rng(seed)
    crops = []
    for index in range(count):
        image = torch.tensor(images[index % 2]).permute(2, 0, 1) / 255
        size = random.integers(300, min(image.shape[1:]))
        top, left = (random.integers(length - size) for length in image.shape[1:])
        crop = image[None, :, top : top + size, left : left + size]
        crops.append(nn.functional.interpolate(crop, side, mode="bilinear", antialias=True))
    mean, std = (torch.tensor(each).view(3, 1, 1) for each in (IMAGENET_MEAN, IMAGENET_STD))
    return ((torch.cat(crops) - mean) / std).contiguous()
