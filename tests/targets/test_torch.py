"""The emitted `torch.autograd.Function`."""

import itertools

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

from bngraph import rules
from tests import references
from tests.targets import own_rules
from tests.targets.emitted import as_tuple, assert_close, function_of, tensors_of

MODES = pytest.mark.parametrize(("rule", "switches"), references.MODES, ids=references.MODE_IDS)


def layer_of(case):
    """A function of the differentiable inputs, those inputs, and all the tensors by name."""
    rule = getattr(rules, case.rule)
    tensors = dict(zip(case.inputs, tensors_of(rule, case.inputs.values()), strict=True))
    emitted = function_of(rule, "torch")

    def layer(*leaves):
        given = tensors | dict(zip(case.differentiable, leaves, strict=True))
        return as_tuple(emitted(**given, **case.options, **case.floats))

    return layer, tuple(tensors[name] for name in case.differentiable), tensors


def detached(tensors):
    return tuple(each.detach() for each in tensors)


@MODES
def test_second_order_and_jvp_match_autograd(rule, switches):
    case = references.sample(rule, switches)
    tangents = references.sample_tangents(case)
    second, jvp = references.expected_second_order(case, tangents)
    directions = [torch.tensor(each) for each in tangents.values()]

    layer, leaves, _ = layer_of(case)
    cotangents = [torch.tensor(each, requires_grad=True) for each in case.cotangents]
    grads = torch.autograd.grad(layer(*leaves), leaves, cotangents, create_graph=True)
    total = sum((grad * each).sum() for grad, each in zip(grads, directions, strict=True))
    found = torch.autograd.grad(total, [*leaves, *cotangents], materialize_grads=True)
    assert_close(found, (*second.values(), *jvp))

    layer, leaves, _ = layer_of(case)
    with forward_ad.dual_level():
        outputs = layer(*map(forward_ad.make_dual, leaves, directions))
        assert_close(detached(forward_ad.unpack_dual(each).tangent for each in outputs), jvp)
        # Forward over reverse, with no graph asked for.
        grads = torch.autograd.grad(outputs, leaves[0], detached(cotangents))
        if (tangent := forward_ad.unpack_dual(grads[0]).tangent) is not None:
            assert_close(tangent.detach(), second["x"])


@pytest.mark.parametrize(
    "rule", ["batch_norm", "layer_norm", "group_norm", "softmax", "add_rms_norm"]
)
def test_gradgradcheck(rule):
    layer, leaves, _ = layer_of(references.sample(rule, shape=(2, 4, 3)))
    assert torch.autograd.gradcheck(layer, leaves, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(layer, leaves, check_fwd_over_rev=True, fast_mode=True)


@pytest.mark.parametrize("call", own_rules.CALLS, ids=str)
def test_own_rules_differentiate_as_their_composite_forward_does(call):
    options = {name.replace("ε", "epsilon"): value for name, value in call.options.items()}
    found = []
    for suffix in ("", "_forward"):
        tensors = tensors_of(call.rule, call.arrays())
        leaves = [each for each in tensors if each is not None and each.requires_grad]
        with forward_ad.dual_level():
            duals = [
                forward_ad.make_dual(each, each.detach().cos())
                if each is not None and each.requires_grad
                else each
                for each in tensors
            ]
            result = function_of(call.rule, "torch", suffix)(*duals, **options)
            loss = sum(each.sin().sum() for each in as_tuple(result[0] if suffix else result))
            slope = forward_ad.unpack_dual(loss).tangent
        grads = torch.autograd.grad(loss, leaves, create_graph=True, materialize_grads=True)
        penalty = sum(grad.square().sum() for grad in grads)
        found.append(
            detached([slope, *torch.autograd.grad(penalty, leaves, materialize_grads=True)])
        )
    assert_close(*found, 1e-10)


def test_nested_func_transforms_are_not_zero():
    case = references.sample("batch_norm")
    layer, leaves, tensors = layer_of(case)
    x, *others = detached(leaves)
    direction = torch.tensor(references.sample_tangents(case)["x"])

    def reference(x):
        return case.forward(**{name: each.detach() for name, each in tensors.items()} | {"x": x})[
            0
        ][0]

    def curvature(function):
        return torch.func.jvp(
            lambda x: torch.func.jvp(function, (x,), (direction,))[1], (x,), (direction,)
        )[1]

    wanted = curvature(reference)
    assert wanted.abs().max() > 0.01
    assert_close(curvature(lambda x: layer(x, *others)[0]), wanted)
    assert_close(
        {k: tensors[k] for k in ("running_mean", "running_var")}, references.expected(case).state
    )


def test_vmap_takes_batched_state_and_refuses_shared_state():
    layer, x = function_of(rules.batch_norm, "torch"), torch.randn(2, 5, 3, dtype=torch.float64)
    means = torch.zeros(2, 3, dtype=torch.float64)
    torch.func.vmap(lambda x, mean: layer(x, running_mean=mean))(x, means)
    assert_close(means, 0.1 * x.mean(1))
    with pytest.raises(ValueError, match="state must be batched"):
        torch.func.vmap(lambda x: layer(x, running_mean=means[0]))(x)


def check_compiled(case, backend, dynamic=None):
    torch.compiler.reset()
    layer, leaves, tensors = layer_of(case)
    outputs = torch.compile(layer, fullgraph=True, backend=backend, dynamic=dynamic)(*leaves)
    grads = torch.autograd.grad(outputs, leaves, [torch.tensor(each) for each in case.cotangents])
    wanted = references.expected(case)
    state = {name: tensors[name] for name in wanted.state}
    assert_close(
        (detached(outputs), grads, state),
        (wanted.outputs, tuple(wanted.grads.values()), wanted.state),
    )


@pytest.mark.parametrize(("rule", "dynamic"), [("batch_norm", False), ("group_norm", True)])
def test_compiles_as_one_graph(rule, dynamic):
    check_compiled(references.sample(rule), "aot_eager", dynamic)


@pytest.mark.sample(3)
@MODES
def test_every_mode_compiles_as_one_graph(rule, switches):
    check_compiled(references.sample(rule, switches), "aot_eager")


@pytest.mark.sample(2)
@pytest.mark.parametrize("call", own_rules.CALLS, ids=str)
def test_own_rules_compile_as_one_graph(call):
    torch.compiler.reset()
    options = {name.replace("ε", "epsilon"): value for name, value in call.options.items()}
    outputs, cotangents, grads, _ = call.expected()
    tensors = tensors_of(call.rule, call.arrays())
    layer = torch.compile(function_of(call.rule, "torch"), fullgraph=True, backend="aot_eager")
    found = as_tuple(layer(*tensors, **options))
    torch.autograd.backward(found, [torch.tensor(each) for each in cotangents])
    by_name = dict(zip(call.rule.signature.inputs, tensors, strict=True))
    assert_close((detached(found), {name: by_name[name].grad for name in grads}), (outputs, grads))


@pytest.mark.sample(0)
def test_compiles_with_inductor():
    check_compiled(references.sample("batch_norm"), "inductor")


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.append(function.overloadpacket.__name__)
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("needs", list(itertools.product([True, False], repeat=3))[:-1])
def test_only_the_needed_gradients_are_computed(needs, training):
    case = references.sample("batch_norm", {"training": training})
    layer, leaves, _ = layer_of(case)
    leaves = [leaf.requires_grad_(need) for leaf, need in zip(leaves, needs, strict=True)]
    (y,) = layer(*leaves)
    with Operations() as operations:
        y.backward(torch.tensor(case.dy))
    assert operations.names.count("sum") == (2 if training and needs[0] else sum(needs[1:]))
    for leaf, wanted in zip(leaves, references.expected(case).grads.values(), strict=True):
        if leaf.requires_grad:
            assert_close(leaf.grad, wanted)


def test_the_output_and_the_state_may_change_before_the_backward():
    case = references.sample("ghost_batch_norm", {"training": False})
    layer, leaves, tensors = layer_of(case)
    (y,) = layer(*leaves)
    y.add_(1)
    tensors["running_mean"].add_(1)
    grads = torch.autograd.grad(y, leaves, torch.tensor(case.dy))
    assert_close(grads, tuple(references.expected(case).grads.values()))
