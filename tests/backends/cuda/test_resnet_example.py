"""A real layer of a pretrained ResNet-18, captured by the example and run by the command line."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from bngraph.backends.libraries import gpu_available
from bngraph.cli import main
from examples import resnet18

SCRIPT = Path(resnet18.__file__).with_name("capture_resnet_layer.py")


@pytest.fixture(scope="module")
def weights():
    try:
        return resnet18.weights_file()
    except Exception as error:  # the hub's client raises its own errors and its transport's
        pytest.skip(f"the model hub cannot be reached: {type(error).__name__}")


def test_the_plain_resnet_recognises_the_palace(weights):
    with torch.no_grad():
        scores = resnet18.pretrained(weights).eval()(resnet18.photographs(1))
    palace = 698
    assert palace in scores[0].topk(3).indices


def test_a_captured_layer_matches_float64(weights, tmp_path):
    file = tmp_path / "layer.npz"
    subprocess.run([sys.executable, SCRIPT, "-o", file, "--batch", "2"], check=True)
    arrays = dict(np.load(file))
    assert set(arrays) == {"x", "dy", "scale", "bias", "running_mean", "running_var"}
    assert arrays["x"].shape == arrays["dy"].shape == (2, 128, 28, 28)
    assert 0.1 < np.mean(arrays["dy"] == 0) < 0.99, "the ReLU that follows stops some gradients"

    x, scale, bias = (
        torch.tensor(arrays[name], dtype=torch.float64, requires_grad=True)
        for name in ("x", "scale", "bias")
    )
    y = torch.nn.functional.batch_norm(x, None, None, scale, bias, training=True)
    y.backward(torch.tensor(arrays["dy"], dtype=torch.float64))
    expected = {"y": y.detach(), "dx": x.grad, "dscale": scale.grad, "dbias": bias.grad}
    for backend in ["cpu", "numpy", "cuda" if gpu_available() else "emulator"]:
        output = tmp_path / f"{backend}.npz"
        files = ["--input", str(file), "--output", str(output)]
        with pytest.raises(SystemExit, match="0"):
            main(["run", "batch_norm", *files, "--backend", backend])
        for name, value in expected.items():
            error = np.abs(np.load(output)[name] - value.numpy()).max()
            assert error < 2e-5 * value.abs().max(), (backend, name)
