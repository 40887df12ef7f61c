"""Writes the files of format version 1. They were written once, by release e1289df."""

import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn

import bngraph as bg
import bngraph.torch
from bngraph import rules


def stock_model():
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(2, 4, 1), nn.BatchNorm2d(4), nn.ReLU(), nn.GroupNorm(2, 4),
        nn.InstanceNorm2d(4, affine=True), nn.LayerNorm(3), nn.RMSNorm(3), nn.BatchNorm2d(4),
    )  # fmt: skip
    for parameter in model.parameters():
        nn.init.uniform_(parameter, 0.5, 2)
    return model


def batch():
    return torch.arange(60.0).reshape(2, 2, 5, 3).sin()


def write(folder):
    for name, fuse in (("converted", False), ("fused", True)):
        model = bngraph.torch.convert(stock_model(), fuse=fuse)
        model(batch()).sum().backward()
        torch.save(model, folder / f"{name}.pt")
    torch.save(model.state_dict(), folder / "state_dict.pt")
    module = bngraph.torch.module(rules.batch_renorm, c=2)
    module(batch())
    torch.save(module, folder / "module.pt")
    op = bg.compile(rules.group_norm, groups=2, eps=0.25, layout="NHWC")
    op.forward(np.ones((1, 2, 2, 4)))
    (folder / "op.pickle").write_bytes(pickle.dumps([op, rules.softmax]))
    command = [
        "run",
        f"{folder / 'peak_norm.py'}",
        "--shape",
        "3,2,4",
        "--output",
        folder / "run.npz",
    ]
    subprocess.run([sys.executable, "-m", "bngraph", *command], check=True)


if __name__ == "__main__":
    write(Path(__file__).parent)
