"""Trains a small network on scikit-learn's digits in three ways, and plots the losses.

    python examples/train_digits.py -o digits.png

The data are the UCI "Optical Recognition of Handwritten Digits" (Alpaydin and Kaynak, CC BY 4.0).
"""

import argparse
import copy

import torch
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from torch import nn

import bngraph as bg
import bngraph.torch

TRAINING_IMAGES, BATCH = 1472, 64


@bg.rule(
    x="n c ...",
    scale=bg.param("c", init=1),
    bias=bg.param("c", init=0),
    threshold=bg.param("c", init=0),
)
def filter_response_norm(x, scale, bias, threshold, *, eps=1e-6):
    """Singh and Krishnan (2020). PyTorch has no such layer; its backward is derived from this."""
    inv_rms = bg.rsqrt((x**2).mean("...") + eps)
    return bg.maximum(x * inv_rms * scale + bias, threshold)


def batch_norm_relu(channels):
    return [nn.BatchNorm2d(channels), nn.ReLU()]


def filter_response(channels):
    return [bngraph.torch.module(filter_response_norm, c=channels)]


def network(normalize):
    torch.manual_seed(0)
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1, bias=False), *normalize(16)),
        *(nn.Conv2d(16, 32, 3, stride=2, padding=1, bias=False), *normalize(32)),
        *(nn.Flatten(), nn.Linear(32 * 4 * 4, 10)),
    )


def train(model, images, labels, epochs):
    """Returns the loss of each step, and the accuracy on the images that were held out."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    order, losses = torch.Generator().manual_seed(1), []
    for _ in range(epochs):
        for batch in torch.randperm(TRAINING_IMAGES, generator=order).split(BATCH):
            loss = nn.functional.cross_entropy(model(images[batch]), labels[batch])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    with torch.no_grad():
        guesses = model.eval()(images[TRAINING_IMAGES:]).argmax(1)
    return losses, (guesses == labels[TRAINING_IMAGES:]).float().mean().item()


def plot(results, path):
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    styles = [{"color": "0.75", "linewidth": 4}, {"linewidth": 1}, {"linewidth": 1}]
    for (name, (losses, accuracy)), style in zip(results.items(), styles, strict=True):
        axes.semilogy(losses, label=f"{name}: {accuracy:.1%} of held-out digits", **style)
    axes.set(xlabel="step", ylabel="training loss")
    axes.legend(frameon=False)
    figure.savefig(path, dpi=120)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("-o", "--output", default="digits.png", help="the plot")
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args(arguments)

    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32, device=options.device)[:, None] / 16
    labels = torch.tensor(digits.target, device=options.device)
    stock = network(batch_norm_relu)
    models = {
        "PyTorch's batch norm": stock,
        "converted and fused": bngraph.torch.convert(copy.deepcopy(stock), fuse=True),
        "a custom rule": network(filter_response),
    }
    results = {}
    for name, model in models.items():
        losses, accuracy = train(model.to(options.device), images, labels, options.epochs)
        results[name] = losses, accuracy
        print(f"{name:22} last loss {losses[-1]:.4f}, held-out accuracy {accuracy:.1%}")
    plot(results, options.output)
    print(f"Wrote {options.output}")
    return results


if __name__ == "__main__":
    main()
