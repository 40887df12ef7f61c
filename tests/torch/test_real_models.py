"""A pretrained ResNet-18 on photographs, the digits example, and the model benchmark."""

import copy
import json

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import bngraph as bg
import bngraph.torch as bt
from bngraph.bench import model as bench
from bngraph.bench.model_networks import NETWORKS, Network
from examples import finetune_language_model, resnet18, train_digits
from tests.torch.comparing import backward_nodes


@pytest.fixture(scope="module")
def pretrained():
    try:
        path = resnet18.weights_file()
    except Exception as error:  # the hub's client raises its own errors and its transport's
        pytest.skip(f"the model hub cannot be reached: {type(error).__name__}")
    return resnet18.pretrained(path)


def trained(model, photographs):
    """The gradients of the last of three steps, and all that the steps changed."""
    optimizer = torch.optim.SGD(model.train().parameters(), lr=0.01, momentum=0.9)
    for batch in photographs.split(2):
        optimizer.zero_grad()
        nn.functional.cross_entropy(
            model(batch), torch.tensor([698, 985], device=batch.device)
        ).backward()
        optimizer.step()
    return {name: each.grad for name, each in model.named_parameters()}, model.state_dict()


@pytest.mark.parametrize("fuse", [False, True])
def test_resnet18_gives_the_same_logits(pretrained, fuse, device):
    stock = copy.deepcopy(pretrained).to(device).eval()
    ours, photographs = bt.convert(copy.deepcopy(stock), fuse=fuse), resnet18.photographs(2)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        logits = ours(photographs.to(device))
        assert_close(logits, stock(photographs.to(device)), rtol=0, atol=2e-4)
    nodes = backward_nodes(logits)
    assert (nodes.count("BngraphBackward"), nodes.count("ReluBackward0")) == (20, 0 if fuse else 17)


@pytest.mark.parametrize("fuse", [False, True])
def test_resnet18_trains_alike(pretrained, fuse, device):
    """In float64, because in float32 one ReLU that rounds the other way moves a gradient."""
    stock = copy.deepcopy(pretrained).to(device, torch.float64)
    ours = bt.convert(resnet18.ResNet18(), fuse=fuse).to(device, torch.float64)
    ours.load_state_dict(stock.state_dict())
    photographs = resnet18.photographs(6, side=64).to(device, torch.float64)
    assert_close(trained(ours, photographs), trained(stock, photographs), rtol=1e-7, atol=1e-8)
    assert not any(stock.load_state_dict(ours.state_dict()))


def test_the_digits_example(tmp_path):
    picture = tmp_path / "loss.png"
    stock, converted, custom = train_digits.main(["-o", str(picture), "--epochs", "3"]).values()
    assert converted[0][:20] == pytest.approx(stock[0][:20], rel=5e-3)
    assert min(stock[1], converted[1], custom[1]) > 0.85
    assert picture.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("name", "parameters", "norms"), [("resnet18", 11_689_512, 20), ("resnet50", 25_557_032, 53)]
)
def test_the_benchmarks_networks_are_the_usual_ones_and_fuse_whole(name, parameters, norms):
    with torch.device("meta"):
        model = bt.convert(NETWORKS[name].build(), fuse=True)
    assert sum(each.numel() for each in model.parameters()) == parameters
    assert sum(isinstance(each, bt.BatchNorm2d) for each in model.modules()) == norms
    model = model.to_empty(device="cpu")
    assert "ReluBackward0" not in backward_nodes(model(torch.zeros(2, 3, 16, 16)))


@pytest.mark.parametrize("name", ["llama", "convnext", "vae"])
def test_the_benchmarks_other_networks_are_converted_whole(name):
    network = NETWORKS[name]
    stock, inputs = network.build(), network.inputs(2, 32)
    ours = bt.convert(copy.deepcopy(stock), fuse=True)
    assert_close(network.loss(ours, inputs), network.loss(stock, inputs), rtol=1e-4, atol=0)
    assert all(row.rule and not row.left for row in bt.report(ours))


def test_a_pretrained_language_model_is_fine_tuned_alike(capsys):
    try:
        model, tokens = finetune_language_model.load(finetune_language_model.MODEL, length=16)
    except OSError as error:
        pytest.skip(f"the model hub cannot be reached: {type(error).__name__}")
    stock, converted = finetune_language_model.compare(model, tokens, steps=2)
    assert converted.losses == pytest.approx(stock.losses, rel=1e-3)
    assert stock.losses[1] < stock.losses[0]
    assert "LlamaRMSNorm  61" in capsys.readouterr().out


def test_the_benchmark_reports_each_contender(monkeypatch):
    def small():
        layers = nn.Conv2d(3, 8, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(1)
        return nn.Sequential(*layers, nn.Flatten(), nn.Linear(8, 1000))

    def no_compiler(model):
        raise RuntimeError("no compiler\nand more")

    monkeypatch.setitem(NETWORKS, "resnet50", Network(small))
    monkeypatch.setitem(bench.CONTENDERS, "torch.compile", no_compiler)
    record = json.loads(json.dumps(bench.measure_model("resnet50", batch=4, side=64, steps=1)))
    rows = {row["name"]: row for row in record["rows"]}
    assert rows.pop("torch.compile")["note"] == "RuntimeError: no compiler"
    activation_bytes = 4 * 8 * 64 * 64 * 4
    assert all(row["step_ms"] and row["peak_bytes"] > 3 * activation_bytes for row in rows.values())
    assert all(name in bench.render_model(record) for name in bench.CONTENDERS)
    with pytest.raises(bg.OptionError, match="'vgg' is no model: choose from resnet18, resnet50"):
        bench.measure_model("vgg")
