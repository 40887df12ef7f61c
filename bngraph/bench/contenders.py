"""bngraph and PyTorch's ways to run a rule, behind one interface."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import torch

from bngraph import rules
from bngraph.bench.clocks import Clock, TimedCall
from bngraph.bench.composite import Composite
from bngraph.bench.problem import Problem, Results, Torch
from bngraph.graph.definition import Rule
from bngraph.graph.node import walk

# From a rule's inputs to its outputs. It updates state in place.
ContenderForward: TypeAlias = Callable[..., list[torch.Tensor]]


class Contender(ABC):
    """Each method's `copy` is the number of a sample of the problem."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem

    @abstractmethod
    def forward(self, copy: int) -> Any: ...

    @abstractmethod
    def backward(self, copy: int, forwarded: Any) -> Any: ...

    def results(self, forwarded: Any, gradients: Any) -> Results:
        """Of the first sample."""
        return Results(forwarded, self.problem.state(self.problem.samples[0]), gradients)

    def wait(self, results: Any) -> object:
        """Returns once `results` are there, for a contender that works in the background."""
        return results

    def microseconds(self, clock: Clock, run: TimedCall) -> tuple[float | None, float]:
        """Device time and wall time."""
        copies = len(self.problem.samples)
        return clock.device_microseconds(run, copies), clock.wall_microseconds(run, copies)


class Autograd(Contender):
    def __init__(self, problem: Problem, forward: ContenderForward) -> None:
        super().__init__(problem)
        self._forward = forward
        self._leaves = [problem.leaves(sample) for sample in problem.samples]

    def forward(self, copy: int) -> Any:
        return self._forward(*self._leaves[copy].values())

    def backward(self, copy: int, forwarded: Any) -> Any:
        cotangents = self.problem.samples[copy].cotangents
        return self.problem.gradients(forwarded, self._leaves[copy], cotangents)


def bngraph_layer(problem: Problem) -> Contender:
    """Under autograd, as `bngraph.torch` runs it, so that its wall time has what its peers' has."""
    from bngraph.torch.dispatch import run
    from bngraph.torch.modes import mode_of

    mode, floats = mode_of(problem.case.rule, problem.case.settings), problem.floats.values()
    if not problem.trace.forms:
        return Autograd(problem, lambda *inputs: list(run(mode, (*inputs, *floats))))
    shapes = [problem.binding.shape(pattern) for pattern in problem.output_patterns]
    return Autograd(
        problem, lambda *inputs: list(map(torch.reshape, run(mode, (*inputs, *floats)), shapes))
    )


def composite_forward(
    problem: Problem, compiler: Callable[[Any], Any] | None = None
) -> ContenderForward:
    """The rule's own forward, one PyTorch operation for each primitive."""
    trace, dtype = problem.trace, problem.dtype
    framework = Torch(problem.arithmetic, problem.device)
    composite = Composite(problem.binding, problem.floats, framework)
    slots = {name: at for at, name in enumerate(trace.inputs)}
    read = walk(trace.outputs.values())
    updated = [slots[name] for name in trace.updates]
    overwritten = [slots[name] for name in trace.updates if trace.inputs[name] in read]

    def update(inputs: list[torch.Tensor], state: list[torch.Tensor]) -> list[torch.Tensor]:
        values = composite(inputs)
        for each, new in zip(state, values.updates, strict=True):
            each.copy_(new.detach())
        return [each.to(dtype) for each in values.outputs]

    run: ContenderForward = compiler(update) if compiler else update

    def forward(*inputs: torch.Tensor) -> list[torch.Tensor]:
        # The backward needs the old state. Inductor would drop a copy made in compiled code.
        old = [each.clone() if at in overwritten else each for at, each in enumerate(inputs)]
        return run(old, [inputs[at] for at in updated])

    return forward


def native_forward(problem: Problem, batch_norm: Callable[..., Any]) -> ContenderForward | None:
    """A shipped rule as a PyTorch user would write it, if PyTorch has such a layer."""
    functional = torch.nn.functional
    floats, lengths = problem.floats, problem.binding.lengths
    eps, trailing = floats.get("eps", 0.0), lengths.get("*d", ())
    groups = problem.binding.sizes.get("groups", 1)
    settings = (problem.trace.switches.get("training"), floats.get("momentum"), eps)

    def normalized(*inputs: torch.Tensor) -> Any:
        return batch_norm(*inputs, *settings)[0]

    def add_rms_norm(x: Any, scale: Any, residual: Any) -> list[torch.Tensor]:
        total = x + residual
        return [functional.rms_norm(total, list(trailing), scale, eps), total]

    def adaptive_layer_norm(x: Any, scale: Any, bias: Any) -> list[torch.Tensor]:
        shape = (len(x), *[1] * len(lengths["..."]), *trailing)
        return [functional.layer_norm(x, trailing, eps=eps) * scale.view(shape) + bias.view(shape)]

    forwards: dict[Rule, Any] = {
        rules.adaptive_layer_norm: adaptive_layer_norm,
        rules.batch_norm: lambda *inputs: [normalized(*inputs)],
        rules.batch_norm_relu: lambda *inputs: [normalized(*inputs).relu()],
        rules.batch_norm_add_relu: lambda *inputs: [(normalized(*inputs[:5]) + inputs[5]).relu()],
        rules.layer_norm: lambda x, w, b: [functional.layer_norm(x, trailing, w, b, eps)],
        rules.rms_norm: lambda x, w: [functional.rms_norm(x, list(trailing), w, eps)],
        rules.add_rms_norm: add_rms_norm,
        rules.group_norm: lambda x, w, b: [functional.group_norm(x, groups, w, b, eps)],
        rules.instance_norm: lambda x, w, b: [
            functional.instance_norm(x, weight=w, bias=b, eps=eps)
        ],
        rules.softmax: lambda x: [x.softmax(-1)],
    }
    return forwards.get(problem.case.rule)


def _native(batch_norm: Callable[..., Any], problem: Problem) -> Contender | None:
    forward = native_forward(problem, batch_norm)
    return Autograd(problem, forward) if forward else None


aten = partial(_native, torch.native_batch_norm)


def cudnn(problem: Problem) -> Contender | None:
    """Called by name, because `F.batch_norm` silently falls back to ATen."""
    served = (rules.batch_norm, rules.batch_norm_relu, rules.batch_norm_add_relu)
    return _native(torch.cudnn_batch_norm, problem) if problem.case.rule in served else None


def eager(problem: Problem) -> Contender:
    return Autograd(problem, composite_forward(problem))


def _plain_batch_norm(x: Any, scale: Any, bias: Any, mean: Any, var: Any, *settings: Any) -> Any:
    return (torch.nn.functional.batch_norm(x, mean, var, scale, bias, *settings),)


def compiled(problem: Problem) -> Contender:
    """It gets PyTorch's own layer where there is one, whose variance Inductor takes in one pass."""
    torch.compiler.reset()
    mode = "max-autotune-no-cudagraphs" if problem.device.type == "cuda" else None
    compiler = partial(torch.compile, dynamic=False, fullgraph=True, mode=mode)
    native = native_forward(problem, _plain_batch_norm)
    return Autograd(problem, compiler(native) if native else composite_forward(problem, compiler))
