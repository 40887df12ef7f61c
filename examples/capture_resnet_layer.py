"""Saves what one batch norm of a pretrained ResNet-18 sees in a training step on photographs.

    pip install 'bngraph[examples]'
    python examples/capture_resnet_layer.py -o layer.npz
    bngraph run batch_norm --input layer.npz

The photographs have no labels, so the loss takes the network's own predictions as targets.
"""

import argparse

import numpy as np
import torch
from resnet18 import WEIGHTS, ResNet18, photographs, pretrained, weights_file
from safetensors import SafetensorError


def capture(model, images, layer_name):
    """The layer's input, output gradient, parameters and state before the step."""
    layer = model.get_submodule(layer_name)
    found = {
        "scale": layer.weight,
        "bias": layer.bias,
        "running_mean": layer.running_mean.clone(),
        "running_var": layer.running_var.clone(),
    }
    with torch.no_grad():
        labels = model.eval()(images).argmax(1)
    with layer.register_forward_hook(lambda _, inputs, y: found.update(x=inputs[0], y=y)):
        loss = torch.nn.functional.cross_entropy(model.train()(images), labels)
    (found["dy"],) = torch.autograd.grad(loss, found.pop("y"))
    return {name: tensor.detach().numpy() for name, tensor in found.items()}


def main():
    modules = ResNet18().named_modules()
    layers = [name for name, module in modules if isinstance(module, torch.nn.BatchNorm2d)]
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("-o", "--output", default="layer.npz")
    parser.add_argument("--layer", default="layer2.0.bn1", choices=layers, metavar="NAME")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--weights", help=f"a model.safetensors; by default that of {WEIGHTS}")
    options = parser.parse_args()
    if options.batch < 1:
        parser.error("--batch must be at least 1")
    try:
        model = pretrained(options.weights or weights_file())
        arrays = capture(model, photographs(options.batch), options.layer)
        with open(options.output, "wb") as file:
            np.savez(file, **arrays)
    except (OSError, SafetensorError) as error:
        parser.exit(2, f"error: {error}\n")
    print(f"{options.output}: {options.layer} of {WEIGHTS}, x and dy of shape {arrays['x'].shape}")


if __name__ == "__main__":
    main()
