import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import bngraph as bg
import bngraph.torch as bt
from bngraph import rules
from tests import references
from tests.torch import models
from tests.torch.comparing import assert_same_steps, pair, rand, randomized
from tests.torch.rule_cases import layer_for


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compiled(function, **options):
    return torch.compile(function, **{"fullgraph": True, "backend": "aot_eager", **options})


@pytest.mark.parametrize("fuse", [False, True])
def test_a_whole_model_is_one_graph(fuse, device):
    stock, ours = pair(models.Network(), device, fuse=fuse)
    assert_same_steps(stock, ours, rand(3, 3, 4, 5, device=device), call=compiled(ours))


def test_inductor(any_device):
    layers = nn.BatchNorm2d(4, momentum=None), nn.ReLU(), nn.LayerNorm(5), nn.ReLU(inplace=True)
    stock, ours = pair(nn.Sequential(*layers), any_device, fuse=True)
    x = rand(3, 4, 2, 5, device=any_device).contiguous(memory_format=torch.channels_last)
    assert_same_steps(stock, ours, x, call=compiled(ours, backend="inductor"), modes=(True, True))


def test_dynamic_shapes_compile_once():
    stock, ours = pair(nn.Sequential(models.TorchvisionBlock(), nn.GroupNorm(2, 4)), fuse=True)
    call = compiled(ours, dynamic=True)
    assert_same_steps(stock, ours, rand(3, 4, 6, 5), call=call, modes=[True])
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_steps(stock, ours, rand(7, 4, 2, 9), call=call, modes=[True])


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_float_that_changes_is_read_again(backend):
    stock, ours = pair(nn.BatchNorm1d(4))
    call = compiled(ours, backend=backend)
    for momentum in (0.1, 0.5, 0.9, 1):
        stock.momentum = ours.momentum = stock.eps = ours.eps = momentum
        assert_same_steps(stock, ours, rand(5, 4), call=call, modes=[True])


def test_a_hook_added_after_fusion_is_seen_by_a_new_compile():
    stock, ours = pair(models.TorchvisionBlock(), fuse=True)
    for model in (stock, ours):
        model.bn1.register_forward_hook(lambda module, inputs, output: output * 2)
    assert_same_steps(stock, ours, rand(3, 4, 2, 5), call=compiled(ours), modes=[True])


@pytest.mark.parametrize("name", ["masked_batch_norm", "batch_renorm", "adaptive_layer_norm"])
def test_rule_modules(name):
    layer, arguments, _ = layer_for(references.sample(name), "cpu")
    ours = copy.deepcopy(layer)
    assert_same_steps(layer, ours, *arguments, call=compiled(ours))


@pytest.mark.parametrize("transform", ["jvp", "grad", "vmap"])
def test_transforms_inside_a_compiled_function(transform):
    stock, ours = pair(nn.Sequential(nn.LayerNorm(4), nn.BatchNorm1d(4, track_running_stats=False)))

    def run(layer, x):
        if transform == "jvp":
            return torch.func.jvp(layer, (x,), (x.cos(),))[1]
        if transform == "vmap":
            return torch.func.vmap(lambda x: layer(x))(torch.stack([x, x.cos()]))
        return torch.func.grad(lambda x: layer(x).sin().sum())(x)

    x = rand(5, 4)
    assert_close(compiled(run)(ours, x), run(stock, x))


def test_checkpointing_inside_a_compiled_function():
    layers = nn.Linear(4, 4), bt.module(rules.batch_renorm, c=4, momentum=0.5), bt.BatchNorm1d(4)
    plain = randomized(nn.Sequential(*layers[::-1], nn.Tanh())).double()
    ours = copy.deepcopy(plain)
    for backend in ("aot_eager", "inductor"):
        call = compiled(lambda x: checkpoint(ours, x, use_reentrant=False), backend=backend)
        assert_same_steps(plain, ours, rand(6, 4), call=call, modes=(True, True))


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_compiled_layer_inside_an_eager_checkpoint(reentrant):
    plain = randomized(bt.module(rules.batch_renorm, c=4, momentum=0.5)).double()
    ours = copy.deepcopy(plain)
    call = partial(checkpoint, compiled(ours), use_reentrant=reentrant)
    assert_same_steps(plain, ours, rand(6, 4), call=call, modes=(True, True))


def test_a_requirement_is_checked_when_the_graph_runs():
    @bg.rule(x="n c")
    def needs_five(x):
        bg.require(x.size("n") >= 5, "it needs five rows")
        return x - x.mean("n")

    call = compiled(bt.module(needs_five), dynamic=True)
    call(torch.randn(6, 3))
    with pytest.raises(bg.ShapeError, match="five rows"):
        call(torch.randn(4, 3))


class OperatorCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "bngraph":
            self.calls.append((operator, args))
        return operator(*args, **(kwargs or {}))


def check_operators(case, device):
    layer, arguments, _ = layer_for(case, device)
    with OperatorCalls() as watched:
        outputs = layer(*arguments)
        sum(
            each.sum() for each in (outputs if isinstance(outputs, tuple) else [outputs])
        ).backward()
    (forward, forward_args), (backward, backward_args) = watched.calls
    torch.library.opcheck(forward, forward_args)
    detached = torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, backward_args)
    torch.library.opcheck(backward, detached)


def test_opcheck(any_device):
    check_operators(references.sample("batch_norm_add_relu", {"training": True}), any_device)


@pytest.mark.sample(3)
@pytest.mark.parametrize(("name", "switches"), references.MODES, ids=references.MODE_IDS)
def test_opcheck_on_every_rule(name, switches):
    check_operators(references.sample(name, switches), "cpu")


def test_the_operator_refuses_forward_mode():
    layer, x = bt.module(rules.softmax), torch.randn(3, 4)
    with OperatorCalls() as watched:
        layer(x)
    ((operator, (key, _, *rest)),) = watched.calls
    with pytest.raises(RuntimeError):
        torch.func.jvp(lambda x: operator(key, [x], *rest)[0], (x,), (x,))
