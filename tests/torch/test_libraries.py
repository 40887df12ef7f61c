"""Tiny models of transformers, timm and diffusers, converted with no examples."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close

import bngraph.torch as bt
from tests.torch.comparing import assert_same_steps, backward_nodes, pair, rand

pytestmark = pytest.mark.filterwarnings("error::bngraph.torch.ConversionWarning")

TOKENS = torch.arange(14).reshape(2, 7)
SIZES = {"vocab_size": 20, "hidden_size": 16, "num_hidden_layers": 1}
ATTENTION = {"intermediate_size": 24, "num_attention_heads": 2, "num_key_value_heads": 2}
LANGUAGE_MODELS = {
    "llama": ATTENTION,
    "gemma3_text": {**ATTENTION, "head_dim": 8},
    "cohere": {**ATTENTION, "use_qk_norm": True, "bos_token_id": 1, "eos_token_id": 2},
    "mamba2": {"num_heads": 4, "head_dim": 8, "n_groups": 1, "state_size": 4, "chunk_size": 4},
}


def language_model(name):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(name, **SIZES, **LANGUAGE_MODELS[name])
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        nn.init.normal_(parameter, 0.3, 0.5)
    return model


def gradients(model):
    model(TOKENS, labels=TOKENS, use_cache=False).loss.backward()
    return [each.grad for each in model.parameters()]


@pytest.mark.parametrize("name", LANGUAGE_MODELS)
def test_a_language_models_own_norms_are_imported(name):
    stock = language_model(name).double()
    ours = bt.convert(copy.deepcopy(stock), fuse=True)
    # These norms work in float32 whatever they are given.
    assert_close(gradients(ours), gradients(stock), rtol=1e-4, atol=1e-5)
    norms = sum("Norm" in type(each).__name__ for each in stock.modules())
    assert backward_nodes(ours(TOKENS, use_cache=False).logits).count("BngraphBackward") == norms
    assert sum(row.layers for row in bt.report(ours) if "mean" in row.rule) == norms
    assert [*map(type, bt.revert(ours).modules())] == [*map(type, stock.modules())]


def test_save_pretrained_gives_a_stock_checkpoint(tmp_path):
    ours = bt.convert(language_model("llama")).eval()
    logits = ours(TOKENS).logits
    ours.save_pretrained(tmp_path)
    assert_close(type(ours).from_pretrained(tmp_path)(TOKENS).logits, logits)


@pytest.mark.parametrize("wrap", [nn.parallel.DistributedDataParallel, fully_shard])
def test_a_converted_model_can_be_distributed(wrap, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    stock = language_model("llama")
    dist.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        ours = wrap(bt.convert(copy.deepcopy(stock)))
        found = [getattr(each, "full_tensor", each.clone)() for each in gradients(ours)]
    finally:
        dist.destroy_process_group()
    assert_close(found, gradients(stock), rtol=1e-3, atol=1e-5)
    assert "mean" in bt.report(ours)[0].rule


@pytest.mark.parametrize(
    "name",
    ["EvoNorm2dB0", "EvoNorm2dS0", "FilterResponseNormTlu2d", "FrozenBatchNormAct2d", "RmsNorm2d"],
)
def test_timms_other_norms(name):
    layers = pytest.importorskip("timm.layers")
    options = {"groups": 2} if name == "EvoNorm2dS0" else {}
    stock, ours = pair(getattr(layers, name)(6, **options), fuse=True)
    assert_same_steps(stock, ours, rand(3, 6, 4, 5), rtol=1e-5, atol=1e-5)
    assert "BngraphBackward" in backward_nodes(ours(rand(3, 6, 4, 5).requires_grad_()))


def test_a_diffusion_blocks_activations_are_fused():
    resnet = pytest.importorskip("diffusers.models.resnet")
    stock, ours = pair(resnet.ResnetBlock2D(in_channels=8, temb_channels=3, groups=2), fuse=True)
    assert_same_steps(stock, ours, rand(2, 8, 3, 5), rand(2, 3))
    assert [(row.layers, row.fused) for row in bt.report(ours)] == [(2, {"SiLU": 2})]
    assert "GroupNorm  2      group_norm  SiLU (2)" in repr(bt.report(ours))


@pytest.mark.parametrize(
    ("norm", "activation"),
    [
        (nn.BatchNorm1d(6), nn.Hardswish()),
        (nn.BatchNorm1d(6), nn.ReLU6(inplace=True)),
        (nn.GroupNorm(2, 6), nn.SiLU()),
        (nn.InstanceNorm1d(6, affine=True), nn.LeakyReLU(0.3)),
        (nn.LayerNorm(5), nn.GELU()),
        (nn.RMSNorm(5), nn.GELU("tanh")),
    ],
)
def test_any_activation_is_fused_with_any_norm(norm, activation):
    stock, ours = pair(nn.Sequential(norm, activation), fuse=True)
    assert_same_steps(stock, ours, 3 * rand(4, 6, 5))
    assert ours(rand(4, 6, 5)).grad_fn.name() == "BngraphBackward"
