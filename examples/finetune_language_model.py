"""Fine-tunes a small pretrained language model for a few steps, stock and converted."""

import argparse
import copy
import statistics
import time
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import bngraph.torch

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = (
    "A normalisation layer subtracts a mean and divides by a spread. Its gradient has three terms, "
    "because every input moves the mean and the spread as well as its own output. "
)


@dataclass
class Run:
    model: nn.Module
    losses: list[float] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)

    def step(self, tokens: Tensor) -> None:
        optimizer = torch.optim.SGD(self.model.parameters(), lr=1e-3)
        start = time.perf_counter()
        loss = self.model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        self.losses.append(loss.item())
        self.seconds.append(time.perf_counter() - start)


def load(name: str, length: int) -> tuple[nn.Module, Tensor]:
    tokens = AutoTokenizer.from_pretrained(name)(TEXT * length, return_tensors="pt").input_ids
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return model.train(), tokens[:, : 2 * length].reshape(2, length)


def compare(model: nn.Module, tokens: Tensor, steps: int) -> tuple[Run, Run]:
    stock, converted = Run(model), Run(bngraph.torch.convert(copy.deepcopy(model)))
    # In turns, so that a change in the machine's speed falls on both.
    for _ in range(steps):
        stock.step(tokens)
        converted.step(tokens)
    print(bngraph.torch.report(converted.model), end="\n\n")
    for name, run in (("stock", stock), ("converted", converted)):
        losses = " ".join(f"{loss:.4f}" for loss in run.losses)
        first, usual = run.seconds[0], statistics.median(run.seconds)
        print(f"{name:10} losses {losses}; first step {first:.2f} s, median {usual:.2f} s")
    return stock, converted


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a causal language model's name or folder")
    parser.add_argument("--steps", type=int, default=7)
    parser.add_argument("--length", type=int, default=128, help="tokens in each of the two texts")
    options = parser.parse_args()
    compare(*load(options.model, options.length), options.steps)
